"""PyTorch's fused AdamW, able to say what its state is before the first step."""

from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, State, add_param_group
from .limits import OptimError


class AdamW(torch.optim.AdamW):
    add_param_group = add_param_group
    step = torch.no_grad()(unwrap(torch.optim.AdamW.step))  # its wrapper imports the compiler too

    def __init__(self, params: ParamsT, lr: float = 0.001, **settings: Any) -> None:
        super().__init__(params, lr, fused=True, **settings)

    def initial_state(self, param: Tensor, group: Group) -> State:
        if not param.is_contiguous():  # the fused step would pair its elements with the wrong gradients
            raise OptimError(f"a parameter of shape {tuple(param.shape)} must be contiguous to be routed to AdamW")
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        return {"step": step, "exp_avg": param.new_zeros(param.shape), "exp_avg_sq": param.new_zeros(param.shape)}
