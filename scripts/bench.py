"""Measure a part of the project, beside its peers."""

from collections.abc import Sequence

from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.scripts import benchmarks


def run(argv: Sequence[str]) -> None:
    dispatch(benchmarks, "speedrun bench", __doc__, argv)
