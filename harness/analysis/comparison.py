"""The figures and the verdict of a comparison, as plain data: what `--json` prints and the tables show."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ..run_folder import MIXED
from ..summary import RISE
from .bits import SAME_TEXT, tokenizer_of
from .curves import FINEWEB, Run
from .groups import Axis, BySeed, Group, differences, engine_differences
from .peers import TRACK_3_BATCH
from .stats import Estimate, difference, estimate

ALPHA = 0.05
MOST_OVERLAP = 0.01  # by which one group's training text may hold more of the validation tokens than another's
MOST_OVERLAP_IN_BITS = 0.1  # a passage is so many tokens, so short tokens find more of them in the same text
# Track 3's rule is a z-test that knows FineWeb's noise, and what a step there is worth in loss.
TRACK_3_MARGIN, TRACK_3_LOSS_PER_STEP = 0.004, 0.000045
TRACK_3_SPACING = 25  # the steps between validations that its rules suggest


class TimeRatio(NamedTuple):
    """One group's seconds to the target over another's. An end of the interval is None where there is no bound."""

    ratio: float | None
    low: float | None
    high: float | None
    p: float | None  # two-sided, and corrected for the number of comparisons


def compare(
    groups: Sequence[Group], target: float | None = None, alpha: float = ALPHA, tries: int = 1
) -> dict[str, Any]:
    """Compare each group with the first, and name a winner if one beats all others at significance level `alpha`.

    If these runs could have been set aside for new ones, the level is shared among so many `tries`.
    """
    notes, engine_keys, first = _notes(groups), engine_differences(groups), groups[0]
    comparable = [group for group in groups if not _other_task(group, first, target)]
    given, targets = target, _targets(comparable)
    target = given or next(iter(targets), None)
    if not given and len(targets) > 1:
        notes.append(f"The runs have different targets. This uses the first, {target:g}; --target sets another.")
    overlap = min((run.overlap for group in comparable for run in group.runs if run.overlap is not None), default=0)
    rows: list[dict[str, Any]] = []
    for group, own in zip(groups, differences(groups), strict=True):
        other = _other_task(group, first, given)
        goal = next(iter(_targets([group])), None) if other and not given else target
        rows.append(_figures(group, goal, alpha / tries, engine_keys))
        rows[-1]["track_3"] = _track_3(_on_any_hardware(group, groups), goal)
        rows[-1] |= {"differences": own, "not_ranked": other or _why_not_ranked(group, first, overlap)}
    ranked = [(group, row) for group, row in zip(groups, rows, strict=True) if not row["not_ranked"]]
    winner, verdict = None, "These runs have no target loss; --target sets one."
    if target is not None:
        for group, row in ranked[1:] if not rows[0]["not_ranked"] else []:
            row["ratio_to_first"] = time_ratio(group, groups[0], target, alpha, tries * (len(ranked) - 1))._asdict()
        winner, verdict = _verdict(ranked, target, alpha, tries)
        notes += _track_3_comparisons(groups, rows)
        arrivals = [(row["steps_to_target"], row["steps"]) for group, row in ranked if not group.shorter]
        if any(arrival and arrival["mean"] < 0.8 * steps for arrival, steps in arrivals):
            notes.append("The target is crossed in mid-schedule, so shorter schedules would be faster; see race --fit.")
    if len(ranked) > 1 and not first.runs[0].hardware:
        verdict = f"If all ran on the same hardware, which they do not record: {verdict}"
    apart = [f" {row['name']} is not ranked: {row['not_ranked']}." for row in rows if row["not_ranked"]]
    verdict += "".join(apart[:3]) + (f" Nor are {len(apart) - 3} more; --json says why." if apart[3:] else "")
    return {"target": target, "alpha": alpha, "groups": rows, "notes": notes, "winner": winner, "verdict": verdict}


def _notes(groups: Sequence[Group]) -> list[str]:
    notes = [
        f"{group.name} has several runs with one seed; they count as one in tests and intervals."
        for group in groups
        if group.seeds < len(group.runs)
    ]
    notes += [
        f"The runs of {group.name} differ in their engine ({', '.join(keys)}); its figures mix them."
        for group in groups
        if (keys := engine_differences([group]))
    ]
    if names := ", ".join(group.name for group in groups if group.runs[0].in_bits):
        notes.append(f"{names} scored one text in different tokens, so their losses and the target are bits per byte.")
    return notes


def _targets(groups: Sequence[Group]) -> list[float]:
    return list(dict.fromkeys(run.target for group in groups for run in group.runs if run.target))


def _other_task(group: Group, first: Group, target: float | None) -> str | None:
    """Why the first group's target means nothing to this one. A `target` that the user gives is for every track."""
    baseline = first.runs[0]
    for run in group.runs:
        if run.validation != baseline.validation:
            if tokenizer_of(run) != tokenizer_of(baseline) and run.text and baseline.text:
                return f"it has another tokenizer than {first.name} and scored other text; {SAME_TEXT}"
            return f"its validation data ({run.validation}) differs from that of {first.name} ({baseline.validation})"
    own, theirs = _targets([group]), _targets([first])
    if not target and (baseline.peer or group.runs[0].peer) and own and theirs and own[0] != theirs[0]:
        return f"it races to {own[0]:g}, and {first.name} to {theirs[0]:g}"
    return None


