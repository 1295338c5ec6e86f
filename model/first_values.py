"""First values that depend on a block's depth, from entry 46 of modded-nanogpt's optimizer track."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .config import ModelConfig


@torch.no_grad()
def vary_with_depth(blocks: Iterable[Any], config: ModelConfig) -> None:
    """Block l of L gets its MLP input weights times 1 − taper·l/(L − 1), and gains of 1 − split·s and 1 + split·s."""
    signs = gain_signs(config) if config.gain_split else []
    for depth, block in enumerate(blocks):
        if config.mlp_taper:
            block.mlp.up.weight *= 1 - config.mlp_taper * depth / max(1, config.layers - 1)
        if signs:
            block.attention_norm.gain -= config.gain_split * signs[depth]
            block.mlp_norm.gain += config.gain_split * signs[depth]


def gain_signs(config: ModelConfig) -> list[Tensor]:
    """Each block's s: random signs in the first half of the blocks, and in the second, pairs that cancel on average.

    In each head's worth of n channels, with k ~ Binomial(n, ½), the first of a pair has round(n/4 + k/2) plus signs
    and the second has that many minus signs. Each is shuffled.
    """
    signs = [torch.randint(2, (config.width,)) * 2.0 - 1 for _ in range(config.layers // 2)]
    size = config.width if config.width % config.head_size else config.head_size
    shape = config.width // size, size
    while len(signs) < config.layers:
        count = (size / 4 + torch.randint(2, shape).sum(1, keepdim=True) / 2).round()
        signs += [torch.where(torch.rand(shape).argsort(1) < count, sign, -sign).flatten() for sign in (1.0, -1.0)]
    return signs[: config.layers]
