"""Copies of the source for a race to run: of the working tree, so that the user can go on editing, or of a commit."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..config_files import flatten
from ..errors import UsageError
from ..source import COMMIT, ROOT, Source, git

Fingerprints = tuple[str, str]  # of the training and the validation tokens
WORKING_TREE = "."
# Every revision has these names.
PRINT_CONFIG = """\
import dataclasses, json, sys
from gpt_speedrun.configs.schema import MISTAKES, load
from gpt_speedrun.data import open_corpus

try:
    config = load(sys.argv[1:])
    corpus = open_corpus(config.data, config.train.seq_len, 1, print)
    print(json.dumps([dataclasses.asdict(config), corpus.train_fingerprint, corpus.val_fingerprint]))
except MISTAKES as error:
    sys.exit(" ".join(str(error).splitlines()))
"""


@contextmanager
def frozen_source(root: Path, revision: str = WORKING_TREE) -> Iterator[Path]:
    """A temporary copy of the tree at `root`, as it is now or as git has it at `revision`."""
    with tempfile.TemporaryDirectory(prefix="speedrun-") as scratch:
        copy = Path(scratch, "gpt_speedrun")
        if revision == WORKING_TREE:
            for name, content in Source(root).files(root).items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(content)
        else:
            commit = find_commit(root, revision)
            with tarfile.open(fileobj=io.BytesIO(git(root, "archive", commit, "--", ".", ":!logs"))) as tree:
                tree.extractall(copy, filter="tar")
            if not (copy / "train_gpt.py").exists():
                raise UsageError(f"revision {revision} has no train_gpt.py")
            (copy / COMMIT).write_text(json.dumps({"commit": commit, "dirty": False}))
        yield copy


def find_commit(root: Path, revision: str) -> str:
    try:
        git(root, "ls-files", "--error-unmatch", "train_gpt.py")
    except UsageError as error:
        raise UsageError(f"--revisions needs git and a clone of the repository in {root}: {error}") from None
    try:
        return git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    except UsageError:
        raise UsageError(f"git knows no revision {revision!r}; name a branch, a tag, a commit, or .") from None


def import_path(source: Path) -> list[str]:
    """Where a copy looks for modules first: in itself, then wherever the trainer would if it were run directly."""
    return [str(source), str(ROOT), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]


def environment(source: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(import_path(source))}


def settings_in(source: Path, arguments: Sequence[str], ranks: int) -> tuple[dict[str, Any], Fingerprints]:
    """The settings and the data that a copy's own code and recipes make of `[CONFIG] [key=value ...]`, on `ranks`."""
    path = Path(*arguments[:1]).resolve()
    if path.is_relative_to(ROOT) and (own := source / path.relative_to(ROOT)).is_file():
        arguments = [str(own), *arguments[1:]]
    command = [sys.executable, "-P", "-c", PRINT_CONFIG, *arguments]
    launched = environment(source) | {"WORLD_SIZE": str(ranks)}  # which every revision's fitted batch reads
    done = subprocess.run(command, env=launched, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(done.stderr.strip().rpartition("\n")[2])
    config, train, val = json.loads(done.stdout.splitlines()[-1])
    return flatten(config), (train, val)
