"""Tokenize a stream of text on every core, to the same ids as the tokenizer's library but several times as fast.

Text repeats its words. Each batch is cut at places where the tokenizer always ends a token, the library encodes
each distinct piece once, and the ids are gathered back into order. The heavy steps release the GIL.
"""

__lazy_modules__ = ["pyarrow"]

import os
import random
import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from .config import BYTES_VOCAB_SIZE, DataError
from .cuts import (
    SEPARATOR,
    Cut,
    around_words,
    before_documents,
    before_punctuation,
    before_spaces,
    last_pause,
    last_word_end,
    slices,
)
from .ranked import Ranked
from .shards import token_type
from .tokenizer import BYTE_ORDER, MARKER, Tokenizer
from .tokenizer_file import FileTokenizer

Encode = Callable[[list[bytes]], tuple[bytes, np.ndarray]]  # the bytes of all their ids, and each piece's offset there

BATCH_BYTES = 1 << 22
ARROW_BYTES = 1 << 20  # Python is through with a smaller batch before Arrow has been imported
MAX_THREADS = 8  # more would only wait for the one thread that reads
MOST_KNOWN, LONGEST_KNOWN = 1 << 19, 48  # pieces, and the bytes of one
_RARE_SCRIPTS = re.compile(rb"\xf0[\x90-\x96\x9e]")  # where each release of Unicode adds digits
_AWKWARD = [*"aZ7.,'(-_/é東。я🙂\n\t\xa0\u0301", "'s", "the", "of", "1234", "\r\n", "\n\n", *" " * 8]


def encode_stream(
    text: Iterable[bytes], tokenizer: Tokenizer, known: dict[bytes, bytes] | None = None
) -> Iterator[np.ndarray]:
    """The ids of UTF-8 `text`, as arrays of a shard's type, in order. Each SEPARATOR becomes end-of-text.

    Streams of one tokenizer may share the words that are `known`.
    """
    dtype = token_type(tokenizer.vocab_size)
    if isinstance(tokenizer, FileTokenizer):
        by_library = partial(_by_library, tokenizer, {} if known is None else known)
        if ranked := tokenizer.for_tiktoken:
            ranked.encode("")  # load it once, before the threads share it
            parts, work = batches(text), partial(_encode_ranked, ranked=ranked, otherwise=by_library)
        else:
            parts = batches(text, last_pause)
            work = partial(_encode_batch, cut=_finest_cut(tokenizer), encode=by_library)
    elif tokenizer.vocab_size > BYTES_VOCAB_SIZE:
        tokenizer.encode("")
        parts, work = batches(text), partial(_encode_batch, cut=around_words, encode=partial(_by_tiktoken, tokenizer))
    else:
        table = np.argsort(BYTE_ORDER).astype(np.uint16)
        table[SEPARATOR[0]] = tokenizer.end_of_text
        yield from (table.take(np.frombuffer(batch, np.uint8)) for batch in batches(text))
        return
    threads = min(MAX_THREADS, usable_cores())
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in parts:
            pending.append(pool.submit(work, batch, dtype=dtype))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (job.result() for job in pending)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batches(text: Iterable[bytes], last_cut: Callable[[bytearray], int] = last_word_end) -> Iterator[bytearray]:
    held = bytearray()
    for part in text:
        for start in range(0, len(part), BATCH_BYTES):
            held += part[start : start + BATCH_BYTES]
            if len(held) >= BATCH_BYTES:
                if not (cut := last_cut(held)):
                    opening = held[:40].removeprefix(SEPARATOR).decode(errors="ignore")
                    raise DataError(
                        f"the text from {opening!r} on runs for over {BATCH_BYTES:,} bytes, the limit, "
                        "with no word ending; break it up"
                    )
                batch, held = held, held[cut:]
                del batch[cut:]
                yield batch
    if held:
        yield held


def count_pieces(text: bytearray) -> dict[bytes, int]:
    """How often each piece occurs, of those that GPT-2's words never cross."""
    if len(text) < ARROW_BYTES:
        return Counter(slices(bytes(text), around_words(text).tolist()))
    counted = _as_array(text, around_words(text)).value_counts()
    return dict(zip(counted.field("values").to_pylist(), counted.field("counts").to_pylist(), strict=True))


