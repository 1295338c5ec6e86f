"""PyTorch's fused AdamW, able to say what its state is before the first step."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, State


class AdamW(torch.optim.AdamW):
    def __init__(self, params: ParamsT, lr: float = 0.001, **settings: Any) -> None:
        super().__init__(params, lr, fused=True, **settings)

    def initial_state(self, param: Tensor, group: Group) -> State:
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        return {"step": step, "exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}
