"""Checkpoints: one safetensors file for each saved step, with a checksum over all that it holds.

Weights are keyed `model/<parameter>` and optimizer state `optim/<parameter>/<name>`, whatever the number of ranks.
The model's outputs on the probe are `probe/<output>`.

A sharded table's entries have no rows in that file. They are in a folder beside it, in files of the same kind, which
are all on disk before it takes its name: see `table_files`.
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from . import probe, table_files
from .errors import UsageError
from .files import replacing
from .ranks import Ranks
from .source import original_code_advice

FORMAT, WITH_TABLES = 2, 3
ALONE = Ranks(0, 1, torch.device("cpu"))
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
    cuts: dict[str, list[int]] = field(
        default_factory=dict
    )  # the first rows of each sharded table's parts, and its end

    def entries(self) -> dict[str, Tensor]:
        return {f"{part}/{name}": tensor for part in PARTS for name, tensor in getattr(self, part).items()}

    def add(self, entries: Mapping[str, Tensor]) -> "Checkpoint":
        for key, tensor in entries.items():
            part, _, name = key.partition("/")
            if part in PARTS:
                getattr(self, part)[name] = tensor
        return self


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
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in checkpoint.entries().items()}
    tables = {"format": WITH_TABLES, "cuts": checkpoint.cuts} if checkpoint.cuts else {}
    facts = json.dumps({"format": FORMAT, "step": checkpoint.step, "train_seconds": checkpoint.train_seconds} | tables)
    path.parent.mkdir(exist_ok=True)
    try:
        with replacing(path) as file:
            save_file(tensors, file, {"checkpoint": facts, "crc32": checksum(facts, tensors)})
            file.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
    except (SafetensorError, OSError) as error:
        raise OSError(f"could not write {path} ({error}); earlier checkpoints are whole") from None


def save(
    run: Path, checkpoint: Checkpoint, keep: int, ranks: Ranks = ALONE, shares: table_files.Shares | None = None
) -> None:
    """Add rank 0's `checkpoint` to a run, and only then delete all but the newest `keep`.

    Each rank's `checkpoint` has its own rows of the tables in `shares`.
    """
    path = run / "checkpoints" / f"step_{checkpoint.step:06}.safetensors"
    blank = partial(Checkpoint, checkpoint.step, ranks.share(checkpoint.train_seconds))
    if shares:
        own, cuts = checkpoint.entries(), {name: share.cuts for name, share in shares.items()}
        table_files.write_parts(path, own, shares, ranks, lambda file, part: write(file, blank({}, {}).add(part)))
        empty = {
            key: t.new_empty(0, *t.shape[1:]) for name in shares for key, t in table_files.by_rows(own, name).items()
        }
        checkpoint = blank({}, {}, cuts=cuts).add(own | empty)

    def first() -> None:
        write(path, checkpoint)
        for old in [file for step, file in saved_steps(run).items() if step <= checkpoint.step][keep:]:
            old.unlink()
        for folder in set(run.glob("checkpoints/step_*.tables")) - set(
            map(table_files.folder_of, saved_steps(run).values())
        ):
            shutil.rmtree(folder)

    ranks.on_first(first)


def name_in_format_2(name: str) -> str:
    """In format 1, a block held the parameters of its attention and its MLP itself."""
    name = re.sub(r"(/blocks\.\d+\.)(qkv|out|value_mix)\b", r"\1attention.\2", name)
    return re.sub(r"(/blocks\.\d+\.)(up|down)\b", r"\1mlp.\2", name)


def read_file(path: Path) -> Checkpoint:
    """With no rows of sharded tables."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            facts = json.loads(metadata["checkpoint"])
            version, step, seconds = int(facts["format"]), int(facts["step"]), float(facts["train_seconds"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is cut short or is not a checkpoint ({error})") from None
    if version > WITH_TABLES:
        raise UsageError(
            f"{path} has format {version}, and this release reads up to {WITH_TABLES}; upgrade gpt-speedrun"
        )
    if metadata.get("crc32") != checksum(metadata["checkpoint"], tensors):
        raise DamagedCheckpoint(f"{path} does not match its checksum")
    if version == 1:
        tensors = {name_in_format_2(name): t for name, t in tensors.items()}
    return Checkpoint(step, seconds, {}, {}, cuts=facts.get("cuts", {})).add(tensors)


def read_part(checkpoint: Checkpoint, file: Path) -> dict[str, Tensor]:
    if not file.exists():
        raise DamagedCheckpoint(f"{file} is missing")
    part = read_file(file)
    if (part.step, part.train_seconds) != (checkpoint.step, checkpoint.train_seconds):
        raise DamagedCheckpoint(f"{file} is part of another checkpoint")
    return part.entries()


def with_rows(saved: Checkpoint, path: Path, ranks: Ranks, shares: table_files.Shares) -> Checkpoint:
    """Adds this rank's rows of the tables in `shares`, and all the rows of any other."""
    bounds = {
        name: shares[name].bounds if name in shares else [0, *cuts[-1:] * ranks.size]
        for name, cuts in saved.cuts.items()
    }
    return saved.add(
        table_files.read_parts(path, saved.entries(), saved.cuts, bounds, ranks, partial(read_part, saved))
    )


def read(path: Path) -> Checkpoint:
    """All of it, in the host's memory."""
    return with_rows(read_file(path), path, ALONE, {})


def read_and_check(path: Path) -> Checkpoint:
    """As `read_file`, once each part of its tables has been found whole."""
    saved = read_file(path)
    for *_, file in table_files.parts(path, saved.cuts):
        read_part(saved, file)
    return saved


def read_latest(run: Path, say: Callable[[str], None], read: Callable[[Path], Checkpoint] = read) -> Checkpoint | None:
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


def resume(run: Path, ranks: Ranks, model: Any, router: Any, say: Callable[[str], None]) -> Checkpoint | None:
    """The newest whole checkpoint, read by rank 0 and sent to all. Damaged ones after it are set aside.

    It must first pass its probe on `model`, a plain view, which leaves its weights in the model, and its optimizer
    state must fit `router`. A refusal leaves the folder as it was. A rank gets only its own rows of sharded tables.
    """
    latest = ranks.on_first(lambda: read_latest(run, say, read_and_check))
    if (facts := ranks.share((latest.step, latest.train_seconds, latest.cuts) if latest else None)) is None:
        return None
    step, seconds, cuts = facts
    saved = Checkpoint(step, seconds, {}, {}, cuts=cuts).add(ranks.share_tensors(latest.entries() if latest else {}))
    with_rows(saved, saved_steps(run)[step] if latest else run, ranks, model.shares())

    def load() -> None:
        with original_code_advice(run, "train"):
            model.load_weights(saved.model)
            router.read_state(saved.optim)

    def check() -> None:
        with original_code_advice(run, "train"):
            probe.check(model, saved.probe)
        for later, path in saved_steps(run).items():
            if later > step:  # or it would count among those kept
                path.replace(path.with_suffix(".damaged"))

    ranks.on_first(load)  # which alone can say where the run's own code is
    if cuts and ranks.rank:
        load()
    router.fetch_exact(model.table_rows(probe.tokens(model)))
    ranks.on_first(check)
    return saved
