"""Turn text into a folder of shards."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from .cache import Say
from .config import DataConfig, DataError
from .holdout import copies_in, hold_out, other_spans, read_spans
from .shards import MANIFEST, TOKEN, Shard, holds_shards, shard_paths, write_manifest, write_shards
from .sources import Text, find_splits
from .tokenizer import Tokenizer

# Validation comes from this many tokens at the start of an hf: stream, however much more of it a run needs.
STREAM_WINDOW = 1 << 24


def prepare(config: DataConfig, out: Path, say: Say, stream_limit: int | None = None) -> tuple[int, int]:
    """Write the text of `config` to shards in `out`. Returns the numbers of training and validation tokens."""
    config.check()
    if stream_limit is not None and stream_limit < 1:
        raise DataError(f"--stream-tokens is {stream_limit}; use a positive number, such as 100000000")
    train, val = find_splits(config, say)
    return write_folder(out, train, val, config.vocab_size, stream_limit, say)


def write_folder(
    out: Path, train: Text, val: Text | None, vocab_size: int, stream_limit: int | None, say: Say
) -> tuple[int, int]:
    """Without `val`, part of `train` is held out. A split with no parts gets no shards."""
    tokenizer = Tokenizer(vocab_size)
    window = None if stream_limit is None else STREAM_WINDOW
    with _staged(out) as stage:
        val_shards = [] if val is None else write_shards(stage, "val", _progress(val.tokens(tokenizer, window)))
        text = _spool(stage / "tokens", _progress(train.tokens(tokenizer, stream_limit)))
        if val is None:
            held = hold_out(text, tokenizer.end_of_text, window)
            val_shards = write_shards(stage, "val", read_spans(text, held))
        else:
            held = copies_in(text, val_shards, tokenizer.end_of_text)
            if held:
                say(f"left {len(held):,} document(s) out of the training text, as they are in the validation text too")

        digest = hashlib.sha256()
        kept = read_spans(text, other_spans(held, text.tokens))
        train_shards = write_shards(stage, "train", _hashed(kept, digest))
        counts = sum(shard.tokens for shard in train_shards), sum(shard.tokens for shard in val_shards)
        if (train.parts and counts[0] < 2) or ((val is None or val.parts) and counts[1] < 2):
            raise DataError(
                f"too little text: found {counts[0]:,} training and {counts[1]:,} validation tokens, "
                "and each split needs at least 2"
            )
        write_manifest(stage, vocab_size, train_shards + val_shards, digest.hexdigest())
    return counts


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A hidden folder to write in, whose shards move to `out` only once all of them are whole."""
    from filelock import FileLock, Timeout

    stage, is_new = out / ".partial" / "shards", not os.path.exists(out)  # noqa: PTH110  Path.exists can raise
    try:
        stage.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(stage.with_name("lock"), timeout=0):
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
    except Timeout:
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
    from tqdm import tqdm

    with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, disable=None, leave=False, delay=1) as bar:
        for block in blocks:
            bar.update(len(block))
            yield block
