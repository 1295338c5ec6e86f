"""The plots of docs/findings.md. Each study is a folder with the race.json or sweep.json of one command."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpt_speedrun.harness.analysis.alternatives import short_name
from gpt_speedrun.harness.analysis.comparison import ALPHA, log_ratio
from gpt_speedrun.harness.analysis.groups import Axis, Group
from gpt_speedrun.harness.analysis.plot import STYLE
from gpt_speedrun.harness.analysis.runs import read_runs
from gpt_speedrun.harness.analysis.stats import Estimate, difference
from gpt_speedrun.harness.analysis.tables import plain, table

Row = dict[str, Any]  # a row of a race.json
UNITS: tuple[Axis, Axis] = ("steps", "seconds")
DUELS = [("soap", "adamw"), ("soap", "shampoo"), ("soap", "muon"), ("soap_ramp", "muon"), ("shampoo_ramp", "muon")]


class Mark(NamedTuple):
    """A mean with its 95% interval, which has no width for a single seed."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.4g}" + (f" ({self.low:.4g} to {self.high:.4g})" if self.low < self.high else "")


def groups(study: Path) -> dict[str, Row]:
    rows = json.loads((study / "race.json").read_bytes())["groups"]
    return {Path(row["name"]).name.removesuffix(".yaml"): row for row in rows}


def marks(rows: Mapping[Any, Row], figure: str) -> dict[Any, Mark]:
    """Those that missed the target have no steps or seconds to it, and are left out."""
    found = {name: row[figure] for name, row in rows.items() if row[figure]}
    return {name: Mark(x["mean"], *(x["interval"] or [x["mean"]] * 2)) for name, x in found.items()}


def mark(estimate: Estimate) -> Mark:
    return Mark(estimate.mean, *(estimate.interval(ALPHA) or [estimate.mean] * 2))


def gap(a: Mapping[Any, float], b: Mapping[Any, float]) -> Mark:
    """`a` less `b`, seed by seed."""
    return mark(difference(a, b))


def excess(row: Row, base: Row) -> Mark:
    return gap(*({run["seed"]: run["val_loss"] for run in group["runs"]} for group in (row, base)))


def ratio(a: Group, b: Group, target: float, unit: Axis) -> Mark:
    """How long `a` takes to the target, over how long `b` does."""
    times = (runs.time_bounds(target, unit)[0] for runs in (a, b))
    return Mark(*map(math.exp, mark(log_ratio(*times))))


def dots(axes: Axes, label: str, points: Mapping[str, Mark]) -> None:
    """One row for each name, on the axes and on the terminal."""
    for name, (mean, low, high) in points.items():
        axes.errorbar(mean, plain(name), xerr=[[mean - low], [high - mean]], fmt="o", color="C0", capsize=3)
    axes.axvline(0, color="0.2", lw=1)
    axes.set(xlabel=label, ylim=(len(points) - 0.5, -0.5))
    print(table([label, ""], [[name, str(mark)] for name, mark in points.items()]), end="\n\n")


def lines(axes: Axes, x: str, y: str, series: Mapping[str, Mapping[int, Mark]]) -> None:
    for name, points in series.items():
        mean, low, high = zip(*points.values(), strict=True)
        axes.plot(list(points), mean, "o-", label=name)
        axes.fill_between(list(points), low, high, alpha=0.2)
        print(table([f"{name}: {x}", y], [[str(at), str(mark)] for at, mark in points.items()]), end="\n\n")
    ticks = sorted({at for points in series.values() for at in points})
    axes.set(xscale="log", xlabel=x, ylabel=y, xticks=ticks, xticklabels=[f"{at:,}" for at in ticks])
    axes.set_xticks([], minor=True)
    axes.legend(frameon=False)


