"""The processes of a run. One process under plain `python` is the same code with nothing to exchange."""

import atexit
import gc
import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import UsageError
from .watch import Watch

PATIENCE = timedelta(days=7)  # with a rank that prepares data or saves. Other collectives keep PyTorch's 30 minutes


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def from_environment(cls) -> "Ranks":
        rank, size, local = (int(os.environ.get(k, v)) for k, v in (("RANK", 0), ("WORLD_SIZE", 1), ("LOCAL_RANK", 0)))
        return cls(rank, size, torch.device("cuda", local) if torch.cuda.is_available() else torch.device("cpu"))

    @property
    def group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.size > 1 else None

    @contextmanager
    def connected(self) -> Iterator["Ranks"]:
        """Enter this before anything that can fail or be slow: from here on, a failure on one rank ends them all."""
        if self.size == 1:
            yield self
            return
        watch = Watch(self.rank, self.size)
        try:
            if self.device.type == "cuda":
                if self.device.index >= (gpus := torch.cuda.device_count()):
                    raise UsageError(
                        f"there are more ranks than this node has GPUs; --nproc_per_node {gpus} would work"
                    )
                torch.cuda.set_device(self.device)
            # A gloo thread that is still at work when the interpreter ends aborts the process. The threads stop only
            # when the group is freed, so nothing may keep it, and this module would if it were imported later.
            importlib.import_module("torch._dynamo")
            atexit.register(gc.collect)
            # gloo carries flags and file names beside NCCL, so that they never wait for a GPU.
            backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=watch.store, rank=self.rank, world_size=self.size)
            yield self
            self.leave()
        except BaseException as error:
            watch.end(error)
            raise
        watch.end()

    def wait(self) -> None:
        """Wait for the other ranks, for as long as they live."""
        if self.group is not None:
            self.group.allreduce(torch.zeros(1), dist.ReduceOp.MAX, PATIENCE).wait()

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

    def hand_over(self, tensors: dict[str, Tensor], sender: int, receiver: int) -> dict[str, Tensor]:
        """The sender's `tensors`, on the receiver's host. Only these two call this."""
        if sender == receiver:
            return tensors
        box: list[Any] = [{name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}]
        if self.rank == sender:
            dist.send_object_list(box, receiver, device=torch.device("cpu"))
            for tensor in tensors.values():
                dist.send(tensor.cpu(), receiver)
            return {}
        dist.recv_object_list(box, sender, device=torch.device("cpu"))
        tensors = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in box[0].items()}
        for tensor in tensors.values():
            dist.recv(tensor, sender)
        return tensors

    def agree(self, facts: Mapping[str, object]) -> None:
        """Refuse to go on unless every rank has the same `facts`."""
        self.wait()
        first = self.share(facts)
        for key in {**first, **facts}:
            if (theirs := first.get(key)) != (ours := facts.get(key)):
                raise UsageError(f"the nodes differ in {key}: {theirs} on rank 0, {ours} on rank {self.rank}")
        self.wait()

    def on_first[T](self, job: Callable[[], T]) -> T | None:
        """The result of `job` on rank 0, and None elsewhere, once it is done."""
        result = job() if self.rank == 0 else None
        self.wait()
        return result

    def synchronize(self) -> None:
        """Wait until every rank's device has finished its work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.max(0)
