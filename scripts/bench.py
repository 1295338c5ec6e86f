"""Measure a part of the project, beside its peers. Needs a checkout."""

from collections.abc import Sequence

from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.scripts._checkout import require_checkout


def run(argv: Sequence[str]) -> None:
    require_checkout("bench")
    from gpt_speedrun import bench

    dispatch(bench, "speedrun bench", __doc__, argv)
