"""Run configs over shared seeds, and say which reaches the target sooner and how sure that is.

speedrun race quickstart optim.hidden.use=muon,soap,adamw --seeds 3
speedrun race before.yaml after.yaml train.steps=400     a setting applies to every config
speedrun race cpu_track my.yaml --fit                    each on its shortest schedule
speedrun race quickstart --revisions main,.              the working tree against a commit
speedrun race a.yaml b.yaml --sizes model.width=128,256,512 --sizes train.steps=200,400,800

After an interruption, the same command goes on where it stopped.
"""

__lazy_modules__ = [
    "gpt_speedrun.harness.analysis.bits",
    "gpt_speedrun.harness.analysis.comparison",
    "gpt_speedrun.harness.analysis.fit",
    "gpt_speedrun.harness.analysis.groups",
    "gpt_speedrun.harness.analysis.plot",
    "gpt_speedrun.harness.analysis.plot_sizes",
    "gpt_speedrun.harness.analysis.revisions",
    "gpt_speedrun.harness.analysis.runner",
    "gpt_speedrun.harness.analysis.scaling",
    "gpt_speedrun.harness.analysis.tables",
]

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

from gpt_speedrun.configs.schema import DEFAULT_RECIPE, load
from gpt_speedrun.harness.analysis.alternatives import Words, grid, overrides, read_sizes, read_words, short_name
from gpt_speedrun.harness.analysis.bits import in_one_unit
from gpt_speedrun.harness.analysis.comparison import compare
from gpt_speedrun.harness.analysis.fit import ATTEMPTS, fitted_race, interpolated_race
from gpt_speedrun.harness.analysis.groups import Group, unique
from gpt_speedrun.harness.analysis.plot import draw
from gpt_speedrun.harness.analysis.plot_sizes import draw_sizes
from gpt_speedrun.harness.analysis.revisions import WORKING_TREE, Fingerprints, frozen_source, settings_in
from gpt_speedrun.harness.analysis.runner import Entry, Runner, tell
from gpt_speedrun.harness.analysis.scaling import compare_sizes, report_sizes
from gpt_speedrun.harness.analysis.tables import report
from gpt_speedrun.harness.config_files import settings
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import write_text
from gpt_speedrun.harness.source import ROOT
from gpt_speedrun.scripts._racing import Launcher, at_least, launch_arguments, launching, refuse_idle_keys

type Sources = Sequence[tuple[str, Path]]  # each revision, and its copy of the tree
type Outcome = tuple[Runner, dict[str, Any], Callable[[dict[str, Any], Path], object]]  # the result, and what plots it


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
    length.add_argument(
        "--sizes", action="append", default=[], metavar="KEY=A,B", help="race at each size; repeat it for more keys"
    )
    launch_arguments(parser)


