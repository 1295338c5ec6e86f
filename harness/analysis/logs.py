"""The speedrun's log convention, which this project shares with its peers: lines of `step:S/N val_loss:L ...`."""

import re
from itertools import pairwise
from pathlib import Path

from ..errors import UsageError
from .curves import Point

MAX_LOG_BYTES = 2**26
# Anchored at the start of a line, because the source at the top of a log holds the same words.
VALIDATION = re.compile(
    r"^step:(?P<step>\d+)/(?P<steps>\d+) (?P<losses>val_loss:.*?) train_time:(?P<time>\d+\.?\d*)(?P<unit>m?s)\b", re.M
)


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_LOG_BYTES:
        raise UsageError(f"{path} is too large to be a log")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def trials(path: Path, text: str) -> list[tuple[list[Point], int]]:
    """The curve of each trial in a log, and the steps of its schedule. Track 3 writes many into one file."""
    if not (lines := list(VALIDATION.finditer(text))):
        what = "has no line like `step:S/N val_loss:L train_time:T`" if text.strip() else "is empty"
        raise UsageError(f"{path} {what}")
    try:
        points = [_point(line) for line in lines]
    except ValueError:
        raise UsageError(f"{path} is damaged: a validation loss in it is not a number") from None
    starts = [i for i, point in enumerate(points) if not i or point.steps < points[i - 1].steps]
    return [(points[start:end], int(lines[start]["steps"])) for start, end in pairwise([*starts, len(points)])]


def _point(line: re.Match[str]) -> Point:
    losses = dict(word.partition(":")[::2] for word in line["losses"].split())
    loss = float(losses.get("val_ema_loss") or losses["val_loss"])  # an entry that averages weights is scored on those
    return Point(int(line["step"]), float(line["time"]) / (1000 if line["unit"] == "ms" else 1), loss)
