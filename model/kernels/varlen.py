"""Windows and document masks for `varlen_attn`, to which each document is a sequence of its own."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt
from torch.nn.attention.varlen import varlen_attn


@dataclass(frozen=True)
class Segments:
    starts: Tensor  # of each segment in the rows laid end to end; the unused ones are empty, at the end
    before: int  # how many earlier keys a query sees
    longest: int | None = None  # no segment is longer; None is a row. The kernel's grid is this by the capacity

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        rows, _, time, _ = q.shape
        most = time if self.longest is None else self.longest
        q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
        out = varlen_attn(q, k, v, self.starts, self.starts, most, most, scale=scale, window_size=(self.before, 0))
        return cast(Tensor, out).unflatten(0, (rows, time)).transpose(1, 2)


def segment_mask(documents: Tensor, window: int, capacity: int, longest: int = 0) -> Segments:
    """For `documents` [rows, time] that hold at most `capacity` segments. Nothing is read from the device."""
    opens = documents != F.pad(documents, (1, -1), value=-1)
    numbers = torch.arange(1, capacity + 2, device=documents.device)
    starts = torch.searchsorted(opens.flatten().cumsum(0), numbers, out_int32=True)
    torch._dynamo.mark_dynamic(starts, 0)  # one compiled graph serves every capacity and every window
    return Segments(starts, DynamicInt(window - 1), DynamicInt(min(longest, documents.size(1))) if longest else None)
