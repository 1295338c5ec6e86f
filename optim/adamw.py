"""PyTorch's fused AdamW step, with its learning rate in a tensor."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from .base import Group, Optimizer, State
from .limits import OptimError

Tensors = list[Tensor]


class AdamW(Optimizer):
    dimensions = (0, 1, 2, 3, 4, 5)
    row_wise = True
    compiles = False  # it is one kernel already

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        bias_correction: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    def initial_state(self, param: Tensor, group: Group) -> State:
        if not param.is_contiguous():  # the fused step would pair its elements with the wrong gradients
            raise OptimError(f"a parameter of shape {tuple(param.shape)} must be contiguous to be routed to AdamW")
        # The corrections 1 − βᵗ are exactly 1 if t starts high enough.
        step = torch.full((), 0 if group["bias_correction"] else 1e30, dtype=torch.float32, device=param.device)
        return {"step": step, "exp_avg": param.new_zeros(param.shape), "exp_avg_sq": param.new_zeros(param.shape)}

    def update(self, group: Group, params: list[Tensor]) -> None:
        if params:
            states = [self.state_of(param, group) for param in params]
            first, second, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
            (lr,) = self.scalars(steps[0], group["lr"])
            self.accelerate(_step)(group, params, [param.grad for param in params], first, second, steps, lr)


def _step(
    group: Group, params: Tensors, grads: Tensors, first: Tensors, second: Tensors, steps: Tensors, lr: Tensor
) -> None:
    settings = {"beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"]}
    settings |= {"weight_decay": group["weight_decay"], "amsgrad": False, "maximize": False}
    settings["lr"] = 0.0 if lr.is_meta else lr  # for `plan`: torch 2.11 has no fused step for a rate on that device
    adamw(params, grads, first, second, [], steps, fused=True, **settings)
