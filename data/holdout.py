"""Keep validation and training apart, by a hash of each document's tokens, so that copies stay on one side."""

import hashlib
import heapq
import math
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


def find_documents(shards: list[Shard], end_of_text: int) -> Iterator[Document]:
    digest, start, position = hashlib.sha256(), 0, 0
    for block in (block for shard in shards for block in read_spans(shard, [(0, shard.tokens)])):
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
    """The spans to validate on: about a tenth of the first `window` tokens, up to about MAX_HELD_OUT.

    They are the documents with the lowest hashes, in that order, so any slice of them is a fair mix; then any copies
    of those. Where whole documents are too large, as with one big file, the end of one makes up the share.
    """
    window = min(window or tokens.tokens, tokens.tokens)
    share = max(2, min(window // HELD_OUT_ONE_IN, MAX_HELD_OUT))
    candidates = takewhile(lambda document: document.start < window, find_documents([tokens], end_of_text))

    chosen: dict[bytes, Span] = {}
    too_large: list[tuple[int, int, Document]] = []
    held = 0
    for digest, group in groupby(heapq.nsmallest(MAX_CANDIDATES, candidates), lambda document: document.digest):
        first, *others = group
        size = (first.stop - first.start) * (1 + len(others))
        if held + size > 2 * share:
            too_large.append((size, 1 + len(others), first))
        elif held < share:
            chosen[digest] = (first.start, first.stop)
            held += size
    if 2 * held < share and too_large:
        size, count, (digest, start, stop) = min(too_large)
        whole = held + size <= min(window // 2, 2 * MAX_HELD_OUT)
        chosen[digest] = (start if whole else stop - math.ceil((share - held) / count), stop)

    spans = list(chosen.values())
    for digest, _, stop in find_documents([tokens], end_of_text):
        if (span := chosen.get(digest)) and span[1] != stop:
            spans.append((stop - (span[1] - span[0]), stop))
    return spans


def copies_in(tokens: Shard, val: list[Shard], end_of_text: int) -> list[Span]:
    """The documents of `tokens` that `val` has too."""
    taken = {document.digest for document in find_documents(val, end_of_text)}
    return [(start, stop) for digest, start, stop in find_documents([tokens], end_of_text) if digest in taken]


def other_spans(spans: list[Span], total: int) -> list[Span]:
    """What `spans` leave of the first `total` tokens."""
    edges = [0, *(edge for span in sorted(spans) for edge in span), total]
    return list(zip(edges[::2], edges[1::2], strict=True))


def read_spans(tokens: Shard, spans: Iterable[Span]) -> Iterator[np.ndarray]:
    for start, stop in spans:
        for position in range(start, stop, BLOCK_TOKENS):
            yield tokens.read(position, min(BLOCK_TOKENS, stop - position))
