"""Draws a comparison: loss against seconds and against steps, cropped to where the race is decided."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..errors import UsageError
from .groups import Axis, Group
from .tables import plain

MOST_GROUPS = 10  # as many as there are colours; the slower ones are left out
STYLE: Any = {"text.parse_math": False, "font.size": 11, "axes.spines.top": False, "axes.spines.right": False}
FORMATS = (".png", ".svg", ".pdf")


def check_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"cannot draw a plot into {path}; its name must end in {', '.join(FORMATS)}")


def draw(groups: Sequence[Group], result: Mapping[str, Any], path: Path) -> Figure:
    """Plot `groups`, of which `result` is the comparison, into `path`."""
    target = result["target"]
    order = sorted(zip(groups, result["groups"], strict=True), key=lambda pair: _place(pair[1]))[:MOST_GROUPS]
    with rc_context(STYLE):
        figure = Figure(figsize=(11, 5.6), layout="constrained")
        title = textwrap.shorten(plain(_title(result, order[0][1])), 80, placeholder=" …")
        figure.suptitle(title, fontsize=17, fontweight="bold")
        by_seconds, by_steps = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
        lines = _panel(by_seconds, order, target, "seconds")
        _panel(by_steps, order, target, "steps")
        by_seconds.set(xlabel="training seconds", ylabel="validation loss", ylim=_loss_range(order, target))
        by_steps.set(xlabel="steps")
        legend = by_seconds.legend(lines, [_label(row) for _, row in order], loc="upper right", framealpha=0.95)
        legend.get_texts()[0].set_fontweight("bold" if result["winner"] else "normal")
        caption = f"{plain(result['verdict'])} Lines are means over seeds; bands span all seeds."
        if len(groups) > len(order):
            caption += f" The best {len(order)} of {len(groups)} groups are drawn."
        figure.supxlabel(textwrap.fill(caption, 150, max_lines=4), fontsize=9, color="0.3")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
    return figure


def _place(row: Mapping[str, Any]) -> tuple[bool, float, float]:
    seconds, loss = (row[key]["mean"] if row[key] else math.inf for key in ("seconds_to_target", "val_loss"))
    return bool(row["not_ranked"]), seconds, loss


def _title(result: Mapping[str, Any], best: Mapping[str, Any]) -> str:
    if result["target"] is None:
        return "Validation loss"
    if best["not_ranked"] or not best["seconds_to_target"]:
        return f"No winner at loss {result['target']:g}"
    arrival = f"loss {result['target']:g} in {best['seconds_to_target']['mean']:.1f} s"
    if result["winner"]:
        return f"{best['name']} wins: {arrival}"
    alone = sum(not row["not_ranked"] for row in result["groups"]) == 1
    return f"{best['name']}: {arrival}" if alone else f"No sure winner; {best['name']} leads: {arrival}"


def _label(row: Mapping[str, Any]) -> str:
    if row["diverged"]:
        state = f"{row['diverged']} of {row['count']} diverged"
    elif row["seconds_to_target"]:
        state = f"{row['seconds_to_target']['mean']:.1f} s"
    else:
        state = f"{'' if row['met'] is None else 'missed, '}ends at {row['val_loss']['mean']:.3f}"
    name = plain(row["name"])
    return f"{name if len(name) <= 48 else '…' + name[-47:]}: {state}{', not ranked' if row['not_ranked'] else ''}"


def _band(group: Group, axis: Axis) -> tuple[np.ndarray, np.ndarray] | None:
    """Mean positions [points] and losses [runs, points] of the runs that did not diverge, from after step 0."""
    curves = [np.array([point for point in run.curve if point.steps]) for run in group.runs if not run.diverged]
    if not curves:
        return None
    steps = min(curves, key=lambda curve: curve[-1, 0])[:, 0]
    seconds, losses = (np.array([np.interp(steps, c[:, 0], c[:, column]) for c in curves]) for column in (1, 2))
    return steps if axis == "steps" else seconds.mean(0), losses


def _loss_range(order: Sequence[tuple[Group, Mapping[str, Any]]], target: float | None) -> tuple[float, float] | None:
    """From the lowest loss up to where the leader is at 60% of its way, or further if that shows another's end."""
    bands = [band for group, _ in order if (band := _band(group, "steps"))]
    if not bands:
        return None
    steps, losses = bands[0]
    arrival = (order[0][1]["steps_to_target"] or {"mean": steps[-1]})["mean"]
    goal = losses[:, -1].mean() if target is None else target
    low = min(goal, *(band.min() for _, band in bands))
    high = max(goal, np.interp(0.6 * arrival, steps, losses.mean(0)), losses[:, -1].max())
    ends = [band[:, -1].max() for _, band in bands]
    high = max(high, *(end for end in ends if len(steps) == 1 or end < 3 * high - 2 * low))
    margin = 0.12 * (high - low) or 0.01
    return low - margin, high + margin


def _panel(
    axes: Axes, order: Sequence[tuple[Group, Mapping[str, Any]]], target: float | None, axis: Axis
) -> list[Line2D]:
    lines, extent, limits = [], [], _loss_range(order, target)
    for place, (group, row) in enumerate(order):
        look: Any = {"color": colormaps["tab10"](place), "zorder": 3 + len(order) - place}
        x, losses = _band(group, axis) or (np.empty(0), np.empty((1, 0)))
        mean, dashes = losses.mean(0), "--" if row["not_ranked"] else "-"
        lines += axes.plot(x, mean, dashes, lw=1.8 if place else 3, marker="s" if len(x) == 1 else "", **look)
        axes.fill_between(x, losses.min(0), losses.max(0), color=look["color"], alpha=0.2, lw=0)
        if len(x) == 1:  # validated only at the end
            axes.vlines(x, losses.min(), losses.max(), **look)
        if limits and len(x) and mean[-1] <= limits[1]:
            extent += [np.interp(-limits[1], -np.minimum.accumulate(mean), x), x[-1]]  # from where it enters the view
        if time := row[f"{axis}_to_target"]:
            extent.append(time["mean"])
            axes.plot(time["mean"], target, "o", ms=8 if place else 11, mec="white", **look)
            if limits:
                axes.vlines(time["mean"], limits[0], target or 0, linestyles=":", **look)
    if target is not None:
        axes.axhline(target, color="0.2", lw=1, ls="--")
        axes.text(0.01, target, f"target {target:g}", transform=axes.get_yaxis_transform(), va="bottom", color="0.2")
    if extent:
        margin = 0.05 * ((max(extent) - min(extent)) or max(extent))
        axes.set_xlim(min(extent) - margin, max(extent) + margin)
    axes.grid(alpha=0.2)
    return lines