def _why_not_ranked(group: Group, first: Group, least_overlap: float) -> str | None:
    """Why this group's time cannot be set against the others'."""
    for run in group.runs:
        own, theirs = run.hardware or "not recorded", first.runs[0].hardware or "not recorded"
        if run.edited:
            return "its code changed when it was resumed"
        if MIXED in own:
            return "its hardware changed when it was resumed"
        if own != theirs:
            return f"its hardware ({own}) differs from that of {first.name} ({theirs})"
        if run.overlap and run.overlap > least_overlap + (MOST_OVERLAP_IN_BITS if run.in_bits else MOST_OVERLAP):
            return f"its training text holds {run.overlap:.0%} of the validation tokens"
    return f"{group.diverged} of its {len(group.runs)} runs diverged" if group.diverged else None


def _figures(group: Group, target: float | None, alpha: float, engine_keys: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"name": group.name, "count": len(group.runs), "diverged": group.diverged}
    row["target"] = target
    row["met"] = None if target is None else sum(run.loss <= target for run in group.runs)
    row |= dict.fromkeys(("steps", "train_seconds", "val_loss", "p_under_target"))
    row |= dict.fromkeys(("steps_to_target", "seconds_to_target", "ratio_to_first"))
    if not group.diverged:
        loss = group.loss()
        row["steps"] = fmean(run.curve[-1].steps for run in group.runs)
        row["train_seconds"] = fmean(run.curve[-1].seconds for run in group.runs)
        row["val_loss"] = {"mean": loss.mean, "interval": loss.interval(alpha)}
        if target is not None:
            row["p_under_target"] = loss.p_below(target)
            row["steps_to_target"] = _time(group, target, "steps", alpha)
            row["seconds_to_target"] = _time(group, target, "seconds", alpha)
    scale = None if group.diverged else group.runs[0].bits_per_nat
    row |= {"bits_per_byte": scale and scale * group.loss().mean, "in_bits": group.runs[0].in_bits}
    row |= {"validation": group.runs[0].validation, "hardware": group.runs[0].hardware}
    return row | {
        "engine": group.engine(engine_keys),
        "runs": [_run_figures(run, target, engine_keys) for run in group.runs],
    }


def _run_figures(run: Run, target: float | None, engine_keys: Sequence[str]) -> dict[str, Any]:
    first = None if target is None else run.first_under(target)
    return {
        "path": str(run.path),
        "seed": None if run.peer else run.seed,
        "val_loss": None if run.diverged else run.loss,
        "steps_to_target": first and first.steps,
        "seconds_to_target": first and first.seconds,
        "engine": {key: run.engine[key] for key in engine_keys if key in run.engine},
    }


