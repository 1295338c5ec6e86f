"""A race over several sizes: each entrant's loss against compute, and what it saves on the first at each size.

A curve through the first entrant's final losses says what it needs to reach any loss. Every point is the end of a whole
schedule, so no entrant gains by where in its cooldown it is read.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from ..run_folder import read_summary
from .comparison import compare, p_text
from .curves import Run
from .groups import BySeed, Group
from .stats import difference, estimate
from .tables import loss_text, ranged, table, wrap

REACH = 0.5  # how far the line goes on past the smallest and the largest size, as a share of its last stretch


def flops(run: Run) -> float:
    summary = read_summary(run.path)
    return summary["flops_per_token"] * summary["tokens"]


COSTS: dict[str, Callable[[Run], float]] = {"flops": flops, "seconds": lambda run: run.curve[-1].seconds}


def needed(line: Sequence[tuple[float, float]], loss: float) -> float | None:
    """The cost at which a `line` of (cost, loss) reaches `loss`. None if it ever rises, or ends too soon.

    Three neighbouring points are joined by loss = floor + a·cost^-k, and a line of two has a floor of 0. Losses level
    off, so straight lines on log-log axes would overstate a saving between sizes and understate it past the largest.
    """
    points = sorted((math.log(cost), final) for cost, final in line)
    if not points[1:] or not all(a[0] < b[0] and a[1] > b[1] > 0 for a, b in pairwise(points)):
        return None
    stretch = sum(loss < final for _, final in points[1:-1])
    (start, high), *inner, (end, low) = points[min(stretch, max(0, len(points) - 3)) :][:3]
    bend = math.log(high / low)
    for place, final in inner:
        bend = _bend((place - start) / (end - start), (high - final) / (high - low))
    if (fall := (high - loss) / (high - low) * math.expm1(-bend)) <= -1:  # under the floor
        return None
    found = start - (end - start) * math.log1p(fall) / bend
    (a, _), (b, _) = points[stretch:][:2]
    return math.exp(found) if -REACH <= (found - a) / (b - a) <= 1 + REACH else None


def _bend(way: float, fall: float) -> float:
    """The k at which exp(-kx) has made this share of its `fall` from x = 0 to 1 by x = `way`."""
    low, high = -30.0, 31.0  # uneven, so that no midpoint is 0
    for _ in range(45):
        k = (low + high) / 2
        low, high = (k, high) if math.expm1(-k * way) / math.expm1(-k) < fall else (low, k)
    return k


def log_savings(group: Group, firsts: Sequence[Group], cost: Callable[[Run], float]) -> BySeed | None:
    """For each seed, the logarithm of what the first entrant needs for this group's loss, over what this group took."""
    savings: BySeed = {}
    for run in group.runs:
        line = [(cost(other), other.loss) for first in firsts for other in first.runs if other.seed == run.seed]
        if (theirs := needed(line, run.loss)) is None:
            return None
        savings[run.seed] = math.log(theirs / cost(run))
    return savings


