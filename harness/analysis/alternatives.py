"""Reads the words of a race or a sweep: configs, `key=value`, `key=a,b,c` and `key=LOW:HIGH[:log]`."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
RANGE = re.compile(rf"({NUMBER}):({NUMBER})(:.*)?")
PIECE = re.compile(r""""[^"]*"|'[^']*'|.""", re.S)  # a quotation, or one character


class Range(NamedTuple):
    low: float
    high: float
    log: bool
    looks_whole: bool  # typed as 2:10; not as 2.0:10.0, nor as 0:1


class Words(NamedTuple):
    configs: list[str]
    fixed: list[str]  # as typed
    choices: dict[str, list[str]]
    ranges: dict[str, Range]


def read_words(words: Sequence[str]) -> Words:
    result, keys = Words([], [], {}, {}), set()
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or Path(word).exists():
            result.configs.append(word)
            continue
        if key in keys:
            raise UsageError(f"{key} is given twice; give alternatives as {key}=a,b")
        keys.add(key)
        values = _alternatives(text)
        if span := RANGE.fullmatch(text):
            low, high, log = float(span[1]), float(span[2]), bool(span[3])
            result.ranges[key] = Range(low, high, log, span[1].isdecimal() and span[2].isdecimal() and high > 1)
            if span[3] not in (None, ":log") or low >= high or (log and low <= 0):
                raise UsageError(f"{word} is not a range; write LOW:HIGH, or LOW:HIGH:log with LOW above 0")
        elif len(values) == 1 or Path(text).exists():
            result.fixed.append(word)
        elif all(values):
            result.choices[key] = values
        else:
            raise UsageError(f"{word} has an empty alternative; write them with no spaces, as in {key}=a,b")
    if "run.dir" in keys:
        raise UsageError("each run gets a run.dir of its own; --out sets the folder that holds them all")
    if "seed" in result.choices or "seed" in result.ranges:
        raise UsageError("seeds are not alternatives; --seeds sets how many there are, and --first-seed the first")
    return result


def _alternatives(text: str) -> list[str]:
    """`text` split at the commas that are outside all brackets, braces and quotes."""
    values, depth = [""], 0
    for piece in PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def grid(choices: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Every combination of the alternatives."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def read_sizes(words: Sequence[str]) -> list[dict[str, str]]:
    """`key=a,b,c` words that move together: the first values are one size, the second values the next."""
    choices = read_words(words).choices
    if len(choices) < len(words) or len(set(map(len, choices.values()))) > 1:
        raise UsageError("each --sizes takes key=a,b,c with one value for each size, and all need as many")
    sizes = [dict(zip(choices, values, strict=True)) for values in zip(*choices.values(), strict=True)]
    if len(set(map(str, sizes))) < len(sizes):
        raise UsageError("--sizes gives the same size twice")
    return sizes


def overrides(values: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def short_name(values: Mapping[str, str]) -> str:
    """A name for one combination: `soap` for optim.hidden.use=soap, and `lr=0.02` for optim.hidden.muon.lr=0.02."""
    words, ends = [], [key.rpartition(".")[2] for key in values]
    for (key, value), end in zip(values.items(), ends, strict=True):
        if ends.count(end) > 1:
            words.append(f"{key.removeprefix('optim.').removesuffix('.use')}={value}")
        else:
            words.append(value if end == "use" else f"{end}={value}")
    return " ".join(words)
