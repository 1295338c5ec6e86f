"""Searches settings on one seed, by a grid or by Optuna, and tests the winner on fresh seeds.

A search keeps no state but its run folders. The sampler is seeded, so a second call retraces the first, finds those
runs finished, and goes on from there.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import batched, takewhile
from pathlib import Path
from threading import Lock
from typing import Any, Literal, NamedTuple

from .alternatives import Range, grid, short_name
from .comparison import p_text
from .curves import Point, Run
from .groups import Group
from .runner import BadSetting, Dropped, Entry, Judge, Runner, tell
from .runs import read_curve
from .stats import difference

EDGE = 0.1  # the share of a range, at each end, that counts as its edge
RANDOM_TRIALS = 6  # before Optuna starts to learn from the results
WORST = 1e12  # in seconds: what a miss is charged, times its loss
JUDGED = 0.3, 0.75  # the stretch of its steps in which a trial can be dropped for its loss
LAG = 3  # it is then held against the best trial at so many times less of the way

type Values = dict[str, str]  # as they would be typed
type Goal = Literal["loss", "seconds"]


class Trial(NamedTuple):
    values: Values
    loss: float = math.inf
    seconds: float | None = None  # to the target
    failure: str | None = None

    def score(self, by: Goal) -> float:
        """Lower is better. By seconds, those that miss come last, in order of their loss."""
        return self.loss if by == "loss" else self.seconds or WORST * self.loss


class Trials:
    """Runs the entries that `make` builds from values, on one seed. To `prune` is to drop the hopeless ones early."""

    def __init__(
        self, runner: Runner, make: Callable[[Values], Entry], seed: int, by: Goal = "loss", prune: bool = False
    ) -> None:
        self.runner, self.make, self.seed, self.by, self.prune = runner, make, seed, by, prune
        self.finished: list[tuple[Trial, Run]] = []
        self.making = Lock()

    def attempt(self, values: Values) -> Trial:
        """Only a failure that `values` caused lets the search go on."""
        entry = None
        try:
            with self.making:
                entry = self.make(values)
            run = self.runner.run(entry, self.seed, "trials", self.judge(entry))
        except (BadSetting, Dropped) as error:
            tell(f"  {short_name(values)}: {error}")
            return Trial(values, failure="dropped" if isinstance(error, Dropped) else "failed" if entry else "invalid")
        if run.diverged:
            return Trial(values, failure="diverged")
        target = entry.settings["train.target_loss"]
        crossing = run.crossing(target) if target else None
        self.finished.append((trial := Trial(values, run.loss, crossing.seconds if crossing else None), run))
        return trial

    def judge(self, entry: Entry) -> Judge:
        """Holds a trial against the best that has finished so far. It never takes a verdict back."""
        reason: str | None = None

        def judged(folder: Path) -> str | None:
            nonlocal reason
            if self.prune and self.finished and not reason:
                best, run = min(self.finished, key=lambda pair: pair[0].score(self.by))
                try:
                    curve = read_curve(folder)
                except (ValueError, TypeError, LookupError):  # the trainer says what is wrong with the file
                    return None
                if self.by == "loss":
                    step = far_behind(curve, entry.settings["train.steps"], run)
                else:
                    step = too_late(curve, entry.settings["train.target_loss"], best.seconds)
                reason = f"dropped at step {step:.0f}, far behind {short_name(best.values)}" if step else None
            return reason

        return judged

    def search(
        self, choices: Mapping[str, Sequence[str]], ranges: Mapping[str, Range], whole: Collection[str], count: int
    ) -> list[Trial]:
        """Trials, best first: the whole grid of `choices`, or if there are `ranges`, `count` of Optuna's picks.

        The keys in `whole` take whole numbers.
        """
        tried: dict[str, Trial] = {}

        def run_new(points: Sequence[Values]) -> None:
            new = {str(values): values for values in points if str(values) not in tried}
            tried.update(zip(new, self.runner.lanes.map(self.attempt, new.values()), strict=True))

        if not ranges:
            run_new(grid(choices))
        else:
            import optuna

            optuna.logging.set_verbosity(optuna.logging.ERROR)
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=RANDOM_TRIALS))
            # In rounds, so that no pick depends on which lane was quicker.
            for turns in batched(range(count), self.runner.lanes.count):
                picks = [study.ask() for _ in turns]
                run_new(points := [_suggest(pick, choices, ranges, whole) for pick in picks])
                for pick, values in zip(picks, points, strict=True):
                    study.tell(pick, tried[str(values)].score(self.by))
        return sorted(tried.values(), key=lambda trial: trial.score(self.by))


def _suggest(
    pick: Any, choices: Mapping[str, Sequence[str]], ranges: Mapping[str, Range], whole: Collection[str]
) -> Values:
    values = {key: str(pick.suggest_categorical(key, options)) for key, options in choices.items()}
    for key, (low, high, log, _) in ranges.items():
        if key in whole:
            values[key] = str(pick.suggest_int(key, int(low), int(high), log=log))
        else:  # rounded to about a thousandth of the range, for a config that people can read
            value = pick.suggest_float(key, low, high, log=log)
            digits = 2 - math.floor(math.log10(min(value, high - low) if log else high - low))
            values[key] = repr(min(high, max(low, round(value, digits))))
    return values


def far_behind(curve: Sequence[Point], steps: int, best: Run) -> float | None:
    """The first step at which a trial of `steps` has still not got as low as `best` did in a third of the way.

    A high learning rate trails for most of a run and wins in the cooldown, so merely being behind is no reason.
    """
    for index, point in enumerate(curve):
        if JUDGED[0] <= (share := point.steps / steps) <= JUDGED[1]:
            early = [then.loss for then in best.curve if then.steps <= share / LAG * best.curve[-1].steps]
            if min(own.loss for own in curve[: index + 1]) > max(early[-1], best.loss):
                return point.steps
    return None


def too_late(curve: Sequence[Point], target: float, seconds: float | None) -> float | None:
    """The first step at which a trial has taken over `seconds` and not yet reached the target, so cannot win."""
    above = takewhile(lambda point: point.loss > target, curve)
    return next((point.steps for point in above if seconds and point.seconds > seconds), None)


def edges(best: Mapping[str, str], choices: Mapping[str, Sequence[str]], ranges: Mapping[str, Range]) -> list[str]:
    """A warning for each number whose best value lies at an end of what was searched."""
    places = {}  # from 0 at the low end to 1 at the high end
    for key, (low, high, log, _) in ranges.items():
        scale: Any = math.log if log else float
        places[key] = (scale(float(best[key])) - scale(low)) / (scale(high) - scale(low))
    for key, options in choices.items():
        try:
            numbers, value = [float(option) for option in options], float(best[key])
        except ValueError:
            continue
        places[key] = 0 if value == min(numbers) else 1 if value == max(numbers) else 0.5
    return [
        f"{key}={best[key]} is at the {'low' if place < 0.5 else 'high'} edge of its range; search beyond it."
        for key, place in places.items()
        if min(place, 1 - place) <= EDGE and float(best[key]) != 0
    ]


def loss_verdict(start: Group, best: Group, alpha: float) -> tuple[str | None, str]:
    """Which of the two has the lower final loss on the fresh seeds, if that is sure, and the same in words."""
    for group in best, start:
        if group.diverged:
            return None, f"On fresh seeds, {group.diverged} of {len(group.runs)} runs of {group.name} diverged."
    gap = difference(best.by_seed(lambda run: run.loss), start.by_seed(lambda run: run.loss))
    text = f"On fresh seeds, {best.name} ends {abs(gap.mean):.4f} {'under' if gap.mean < 0 else 'above'} {start.name}"
    if (below := gap.p_below(0)) is None or not gap.error:
        return None, f"{text}. That cannot be tested without seeds that differ."
    if (p := 2 * min(below, 1 - below)) >= alpha:
        return None, f"{text}, which may be noise ({p_text(p)}): more seeds are needed."
    return (best if gap.mean < 0 else start).name, f"{text} ({p_text(p)})."