def compare_sizes(sizes: Mapping[str, Sequence[Group]], alpha: float) -> dict[str, Any]:
    """`sizes` has the same entrants, on the same seeds, under each size's name. They are taken from the smallest up."""
    firsts = [groups[0] for groups in sizes.values() if not groups[0].diverged]
    one_machine = len({run.hardware for groups in sizes.values() for group in groups for run in group.runs}) == 1
    losses, found = [first.loss().mean for first in firsts], list[dict[str, Any]]()
    trends: dict[str, dict[str, BySeed | None]] = {}  # each entrant's savings in FLOPs, by size
    for size, groups in sizes.items():
        rows = []
        for group, figures in zip(groups, compare(groups, None, alpha)["groups"], strict=True):
            row = {key: figures[key] for key in ("name", "count", "diverged", "val_loss", "not_ranked", "runs")}
            row |= {name: None if group.diverged else fmean(map(cost, group.runs)) for name, cost in COSTS.items()}
            row["parameters"] = read_summary(group.runs[0].path)["parameters"]
            for name, cost in COSTS.items():
                comparable = group is not groups[0] and not row["not_ranked"] and (one_machine or name == "flops")
                savings = log_savings(group, firsts, cost) if comparable else None
                row[f"{name}_saving"] = savings and _saving(savings, alpha)
                if name == "flops" and group is not groups[0]:
                    trends.setdefault(group.name, {})[size] = savings
            row["extrapolated"] = bool(row["flops_saving"]) and not min(losses) <= group.loss().mean <= max(losses)
            rows.append(row)
        found.append({"name": size, "entrants": rows})
    found.sort(key=lambda size: next((row["flops"] for row in size["entrants"] if row["flops"]), math.inf))

    order, first = [size["name"] for size in found], found[0]["entrants"][0]["name"]
    verdicts = [
        _trend(name, {size: savings[size] for size in order}, len(firsts), alpha, len(trends))
        for name, savings in trends.items()
    ]
    notes = [f"A saving is what {first} needs for the same loss, over what the entrant took."] * bool(trends)
    rows = [row for size in found for row in size["entrants"][1:]]
    if any(row["extrapolated"] for row in rows):
        notes.append(f"* This loss lies beyond those of {first}, whose line is extended to it.")
    if not all(row["flops_saving"] and row["seconds_saving"] for row in rows if not row["not_ranked"]):
        notes.append(
            f"There is no saving where a loss lies far beyond those of {first}, or if on some seed {first} does not "
            "gain from each rise in cost."
        )
    notes += [] if one_machine else ["The runs were on different hardware, so their seconds are not compared."]
    notes += [
        f"At {size['name']}, {row['name']} is not ranked: {row['not_ranked']}."
        for size in found
        for row in size["entrants"]
        if row["not_ranked"]
    ]
    verdict = " ".join(verdicts) or f"{first} ran alone; add another config, or key=a,b, to see savings."
    return {"alpha": alpha, "sizes": found, "notes": notes, "verdict": verdict}


def _saving(savings: BySeed, alpha: float) -> dict[str, Any]:
    mean = estimate(list(savings.values()))
    interval = mean.interval(alpha)
    return {"ratio": math.exp(mean.mean), "interval": interval and [math.exp(min(end, 100)) for end in interval]}


def _trend(name: str, by_size: Mapping[str, BySeed | None], points: int, alpha: float, comparisons: int) -> str:
    """Whether an entrant's saving changes from the smallest size that has one to the largest, in words.

    The first entrant's line has so many `points`.
    """
    savings = {size: saving for size, saving in by_size.items() if saving}
    if len(savings) < 2:
        return f"{name} has a saving at {len(savings)} of {len(by_size)} sizes, which shows no trend."
    (small, first), *_, (large, last) = savings.items()
    ends = [math.exp(fmean(saving.values())) for saving in (first, last)]
    text = f"{name}'s saving in FLOPs is {ends[0]:.2f}× at {small} and {ends[1]:.2f}× at {large}"
    if points < 3:
        return f"{text}; it takes three sizes to tell a trend from losses that level off."
    change = difference(last, first)
    if (below := change.p_below(0)) is None or not change.error:
        return f"{text}; a trend cannot be tested without seeds that differ."
    if (p := min(1, 2 * comparisons * min(below, 1 - below))) >= alpha:
        return f"{text}, a change that may be noise ({p_text(p)})."
    return f"{text}: it {'shrinks' if change.mean < 0 else 'grows'} with size ({p_text(p)})."


def report_sizes(result: Mapping[str, Any]) -> str:
    """What `compare_sizes` returned, as text."""
    level, lines = f"{100 * (1 - result['alpha']):g}%", []
    for size in result["sizes"]:
        lines.append([size["name"], f"{size['entrants'][0]['parameters']:,}", *[""] * 5])
        for row in size["entrants"]:
            own = f"{row['parameters']:,}" * (row["parameters"] != size["entrants"][0]["parameters"])
            costs = ["-", "-"] if row["diverged"] else [f"{row['flops']:.2e}", f"{row['seconds']:.1f}"]
            savings = [
                "*" * row["extrapolated"] + ranged(saving["ratio"], saving["interval"], 2) if saving else "-"
                for saving in (row["flops_saving"], row["seconds_saving"])
            ]
            lines.append([f"  {row['name']}", own, *costs, loss_text(row), *savings])
    heading = ["By size", "parameters", "FLOPs", "seconds", f"final loss ({level})", "saving in FLOPs", "in seconds"]
    parts = [table(heading, lines), "\n".join(map(wrap, result["notes"])), wrap(result["verdict"])]
    return "\n\n".join(filter(None, parts))
