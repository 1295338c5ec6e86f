"""Draws a comparison: loss against seconds and against steps, cropped to where the race is decided."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .canvas import MOST_GROUPS, Spell, canvas, shortened
from .comparison import seconds_text
from .curves import Point
from .groups import Axis, Group
from .tables import width


def draw(groups: Sequence[Group], result: Mapping[str, Any], path: Path) -> Figure:
    """Plot `groups`, of which `result` is the comparison, into `path`."""
    target = result["target"]
    order = sorted(zip(groups, result["groups"], strict=True), key=lambda pair: _place(pair[1]))[:MOST_GROUPS]
    with canvas(path, result["verdict"] + "".join(row["name"] for _, row in order), (11, 6)) as (figure, spell):
        order = [(group, _as_drawn(row, target, spell)) for group, row in order]
        title = textwrap.fill(_title(result, order[0][1]), 80, max_lines=1, placeholder=" …")
        figure.suptitle(title, fontsize=17, fontweight="bold")
        labels = [_label(row) for _, row in order]
        columns = max(1, min(len(labels), 130 // (max(map(width, labels)) + 10)))
        heights = [math.ceil(len(labels) / columns) + 0.3, 15]
        key, plots = figure.subfigures(2, height_ratios=heights, squeeze=False).flat
        by_seconds, by_steps = plots.subplots(1, 2, sharey=True, width_ratios=[3, 2])
        over_steps = [_curve(group, row, "steps") for group, row in order]
        unit = "bits per byte" if groups[0].runs[0].in_bits else "validation loss"
        by_seconds.set(xlabel="training seconds", ylabel=unit, ylim=_loss_range(over_steps, target))
        by_steps.set(xlabel="steps")
        ranked = [not row["not_ranked"] for _, row in order]
        lines = _panel(by_seconds, [_curve(group, row, "seconds") for group, row in order], ranked, target)
        _panel(by_steps, over_steps, ranked, target)
        legend = key.legend(lines, labels, loc="center", ncols=columns, frameon=False)
        legend.get_texts()[0].set_fontweight("bold" if result["winner"] else "normal")
        caption = f"{spell(result['verdict'])} Lines are means over seeds; bands span all seeds."
        if any(group.shorter for group in groups):
            caption += " Each line joins the final losses of two schedules."
        if len(groups) > len(order):
            caption += f" The best {len(order)} of {len(groups)} groups are drawn."
        figure.supxlabel(textwrap.fill(caption, 150, max_lines=4), fontsize=9, color="0.3")
    return figure


def _as_drawn(row: Mapping[str, Any], target: float | None, spell: Spell) -> dict[str, Any]:
    """A row with a name that can be drawn, and with no arrival at a target other than the plot's."""
    unscored = {} if row["target"] == target else dict.fromkeys(("met", "steps_to_target", "seconds_to_target"))
    return {**row, **unscored, "name": spell(row["name"])}


def _place(row: Mapping[str, Any]) -> tuple[bool, float, float]:
    seconds, loss = (row[key]["mean"] if row[key] else math.inf for key in ("seconds_to_target", "val_loss"))
    return bool(row["not_ranked"]), seconds, loss


def _title(result: Mapping[str, Any], best: Mapping[str, Any]) -> str:
    if result["target"] is None:
        return "Validation loss"
    if best["not_ranked"] or not best["seconds_to_target"]:
        return f"No winner at loss {result['target']:g}"
    arrival = f"loss {result['target']:g} in {seconds_text(best['seconds_to_target']['mean'])}"
    if result["winner"]:
        return f"{best['name']} wins: {arrival}"
    alone = sum(not row["not_ranked"] for row in result["groups"]) == 1
    return f"{best['name']}: {arrival}" if alone else f"No sure winner; {best['name']} leads: {arrival}"


