"""Chooses between a plain path and faster ones, by running each on the device that will train."""

import hashlib
import json
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .device import describe, versions
from .errors import UsageError
from .files import write_text
from .ranks import Ranks

# The source that decides a trial. An edit anywhere else leaves the verdicts standing.
TRIED = (
    "model/kernels/*.py",
    "model/attention.py",
    "optim/products.py",
    "optim/symmetric_kernel.py",
    "harness/trials.py",
)
ROUNDS, CALLS = 3, 5

type Run = Callable[[], Sequence[Tensor]]


class Verdict(NamedTuple):
    chosen: str
    dropped: dict[str, str]  # the reason for each


def fingerprint(root: Path) -> str:
    """Of the tried source in the tree at `root`."""
    paths = sorted(path for pattern in TRIED for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def nanoseconds(run: Run, device: torch.device) -> int:
    """The time of one call, in the best of a few rounds. Within a round the host runs ahead, as in training."""
    marks = []
    for calls in [1] + [CALLS] * ROUNDS:  # the first is not counted
        for _ in range(calls):
            run()
        wait(device)
        marks.append(time.perf_counter_ns())
    return min(end - start for start, end in pairwise(marks)) // CALLS


def agrees(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if got.shape != wanted.shape or got.is_meta or not got.numel():
        return got.shape == wanted.shape
    return bool((got.float() - wanted.float()).abs().max() <= tolerance * wanted.float().abs().max())


def compiler_errors_raised() -> AbstractContextManager:
    """Or a path that does not compile would be judged uncompiled. Dynamo is slow to import, so it is not asked for."""
    return torch._dynamo.config.patch(suppress_errors=False) if "torch._dynamo" in sys.modules else nullcontext()


class Trials:
    """All ranks make the same calls. Verdicts are kept in `folder`, and hold for as long as `code` is the same."""

    def __init__(self, ranks: Ranks, folder: Path, code: str) -> None:
        self.ranks, self.folder, self.code = ranks, folder, code
        self.engine: dict[str, str] = {}  # what was chosen under each name
        self.notices: list[str] = []  # why each dropped path was dropped

    def choose(
        self,
        name: str,
        runs: Mapping[str, Run],
        *,
        shapes: object,
        tolerance: float,
        timed: bool = True,
        forced_by: str | None = None,
    ) -> str:
        """The key of the fastest run that agrees with the first, which is the plain path.

        `tolerance` is a share of each plain result's largest value. If not `timed`, the first other run that agrees
        wins. `forced_by` names a user's setting that rules the plain path out, so that being left with it is an error.
        """
        verdict = Verdict(plain := next(iter(runs)), {})
        if len(runs) > 1:
            key = json.dumps([name, list(runs), shapes, tolerance, timed, forced_by, self.setting], default=repr)
            path = self.folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
            known = self.ranks.share(recall(path, runs) if self.ranks.rank == 0 else None)
            verdict, lasting = (known, False) if known else self.hold(runs, tolerance, timed)
            if forced_by and verdict.chosen == plain:
                reason = next(iter(verdict.dropped.values()))
                raise UsageError(
                    f"{forced_by} fails its {name} trial ({reason}); {forced_by.split('=')[0]}=auto would work"
                )
            if lasting and self.ranks.rank == 0:
                remember(path, verdict)
        self.engine[name] = verdict.chosen
        self.notices += [f"{name}: {option} is not used: {reason}" for option, reason in verdict.dropped.items()]
        return verdict.chosen

    @cached_property
    def setting(self) -> list[object]:
        """What every verdict depends on."""
        names = ((found.name or "", found) for found in distributions())
        extras = sorted((name, found.version) for name, found in names if "triton" in name or name.startswith("flash"))
        exact = torch.are_deterministic_algorithms_enabled()
        return [describe(self.ranks.device), self.ranks.size, self.code, versions(), extras, exact]

    def hold(self, runs: Mapping[str, Run], tolerance: float, timed: bool) -> tuple[Verdict, bool]:
        """The verdict, and whether it is worth keeping: memory that is short now may be free next time."""
        (plain, reference), *others = runs.items()
        device, dropped, lasting = self.ranks.device, {}, True
        # The plain path is run as training would run it: if it does not compile, it may still go uncompiled.
        wanted = [result.detach().clone() for result in reference()]
        times = {plain: self.ranks.max(nanoseconds(reference, device))[0]} if timed else {}
        for option, run in others:
            fault, short, took = None, False, 0
            try:
                with compiler_errors_raised():
                    if not all(agrees(*pair, tolerance) for pair in zip(run(), wanted, strict=True)):
                        fault = f"it disagrees with {plain}"
                    elif timed:
                        took = nanoseconds(run, device)
            except Exception as error:  # no Triton, no compiler, too little shared memory: each has its own class
                fault = f"{type(error).__name__}: {error}".splitlines()[0]
                short = isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error)
            failed, any_short, took = self.ranks.max(fault is not None, short, took)
            lasting &= not any_short
            if failed:
                dropped[option] = self.ranks.share(fault) or "it failed on another rank"
            elif not timed:
                return Verdict(option, dropped), lasting
            else:
                times[option] = took
        best = min(times, key=times.__getitem__, default=plain)
        for option in [option for option in times if option not in (plain, best)]:
            dropped[option] = f"it takes {times[option] / 1e6:.3g} ms, and {best} {times[best] / 1e6:.3g} ms"
        return Verdict(best, dropped), lasting


def recall(path: Path, runs: Mapping[str, Run]) -> Verdict | None:
    try:
        verdict = Verdict(**json.loads(path.read_bytes()))
        return verdict if verdict.chosen in runs and isinstance(verdict.dropped, dict) else None
    except (OSError, ValueError, TypeError):
        return None


def remember(path: Path, verdict: Verdict) -> None:
    with suppress(OSError):  # a cache that cannot be written only costs the trial again
        path.parent.mkdir(parents=True, exist_ok=True)
        own = path.with_suffix(f".{uuid.uuid4().hex}")  # other processes may be writing the same verdict
        write_text(own, json.dumps(verdict._asdict()))
        own.replace(path)
