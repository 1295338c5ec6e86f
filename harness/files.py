"""Paths as users type them, and writing a file so that a crash leaves the old one or the new, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def user_path(name: str | Path) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  Path.expanduser raises on a name such as "~draft"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. Once that is whole and on disk, it takes the place of `path`."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """For writing files into a new or empty folder. After an error, they and the folders made for them are gone."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for file in folder.glob("*"):
                shutil.rmtree(file) if file.is_dir() else file.unlink()
            for path in made:
                path.rmdir()
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
