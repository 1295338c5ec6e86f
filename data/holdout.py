"""Keep validation and training apart, by a hash of each document's tokens, so that copies stay on one side."""

import hashlib
import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from .shards import Shard

HELD_OUT_ONE_IN = 10
MAX_HELD_OUT = 1 << 22
MAX_CANDIDATES = 1 << 16
BLOCK_TOKENS = 1 << 21
LINE_ENDS = (198, 201, 628)  # GPT-2's "\n", "\r" and "\n\n"

Span = tuple[int, int]


class Document(NamedTuple):
    digest: bytes
    start: int
    stop: int


def find_documents(shards: list[Shard], end_of_text: int, ignored: Sequence[int] = ()) -> Iterator[Document]:
    """Each document, with a hash of its tokens other than those `ignored`."""
    digest, start, position = hashlib.sha256(), 0, 0
    for block in (block for shard in shards for block in read_spans(shard, [(0, shard.tokens)])):
        done, kept = 0, block[np.isin(block, ignored, invert=True)] if ignored else block
        marks, cuts = (np.flatnonzero(tokens == end_of_text).tolist() for tokens in (block, kept))
        for mark, cut in zip(marks, cuts, strict=True):
            if position + mark > start:
                digest.update(kept[done:cut].data)
                yield Document(digest.digest()[:12], start, position + mark)
                digest, start, done = hashlib.sha256(), position + mark, cut
        digest.update(kept[done:].data)
        position += len(block)
    if position > start:
        yield Document(digest.digest()[:12], start, position)


def find_texts(shards: list[Shard], end_of_text: int) -> Iterator[Document]:
    """The same whatever the line ends, since a plain file's are normalized and a record's are not."""
    return find_documents(shards, end_of_text, [token for token in LINE_ENDS if token < end_of_text])


def hold_out(tokens: Shard, end_of_text: int, window: int | None) -> list[Span]:
    """The spans to validate on: about a tenth of the first `window` tokens, up to about MAX_HELD_OUT.

    They are the documents with the lowest hashes, in that order, so any slice of them is a fair mix; then any copies
    of those. Where whole documents are too large, as with one big file, the end of one makes up the share.
    """
    window = min(window or tokens.tokens, tokens.tokens)
    share = max(2, min(window // HELD_OUT_ONE_IN, MAX_HELD_OUT))
    candidates = takewhile(lambda document: document.start < window, find_documents([tokens], end_of_text))

    chosen: dict[int, Span] = {}  # by the start of its document
    too_large: list[tuple[int, int, Document]] = []
    held = 0
    for _, group in groupby(heapq.nsmallest(MAX_CANDIDATES, candidates), lambda document: document.digest):
        first, *others = group
        size = (first.stop - first.start) * (1 + len(others))
        if held + size > 2 * share:
            too_large.append((size, 1 + len(others), first))
        elif held < share:
            chosen[first.start] = (first.start, first.stop)
            held += size
    if 2 * held < share and too_large:
        size, count, (_, start, stop) = min(too_large)
        whole = held + size <= min(window // 2, 2 * MAX_HELD_OUT)
        chosen[start] = (start if whole else stop - math.ceil((share - held) / count), stop)

    spans, texts = list(chosen.values()), [tokens.part(start, stop) for start, (_, stop) in chosen.items()]
    skipped = {  # the tokens of each chosen text that come before its span
        text.digest: span[0] - start
        for text, (start, span) in zip(find_texts(texts, end_of_text), chosen.items(), strict=True)
    }
    for digest, start, stop in find_texts([tokens], end_of_text):
        if digest in skipped and start not in chosen:
            spans.append((min(start + skipped[digest], stop), stop))
    return spans


def copies_in(tokens: Shard, val: list[Shard], end_of_text: int) -> list[Span]:
    """The documents of `tokens` that `val` has too."""
    taken = {document.digest for document in find_texts(val, end_of_text)}
    return [(start, stop) for digest, start, stop in find_texts([tokens], end_of_text) if digest in taken]


def other_spans(spans: list[Span], total: int) -> list[Span]:
    """What `spans` leave of the first `total` tokens."""
    edges = [0, *(edge for span in sorted(spans) for edge in span), total]
    return list(zip(edges[::2], edges[1::2], strict=True))


def read_spans(tokens: Shard, spans: Iterable[Span]) -> Iterator[np.ndarray]:
    for start, stop in spans:
        for position in range(start, stop, BLOCK_TOKENS):
            yield tokens.read(position, min(BLOCK_TOKENS, stop - position))
