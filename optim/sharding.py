"""Divides the optimizers' work and state between ranks.

A parameter is cut into pieces, each with one owner, which alone has its optimizer state and its exact value. That
works for any number of parameters on any number of ranks.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .collectives import Collectives
from .limits import OptimError
from .row_adam import rows_of


def balance(costs: Sequence[float], ranks: int) -> list[int]:
    """An owner for each cost: the largest first, each to the rank with the least so far."""
    loads, owners = [0.0] * ranks, [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


class Shard:
    """A parameter that one rank owns whole. `local` is what this rank's optimizer is given.

    On the other ranks `local` never has a gradient, so it has no state and costs nothing.
    """

    def __init__(self, name: str, param: Tensor, rank: int, owner: int = 0) -> None:
        self.name, self.param, self.owner = name, param, owner
        self.weights = self.pieces(param.detach())
        self.owned = rank in self.weights
        self.local = self.weights.get(rank, param.detach())

    def pieces(self, whole: Tensor) -> dict[int, Tensor]:
        """Views of a weight, gradient or state tensor, by owner."""
        return {self.owner: whole}

    def gradient(self) -> Tensor:
        """This rank's share. A missing one counts as zero, since another rank may have one."""
        grad = torch.zeros_like(self.param) if self.param.grad is None else self.param.grad
        if grad.is_sparse:
            raise OptimError(f"{self.name} has a sparse gradient, which its optimizer does not take")
        return grad.contiguous()


class RowShard(Shard):
    """A table or head whose rows are divided evenly."""

    def __init__(self, name: str, param: Tensor, collectives: Collectives) -> None:
        self.bounds = [len(param) * rank // collectives.size for rank in range(collectives.size + 1)]
        self.first_row = self.bounds[collectives.rank]
        super().__init__(name, param, collectives.rank)

    def pieces(self, whole: Tensor) -> dict[int, Tensor]:
        return {owner: whole[start:end] for owner, (start, end) in enumerate(pairwise(self.bounds))}

    def receive(self, ids: Tensor, rows: Tensor, own: slice) -> None:
        """Takes the `rows` that have these sorted `ids`. Those in `own` are this rank's, which stay exact."""
        for others in (slice(own.start), slice(own.stop, None)):
            self.param.detach().index_copy_(0, ids[others], rows[others].to(self.param.dtype))

    def sparse_gradient(self, fetched: Tensor) -> tuple[Tensor, Tensor] | None:
        """Each of its rows' place among the ids that were `fetched`, and their values."""
        if self.param.grad is None:
            return None
        ids, values = rows_of(self.param.grad)
        return torch.searchsorted(fetched, ids), values


class OwnRows(RowShard):
    """A table of which this rank has only its own rows, as `param`. The model's parameter is `table`.

    That has an attribute `share`, with each rank's `bounds`. After its own rows, `table` has room for `copies` of those
    that a batch reads, and the model finds them by their sorted ids in `share.fetched`.
    """

    def __init__(self, name: str, table: Any, rank: int) -> None:
        self.table, self.rank, self.bounds, self.fetched = table, rank, table.share.bounds, table.share.fetched
        self.first_row, end = self.bounds[rank : rank + 2]
        own, self.copies = table.detach().split([end - self.first_row, len(self.fetched)])
        Shard.__init__(self, name, own, rank)

    def pieces(self, whole: Tensor) -> dict[int, Tensor]:
        return {self.rank: whole}

    def receive(self, ids: Tensor, rows: Tensor, own: slice) -> None:
        if len(ids) > len(self.fetched):
            raise OptimError(f"a step reads {len(ids)} rows of {self.name}, which has room for {len(self.fetched)}")
        self.fetched.fill_(self.bounds[-1])[: len(ids)] = ids
        self.copies[: len(ids)] = rows

    def sparse_gradient(self, fetched: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.table.grad is None:
            return None
        slots, values = rows_of(self.table.grad)
        return slots - len(self.param), values


def whole_size(param: Any) -> int:
    """Its elements on all ranks together."""
    return param.share.bounds[-1] * param.size(1) if hasattr(param, "share") else param.numel()
