"""Finds the shortest schedule on which each config meets the target, and races those."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from .comparison import ALPHA
from .groups import Group
from .runner import Entry, Runner, tell
from .stats import Estimate, critical_t, estimate

SEARCH_SEEDS = 3
ATTEMPTS = 2  # at confirming; each is tested at its share of the significance level
CUT = 0.8  # the confirming seeds also run this share of the steps, so that the verdict can interpolate
MOST_PROBES, TOLERANCE, MOST_GROWTH = 10, 0.03, 8
SLOPE_SPAN = 0.15  # the least gap in log steps over which a slope stands out from the noise


class Fit(NamedTuple):
    """A config's final loss near the target, as a straight line in the logarithm of its steps."""

    steps: int
    loss: Estimate  # at `steps`
    slope: float  # the fall in loss for each factor of e

    def steps_for(self, target: float, seeds: int, alpha: float) -> int:
        """The length at which so many seeds will probably show that the mean loss is under the target."""
        spread = self.loss.error * math.sqrt(self.loss.freedom + 1)
        margin = spread * (critical_t(alpha, seeds - 1) / math.sqrt(seeds) + 1)
        return math.ceil(self.steps * _growth(self.loss.mean - target + margin, self.slope))


def _growth(excess: float, slope: float) -> float:
    """The factor on the steps that removes `excess` loss, trusted up to doubling or halving."""
    return math.exp(max(-math.log(2), min(math.log(2), excess / max(slope, 1e-9))))


def at_length(entry: Entry, steps: int) -> Entry:
    return entry.changed({"train.steps": steps, "train.val_every": 0})


def cut(entry: Entry, steps: int) -> Entry:
    """The shorter schedule that is run beside one of `steps`."""
    return at_length(entry, math.ceil(CUT * steps))


def search(runner: Runner, entry: Entry, target: float, seeds: Sequence[int]) -> Fit | None:
    """Find where the final loss meets the target by the secant method on one seed; then measure the noise there.

    Returns None if a run diverges, or if the target is out of reach.
    """
    tell(f"Searching for the shortest schedule of {entry.name}")
    steps, losses = entry.settings["train.steps"], dict[int, float]()
    most = MOST_GROWTH * steps
    for _ in range(MOST_PROBES):
        losses[steps] = runner.run(at_length(entry, steps), seeds[0], "search").loss
        if math.isinf(losses[steps]):
            return None
        near = min(losses, key=lambda length: abs(losses[length] - target))
        apart = [length for length in losses if abs(math.log(length / near)) >= SLOPE_SPAN]
        if not apart:
            steps = math.ceil(near * 1.25) if losses[near] > target or near == 1 else math.floor(near / 1.25)
            continue
        far = min(apart, key=lambda length: abs(math.log(length / near)))
        slope = (losses[near] - losses[far]) / math.log(far / near)
        steps = min(most, math.ceil(near * _growth(losses[near] - target, slope)))
        if any(abs(math.log(length / steps)) < TOLERANCE for length in losses):
            break
    if slope <= 0 or (min(losses.values()) > target and steps == most):
        return None
    others = [runner.run(at_length(entry, near), seed, "search").loss for seed in seeds[1:]]
    return Fit(near, estimate([losses[near], *others]), slope) if all(map(math.isfinite, others)) else None


def fitted_race(
    runner: Runner, entries: Sequence[Entry], target: float, seeds: range, alpha: float = ALPHA
) -> tuple[list[Group], list[str]]:
    """Fit each entry's steps, and confirm on `seeds`. Returns the confirming runs, and a line on each entry.

    If one is not confirmed, it is lengthened and all run again, on as many of the following seeds.
    """
    level, count = alpha / ATTEMPTS, len(seeds)
    fits = runner.lanes.map(partial(search, runner, target=target, seeds=search_seeds(seeds)), entries)
    lengths = [
        fit.steps_for(target, count, level) if fit else entry.settings["train.steps"]
        for entry, fit in zip(entries, fits, strict=True)
    ]
    for attempt in range(1, ATTEMPTS + 1):
        tell(f"Confirming on fresh seeds, {seeds[0]} to {seeds[-1]}")
        groups = runner.interleave(list(map(at_length, entries, lengths)), seeds, f"attempt{attempt}")
        chances = [group.loss().p_below(target) for group in groups]
        short = {i: fit.slope for i, fit in enumerate(fits) if fit and (p := chances[i]) is not None and p >= level}
        if not short or attempt == ATTEMPTS:
            break
        for i, slope in short.items():
            longer = Fit(lengths[i], groups[i].loss(), slope).steps_for(target, count, level)
            lengths[i] = max(lengths[i] + 1, longer)
        seeds = range(seeds.stop, seeds.stop + count)

    tell("Measuring what fewer steps would cost")
    cuts = {i: cut(entries[i], lengths[i]) for i, fit in enumerate(fits) if fit}
    for i, shorter in zip(cuts, runner.interleave(list(cuts.values()), seeds, "shorter"), strict=True):
        groups[i].shorter = shorter

    notes = []
    for entry, fit, steps, p in zip(entries, fits, lengths, chances, strict=True):
        if not fit:
            notes.append(f"{entry.name}: the search diverged or never met the target, so train.steps stays {steps}.")
        else:
            state = "confirmed" if p is not None and p < level else "NOT confirmed"
            notes.append(
                f"{entry.name}: train.steps={steps} is {state} at p < {level:g}, seeds {seeds[0]} to {seeds[-1]}."
            )
    return groups, notes


def interpolated_race(runner: Runner, entries: Sequence[Entry], seeds: range) -> list[Group]:
    """The last part of a fitted race, for lengths that are already known to be about right."""
    lengths = [entry.settings["train.steps"] for entry in entries]
    groups = runner.interleave([*map(at_length, entries, lengths), *map(cut, entries, lengths)], seeds)
    for group, shorter in zip(groups, groups[len(entries) :], strict=False):
        group.shorter = shorter
    return groups[: len(entries)]


def search_seeds(seeds: range) -> list[int]:
    """Seeds far from those that confirm, so that a search is reused when more of those are asked for."""
    return [(seeds.start + 1_000_000 + i) % 2**32 for i in range(SEARCH_SEEDS)]
