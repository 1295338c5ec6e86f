"""Tables of learned vectors, read at a hash of the last two, three or more tokens.

    x = Σₙ tableₙ[hash(last n ids) mod rows] ⊙ signs[another hash(last n ids) mod their number]

The fixed random ±1 vectors let n-grams that share a row differ. They, and tables so large that each rank holds only a
share of the rows, are from record 92 of modded-nanogpt.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .layers import normal

HASH_MULTIPLIER, SIGN_MULTIPLIER, HASH_MODULUS = 1_000_003, 48_271, 2**31 - 1
PARTS = 48  # of a sharded table. Ranks own whole parts, and each part is saved as a file

Found = list[tuple[Tensor, Tensor | None]]  # for each table, its rows [rows, time, width] and which signs they take


def ngram_hashes(ids: Tensor, longest: int, multiplier: int = HASH_MULTIPLIER) -> list[Tensor]:
    """For each n up to `longest`, a hash of the n tokens that end at each position."""
    hashes = [ids]
    for _ in range(longest - 1):  # an n-gram's hash extends that of the (n-1)-gram which ends one token earlier
        hashes.append((F.pad(hashes[-1] + 1, (1, -1)) * multiplier + ids) % HASH_MODULUS)
    return hashes


class Place(NamedTuple):
    """Where sharded tables are built."""

    rank: int = 0
    ranks: int = 1
    tokens: int = 0  # the most that a rank reads in one step
    device: str | None = None  # if not the model's


_place = ContextVar("place", default=Place())  # noqa: B039  it is immutable


@contextmanager
def tables_at(place: Place) -> Iterator[None]:
    """For building a model, as `torch.device` is. Outside this, a sharded table is whole."""
    token = _place.set(place)
    try:
        yield
    finally:
        _place.reset(token)


@dataclass(frozen=True)
class Share:
    """The attribute `share` of a sharded table's parameter, by which the router and checkpoints know it.

    The parameter holds this rank's own rows. On several ranks they are followed by copies of those that it reads.
    """

    cuts: list[int]  # the first row of each part, and then the number of rows
    bounds: list[int]  # the same for each rank
    own: range
    fetched: Tensor  # the ids of the copies, in order, which the router writes

    def slots(self, rows: Tensor) -> Tensor:
        """Where the parameter has these rows of the table."""
        return len(self.own) + torch.searchsorted(self.fetched, rows) if len(self.fetched) else rows


def sharded_table(rows: int, width: int, dtype: torch.dtype) -> nn.Parameter:
    rank, ranks, tokens, device = _place.get()
    cuts = [rows * part // PARTS for part in range(PARTS + 1)]
    bounds = [cuts[-(-PARTS * each // ranks)] for each in range(ranks + 1)]
    fetched = torch.full((min(tokens, rows) if ranks > 1 else 0,), rows, device=device)
    share = Share(cuts, bounds, range(*bounds[rank : rank + 2]), fetched)
    table: Any = nn.Parameter(torch.zeros(len(share.own) + len(fetched), width, dtype=dtype, device=device))
    table.share = share
    return table


class NgramTables(nn.ParameterList):
    """One table for each n from 2 up to `config.ngrams`. They start at zero."""

    signs: Tensor | None

    def __init__(self, config: ModelConfig, width: int) -> None:
        size, dtype = config.ngram_rows, torch.bfloat16 if config.ngram_bf16 else torch.float32
        super().__init__(
            sharded_table(size, width, dtype) if config.ngram_sharded else normal(size, width, std=0)
            for _ in range(config.ngrams - 1)
        )
        self.size, self.sparse = size, [False] * len(self)
        count = config.ngram_signs if len(self) else 0
        self.register_buffer("signs", torch.randint(2, (count, width), dtype=torch.int8) * 2 - 1 if count else None)

    def rows(self, ids: Tensor, hashes: list[Tensor] | None = None) -> list[Tensor]:
        """Where each table is read for `ids` [rows, time], on any device. Give their `hashes` if they are at hand."""
        return [each % self.size for each in (hashes or ngram_hashes(ids, len(self) + 1))[1 : len(self) + 1]]

    def find(self, rows: Sequence[Tensor], ids: Tensor, start: int = 0) -> Found:
        """For the positions from `start` on. Call this outside a compiled graph, whose gradients would be dense."""
        found, hashes = Found(), [] if self.signs is None else ngram_hashes(ids, len(self) + 1, SIGN_MULTIPLIER)
        for i, (table, index) in enumerate(zip(self, rows, strict=True)):
            index = table.share.slots(index) if hasattr(table, "share") else index
            vectors = F.embedding(index[:, start:].to(table.device), table, sparse=self.sparse[i]).to(ids.device)
            found.append((vectors, None if self.signs is None else hashes[i + 1][:, start:] % len(self.signs)))
        return found

    def combine(self, found: Found, dtype: torch.dtype) -> Tensor:
        """x above, [rows, time, width]. Call this inside the graph, where it is one pass."""
        first, *rest = (rows if self.signs is None else rows * self.signs[which] for rows, which in found)
        return sum(rest, first).to(dtype)
