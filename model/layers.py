"""A transformer block and its parts. Each module's `__init__` gives its parameters their first values."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import KVCache, Mask, attend
from .config import ModelConfig
from .kernels.choice import Kernels
from .kernels.rotary import rms, rotate

GPT2_STD = 0.02


def gelu_tanh(x: Tensor) -> Tensor:
    """Spelt out, to round as `transformers` does. GPT-2 turns any other rounding into 0.004 in its logits."""
    return 0.5 * x * (1 + (x**3).mul_(0.044715).add_(x).mul_(math.sqrt(2 / math.pi)).tanh_())


def swiglu(x: Tensor) -> Tensor:
    gate, signal = x.chunk(2, dim=-1)
    return F.silu(gate) * signal


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh,
    "swiglu": swiglu,
}


def normal(*shape: int, std: float) -> nn.Parameter:
    # NumPy's zeros take no memory until written, which spares `initialise` a second copy of the n-gram tables.
    return nn.Parameter(torch.empty(shape).normal_(0, std) if std else torch.as_tensor(np.zeros(shape, np.float32)))


def scalars(values: float | list[float]) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values))


def init_stds(config: ModelConfig) -> tuple[float, float]:
    """The first deviations of a layer that reads the residual stream, and of one that writes to it."""
    if config.zero_init:
        return (0.33 / config.width) ** 0.5, 0
    return GPT2_STD, GPT2_STD / (2 * config.layers) ** 0.5


class Norm(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layer_norm, self.epsilon = config.norm.startswith("layer"), config.epsilon
        self.gain = None if config.norm == "rms" else nn.Parameter(torch.ones(config.width))
        self.bias = nn.Parameter(torch.zeros(config.width)) if config.norm == "layer_bias" else None

    def forward(self, x: Tensor) -> Tensor:
        gain = None if self.gain is None else self.gain.to(x.dtype)
        if self.bias is not None:
            return F.layer_norm(x, x.shape[-1:], gain, self.bias.to(x.dtype), self.epsilon).to(x.dtype)
        normalise = F.layer_norm if self.layer_norm else F.rms_norm
        x = normalise(x, x.shape[-1:], eps=self.epsilon).to(x.dtype)  # CUDA's autocast gives fp32
        return x if gain is None else x * gain


class Linear(nn.Module):
    """A weight of shape [outputs, inputs], or [k, outputs, inputs] for k layers that read the same input."""

    def __init__(self, *shape: int, bias: bool, std: float, uniform: bool = False) -> None:
        super().__init__()
        self.weight = normal(*shape, std=std)
        self.bias = nn.Parameter(torch.zeros(self.weight.numel() // shape[-1])) if bias else None
        for param in self.parameters() if uniform else ():
            nn.init.uniform_(param, -(shape[-1] ** -0.5), shape[-1] ** -0.5)

    def cast(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        return self.weight.flatten(0, -2).to(dtype), None if self.bias is None else self.bias.to(dtype)

    def forward(self, x: Tensor, linear: Callable[..., Tensor] = F.linear) -> Tensor:
        return linear(x, *self.cast(x.dtype))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, (in_std, out_std) = config, init_stds(config)
        reading = partial(Linear, bias=config.bias, std=in_std, uniform=config.uniform_init)
        if config.grouped:
            self.q, self.kv = reading(config.attention_width, config.width), reading(2, config.kv_width, config.width)
        else:
            self.qkv = reading(3, config.attention_width, config.width)
        self.out = Linear(config.width, config.attention_width, bias=config.bias, std=out_std)
        self.value_mix = scalars(0.5) if config.value_embeddings else None

    def project(self, x: Tensor, angles: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [rows, time, its heads, head_dim], normalised and turned."""
        config = self.config
        if config.grouped:
            q = self.q(x, kernels.linear).unflatten(-1, (config.heads, -1))
            k, v = self.kv(x, kernels.linear).unflatten(-1, (2, config.kv_heads, -1)).unbind(2)
        else:
            qkv = self.qkv(x, kernels.linear).unflatten(-1, (3, config.heads, -1))
            if config.positions == "rotary" and config.qk_norm:
                return kernels.norm_rotate(qkv, angles)
            q, k, v = qkv.unbind(2)
        if config.qk_norm:
            q, k = rms(q), rms(k)
        return (rotate(q, angles), rotate(k, angles), v) if config.positions == "rotary" else (q, k, v)

    def forward(
        self, x: Tensor, values: Tensor, angles: Tensor, mask: Mask, cache: KVCache | None, kernels: Kernels
    ) -> Tensor:
        config, (q, k, v) = self.config, self.project(x, angles, kernels)
        if self.value_mix is not None:
            v = v + self.value_mix * values.view_as(v)
        q, k, v = (t.to(values.dtype).transpose(1, 2) for t in (q, k, v))  # [rows, heads, time, head_dim]
        if cache is not None:
            k, v = cache.extend(k, v)
        if config.key_offset:  # rotary leaves the 2nd and 4th quarters alone
            unrotated = torch.arange(k.size(-1), device=k.device) * 4 // k.size(-1) % 2 == 1
            k = torch.where(unrotated, F.pad(k, (0, 0, 1, -1)), k)
        scale = config.attention_scale or q.size(-1) ** -0.5
        y = attend(q, k, v, mask, scale, config.attention_span, kernels.attention.backend)
        return self.out(y.transpose(1, 2).flatten(2), kernels.linear)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, hidden, (in_std, out_std) = config, config.mlp_width, init_stds(config)
        outputs = (2, hidden) if config.activation == "swiglu" else (hidden,)  # the gate, then what it lets through
        self.up = Linear(*outputs, config.width, bias=config.bias, std=in_std, uniform=config.uniform_init)
        self.down = Linear(config.width, hidden, bias=config.bias, std=out_std)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        if self.config.activation != "relu2":
            return self.down(ACTIVATIONS[self.config.activation](self.up(x, kernels.linear)), kernels.linear)
        # down(relu(up(x))²) as one operation. For another MLP, replace this line: nothing else calls the fused kernel.
        return kernels.mlp(x, *self.up.cast(x.dtype), *self.down.cast(x.dtype))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.shortcut = scalars([1.0, 0.0]) if config.shortcut else None
        self.ngram_mix = scalars(0.1) if config.ngrams > 1 else None
        self.attention_norm, self.attention = Norm(config), Attention(config)
        self.mlp_norm, self.mlp = Norm(config), MLP(config)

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
        if self.shortcut is not None:
            x = self.shortcut[0] * x + self.shortcut[1] * x0
        if self.ngram_mix is not None:
            x = x + self.ngram_mix * ngrams
        x = x + self.attention(self.attention_norm(x), values, angles, mask, cache, kernels)
        x = x + self.mlp(self.mlp_norm(x).to(x0.dtype), kernels)
        return x.to(x0.dtype)  # in case an fp32 parameter has promoted it
