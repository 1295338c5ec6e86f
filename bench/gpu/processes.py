"""Runs processes side by side, so that neither a hang nor the end of the time allowed leaves one on the card."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.interrupts import Interrupts
from gpt_speedrun.scripts._checkout import ROOT

PATIENCE = 300  # seconds without output after which a process counts as hung. Compiling is silent too.


class OutOfTime(Exception):
    """The command's minutes are used up."""


@dataclass
class Job:
    """Python with these arguments, once for each rank's environment. All ranks write to `log`."""

    arguments: Sequence[str]
    log: Path
    ranks: Sequence[Mapping[str, str]] = ({},)
    until: str | None = None  # the job is stopped, and has succeeded, once its log has this
    patience: float = PATIENCE
    seconds: float | None = field(default=None, init=False)  # how long it took, once it has ended
    fault: str | None = field(default=None, init=False)

    def start(self) -> None:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self.began = time.monotonic()
        self.processes = [spawn(self.arguments, {**os.environ, **rank}, self.log) for rank in self.ranks]

    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def poll(self) -> None:
        """End the job if it has succeeded, failed or hung."""
        statuses = [process.poll() for process in self.processes]
        if self.until and self.until in self.output():
            self.end(None)
        elif status := next(filter(None, statuses), None):
            self.end(f"it ended with status {status}")
        elif None not in statuses:
            self.end(f"it ended without printing {self.until!r}" if self.until else None)
        elif time.time() - self.log.stat().st_mtime > self.patience:
            self.end(f"it was silent for {self.patience:g} s, and was stopped")

    def end(self, fault: str | None) -> None:
        self.seconds, self.fault = round(time.monotonic() - self.began, 1), fault
        for process in self.processes:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group that has ended
                os.killpg(process.pid, signal.SIGKILL)  # with the compiler's workers
            process.wait()


def spawn(arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("ab") as file:
        command, nothing = [sys.executable, "-u", *arguments], subprocess.DEVNULL
        return subprocess.Popen(
            command, stdin=nothing, stdout=file, stderr=file, env=environment, cwd=ROOT, process_group=0
        )


def run_together(jobs: Sequence[Job], deadline: float) -> None:
    """Run all to their ends, or until the monotonic clock reads `deadline`. Then raise if any has failed."""
    running = []
    with Interrupts() as interrupts:
        try:
            for job in jobs:
                job.start()
                running.append(job)
            while running := [job for job in running if job.seconds is None]:
                if interrupts.received:
                    raise KeyboardInterrupt
                if time.monotonic() > deadline:
                    raise OutOfTime
                time.sleep(0.05)
                for job in running:
                    job.poll()
        finally:
            for job in running:
                job.end(job.fault)
    if failed := [job for job in jobs if job.fault]:
        for job in failed:
            print(*job.output().splitlines()[-25:], sep="\n", flush=True)
        raise UsageError("; ".join(f"{job.log}: {job.fault}" for job in failed))


def rank_environments(ranks: int, one_card: bool) -> list[dict[str, str]]:
    """What torchrun would tell the ranks of this node. It cannot put two on one card, and its ranks outlive a kill."""
    if ranks == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    environments = [shared | {"RANK": str(i), "LOCAL_RANK": str(i), "OMP_NUM_THREADS": "1"} for i in range(ranks)]
    if not one_card:
        return environments
    # NCCL refuses two ranks on one card of one host. As hosts of their own, they talk through sockets.
    loopback = {"LOCAL_RANK": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
    return [rank | loopback | {"NCCL_HOSTID": f"speedrun-{rank['RANK']}"} for rank in environments]
