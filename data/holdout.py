"""Keep validation and training apart, by a hash of each document's tokens, so that copies stay on one side."""

import hashlib
import heapq
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from .shards import Shard

HELD_OUT_ONE_IN = 10
MAX_HELD_OUT = 1 << 22
MAX_CANDIDATES = 1 << 16
BLOCK_TOKENS = 1 << 21

Span = tuple[int, int]


class Document(NamedTuple):
    digest: bytes
    start: int
    stop: int


def find_documents(blocks: Iterable[np.ndarray], end_of_text: int) -> Iterator[Document]:
    digest, start, position = hashlib.sha256(), 0, 0
    for block in blocks:
        done = 0
        for mark in np.flatnonzero(block == end_of_text).tolist():
            if position + mark > start:
                digest.update(block[done:mark].data)
                yield Document(digest.digest()[:12], start, position + mark)
                digest, start, done = hashlib.sha256(), position + mark, mark
        digest.update(block[done:].data)
        position += len(block)
    if position > start:
        yield Document(digest.digest()[:12], start, position)


def hold_out(tokens: Shard, end_of_text: int, window: int | None) -> list[Span]:
    """The spans to validate on: a tenth of the first `window` tokens, up to MAX_HELD_OUT.

    They are the documents with the lowest hashes, in that order, so any slice of them is a fair mix. If the documents
    are too large to make up half of that share, as in one big file, it is the end of the window instead.
    """
    window = min(window or tokens.tokens, tokens.tokens)
    share = min(window // HELD_OUT_ONE_IN, MAX_HELD_OUT)

    def documents() -> Iterator[Document]:
        return find_documents(read_spans(tokens, [(0, tokens.tokens)]), end_of_text)

    candidates = heapq.nsmallest(MAX_CANDIDATES, takewhile(lambda document: document.stop <= window, documents()))
    chosen: dict[bytes, Span] = {}
    held = 0
    for digest, group in groupby(candidates, lambda document: document.digest):
        copies = [(document.start, document.stop) for document in group]
        size = sum(stop - start for start, stop in copies)
        if held < share and held + size <= 2 * share:
            chosen[digest] = copies[0]
            held += size
    if 2 * held < share and len(candidates) < MAX_CANDIDATES or not chosen:
        return [(window - share, window)]
    later = [(start, stop) for digest, start, stop in documents() if digest in chosen and chosen[digest][0] != start]
    return [*chosen.values(), *later]


def other_spans(spans: list[Span], total: int) -> list[Span]:
    """What `spans` leave of the first `total` tokens."""
    edges = [0, *(edge for span in sorted(spans) for edge in span), total]
    return list(zip(edges[::2], edges[1::2], strict=True))


def read_spans(tokens: Shard, spans: Iterable[Span]) -> Iterator[np.ndarray]:
    for start, stop in spans:
        for position in range(start, stop, BLOCK_TOKENS):
            yield tokens.read(position, min(BLOCK_TOKENS, stop - position))
