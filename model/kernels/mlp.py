"""The MLP with a ReLU² nonlinearity, in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def relu2_mlp(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None) -> Tensor:
    return F.linear(F.linear(x, up, up_bias).relu_().square(), down, down_bias)
