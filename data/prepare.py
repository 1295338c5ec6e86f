"""Turn text into a folder of shards."""

__lazy_modules__ = ["filelock", "tqdm"]

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import filelock
import numpy as np
from tqdm import tqdm

from .bulk import encode_stream
from .cache import Say
from .choice import open_tokenizer, settled
from .config import (
    BYTES_VOCAB_SIZE,
    DATA_FORMAT,
    DOCUMENTS_FORMAT,
    GPT2,
    STDLIB,
    TOKENIZER_FILE,
    TRAIN,
    DataConfig,
    DataError,
)
from .holdout import copies_in, hold_out, other_spans, part_passages, with_passages
from .recode import as_text, train_tokenizer
from .scored import spelt_size
from .shards import (
    MANIFEST,
    TOKEN,
    Shard,
    Span,
    holds_shards,
    read_spans,
    read_whole,
    shard_paths,
    token_type,
    write_manifest,
    write_shards,
)
from .sources import Text, find_splits, refuse_unused_column
from .tokenizer import Tokenizer
from .tokenizer_file import FileTokenizer, read_tokenizer

# Validation comes from this many tokens at the start of an hf: stream, however much more of it a run needs.
STREAM_WINDOW = 1 << 24
BYTES_PER_TOKEN = 5  # read from a stream for another tokenizer than GPT-2's. Few get more out of a token
MOST_SCALE = 1.25  # bytes of text for each that its tokens spell, past which the user is told
MIN_UNSEEN = 128  # validation tokens that must be left once shared passages are gone


def prepare(config: DataConfig, out: Path, say: Say, stream_limit: int | None = None) -> tuple[int, int]:
    """Write the text of `config` to shards in `out`. Returns the numbers of training and validation tokens."""
    config.check()
    if stream_limit is not None and stream_limit < 1:
        raise DataError(f"--stream-tokens is {stream_limit}; use a positive number, such as 100000000")
    train, val = find_splits(config if config.tokenizer == TRAIN else settled(config), say)
    return write_folder(out, train, val, stream_limit, say)


def write_folder(
    out: Path, train: Text, val: Text | None, stream_limit: int | None, say: Say, data_format: int = DATA_FORMAT
) -> tuple[int, int]:
    """Without `val`, part of `train` is held out. A split with no parts gets no shards."""
    config, digests = train.config, {"train": hashlib.sha256(), "val": hashlib.sha256()}
    if data_format != DOCUMENTS_FORMAT:
        refuse_unused_column([train] if val is None else [train, val])
    # GPT-2's ids are split as they are. For any other tokenizer the text is split as bytes, and then encoded.
    recoded = config.tokenizer != GPT2
    tokenizer = Tokenizer(BYTES_VOCAB_SIZE) if config.tokenizer == TRAIN else open_tokenizer(config)
    if recoded:
        if isinstance(tokenizer, FileTokenizer) and not tokenizer.for_tiktoken:
            tokenizer.encode("")  # a fault in it is reported before the text is read
        stream_limit = stream_limit and stream_limit * BYTES_PER_TOKEN
    stray = (out / TOKENIZER_FILE).exists() and not holds_shards(out)
    if stray and read_tokenizer(str(out)).fingerprint != tokenizer.fingerprint:
        raise DataError(f"{out} holds another {TOKENIZER_FILE}, which would pass for the shards' own; use a new folder")
    with _staged(out) as stage:
        known: dict[bytes, bytes] = {}

        def write(split: str, blocks: Iterable[np.ndarray]) -> list[Shard]:
            if recoded:
                blocks = _progress(encode_stream(as_text(blocks), tokenizer, known))
            return write_shards(stage, split, _hashed(blocks, digests[split]), token_type(tokenizer.vocab_size))

        first = Tokenizer(BYTES_VOCAB_SIZE) if recoded else tokenizer
        text, spans, scored = _split(stage, train, val, first, stream_limit, say, data_format)
        if config.tokenizer == TRAIN:
            say(f"training a tokenizer of up to {config.vocab_size:,} ids")
            tokenizer = train_tokenizer(text, spans, config.vocab_size)
        # A text's first token is not scored. Were that no separator, each tokenizer would score other text.
        opening = [first.end_of_text] if recoded and scored.tokens and scored.read(0, 1)[0] != first.end_of_text else []
        val_shards = write("val", chain([np.array(opening, TOKEN)], read_whole([scored])))
        train_shards = write("train", read_spans(text, spans))
        counts = sum(shard.tokens for shard in train_shards), sum(shard.tokens for shard in val_shards)
        if (train.parts and counts[0] < 2) or ((val is None or val.parts) and counts[1] < 2):
            raise DataError(
                f"too little text: found {counts[0]:,} training and {counts[1]:,} validation tokens, "
                "and each split needs at least 2"
            )
        recorded, about = {split: digest.hexdigest() for split, digest in digests.items()}, {}
        if recoded:
            tokenizer.save(stage)
            size = sum(int((block != first.end_of_text).sum()) for block in read_whole([scored]))
            scale = round(size / max(1, spelt_size(read_whole(val_shards), tokenizer)), 6)
            if scale > MOST_SCALE:
                say(
                    f"{tokenizer.name} drops or does not know much of this text: its tokens spell {1 / scale:.0%} of it"
                )
            about = {"tokenizer": tokenizer.fingerprint, "end_of_text": tokenizer.end_of_text, "byte_scale": scale}
        write_manifest(stage, tokenizer.vocab_size, train_shards + val_shards, recorded, **about)
    return counts


def _split(
    stage: Path, train: Text, val: Text | None, tokenizer: Tokenizer, limit: int | None, say: Say, data_format: int
) -> tuple[Shard, list[Span], Shard]:
    """All the tokens of `train`, the spans of them to train on, and the validation tokens."""
    window, end_of_text = None if limit is None else STREAM_WINDOW, tokenizer.end_of_text
    scored = _spool(stage / "scored", [] if val is None else _progress(val.tokens(tokenizer, window)))
    text = _spool(stage / "tokens", _progress(train.tokens(tokenizer, limit)))
    if val is not None:
        held = copies_in(text, [scored], end_of_text)
        if held:
            say(f"left {len(held):,} document(s) out of the training text, as they are in the validation text too")
        if train.parts == val.parts == [STDLIB] and data_format != DOCUMENTS_FORMAT:  # this split is ours too
            held = with_passages(text, held, scored.map(), end_of_text)
    elif data_format == DOCUMENTS_FORMAT:
        held = hold_out(text, end_of_text, window, whole=True)
        scored = _spool(scored.path, read_spans(text, held))
    else:
        unseen, held = _unseen(text, end_of_text, window, say)
        scored = _spool(scored.path, [unseen])
    return text, other_spans(held, text.tokens), scored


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
                shards = [*shard_paths(stage, "train"), *shard_paths(stage, "val")]
                copy = [] if (out / TOKENIZER_FILE).exists() else stage.glob(TOKENIZER_FILE)  # the user's own stays
                for path in [stage / MANIFEST, *copy, *shards]:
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
    """A bar appears after a second, if there is more to come. A short text does not wait for tqdm to start."""
    blocks, due, count = iter(blocks), time.monotonic() + 1, 0
    for block in blocks:
        slow = count and time.monotonic() > due
        count += len(block)
        yield block
        if slow:
            break
    else:
        return
    with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, disable=None, leave=False, initial=count) as bar:
        for block in blocks:
            bar.update(len(block))
            yield block