def hidden(records: Path, figure: Figure) -> None:
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), UNITS, strict=True):
        dots(axes, f"{unit} to the target", marks(groups(records / "hidden"), f"{unit}_to_target"))

    fitted = {}
    for name, row in groups(records / "hidden").items():
        runs, _ = read_runs(sorted(records.glob(f"hidden/runs/*_{name}-*/studies_{name}-seed*")))
        full, cut = ([run for run in runs if (run.curve[-1].steps == row["steps"]) == whole] for whole in (True, False))
        fitted[name] = Group(name, full, Group(name, cut))
    target = json.loads((records / "hidden" / "race.json").read_bytes())["target"]
    cells = [[f"{a} ÷ {b}", *(str(ratio(fitted[a], fitted[b], target, unit)) for unit in UNITS)] for a, b in DUELS]
    print(table(["each on its own, uncorrected", *UNITS], cells), end="\n\n")


def refresh(records: Path, figure: Figure) -> None:
    series, ramped = {}, marks(groups(records / "refresh_ramp"), "val_loss")
    for name in "soap", "shampoo":
        rows = {int(key.partition("=")[2]): row for key, row in groups(records / f"refresh_{name}").items()}
        series[name] = marks(rows, "val_loss")
        longest = max(rows)
        print(f"{name} loses {excess(rows[longest], rows[min(rows)])} from a period of {min(rows)} to {longest}\n")
        series[f"{name}, with refresh_ramp"] = {longest: ramped[name]}
    lines(figure.subplots(), "steps between refreshes", "validation loss", series)


def batch(records: Path, figure: Figure) -> None:
    series = {}
    for name in "soap", "adamw":
        rows = {size: groups(records / f"batch{size}_{name}")[name] for size in (1024, 16384)}
        rows[4096] = groups(records / "hidden")[name]
        series[name] = marks(dict(sorted(rows.items())), "steps_to_target")
    axes = figure.subplots()
    lines(axes, "tokens a step", "steps to the target", series)
    axes.set(yscale="log")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(lambda steps, _: f"{steps:,.0f}" if f"{steps:.0f}"[0] in "235" else "")


def variants(records: Path, figure: Figure) -> None:
    base = groups(records / "refresh_soap")["refresh_every=10"]
    gaps = {name: excess(row, base) for name, row in groups(records / "variants").items()}
    dots(figure.subplots(), "loss above exact SOAP's", gaps)


def head(records: Path, figure: Figure) -> None:
    *races, bands = figure.subplots(3)
    for axes, distance in zip(races, ("short", "long"), strict=True):
        rows = groups(records / f"head_{distance}")
        print(table([distance, "steps"], [[name, str(x)] for name, x in marks(rows, "steps_to_target").items()]))
        dots(axes, f"seconds to the {distance} target", marks(rows, "seconds_to_target"))
    scores: dict[str, dict[str, dict[str, float]]] = {"softmax_muon": {}, "adamw": {}}
    for path in sorted(records.glob("head_long/runs/*/*/eval.json")):
        name, _, seed = path.parent.name.partition("-seed")
        scores[name][seed] = json.loads(path.read_bytes())
    gaps = {
        band: gap(*({seed: run[f"{band}_loss"] for seed, run in runs.items()} for runs in scores.values()))
        for band in ("frequent", "middling", "rare")
    }
    dots(bands, "softmax Muon's loss above AdamW's, by kind of token", gaps)


def probes(records: Path, figure: Figure) -> None:
    """Every trial of the sweeps that share the recipe's vocabulary."""
    points = {}
    for path in sorted(records.glob("probes/*/sweep.json")):
        for trial in sorted(json.loads(path.read_bytes())["trials"], key=lambda trial: str(trial["values"])):
            points[f"{path.parent.name}: {short_name(trial['values'])}"] = trial["loss"]
    base = points["observe: observe=counts"]
    gaps = {name: Mark(*[loss - base] * 3) for name, loss in points.items() if loss}
    dots(figure.subplots(), f"loss above the recipe's {base:.4f} (one seed)", gaps)


def draw_all(records: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for draw, height in (hidden, 2.6), (refresh, 3.4), (batch, 3.4), (variants, 2.4), (head, 4.6), (probes, 11):
        with rc_context(STYLE | {"axes.grid": True, "grid.alpha": 0.2, "font.size": 10}):
            figure = Figure(figsize=(8, height), layout="constrained")
            draw(records, figure)
            figure.savefig(out / f"findings_{draw.__name__}.png", dpi=100)
