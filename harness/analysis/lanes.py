"""Where the runs of a race or a sweep go: one after another, or side by side on GPUs of their own."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple

from ..errors import UsageError
from ..interrupts import Interrupts


class Lane(NamedTuple):
    """What one run is launched with."""

    environment: Mapping[str, str]  # empty if it has the node to itself
    must_stop: Callable[[], bool]


class Lanes:
    def __init__(self, environments: Sequence[Mapping[str, str]] = ({},)) -> None:
        self.count, self.free = len(environments), SimpleQueue[Mapping[str, str]]()
        self.stopping: Callable[[], bool] = lambda: False
        for environment in environments:
            self.free.put(environment)

    @classmethod
    def sharing(cls, gpus: int, ranks: int) -> "Lanes":
        """A lane for each `ranks` of the `gpus` that this process sees, with its share of the cores."""
        if gpus < 2 * ranks:
            raise UsageError(f"--side-by-side needs {2 * ranks} GPUs for two runs, and this node shows {gpus}")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(gpus)))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // gpus)))}
        cards = [",".join(names[lane * ranks :][:ranks]) for lane in range(gpus // ranks)]
        return cls([{"CUDA_VISIBLE_DEVICES": its, **threads} for its in cards])

    @contextmanager
    def taken(self, give_up: Callable[[], object]) -> Iterator[Lane]:
        """A free lane, whose run must stop when all must, or when it is to `give_up`."""
        environment = self.free.get()
        try:
            yield Lane(environment, lambda: self.stopping() or bool(give_up()))
        finally:
            self.free.put(environment)

    def map[T, R](self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` on each item, begun in order as lanes come free.

        After an error, Ctrl-C or SIGTERM, nothing more is begun. This raises once the runs under way have saved.
        """
        errors, results = list[BaseException](), dict[int, R]()

        def attempt(place: int, item: T) -> None:
            try:
                if not self.stopping():
                    results[place] = work(item)
            except BaseException as error:
                errors.append(error)

        with Interrupts() as interrupts, ThreadPoolExecutor(self.count) as pool:
            self.stopping = lambda: bool(errors or interrupts.received)
            for place, item in enumerate(items):
                pool.submit(attempt, place, item)
        self.stopping = lambda: False
        if errors or interrupts.received:
            raise errors[0] if errors else KeyboardInterrupt
        return [results[place] for place in sorted(results)]
