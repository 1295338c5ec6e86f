"""Rows from several sources, each at its own share. A row's number says which source it is from, and where."""

from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any, NoReturn

import numpy as np

from .cache import json_digest
from .config import DEFAULT_VAL_TOKENS, DataConfig, DataError
from .loader import Corpus
from .shards import Shard

PERIOD = 1 << 16  # rows, after which the order of the sources repeats
VAL_TURN = 2048  # the most tokens that a source gives to validation before the next has its turn


class Mixture(Corpus):
    """The `sources` that have a weight, under the validation text of the `whole`."""

    def __init__(self, sources: Sequence[Corpus], weights: Sequence[float], *whole: Any) -> None:
        super().__init__(*whole)
        self._sources, self._order = sources, source_order(weights)
        self._counts = np.bincount(self._order)
        # How many rows each source gives in a period before each place in it.
        self._before = [np.cumsum(self._order == n) - (self._order == n) for n in range(len(sources))]
        shares = (self._counts / PERIOD).tolist()
        # Until the first source runs out.
        self.rows_per_pass = int(min(s.rows_per_pass / share for s, share in zip(sources, shares, strict=True)))
        self.train_fingerprint = json_digest([[s.train_fingerprint for s in sources], shares])[:16]

    def train_rows(self, first: int, count: int, seed: int) -> np.ndarray:
        first += self.skipped_rows
        rows, (periods, place) = np.empty((count, self.seq_len + 1), np.int64), divmod(first, PERIOD)
        whose = self._order[(place + np.arange(count)) % PERIOD]
        for n, source in enumerate(self._sources):
            its, start = whose == n, periods * self._counts[n] + self._before[n][place]
            rows[its] = source.train_rows(int(start), int(its.sum()), seed + (n << 32))  # each in an order of its own
        return rows

    def documents(self, *_: Any) -> NoReturn:
        raise DataError("rows that start with a document cannot be mixed by weight; leave out data.weights")


def source_order(weights: Sequence[float]) -> np.ndarray:
    """The source of each row of a period. Each one's rows are evenly spread, so every batch has about its share."""
    shares = np.array(weights) / max(weights)
    counts = np.maximum(1, np.round(shares / shares.sum() * PERIOD)).astype(int)
    counts[counts.argmax()] += PERIOD - counts.sum()
    due = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[due.argsort(kind="stable")]


def in_turns(splits: Sequence[list[Shard]], config: DataConfig) -> list[Shard]:
    """Validation tokens from each source alike, whatever its weight, so that runs with other weights can be ranked."""
    targets = config.val_tokens or DEFAULT_VAL_TOKENS
    turn = min(VAL_TURN, -(-targets // len(splits)))

    def parts(shards: list[Shard]) -> Iterator[Shard]:
        return (s.part(at, min(at + turn, s.tokens)) for s in shards for at in range(0, s.tokens, turn))

    enough = 2 * (config.val_offset + (config.val_bytes or targets)) // turn + 2
    return [part for turns in islice(zip_longest(*map(parts, splits)), enough) for part in turns if part]
