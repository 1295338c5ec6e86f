"""The processes of a run. One process under plain `python` is the same code with nothing to exchange."""

import atexit
import gc
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import UsageError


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
        if self.size > 1:
            # A gloo thread that is still at work when the interpreter ends aborts the process. The threads stop only
            # when the group is freed, so nothing may keep it, and this module would if it were imported later.
            importlib.import_module("torch._dynamo")
            atexit.register(gc.collect)
            # gloo carries flags and file names beside NCCL, so that they never wait for a GPU.
            dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
        yield
        self.leave()  # not after an error: the other ranks may never arrive, and exiting is what frees them

    def leave(self) -> None:
        """All ranks leave together, since torchrun kills the rest as soon as one exits with an error status."""
        if self.size > 1:
            self.synchronize()
            dist.destroy_process_group()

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

    def share[T](self, value: T) -> T:
        """Rank 0's `value`, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def share_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The same for CPU tensors, without the copies that pickling makes."""
        if self.size == 1:
            return tensors
        layouts = self.share({name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        tensors = tensors or {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in layouts.items()}
        for tensor in tensors.values():
            dist.broadcast(tensor, 0)
        return tensors

    def agree(self, value: object) -> bool:
        """Whether every rank has the same `value`."""
        return not self.max(self.share(value) != value)[0]

    def on_first[T](self, job: Callable[[], T]) -> T | None:
        """The result of `job` on rank 0, and None elsewhere. If it meets bad input or a full disk, all ranks raise."""
        result, failure = None, None
        try:
            result = job() if self.rank == 0 else None
        except (ValueError, OSError) as error:
            failure = error
        if failure := self.share(failure):
            self.leave()
            raise failure
        return result

    def synchronize(self) -> None:
        """Wait until every rank's device has finished its work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.max(0)
