"""A transformer block and its parts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import KVCache, Mask, attend
from .config import ModelConfig
from .kernels.choice import Kernels
from .kernels.mlp import relu2_mlp
from .kernels.rotary import rms, rotate


class Norm(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.centred = config.norm == "layer"
        self.gain = None if config.norm == "rms" else nn.Parameter(torch.empty(config.width))

    def forward(self, x: Tensor) -> Tensor:
        x = F.layer_norm(x, x.shape[-1:]) if self.centred else rms(x)
        return x if self.gain is None else x * self.gain.to(x.dtype)


class Linear(nn.Module):
    """A weight of shape [outputs, inputs], or [k, outputs, inputs] for k layers that read the same input."""

    def __init__(self, *shape: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(self.weight.numel() // shape[-1])) if bias else None

    def cast(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return self.weight.flatten(0, -2).to(dtype), None if self.bias is None else self.bias.to(dtype)

    def forward(self, x: Tensor, linear: Callable[..., Tensor] = F.linear) -> Tensor:
        return linear(x, *self.cast(x.dtype))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.attention_norm, self.mlp_norm = Norm(config), Norm(config)
        self.qkv = Linear(3, config.attention_width, width, bias=config.bias)
        self.out = Linear(width, config.attention_width, bias=config.bias)
        self.up = Linear(config.mlp_ratio * width, width, bias=config.bias)
        self.down = Linear(width, config.mlp_ratio * width, bias=config.bias)
        self.shortcut = nn.Parameter(torch.empty(2)) if config.shortcut else None
        self.ngram_mix = nn.Parameter(torch.empty(())) if config.ngrams > 1 else None
        self.value_mix = nn.Parameter(torch.empty(())) if config.value_embeddings else None

    def forward(
        self,
        x: Tensor,
        x0: Tensor,
        ngrams: Tensor,
        values: Tensor,
        angles: Tensor,
        mask: Mask,
        cache: KVCache | None,
        kernels: Kernels,
    ) -> Tensor:
        config, linear = self.config, kernels.linear
        if self.shortcut is not None:
            x = self.shortcut[0] * x + self.shortcut[1] * x0
        if self.ngram_mix is not None:
            x = x + self.ngram_mix * ngrams

        q, k, v = self.qkv(self.attention_norm(x), linear).unflatten(-1, (3, config.heads, -1)).unbind(2)
        if config.positions == "rotary":
            turn = kernels.norm_rotate if config.qk_norm else rotate
            q, k = turn(q, angles), turn(k, angles)
        elif config.qk_norm:
            q, k = rms(q), rms(k)
        if self.value_mix is not None:
            v = v + self.value_mix * values.view_as(v)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # [rows, heads, time, head_dim]
        if cache is not None:
            k, v = cache.extend(k, v)
        if config.key_offset:
            still = torch.arange(k.size(-1), device=k.device) * 4 // k.size(-1) % 2 == 1  # the 2nd and 4th quarters
            k = torch.where(still, F.pad(k, (0, 0, 1, -1)), k)
        scale = config.attention_scale or q.size(-1) ** -0.5
        y = attend(q, k, v, mask, scale, config.attention_span, kernels.attention.backend)
        x = x + self.out(y.transpose(1, 2).flatten(2), linear)

        if config.activation == "gelu":
            return x + self.down(F.gelu(self.up(self.mlp_norm(x), linear)), linear)
        inputs = self.mlp_norm(x), *self.up.cast(x.dtype), *self.down.cast(x.dtype)
        return x + (kernels.relu2_mlp(*inputs) if linear is F.linear else relu2_mlp(*inputs, linear))
