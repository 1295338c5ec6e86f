"""The settings that a run takes over from the model that `train.init_from` names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpt_speedrun.configs.origin import Origin
from gpt_speedrun.data import DataConfig, open_tokenizer
from gpt_speedrun.data.config import GPT2
from gpt_speedrun.harness.config_files import build, flatten, read_config, settings
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.plan import scheduled
from gpt_speedrun.harness.run_folder import read_metrics
from gpt_speedrun.model.config import ModelConfig

INIT_FROM, FINETUNE = "train.init_from", Path(__file__).resolve().with_name("finetune.yaml")
FAST_PATHS = ("model.kernels", "model.attention", "model.fp8", "model.fp8_head")  # which are each run's own choice
TOKENIZER = ("data.tokenizer", "data.vocab_size")
TUNED_WIDTH, NARROW = 768, 128  # finetune's rates are for the first, and rise no further below the second
# These go on as they were at the checkpoint.
STAGED = {f"train.{key}" for key in ("windows", "batch_ramp", "lr_ramp", "candidates", "document_tokens")}

Layers = dict[Path | str, dict[str, Any]]  # settings by where they come from. A later one overrules an earlier one


@dataclass
class Data:
    data: DataConfig = field(default_factory=DataConfig)


def merged(layers: Layers) -> dict[str, Any]:
    return {key: value for layer in layers.values() for key, value in layer.items()}


def starting_from(origin: Origin, layers: Layers) -> Layers:
    """`layers`, with the model's architecture and tokenizer just before the last that names it.

    Unless they choose optimizers, defaults come first: a run's own settings to go on with its text, or else finetune's.
    """
    given, theirs = merged(layers), origin.settings
    bare = not any(key.startswith("optim.") for path in layers if isinstance(path, Path) for key in layers[path])
    branch = origin.is_run and text_of(theirs) == text_of(theirs | given if bare else given)
    step = last_step(origin) if origin.is_run else 0

    taken = {**flatten({"model": settings(ModelConfig())}), "data.tokenizer": GPT2, **theirs}
    taken = {key: taken[key] for key in taken if key.startswith(("model.", *TOKENIZER)) and key not in FAST_PATHS}
    if taken["model.positions"] == "learned":
        taken["model.position_rows"] = max(taken["model.position_rows"], theirs["train.seq_len"])
    taken["model.record.tied_until"] = 0  # the two tables may differ by now
    taken["data.skip_tokens"] = tokens_read(origin, step) if branch else 0

    started: Layers = {}
    if bare:
        trained = {key: value for key, value in theirs.items() if not key.startswith("run.")}
        if step:
            at = step - 1, theirs["train.steps"], theirs.get("train.parts", [1])
            trained |= {key: [scheduled(theirs[key], *at)] for key in STAGED if theirs.get(key)} | {"train.ahead": []}
        started = {"its run": trained} if branch else {FINETUNE: finetuning(trained)}
    last = [name for name in layers if INIT_FROM in layers[name]][-1]
    for name, layer in layers.items():
        started |= {"its model": taken, name: layer | {INIT_FROM: origin.name}} if name == last else {name: layer}
    return started


def data_config(values: Mapping[str, Any], *keys: str) -> DataConfig:
    return build(Data, {key: values[key] for key in keys if key in values}).data


def text_of(values: Mapping[str, Any]) -> str | list[str]:
    return data_config(values, "data.source").absolute().source


def tokens_read(origin: Origin, step: int) -> int:
    counts = [row["tokens"] for row in read_metrics(origin.folder or Path()) if row["step"] <= step]
    return origin.settings.get("data.skip_tokens", 0) + max(counts, default=0)


def last_step(origin: Origin) -> int:
    files = [origin.checkpoint] if origin.checkpoint else (origin.folder or Path()).glob("checkpoints/*")
    return max((int(at[1]) for file in files if (at := re.fullmatch(r"step_(\d+)\.safetensors", file.name))), default=0)


def finetuning(trained: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe, with rates for the model's width, its own window, and its own rows as far as a batch holds them."""
    recipe, scale = read_config(FINETUNE, FINETUNE.parent), (TUNED_WIDTH / max(trained["model.width"], NARROW)) ** 1.5
    recipe |= {key: float(f"{lr * scale:.2g}") for key, lr in recipe.items() if key.endswith(".lr")}
    seq_len = min(trained["train.seq_len"], batch := recipe["train.batch_tokens"])
    shape = {"seq_len": seq_len, "val_seq_len": seq_len, "batch_tokens": batch // seq_len * seq_len}
    return recipe | flatten({"train": shape | {"windows": trained.get("train.windows", [0])}})


def refuse_misfit(origin: Origin, data: DataConfig, model: ModelConfig, seq_len: int) -> None:
    """What the weights' shapes would not show, or not clearly."""
    ours, its = open_tokenizer(data), open_tokenizer(data_config(origin.settings, *TOKENIZER))
    if (ours.fingerprint, ours.vocab_size) != (its.fingerprint, its.vocab_size):
        raise UsageError(
            f"{origin.name} reads the {its.vocab_size:,} ids of {its.name}, not the {ours.vocab_size:,} of "
            f"{ours.name}; leave out data.tokenizer and data.vocab_size, and give text or shards in the model's ids"
        )
    if model.positions == "learned" and 0 < model.position_rows < seq_len:
        raise UsageError(f"{origin.name} has {model.position_rows} positions; train.seq_len can be no more than that")
