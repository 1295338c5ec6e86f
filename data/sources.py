"""From the names that a user gives to the files behind them, and from those to one stream of tokens."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .bulk import encode_stream
from .cache import Say
from .config import (
    BYTES_VOCAB_SIZE,
    FINEWEB,
    HUB_PREFIX,
    STDLIB,
    TOKENIZER_FILE,
    DataConfig,
    DataError,
    as_list,
    is_local,
    local_path,
)
from .readers import RECORDS, is_binary, read_file, read_hub, suffixes
from .recode import as_text
from .scored import spelt_size
from .shards import MANIFEST, TOKEN, Shard, holds_shards, open_shard, shard_paths, split_of
from .stdlib import read_stdlib
from .tokenizer import Tokenizer

# What lies beside shards without being text to train on.
_NOTES = re.compile(r"(readme|licen[cs]e|sha\d*sums|md5sums).*|.*\.(py|sh|ya?ml|pkl|log|md5|sha\d*)", re.I)
_ABOUT_SHARDS = (MANIFEST, TOKENIZER_FILE)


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
    return Text(list(_parts(source, config, say).values()), split, config)


def find_splits(config: DataConfig, say: Say) -> tuple[Text, Text | None]:
    """The training text, less any file of the validation text; and that, or None if it is to be held out."""
    train, val = _parts(config.source, config, say), _parts(config.val_source, config, say)
    if not val and list(train) == [STDLIB]:
        val = train
    kept = [part for real, part in train.items() if real not in val or real == STDLIB]
    if not kept:
        raise DataError("all the training text is validation text too; leave out data.val_source (--val for prepare)")
    if len(kept) < len(train):
        say(f"left {len(train) - len(kept)} validation file(s) out of the training text")
    return Text(kept, "train", config), Text(list(val.values()), "val", config) if val else None


def read_tokens(config: DataConfig, tokenizer: Tokenizer, say: Say, limit: int | None = None) -> np.ndarray:
    """The text of `config.source`, or its first `limit` tokens, as int64 with end-of-text before each document."""
    blocks, count = [np.empty(0, TOKEN)], 0
    for block in find_text(config.source, "val", config, say).tokens(tokenizer):
        blocks.append(block)
        count += len(block)
        if limit is not None and count >= limit:
            break
    return np.concatenate(blocks)[:limit].astype(np.int64)


def text_bytes(config: DataConfig, tokenizer: Tokenizer, tokens: np.ndarray, whole: bool) -> int:
    """The size of the text that `read_tokens` made these of. A tokenizer that changes it spells another size."""
    size = spelt_size([tokens], tokenizer)
    if tokenizer.is_lossless():
        return size
    text = read_tokens(config, raw := Tokenizer(BYTES_VOCAB_SIZE), lambda _: None, None if whole else 2 * size + 1024)
    spelt = size if whole else spelt_size(encode_stream(as_text([text]), tokenizer), tokenizer)
    return round(int((text != raw.end_of_text).sum()) * size / max(1, spelt))


def given_shards(source: str | list[str], split: str, config: DataConfig, alone: bool = False) -> list[Shard] | None:
    """The shards that `source` names, or None if it is text. With `alone`, their folders may hold no text."""
    names = as_list(source)
    paths = [path for name in names if is_local(name) for path in expand(name)]
    folders = [path for path in paths if path.is_dir() and holds_shards(path)]
    files = [path for path in paths if path.suffix.lower() == ".bin" and path.is_file()]
    if not folders and not files:
        return None
    if len(folders) + len(files) < len(paths) or not all(map(is_local, names)):
        if not folders and not any(map(split_of, files)):
            return None  # stray binary files among the matches of a glob
        raise DataError(f"{', '.join(names)} mixes shards and text; give one or the other")
    for folder in folders if alone else []:
        refuse_text_among_shards(folder, config)
    if split == "train" or not config.val_source:  # here a file's name says which split it is
        files = [path for path in files if (split_of(path) or "train") == split]
    found = dict.fromkeys([*(path for folder in folders for path in shard_paths(folder, split)), *files])
    if not found:
        key = "data.source" if split == "train" else "data.val_source"
        raise DataError(f"{', '.join(names)} has no {split} shards (*_{split}_*.bin or {split}.bin); set {key} to some")
    return [open_shard(path) for path in found]


def would_read(config: DataConfig, path: Path) -> bool:
    """Whether files written into the folder `path` would become part of the text."""
    names = filter(is_local, as_list(config.source) + as_list(config.val_source))
    folders = [found.resolve() for name in names for found in expand(name) if found.is_dir()]
    path = path.resolve()
    for folder in filter(path.is_relative_to, folders):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not hidden and not holds_shards(folder):
            return True
    return False


def refuse_unused_column(texts: list[Text]) -> None:
    """A table under another name would be read as one document, in silence."""
    column, parts = texts[0].config.text_column, [part for text in texts for part in text.parts]
    if column != DataConfig.text_column and all(isinstance(p, Path) and suffixes(p)[0] not in RECORDS for p in parts):
        raise DataError(
            f"data.text_column is {column!r}, but {parts[0]} is plain text by its name; end the name in .csv, .tsv, "
            ".jsonl or .parquet, or leave out data.text_column (--text-column for prepare)"
        )


def refuse_text_among_shards(folder: Path, config: DataConfig) -> None:
    """Only the shards would be read. nanoGPT keeps the text that it made its own from beside them, as input.txt."""
    names = filter(is_local, as_list(config.source) + as_list(config.val_source))
    named = {path.resolve() for name in names for path in expand(name)} - {folder.resolve()}
    if (folder / "train.bin").exists():
        named.add((folder / "input.txt").resolve())
    for parent, folders, files in folder.walk():
        folders[:] = [name for name in folders if name[0] != "." and not (parent / name / "config.yaml").exists()]
        for path in (parent / name for name in sorted(files) if name[0] != "." and not _NOTES.fullmatch(name)):
            is_text = path.suffix.lower() != ".bin" and path.is_file() and not is_binary(path, config)
            if is_text and path.name not in _ABOUT_SHARDS and named.isdisjoint([path.resolve(), parent.resolve()]):
                raise DataError(
                    f"{folder} mixes shards and text, such as {path.relative_to(folder)}; move one of them out, "
                    f"or name only the shards, as '{folder}/*.bin'"
                )


def expand(name: str) -> list[Path]:
    """The path called `name`, or else those that match it as a glob. A manifest or a tokenizer is no text."""
    path = local_path(name)
    if os.path.exists(path):  # noqa: PTH110  Path.exists raises on a name that is too long or may not be searched
        return [] if path.name in _ABOUT_SHARDS else [path]
    # A folder that exists is no pattern, even if it is called "books [old]".
    base = next(parent for parent in (*path.parents, Path()) if os.path.isdir(parent))  # noqa: PTH112
    matches = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207  skips hidden names
    if not matches:
        raise DataError(f"no file or folder matches {name}; give text, shards, hf:owner/name, {STDLIB} or {FINEWEB}")
    return [base / match for match in sorted(matches) if Path(match).name not in _ABOUT_SHARDS]


def _parts(source: str | list[str] | None, config: DataConfig, say: Say) -> dict[str, Path | str]:
    """Each part under its real path, which is the same through any link."""
    parts: dict[str, Path | str] = {}
    for name in as_list(source):
        if name == FINEWEB:
            raise DataError(f"{FINEWEB} is tokens, not text; use it alone, as data.source={FINEWEB}")
        parts.update(_text_files(name, config, say) if is_local(name) else {name: name})
    return parts


def _text_files(name: str, config: DataConfig, say: Say) -> dict[str, Path]:
    text: dict[str, Path] = {}
    binary: list[str] = []
    hidden: list[str] = []
    seen: set[str] = set()

    def visit(entry: Path | os.DirEntry[str], real: str) -> None:
        if real in seen:  # links can form a loop
            return
        seen.add(real)
        if entry.is_dir():
            for child in sorted(os.scandir(entry), key=lambda child: child.name):
                if child.name.startswith(".") or child.name in _ABOUT_SHARDS:
                    hidden.append(child.name)
                else:
                    visit(child, os.path.realpath(child) if child.is_symlink() else f"{real}{os.sep}{child.name}")
        elif entry.is_file() and not is_binary(path := Path(entry), config):
            text[real] = path
        else:
            binary.append(entry.name)

    try:
        for match in expand(name):
            visit(match, os.path.realpath(match))
    except OSError as error:
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from None
    if not text:
        raise DataError(f"{name} holds no text; give plain text, JSON Lines, CSV or Parquet, in regular files")
    if skipped := binary + hidden:
        say(f"{name}: skipped {len(binary)} binary and {len(hidden)} hidden name(s), such as {skipped[0]!r}")
    return text


def _until(blocks: Iterator[np.ndarray], count: int, end_of_text: int) -> Iterator[np.ndarray]:
    for block in blocks:
        starts = np.flatnonzero(block == end_of_text)
        if len(starts) and starts[-1] >= count:
            yield block[: starts[starts >= count][0]]
            return
        count -= len(block)
        yield block
