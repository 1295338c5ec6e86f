"""Tokenize a stream of text on every core, to the same ids as tiktoken but several times as fast.

Text repeats its words. Each batch is cut at places where GPT-2's pattern always ends a token, tiktoken encodes
each distinct piece once, and the ids are gathered back into order. The heavy steps release the GIL.
"""

__lazy_modules__ = ["pyarrow"]

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from .config import BYTES_VOCAB_SIZE, DataError
from .cuts import SEPARATOR, Cut, around_documents, around_words
from .shards import token_type
from .tokenizer import BYTE_ORDER, MARKER, Tokenizer
from .tokenizer_file import FileTokenizer

Encode = Callable[[list[bytes]], tuple[np.ndarray, np.ndarray]]  # the ids of some pieces, and how many each has

BATCH_BYTES = 1 << 22
MAX_THREADS = 8  # more would only wait for the one thread that reads
# Text up to the last place where a document begins, or where a word or number meets whitespace or punctuation.
_UP_TO_LAST_CUT = re.compile(r".*(?:[^\W_](?=[\s!-/:-@、。，])|.(?=\udcff))", re.DOTALL)


def encode_stream(text: Iterable[bytes], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The ids of UTF-8 `text`, as arrays of a shard's type, in order. Each SEPARATOR becomes end-of-text."""
    if isinstance(tokenizer, FileTokenizer):
        cut, encode = around_documents, partial(_by_library, tokenizer)
    elif tokenizer.vocab_size > BYTES_VOCAB_SIZE:
        cut, encode = around_words, partial(_by_tiktoken, tokenizer)
    else:
        table = np.argsort(BYTE_ORDER).astype(np.uint16)
        table[SEPARATOR[0]] = tokenizer.end_of_text
        yield from (table[np.frombuffer(batch, np.uint8)] for batch in batches(text))
        return
    tokenizer.encode("")  # load it once, before the threads share it
    threads = min(MAX_THREADS, usable_cores())
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in batches(text):
            pending.append(pool.submit(_encode_batch, batch, cut, encode))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (job.result() for job in pending)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batches(text: Iterable[bytes]) -> Iterator[bytearray]:
    held = bytearray()
    for part in text:
        for start in range(0, len(part), BATCH_BYTES):
            held += part[start : start + BATCH_BYTES]
            if len(held) >= BATCH_BYTES:
                batch, cut = held, _last_cut(held)
                held = batch[cut:]
                del batch[cut:]
                yield batch
    if held:
        yield held


def _last_cut(text: bytearray) -> int:
    for start in (max(0, len(text) - 4096), 0):
        if found := _UP_TO_LAST_CUT.match(text[start:].decode(errors="surrogateescape")):
            return start + len(found[0].encode(errors="surrogateescape"))
    opening = text[:40].removeprefix(SEPARATOR).decode(errors="ignore")
    raise DataError(
        f"the text from {opening!r} on runs for over {BATCH_BYTES:,} bytes, the limit, with no word ending; break it up"
    )


def _encode_batch(text: bytearray, cut: Cut, encode: Encode) -> np.ndarray:
    pieces = as_array(text, cut(text)).dictionary_encode()
    ids, lengths = encode(pieces.dictionary.to_pylist())
    gathered = as_array(ids, ids.itemsize * np.concatenate([[0], np.cumsum(lengths)])).take(pieces.indices)
    return np.frombuffer(gathered.buffers()[2], ids.dtype, gathered.total_values_length // ids.itemsize)


def as_array(data: bytearray | np.ndarray, bounds: np.ndarray) -> "pa.Array":
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])


def _by_tiktoken(tokenizer: Tokenizer, pieces: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    # No piece holds the marker, which has a cut inside it, so the marker can stand between pieces.
    joined = MARKER.encode().join([*pieces, b""]).replace(SEPARATOR, b"").decode()
    try:
        ids = tokenizer.encoding.encode_to_numpy(joined, allowed_special={MARKER}).astype(np.uint16)
    except ValueError as error:  # tiktoken's regex gives up on a run of about a million whitespace characters
        raise DataError(f"the text has too long a run of whitespace to tokenize; shorten it ({error})") from None
    marks = np.flatnonzero(ids == tokenizer.end_of_text)
    lengths = np.diff(marks, prepend=-1) - 1
    keep = ids != tokenizer.end_of_text
    keep[marks[lengths == 0]] = True  # the separator, emptied above, keeps its marker as its one id
    return ids[keep], np.maximum(lengths, 1)


def _by_library(tokenizer: FileTokenizer, pieces: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    encoded = tokenizer.encode_each([piece.decode(errors="ignore") for piece in pieces])  # a split may cut a character
    if SEPARATOR in pieces:
        encoded[pieces.index(SEPARATOR)] = [tokenizer.end_of_text]
    ids = np.fromiter(chain.from_iterable(encoded), token_type(tokenizer.vocab_size))
    return ids, np.fromiter(map(len, encoded), np.int64)
