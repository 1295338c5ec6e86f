"""A comparison as text."""

import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from .groups import as_typed

WIDTH = 110
MOST_DIFFERENCES, LONGEST_SETTING = 6, 80  # of a group, in the text
MAIN_SETTING = re.compile(r"\(.*\)|optim\.\w+\.use|model\.(layers|width)|train\.(steps|batch_tokens)")


def plain(text: str) -> str:
    """`text` with its control characters spelled out, so that a name cannot break a line or drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def width(text: str) -> int:
    """In a terminal's columns, of which a Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns of figures after one of names."""
    lines = [[plain(name), *figures] for name, *figures in [heading, *rows]]
    first, *widths = (max(map(width, column)) for column in zip(*lines, strict=True))
    padded = [[name + " " * (first - width(name)), *map(str.rjust, rest, widths)] for name, *rest in lines]
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def wrap(text: str, **indents: Any) -> str:
    return textwrap.fill(plain(text), WIDTH, break_long_words=False, break_on_hyphens=False, **indents)


def report(result: Mapping[str, Any]) -> str:
    """What `comparison.compare` returned: the whole runs, the time to the target, what differs, and the verdict."""
    groups, target, level = result["groups"], result["target"], f"{100 * (1 - result['alpha']):g}%"
    heading = ["Whole runs", "runs", "met", "steps", "seconds", f"final loss ({level})", "p(under target)"]
    rows = [_whole_runs(group) for group in groups]
    if all(group["in_bits"] for group in groups):
        heading[5] = f"bits per byte ({level})"
    if len({group["validation"] for group in groups}) > 1 and all(group["bits_per_byte"] for group in groups):
        heading.append("bits per byte")
        rows = [[*row, f"{group['bits_per_byte']:.4f}"] for row, group in zip(rows, groups, strict=True)]
    parts = [table(heading, rows)]
    if own := [f"{group['name']}, {group['target']:g}" for group in groups if group["target"] not in (target, None)]:
        parts.append(wrap(f"Scored against their own targets: {'; '.join(own)}."))
    if any(group["track_3"] for group in groups):
        heading = ["Track 3's rule", "runs", "first passed at step", "mean loss", "mean seconds"]
        parts.append(table(heading, [_track_3(group) for group in groups]))
    scored = [group for group in groups if group["target"] == target]
    if any(group["seconds_to_target"] for group in scored):
        heading = [f"To loss {target:g}", f"steps ({level})", f"seconds ({level})", "seconds ÷ first's", "p"]
        columns = 5 if scored[1:] else 3
        parts.append(table(heading[:columns], [_to_target(group)[:columns] for group in scored]))
    if lines := _differences(groups):
        cut = any(len(group["differences"]) > MOST_DIFFERENCES for group in groups)
        parts.append("\n".join(["What differs" + " (--json has it all)" * cut, *lines]))
    if any(group["engine"] for group in groups):
        parts.append("\n  ".join(["What ran differently", *(plain(_engine(group)) for group in groups)]))
    if result["notes"]:
        parts.append("\n".join(map(wrap, result["notes"])))
    return "\n\n".join([*parts, wrap(result["verdict"])])


def _differences(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """A few settings of each group: those that the fewest others share, and among those the main ones.

    A setting that is null somewhere comes last, as it is mostly one that older code did not have.
    """
    sharing = Counter((key, repr(value)) for group in groups for key, value in group["differences"].items())
    lines = []
    for name, own in ((group["name"], group["differences"]) for group in groups):
        ranks = {
            key: ((key, "None") in sharing, sharing[key, repr(own[key])], not MAIN_SETTING.fullmatch(key))
            for key in own
        }
        words = [as_typed({key: own[key]}) for key in sorted(own, key=ranks.__getitem__)]
        if own and as_typed(own) != name:
            shown = [word if len(word) <= LONGEST_SETTING else f"{word[:LONGEST_SETTING]}…" for word in words]
            if shown[MOST_DIFFERENCES:]:
                shown[MOST_DIFFERENCES:] = [f"and {len(shown) - MOST_DIFFERENCES} more"]
            lines.append(wrap(f"{name}: {' '.join(shown)}", initial_indent="  ", subsequent_indent="    "))
    return lines


def _engine(group: Mapping[str, Any]) -> str:
    def text(value: str, runs: int) -> str:
        return value if runs == group["count"] else f"{value} ({runs} of {group['count']} runs)"

    choices = [f"{key}={' or '.join(map(text, runs, runs.values()))}" for key, runs in group["engine"].items()]
    return f"{group['name']}: {'; '.join(choices) or 'not recorded'}"


def _p(p: float | None) -> str:
    return "-" if p is None else "<0.0001" if p < 1e-4 else f"{p:.4f}"


def _whole_runs(group: Mapping[str, Any]) -> list[str]:
    start = [group["name"], str(group["count"]), "-" if group["met"] is None else str(group["met"])]
    if group["diverged"]:
        return [*start, "-", "-", loss_text(group), "-"]
    length = f"{group['steps']:.0f}", f"{group['train_seconds']:.1f}"
    return [*start, *length, loss_text(group), _p(group["p_under_target"])]


def loss_text(group: Mapping[str, Any]) -> str:
    if not (loss := group["val_loss"]):
        return f"{group['diverged']} diverged"
    return f"{loss['mean']:.5f}" + (f" ± {loss['interval'][1] - loss['mean']:.5f}" if loss["interval"] else "")


def _track_3(group: Mapping[str, Any]) -> list[str]:
    if not (passed := group["track_3"]):
        return [group["name"], "-", "not passed", "-", "-"]
    seconds = "-" if passed["train_seconds"] is None else f"{passed['train_seconds']:.1f}"
    return [group["name"], str(passed["count"]), str(passed["step"]), f"{passed['val_loss']:.5f}", seconds]


def _to_target(group: Mapping[str, Any]) -> list[str]:
    cells = [group["name"]]
    for time in group["steps_to_target"], group["seconds_to_target"]:
        if time:
            digits = 0 if time is group["steps_to_target"] else 1 if time["mean"] >= 10 else 2
            cells.append(ranged(time["mean"], time["interval"], digits))
        else:
            cells.append("diverged" if group["diverged"] else "missed")
    if not (times := group["ratio_to_first"]):
        return [*cells, "not ranked" if group["not_ranked"] else "", ""]
    if times["ratio"]:
        ratio = ranged(times["ratio"], times["low"] and (times["low"], times["high"]), 2)
    else:
        ratio = f"over {times['low']:.2f}" if times["low"] else f"under {times['high']:.2f}" if times["high"] else "-"
    return [*cells, ratio, _p(times["p"])]


def ranged(mean: float, interval: Sequence[float] | None, digits: int) -> str:
    return f"{mean:.{digits}f}" + (f" ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})" if interval else "")
