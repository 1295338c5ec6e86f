"""Everything that the optimizers send between ranks goes through here, so that it can also be counted."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

Transfers = list[dist.Work]


class Collectives:
    """A process group, or no group at all. A method that returns transfers has only started them: `wait` for them."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)

    def start(self, collective: Callable[..., Any], *tensors: Tensor, **options: Any) -> Transfers:
        return [collective(*tensors, **options, group=self.group, async_op=True)] if self.size > 1 else []

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        wait(self.start(dist.all_reduce, tensor))
        return tensor

    def reduce_scatter(self, mine: Tensor, flat: Tensor) -> Transfers:
        return self.start(dist.reduce_scatter_tensor, mine, flat)

    def all_gather(self, flat: Tensor, mine: Tensor) -> Transfers:
        return self.start(dist.all_gather_into_tensor, flat, mine)

    def all_to_all(self, into: Tensor, out: Tensor, received: list[int], sent: list[int]) -> Transfers:
        return self.start(dist.all_to_all_single, into, out, output_split_sizes=received, input_split_sizes=sent)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and nothing on the others."""
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            dist.gather_object(value, values, group=self.group, group_dst=0)
        return values or []

    def broadcast(self, pieces: Mapping[int, Tensor]) -> Transfers:
        """Each piece, from the rank that is its key."""
        filled = ((owner, piece) for owner, piece in pieces.items() if piece.numel())
        return [work for owner, piece in filled for work in self.start(dist.broadcast, piece, group_src=owner)]


class CountedCollectives(Collectives):
    """The first of `size` ranks, sending nothing. `sizes` lists each collective's larger buffer, in bytes."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.sizes = size, list[int]()

    def start(self, collective: Callable[..., Any], *tensors: Tensor, **options: Any) -> Transfers:
        if self.size > 1:
            self.sizes.append(max(tensor.nbytes for tensor in tensors))
        if not tensors[0].is_meta:  # the host's counts of rows: every rank asks for as many as this one does
            tensors[0].copy_(tensors[-1])
        return []


def wait(transfers: Iterable[dist.Work]) -> None:
    """On a GPU it is the device that waits, while the host goes on."""
    for transfer in transfers:
        with record_function("communication"):
            transfer.wait()
