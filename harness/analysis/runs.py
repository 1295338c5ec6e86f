"""Finds runs, and reads this project's own: a run folder, or its log.txt alone."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ..config_files import flatten
from ..errors import UsageError
from ..plan import validation_gap
from ..run_folder import (
    CONFIG,
    DIVERGED,
    METRICS,
    MIXED,
    RULE,
    SUMMARY,
    WEIGHTS,
    followed_by,
    read_summary,
    whole_lines,
)
from ..source import content_hash
from ..summary import bits_per_nat
from .curves import FINEWEB, FINEWEB_TOKENS, Point, Run, is_sound
from .logs import read_text, trials
from .peers import read_peer, whole_trials

FINEWEB_SETTINGS = {
    "data.source": "fineweb10B",
    "data.val_source": None,
    "data.vocab_size": 50257,
    "data.val_tokens": FINEWEB_TOKENS,
    "data.val_offset": 0,
}
RECORDS = Path(__file__).resolve().parents[2] / "logs" / "records"  # the project's own, among a checkout's runs
HEADER = re.compile(rf'^{RULE}\n(?P<config>seed: .*\n(?:[^{{=].*\n|\n)*)(?P<facts>\{{"world_size".*)\n{RULE}$', re.M)
OWN_LINE = re.compile(r"^(\d+ × .*, into |engine: \w+=|Run folder: )", re.M)  # which no peer prints


def read_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs in and under `paths`, each once, and a line for each thing that had to be left out."""
    runs, problems, seen = [], [], set()
    for given in paths:
        if not (found := list(_candidates(given))):
            problems.append(f"{given} holds no run folder and no .txt or .log file")
        for path in found:
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            try:
                runs += [read_folder(path)] if path.is_dir() else _read_log(path)
            except UsageError as error:
                problems.append(str(error))
            except OSError as error:
                problems.append(f"{error.filename or path} cannot be read: {error.strerror}")
    runs, unfit = whole_trials(runs)
    return runs, problems + unfit


