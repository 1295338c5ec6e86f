"""Tokenize a stream of text on every core, to the same ids as tiktoken but several times as fast.

Text repeats its words. Each batch is cut at places where GPT-2's pattern always ends a token, tiktoken encodes
each distinct piece once, and the ids are gathered back into order. The heavy steps release the GIL.
"""

__lazy_modules__ = ["pyarrow"]

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from .config import BYTES_VOCAB_SIZE, DataError
from .tokenizer import BYTE_ORDER, MARKER, Tokenizer

SEPARATOR = b"\xff"  # stands before each document in a stream of UTF-8, where this byte cannot otherwise occur
BATCH_BYTES = 1 << 22
MAX_THREADS = 8  # more would only wait for the one thread that reads
# Text up to the last place where a document begins, or where a word or number meets whitespace or punctuation.
_UP_TO_LAST_CUT = re.compile(r".*(?:[^\W_](?=[\s!-/:-@、。，])|.(?=\udcff))", re.DOTALL)


def encode_stream(text: Iterable[bytes], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The ids of UTF-8 `text`, as uint16 arrays in order. Each SEPARATOR becomes end-of-text."""
    if tokenizer.vocab_size == BYTES_VOCAB_SIZE:
        table = np.argsort(BYTE_ORDER).astype(np.uint16)
        table[SEPARATOR[0]] = tokenizer.end_of_text
        yield from (table[np.frombuffer(batch, np.uint8)] for batch in _batches(text))
        return
    tokenizer.encode("")  # load it once, before the threads share it
    threads = min(MAX_THREADS, usable_cores())
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in _batches(text):
            pending.append(pool.submit(_encode_batch, batch, tokenizer))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (job.result() for job in pending)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batches(text: Iterable[bytes]) -> Iterator[bytearray]:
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


def _piece_bounds(text: bytearray) -> np.ndarray:
    """0, the offsets at which a token starts whatever comes before and after, and the length."""
    byte = np.frombuffer(text, np.uint8)
    letter = ((byte | 32) - np.uint8(97)) < 26
    blank = (byte == 32) | (byte == 10)
    separator = byte == SEPARATOR[0]
    # Bytes C2 and E1 to E3 begin, among others, every whitespace character outside ASCII.
    visible = (byte > 32) & (byte != 0xC2) & ((byte - np.uint8(0xE1)) > 2) & ~separator

    starts = np.ones(len(byte) + 1, bool)
    starts[1:-1] = letter[:-1] & ~letter[1:] & (byte[1:] < 128)  # after a word
    starts[:-2] |= blank[:-1] & visible[1:]  # before the last blank of a run, which GPT-2 parts from the others
    starts[:-1] |= separator
    starts[1:] |= separator
    return np.flatnonzero(starts)


def _encode_batch(text: bytearray, tokenizer: Tokenizer) -> np.ndarray:
    bounds = _piece_bounds(text)
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(text)]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers).dictionary_encode()

    # No piece holds the marker, which has a cut inside it, so the marker can stand between pieces.
    distinct = pieces.dictionary.to_pylist()
    joined = MARKER.encode().join([*distinct, b""]).replace(SEPARATOR, b"").decode()
    try:
        ids = tokenizer.encoding.encode_to_numpy(joined, allowed_special={MARKER}).astype(np.uint16)
    except ValueError as error:  # tiktoken's regex gives up on a run of about a million whitespace characters
        raise DataError(f"the text has too long a run of whitespace to tokenize; shorten it ({error})") from None
    marks = np.flatnonzero(ids == tokenizer.end_of_text)
    lengths = np.diff(marks, prepend=-1) - 1
    keep = ids != tokenizer.end_of_text
    keep[marks[lengths == 0]] = True  # the separator, emptied above, keeps its marker as its one id
    offsets = np.concatenate([[0], 2 * np.cumsum(np.maximum(lengths, 1))])

    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(ids[keep])]
    gathered = pa.Array.from_buffers(pa.large_binary(), len(distinct), buffers).take(pieces.indices)
    return np.frombuffer(gathered.buffers()[2], np.uint16, gathered.total_values_length // 2)
