"""From a run's `data` settings to its shards: find them, download them, or prepare them once into the cache."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .cache import Say, cache_folder, json_digest, locked, remembered, stamp
from .checks import check_folder, check_shards
from .choice import foreign, open_tokenizer, settled
from .config import (
    DATA_FORMAT,
    DOCUMENTS_FORMAT,
    FINEWEB,
    GPT2,
    HUB_PREFIX,
    PASSAGES_FORMAT,
    STDLIB,
    DataConfig,
    DataError,
    as_list,
)
from .fineweb import fineweb_shards
from .holdout import MAX_HELD_OUT
from .loader import Corpus
from .mixture import Mixture, in_turns, unseen
from .prepare import STREAM_WINDOW, write_folder
from .readers import suffixes
from .shards import MANIFEST, Shard, open_shard, shard_paths
from .sources import Text, find_splits, find_text, given_shards
from .stdlib import stdlib_files
from .tokenizer import Tokenizer

MOST_OVERLAP = 0.02  # twice what a split of one source leaves


def open_corpus(
    config: DataConfig, seq_len: int, train_tokens: int, say: Say, summary: Mapping[str, Any] | None = None
) -> Corpus:
    """The data of a run that will consume `train_tokens`. Any number of processes may call this at once.

    A run that has begun gives its `summary`, so that its text is split as it was then.
    """
    config.check()
    train_tokens += config.skip_tokens
    config = settled(config, insisted=["data.tokenizer"])  # a model may have been built for it
    tokenizer = open_tokenizer(config)
    data_format = summary.get("data_format", DOCUMENTS_FORMAT) if summary else DATA_FORMAT
    names, weights = as_list(config.source), config.weights or [1.0]
    entries = [replace(config, source=name) for name in names] if config.weights else [config]
    splits = [
        _splits(entry, seq_len, math.ceil(train_tokens * (weight / sum(weights))), say, data_format, alone=not summary)
        for entry, weight in zip(entries, weights, strict=True)
    ]
    every = [shard for train, _ in splits for shard in train]
    ours = config.weights and any(shard.path.with_name(MANIFEST).exists() for shard in every)
    if ours and (path := foreign(every, config)):
        raise DataError(f"{path} is not in GPT-2's ids, as other entries of data.source are; set data.tokenizer")
    held_out = [list(val) for val in dict.fromkeys(tuple(val) for _, val in splits)][: 1 if config.val_source else None]
    scored = {shard.path.resolve() for val in held_out for shard in val}
    for val in held_out:
        check_shards(val, tokenizer)
    if held_out[1:] and data_format > PASSAGES_FORMAT:
        searched = [(_settled_part(name, train), val) for name, (train, val) in zip(names, splits, strict=True)]
        held_out = [
            unseen(val, [s for train, its in searched if its != val for s in train], config) for val in held_out
        ]
    val = in_turns(held_out, config) if held_out[1:] else held_out[0]

    def opened(train: list[Shard]) -> tuple[list[Shard], list[Shard], DataConfig, Tokenizer, int, str, int]:
        if not (train := [shard for shard in train if shard.path.resolve() not in scored]):
            raise DataError("every training shard is a validation shard too; set data.val_source to other shards")
        return train, val, config, tokenizer, seq_len, check_shards(train, tokenizer), data_format

    used = [n for n, weight in enumerate(weights) if weight]
    sources = [Corpus(*opened(splits[n][0])) for n in used]
    for n, source in zip(used, sources, strict=True):
        one_pass = source.rows_per_pass * seq_len
        if (passes := train_tokens * (weights[n] / sum(weights)) / one_pass) > 1:
            tokens = (
                f"the {one_pass:,} training tokens of {names[n]}"
                if config.weights
                else f"its {one_pass:,} training tokens"
            )
            say(f"this run makes {passes:,.2f} passes over {tokens}; the validation loss may rise after the first")
    corpus = sources[0]
    if sources[1:]:
        corpus = Mixture(sources, [weights[n] for n in used], *opened([shard for n in used for shard in splits[n][0]]))
    if held_out[1:] and not summary and corpus.val_overlap > MOST_OVERLAP:
        say(
            f"{corpus.val_overlap:.0%} of the validation tokens are in the training text, so the loss will look too "
            "good; give entries of data.source that share no text, or set data.val_source"
        )
    corpus.skipped_rows = -(-config.skip_tokens // seq_len)
    return corpus


def _settled_part(name: str, train: list[Shard]) -> list[Shard]:
    """What any run on this source has of it. Of a download, a longer run has more."""
    if name == FINEWEB:
        return train[:1]
    return [train[0].part(0, min(train[0].tokens, STREAM_WINDOW // 2))] if name.startswith(HUB_PREFIX) else train


def _splits(
    config: DataConfig, seq_len: int, train_tokens: int, say: Say, data_format: int, alone: bool
) -> tuple[list[Shard], list[Shard]]:
    """The training and the validation shards. With `alone`, folders of shards may hold no text."""
    val, train = (
        fineweb_shards(split, config, seq_len, train_tokens, say)
        if as_list(source) == [FINEWEB]
        else given_shards(source, split, config, alone)
        for split, source in (("val", config.val_source or config.source), ("train", config.source))
    )
    if train is None or val is None:
        if path := foreign(train or val or [], config):
            raise DataError(f"{path} is not in GPT-2's ids, as the other split's text would be; set data.tokenizer")
        texts: tuple[Text, Text | None]
        if train is not None:
            texts = Text([], "train", config), find_text(config.val_source, "val", config, say)
        elif val is not None:
            texts = find_text(config.source, "train", config, say), Text([], "val", config)
        else:
            texts = find_splits(config, say)
        folder = _prepared(*texts, train_tokens + 2 * seq_len, data_format, say)
        train = train or [open_shard(path) for path in shard_paths(folder, "train")]
        val = val or [open_shard(path) for path in shard_paths(folder, "val")]
    return train, val


def _prepared(train: Text, val: Text | None, train_tokens: int, data_format: int, say: Say) -> Path:
    """The cache's folder of shards for this text, which is written first if it is not there."""
    config, tokenizer = train.config, open_tokenizer(train.config)
    texts = [train] if val is None else [train, val]
    stream_limit = None
    if any(text.streams for text in texts):
        # A power of two, so that runs of about the same length share their shards.
        stream_limit = max(STREAM_WINDOW, 1 << (train_tokens + 2 * MAX_HELD_OUT).bit_length())
    settings = [min(data_format, PASSAGES_FORMAT), config.vocab_size, config.text_column, config.encoding, stream_limit]
    if config.tokenizer != GPT2:
        settings.append(tokenizer.fingerprint)
    folder = cache_folder() / "text" / _content_key(texts, settings)
    with locked(folder, say):
        if folder.exists() and not _is_whole(folder, tokenizer):
            shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            say(f"preparing the text into {folder}")
            # In a folder of its own, since a node that the lock does not reach may be preparing the same text.
            with tempfile.TemporaryDirectory(prefix=".prepare-", dir=folder.parent) as scratch:
                write_folder(Path(scratch, folder.name), train, val, stream_limit, say, data_format)
                with suppress(OSError):  # that node was first
                    Path(scratch, folder.name).rename(folder)
    return folder


def _is_whole(folder: Path, tokenizer: Tokenizer) -> bool:
    try:
        for path in shard_paths(folder, "val"):
            open_shard(path)
        return all(check_folder(folder, tokenizer))
    except DataError:
        return False


def _content_key(texts: list[Text], settings: list[object]) -> str:
    """A hash of the files' bytes. It is remembered under their sizes and times, so unchanged files are not read."""

    def key(describe: Callable[[Path], object]) -> object:
        def described(part: Path | str, split: str) -> object:
            if part == STDLIB:
                return [STDLIB, *map(describe, stdlib_files(split))]
            return describe(part) if isinstance(part, Path) else part

        try:
            parts = [[described(part, text.split) for part in text.parts] for text in texts]
        except OSError as error:
            raise DataError(f"cannot read {error.filename}: {error.strerror}") from None
        return [settings, parts]

    return remembered(key(stamp), lambda: json_digest(key(_content)))


def _content(path: Path) -> object:
    with path.open("rb") as file:
        return [*suffixes(path), hashlib.file_digest(file, "sha256").hexdigest()]
