"""The code behind a run: this tree's source, the user's own modules from outside it, and the commit."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from .errors import UsageError
from .files import replacing

ROOT = Path(__file__).parents[1]
TRAINER_FOLDERS = ("configs", "data", "harness", "model", "optim")
ARCHIVE = "source.zip"  # one binary file, which nothing mistakes for text to train on, tests, or code to lint
COMMIT = "commit.json"  # stands in for git in a copy of the tree
PACKAGE = "import os\n\n__path__ = [os.path.dirname(__file__), *{}]\n"  # a copy's gpt_speedrun.py
MAIN = """\
import runpy, sys, tempfile, zipfile

with tempfile.TemporaryDirectory() as root:
    zipfile.ZipFile(sys.path[0]).extractall(root)
    sys.path[0] = root
    runpy.run_module("gpt_speedrun.scripts", run_name="__main__")
"""


def source_files(root: Path) -> list[Path]:
    """All the source that trains a model."""
    files = [file for folder in TRAINER_FOLDERS for file in sorted((root / folder).rglob("*.py")) if file.is_file()]
    return [root / "train_gpt.py", *(file for file in files if file.parent != root / "harness" / "analysis")]


def listing(files: Mapping[str, bytes]) -> str:
    return "".join(f"# {'-' * 20} {name}\n{content.decode(errors='replace')}" for name, content in files.items())


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def git(root: Path, *arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", "--no-optional-locks", "-C", root, *arguments], capture_output=True)
    except FileNotFoundError:
        raise UsageError("git is not installed") from None
    if done.returncode:
        raise UsageError(done.stderr.decode(errors="replace").partition("\n")[0].removeprefix("fatal: "))
    return done.stdout


def git_state(root: Path) -> dict[str, Any]:
    """`commit` and `dirty`. Both are None unless git tracks the trainer, as it does not an installed package."""
    if (root / COMMIT).exists():
        return json.loads((root / COMMIT).read_bytes())
    try:
        commit = git(root, "rev-parse", "HEAD", "HEAD:./train_gpt.py").split()[0].decode()
        return {"commit": commit, "dirty": bool(git(root, "status", "--porcelain", "."))}
    except UsageError:
        return {"commit": None, "dirty": None}


@cache
def is_installed(folder: Path) -> bool:
    """Whether `folder` lies in the standard library, or where a package installer puts things."""
    if {"site-packages", "dist-packages"} & set(folder.parts) or folder.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return any(any(Path(entry).glob("*.dist-info")) for entry in sys.path if folder.parent == Path(entry))


def user_modules() -> dict[str, Path]:
    """The source of the loaded modules that are not Python's, installed or this tree's, by their path for an import."""
    loaded = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    files = {name: file for name, file in loaded.items() if isinstance(file, str)}
    # A package answers for its modules, which are thousands, and for those that a compiler generates.
    tops = {name: files.get(name.removeprefix("gpt_speedrun.").partition(".")[0], file) for name, file in files.items()}
    installed = {top for top in set(tops.values()) if is_installed(Path(top).absolute().parent)}
    ours = tuple(f"{ROOT / folder}{os.sep}" for folder in (*TRAINER_FOLDERS, "scripts", "bench", "tests"))
    found = {}
    for module, file in files.items():
        name = module.removeprefix("gpt_speedrun.")
        if name in ("__main__", "__mp_main__", "gpt_speedrun", "train_gpt") or tops[module] in installed:
            continue
        path = Path(file).absolute()
        if path.suffix == ".py" and not str(path).startswith(ours) and path.is_file():
            parts = name.split(".") if path.stem == "__init__" else name.split(".")[:-1]
            found["/".join([*parts, path.name])] = path
    return dict(sorted(found.items()))


class Source:
    """The tree at `root` as it is now, which later edits leave alone."""

    def __init__(self, root: Path = ROOT) -> None:
        def read(paths: list[Path]) -> dict[str, bytes]:
            return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths if path.is_file()}

        self.trainer = read(source_files(root))
        self.commands = read([*root.glob("scripts/*.py"), *root.glob("harness/analysis/*.py")])
        self.recipes = read([*root.glob("configs/**/*.yaml")])
        self.git = git_state(root)
        self.modules: dict[str, dict[str, str]] = {}  # the path and hash of each of the user's own
        self.searched: set[str] = set()  # the names in sys.modules at the last search for those

    def add_user_modules(self) -> None:
        """Add those that this process has loaded since the last call."""
        if self.searched == sys.modules.keys():
            return
        self.searched = set(sys.modules)
        for name, path in user_modules().items():
            if name not in self.trainer:
                self.trainer[name] = path.read_bytes()
                self.modules[name] = {"path": str(path), "hash": content_hash(self.trainer[name])}

    def fingerprint(self) -> str:
        return content_hash(listing(dict(sorted(self.trainer.items()))).encode())

    def files(self, *also: Path) -> dict[str, bytes]:
        """A tree that runs by itself. What `gpt_speedrun` lacks there is looked for in the folders `also`."""
        made = {"gpt_speedrun.py": PACKAGE.format(list(map(str, also))), COMMIT: json.dumps(self.git)}
        return self.trainer | self.commands | self.recipes | {name: text.encode() for name, text in made.items()}

    def archive(self, folder: Path) -> None:
        """Write an archive that Python runs as the `speedrun` command."""
        with replacing(folder / ARCHIVE) as partial, ZipFile(partial, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in (self.files() | {"__main__.py": MAIN.encode()}).items():
                archive.writestr(name, content)


@contextmanager
def original_code_advice(folder: Path, command: str) -> Iterator[None]:
    """To a refusal of what `folder` holds, add how to run `command` on it with the code that made it."""
    try:
        yield
    except ValueError as error:  # the base of each library's error
        advice = "restore the code that made it, which is at the top of the run's log.txt"
        if (folder / ARCHIVE).exists():
            words = [sys.executable, str(folder / ARCHIVE), command, str(folder)]
            advice = f"to use the code that made it, run: {shlex.join(words)}"
        raise UsageError(f"{folder}: {str(error).rstrip('.')}; {advice}") from None
