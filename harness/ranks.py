"""The processes of a run. One process under plain `python` is the same code with nothing to exchange."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def from_environment(cls) -> "Ranks":
        rank, size, local = (int(os.environ.get(k, v)) for k, v in (("RANK", 0), ("WORLD_SIZE", 1), ("LOCAL_RANK", 0)))
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if 0 < gpus <= local:
            raise UsageError(f"there are more ranks than this node has GPUs; --nproc_per_node {gpus} would work")
        return cls(rank, size, torch.device("cuda", local) if gpus else torch.device("cpu"))

    @property
    def group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.size > 1 else None

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.size > 1:  # gloo carries flags and file names beside NCCL, so that they never wait for a GPU
            dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
        yield
        if self.size > 1:  # not after an error: the other ranks may never arrive, and exiting is what frees them
            self.meet()
            dist.destroy_process_group()

    def meet(self) -> None:
        """Wait for all ranks before an exit. torchrun kills the rest when one leaves with an error status, and gloo
        aborts if the interpreter ends while its threads still hold a tensor."""
        if self.size > 1:
            dist.barrier(device_ids=[self.device.index] if self.device.type == "cuda" else None)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, *values: int) -> list[int]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def share(self, value: T) -> T:
        """Rank 0's `value`, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def on_first(self, job: Callable[[], T]) -> T | None:
        """The result of `job` on rank 0, and None elsewhere. If it meets bad input or a full disk, all ranks raise."""
        result, failure = None, None
        try:
            result = job() if self.rank == 0 else None
        except (ValueError, OSError) as error:
            failure = error
        if failure := self.share(failure):
            self.meet()
            raise failure
        return result

    def synchronize(self) -> None:
        """Wait until every rank's device has finished its work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.max(0)
