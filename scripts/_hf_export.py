"""Writes a model in the format of `transformers`: as its GPT-2 or Llama, or else with our model's own files."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from gpt_speedrun.configs.origin import HF_CONFIG, OWN_CODE, PROBE
from gpt_speedrun.configs.trained import Trained, Undrawn
from gpt_speedrun.data.config import TOKENIZER_FILE
from gpt_speedrun.harness import probe
from gpt_speedrun.harness.files import write_text
from gpt_speedrun.harness.progress import warn
from gpt_speedrun.harness.run_folder import WEIGHTS
from gpt_speedrun.harness.source import Source, content_hash, listing
from gpt_speedrun.model.config import ModelError
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.published import their_config, their_weights

MODULE = "modeling_speedrun"
TOLERANCE = 1e-5  # of the logits' norm


def write(trained: Trained, needed: dict[str, Any], source: Source, out: Path) -> str:
    """`needed` are the settings that build the model. Returns the class that loads it."""
    model, tokenizer, config = trained
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.end_of_text)
    marker = tokenizer.decode_bytes([tokenizer.end_of_text]).decode()
    positions = max(model.context, model.config.position_rows)
    tokenizer.save(out)
    write_json(out / TOKENIZER_FILE, tokenizer.spec | {"post_processor": None}, indent=None)  # training added no ids
    about: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": positions}
    about |= {"model_input_names": ["input_ids", "attention_mask"], "bos_token": marker, "eos_token": marker}
    write_json(out / "tokenizer_config.json", about)
    write_json(out / "generation_config.json", ends | {"pad_token_id": tokenizer.end_of_text})

    windowed = 0 < config.train.windows[-1] < model.context
    if not windowed and (theirs := as_their_class(model, ends)):
        weights = dict(theirs.named_parameters())  # which has a tied head once
        about = theirs.config.to_diff_dict() | {"architectures": [type(theirs).__name__]}
    else:
        weights = {f"gpt.{name}": t for name, t in (model.state_dict() | dict(model.named_buffers())).items()}
        about = write_code(model, source, out) | ends | {OWN_CODE: needed}
        write_tensors(out / PROBE, probe.outputs(model))
    write_tensors(out / WEIGHTS, weights)
    write_json(out / HF_CONFIG, about | {"dtype": "float32"})  # last, so that a folder with a config is whole
    return about["architectures"][0]


def as_their_class(model: GPT, ends: dict[str, Any]) -> Any:
    """`model` as a class of `transformers`, if the config is one's and no edit of our code has made it differ."""
    if not (values := their_config(model.config, model.vocab_size, model.context)):
        return None
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        weights = their_weights(model, values["model_type"])
    except ModelError as error:
        return warn(f"{error}, so the export brings its own code")
    with Undrawn():
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**values, **ends)).eval().requires_grad_(False)
    shapes = {name: tensor.shape for name, tensor in theirs.state_dict().items()}
    if all(shapes.get(name) == tensor.shape for name, tensor in weights.items()):
        theirs.load_state_dict(weights, strict=False)  # their other gains start at 1, and their other biases at 0
        ids = torch.arange(min(model.context, probe.TOKENS))[None] ** 2 % model.vocab_size
        logits = model.logits(ids)
        if (theirs(ids).logits - logits).norm() <= TOLERANCE * logits.norm():
            return theirs
    return warn(f"the model's code does not compute what {type(theirs).__name__} does, so the export brings it along")


def write_code(model: GPT, source: Source, out: Path) -> dict[str, Any]:
    """Copy model/ as it is, and the module that shows it to `transformers`. Returns what config.json says of them."""
    files = {name: content for name, content in source.trainer.items() if name.startswith("model/")}
    for name, content in (files | {f"{MODULE}.py": source.commands[f"scripts/_{MODULE}.py"]}).items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(content)
    if source.modules:
        warn(f"only model/ is exported; if it needs {', '.join(source.modules)}, move that into model/")
    return {
        "model_type": OWN_CODE,
        "architectures": ["SpeedrunForCausalLM"],
        "auto_map": {"AutoConfig": f"{MODULE}.SpeedrunConfig", "AutoModelForCausalLM": f"{MODULE}.SpeedrunForCausalLM"},
        "package": f"speedrun_model_{content_hash(listing(files).encode())}",  # so that two versions load side by side
        "network": f"{type(model).__module__.removeprefix('gpt_speedrun.model.')}.{type(model).__name__}",
        "vocab_size": model.vocab_size,
        "hidden_size": model.config.width,
        "num_hidden_layers": model.config.layers,
        "max_position_embeddings": model.context,
        "tie_word_embeddings": False,
    }


def write_json(path: Path, values: dict[str, Any], indent: int | None = 2) -> None:
    write_text(path, json.dumps(values, indent=indent, ensure_ascii=False) + "\n")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"could not write {path} ({error})") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
