"""A trained model with its tokenizer and config, from wherever `Origin` finds one."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpt_speedrun.configs.origin import OWN_CODE, PROBE, Origin
from gpt_speedrun.configs.schema import Config
from gpt_speedrun.data import Tokenizer, run_tokenizer
from gpt_speedrun.harness import checkpoint, probe
from gpt_speedrun.harness.config_files import build
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.plan import Plan
from gpt_speedrun.harness.progress import warn
from gpt_speedrun.harness.ranks import Ranks
from gpt_speedrun.harness.run_folder import WEIGHTS, summary_if_any
from gpt_speedrun.harness.source import original_code_advice
from gpt_speedrun.model.architectures import build_model
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.ngrams import Place, tables_at
from gpt_speedrun.model.published import our_weights


class Trained(NamedTuple):
    model: GPT
    tokenizer: Tokenizer
    config: Config


class Undrawn(TorchFunctionMode):
    """Skips drawing first values, which takes longer than reading the weights that replace them."""

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        if func in (Tensor.normal_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def load(name: str | Path, device: str | None = None, command: str = "eval") -> Trained:
    """The model in an export, a run or `hf:owner/name`, in fp32, on the GPU if there is one.

    Sharded tables stay in the host's memory.
    The config's `optim` is the default, whatever trained the model. A refusal shows how to run `command` instead.
    """
    origin = Origin.find(name)
    folder = None if origin.hf_config else origin.folder  # if it is in our own format

    def advice() -> Any:
        return original_code_advice(folder, command) if folder else nullcontext()

    values = {key: value for key, value in origin.settings.items() if not key.startswith("optim.")}
    with advice():
        config = build(Config, values)
        for section in (config.data, config.model, config.train):
            section.check()
    config.data = config.data.absolute()
    saved = read_checkpoint(origin, folder, config) if folder else None
    tokenizer = run_tokenizer(config.data, summary_if_any(folder), folder) if folder else origin.hf_tokenizer

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    with torch.device(device), tables_at(Place(device="cpu")), Undrawn():
        model = build_model(config.model, config.data.vocab_size, config.train.context).eval()
    model.end_of_text = tokenizer.end_of_text
    if saved or origin.hf_config["model_type"] == OWN_CODE:
        weights, outputs = (saved.model, saved.probe) if saved else read_own_code_export(origin, model)
        with advice():
            probe.load_checked(model, weights, outputs)
    else:
        weights = our_weights(read_tensors(origin.file(WEIGHTS)), origin.hf_config["model_type"], model)
        model.load_state_dict({name: tensor.to(device) for name, tensor in weights.items()}, assign=True)
    return Trained(model.requires_grad_(False), tokenizer, config)


def first_weights(config: Config, model: GPT, ranks: Ranks) -> dict[str, Tensor]:
    """Those of `train.init_from`, if it is set. Rank 0 reads them, and refuses them unless they fit `model`."""

    def read() -> dict[str, Tensor]:
        weights = load(str(config.train.init_from), "cpu").model.state_dict()
        model.load_weights(weights)
        return {name: tensor.contiguous() for name, tensor in weights.items()}

    return ranks.share_tensors(ranks.on_first(read) or {}) if config.train.init_from else {}


def read_checkpoint(origin: Origin, folder: Path, config: Config) -> checkpoint.Checkpoint:
    """From before a run's end, it also sets `config` to the window of its step."""
    if not origin.is_run:
        return checkpoint.read(folder / WEIGHTS)
    saved = checkpoint.read(origin.checkpoint) if origin.checkpoint else checkpoint.read_latest(folder, warn)
    if saved is None:
        raise UsageError(f"{folder} has no checkpoint; train it first with `speedrun train {shlex.quote(str(folder))}`")
    if saved.step < config.train.steps:
        if not origin.checkpoint:
            warn(f"{folder} has not finished; this is its checkpoint at step {saved.step} of {config.train.steps}")
        config.train.windows = [Plan(config.train, config.data.vocab_size, 1).stage(saved.step - 1).window]
    return saved


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UsageError(f"{path} is cut short or is not a safetensors file ({error})") from None


def read_own_code_export(origin: Origin, model: GPT) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Its weights, without the buffers that `model` makes for itself, and its outputs on the probe if it has those."""
    made = dict(model.named_buffers()).keys() - model.state_dict().keys()
    stored = {name.removeprefix("gpt."): tensor for name, tensor in read_tensors(origin.file(WEIGHTS)).items()}
    outputs = read_tensors(origin.file(PROBE)) if origin.has(PROBE) else {}
    return {name: tensor for name, tensor in stored.items() if name not in made}, outputs
