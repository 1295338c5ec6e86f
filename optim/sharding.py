"""Divides the optimizers' work and state between ranks.

Every rank holds all the weights. A parameter is cut into pieces, each with one owner. A step sums each piece's
gradient onto its owner, which updates the piece and sends it back to the others. That works for any number of
parameters on any number of ranks, and the ranks hold the same bits because only one of them computes each piece.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from .limits import OptimError
from .row_adam import rows_of

BUNDLED = 2**20  # elements in the largest piece that is copied into a bundle, and does not travel on its own


class Ranks:
    """A process group, or no group at all. Transfers start at once, and finish when their handles are waited on."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)
        self.group = group if self.size > 1 else None

    def sum_onto_owners(self, pieces: dict[int, Tensor]) -> list[Any]:
        if self.group is None:
            return []
        return [
            dist.reduce(piece, group=self.group, group_dst=owner, async_op=True)
            for owner, piece in pieces.items()
            if piece.numel()
        ]

    def send_from_owners(self, pieces: dict[int, Tensor]) -> list[Any]:
        if self.group is None:
            return []
        return [
            dist.broadcast(piece, group=self.group, group_src=owner, async_op=True)
            for owner, piece in pieces.items()
            if piece.numel()
        ]

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, op, group=self.group)
        return tensor


def wait(transfers: list[dist.Work]) -> None:
    for transfer in transfers:
        with record_function("communication"):
            transfer.wait()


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

    def __init__(self, name: str, param: Tensor, ranks: Ranks, owner: int = 0) -> None:
        self.name, self.param, self.ranks, self.owner = name, param, ranks, owner
        self.weights = self.pieces(param.detach())
        self.owned = ranks.rank in self.weights
        self.local = self.weights.get(ranks.rank, param.detach())

    def pieces(self, whole: Tensor) -> dict[int, Tensor]:
        """Views of a weight, gradient or state tensor, by owner."""
        return {self.owner: whole}

    def gradient(self) -> Tensor:
        """This rank's share. A missing one counts as zero, since another rank may have one."""
        grad = torch.zeros_like(self.param) if self.param.grad is None else self.param.grad
        if grad.is_sparse:
            raise OptimError(f"{self.name} has a sparse gradient, which only row_adam takes")
        self.param.grad = grad.contiguous()
        return self.param.grad

    def start_reduce(self) -> list[Any]:
        grads = self.pieces(self.gradient())
        self.local.grad = grads.get(self.ranks.rank)
        return self.ranks.sum_onto_owners(grads)

    def start_gather(self) -> list[Any]:
        return self.ranks.send_from_owners(self.weights)

    def finish(self) -> None:
        """Called once the gather has arrived."""


class RowShard(Shard):
    """A table or head whose rows are divided evenly."""

    def __init__(self, name: str, param: Tensor, ranks: Ranks) -> None:
        self.bounds = [len(param) * rank // ranks.size for rank in range(ranks.size + 1)]
        self.first_row = self.bounds[ranks.rank]
        super().__init__(name, param, ranks)

    def pieces(self, whole: Tensor) -> dict[int, Tensor]:
        if whole.ndim == 0:  # a counter, which is the same on every rank
            return {0: whole}
        return {owner: whole[start:end] for owner, (start, end) in enumerate(pairwise(self.bounds))}


class SparseShard(RowShard):
    """A table with sparse gradients. Only the rows that some rank touched travel, packed in order of their ids."""

    def start_reduce(self) -> list[Any]:
        grad = self.param.grad
        if self.ranks.group is None:
            self.local.grad = grad
            return []
        mask = torch.zeros(len(self.param), dtype=torch.uint8, device=self.param.device)
        if grad is not None:
            mask.index_fill_(0, rows_of(grad)[0], 1)
        self.ranks.all_reduce(mask, dist.ReduceOp.MAX)
        self.touched = mask.nonzero()[:, 0]  # its length is needed on the host, so this waits for the device
        self.packed = self.local.new_zeros(len(self.touched), self.param.shape[1])
        if grad is not None:
            ids, values = rows_of(grad)
            self.packed.index_add_(0, torch.searchsorted(self.touched, ids), values)
        cuts = torch.searchsorted(self.touched, self.touched.new_tensor(self.bounds[1:-1])).tolist()
        self.parts = dict(enumerate(self.packed.tensor_split(cuts)))
        self.mine = self.touched.tensor_split(cuts)[self.ranks.rank] - self.first_row
        self.local.grad = torch.sparse_coo_tensor(
            self.mine[None], self.parts[self.ranks.rank], self.local.shape, is_coalesced=True, check_invariants=False
        )
        return self.ranks.sum_onto_owners(self.parts)

    def start_gather(self) -> list[Any]:
        if self.ranks.group is None:
            return []
        torch.index_select(self.local, 0, self.mine, out=self.parts[self.ranks.rank])
        return self.ranks.send_from_owners(self.parts)

    def finish(self) -> None:
        if self.ranks.group is not None:
            self.param.detach().index_copy_(0, self.touched, self.packed)
            del self.touched, self.packed, self.parts, self.mine


class Bundle:
    """Shards with small pieces. Each owner's travel as one tensor, since a transfer costs more than their bytes do."""

    def __init__(self, shards: Sequence[Shard], ranks: Ranks) -> None:
        small = [shard for shard in shards if ranks.size > 1 and shard.param.numel() <= BUNDLED * len(shard.weights)]
        self.shards, self.ranks = [shard for shard in small if shard.param.dtype == small[0].param.dtype], ranks
        self.members: dict[int, list[Shard]] = {}  # by owner
        for shard in self.shards:
            for owner in shard.weights:
                self.members.setdefault(owner, []).append(shard)
        self.packed: dict[int, Tensor] = {}

    def _views(self, owner: int) -> list[tuple[Shard, Tensor]]:
        """Each of an owner's shards, with its place in the packed tensor."""
        shards = self.members.get(owner, [])
        parts = self.packed[owner].split([shard.weights[owner].numel() for shard in shards]) if shards else []
        return [(shard, part.view_as(shard.weights[owner])) for shard, part in zip(shards, parts, strict=True)]

    def start_reduce(self) -> list[Any]:
        grads = {shard: shard.pieces(shard.gradient()) for shard in self.shards}
        for owner, shards in self.members.items():
            self.packed[owner] = torch.cat([grads[shard][owner].reshape(-1) for shard in shards])
        for shard in self.shards:
            shard.param.grad = None
        for shard, view in self._views(self.ranks.rank):
            shard.local.grad = view
        return self.ranks.sum_onto_owners(self.packed)

    def start_gather(self) -> list[Any]:
        for shard, view in self._views(self.ranks.rank):
            view.copy_(shard.local)
        return self.ranks.send_from_owners(self.packed)

    def finish(self) -> None:
        for owner in self.members.keys() - {self.ranks.rank}:
            shards, views = zip(*self._views(owner), strict=True)
            torch._foreach_copy_([shard.weights[owner] for shard in shards], views)
        self.packed = {}
