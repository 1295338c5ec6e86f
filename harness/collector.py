"""Keeps Python's garbage collector from walking all of torch's objects, which live as long as the process."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def rare_full_collections() -> None:
    """For a command's start. Otherwise they take a third of the time that importing torch and exiting do."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # whose bindings would list each uncollected object as a leak
        gc.freeze()


@contextmanager
def short_collections() -> Iterator[None]:
    """Hide today's objects from the collector, so that no step is held up by them."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
