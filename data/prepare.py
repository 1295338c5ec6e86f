"""Turn text into a folder of shards."""

__lazy_modules__ = ["filelock", "tqdm"]

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np
from tqdm import tqdm

from .cache import Say
from .config import DATA_FORMAT, DOCUMENTS_FORMAT, STDLIB, DataConfig, DataError
from .holdout import copies_in, hold_out, other_spans, part_passages, with_passages
from .shards import MANIFEST, TOKEN, Shard, Span, holds_shards, read_spans, shard_paths, write_manifest, write_shards
from .sources import Text, find_splits, refuse_unused_column
from .tokenizer import Tokenizer

# Validation comes from this many tokens at the start of an hf: stream, however much more of it a run needs.
STREAM_WINDOW = 1 << 24
MIN_UNSEEN = 128  # validation tokens that must be left once shared passages are gone


def prepare(config: DataConfig, out: Path, say: Say, stream_limit: int | None = None) -> tuple[int, int]:
    """Write the text of `config` to shards in `out`. Returns the numbers of training and validation tokens."""
    config.check()
    if stream_limit is not None and stream_limit < 1:
        raise DataError(f"--stream-tokens is {stream_limit}; use a positive number, such as 100000000")
    train, val = find_splits(config, say)
    return write_folder(out, train, val, stream_limit, say)


def write_folder(
    out: Path, train: Text, val: Text | None, stream_limit: int | None, say: Say, data_format: int = DATA_FORMAT
) -> tuple[int, int]:
    """Without `val`, part of `train` is held out. A split with no parts gets no shards."""
    tokenizer, digests = Tokenizer(train.config.vocab_size), {"train": hashlib.sha256(), "val": hashlib.sha256()}
    window = None if stream_limit is None else STREAM_WINDOW
    if data_format != DOCUMENTS_FORMAT:
        refuse_unused_column([train] if val is None else [train, val])
    with _staged(out) as stage:

        def write(split: str, blocks: Iterable[np.ndarray]) -> list[Shard]:
            return write_shards(stage, split, _hashed(blocks, digests[split]))

        val_shards = [] if val is None else write("val", _progress(val.tokens(tokenizer, window)))
        text = _spool(stage / "tokens", _progress(train.tokens(tokenizer, stream_limit)))
        if val is not None:
            held = copies_in(text, val_shards, tokenizer.end_of_text)
            if held:
                say(f"left {len(held):,} document(s) out of the training text, as they are in the validation text too")
            if train.parts == val.parts == [STDLIB] and data_format != DOCUMENTS_FORMAT:  # this split is ours too
                held = with_passages(text, held, val_shards[0].map(), tokenizer.end_of_text)
        elif data_format == DOCUMENTS_FORMAT:
            held = hold_out(text, tokenizer.end_of_text, window, whole=True)
            val_shards = write("val", read_spans(text, held))
        else:
            unseen, held = _unseen(text, tokenizer.end_of_text, window, say)
            val_shards = write("val", [unseen])

        train_shards = write("train", read_spans(text, other_spans(held, text.tokens)))
        counts = sum(shard.tokens for shard in train_shards), sum(shard.tokens for shard in val_shards)
        if (train.parts and counts[0] < 2) or ((val is None or val.parts) and counts[1] < 2):
            raise DataError(
                f"too little text: found {counts[0]:,} training and {counts[1]:,} validation tokens, "
                "and each split needs at least 2"
            )
        recorded = {split: digest.hexdigest() for split, digest in digests.items()}
        write_manifest(stage, tokenizer.vocab_size, train_shards + val_shards, recorded)
    return counts


def _unseen(text: Shard, end_of_text: int, window: int | None, say: Say) -> tuple[np.ndarray, list[Span]]:
    """The validation tokens, and the spans of `text` not to train on."""
    held = hold_out(text, end_of_text, window)
    val, lacking = part_passages(text, held, end_of_text, window)
    left = sum(stop - start for start, stop in other_spans(lacking, text.tokens))
    dropped = text.tokens - left - len(val)
    if dropped and min(left - len(val), len(val) - MIN_UNSEEN) < 0:
        raise DataError(
            f"the text repeats itself too much: of {text.tokens:,} tokens, {left:,} to train on and {len(val):,} to "
            "validate on share no passage; add other text, or set data.val_source (--val for prepare)"
        )
    if dropped:
        say(f"left out {dropped:,} tokens of passages that training and validation would have shared")
    return val, lacking


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A hidden folder to write in, whose shards move to `out` only once all of them are whole."""
    stage, is_new = out / ".partial" / "shards", not os.path.exists(out)  # noqa: PTH110  Path.exists can raise
    try:
        stage.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(stage.with_name("lock"), timeout=0):
            try:
                if holds_shards(out):
                    raise DataError(f"{out} already holds shards; delete them and {MANIFEST}, or use a new folder")
                shutil.rmtree(stage, ignore_errors=True)  # what a killed process left
                stage.mkdir()
                yield stage
                # The manifest goes first: while a shard that it lists is missing, readers refuse the folder.
                for path in [stage / MANIFEST, *shard_paths(stage, "train"), *shard_paths(stage, "val")]:
                    path.rename(out / path.name)
            finally:
                shutil.rmtree(stage.parent, ignore_errors=True)
    except filelock.Timeout:
        raise DataError(f"another process is writing shards to {out}; wait for it, or use a new folder") from None
    except OSError as error:
        raise DataError(f"cannot write shards to {out}: {error.strerror}") from None
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()  # only if it is still empty


def _spool(path: Path, blocks: Iterable[np.ndarray]) -> Shard:
    with path.open("wb") as file:
        size = sum(file.write(block.astype(TOKEN, copy=False).data) for block in blocks)
    return Shard(path, size // TOKEN.itemsize, 0)


def _hashed(blocks: Iterable[np.ndarray], digest: "hashlib._Hash") -> Iterator[np.ndarray]:
    for block in blocks:
        digest.update(block.data)
        yield block


def _progress(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, disable=None, leave=False, delay=1) as bar:
        for block in blocks:
            bar.update(len(block))
            yield block
