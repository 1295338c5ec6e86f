"""Checkpoints: one safetensors file for each saved step, with a checksum over all that it holds.

Weights are keyed `model/<parameter>` and optimizer state `optim/<parameter>/<name>`, whatever the number of ranks.
The model's outputs on the probe are `probe/<output>`.
"""

import json
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .errors import UsageError
from .files import replacing
from .probe import load_checked
from .ranks import Ranks
from .source import original_code_advice

FORMAT = 2
PARTS = ("model", "optim", "probe")


class DamagedCheckpoint(UsageError):
    """A checkpoint that is cut short, or differs from what was saved."""


@dataclass
class Checkpoint:
    step: int  # steps done
    train_seconds: float
    model: dict[str, Tensor]
    optim: dict[str, Tensor]
    probe: dict[str, Tensor] = field(default_factory=dict)


def checksum(facts: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(facts.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return str(crc)


def saved_steps(run: Path) -> dict[int, Path]:
    """A run's checkpoint files by step, newest first."""
    named = ((re.fullmatch(r"step_(\d+)\.safetensors", path.name), path) for path in run.glob("checkpoints/*"))
    return dict(sorted(((int(match[1]), path) for match, path in named if match), reverse=True))


def write(path: Path, checkpoint: Checkpoint) -> None:
    parts = {part: getattr(checkpoint, part) for part in PARTS}
    tensors = {f"{part}/{name}": t.detach().cpu().contiguous() for part in parts for name, t in parts[part].items()}
    facts = json.dumps({"format": FORMAT, "step": checkpoint.step, "train_seconds": checkpoint.train_seconds})
    path.parent.mkdir(exist_ok=True)
    try:
        with replacing(path) as partial:
            save_file(tensors, partial, {"checkpoint": facts, "crc32": checksum(facts, tensors)})
            partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
    except (SafetensorError, OSError) as error:
        raise OSError(f"could not write {path} ({error}); earlier checkpoints are whole") from None


def save(run: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Add `checkpoint` to a run, and only then delete all but the newest `keep`."""
    write(run / "checkpoints" / f"step_{checkpoint.step:06}.safetensors", checkpoint)
    for old in [file for step, file in saved_steps(run).items() if step <= checkpoint.step][keep:]:
        old.unlink()


def name_in_format_2(name: str) -> str:
    """In format 1, a block held the parameters of its attention and its MLP itself."""
    name = re.sub(r"(/blocks\.\d+\.)(qkv|out|value_mix)\b", r"\1attention.\2", name)
    return re.sub(r"(/blocks\.\d+\.)(up|down)\b", r"\1mlp.\2", name)


def read(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            facts = json.loads(metadata["checkpoint"])
            version, step, seconds = int(facts["format"]), int(facts["step"]), float(facts["train_seconds"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is cut short or is not a checkpoint ({error})") from None
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this release reads up to {FORMAT}; upgrade gpt-speedrun")
    if metadata.get("crc32") != checksum(metadata["checkpoint"], tensors):
        raise DamagedCheckpoint(f"{path} does not match its checksum")
    if version == 1:
        tensors = {name_in_format_2(name): t for name, t in tensors.items()}
    model, optim, probe = (
        {name.removeprefix(f"{part}/"): t for name, t in tensors.items() if name.startswith(f"{part}/")}
        for part in PARTS
    )
    return Checkpoint(step, seconds, model, optim, probe)


def read_latest(run: Path, say: Callable[[str], None]) -> Checkpoint | None:
    """The newest whole checkpoint of a run, or None if it has saved none."""
    paths = list(saved_steps(run).values())
    for path in paths:
        try:
            return read(path)
        except DamagedCheckpoint as error:
            if path == paths[-1]:
                raise UsageError(f"{error}, and there is no earlier one; delete it to start the run again") from None
            say(f"warning: {error}; trying the one before")
    return None


def resume(
    run: Path, ranks: Ranks, model: Any, check_state: Callable[[dict[str, Tensor]], object], say: Callable[[str], None]
) -> Checkpoint | None:
    """The newest whole checkpoint, read by rank 0 and sent to all. Damaged ones after it are set aside.

    It must first pass its probe on `model`, a plain view, which leaves its weights in rank 0's model, and its
    optimizer state must pass `check_state`. A refusal leaves the folder as it was.
    """

    def first() -> Checkpoint | None:
        if latest := read_latest(run, say):
            with original_code_advice(run, "train"):
                load_checked(model, latest.model, latest.probe)
                check_state(latest.optim)
        for step, path in saved_steps(run).items():
            if latest and step > latest.step:  # or it would count among those kept
                path.replace(path.with_suffix(".damaged"))
        return latest

    saved = ranks.on_first(first)
    if (position := ranks.share((saved.step, saved.train_seconds) if saved else None)) is None:
        return None
    weights, optim = (saved.model, saved.optim) if saved else ({}, {})
    return Checkpoint(*position, ranks.share_tensors(weights), ranks.share_tensors(optim))
