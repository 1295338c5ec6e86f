"""A run's validation curve, and where it crosses a target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..run_folder import THEN

FINEWEB, FINEWEB_TOKENS = "FineWeb", 10_485_760  # the speedrun's validation tokens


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
    overlap: float | None = None  # the share of its validation tokens that its training text holds
    text: str | None = None  # names the text that those tokens spell
    bits_per_nat: float | None = None  # turns its loss into bits per byte
    in_bits: bool = False  # whether that has been done to its curve and its target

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


def is_sound(curve: Sequence[Point]) -> bool:
    """Whether the run got anywhere, with finite figures and a clock that ran."""
    timed = all(0 < point.seconds < math.inf for point in curve if point.steps)
    return timed and curve[-1].steps > 0 and all(math.isfinite(point.loss) for point in curve)
