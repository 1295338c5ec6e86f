"""Fitting a forward pass into memory, and saying what to lower when it does not fit."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .config import TrainConfig
from .errors import UsageError

CPU_MICRO_TOKENS = 8192  # larger passes fall out of the cache and get slower
GPU_RESERVE = 4 * 2**30  # for a chunk of logits, the allocator's gaps and NCCL
PLANNED_CARD = 79 * 2**30  # what `plan` takes a card to hold: an 80 GB H100


def micro_rows(config: TrainConfig, device: torch.device, weight_bytes: int, bytes_per_token: int) -> int:
    """The most rows that go through the model at once."""
    tokens = config.micro_tokens or CPU_MICRO_TOKENS
    if config.micro_tokens is None and device.type != "cpu":
        # From the card's size, not from what is free now, so that a resumed run makes the same choice.
        card = PLANNED_CARD if device.type == "meta" else torch.cuda.get_device_properties(device).total_memory
        # Weights, gradients, two moments and exchange buffers make five copies.
        room = card - 5 * weight_bytes - GPU_RESERVE
        if config.graphs and not config.plain:  # they keep their activations' memory, and validation needs its own
            room //= 2
        rows = max(1, int(0.8 * room) // bytes_per_token // config.seq_len)
        return 2 ** (rows.bit_length() - 1)  # so that the usual batches split into passes of one shape
    return max(1, tokens // config.seq_len)


@contextmanager
def out_of_memory_advice() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UsageError(
            "out of memory; lower train.micro_tokens (as far as train.seq_len), which leaves the result the same, "
            "or else model.ngram_rows or model.width"
        ) from None


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
