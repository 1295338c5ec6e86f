"""QK-norm and rotary positions, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

RMS_EPSILON = 1e-6


def rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=RMS_EPSILON).to(x.dtype)  # CUDA's autocast gives fp32


def rotary_angles(context: int, head_dim: int, theta: float = 0) -> Tensor:
    """[2, context, head_dim / 2]: cosines and sines. Without a `theta`, half of the channel pairs do not turn."""
    if theta:  # Llama's, which turn the other way
        frequencies = -1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    else:
        frequencies = F.pad(1024 ** -torch.linspace(0, 1, head_dim // 4), (0, head_dim // 4))
    angles = torch.outer(torch.arange(context), frequencies)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Turn x [rows, time, heads, head_dim]. Each channel of a head's first half is paired with one of its second."""
    (u, v), (cos, sin) = x.to(torch.promote_types(x.dtype, angles.dtype)).chunk(2, dim=-1), angles[:, :, None]
    return torch.cat([u * cos + v * sin, v * cos - u * sin], dim=-1).to(x.dtype)


def norm_rotate(qkv: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries and keys of `qkv` [rows, time, 3, heads, head_dim], normalised and turned; and its values."""
    q, k, v = qkv.unbind(2)
    return rotate(rms(q), angles), rotate(rms(k), angles), v
