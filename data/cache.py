"""The user's cache folder, which holds downloads and prepared text, and the lock that lets processes share it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .config import DataError

Say = Callable[[str], None]


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("SPEEDRUN_CACHE") or platformdirs.user_cache_dir("gpt-speedrun")).expanduser()


@contextmanager
def locked(target: Path, say: Say | None = None) -> Iterator[None]:
    """Let one process at a time make `target`. The operating system frees the lock of one that dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(target.with_name(f"{target.name}.lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            if say:
                say(f"waiting for another process to finish {target}")
            lock.acquire()
    except OSError as error:
        raise DataError(f"cannot write to {target.parent}: {error.strerror}; set SPEEDRUN_CACHE to a folder") from None
    try:
        yield
    finally:
        lock.release()
