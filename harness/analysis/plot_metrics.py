"""Draws any figures of `metrics.jsonl` against steps: a panel for each figure, and a line for each run."""

import math
from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..errors import UsageError
from ..run_folder import read_metrics
from .canvas import MOST_GROUPS, canvas, log_scale, shortened
from .curves import Run
from .groups import Group

MOST_PANELS = 64
LOG_SPAN = 10  # figures that differ by more than this factor get a logarithmic axis

type Series = dict[str, list[tuple[float, float]]]  # each figure's steps and values


def series_of(run: Run) -> Series:
    """A log alone has only its validation losses. They are in the comparison's unit."""
    series: Series = {}
    for row in read_metrics(run.path) if run.path.is_dir() else ():
        for key, value in row.items() if isinstance(row, dict) and "step" in row else ():
            if key != "step" and isinstance(value, int | float):
                series.setdefault(key, []).append((row["step"], value))
    return series | ({"val_loss": [(point.steps, point.loss) for point in run.curve]} if run.curve else {})


def matching(patterns: Sequence[str], known: set[str]) -> list[str]:
    """The names that fit `patterns`, with blocks.2 before blocks.10."""
    names, in_order = list[str](), sorted(known, key=lambda name: [part.zfill(9) for part in name.split(".")])
    for pattern in patterns:
        if not (found := [name for name in in_order if fnmatchcase(name, pattern)]):
            nearest = ", ".join(get_close_matches(pattern, known, 3, 0))
            raise UsageError(f"no run has a metric {pattern!r}; the nearest that they have: {nearest}")
        names += [name for name in found if name not in names]
    if len(names) > MOST_PANELS:
        raise UsageError(f"--metric names {len(names)} metrics, and a plot holds {MOST_PANELS}; narrow it")
    return names


def draw_metrics(groups: Sequence[Group], patterns: Sequence[str], path: Path) -> Figure:
    """Runs are not averaged, and those that diverged stay in: they are often the ones to look at."""
    shown = groups[:MOST_GROUPS]
    runs = [(place, run.diverged, series_of(run)) for place, group in enumerate(shown) for run in group.runs]
    names = matching(patterns, {name for *_, series in runs for name in series})
    columns = math.ceil(math.sqrt(len(names)))
    rows = math.ceil(len(names) / columns)
    inches = max(9, 4 * columns), max(4.5, 2.8 * rows) + 0.15 * len(shown)
    with canvas(path, "".join([*names, *(group.name for group in shown)]), inches) as (figure, spell):
        for index, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, index, title=spell(name), sharex=next(iter(figure.axes), None))
            drawn = [(place, broke, np.array(series[name]).T) for place, broke, series in runs if name in series]
            for place, broke, (steps, values) in drawn:
                style = "." * (len(steps) <= 30) + ("--" if broke else "-")
                axes.plot(steps, values, style, color=colormaps["tab10"](place), lw=1.3, alpha=0.85)
            every = np.concatenate([values for *_, (_, values) in drawn])
            if every.max() > LOG_SPAN * every.min() > 0:
                log_scale(axes.yaxis)
            axes.grid(alpha=0.2)
        keys = [Line2D([], [], color=colormaps["tab10"](place), lw=3) for place in range(len(shown))]
        labels = [shortened(spell(g.name)) + f", {g.diverged} diverged (dashed)" * bool(g.diverged) for g in shown]
        more = f"The first {len(shown)} of {len(groups)} groups" if groups[len(shown) :] else None
        figure.legend(keys, labels, loc="outside upper center", ncols=max(2, columns), frameon=False, title=more)
        figure.supxlabel("steps", fontsize=11)
    return figure
