"""Divides the optimizers' work and state between ranks.

A parameter is cut into pieces, each with one owner, which alone has its optimizer state and its exact value. That
works for any number of parameters on any number of ranks.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .collectives import Collectives
from .limits import OptimError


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