def _time(group: Group, target: float, axis: Axis, alpha: float) -> dict[str, Any] | None:
    least, most = group.time_bounds(target, axis)
    if most is None:
        return None
    low, high = (estimate(list(bound.values())).interval(alpha) for bound in (least, most))
    return {"mean": fmean(most.values()), "interval": low and high and (max(low[0], 0), high[1])}


def _on_any_hardware(group: Group, groups: Sequence[Group]) -> Group:
    """All the trials of a peer's experiment, as track 3 counts them: it scores steps, so hardware plays no part."""
    first = group.runs[0]
    if not (first.peer and first.settings["train.batch_tokens"] == TRACK_3_BATCH):
        return group
    runs = [run for other in groups for run in other.runs if run.validation == first.validation]
    return Group(group.name, [run for run in runs if run.settings == first.settings])


def _track_3(group: Group, target: float | None) -> dict[str, Any] | None:
    """The first step that all runs validate at which (target − mean loss)·√runs reaches the margin.

    Trials that stopped early claim the step that they stopped at, which stands for the few just before it.
    """
    if target is None or group.diverged or group.runs[0].validation != FINEWEB:
        return None
    stop = group.runs[0].settings.get("(stopped at)", 0)
    curves = {id(run): {point.steps: point for point in run.curve} for run in group.runs}

    def by_seed(step: float, figure: str) -> Collection[float]:
        return group.by_seed(lambda run: getattr(curves[id(run)][step], figure)).values()

    for step in sorted(set.intersection(*map(set, curves.values()))):
        if 0 < stop - step < TRACK_3_SPACING:
            continue
        losses = by_seed(step, "loss")
        if round((target - fmean(losses)) * math.sqrt(len(losses)), 9) >= TRACK_3_MARGIN:
            seconds = fmean(by_seed(step, "seconds")) if len({run.hardware for run in group.runs}) == 1 else None
            return {"step": step, "count": len(losses), "val_loss": fmean(losses), "train_seconds": seconds}
    return None


def _track_3_comparisons(groups: Sequence[Group], rows: Sequence[dict[str, Any]]) -> list[str]:
    """Track 3 scores steps alone, whatever the hardware. So it only compares steps of its own size."""

    def passed(group: Group, row: dict[str, Any]) -> dict[str, float] | None:
        run = group.runs[0]
        by_rules = run.settings.get("train.batch_tokens") == TRACK_3_BATCH and not run.edited
        return row["track_3"] if by_rules and row["target"] == rows[0]["target"] else None

    lines, first = [], rows[0]
    for group, row in zip(groups[1:], rows[1:], strict=True):
        if (ours := passed(group, row)) and (theirs := passed(groups[0], first)) and ours != theirs:
            gap = theirs["val_loss"] - ours["val_loss"] + TRACK_3_LOSS_PER_STEP * (theirs["step"] - ours["step"])
            score = gap / math.sqrt(1 / ours["count"] + 1 / theirs["count"])
            result = "draws with" if abs(score) < TRACK_3_MARGIN else "beats" if score > 0 else "loses to"
            lines.append(f"On steps alone, by track 3's rule, {row['name']} {result} {first['name']}.")
    return lines


def log_ratio(a: BySeed, b: BySeed) -> Estimate:
    return difference(*({seed: math.log(time) for seed, time in times.items()} for times in (a, b)))


