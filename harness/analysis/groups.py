"""Groups of runs that differ only by seed, and how long a group takes to reach a target."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from .curves import Run
from .stats import Estimate, estimate

# These change neither what a run computes nor what its clock counts.
IGNORED_KEYS = ("seed", "run.", "wandb.", "train.save_every", "train.keep_checkpoints", "train.target_loss")
DATED_NAME = re.compile(r"\d{4}-\d\d-\d\d_\d{6}_")  # of a run folder that the trainer named
RACE_SUFFIX = re.compile(r"-[0-9a-f]{8}$")  # of a folder that a race named
SEED_SUFFIX = re.compile(r"[-_]seed\d+$")
BySeed = dict[Hashable, float]
Axis = Literal["steps", "seconds"]


@dataclass
class Group:
    name: str
    runs: list[Run]
    shorter: "Group | None" = None  # of a fitted schedule: the same seeds on fewer steps

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs)

    @property
    def seeds(self) -> int:
        return len({run.seed for run in self.runs})

    def by_seed(self, figure: Callable[[Run], float]) -> BySeed:
        """One value for each seed. Reruns of a seed are averaged, as they are not independent."""
        values = defaultdict(list)
        for run in self.runs:
            values[run.seed].append(figure(run))
        return {seed: fmean(repeats) for seed, repeats in values.items()}

    def engine(self, keys: Sequence[str]) -> dict[str, Counter[str]]:
        """For those of `keys` that its runs recorded, how many runs had each value."""
        counts = {key: Counter(run.engine[key] for run in self.runs if key in run.engine) for key in keys}
        return {key: values for key, values in counts.items() if values}

    def loss(self) -> Estimate:
        """The final validation loss. It is infinite, and tests nothing, if any run diverged."""
        if self.diverged:
            return Estimate(math.inf, 0, 0)
        return estimate(list(self.by_seed(lambda run: run.loss).values()))

    def time_bounds(self, target: float, axis: Axis) -> tuple[BySeed, BySeed | None]:
        """The least and the most that each seed can be said to need. The two are equal when every run met the target.

        A run that misses needs at least its whole length. If the mean final loss still meets the target, the whole
        length of every run is enough; if not, there is no upper bound. No run may have diverged.
        """
        reached = self.loss().mean <= target
        if reached and self.shorter and self.loss().mean < self.shorter.loss().mean < math.inf:
            times = self._between(self.shorter, target, axis)
            return times, times
        least = self.by_seed(lambda run: getattr(run.crossing(target) or run.curve[-1], axis))
        if all(run.loss <= target for run in self.runs):
            return least, least
        return least, self.by_seed(lambda run: getattr(run.curve[-1], axis)) if reached else None

    def _between(self, shorter: "Group", target: float, axis: Axis) -> BySeed:
        """The length of the schedule that would end right at the target, interpolated in its logarithm.

        A fitted length is itself noisy, so a test on it would tell equal configs apart. Here each seed's value
        carries that seed's luck on both schedules, to first order (the delta method), so their spread is honest.
        """
        rise = shorter.loss().mean - self.loss().mean
        share = (target - self.loss().mean) / rise  # of the way to the shorter schedule
        cut = shorter.runs[0].curve[-1].steps / self.runs[0].curve[-1].steps
        short_losses = shorter.by_seed(lambda run: run.loss)

        def length(run: Run) -> float:
            loss = run.loss + share * (short_losses[run.seed] - run.loss)
            return getattr(run.curve[-1], axis) * cut ** max(-10, min(10, share + (target - loss) / rise))

        return self.by_seed(length)


def relevant(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(IGNORED_KEYS)}


def why_idle(key: str, configs: Sequence[Mapping[str, Any]]) -> str | None:
    """A message if `key` is a setting of an optimizer that none of `configs` uses."""
    if not (named := re.match(r"(optim\.\w+)\.(\w+)\.", key)) or named[2] == "schedule":
        return None
    switch, part = f"{named[1]}.use", named[2]
    used = [config[switch] for config in configs if switch in config]
    imported = [name for name in used if "." in name]
    # A class of the user's own may extend a built-in optimizer, and then takes its settings.
    heeded = imported if part == "args" else part in used or any(not name.startswith("torch.") for name in imported)
    wanted = "package.Class" if part == "args" else part
    return f"{key} has no effect while {switch}={used[0]}; add {switch}={wanted}" if used and not heeded else None


def differences(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """For each group, its values of the settings that are not the same in all. A peer's log has no settings.

    An optimizer's settings count only among the groups that use it, unless nothing else sets the groups apart.
    """
    own = {place: group.runs[0].settings for place, group in enumerate(groups) if not group.runs[0].peer}

    def varies(key: str, places: Sequence[int]) -> bool:
        return any(own[place].get(key) != own[places[0]].get(key) for place in places)

    keys = relevant(dict.fromkeys(key for settings in own.values() for key in settings))
    everywhere = {key: list(own) for key in keys if varies(key, list(own))}
    users = {key: [place for place in own if not why_idle(key, [own[place]])] for key in everywhere}
    found: list[dict[str, Any]] = [{} for _ in groups]
    for key, places in ({key: users[key] for key in users if varies(key, users[key])} or everywhere).items():
        for place in places:
            found[place][key] = own[place].get(key)
    return found


def engine_differences(groups: Sequence[Group]) -> list[str]:
    """The keys of `engine` on which two runs disagree. What a run did not record is unknown, and no difference."""
    choices = dict.fromkeys(choice for group in groups for run in group.runs for choice in run.engine.items())
    return [key for key, values in Counter(key for key, _ in choices).items() if values > 1]


def as_typed(settings: Mapping[str, Any]) -> str:
    """Settings as `key=value` words."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(text, value))}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key}: {text(item)}' for key, item in value.items() if item is not None)}}}"
        return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    return " ".join(f"{key}={text(value)}" for key, value in settings.items())


