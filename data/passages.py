"""Find the passages that two texts share, from hashes of windows of their tokens.

Every window of the short text is hashed, and every half window of the long one, so a shared passage of one and a half
windows is always found. Blanks are passed over, since copies differ in them and indentation is no passage.
"""

import operator
from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

from .shards import Shard, Span

LINE_ENDS = (198, 201, 628)  # GPT-2's "\n", "\r" and "\n\n"
BLANKS = (*LINE_ENDS, 197, 220)  # with a tab, and a space that is no part of a word's token
BLOCK_TOKENS = 1 << 18  # what is worked on stays in the processor's cache
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def window_tokens(end_of_text: int) -> int:
    """Longer than a stock phrase. A small vocabulary's tokens are mostly single bytes."""
    return 32 if end_of_text >= 1000 else 64


def is_text(tokens: np.ndarray, end_of_text: int, blanks: tuple[int, ...] = BLANKS) -> np.ndarray:
    """Which tokens are not `blanks`."""
    return reduce(operator.iand, (tokens != b for b in blanks if b < end_of_text), np.ones(len(tokens), bool))


class Passages:
    """The windows of a short text, to look for in a long one."""

    def __init__(self, tokens: np.ndarray, end_of_text: int) -> None:
        self.end_of_text, self.window = end_of_text, window_tokens(end_of_text)
        self._is_text = is_text(tokens, end_of_text)
        text = tokens[self._is_text]
        self._hashes = np.empty(max(0, len(text) - self.window + 1), np.uint64)
        for start in range(0, len(self._hashes), BLOCK_TOKENS):
            for shift in range(4):
                block = text[start + shift : start + BLOCK_TOKENS + self.window - 1]
                self._hashes[start + shift : start + BLOCK_TOKENS : 4] = _hash_windows(block, self.window, 4)
        self._keys = _Keys(np.sort(self._hashes))

    def copies(self, parts: Iterable[Shard]) -> np.ndarray:
        """For each token, about how many times `parts` hold the passage that it lies in."""
        counts = np.zeros(len(self._hashes), np.int32)
        for part in parts:
            for _, _, keys in self._search(part):
                np.add.at(counts, keys, np.int32(1))
        found = np.flatnonzero(counts)
        starts, keys = _Keys(self._keys.keys[found]).find(self._hashes)
        # Steps up where a window that was found starts, and down where it ends. Two windows of a copy cover a token.
        steps = np.zeros(len(self._hashes) + self.window + 1, np.int32)
        steps[starts + 1] += counts[found[keys]]
        steps[starts + 1 + self.window] -= counts[found[keys]]
        return ((steps.cumsum(dtype=np.int32) + 1) // 2)[self._is_text.cumsum(dtype=np.int32)]

    def spans_in(self, part: Shard) -> Iterator[Span]:
        """Where `part` has these passages."""
        for starts, stops, _ in self._search(part):
            apart = starts[1:] > stops[:-1] + self.window  # an edit between two passages goes with them
            yield from zip(starts[np.r_[True, apart]].tolist(), stops[np.r_[apart, True]].tolist(), strict=True)

    def _search(self, part: Shard) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The starts, stops and keys of the windows of `part` that are known, a block at a time."""
        stride, position = self.window // 2, 0
        while position < part.tokens:
            block = part.read(position, BLOCK_TOKENS)
            kept = is_text(block, self.end_of_text)
            hashes = _hash_windows(block[kept], self.window, stride)
            found, keys = self._keys.find(hashes)
            if len(found):
                places = position + np.flatnonzero(kept)
                yield places[found * stride], places[found * stride + self.window - 1] + 1, keys
            position += BLOCK_TOKENS - BLOCK_TOKENS // 256  # blocks overlap, so that no passage is lost between two


class _Keys:
    """Sorted hashes, behind a table of their first bits that turns most others away."""

    def __init__(self, keys: np.ndarray) -> None:
        bits = min(25, len(keys).bit_length() + 5)
        self.keys, self._shift, self._table = keys, 64 - bits, np.zeros(1 << bits, bool)
        self._table[(keys >> self._shift).view(np.int64)] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the `hashes` that are among the keys, and of those keys."""
        maybe = np.flatnonzero(self._table[(hashes >> self._shift).view(np.int64)])
        at = np.minimum(np.searchsorted(self.keys, hashes[maybe]), len(self.keys) - 1)
        equal = self.keys[at] == hashes[maybe]
        return maybe[equal], at[equal]


def _hash_windows(tokens: np.ndarray, window: int, stride: int) -> np.ndarray:
    """A hash of the window at each multiple of `stride`. Words of four tokens are joined in pairs, again and again."""
    tokens = tokens.astype(np.uint16, copy=False)  # of wider ids, the low halves tell windows apart well enough
    hashes, width, step = tokens[: len(tokens) // 4 * 4].view(np.uint64), 4, 4
    while width < window:
        left, right = hashes[: -(width // step)], hashes[width // step :]
        if step < stride:
            left, right, step = left[::2], right[::2], 2 * step
        hashes = left * MULTIPLIER
        hashes ^= hashes >> 32
        hashes += right
        hashes *= MULTIPLIER
        width *= 2
    return hashes