def time_ratio(a: Group, b: Group, target: float, alpha: float, comparisons: int = 1) -> TimeRatio:
    """`a`'s seconds over `b`'s. Each claim sets the most that its winner needs against the least its loser does."""
    (a_least, a_most), (b_least, b_most) = a.time_bounds(target, "seconds"), b.time_bounds(target, "seconds")
    ratio = math.exp(log_ratio(a_most, b_most).mean) if a_most and b_most else None
    ends, chances = [], []
    for most, least, sign in (b_most, a_least, -1), (a_most, b_least, 1):
        gap = log_ratio(most, least) if most else None
        interval = gap and gap.interval(alpha / comparisons)
        ends.append(math.exp(sign * min(interval[1], 100)) if interval else None)
        chances.append(gap and gap.p_below(0))
    known = [min(1.0, 2 * comparisons * p) for p in chances if p is not None]
    return TimeRatio(ratio, ends[0], ends[1], min(known, default=None))


def seconds_text(seconds: float) -> str:
    return f"{seconds:.{1 if seconds >= 10 else 2}f} s"


def p_text(p: float) -> str:
    return "p < 0.0001" if p < 1e-4 else f"p = {p:.2g}"


def _verdict(
    ranked: Sequence[tuple[Group, dict[str, Any]]], target: float, alpha: float, tries: int
) -> tuple[str | None, str]:
    arrived = [(row["seconds_to_target"]["mean"], group) for group, row in ranked if row["seconds_to_target"]]
    if not ranked:
        return None, "Nothing can be ranked."
    if not arrived:
        best = min((group for group, _ in ranked), key=lambda group: group.loss().mean)
        lowest = f"the lowest final loss is {best.loss().mean:.4f}, by {best.name}"
        rose = any(run.loss > point.loss + RISE for run in best.runs for point in run.curve)
        advice = "Its loss rose before the end, so more steps will not help." if rose else "Take more steps."
        return None, f"Nothing reached {target:g}; {lowest}. {advice}"
    seconds, leader = min(arrived, key=lambda pair: pair[0])
    reaches = f"reaches {target:g} in {seconds_text(seconds)}"
    p_reaches = leader.loss().p_below(target)
    others = [(group, row) for group, row in ranked if group is not leader]
    if not others:
        doubt = "a single seed proves little" if p_reaches is None else f"{p_text(p_reaches)} that its mean is under"
        return None, f"{leader.name} {reaches} ({doubt})."

    others.sort(key=lambda other: (other[1]["seconds_to_target"] or {"mean": math.inf})["mean"])
    results = [_against(leader, other, target, alpha, tries * len(others)) for other, _ in others]
    results.sort(key=lambda result: result[0])  # what is unsettled first
    details = "; ".join(text for _, text in results[:3]) + (f"; and {len(results) - 3} more" if results[3:] else "")
    if not all(beaten for beaten, _ in results):
        return None, f"No winner yet: more seeds are needed. {leader.name} leads and {reaches}: {details}."
    if p_reaches is None or p_reaches >= alpha / tries:
        doubt = "its mean final loss is not surely under the target"
        return None, f"No winner yet: more seeds are needed. {leader.name} {reaches}: {details}. But {doubt}."
    return leader.name, f"{leader.name} is fastest, at significance level {alpha:g}. It {reaches}: {details}."


def _against(leader: Group, other: Group, target: float, alpha: float, comparisons: int) -> tuple[bool, str]:
    """Whether the leader has surely beaten this other, and that in words."""
    ratio, low, high, p = time_ratio(other, leader, target, alpha, comparisons)
    slower = low is not None and low > 1
    if ratio is not None:
        evidence = f"{low:.2f} to {high:.2f}, {p_text(p)}" if p is not None else "too few seeds to test"
        return slower, f"{ratio:.2f}× as fast as {other.name} ({evidence})"
    if slower and p is not None:
        return True, f"over {low:.2f}× as fast as {other.name}, which missed the target ({p_text(p)})"
    loss = other.loss()
    if (p_under := loss.p_below(target)) is None:
        return False, f"{other.name} missed the target, at {loss.mean:.4f} (too few seeds to test)"
    p = min(1.0, 2 * comparisons * (1 - p_under))
    return p < alpha, f"{other.name} missed the target, at {loss.mean:.4f} ({p_text(p)})"
