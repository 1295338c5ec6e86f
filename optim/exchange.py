"""Takes dense gradients to their owners, and brings the new weights back."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .collectives import Collectives, Transfers, wait
from .sharding import Shard


class Exchange:
    """What one role's parameters do around a step, in order. On one rank, which is this class, nothing travels."""

    def __init__(self, shards: Sequence[Shard], sparse: bool = False) -> None:
        self.shards, self.sparse = shards, sparse

    def fetch(self, rows: Mapping[str, Tensor]) -> None:
        """Brings up to date the `rows` of each table that the forward pass will read."""

    def start_reduce(self) -> None:
        """Sends the gradients."""

    def finish_reduce(self) -> None:
        """Gives each of this rank's pieces its gradient, summed over the ranks."""
        for shard in self.shards:
            shard.local.grad = shard.param.grad if self.sparse else shard.gradient()

    def start_gather(self) -> None:
        """Sends this rank's new weights."""

    def finish_gather(self) -> None:
        """Takes the other ranks' new weights."""

    def round(self) -> None:
        """Turns exact copies of the other ranks' pieces into what a step would have brought."""

    def buffers(self) -> list[Tensor]:
        return []


class FlatExchange(Exchange):
    """One reduce-scatter and one all-gather, in `dtype`, of a buffer with an equal slot for each owner's pieces.

    An owner's piece of a parameter is the master, and is never rounded. Its other pieces hold what arrived.
    """

    def __init__(self, shards: Sequence[Shard], collectives: Collectives, dtype: torch.dtype) -> None:
        super().__init__(shards)
        self.collectives, self.transfers = collectives, Transfers()
        starts, self.places = [0] * collectives.size, list[tuple[Shard, int, int]]()
        for shard in shards:
            for owner, piece in shard.weights.items():
                self.places.append((shard, owner, starts[owner]))
                starts[owner] += piece.numel()
        slot, param = max(starts), shards[0].param
        self.flat, self.mine = (param.new_zeros(size, dtype=dtype) for size in (collectives.size * slot, slot))
        self.summed = self.mine.to(param.dtype)

        def view(buffer: Tensor, shard: Shard, owner: int, start: int) -> Tensor:
            return buffer[start:][: shard.weights[owner].numel()].view_as(shard.weights[owner])

        self.packed = [view(self.flat[owner * slot :], shard, owner, start) for shard, owner, start in self.places]
        self.own, self.grads, self.sent, self.others, self.arrived = (list[Tensor]() for _ in range(5))
        for (shard, owner, start), packed in zip(self.places, self.packed, strict=True):
            if owner == collectives.rank:
                self.own.append(shard.local)
                self.grads.append(view(self.summed, shard, owner, start))
                self.sent.append(view(self.mine, shard, owner, start))
            else:
                self.others.append(shard.weights[owner])
                self.arrived.append(packed)

    def start_reduce(self) -> None:
        copy_all(self.packed, [piece for shard in self.shards for piece in shard.pieces(shard.gradient()).values()])
        self.transfers = self.collectives.reduce_scatter(self.mine, self.flat)

    def finish_reduce(self) -> None:
        wait(self.transfers)
        self.summed.copy_(self.mine)
        for piece, grad in zip(self.own, self.grads, strict=True):
            piece.grad = grad

    def start_gather(self) -> None:
        copy_all(self.sent, self.own)
        self.transfers = self.collectives.all_gather(self.flat, self.mine)

    def finish_gather(self) -> None:
        wait(self.transfers)
        copy_all(self.others, self.arrived)

    def round(self) -> None:
        copy_all(self.arrived, self.others)
        copy_all(self.others, self.arrived)

    def buffers(self) -> list[Tensor]:
        return list({self.flat, self.mine, self.summed})


def copy_all(into: list[Tensor], values: list[Tensor]) -> None:
    if into:  # a rank may own all of a role, or none of it
        torch._foreach_copy_(into, values)
