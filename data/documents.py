"""Training rows that each start with a document, as in modded-nanogpt since record 26."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from .cache import Say
from .config import DataConfig, DataError
from .shards import Shard


class Shape(Protocol):
    """Of a step's batch."""

    @property
    def rows(self) -> int: ...
    @property
    def seq_len(self) -> int: ...
    @property
    def document_tokens(self) -> int: ...


class Documents:
    """A row is filled with the first `document_tokens` of one document after another. The rest is left out.

    A step takes all its rows from one shard, and leaves a shard that has too few. So where it starts depends on
    every step before it, whose `shape` must be known. Finding that reads no more than where the documents start.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        config: DataConfig,
        end_of_text: int,
        shape: Callable[[int], Shape],
        seed: int,
        say: Say,
    ) -> None:
        self._shards, self._config, self._shape, self._seed, self._say = shards, config, shape, seed, say
        self._end_of_text = end_of_text
        self._index, self._totals = lru_cache(2)(self._find), lru_cache(2)(self._add_up)
        # For each step so far: how many shards were used up, and the first document of each row and of the next step.
        self._steps: list[tuple[int, list[int]]] = []

    def rows(self, step: int, wanted: range) -> np.ndarray:
        """The `wanted` ones of this step's rows, counted from 0, as int64 [rows, seq_len + 1]."""
        while len(self._steps) <= step:
            shape, last = self._shape(len(self._steps)), self._steps[-1] if self._steps else (0, [0])
            skipped = 0 if self._steps else -(-self._config.skip_tokens // (shape.rows * shape.seq_len))
            for _ in range(skipped + 1):
                last = self._place(shape, last[0], last[1][-1])
            self._steps.append(last)
        (turn, firsts), shape = self._steps[step], self._shape(step)
        shard, tokens, starts, sizes = self._index(turn)
        rows = np.empty((len(wanted), shape.seq_len + 1), np.int64)
        for row, at in zip(rows, wanted, strict=True):
            its = slice(firsts[at], firsts[at + 1])
            spans = zip(starts[its].tolist(), sizes[its].clip(max=shape.document_tokens).tolist(), strict=True)
            row[:] = np.concatenate([tokens[start : start + size] for start, size in spans])[: len(row)]
        shard.check_ids(rows, self._config.vocab_size)
        return rows

    def forget(self) -> None:
        """So that a warm-up does none of the timed run's work for it."""
        self._steps.clear()
        self._index.cache_clear()
        self._totals.cache_clear()

    def _place(self, shape: Shape, begun: int, first: int) -> tuple[int, list[int]]:
        """The step that starts at document `first` of the shard whose turn has `begun`, or else in a later shard."""
        for turn in range(begun, begun + 2 * len(self._shards) + 1):
            totals, firsts = self._totals(turn, shape.document_tokens), [first if turn == begun else 0]
            while len(firsts) <= shape.rows and firsts[-1] < len(totals):
                firsts.append(int(np.searchsorted(totals, totals[firsts[-1]] + shape.seq_len + 1)))
            if firsts[-1] < len(totals):
                if begun < len(self._shards) <= turn:
                    self._say(f"the documents run out at step {len(self._steps)}, and are read again from there")
                return turn, firsts
        raise DataError(
            f"no training shard has documents for {shape.rows} rows of {shape.seq_len:,} tokens, when each is cut to "
            f"{shape.document_tokens:,}; set train.document_tokens=0, which reads the text as it is"
        )

    def _find(self, turn: int) -> tuple[Shard, np.ndarray, np.ndarray, np.ndarray]:
        """The shard whose turn it is, its tokens, and its documents' starts and sizes in the order of reading."""
        lap, at = divmod(turn, len(self._shards))
        shard = self._shards[self._order(len(self._shards), lap, 0)[at]]
        tokens = shard.map() if shard.tokens else np.empty(0, np.uint16)
        starts = np.flatnonzero(tokens == self._end_of_text)
        order = self._order(len(starts), turn, 1)
        return shard, tokens, starts[order], np.diff(starts, append=len(tokens))[order]

    def _add_up(self, turn: int, longest: int) -> np.ndarray:
        """The tokens that are kept of the first 0, 1, 2... documents."""
        return np.concatenate([[0], self._index(turn)[3].clip(max=longest).cumsum()])

    def _order(self, count: int, *keys: int) -> np.ndarray:
        return (
            np.random.default_rng([self._seed, *keys]).permutation(count) if self._config.shuffle else np.arange(count)
        )
