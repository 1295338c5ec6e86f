"""Rotary positions that follow a growing window: YaRN, https://arxiv.org/abs/2309.00071, as in record 31."""

import math
from bisect import bisect_right
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..kernels.rotary import rotate

FEW_TURNS, MANY_TURNS = 1, 32


class Yarn(nn.Module):
    """At each of `windows`, attention reaches as far as that entry of `spans`.

    When that grows by a factor of 1/ρ, a frequency f that made r turns in the old one becomes

        f·(ρ + γ(1 − ρ)),    γ = clip((r − 1)/31, 0, 1)

    and attention's scores gain a factor of 1 − 0.2 ln ρ.
    """

    frequencies: Tensor
    sharpness: Tensor

    def __init__(self, windows: list[int], spans: list[int], head_size: int) -> None:
        super().__init__()
        self.windows = windows
        frequencies, sharpness = [1024 ** -torch.linspace(0, 1, head_size // 4)], [1.0]
        for old, new in pairwise(spans):
            kept = ((old * frequencies[-1] / math.tau - FEW_TURNS) / (MANY_TURNS - FEW_TURNS)).clamp(0, 1)
            frequencies.append(frequencies[-1] * (old / new + kept * (1 - old / new)))
            sharpness.append(sharpness[-1] * (1 + 0.2 * math.log(new / old)))
        self.register_buffer("frequencies", torch.stack(frequencies), persistent=False)
        self.register_buffer("sharpness", torch.tensor(sharpness), persistent=False)

    def forward(self, window: int, start: int, stop: int, paired: bool) -> tuple[Tensor, Tensor]:
        """Cosines and sines [2, time, 1, head_size / 4], and the scores' factor.

        Paired heads count two positions for each token, the first for the even heads: [2, time, 2, head_size / 4].
        """
        stage, each = max(0, bisect_right(self.windows, window or math.inf) - 1), 1 + paired
        positions = torch.arange(each * start, each * stop, device=self.frequencies.device)
        angles = positions.view(-1, each, 1) * self.frequencies[stage]
        return torch.stack([angles.cos(), angles.sin()]), self.sharpness[stage].clone()


def turn(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate the leading channels of x [rows, time, heads, channels], two for each angle."""
    size = 2 * angles.size(-1)
    turned = rotate(x[..., :size].unflatten(2, (-1, angles.size(2))), angles).flatten(2, 3)
    return torch.cat([turned, x[..., size:]], -1)
