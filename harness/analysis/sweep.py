"""Searches settings on one seed, by a grid or by Optuna, and tests the winner on fresh seeds.

A search keeps no state but its run folders. The sampler is seeded, so a second call retraces the first, finds those
runs finished, and goes on from there.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .alternatives import Range, grid, short_name
from .comparison import p_text
from .groups import Group
from .runner import BadSetting, Entry, Runner, tell
from .stats import difference

EDGE = 0.1  # the share of a range, at each end, that counts as its edge
RANDOM_TRIALS = 6  # before Optuna starts to learn from the results
WORST = 1e12  # in seconds: what a miss is charged, times its loss


class Trial(NamedTuple):
    values: dict[str, str]  # as they would be typed
    loss: float = math.inf
    seconds: float | None = None  # to the target
    failure: str | None = None

    def score(self, by: Literal["loss", "seconds"]) -> float:
        """Lower is better. By seconds, those that miss come last, in order of their loss."""
        return self.loss if by == "loss" else self.seconds or WORST * self.loss


def try_values(runner: Runner, make: Callable[[dict[str, str]], Entry], seed: int, values: dict[str, str]) -> Trial:
    """One run of the entry that `make` builds from `values`. Only a failure that they caused lets the search go on."""
    entry = None
    try:
        entry = make(values)
        run = runner.run(entry, seed, "trials")
    except BadSetting as error:
        tell(f"  {short_name(values)}: {error}")
        return Trial(values, failure="failed" if entry else "invalid")
    target = entry.settings["train.target_loss"]
    crossing = run.crossing(target) if target else None
    return Trial(values, run.loss, crossing.seconds if crossing else None, "diverged" if run.diverged else None)


def search(
    attempt: Callable[[dict[str, str]], Trial],
    choices: Mapping[str, Sequence[str]],
    ranges: Mapping[str, Range],
    whole: Collection[str] = (),
    count: int = 20,
    by: Literal["loss", "seconds"] = "loss",
) -> list[Trial]:
    """Trials, best first: the whole grid of `choices`, or if there are `ranges`, `count` of Optuna's picks.

    The keys in `whole` take whole numbers.
    """
    if not ranges:
        return sorted(map(attempt, grid(choices)), key=lambda trial: trial.score(by))
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=RANDOM_TRIALS))
    trials: dict[str, Trial] = {}
    for _ in range(count):
        pick = study.ask()
        values = {key: str(pick.suggest_categorical(key, options)) for key, options in choices.items()}
        for key, (low, high, log, _) in ranges.items():
            if key in whole:
                values[key] = str(pick.suggest_int(key, int(low), int(high), log=log))
            else:  # rounded to about a thousandth of the range, for a config that people can read
                value = pick.suggest_float(key, low, high, log=log)
                digits = 2 - math.floor(math.log10(min(value, high - low) if log else high - low))
                values[key] = repr(min(high, max(low, round(value, digits))))
        if str(values) not in trials:
            trials[str(values)] = attempt(values)
        study.tell(pick, trials[str(values)].score(by))
    return sorted(trials.values(), key=lambda trial: trial.score(by))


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
