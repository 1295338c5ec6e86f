"""Run configs over shared seeds, and say which reaches the target sooner and how sure that is.

speedrun race quickstart optim.hidden.use=muon,soap,adamw --seeds 3
speedrun race before.yaml after.yaml train.steps=400     a setting applies to every config
speedrun race cpu_track my.yaml --fit                    each on its shortest schedule
speedrun race quickstart --revisions main,.              the working tree against a commit

After an interruption, the same command goes on where it stopped.
"""

__lazy_modules__ = [
    "gpt_speedrun.harness.analysis.comparison",
    "gpt_speedrun.harness.analysis.fit",
    "gpt_speedrun.harness.analysis.groups",
    "gpt_speedrun.harness.analysis.plot",
    "gpt_speedrun.harness.analysis.revisions",
    "gpt_speedrun.harness.analysis.runner",
    "gpt_speedrun.harness.analysis.tables",
]

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any

from gpt_speedrun.configs.schema import DEFAULT_RECIPE, load
from gpt_speedrun.harness.analysis.alternatives import Words, grid, overrides, read_words, short_name
from gpt_speedrun.harness.analysis.comparison import compare
from gpt_speedrun.harness.analysis.fit import ATTEMPTS, fitted_race, interpolated_race
from gpt_speedrun.harness.analysis.groups import unique
from gpt_speedrun.harness.analysis.plot import draw
from gpt_speedrun.harness.analysis.revisions import WORKING_TREE, Fingerprints, frozen_source, settings_in
from gpt_speedrun.harness.analysis.runner import Entry, tell
from gpt_speedrun.harness.analysis.tables import report
from gpt_speedrun.harness.config_files import settings
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import write_text
from gpt_speedrun.harness.source import ROOT
from gpt_speedrun.scripts._racing import Launcher, at_least, launch_arguments, launching, refuse_idle_keys


def arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG... [key=value ...] [key=a,b,c ...] [options]"
    parser.add_argument("word", nargs="*", metavar="CONFIG", help="configs, settings, and settings with alternatives")
    parser.add_argument("--seeds", type=at_least(1), default=5, metavar="N", help="runs of each config (default: 5)")
    parser.add_argument("--revisions", metavar="A,B", help="git revisions to race, with . for the working tree")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--fit", action="store_true", help="first find each config's fewest steps to the target")
    length.add_argument(
        "--interpolate", action="store_true", help="like --fit, with no search: from train.steps and 80%% of it"
    )
    launch_arguments(parser)


def command_lines(words: Words) -> list[tuple[str, list[str]]]:
    """Each config with each combination of the alternatives, named by what sets it apart."""
    if words.ranges:
        raise UsageError(f"a race takes alternatives, as in {next(iter(words.ranges))}=a,b; `sweep` takes ranges")
    names, result = words.configs or [DEFAULT_RECIPE], []
    for name in names:
        for values in grid(words.choices):
            label = " ".join(filter(None, [name if names[1:] or not values else "", short_name(values)]))
            result.append((label, [name, *words.fixed, *overrides(values)]))
    return result


def contenders(args: Namespace, launcher: Launcher, stack: ExitStack) -> list[Entry]:
    """Each command line in each revision."""
    words, found = read_words(args.word), list[tuple[str, Path, dict[str, Any], Fingerprints]]()
    lines = command_lines(words)
    if args.revisions is None:
        for name, config in [(name, load(line)) for name, line in lines]:
            found.append((name, launcher.source, settings(config), launcher.prepare(config)))
    for revision in [] if args.revisions is None else args.revisions.split(","):
        source = stack.enter_context(frozen_source(ROOT, revision))
        title = "working tree" if revision == WORKING_TREE else revision
        for name, line in lines:
            try:
                found.append((f"{title} {name}" if lines[1:] else title, source, *settings_in(source, line)))
            except UsageError as error:
                raise UsageError(f"{title}: {error}") from None
    names, sources, configs, fingerprints = zip(*found, strict=True)
    refuse_idle_keys(list(words.choices), configs)
    return list(map(launcher.entry_in, sources, unique(names), configs, fingerprints))


def twins(entries: Sequence[Entry]) -> list[tuple[str, str]]:
    """The names of each two entries whose revisions give them the same trainer and the same settings."""
    return [(a.name, b.name) for a, b in combinations(entries, 2) if a.source != b.source and a.digest() == b.digest()]


def run(args: Namespace) -> None:
    if not args.word and args.revisions is None:
        raise UsageError("there is nothing to race; name configs, key=a,b or --revisions main,.")
    if args.fit and args.seeds < 2:
        raise UsageError("--fit cannot confirm a schedule on one seed; --seeds 5 would work")

    with ExitStack() as stack:
        launcher = stack.enter_context(launching(args))
        entries = contenders(args, launcher, stack)
        configs = [entry.settings for entry in entries]
        target = configs[0]["train.target_loss"]
        if target is None or any(config["train.target_loss"] != target for config in configs):
            raise UsageError("a race needs one target for all its configs; add train.target_loss=LOSS")
        first = configs[0]["seed"] if args.first_seed is None else args.first_seed
        seeds, runner = range(first, first + args.seeds), launcher.runner("race", entries)
        for a, b in twins(entries):
            tell(f"{a} and {b} have the same trainer and the same settings")
        if args.fit:
            groups, notes = fitted_race(runner, entries, target, seeds, args.alpha)
        elif args.interpolate:
            groups, notes = interpolated_race(runner, entries, seeds), []
        else:
            groups, notes = runner.interleave(entries, seeds), []

    code = {group.name: group.runs[0].settings["(code)"] for group in groups}  # which covers the user's own modules
    for a, b in twins(entries):
        if code.get(a) == code.get(b):
            notes.append(f"{a} and {b} are identical, so any difference between them is noise.")
    result = compare(groups, target, args.alpha, ATTEMPTS if args.fit else 1)
    suffix, basis = runner.claim("race")
    result |= {"notes": result["notes"] + notes, "folder": str(runner.folder), "rests_on": basis}
    write_text(runner.folder / f"race{suffix}.json", json.dumps(result, indent=2) + "\n")
    draw(groups, result, plot := runner.folder / f"race{suffix}.png")
    tell(f"Plot: {plot}")
    print(json.dumps(result, indent=2) if args.json else f"\n{report(result)}")
