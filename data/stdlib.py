"""The running Python's standard library as a corpus, which every user has without a download."""

import hashlib
import io
import sysconfig
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from .config import DataError
from .cuts import SEPARATOR

# Left out, so that a loss means the same everywhere: tests, generated tables, what distributions package apart
# (tkinter, venv), and what Python 3.12 to 3.15 add, drop or move (cgi, pathlib, datetime, profiling).
# A change to this list changes the text under users' unfinished runs, which then refuse to go on.
MODULES = """
    _collections_abc _pydecimal _pyio _strptime _threading_local _weakrefset abc argparse asyncio base64 bdb bisect bz2
    calendar cmd code codecs codeop collections colorsys compileall concurrent/futures configparser contextlib copy
    copyreg cProfile csv dataclasses difflib dis doctest email enum filecmp fileinput fnmatch fractions ftplib
    functools genericpath getopt getpass gettext glob graphlib gzip hashlib heapq hmac html/parser http imaplib
    inspect ipaddress json linecache logging lzma mailbox mimetypes modulefinder multiprocessing netrc ntpath numbers
    operator optparse os pdb pickle pickletools pkgutil platform plistlib poplib posixpath pprint profile pstats pty
    py_compile pyclbr pydoc queue quopri random re reprlib rlcompleter runpy sched secrets selectors shelve shlex shutil
    smtplib socket socketserver ssl stat statistics subprocess symtable tabnanny tarfile tempfile textwrap threading
    timeit tokenize tomllib trace traceback tracemalloc types typing unittest urllib uuid wave weakref webbrowser
    wsgiref xml xmlrpc zipapp zipimport zoneinfo
"""
HELD_OUT_ONE_IN = 8
EXCERPT_BYTES = 4096


def stdlib_files(split: str) -> list[Path]:
    """A file's name alone decides its split, so it stays on its side when a release edits it."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for module in MODULES.split() for path in (root / f"{module}.py", *(root / module).rglob("*.py"))]
    names = sorted(path.relative_to(root).as_posix() for path in paths if path.is_file())
    if not names:
        raise DataError(f"this Python has no standard library sources in {root}; set data.source to your own text")
    return [root / name for name in names if "/test/" not in name and _held_out(name) == (split == "val")]


def read_stdlib(split: str) -> Iterator[bytes]:
    """Validation takes an excerpt from each module in turn, so that even its start is a mix of them."""
    texts = (path.read_bytes().replace(b"\r\n", b"\n") for path in stdlib_files(split))
    if split == "val":
        texts = (excerpt for turn in zip_longest(*map(_excerpts, texts)) for excerpt in turn)
    return (SEPARATOR + text for text in texts if text)


def _held_out(name: str) -> bool:
    return hashlib.sha256(name.encode()).digest()[0] % HELD_OUT_ONE_IN == 0


def _excerpts(text: bytes) -> Iterator[bytes]:
    file = io.BytesIO(text)
    while lines := file.readlines(EXCERPT_BYTES):
        yield b"".join(lines)
