"""From the names that a user gives to the files behind them, and from those to one stream of tokens."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .bulk import encode_stream
from .cache import Say
from .config import FINEWEB, HUB_PREFIX, STDLIB, DataConfig, DataError, as_list, is_local, local_path
from .readers import is_binary, read_file, read_hub
from .shards import MANIFEST
from .stdlib import read_stdlib
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class Text:
    """The text of one split: files, `stdlib` and `hf:` names."""

    parts: list[Path | str]
    split: str
    config: DataConfig

    @property
    def streams(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str) and part.startswith(HUB_PREFIX)]

    def read_local(self) -> Iterator[bytes]:
        for part in self.parts:
            if isinstance(part, Path):
                yield from read_file(part, self.config)
            elif part == STDLIB:
                yield from read_stdlib(self.split)

    def tokens(self, tokenizer: Tokenizer, stream_limit: int | None = None) -> Iterator[np.ndarray]:
        """End-of-text comes before each document. Streams come last, and each stops once past `stream_limit`."""
        yield from encode_stream(self.read_local(), tokenizer)
        for name in self.streams:
            tokens = encode_stream(read_hub(name, self.config), tokenizer)
            yield from tokens if stream_limit is None else _until(tokens, stream_limit, tokenizer.end_of_text)


def find_text(source: str | list[str] | None, split: str, config: DataConfig, say: Say) -> Text:
    """A folder or a glob gives its text files in name order. A file that is named twice is read once."""
    parts: dict[Path | str, Path | str] = {}
    for name in as_list(source):
        if name == FINEWEB:
            raise DataError(f"{FINEWEB} is tokens, not text; use it alone, as data.source={FINEWEB}")
        for part in _text_files(name, config, say) if is_local(name) else [name]:
            parts.setdefault(_identity(part), part)
    return Text(list(parts.values()), split, config)


def find_splits(config: DataConfig, say: Say) -> tuple[Text, Text | None]:
    """The training text, less any file of the validation text; and that, or None if it is to be held out."""
    train = find_text(config.source, "train", config, say)
    if not config.val_source:
        return train, Text([STDLIB], "val", config) if train.parts == [STDLIB] else None
    val = find_text(config.val_source, "val", config, say)
    taken = {_identity(part) for part in val.parts} - {STDLIB}
    parts = [part for part in train.parts if _identity(part) not in taken]
    if not parts:
        raise DataError("all the training text is validation text too; leave out data.val_source (--val for prepare)")
    if len(parts) < len(train.parts):
        say(f"left {len(train.parts) - len(parts)} validation file(s) out of the training text")
    return Text(parts, "train", config), val


def expand(name: str) -> list[Path]:
    """The path called `name`, or else those that match it as a glob."""
    path = local_path(name)
    if os.path.exists(path):  # noqa: PTH110  Path.exists raises on a name that is too long or may not be searched
        return [path]
    # A folder that exists is no pattern, even if it is called "books [old]".
    base = next(parent for parent in (*path.parents, Path()) if os.path.isdir(parent))  # noqa: PTH112
    matches = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207  skips hidden names
    if not matches:
        raise DataError(f"no file or folder matches {name}; give text, shards, hf:owner/name, {STDLIB} or {FINEWEB}")
    return [base / match for match in sorted(matches)]


def _identity(part: Path | str) -> Path | str:
    return part.resolve() if isinstance(part, Path) else part


def _text_files(name: str, config: DataConfig, say: Say) -> list[Path]:
    files: list[Path] = []
    hidden: list[Path] = []
    for path in expand(name):
        _walk(path, files, hidden, set())
    text = [path for path in files if path.is_file() and not is_binary(path, config)]
    if not text:
        raise DataError(f"{name} holds no text; give plain text, JSON Lines or Parquet, in regular files")
    if skipped := sorted(set(files) - set(text)) + hidden:
        say(
            f"{name}: skipped {len(skipped) - len(hidden)} binary and {len(hidden)} hidden file(s) or folder(s), "
            f"such as {skipped[0].name}"
        )
    return text


def _walk(path: Path, files: list[Path], hidden: list[Path], seen: set[Path]) -> None:
    try:
        if not path.is_dir():
            files.append(path)
        elif path.resolve() not in seen:  # links can form a loop
            seen.add(path.resolve())
            for child in sorted(path.iterdir(), key=lambda child: child.name):
                if child.name.startswith(".") or child.name == MANIFEST:
                    hidden.append(child)
                else:
                    _walk(child, files, hidden, seen)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def _until(blocks: Iterator[np.ndarray], count: int, end_of_text: int) -> Iterator[np.ndarray]:
    for block in blocks:
        starts = np.flatnonzero(block == end_of_text)
        if len(starts) and starts[-1] >= count:
            yield block[: starts[starts >= count][0]]
            return
        count -= len(block)
        yield block
