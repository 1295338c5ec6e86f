"""Redraw the plots of docs/findings.md from its races and sweeps, and print their figures. It trains nothing."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpt_speedrun.harness.errors import UsageError


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("records", nargs="?", type=Path, default=Path("logs/records/findings"), metavar="RECORDS")
    parser.add_argument("--out", type=Path, default=Path("docs/images"), metavar="DIR", help="default: docs/images")


def run(args: Namespace) -> None:
    if not args.records.is_dir():
        raise UsageError(f"{args.records} is not a folder; run this in a checkout, or name your own studies' folder")
    from gpt_speedrun.bench._findings import draw_all

    draw_all(args.records, args.out)
