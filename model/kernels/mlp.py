"""The MLP with a ReLU² nonlinearity, in plain PyTorch. This is what the Triton kernel is checked against.

To try another MLP, edit `MLP` in model/layers.py.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def relu2_mlp(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    linear: Callable[..., Tensor] = F.linear,
) -> Tensor:
    return linear(linear(x, up, up_bias).relu_().square(), down, down_bias)
