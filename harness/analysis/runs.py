"""Reads runs: this project's run folders, and modded-nanogpt's logs of either track."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..config_files import flatten
from ..errors import UsageError
from ..run_folder import CONFIG, METRICS, SUMMARY, THEN, WEIGHTS, read_summary, whole_lines

FINEWEB, FINEWEB_TARGET = "FineWeb", 3.28
FINEWEB_SETTINGS = {
    "data.source": "fineweb10B",
    "data.val_source": None,
    "data.vocab_size": 50257,
    "data.val_tokens": 10_485_760,
    "data.val_offset": 0,
}
MAX_LOG_BYTES = 2**26
RECORDS = Path(__file__).resolve().parents[2] / "logs" / "records"  # the project's own, among a checkout's runs
# All are anchored at the start of a line, because the source at the top of a log holds the same words.
VALIDATION = re.compile(
    r"^step:(?P<step>\d+)/(?P<steps>\d+) (?P<losses>val_loss:.*?) train_time:(?P<time>\d+\.?\d*)(?P<unit>m?s)\b", re.M
)
TRACK_3_GPUS = re.compile(r"^Running PyTorch .* on (.+) with world_size (\d+)", re.M)
NVIDIA_SMI_GPU = re.compile(r"^\| +\d+ +(NVIDIA .+?)  ", re.M)


class Point(NamedTuple):
    """One validation."""

    steps: float
    seconds: float
    loss: float


@dataclass
class Run:
    """A run that has ended, by taking all its steps or by diverging."""

    path: Path
    curve: list[Point]
    diverged: bool = False
    seed: int = 0  # a peer's log names none, so a hash of its curve stands in
    target: float | None = None
    validation: str | None = None  # names the validation tokens
    hardware: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key; and, in brackets, what else shaped the run
    peer: bool = False
    engine: dict[str, str] = field(default_factory=dict)  # what really ran, as far as the run recorded it

    @property
    def edited(self) -> bool:
        """Whether it was resumed with other code, so that no one version made it."""
        return THEN in str(self.settings.get("(code)"))

    @property
    def loss(self) -> float:
        """The final validation loss; infinite if the run diverged."""
        return math.inf if self.diverged else self.curve[-1].loss

    def first_under(self, target: float) -> Point | None:
        """The first validation at or under the target. A run that ends above the target has none."""
        if self.loss > target:
            return None
        return next(point for point in self.curve if point.steps and point.loss <= target)

    def crossing(self, target: float) -> Point | None:
        """Where the curve crosses the target: interpolated, though not from step 0, where it is far from straight."""
        after = self.first_under(target)
        if after is None or not (index := self.curve.index(after)) or not (before := self.curve[index - 1]).steps:
            return after
        share = (before.loss - target) / (before.loss - after.loss)
        return Point(*(start + share * (end - start) for start, end in zip(before, after, strict=True)))


def read_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs in and under `paths`, each once, and a line for each thing that had to be left out."""
    runs, problems, seen = [], [], set()
    for given in paths:
        if not (found := list(_candidates(given))):
            problems.append(f"{given} holds no run folder and no .txt or .log file")
        for path in found:
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            try:
                for run in [read_folder(path)] if path.is_dir() else _read_log(path):
                    runs.append(run)  # one by one, as a log's last trial may be cut short
            except UsageError as error:
                problems.append(str(error))
            except OSError as error:
                problems.append(f"{error.filename or path} cannot be read: {error.strerror}")
    return runs, problems


