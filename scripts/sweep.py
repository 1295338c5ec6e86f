"""Tune settings on a grid or with Optuna, test the winner on fresh seeds, and write it as a config.

speedrun sweep quickstart optim.hidden.muon.lr=0.01,0.02,0.04                    a grid
speedrun sweep quickstart optim.hidden.muon.lr=0.005:0.1:log model.layers=2:6    ranges, searched by Optuna

After an interruption, or with more --trials or a wider grid, the same command reuses every finished run.
"""

__lazy_modules__ = [
    "gpt_speedrun.harness.analysis",
    "gpt_speedrun.harness.analysis.comparison",
    "gpt_speedrun.harness.analysis.runner",
    "gpt_speedrun.harness.analysis.tables",
]

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, get_args

from gpt_speedrun.configs.schema import MISTAKES, Config, load
from gpt_speedrun.data.config import DataError
from gpt_speedrun.harness.analysis import sweep
from gpt_speedrun.harness.analysis.alternatives import Words, grid, overrides, read_words, short_name
from gpt_speedrun.harness.analysis.comparison import compare
from gpt_speedrun.harness.analysis.runner import BadSetting, Entry, SourceChanged
from gpt_speedrun.harness.analysis.tables import report, table, wrap
from gpt_speedrun.harness.config import RunConfig
from gpt_speedrun.harness.config_files import key_types, settings, to_yaml
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import write_text
from gpt_speedrun.scripts._racing import Launcher, at_least, count_ranks, launch_arguments, launching, refuse_idle_keys

Configure = Callable[[dict[str, str]], Config]


def arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] key=a,b,c key=LOW:HIGH[:log] [key=value ...] [options]"
    parser.add_argument("word", nargs="+", metavar="CONFIG", help="a config, fixed settings, and what to search")
    parser.add_argument("--trials", type=at_least(1), default=20, metavar="N", help="for ranges (default: 20)")
    parser.add_argument(
        "--by", choices=["loss", "seconds"], default="loss", help="the final loss (default), or the time to the target"
    )
    parser.add_argument(
        "--seeds", type=at_least(0), default=3, metavar="N", help="fresh seeds for the winner and CONFIG (default: 3)"
    )
    parser.add_argument("--prune", action="store_true", help="stop a trial early if it falls far behind the best")
    launch_arguments(parser)


def loader(words: Words, ranks: int) -> Configure:
    """Loads each config once. That is slow, and it may fit the run's length to the text."""
    loaded = cache(lambda *changes: load([*words.configs, *words.fixed, *changes], ranks=ranks))
    return lambda values: loaded(*overrides(values))


def check(words: Words, configured: Configure) -> list[tuple[dict[str, str], Config]]:
    """Load every point of the grid, at both ends of the ranges, so that a mistake shows before any run."""
    if len(words.configs) > 1:
        raise UsageError(f"a sweep tunes one config, not {' and '.join(words.configs)}; `race` takes several")
    if not words.choices and not words.ranges:
        raise UsageError("there is nothing to search; add key=a,b,c or key=LOW:HIGH")
    ends = [{key: repr(span[end]).removesuffix(".0") for key, span in words.ranges.items()} for end in (0, 1)]
    corners = [values | end for values in grid(words.choices) for end in ends[: 2 if words.ranges else 1]]
    loaded = [(values, configured(values)) for values in corners]
    refuse_idle_keys([*words.choices, *words.ranges], [settings(config) for _, config in loaded])
    return loaded


def whole_keys(words: Words) -> list[str]:
    """The ranges that take whole numbers. An optimizer's own arguments have no declared type, so their ends decide."""
    kinds = dict(key_types(Config))
    return [
        key
        for key, span in words.ranges.items()
        if (kinds[key] in (int, list[int]) or int in get_args(kinds[key]) if key in kinds else span.looks_whole)
    ]


def trial_entry(launcher: Launcher, configured: Configure, values: dict[str, str]) -> Entry:
    launcher.opened.clear()  # so that an edit to the text stops the sweep before another trial is spent on it
    try:
        return launcher.entry(short_name(values), configured(values))
    except (SourceChanged, DataError, OSError):  # the data was in order when the sweep began
        raise
    except MISTAKES as error:
        raise BadSetting(str(error)) from None


def run(args: Namespace) -> None:
    words = read_words(args.word)
    configured = loader(words, count_ranks(args))
    corners, start = check(words, configured), configured({})
    target, seed = start.train.target_loss, start.seed if args.first_seed is None else args.first_seed
    if args.by == "seconds" and target is None:
        raise UsageError("--by seconds needs a target; add train.target_loss=LOSS")
    if args.prune and all(config.train.val_every == 0 for _, config in corners):
        raise UsageError("--prune judges a trial by its validations; add train.val_every=null")

    with launching(args) as launcher:
        make = partial(trial_entry, launcher, configured)
        first = launcher.entry("start", start)
        for values, config in corners:
            launcher.entry(short_name(values), config)
        runner = launcher.runner("sweep", [first], [*words.choices, *words.ranges])
        searcher = sweep.Trials(runner, make, seed, args.by, args.prune)
        trials = searcher.search(words.choices, words.ranges, whole_keys(words), args.trials)
        if (best := trials[0]).failure:
            raise UsageError("every trial diverged or failed; search other values")
        if args.by == "seconds" and len(runner.hardware) > 1:
            raise UsageError(f"the trials in {runner.folder} ran on different hardware; give --out a new folder")

        suffix, basis = runner.claim("sweep", f"by {args.by}", f"from {first.digest()}")
        path, figures = runner.folder / f"best{suffix}.yaml", runner.folder / f"sweep{suffix}.json"
        typed, warnings = " ".join(overrides(best.values)), sweep.edges(best.values, words.choices, words.ranges)
        if args.by == "seconds" and best.seconds is None:
            warnings.insert(0, "No trial reached the target, so they are ranked by their final loss.")
        rows = [trial._asdict() | {"loss": trial.loss if math.isfinite(trial.loss) else None} for trial in trials]
        result: dict[str, Any] = {"best": best.values, "config": str(path), "warnings": warnings}
        result |= {"trials": rows, "retest": None, "rests_on": basis}
        write_text(figures, json.dumps(result, indent=2) + "\n")
        config = replace(configured(best.values), run=RunConfig())
        write_text(path, f"# The best of a sweep: {json.dumps(typed)}\n{to_yaml(config)}")

        winner, retest = replace(make(best.values), name="best"), None
        if args.seeds and winner.digest() != first.digest():
            groups = runner.interleave([first, winner], range(seed + 1, seed + 1 + args.seeds), "retest")
            retest = result["retest"] = compare(groups, target, args.alpha)
            if args.by == "loss":
                retest["winner"], retest["verdict"] = sweep.loss_verdict(groups[0], groups[1], args.alpha)
            write_text(figures, json.dumps(result, indent=2) + "\n")

    if args.json:
        print(json.dumps(result, indent=2))
        return
    cells = [
        [short_name(t.values), t.failure or f"{t.loss:.4f}", f"{t.seconds:.1f}" if t.seconds else "-"] for t in trials
    ]
    print(f"\n{table([f'Trials on seed {seed}', 'final loss', 'seconds to target'], cells)}\n")
    if retest:
        print(f"{report(retest)}\n")
    for warning in warnings:
        print(wrap(f"Warning: {warning}"))
    unchanged = ", as the config already has it" if winner.digest() == first.digest() else ""
    print(wrap(f"Best trial: {typed}{unchanged}. Written to {path}"))