def _label(row: Mapping[str, Any]) -> str:
    if row["diverged"]:
        state = f"{row['diverged']} of {row['count']} diverged"
    elif row["seconds_to_target"]:
        state = seconds_text(row["seconds_to_target"]["mean"])
    else:
        state = f"{'' if row['met'] is None else 'missed, '}ends at {row['val_loss']['mean']:.3f}"
    return f"{shortened(row['name'])}: {state}{', not ranked' if row['not_ranked'] else ''}"


class Curve(NamedTuple):
    """A group's validations after step 0: the mean of its runs that did not diverge, and their range."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    arrival: float | None  # at the target

    @property
    def decided(self) -> float:
        """The last position that is worth showing."""
        return min(self.x[-1], 1.25 * (self.arrival or math.inf))

    def at(self, x: float) -> float:
        return float(np.interp(x, self.x, self.mean))


def _curve(group: Group, row: Mapping[str, Any], axis: Axis) -> Curve:
    runs = [np.array([point for point in run.curve if point.steps]).T for run in group.runs if not run.diverged]
    if runs and group.shorter and not group.shorter.diverged:  # fitted: from the end of one schedule to the other's
        runs = [np.array([a.curve[-1], b.curve[-1]]).T for a, b in zip(group.shorter.runs, group.runs, strict=True)]
    if not runs:
        nothing = np.empty(0)
        return Curve(nothing, nothing, nothing, nothing, None)
    steps, column = min((run[0] for run in runs), key=max), Point._fields.index(axis)
    x, mean = (np.mean([np.interp(steps, run[0], run[i]) for run in runs], axis=0) for i in (column, 2))
    each = np.array([mean, *(np.interp(x, run[column], run[2]) for run in runs)])  # each on its own clock
    return Curve(x, mean, each.min(0), each.max(0), (row[f"{axis}_to_target"] or {}).get("mean"))


def _loss_range(curves: Sequence[Curve], target: float | None) -> tuple[float, float]:
    """From just past the finish up to where the leader is at 60% of its way, or further if that shows a miss."""
    if not (curves := [curve for curve in curves if len(curve.x)]):
        return 0, 2 * (target or 1)
    leader = curves[0]
    goal = target or leader.mean[-1]
    low = min(goal, *(np.interp(curve.decided, curve.x, curve.low) for curve in curves))
    high = max(goal, leader.at(0.6 * (leader.arrival or leader.x[-1])), leader.high[-1])
    high = max(high, *(c.high[-1] for c in curves if len(leader.x) == 1 or c.high[-1] <= 3 * high - 2 * low))
    margin = 0.12 * (high - low) or 0.01
    return low - margin, high + margin


def _panel(axes: Axes, curves: Sequence[Curve], ranked: Sequence[bool], target: float | None) -> list[Line2D]:
    lines, extent, (bottom, top) = [], [], axes.get_ylim()
    for place, curve in enumerate(curves):
        x, mean, low, high, arrival = curve
        look: Any = {"color": colormaps["tab10"](place), "zorder": 3 + len(curves) - place}
        lone = len(x) == 1  # validated only at the end
        lines += axes.plot(x, mean, ("s" * lone) + ("-" if ranked[place] else "--"), lw=1.8 if place else 3, **look)
        axes.fill_between(x, low, high, color=look["color"], alpha=0.2, lw=8 * lone)
        if len(x) and mean[-1] <= top:
            extent += [np.interp(-top, -np.minimum.accumulate(mean), x), curve.decided]  # from entering the view
        if arrival and target:
            extent.append(arrival)
            axes.plot(arrival, target, "o", ms=8 if place else 11, mec="white", **look)
            axes.vlines(arrival, bottom, target, linestyles=":", **look)
    if target:
        axes.axhline(target, color="0.2", lw=1, ls="--")
        axes.text(0.01, target, f"target {target:g}", transform=axes.get_yaxis_transform(), va="bottom", color="0.2")
    if extent:
        margin = max(0.05 * (max(extent) - min(extent)), 0.03 * max(extent))
        axes.set_xlim(min(extent) - margin, max(extent) + margin)
    axes.grid(alpha=0.2)
    return lines
