"""The Adam of modded-nanogpt's records: cautious weight decay, and steps that may wait for more gradients."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, Optimizer, State, zeros


class CautiousAdam(Optimizer):
    """Each call adds its gradient to g. Every `every`-th one takes step number t, and clears g:

        m ← β₁m + (1 − β₁)g,  v ← β₂v + (1 − β₂)g²
        W ← W − η √(1 − β₂ᵗ)/(1 − β₁ᵗ) · m/(√v + ε) − η²λ W [m W > 0]

    So only entries that the step already shrinks decay (https://arxiv.org/abs/2510.12402), and less as η falls.
    """

    dimensions = (0, 1, 2, 3, 4, 5)
    row_wise = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.008,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        *,
        every: int = 1,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "every": every})

    @property
    def period(self) -> int:
        return max(group["every"] for group in self.param_groups)

    def initial_state(self, param: Tensor, group: Group) -> State:
        kinds = ["exp_avg", "exp_avg_sq"] + ["waiting"] * (group["every"] > 1)
        return {"step": 0} | {kind: zeros(param, *param.shape) for kind in kinds}

    def update(self, group: Group, params: list[Tensor]) -> None:
        (beta1, beta2), lr = group["betas"], float(group["lr"])
        alike: dict[int, list[Tensor]] = {}
        for param in params:
            state = self.state_of(param, group)
            state["step"] += 1
            alike.setdefault(state["step"], []).append(param)
        for calls, members in alike.items():
            (t, early), grads = divmod(calls, group["every"]), [p.grad for p in members if p.grad is not None]
            first, second, waiting = (
                [self.state[p][key] for p in members if key in self.state[p]]
                for key in ("exp_avg", "exp_avg_sq", "waiting")
            )
            if early:
                torch._foreach_add_(waiting, grads)
                continue
            rates = lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t), lr * lr * group["weight_decay"]
            constants = [beta1, beta2, max(group["eps"], 1e-30)]
            self.accelerate(_step)(members, grads, first, second, waiting, constants, *self.scalars(first[0], *rates))


def _step(
    params: list[Tensor],
    grads: list[Tensor],
    first: list[Tensor],
    second: list[Tensor],
    waiting: list[Tensor],
    constants: list[float],
    size: Tensor,
    decay: Tensor,
) -> None:
    beta1, beta2, eps = constants
    for i, (param, m, v) in enumerate(zip(params, first, second, strict=True)):
        grad = grads[i] + waiting[i] if waiting else grads[i].to(m.dtype)
        update = m.lerp_(grad, 1 - beta1) / (v.lerp_(grad.square(), 1 - beta2).sqrt() + eps)
        param.sub_(size * update + decay * param * (update * param > 0))
    for total in waiting:
        total.zero_()
