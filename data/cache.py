"""The user's cache folder, which holds downloads and prepared text, and the lock that lets processes share it."""

__lazy_modules__ = ["filelock", "platformdirs"]

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from .config import DataError

Say = Callable[[str], None]


def cache_folder() -> Path:
    return Path(os.environ.get("SPEEDRUN_CACHE") or platformdirs.user_cache_dir("gpt-speedrun")).expanduser()


@contextmanager
def locked(target: Path, say: Say | None = None) -> Iterator[None]:
    """Let one process at a time make `target`. The operating system frees the lock of one that dies.

    On some shared disks a lock holds only within a node, so it saves work and must not be what keeps files whole.
    """
    lock = filelock.FileLock(target.with_name(f"{target.name}.lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            if say:
                say(f"waiting for another process to finish {target}")
            lock.acquire()
    except OSError as error:
        raise DataError(f"cannot write to {target.parent}: {error.strerror}; set SPEEDRUN_CACHE to a folder") from None
    try:
        yield
    finally:
        lock.release()


def remembered(stamps: object, digest: Callable[[], str]) -> str:
    """The start of a hex digest of some files, which is computed only if their `stamps` are new."""
    memo = cache_folder() / "seen" / json_digest(stamps)
    with locked(memo):
        known = memo.read_text() if memo.exists() else ""
        if len(known) != len(memo.name):
            memo.write_text(known := digest()[: len(memo.name)])
    return known


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def stamp(path: Path) -> object:
    status = path.stat()
    return [str(path.absolute()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
