"""The speedrun's clock: it counts training, and nothing else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Until this import the process has only been loading Python modules, so its CPU time is its age.
PROCESS_START = time.perf_counter() - time.thread_time()


def process_seconds() -> float:
    return time.perf_counter() - PROCESS_START


class Clock:
    """Runs from `seconds` on. Every reading first waits for the device, so queued work is counted where it belongs."""

    def __init__(
        self, synchronize: Callable[[], None], seconds: float = 0.0, now: Callable[[], float] = time.perf_counter
    ) -> None:
        self.synchronize, self.now = synchronize, now
        self.set(seconds)

    def set(self, seconds: float) -> None:
        self.synchronize()
        self.origin = self.now() - seconds

    def read(self) -> float:
        self.synchronize()
        return self.now() - self.origin

    @contextmanager
    def paused(self) -> Iterator[None]:
        seconds = self.read()
        yield
        self.set(seconds)
