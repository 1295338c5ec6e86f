"""Keeps Python's garbage collector from walking all of torch's objects, which live as long as the process."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def skip_last_collection() -> None:
    """For a command's start. The collection at exit takes half a second, a seventh of a short command."""
    # Triton's bindings would list each uncollected object as a leak.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())


@contextmanager
def short_collections() -> Iterator[None]:
    """Hide today's objects from the collector, so that no step is held up by them."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