def _candidates(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path.parent if path.exists() and (path.parent / SUMMARY).exists() else path
    elif (path / SUMMARY).exists() or (path / METRICS).exists():
        yield path
    elif not all((path / name).exists() for name in (CONFIG, WEIGHTS)):  # an export has no curve
        for inner in sorted(path.glob("[!.]*")):
            shipped = inner.name == RECORDS.name and inner.resolve() == RECORDS
            if (inner.is_dir() and not shipped) or inner.suffix in (".txt", ".log"):
                yield from _candidates(inner)


def read_folder(folder: Path) -> Run:
    """A run folder. Its checkpoints and log.txt are not needed."""
    summary = read_summary(folder)
    if summary["status"] == "interrupted":
        raise UsageError(f"{folder} is unfinished; `speedrun train` with its name resumes it")
    diverged = summary["status"] == "diverged"
    try:
        rows = json.loads(f"[{','.join(line for line in whole_lines(folder / METRICS) if 'val_loss' in line)}]")
        curve = [Point(int(row["step"]), float(row["train_seconds"]), float(row["val_loss"])) for row in rows]
        whole = diverged or (curve[-1].steps == summary["steps"] and _is_sound(curve))
    except (ValueError, TypeError, LookupError):
        whole = False
    if not whole:
        raise UsageError(f"{folder / METRICS} is missing, damaged or cut short")
    try:
        settings = _read_settings(folder / CONFIG)
    except (yaml.YAMLError, AttributeError):
        raise UsageError(f"{folder / CONFIG} is damaged") from None
    settings |= {"(code)": summary.get("code_fingerprint"), "(training data)": summary.get("train_fingerprint")}
    validation = FINEWEB if FINEWEB_SETTINGS.items() <= settings.items() else summary.get("val_fingerprint")
    seed, target = settings.pop("seed", 0), summary.get("target_loss")
    return Run(folder, curve, diverged, seed, target, validation, _hardware(summary), settings, engine=_engine(summary))


def _engine(summary: dict[str, Any]) -> dict[str, str]:
    facts = summary.get("engine")
    return {key: str(value) for key, value in facts.items()} if isinstance(facts, dict) else {}


def _hardware(summary: dict[str, Any]) -> str | None:
    facts = summary.get("hardware")
    if not facts:
        return None
    parts = [v if k == "device" else f"{k}={v}" for k, v in facts.items()] if isinstance(facts, dict) else [facts]
    return f"{summary.get('world_size', 1)} × {', '.join(map(str, parts))}"


def _is_sound(curve: Sequence[Point]) -> bool:
    """Whether the run got anywhere, with finite figures and a clock that ran."""
    timed = all(0 < point.seconds < math.inf for point in curve if point.steps)
    return timed and curve[-1].steps > 0 and all(math.isfinite(point.loss) for point in curve)


def _read_settings(path: Path) -> dict[str, Any]:
    """Like `yaml.safe_load`, at a speed that lets a thousand configs be read: most of their values repeat."""

    def value(node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {key.value: value(inner) for key, inner in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [value(inner) for inner in node.value]
        return node.value if getattr(node, "style", None) else _plain_scalar(node.value)

    return flatten(value(yaml.compose(path.read_bytes(), yaml.CBaseLoader)))


@cache
def _plain_scalar(text: str) -> Any:
    return yaml.load(text, yaml.CSafeLoader)


def _read_log(path: Path) -> Iterator[Run]:
    """The runs in a modded-nanogpt log. Track 3 writes one trial after another into the same file."""
    if path.stat().st_size > MAX_LOG_BYTES:
        raise UsageError(f"{path} is too large to be a log")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if not (lines := list(VALIDATION.finditer(text))):
        what = "has no line like `step:S/N val_loss:L train_time:T`" if text.strip() else "is empty"
        raise UsageError(f"{path} {what}")
    try:
        points = [_point(line) for line in lines]
    except ValueError:
        raise UsageError(f"{path} is damaged: a validation loss in it is not a number") from None

    hardware = None
    if named := TRACK_3_GPUS.search(text):
        hardware = f"{named[2]} × {named[1]}"
    elif gpus := NVIDIA_SMI_GPU.findall(text):
        hardware = f"{len(gpus)} × {gpus[0]}"
    source = hash(text[: max(0, text.find("\n" + "=" * 100))])

    starts = [i for i, point in enumerate(points) if not i or point.steps < points[i - 1].steps]
    for start, end in pairwise([*starts, len(points)]):
        curve, steps = points[start:end], int(lines[start]["steps"])
        finite = [point for point in curve if math.isfinite(point.loss)]
        diverged = len(finite) < len(curve)
        if not diverged and curve[-1].steps < steps:
            raise UsageError(f"{path} is cut short, at step {curve[-1].steps} of {steps}")
        if not diverged and not _is_sound(curve):
            raise UsageError(f"{path} is damaged: its clock does not run")
        seed, settings = hash(tuple(finite)), {"(source)": source, "(steps)": steps}
        yield Run(path, finite, diverged, seed, FINEWEB_TARGET, FINEWEB, hardware, settings, peer=True)


def _point(line: re.Match[str]) -> Point:
    losses = dict(word.partition(":")[::2] for word in line["losses"].split())
    loss = float(losses.get("val_ema_loss") or losses["val_loss"])  # an entry that averages weights is scored on those
    return Point(int(line["step"]), float(line["time"]) / (1000 if line["unit"] == "ms" else 1), loss)
