"""Keep validation and training apart: copies of a document stay on one side, and so do copies of a passage."""

import hashlib
import heapq
import math
from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from .passages import LINE_ENDS, Passages, is_text
from .shards import TOKEN, Shard, Span, read_spans, read_whole

HELD_OUT_ONE_IN = 10
MAX_HELD_OUT = 1 << 22
MAX_CANDIDATES = 1 << 16


class Document(NamedTuple):
    digest: bytes
    start: int
    stop: int


def find_documents(shards: list[Shard], end_of_text: int, line_ends: bool = True) -> Iterator[Document]:
    """Each document, with a hash of its tokens."""
    digest, start, position = hashlib.sha256(), 0, 0
    for block in read_whole(shards):
        done, kept = 0, block if line_ends else block[is_text(block, end_of_text, LINE_ENDS)]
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
    return find_documents(shards, end_of_text, line_ends=False)


def hold_out(tokens: Shard, end_of_text: int, window: int | None, whole: bool = False) -> list[Span]:
    """The spans to validate on: about a tenth of the first `window` tokens, up to about MAX_HELD_OUT.

    They are the documents with the lowest hashes, in that order, so any slice of them is a fair mix; then any copies
    of those. Where whole documents are too large, as with one big file, the end of one makes up the share.
    `whole` keeps documents whole at the cost of the share, as DOCUMENTS_FORMAT did.
    """
    window = min(window or tokens.tokens, tokens.tokens)
    share = max(2, min(window // HELD_OUT_ONE_IN, MAX_HELD_OUT))
    least, most = (share / 2, 2 * share) if whole else (0.75 * share, 1.25 * share)
    candidates = takewhile(lambda document: document.start < window, find_documents([tokens], end_of_text))

    chosen: dict[int, Span] = {}  # by the start of its document
    too_large: list[tuple[int, int, Document]] = []
    held = 0
    for _, group in groupby(heapq.nsmallest(MAX_CANDIDATES, candidates), lambda document: document.digest):
        first, *others = group
        size = (first.stop - first.start) * (1 + len(others))
        if held + size > most:
            too_large.append((size, 1 + len(others), first))
        elif held < share:
            chosen[first.start] = (first.start, first.stop)
            held += size
    if held < least and too_large:
        size, count, (_, start, stop) = min(too_large)
        whole &= held + size <= min(window // 2, 2 * MAX_HELD_OUT)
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


def part_passages(
    tokens: Shard, held: list[Span], end_of_text: int, window: int | None
) -> tuple[np.ndarray, list[Span]]:
    """The validation tokens, and the spans that training must lack, so that the two share no long passage.

    A passage that training holds leaves validation, as a licence at the top of each file does. Where that would cost
    much, as when each file has a backup, the passages with the fewest copies stay, and training loses the copies.
    Only the first `window` tokens decide what is validated on.
    """
    window = min(window or tokens.tokens, tokens.tokens)
    spans = [(start, stop) for start, stop in held if start < window]
    ends = np.cumsum([stop - start for start, stop in spans])
    spans = spans[: np.searchsorted(ends, 2 * MAX_HELD_OUT) + 1]  # one document may have any number of copies
    val = np.concatenate([np.empty(0, TOKEN), *read_spans(tokens, spans)])
    if not len(val):
        return val, held
    passages = Passages(val, end_of_text)
    copies = passages.copies(tokens.part(*span) for span in other_spans(held, window))
    # Keeping the passages with up to n copies leaves sizes[n] tokens, if they and their copies are at most two shares.
    sizes = np.bincount(copies).cumsum()
    sizes = np.minimum(sizes, 2 * len(val) // np.arange(1, len(sizes) + 1))
    allowed = int(np.minimum(sizes, 0.75 * len(val)).argmax())
    val = val[long_runs(copies <= allowed, passages.window)][: sizes[allowed]]
    if not allowed and window == tokens.tokens:
        return val, held
    del passages, copies
    return val, with_passages(tokens, held, val, end_of_text)


def with_passages(tokens: Shard, held: list[Span], val: np.ndarray, end_of_text: int) -> list[Span]:
    """`held`, and the other spans of `tokens` that repeat a passage of `val`."""
    passages, lacking = Passages(val, end_of_text), list(held)
    for start, stop in other_spans(held, tokens.tokens):
        lacking += [(start + a, start + b) for a, b in passages.spans_in(tokens.part(start, stop))]
    return lacking


def copies_in(tokens: Shard, val: list[Shard], end_of_text: int) -> list[Span]:
    """The documents of `tokens` that `val` has too."""
    taken = {document.digest for document in find_texts(val, end_of_text)}
    return [(start, stop) for digest, start, stop in find_texts([tokens], end_of_text) if digest in taken]


def other_spans(spans: list[Span], total: int) -> list[Span]:
    """What `spans` leave of the first `total` tokens."""
    gaps, done = [], 0
    for start, stop in [*sorted(spans), (total, total)]:
        if done < min(start, total):
            gaps.append((done, min(start, total)))
        done = max(done, stop)
    return gaps


def long_runs(kept: np.ndarray, length: int) -> np.ndarray:
    """`kept` less the scraps shorter than `length` that lie between its gaps."""
    runs = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in runs[runs[:, 1] - runs[:, 0] < min(length, len(kept))]:
        kept[start:stop] = False
    return kept
