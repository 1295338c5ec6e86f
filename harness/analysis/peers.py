"""Reads modded-nanogpt's logs: what each raced for, which are trials of one experiment, and which are whole."""

import ast
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from ..run_folder import RULE
from .curves import FINEWEB, FINEWEB_TOKENS, Point, Run, is_sound
from .logs import VALIDATION, trials

SMALL_TARGET, MEDIUM_TARGET = 3.28, 2.92  # of tracks 1 and 3, and of track 2
TRACK_3_BATCH = 524_288
LEAST_START, LEAST_END = 10.0, 2.7  # of the loss on FineWeb; a blind guess over GPT-2's tokens has 10.8
VAL_SHARDS = re.compile(r"[\w.-]+_val_[\w*]*\.bin")
VAL_TOKENS = re.compile(r"^\s*val_tokens\b[^=\n]*= *(\d[\d_]*)(?: *\* *(\d[\d_]*))? *(?:#|$)", re.M)
TRACK_3_GPUS = re.compile(r"^Running (?:PyTorch .* )?on (?:device_name=)?(.+?) +with world_size[ =](\d+)", re.M)
NVIDIA_SMI_GPU = re.compile(r"^\| +\d+ +(NVIDIA .+?)  ", re.M)
# Statements that tell the trials of one experiment apart, or that do nothing.
INCIDENTAL = re.compile(r"(\w+\.)?(seed|run_id|logfile)(: \w+)? = |(print0?|os\.makedirs)\(|['\"]", re.I)
SEED_FOLDER = re.compile(r"seed[_-]?\d+", re.I)
NUMBERING = re.compile(r"[0-9a-f]{4,}|[\d\W_]")  # in a file's name


def read_peer(path: Path, text: str) -> list[Run]:
    """Every trial in a log, whole or not."""
    curves, first = trials(path, text), next(VALIDATION.finditer(text))
    header, folder = text[: first.start()], path.resolve().parent
    source, ruled, _ = header.removeprefix(f"{RULE}\n").partition(f"\n{RULE}")
    settings = {
        "(source)": _meaning(source) if ruled else None,
        "(folder)": folder.parent if SEED_FOLDER.fullmatch(folder.name) else folder,  # another may be another machine's
        "train.batch_tokens": TRACK_3_BATCH if first["unit"] == "s" else None,  # only track 3 logs in seconds
    }
    runs = []
    for curve, steps in curves:
        finite = [point for point in curve if math.isfinite(point.loss)]
        diverged, validation = len(finite) < len(curve), _validation(header, finite) or f"unknown, in {folder}"
        target = None
        if validation.startswith(FINEWEB) and not diverged:  # a log does not name its track
            target = min(SMALL_TARGET, MEDIUM_TARGET, key=lambda target: abs(target - curve[-1].loss))
        seed, own = hash(tuple(finite)), settings | {"train.steps": steps}
        runs.append(Run(path, finite, diverged, seed, target, validation, _hardware(header), own, peer=True))
    return runs


def _validation(header: str, curve: Sequence[Point]) -> str | None:
    """The validation data that the source names. With none named it is FineWeb, if the losses could be FineWeb's."""
    if shards := VAL_SHARDS.findall(header):
        name = FINEWEB if any(shard.startswith("fineweb_val_") for shard in shards) else shards[0]
    elif all(point.loss >= (LEAST_END if point.steps else LEAST_START) for point in curve):
        name = FINEWEB
    else:
        return None
    tokens = int(given[1]) * int(given[2] or 1) if (given := VAL_TOKENS.search(header)) else FINEWEB_TOKENS
    return name if tokens == FINEWEB_TOKENS else f"{name}, {tokens:,} tokens"


def _hardware(header: str) -> str | None:
    if named := TRACK_3_GPUS.search(header):
        return f"{named[2]} × {named[1]}"
    gpus = NVIDIA_SMI_GPU.findall(header)
    return f"{len(gpus)} × {gpus[0]}" if gpus else None


@lru_cache(16)
def _meaning(source: str) -> int:
    """A hash of source code, less its comments, annotations and `INCIDENTAL` statements."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return hash(source)
    node: Any
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(getattr(node, "body", None), list):
            node.body = [statement for statement in node.body if not _is_incidental(statement)]
    return hash(ast.dump(tree))


def _is_incidental(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr) and bool(
        INCIDENTAL.match(ast.unparse(statement))
    )


def whole_trials(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """`runs` less the peers' trials that cannot be counted, and a line on each of those."""
    experiments, reasons = defaultdict(list), {}
    _tell_apart_by_name([run for run in runs if run.peer and not run.settings["(source)"]])
    for run in runs:
        if run.peer:
            experiments[str(run.settings), run.validation].append(run)
    for members in experiments.values():
        originals: dict[Point, Run] = {}
        for run in sorted((run for run in members if not run.diverged), key=lambda run: -len(run.curve)):
            if (original := originals.setdefault(run.curve[-1], run)) is not run:
                reasons[id(run)] = f"{run.path} repeats a trial of {original.path}"
        distinct = list(originals.values())
        for run in distinct:
            end = min(_last_step(distinct), _last_step([other for other in distinct if other.hardware == run.hardware]))
            if flaw := _flaw(run, end):
                reasons[id(run)] = f"{run.path} {flaw}"
            elif end < run.settings["train.steps"]:
                run.settings["(stopped at)"] = end
    return [run for run in runs if id(run) not in reasons], list(reasons.values())


def _tell_apart_by_name(runs: Sequence[Run]) -> None:
    """With no source to go by, series of files such as `baseline0`, `baseline1` and `new0`, `new1` are experiments."""
    series = defaultdict[Path, Counter[str]](Counter)
    for run in runs:
        series[run.settings["(folder)"]][NUMBERING.sub("", run.path.stem)] += 1
    for run in runs:
        name = NUMBERING.sub("", run.path.stem)
        if run.path.parent.resolve() == (folder := run.settings["(folder)"]) and min(series[folder].values()) > 1:
            run.settings["(name)"] = name


def _last_step(runs: Sequence[Run]) -> float:
    """Where an experiment's trials end. Track 3 lets them stop early, under the target, if all stop at one step."""
    settings, furthest = runs[0].settings, max(run.curve[-1].steps for run in runs)
    losses = [run.loss for run in runs if run.curve[-1].steps == furthest]
    early = settings["train.batch_tokens"] == TRACK_3_BATCH and len(losses) > max(1, len(runs) / 2)
    return furthest if early and fmean(losses) <= SMALL_TARGET else settings["train.steps"]


def _flaw(run: Run, end: float) -> str | None:
    first, last = run.curve[0], run.curve[-1]
    if last.steps < end:
        return f"is cut short, at step {last.steps} of {run.settings['train.steps']}"
    if 0 < first.steps < last.steps and first.loss <= (run.target or 0):
        return f"has lost its start: it is under the target at its first line, step {first.steps}"
    return None if is_sound(run.curve) else "is damaged: its clock does not run"
