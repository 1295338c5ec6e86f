"""Times whole processes for the benchmarks."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpt_speedrun.harness.errors import UsageError

SPEEDRUN = [sys.executable, "-m", "gpt_speedrun.scripts"]
# The trainer sets its allocator like this by itself. A peer without it loses a third of each step to page faults.
PEER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the largest process


def measure(command: Sequence[str | Path], status: int = 0, environment: Mapping[str, str] | None = None) -> Cost:
    """Run a command, which must end with `status`."""
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=output, stderr=output, env={**os.environ, **(environment or {})})
        _, ending, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(ending)
        output.seek(0)
        text = output.read()
    if process.returncode != status:
        last = text.strip().rpartition("\n")[2]
        raise UsageError(f"`{shlex.join(words)}` ended with status {process.returncode}: {last}")
    return Cost(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024))
