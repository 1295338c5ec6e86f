"""From a run's `data` settings to its shards: find them, download them, or prepare them once into the cache."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from .cache import Say, cache_folder, locked
from .config import FINEWEB, STDLIB, DataConfig, DataError, as_list, is_local
from .fineweb import fineweb_shards
from .holdout import MAX_HELD_OUT
from .loader import Corpus
from .prepare import STREAM_WINDOW, write_folder
from .readers import suffixes
from .shards import Shard, check_folder, holds_shards, open_shard, shard_paths, split_of
from .sources import Text, expand, find_splits, find_text
from .stdlib import stdlib_files

CACHE_FORMAT = 2  # raise it whenever the same text would give other shards


def open_corpus(config: DataConfig, seq_len: int, train_tokens: int, say: Say) -> Corpus:
    """The data of a run that will consume `train_tokens`. Any number of processes may call this at once."""
    config.check()
    val = _given_shards(config.val_source or config.source, "val", config, seq_len, train_tokens, say)
    train = _given_shards(config.source, "train", config, seq_len, train_tokens, say)
    if train is None or val is None:
        texts: tuple[Text, Text | None]
        if train is not None:
            texts = Text([], "train", config), find_text(config.val_source, "val", config, say)
        elif val is not None:
            texts = find_text(config.source, "train", config, say), Text([], "val", config)
        else:
            texts = find_splits(config, say)
        folder = _prepared(*texts, train_tokens + 2 * seq_len, say)
        train = train or [open_shard(path) for path in shard_paths(folder, "train")]
        val = val or [open_shard(path) for path in shard_paths(folder, "val")]

    scored = {shard.path.resolve() for shard in val}
    train = [shard for shard in train if shard.path.resolve() not in scored]
    if not train:
        raise DataError("every training shard is a validation shard too; set data.val_source to other shards")
    for folder in {shard.path.parent for shard in val}:
        check_folder(folder, config.vocab_size)
    digests = [check_folder(folder, config.vocab_size) for folder in dict.fromkeys(s.path.parent for s in train)]
    corpus = Corpus(train, val, config, seq_len, "".join(digests))
    if train_tokens > (one_pass := corpus.rows_per_pass * seq_len):
        passes = f"{train_tokens / one_pass:,.2f} passes over its {one_pass:,} training tokens"
        say(f"this run makes {passes}; the validation loss may rise after the first")
    return corpus


def _given_shards(
    source: str | list[str], split: str, config: DataConfig, seq_len: int, train_tokens: int, say: Say
) -> list[Shard] | None:
    """The shards that `source` names, or None if it is text."""
    names = as_list(source)
    if names == [FINEWEB]:
        return fineweb_shards(split, config.vocab_size, seq_len, train_tokens, say)
    paths = [path for name in names if is_local(name) for path in expand(name)]
    folders = [path for path in paths if path.is_dir() and holds_shards(path)]
    files = [path for path in paths if path.suffix.lower() == ".bin" and path.is_file()]
    if not folders and not files:
        return None
    if len(folders) + len(files) < len(paths) or not all(map(is_local, names)):
        if not folders and not any(map(split_of, files)):
            return None  # stray binary files among the matches of a glob
        raise DataError(f"{', '.join(names)} mixes shards and text; give one or the other")
    if split == "train" or not config.val_source:  # here a file's name says which split it is
        files = [path for path in files if (split_of(path) or "train") == split]
    found = dict.fromkeys([*(path for folder in folders for path in shard_paths(folder, split)), *files])
    if not found:
        key = "data.source" if split == "train" else "data.val_source"
        raise DataError(f"{', '.join(names)} has no {split} shards (*_{split}_*.bin or {split}.bin); set {key} to some")
    return [open_shard(path) for path in found]


def _prepared(train: Text, val: Text | None, train_tokens: int, say: Say) -> Path:
    """The cache's folder of shards for this text, which is written first if it is not there."""
    config = train.config
    texts = [train] if val is None else [train, val]
    stream_limit = None
    if any(text.streams for text in texts):
        # A power of two, so that runs of about the same length share their shards.
        stream_limit = max(STREAM_WINDOW, 1 << (train_tokens + 2 * MAX_HELD_OUT).bit_length())
    settings = [CACHE_FORMAT, config.vocab_size, config.text_column, config.encoding, stream_limit]
    folder = cache_folder() / "text" / _content_key(texts, settings)
    with locked(folder, say):
        if not _is_whole(folder, config.vocab_size):
            say(f"preparing the text into {folder}")
            shutil.rmtree(folder, ignore_errors=True)
            write_folder(folder, train, val, config.vocab_size, stream_limit, say)
    return folder


def _is_whole(folder: Path, vocab_size: int) -> bool:
    try:
        for path in shard_paths(folder, "train") + shard_paths(folder, "val"):
            open_shard(path)
        return bool(check_folder(folder, vocab_size))
    except (DataError, FileNotFoundError):
        return False


def _content_key(texts: list[Text], settings: list[object]) -> str:
    """A hash of the files' bytes. It is remembered under their sizes and times, so unchanged files are not read."""

    def key(describe: Callable[[Path], object]) -> str:
        def described(part: Path | str, split: str) -> object:
            if part == STDLIB:
                return [STDLIB, *map(describe, stdlib_files(split))]
            return describe(part) if isinstance(part, Path) else part

        try:
            parts = [[described(part, text.split) for part in text.parts] for text in texts]
        except OSError as error:
            raise DataError(f"cannot read {error.filename}: {error.strerror}") from None
        return hashlib.sha256(json.dumps([settings, parts]).encode()).hexdigest()[:24]

    memo = cache_folder() / "seen" / key(_stamp)
    with locked(memo):
        known = memo.read_text() if memo.exists() else ""
        if len(known) != len(memo.name):
            memo.write_text(known := key(_content))
    return known


def _stamp(path: Path) -> object:
    status = path.stat()
    return [str(path.absolute()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _content(path: Path) -> object:
    with path.open("rb") as file:
        return [*suffixes(path), hashlib.file_digest(file, "sha256").hexdigest()]