def _candidates(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path.parent if path.exists() and (path.parent / SUMMARY).exists() else path
    elif (path / SUMMARY).exists() or (path / METRICS).exists():
        yield path
    elif not all((path / name).exists() for name in (CONFIG, WEIGHTS)):  # an export has no curve
        for inner in sorted(path.glob("[!.]*")):
            shipped = inner.name == RECORDS.name and inner.resolve() == RECORDS
            if (inner.is_dir() and not shipped) or inner.suffix in (".txt", ".log"):
                yield from _candidates(inner)


def read_folder(folder: Path) -> Run:
    """A run folder. Its checkpoints and log.txt are not needed."""
    summary = read_summary(folder)
    if summary["status"] == "interrupted":
        raise UsageError(f"{folder} is unfinished; `speedrun train` with its name resumes it")
    settings = _read_settings((folder / CONFIG).read_bytes(), folder / CONFIG)
    try:
        run = _own_run(folder, read_curve(folder), settings, summary)
        whole = run.diverged or (_is_whole(run, summary["steps"]) and _agrees(run, summary))
    except (ValueError, TypeError, LookupError):
        whole = False
    if not whole:
        raise UsageError(f"{folder / METRICS} is missing, damaged or cut short")
    return run


def read_curve(folder: Path) -> list[Point]:
    """The validations so far."""
    rows = json.loads(f"[{','.join(line for line in whole_lines(folder / METRICS) if 'val_loss' in line)}]")
    return [Point(int(row["step"]), float(row["train_seconds"]), float(row["val_loss"])) for row in rows]


def _read_log(path: Path) -> list[Run]:
    text = read_text(path)
    if headers := list(HEADER.finditer(text)):
        return [_read_own_log(path, text, headers)]
    if OWN_LINE.search(text):
        raise UsageError(f"{path} does not say what its run validated on; name the run's folder or its whole log.txt")
    return read_peer(path, text)


def _read_own_log(path: Path, text: str, headers: Sequence[re.Match[str]]) -> Run:
    """A log.txt away from its folder. A resume with other code, settings or hardware adds a header."""
    (curve, steps), *more = trials(path, text)
    try:
        facts = [json.loads(header["facts"]) for header in headers]
    except ValueError:
        raise UsageError(f"{path} is damaged: its header cannot be read") from None
    code, summary = None, facts[-1]
    for header, known in zip(headers, facts, strict=True):
        code = followed_by(code, known.get("code_fingerprint") or content_hash(text[: header.start()].encode()))
    if len({(_hardware(known), known.get("precision")) for known in facts}) > 1:
        summary["hardware"]["device"] = MIXED + summary["hardware"]["device"]
    settings = _read_settings(headers[-1]["config"], path)
    summary |= {"code_fingerprint": code, "target_loss": settings.get("train.target_loss")}
    summary["status"] = "diverged" if f"\n{DIVERGED}" in text[headers[-1].end() :] else "finished"
    run = _own_run(path, curve, settings, summary)
    if more or not (run.diverged or _is_whole(run, steps)):
        raise UsageError(f"{path} is damaged or cut short")
    return run


def _own_run(path: Path, curve: list[Point], settings: dict[str, Any], summary: Mapping[str, Any]) -> Run:
    settings |= {"(code)": summary.get("code_fingerprint"), "(training data)": summary.get("train_fingerprint")}
    settings["(torch)"] = dict(summary.get("versions") or {}).get("torch")
    engine = summary.get("engine")
    on_fineweb = FINEWEB_SETTINGS.items() <= settings.items() and not settings.get("data.val_bytes")
    return Run(
        path,
        curve,
        diverged=summary["status"] == "diverged",
        seed=settings.pop("seed", 0),
        target=summary.get("target_loss"),
        validation=FINEWEB if on_fineweb else summary.get("val_fingerprint"),
        hardware=_hardware(summary),
        settings=settings,
        engine={key: str(value) for key, value in engine.items()} if isinstance(engine, dict) else {},
        overlap=summary.get("val_overlap"),
        text=summary.get("val_text_fingerprint"),
        bits_per_nat=bits_per_nat(summary),
    )


def _is_whole(run: Run, steps: int) -> bool:
    """Whether it has each validation that its config asks for, once and in order."""
    found = [point.steps for point in run.curve]
    if "train.val_every" not in run.settings:
        return found[-1] == steps and is_sound(run.curve)
    every = validation_gap(steps, run.settings["train.val_every"])
    return found == [*range(0, steps, every or steps), steps] and is_sound(run.curve)


def _agrees(run: Run, summary: Mapping[str, Any]) -> bool:
    first = run.first_under(run.target) if run.target else None
    return summary.get("steps_to_target") in (0, first and first.steps) and summary["val_loss"] == run.loss


def _hardware(summary: Mapping[str, Any]) -> str | None:
    facts = summary.get("hardware")
    if not facts:
        return None
    parts = [v if k == "device" else f"{k}={v}" for k, v in facts.items()] if isinstance(facts, dict) else [facts]
    return f"{summary.get('world_size', 1)} × {', '.join(map(str, parts))}"


def _read_settings(text: str | bytes, path: Path) -> dict[str, Any]:
    """Like `yaml.safe_load`, at a speed that lets a thousand configs be read: most of their values repeat."""

    def value(node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {key.value: value(inner) for key, inner in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [value(inner) for inner in node.value]
        return node.value if getattr(node, "style", None) else _plain_scalar(node.value)

    try:
        return flatten(value(yaml.compose(text, yaml.CBaseLoader)))
    except (yaml.YAMLError, AttributeError):
        raise UsageError(f"{path} is damaged") from None


@cache
def _plain_scalar(text: str) -> Any:
    return yaml.load(text, yaml.CSafeLoader)