def command_lines(words: Words, size: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    """Each config with each combination of the alternatives, named by what sets it apart."""
    if words.ranges:
        raise UsageError(f"a race takes alternatives, as in {next(iter(words.ranges))}=a,b; `sweep` takes ranges")
    names, result = words.configs or [DEFAULT_RECIPE], []
    for name in names:
        for values in grid(words.choices):
            label = " ".join(filter(None, [name if names[1:] or not values else "", short_name(values)]))
            config = [name] if words.configs else []  # the default depends on train.init_from
            result.append((label, [*config, *words.fixed, *overrides(values), *overrides(size)]))
    return result


def contenders(words: Words, size: Mapping[str, str], launcher: Launcher, sources: Sources) -> list[Entry]:
    """Each command line in each revision, at one size."""
    lines, found = command_lines(words, size), list[tuple[str, Path, dict[str, Any], Fingerprints]]()
    if not sources:
        for name, config in [(name, load(line, ranks=launcher.ranks)) for name, line in lines]:
            found.append((name, launcher.source, settings(config), launcher.prepare(config)))
    for revision, source in sources:
        title = "working tree" if revision == WORKING_TREE else revision
        for name, line in lines:
            try:
                made = settings_in(source, line, launcher.ranks)
            except UsageError as error:
                raise UsageError(f"{title}: {error}") from None
            found.append((f"{title} {name}" if lines[1:] else title, source, *made))
    names, places, configs, fingerprints = zip(*found, strict=True)
    refuse_idle_keys([*words.choices, *size], configs)
    return list(map(launcher.entry_in, places, unique(names), configs, fingerprints))


def twins(entries: Sequence[Entry]) -> list[tuple[str, str]]:
    """The names of each two entries whose revisions give them the same trainer and the same settings."""
    return [(a.name, b.name) for a, b in combinations(entries, 2) if a.source != b.source and a.digest() == b.digest()]


def begin(args: Namespace, launcher: Launcher, entries: Sequence[Entry]) -> tuple[Runner, range]:
    """Where the runs go, and their seeds."""
    first = entries[0].settings["seed"] if args.first_seed is None else args.first_seed
    return launcher.runner("race", entries), range(first, first + args.seeds)


def race_to_target(args: Namespace, launcher: Launcher, entries: Sequence[Entry]) -> Outcome:
    target = entries[0].settings["train.target_loss"]
    if target is None or any(entry.settings["train.target_loss"] != target for entry in entries):
        raise UsageError("a race needs one target for all its configs; add train.target_loss=LOSS")
    runner, seeds = begin(args, launcher, entries)
    for a, b in twins(entries):
        tell(f"{a} and {b} have the same trainer and the same settings")
    if args.fit:
        groups, notes = fitted_race(runner, entries, target, seeds, args.alpha)
    elif args.interpolate:
        groups, notes = interpolated_race(runner, entries, seeds), []
    else:
        groups, notes = in_one_unit(runner.interleave(entries, seeds)), []
        target = groups[0].runs[0].target

    code = {group.name: group.runs[0].settings["(code)"] for group in groups}  # which covers the user's own modules
    for a, b in twins(entries):
        if code.get(a) == code.get(b):
            notes.append(f"{a} and {b} are identical, so any difference between them is noise.")
    result = compare(groups, target, args.alpha, ATTEMPTS if args.fit else 1)
    return runner, result | {"notes": result["notes"] + notes}, partial(draw, groups)


def race_over_sizes(args: Namespace, launcher: Launcher, sizes: Mapping[str, Sequence[Entry]]) -> Outcome:
    entries = [replace(entry, name=f"{entry.name} {size}") for size in sizes for entry in sizes[size]]
    runner, seeds = begin(args, launcher, entries)
    ran = iter(runner.interleave(entries, seeds))
    groups = {size: [Group(entry.name, next(ran).runs) for entry in sizes[size]] for size in sizes}
    return runner, compare_sizes(groups, args.alpha), draw_sizes


def run(args: Namespace) -> None:
    if not (args.word or args.sizes) and args.revisions is None:
        raise UsageError("there is nothing to race; name configs, key=a,b or --revisions main,.")
    if args.fit and args.seeds < 2:
        raise UsageError("--fit cannot confirm a schedule on one seed; --seeds 5 would work")
    words, sizes = read_words(args.word), read_sizes(args.sizes)
    read_words([*args.word, *args.sizes])  # which refuses a key that both have

    with ExitStack() as stack:
        launcher = stack.enter_context(launching(args))
        launcher.texts = None if args.fit or args.interpolate or sizes else {}
        revisions = [] if args.revisions is None else args.revisions.split(",")
        sources = [(revision, stack.enter_context(frozen_source(ROOT, revision))) for revision in revisions]
        entries = {short_name(size): contenders(words, size, launcher, sources) for size in sizes or [{}]}
        if sizes:
            runner, result, plot = race_over_sizes(args, launcher, entries)
        else:
            runner, result, plot = race_to_target(args, launcher, entries[""])

    if args.side_by_side:
        result["notes"].append(f"Up to {runner.lanes.count} runs shared the host, which may have slowed them.")
    suffix, basis = runner.claim("race")
    result |= {"folder": str(runner.folder), "rests_on": basis}
    write_text(runner.folder / f"race{suffix}.json", json.dumps(result, indent=2) + "\n")
    plot(result, path := runner.folder / f"race{suffix}.png")
    tell(f"Plot: {path}")
    print(json.dumps(result, indent=2) if args.json else f"\n{(report_sizes if sizes else report)(result)}")
