"""Fitting a forward pass into memory, and saying what to lower when it does not fit."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .config import TrainConfig
from .errors import UsageError
from .ranks import Ranks

CPU_MICRO_TOKENS = 8192  # larger passes fall out of the cache and get slower
GPU_RESERVE = 4 * 2**30  # for a chunk of logits, the allocator's gaps and NCCL
PLANNED_CARD = 79 * 2**30  # what `plan` takes a card to hold: an 80 GB H100
TOO_LARGE = "can't allocate memory|bad_alloc|size calculation overflowed"  # in PyTorch's errors on a CPU


def micro_rows(config: TrainConfig, device: torch.device, weight_bytes: tuple[int, int], bytes_per_token: int) -> int:
    """The most rows that go through the model at once. The second of `weight_bytes` is of sharded tables."""
    tokens = config.micro_tokens or CPU_MICRO_TOKENS
    if config.micro_tokens is None and device.type != "cpu":
        # From the card's size, not from what is free now, so that a resumed run makes the same choice.
        card = PLANNED_CARD if device.type == "meta" else torch.cuda.get_device_properties(device).total_memory
        # Weights, gradients, two moments and exchange buffers make five copies.
        room = card - 5 * weight_bytes[0] - weight_bytes[1] - GPU_RESERVE
        if config.graphs and not config.plain:  # they keep their activations' memory, and validation needs its own
            room //= 2
        rows = max(1, int(0.8 * room) // bytes_per_token // config.longest_row)
        return 2 ** (rows.bit_length() - 1)  # so that the usual batches split into passes of one shape
    return max(1, tokens // config.longest_row)


def refuse_oversize(parameters: int, config: TrainConfig, ranks: Ranks) -> None:
    """Linux grants more memory than it has, and kills the process that uses it. So the hopeless is refused first."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    card = torch.cuda.get_device_properties(ranks.device).total_memory if ranks.device.type == "cuda" else 0
    room = card or host // 2  # on a CPU, gradients or a checkpoint's copy take as much again
    if 4 * parameters > room:
        raise UsageError(
            f"out of memory: a rank would hold at least {parameters:,} parameters, and at most {room // 4:,} fit; "
            "lower model.width, model.layers or model.ngram_rows"
        )
    if 8 * config.batch_tokens * max(config.batch_ramp) > host * ranks.size:
        raise UsageError("out of memory: one batch's tokens do not fit; lower train.batch_tokens or train.batch_ramp")


@contextmanager
def out_of_memory_advice() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not re.search(TOO_LARGE, str(error)):
            raise
        raise UsageError(
            "out of memory; lower train.micro_tokens (as far as train.seq_len), which leaves the result the same, "
            "or else model.ngram_rows or model.width"
        ) from None


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