@lru_cache(4)
def _finest_cut(tokenizer: FileTokenizer) -> Cut:
    """The finest rule that changes no id in a trial: on awkward text, added tokens, and tokens that it would cut."""
    awkward = "".join(random.Random(0).choices(_AWKWARD, k=4000))
    added = [token["content"] for token in tokenizer.spec["added_tokens"] if not token.get("special")]
    tokens, encode = tokenizer.token_bytes, partial(_by_library, tokenizer, {})
    ends, dtype = np.cumsum([len(token) + 1 for token in tokens]), token_type(tokenizer.vocab_size)
    for cut in before_punctuation, before_spaces:
        crossed = sorted({*np.searchsorted(ends, cut(bytearray(b"\0".join(tokens)))[1:-1], "right").tolist()})
        odd = added + [tokens[at].decode(errors="ignore") for at in crossed[:: 1 + len(crossed) // 1000]]
        text = bytearray(SEPARATOR + (awkward + "".join(f"a {token} a" for token in odd)).encode())
        if np.array_equal(
            _encode_batch(text, cut, encode, dtype), _encode_batch(text, before_documents, encode, dtype)
        ):
            return cut
    return before_documents


def _encode_batch(text: bytearray, cut: Cut, encode: Encode, dtype: np.dtype) -> np.ndarray:
    if len(text) < ARROW_BYTES:
        each = slices(bytes(text), cut(text).tolist())
        ids, offsets = encode(distinct := list(dict.fromkeys(each)))
        table = dict(zip(distinct, slices(ids, offsets.tolist()), strict=True))
        return np.frombuffer(b"".join(map(table.__getitem__, each)), dtype)
    pieces = _as_array(text, cut(text)).dictionary_encode()
    gathered = _as_array(*encode(pieces.dictionary.to_pylist())).take(pieces.indices)
    return np.frombuffer(gathered.buffers()[2] or b"", dtype, gathered.total_values_length // dtype.itemsize)


def _encode_ranked(text: bytearray, ranked: Ranked, otherwise: Encode, dtype: np.dtype) -> np.ndarray:
    """Only the library knows what becomes of a byte that has no id, and which characters it takes for digits."""
    if not (ranked.lone_digits and _RARE_SCRIPTS.search(text)):
        cut = partial(around_words, lone_digits=ranked.lone_digits)
        ids = ranked.ids.take(_encode_batch(text, cut, partial(_by_tiktoken, ranked), token_type(ranked.vocab_size)))
        if ids.min(initial=0) >= 0:
            return ids.astype(dtype)
    return _encode_batch(text, before_punctuation, otherwise, dtype)


def _as_array(data: bytes | bytearray, bounds: np.ndarray) -> "pa.Array":
    """`pa.array` would copy, and import pandas."""
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(data)])


def _by_tiktoken(tokenizer: Tokenizer, pieces: list[bytes]) -> tuple[bytes, np.ndarray]:
    # No piece holds the marker, which has a cut inside it, so the marker can stand between pieces.
    # Decoding drops the separator, and what is left of a character that a split went through.
    joined = MARKER.encode().join([*pieces, b""]).decode(errors="ignore")
    try:
        ids = tokenizer.encoding.encode_to_numpy(joined, allowed_special={MARKER})
    except ValueError as error:  # tiktoken's regex gives up on a run of about a million whitespace characters
        raise DataError(f"the text has too long a run of whitespace to tokenize; shorten it ({error})") from None
    keep = ids != tokenizer.end_of_text
    marks = np.flatnonzero(~keep)
    lengths = np.diff(marks, prepend=-1) - 1
    if SEPARATOR in pieces:  # it keeps its marker as its one id
        at = pieces.index(SEPARATOR)
        keep[marks[at]], lengths[at] = True, 1
    kept = ids[keep].astype(token_type(tokenizer.vocab_size))
    return kept.tobytes(), kept.itemsize * np.concatenate([[0], np.cumsum(lengths)])


def _by_library(tokenizer: FileTokenizer, known: dict[bytes, bytes], pieces: list[bytes]) -> tuple[bytes, np.ndarray]:
    """This library is slow enough to be worth keeping the `known` words from one batch to the next."""
    encoded = [known.get(piece, b"") for piece in pieces]
    new = [at for at, ids in enumerate(encoded) if not ids]
    added = b" " if tokenizer.prepends_space else b""  # which in mid-document stands for the piece's own
    texts = [pieces[at].removeprefix(added).decode(errors="ignore") for at in new]
    kind = token_type(tokenizer.vocab_size).char
    for at, ids in zip(new, tokenizer.encode_each(texts), strict=True):
        piece = pieces[at]
        encoded[at] = packed = array(kind, [tokenizer.end_of_text, *ids] if piece[:1] == SEPARATOR else ids).tobytes()
        if len(piece) <= LONGEST_KNOWN and len(known) < MOST_KNOWN:
            known[piece] = packed
    return b"".join(encoded), np.cumsum([0, *map(len, encoded)])