def unique(names: Iterable[str]) -> list[str]:
    """`names`, with a number after each repeat."""
    seen, result = Counter[str](), []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return result


def group_runs(runs: Sequence[Run], given: Collection[Path] = ()) -> list[Group]:
    """Runs that differ only by seed, in order of appearance.

    A run that was resumed after an edit is a group by itself. The paths that were `given` only help to name groups.
    """
    sets, singly = defaultdict(list), set(given)
    for run in runs:
        settings = str(sorted(relevant(run.settings).items()))
        sets[run.edited and run.path, settings, run.validation, run.hardware].append(run)
    groups = [Group("", members) for members in sets.values()]
    neighbours = Counter(map(_folder, runs))
    names = [_name(g.runs, own, neighbours, singly) for g, own in zip(groups, differences(groups), strict=True)]
    return [Group(name, group.runs) for name, group in zip(unique(names), groups, strict=True)]


def _folder(run: Run) -> Path:
    return run.settings["(folder)"] if run.peer else run.path.resolve().parent


def _name(runs: Sequence[Run], settings: Mapping[str, Any], neighbours: Counter[Path], given: set[Path]) -> str:
    """A name that the user chose, of the run or its folder; failing that, the settings that set the group apart."""
    path, folder = runs[0].path, _folder(runs[0])
    has_own_folder = neighbours[folder] == len(runs) and all(_folder(run) == folder for run in runs)
    if has_own_folder and (len(runs) > 1 or (runs[0].peer and path not in given)):
        return RACE_SUFFIX.sub("", folder.name)
    name = path.resolve().name
    if 1 <= len(settings) <= 2 and (len(runs) > 1 or DATED_NAME.match(name)):
        return as_typed(settings)
    if len(runs) > 1 and len(stems := {SEED_SUFFIX.sub("", run.path.name) for run in runs}) == 1 and name not in stems:
        return stems.pop()
    return name if len(runs) == 1 else f"{name} and {len(runs) - 1} more"
