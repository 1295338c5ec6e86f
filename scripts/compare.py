"""Compare finished runs: steps and seconds to the target, and how sure the difference is.

speedrun compare logs                              every run under a folder
speedrun compare logs/before logs/after --plot compare.png
speedrun compare logs --plot why.png --metric grad_norm --metric "update_ratio/*"
speedrun compare muon_logs/ soap_logs/             folders of modded-nanogpt's logs, of either track

Runs that differ only by seed form a group. Ratios are to the first group.
"""

__lazy_modules__ = [
    "gpt_speedrun.harness.analysis.bits",
    "gpt_speedrun.harness.analysis.canvas",
    "gpt_speedrun.harness.analysis.comparison",
    "gpt_speedrun.harness.analysis.groups",
    "gpt_speedrun.harness.analysis.plot",
    "gpt_speedrun.harness.analysis.plot_metrics",
    "gpt_speedrun.harness.analysis.runner",
    "gpt_speedrun.harness.analysis.runs",
    "gpt_speedrun.harness.analysis.tables",
]

import json
import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpt_speedrun.harness.analysis.bits import in_one_unit
from gpt_speedrun.harness.analysis.canvas import check_path
from gpt_speedrun.harness.analysis.comparison import compare
from gpt_speedrun.harness.analysis.groups import group_runs
from gpt_speedrun.harness.analysis.plot import draw
from gpt_speedrun.harness.analysis.plot_metrics import draw_metrics
from gpt_speedrun.harness.analysis.runner import tell
from gpt_speedrun.harness.analysis.runs import read_runs
from gpt_speedrun.harness.analysis.tables import plain, report
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import user_path
from gpt_speedrun.scripts._racing import verdict_arguments


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="+", type=Path, metavar="RUN", help="a run folder, a log, or a folder of either")
    parser.add_argument("--target", type=float, metavar="LOSS", help="default: the runs' own; 3.28 for a peer's log")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves into a .png, .svg or .pdf")
    parser.add_argument(
        "--metric", action="append", metavar="NAME", help="plot this key of metrics.jsonl instead; * matches any text"
    )
    verdict_arguments(parser)


def run(args: Namespace) -> None:
    if args.target is not None and not 0 < args.target < math.inf:
        raise UsageError(f"--target is {args.target}; it must be a positive loss, such as 3.28")

    if args.plot:
        check_path(args.plot)
    elif args.metric:
        raise UsageError("--metric says what to draw; add --plot FILE")
    paths = [user_path(path) for path in args.run]
    runs, problems = read_runs(paths)
    if not runs:
        more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
        raise UsageError(plain(f"there is no run to compare: {problems[0]}{more}"))
    for problem in problems:
        tell(f"left out: {problem}")
    groups = in_one_unit(group_runs(runs, paths))
    result = compare(groups, args.target, args.alpha) | {"left_out": problems}
    if args.metric:  # first, since the name may be a mistake
        draw_metrics(groups, args.metric, user_path(args.plot))
    print(json.dumps(result, indent=2) if args.json else report(result))
    if args.plot and not args.metric:
        draw(groups, result, user_path(args.plot))
