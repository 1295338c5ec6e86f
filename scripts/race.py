"""Run configs over shared seeds, and say which reaches the target sooner and how sure that is.

speedrun race quickstart optim.hidden.use=muon,soap,adamw --seeds 3
speedrun race before.yaml after.yaml train.steps=400     a setting applies to every config
speedrun race cpu_track my.yaml --fit                    each on its shortest schedule

After an interruption, the same command goes on where it stopped.
"""

import json
from argparse import ArgumentParser, Namespace

from gpt_speedrun.configs.schema import DEFAULT_RECIPE, Config, load
from gpt_speedrun.harness.analysis.alternatives import grid, overrides, read_words, short_name
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import write_text
from gpt_speedrun.scripts._racing import at_least, launch_arguments, launching, refuse_idle_keys


def arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG... [key=value ...] [key=a,b,c ...] [options]"
    parser.add_argument("word", nargs="+", metavar="CONFIG", help="configs, settings, and settings with alternatives")
    parser.add_argument("--seeds", type=at_least(1), default=5, metavar="N", help="runs of each config (default: 5)")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--fit", action="store_true", help="first find each config's fewest steps to the target")
    length.add_argument(
        "--interpolate", action="store_true", help="like --fit, with no search: from train.steps and 80%% of it"
    )
    launch_arguments(parser)


def contenders(typed: list[str]) -> list[tuple[str, Config]]:
    """Each config with each combination of the alternatives, named by what sets it apart."""
    words = read_words(typed)
    if words.ranges:
        raise UsageError(f"a race takes alternatives, as in {next(iter(words.ranges))}=a,b; `sweep` takes ranges")
    names, result = words.configs or [DEFAULT_RECIPE], []
    for name in names:
        for values in grid(words.choices):
            label = " ".join(filter(None, [name if names[1:] or not values else "", short_name(values)]))
            result.append((label, load([name, *words.fixed, *overrides(values)])))
    refuse_idle_keys(list(words.choices), [config for _, config in result])
    return result


def run(args: Namespace) -> None:
    names, configs = zip(*contenders(args.word), strict=True)
    target = configs[0].train.target_loss
    if target is None or any(config.train.target_loss != target for config in configs):
        raise UsageError("a race needs one target for all its configs; add train.target_loss=LOSS")
    if args.fit and args.seeds < 2:
        raise UsageError("--fit cannot confirm a schedule on one seed; --seeds 5 would work")
    first = configs[0].seed if args.first_seed is None else args.first_seed
    seeds = range(first, first + args.seeds)

    from gpt_speedrun.harness.analysis.comparison import compare
    from gpt_speedrun.harness.analysis.fit import ATTEMPTS, fitted_race, interpolated_race
    from gpt_speedrun.harness.analysis.groups import unique
    from gpt_speedrun.harness.analysis.plot import draw
    from gpt_speedrun.harness.analysis.runner import tell
    from gpt_speedrun.harness.analysis.tables import report

    with launching(args) as launcher:
        entries = list(map(launcher.entry, unique(names), configs))
        runner = launcher.runner("race", entries)
        if args.fit:
            groups, notes = fitted_race(runner, entries, target, seeds, args.alpha)
        elif args.interpolate:
            groups, notes = interpolated_race(runner, entries, seeds), []
        else:
            groups, notes = runner.interleave(entries, seeds), []

    result = compare(groups, target, args.alpha, ATTEMPTS if args.fit else 1)
    result |= {"notes": result["notes"] + notes, "folder": str(runner.folder)}
    write_text(runner.folder / "race.json", json.dumps(result, indent=2) + "\n")
    draw(groups, result, runner.folder / "race.png")
    tell(f"Plot: {runner.folder / 'race.png'}")
    print(json.dumps(result, indent=2) if args.json else f"\n{report(result)}")
