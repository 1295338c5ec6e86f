"""The small parts of the records' model. Each docstring names the record of modded-nanogpt that brought it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import Linear, scalars

GATE_INPUTS = 12
MIX_CHANNELS, MIX_SCALE = 64, 0.1


def norm(x: Tensor) -> Tensor:
    """The epsilon is fp32's own, since the embeddings start small."""
    return F.rms_norm(x, x.shape[-1:], eps=2**-23).to(x.dtype)  # CUDA's autocast gives fp32


def uniform(*shape: int, width: int) -> Linear:
    """A layer whose weights start uniform, with a deviation of 0.5/√width."""
    layer = Linear(*shape, bias=False, std=0)
    nn.init.uniform_(layer.weight, -((0.75 / width) ** 0.5), (0.75 / width) ** 0.5)
    return layer


def previous(x: Tensor) -> Tensor:
    """x [rows, time, ...], one position later. The first is zero."""
    return F.pad(x, (0, 0) * (x.ndim - 2) + (1, -1))


class Gate(nn.Module):
    """σ(W·x[:12]), from ½. It reads so few channels that it costs next to nothing (record 28)."""

    ROLES = dict.fromkeys(["weight"], "vector")

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, GATE_INPUTS))

    def forward(self, x: Tensor) -> Tensor:
        return (x[..., None, :GATE_INPUTS] * self.weight).sum(-1).sigmoid().to(x.dtype)


class Smear(nn.Module):
    """eₜ + s·gate(eₜ)·eₜ₋₁, which spares a head that looks at the previous token (record 34)."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.scale = Gate(1), scalars(0.0)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.gate(x) * previous(x)


class Skip(nn.Module):
    """2σ(s)·gate(x₀)·(an earlier layer's output) (records 11 and 45)."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.scale = Gate(1), scalars(-1.5)

    def forward(self, x0: Tensor, earlier: Tensor) -> Tensor:
        return 2 * self.scale.sigmoid() * self.gate(x0) * earlier


class Mix(nn.Module):
    """Σ cₖ·sourceₖ, with learned cₖ that start at `first`.

    With `groups`, each cₖ also depends on the stream x, in that many groups of channels: c + 0.1·W₂ gelu(W₁x).
    That is MUDD, https://arxiv.org/abs/2502.12170 (records 81, 85 and 92).
    """

    ROLES = dict.fromkeys(["network"], "vector")

    def __init__(self, first: Sequence[float], width: int, groups: int = 0) -> None:
        super().__init__()
        self.weight, self.network = scalars(list(first)), nn.Sequential()
        if groups:
            self.network.append(Linear(MIX_CHANNELS, width, bias=False, std=0, uniform=True)).append(nn.GELU())
            self.network.append(Linear(len(first) * groups, MIX_CHANNELS, bias=False, std=0))

    def forward(self, x: Tensor, sources: Sequence[Tensor]) -> Tensor:
        weights = self.weight[:, None]  # [..., sources, groups]
        if self.network:
            weights = weights + MIX_SCALE * self.network(x).unflatten(-1, (len(sources), -1))
        pairs = zip(weights.unbind(-2), sources, strict=True)
        terms = [weight[..., None] * source.unflatten(-1, (weights.size(-1), -1)) for weight, source in pairs]
        return sum(terms[1:], terms[0]).flatten(-2).to(x.dtype)


def xor_bigrams(ids: Tensor, rows: int) -> Tensor:
    """(36313·idₜ xor 27191·idₜ₋₁) mod (rows − 1) in 32 bits (record 62). A row's first id and hash are rows − 1."""
    ids = F.pad(ids[:, 1:], (1, 0), value=rows - 1).int()
    return F.pad((36313 * ids[:, 1:] ^ 27191 * ids[:, :-1]) % max(1, rows - 1), (1, 0), value=rows - 1).long()
