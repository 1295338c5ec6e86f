"""Run the test suite of a checkout. Arguments go to pytest."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gpt_speedrun.harness.errors import UsageError


def run(argv: Sequence[str]) -> None:
    root = Path(__file__).parents[1]
    if not (root / "tests").is_dir() or not importlib.util.find_spec("xdist"):
        raise UsageError(
            "the tests need a checkout and the packages in its requirements.txt; run ./speedrun test there"
        )
    os.chdir(root)
    # With worksteal, neighbouring tests stay on one worker, which builds their fixtures once.
    workers = ["-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"]
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *workers, *argv])
