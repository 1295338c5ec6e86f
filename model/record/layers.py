"""The records' block. What each layer has of it is set by its number, in `RecordConfig`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention import KVCache, Mask, attend
from ..config import ModelConfig
from ..kernels.choice import Kernels
from ..layers import Linear, scalars
from .parts import GATE_INPUTS, Gate, Mix, Skip, norm, uniform
from .positions import turn

NGRAM_WEIGHT = 0.05


class Kind(NamedTuple):
    """Of attention layer."""

    paired: bool
    long: bool
    narrow: bool  # in its queries and keys


class View(NamedTuple):
    """What one kind needs to know about the positions."""

    angles: Tensor
    sharpness: Tensor
    mask: Mask


class Inputs(NamedTuple):
    """What a block reads beside the stream."""

    x0: Tensor
    shortcuts: list[Tensor]
    earlier: list[Tensor]  # outputs, for a skip or for dense connections
    source: Tensor | None  # to attend from, if not the stream
    values: Tensor | None


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        record, width, heads, size = config.record, config.width, config.heads, config.head_size
        paired, long, narrow = (layer in layers for layers in (record.paired, record.long, record.narrow_keys))
        self.heads, self.paired, self.kind = heads, paired, Kind(paired, long, narrow)
        self.key_size, self.value_size = size // (1 + narrow), size // (1 + (layer in record.narrow_values))
        self.scale = record.narrow_scale if narrow else config.attention_scale or size**-0.5
        self.key_offset = config.key_offset and long and not narrow
        matrices = heads if record.split_heads else 2  # record 80
        self.qk = uniform(matrices, 2 * heads * self.key_size // matrices, width, width=width)
        self.v = uniform(heads * self.value_size, width, width=width)
        self.out = uniform(width, heads * self.value_size, width=width)
        self.scales = scalars([0.5, 1.0])  # of the weights that read, and of those that write
        self.value_gate = Gate(heads) if layer in record.values else None
        self.head_gate = Gate(heads) if record.head_gates else None
        self.exclusion = scalars([0.0] * heads) if layer in record.exclusive else None

    def forward(
        self,
        x: Tensor,
        values: Tensor | None,  # from a table
        mixed: Tensor | None,  # more values, from earlier layers
        gain: Tensor | float,
        view: View,
        cache: KVCache | None,
        kernels: Kernels,
    ) -> Tensor:
        weight = self.scales[0] * torch.cat([self.qk.weight.flatten(0, 1), self.v.weight])
        sizes = [self.heads * size for size in (self.key_size, self.key_size, self.value_size)]
        q, k, v = map(self.by_head, kernels.linear(x, weight.to(x.dtype), None).split(sizes, -1))
        q, k = turn(norm(q), view.angles) * (self.scale * view.sharpness), turn(norm(k), view.angles)
        if self.value_gate is not None and values is not None:  # records 14, 55 and 70
            read = x if self.paired else torch.cat([t[..., : GATE_INPUTS // 2] for t in (x, values)], -1)
            v = v + 2 * self.value_gate(read)[..., None] * self.by_head(values)[..., : self.value_size]
        if mixed is not None:
            v = v + self.by_head(mixed)[..., : self.value_size]

        y = self.attend(q, k, v, view.mask, cache)
        if self.exclusion is not None:  # record 82: y − tanh(α)·(y·v)/(v·v)·v
            along = (y * v).float().sum(-1) / v.float().square().sum(-1).clamp_min(1e-8)
            y = y - (self.exclusion.tanh() * along).to(y.dtype)[..., None] * v
        if self.head_gate is not None:
            y = y * self.head_gate(x)[..., None]
        return kernels.linear(y.flatten(2), (gain * self.scales[1] * self.out.weight).to(x.dtype), None)

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, cache: KVCache | None) -> Tensor:
        """Each is [rows, time, heads, channels]."""
        if cache is not None:
            k, v = (t.transpose(1, 2) for t in cache.extend(k.transpose(1, 2), v.transpose(1, 2)))
        if self.key_offset:  # record 49: the half that does not rotate comes from the token before
            turned, still = k.chunk(2, -1)
            k = torch.cat([turned, torch.cat([still[:, :1], still[:, :-1]], 1)], -1)
        # Record 58: paired, the second half of the heads follows the first as positions of their own.
        heads, size = self.heads // (1 + self.paired), max(self.key_size, self.value_size)
        qkv = (F.pad(t, (0, size - t.size(-1))) for t in (q, k, v))  # FlashAttention takes one size
        queries, keys, values = (t.reshape(len(t), -1, heads, size).transpose(1, 2) for t in qkv)
        y = attend(queries, keys, values, mask, 1.0).transpose(1, 2)
        return y.reshape(*q.shape[:3], size)[..., : self.value_size]


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = uniform(config.mlp_width, config.width, width=config.width)
        self.down = Linear(config.width, config.mlp_width, bias=False, std=0)

    def forward(self, x: Tensor, gain: Tensor | float, kernels: Kernels) -> Tensor:
        return kernels.mlp(x, *self.up.cast(x.dtype), (gain * self.down.weight).to(x.dtype), None)


class Scales(nn.Module):
    """x ← keep·x + gain·f(x) (records 45 and 47). f folds the gain into its last weights, which are smaller than x."""

    def __init__(self, learned: bool, adds: bool = True) -> None:
        super().__init__()
        self.keep = scalars(1.1**0.5) if learned else 1.0
        self.gain = scalars(1.0) if learned and adds else 1.0


class Block(nn.Module):
    """`earlier` is how many earlier outputs it is given for dense connections."""

    def __init__(self, config: ModelConfig, layer: int, earlier: int) -> None:
        super().__init__()
        record, width, skips = config.record, config.width, config.record.skip[1:] == [layer]
        self.skip = Skip() if skips else None
        self.attention = None if skips or layer in record.no_attention else Attention(config, layer)
        self.mlp = MLP(config)
        self.attention_scales = Scales(record.scales and not skips, self.attention is not None)
        self.mlp_scales = Scales(record.scales)
        # Of x₀ (record 9) and of the n-gram rows, which the first layer has in its input already.
        first = [0.0] * config.shortcut + [NGRAM_WEIGHT] * (config.ngrams > 1 and layer > 0)
        self.shortcuts = Mix(first, width, record.shortcut_gates) if first and not skips else None
        dense = earlier > 0 and self.attention is not None
        self.dense_values, self.dense = (Mix([0.0] * (earlier + 1), width, 1) if dense else None for _ in range(2))

    def forward(self, x: Tensor, inputs: Inputs, view: View | None, cache: KVCache | None, kernels: Kernels) -> Tensor:
        out, mixed = x, None
        if self.dense and self.dense_values:
            out, mixed = x + self.dense(x, [*inputs.earlier, x]), self.dense_values(x, [*inputs.earlier, x])
        out = self.attention_scales.keep * out
        if self.skip:
            out = out + self.skip(inputs.x0, inputs.earlier[0])
        if self.attention:
            source = norm(x if inputs.source is None else inputs.source)
            out = out + self.attention(source, inputs.values, mixed, self.attention_scales.gain, view, cache, kernels)
        if self.shortcuts:
            out = out + self.shortcuts(x, inputs.shortcuts)
        return self.mlp_scales.keep * out + self.mlp(norm(out), self.mlp_scales.gain, kernels)
