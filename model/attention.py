"""Causal attention with optional document masks and sliding windows, by the fastest route on each device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

if TYPE_CHECKING:  # FlexAttention is imported where it is used, which spares `sample` and `eval` the compiler's imports
    from torch.nn.attention.flex_attention import BlockMask

# In training on a CPU, two batched products beat `scaled_dot_product_attention` up to about this context.
PLAIN_CONTEXT = 256
BAND_FROM, BAND = 8192, 2048  # in longer rows than the first, a dense mask is made for so many queries at a time
BLOCK = 128  # FlexAttention skips or keeps squares of this many queries and keys

# None is plainly causal. A function is given q, k, v and the scale, and attends by itself.
type Mask = Tensor | BlockMask | Callable[[Tensor, Tensor, Tensor, float], Tensor] | None


@dataclass
class KVCache:
    """One layer's keys and values so far, each [rows, heads, time, head_dim], with room for more after them."""

    keys: Tensor | None = None
    values: Tensor | None = None
    pointer_keys: Tensor | None = None  # in the last layer's: the copy pointer's, [rows, time, size]
    length: int = 0

    def __len__(self) -> int:
        return self.length

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + k.size(2)

        def stored(old: Tensor | None, new: Tensor) -> Tensor:
            if old is None or old.size(2) < self.length:
                old = F.pad(new[:, :, :0] if old is None else old[:, :, :start], (0, 0, 0, 2 * self.length - start))
            old[:, :, start : self.length] = new
            return old

        self.keys, self.values = stored(self.keys, k), stored(self.values, v)
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


def visibility(documents: Tensor, window: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """The masking rule in FlexAttention's form. `documents` [rows, time] numbers each token's document."""

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window) & (documents[row, query] == documents[row, key])

    return visible


def dense_mask(documents: Tensor, window: Tensor, start: int = 0) -> Tensor:
    """[rows, 1, time - start, time]: which keys each query from `start` on may see."""
    row, time = (torch.arange(size, device=documents.device) for size in documents.shape)
    row = row.view(-1, 1, 1, 1)
    return visibility(documents, window)(row, row, time[start:, None], time)


@dataclass(frozen=True)
class Band:
    """The same for a few queries at a time, and only the keys in their windows: memory goes as time × window."""

    documents: Tensor
    window: int
    start: int

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        window, parts = self.documents.new_full((), self.window), []
        for first, queries in zip(range(self.start, k.size(2), BAND), q.split(BAND, 2), strict=True):
            keys = slice(max(0, first + 1 - self.window), first + BAND)
            mask = dense_mask(self.documents[:, keys], window, first - keys.start)
            parts.append(attend(queries, k[:, :, keys], v[:, :, keys], mask, scale))
        return torch.cat(parts, 2)


def block_mask(documents: Tensor, window: Tensor) -> Mask:
    """The same for compiled FlexAttention, worked out from each block's first and last token.

    `create_block_mask` would test every pair of tokens: gigabytes at each step, in rows of 16,384.
    """
    from torch.nn.attention.flex_attention import BlockMask

    if documents.size(1) % BLOCK:
        return dense_mask(documents, window)
    first, last = documents[:, None, ::BLOCK], documents[:, None, BLOCK - 1 :: BLOCK]  # [rows, 1, blocks]
    start = torch.arange(0, documents.size(1), BLOCK, device=documents.device)
    gap = start[:, None] - start  # from a block of keys to a block of queries
    some = (gap >= 0) & (gap - BLOCK + 1 < window) & (first[..., :, None] <= last[..., None, :])
    every = (gap > 0) & (gap + BLOCK - 1 < window) & (last[..., :, None] == first[..., None, :])

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(-1, dtype=torch.int32), (~blocks).int().argsort(dim=-1, stable=True).int()

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK, visibility(documents, window))


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, span: int = 0, backend: SDPBackend | None = None
) -> Tensor:
    """Attention over [rows, heads, time, head_dim] tensors. With no mask, each `span` tokens attend on their own.

    Keys and values may have fewer heads, each of which serves a run of the queries' heads.
    """
    if q.size(2) == 1 < k.size(2) and (mask is None or isinstance(mask, Tensor)):
        # Decoding: the newest token sees every key, and its heads that share keys pass for further queries.
        first = (k.size(2) - 1) // span * span if span and mask is None else 0
        queries, k, v = q.reshape(*k.shape[:2], -1, q.size(3)), k[:, :, first:], v[:, :, first:]
        return F.scaled_dot_product_attention(queries, k, v, mask, scale=scale).reshape(*q.shape[:3], -1)
    if (group := q.size(1) // k.size(1)) > 1:  # repeated, so that every route takes them
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if mask is None and 0 < span < q.size(2):
        rows, heads, time, size = q.shape
        q, k, v = (F.pad(t, (0, 0, 0, -time % span)).reshape(rows, -1, span, size) for t in (q, k, v))
        return attend(q, k, v, None, scale, 0, backend).reshape(rows, heads, -1, size)[:, :, :time]
    if mask is not None and not isinstance(mask, Tensor):
        if callable(mask):
            return mask(q, k, v, scale)
        from torch.nn.attention.flex_attention import flex_attention

        return flex_attention(q, k, v, block_mask=mask, scale=scale)
    if mask is None and backend is not None:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    time = k.size(2)
    if q.device.type != "cpu" or time > PLAIN_CONTEXT or (mask is None and not q.requires_grad):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale)
    if mask is None:
        mask = torch.arange(time) <= torch.arange(time)[:, None]
    bias = torch.where(mask, 0, -torch.inf).to(q.dtype)
    return ((q * scale) @ k.mT).add_(bias).softmax(-1) @ v
