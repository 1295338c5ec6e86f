"""Draws a race over several sizes: final loss against FLOPs and against seconds, and the saving at each size."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from .canvas import MOST_GROUPS, canvas, log_scale, shortened


def draw_sizes(result: Mapping[str, Any], path: Path) -> Figure:
    """Plot what `scaling.compare_sizes` returned."""
    entrants = list(zip(*(size["entrants"] for size in result["sizes"]), strict=True))[:MOST_GROUPS]
    names = [rows[0]["name"] for rows in entrants]
    with canvas(path, "".join([result["verdict"], *names]), (13, 5.5)) as (figure, spell):
        by_flops, by_seconds, savings = figure.subplots(1, 3)
        by_seconds.sharey(by_flops)
        for place, rows in enumerate(entrants):
            colour, ended = colormaps["tab10"](place), [row for row in rows if not row["diverged"]]
            for axes, cost in (by_flops, "flops"), (by_seconds, "seconds"):
                axes.plot([row[cost] for row in ended], [row["val_loss"]["mean"] for row in ended], "o-", color=colour)
            known = [(row["flops"], row["flops_saving"], row["extrapolated"]) for row in rows if row["flops_saving"]]
            savings.plot([x for x, *_ in known], [saving["ratio"] for _, saving, _ in known], color=colour)
            for x, saving, extrapolated in known:
                savings.vlines(x, *saving["interval"] or [saving["ratio"]] * 2, color=colour, alpha=0.5)
                savings.plot(x, saving["ratio"], "o", color=colour, mfc="white" if extrapolated else colour)
        savings.axhline(1, color=colormaps["tab10"](0), ls="--")
        savings.sharex(by_flops)
        by_flops.set(xlabel="FLOPs", ylabel="final validation loss")
        by_seconds.set(xlabel="training seconds")
        savings.set(xlabel="FLOPs", ylabel="saving in FLOPs")
        for axes in by_flops, by_seconds, savings:
            axes.grid(alpha=0.2)
            if len(by_flops.lines[0].get_xydata()):  # or nothing may be there to scale
                log_scale(axes.xaxis)
        labels = [shortened(spell(name)) for name in names]
        figure.legend(by_flops.lines, labels, loc="outside upper center", ncols=3, frameon=False)
        caption = f"{spell(result['verdict'])} Points are means over seeds; hollow ones are extrapolated."
        figure.supxlabel(textwrap.fill(caption, 180, max_lines=4), fontsize=9, color="0.3")
    return figure
