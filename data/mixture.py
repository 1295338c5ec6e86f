"""Rows from several sources, each at its own share. A row's number says which source it is from, and where."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from .cache import cache_folder, json_digest, locked, stamp
from .config import DEFAULT_VAL_TOKENS, DataConfig, DataError
from .holdout import MAX_HELD_OUT, long_runs
from .loader import Corpus
from .passages import Passages
from .scored import read_range
from .shards import MANIFEST, Shard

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


def unseen(val: list[Shard], train: list[Shard], config: DataConfig) -> list[Shard]:
    """The start of `val`, less the passages that `train` holds. It is cached, as the search reads all `train`."""
    most = max(MAX_HELD_OUT, _reach(config))
    key = json_digest([most, config.vocab_size, *([(stamp(s.path), s.tokens) for s in side] for side in (val, train))])
    path = cache_folder() / "mixes" / key / "val.bin"
    with locked(path.parent):
        if not path.exists():
            tokens = read_range(val, 0, most, config.vocab_size)
            passages = Passages(tokens, config.vocab_size - 1)
            with tempfile.TemporaryDirectory(prefix=".", dir=path.parents[1]) as scratch:
                (stage := Path(scratch, key)).mkdir()
                tokens[long_runs(passages.copies(train) == 0, passages.window)].tofile(stage / path.name)
                with suppress(FileNotFoundError):
                    shutil.copy(val[0].path.with_name(MANIFEST), stage)  # for its `byte_scale`
                with suppress(OSError):  # a node that the lock does not reach was first
                    stage.rename(path.parent)
    if not (size := path.stat().st_size // val[0].dtype.itemsize):
        raise DataError(
            f"other entries of data.source train on all the validation text in {val[0].path}; set data.val_source"
        )
    return [Shard(path, size, 0, val[0].dtype)]


def _reach(config: DataConfig) -> int:
    """More tokens than validation can read."""
    return 2 * (config.val_offset + (config.val_bytes or config.val_tokens or DEFAULT_VAL_TOKENS))


def in_turns(splits: Sequence[list[Shard]], config: DataConfig) -> list[Shard]:
    """Validation tokens from each source alike, whatever its weight, so that runs with other weights can be ranked."""
    targets = config.val_tokens or DEFAULT_VAL_TOKENS
    turn = min(VAL_TURN, -(-targets // len(splits)))

    def parts(shards: list[Shard]) -> Iterator[Shard]:
        return (s.part(at, min(at + turn, s.tokens)) for s in shards for at in range(0, s.tokens, turn))

    enough = _reach(config) // turn + 2
    return [part for turns in islice(zip_longest(*map(parts, splits)), enough) for part in turns if part]
