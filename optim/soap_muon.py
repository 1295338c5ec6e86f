"""SOAP-Muon: Muon's momentum, whitened in SOAP's eigenbasis before it is orthogonalized."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, State, zeros
from .factors import FactoredOptimizer, by_side, interval, product_dtype, sandwich
from .limits import check_limits
from .muon import Muon
from .newton_schulz import gram_norm
from .relative import inner, norm
from .stacked import Stack

TINY = 1e-20
EARLY_GATE = 0.45, 0.85  # the least and the most, until `gate_fade`
LEAST_AGREEMENT = 0.2  # the cosine at which the gate closes
RESTRAINT_FLOOR = 0.01  # so that directions that no gradient has had do not take the whole step


class SOAPMuon(Muon, FactoredOptimizer):
    """As in entry 46 of modded-nanogpt's optimizer track. It takes all of Muon's settings, and replaces Muon's X by S:

        X′ = Q_Lᵀ X Q_R,  V ← β₂V + (1 − β₂)X′²
        S = Q_L [X′ / max(√V, ε)] Q_Rᵀ

    Q_L and Q_R are SOAP's. The first step has none yet, and is plain Muon. With `gate`, S is `gated`, within bounds
    that follow each group's "progress" through the run. With `exact`, only Newton-Schulz runs in `dtype`.

    Orthogonalizing S gives every direction the same step, however steep. With `restraint`, the step is then
    `restrained` in the steep ones, which is not part of that entry.
    """

    transposable = False
    follows_progress = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        *,
        beta2: float = 0.9,
        factor_beta: float | None = None,
        eps: float = 1e-14,
        restraint: float = 0.0,
        refresh_every: int = 1,
        refresh_long_every: int | None = None,
        refresh: str = "power",
        refresh_ramp: bool = False,
        one_sided: bool = False,
        max_side: int = 4096,
        exact: bool = False,
        gate: bool = False,
        gate_fade: float = 0.5,
        gate_free: float = 0.6,
        **muon: Any,
    ) -> None:
        super().__init__(params, lr, **muon)
        self.defaults |= {
            "beta2": beta2,
            "factor_beta": factor_beta,
            "eps": eps,
            "restraint": restraint,
            "refresh_every": refresh_every,
            "refresh_long_every": refresh_long_every,
            "refresh": refresh,
            "refresh_ramp": refresh_ramp,
            "one_sided": one_sided,
            "max_side": max_side,
            "exact": exact,
            "gate": gate,
            "gate_fade": gate_fade,
            "gate_free": gate_free,
            "progress": 0.0,
        }
        for group in self.param_groups:
            group.update(self.defaults | group)
            check_limits(group)

    @property
    def warmup_steps(self) -> int:
        """Enough to take every code path, of which the refresh comes last."""
        return self.defaults["refresh_every"] + 1

    def initial_state(self, param: Tensor, group: Group) -> State:
        own = {"rotated_variance": zeros(param, *param.shape), **self.factor_state(param, group, "basis")}
        return super().initial_state(param, group) | own

    def update_stack(self, group: Group, stack: Stack) -> None:
        step = stack.count_step() - 1
        lr, beta, *bounds = self.scalars(stack.params[0], group["lr"], group["momentum"], *gate_bounds(group))
        if step:
            self.accelerate(self._move_whitened)(group, stack, stack.grads, lr, beta, *bounds)
        else:
            self.accumulate(group, stack, stack.grads)
            self._move(group, stack, stack.grads, lr, beta)
        for side in by_side(stack.state, "basis"):
            long_every = stack.shape[side] > stack.shape[1 - side] and group["refresh_long_every"]
            if step % interval(group, long_every or group["refresh_every"], step) == 0:
                method = group["refresh"] if step else "eigh"
                self.refresh_basis(stack.state, side, method, stack.state["rotated_variance"])

    def _move_whitened(
        self, group: Group, stack: Stack, grads: list[Tensor], lr: Tensor, beta: Tensor, least: Tensor, most: Tensor
    ) -> None:
        grad, dtype = self.accumulate(group, stack, grads), product_dtype(group, stack)
        bases = {side: basis.to(dtype) for side, basis in by_side(stack.state, "basis").items()}

        def rotated(x: Tensor) -> Tensor:
            return sandwich(x.to(dtype), bases, transpose=True).to(stack.dtype)

        # The gate and the polar factor do not depend on the basis, so both are found before rotating back.
        plain = rotated(self.direction(group, stack, grad, beta))
        variance = stack.state["rotated_variance"].lerp_(plain.square(), 1 - group["beta2"])
        # Below TINY, a square underflows: the root would be 0 under a numerator that is not.
        whitened = plain / variance.sqrt().clamp_min_(max(group["eps"], TINY))
        if group["gate"]:
            whitened = gated(plain, whitened, rotated(grad), least, most)
        update = self.polar(group, stack, whitened)
        if group["restraint"]:
            update = restrained(update.to(stack.dtype), variance, group["restraint"])
        self.move_along(group, stack, sandwich(update.to(dtype), bases), lr)


def restrained(update: Tensor, variance: Tensor, power: float) -> Tensor:
    """Uᵢⱼ (rᵢcⱼ)^−power, at U's norm. r and c are V's row and column means over its mean, plus `RESTRAINT_FLOOR`."""
    mean = variance.mean((1, 2), keepdim=True).clamp_min(torch.finfo(variance.dtype).tiny)
    rows, columns = ((variance.mean(dim, keepdim=True) / mean + RESTRAINT_FLOOR).pow(-power) for dim in (2, 1))
    scaled = update * rows * columns
    return scaled * (norm(update) / norm(scaled))


def gate_bounds(group: Group) -> tuple[float, float]:
    """`EARLY_GATE`, whose lower bound falls to 0 from `gate_fade` to `gate_free`. From then on, 0 and 1."""
    progress, fade, free = group["progress"], group["gate_fade"], group["gate_free"]
    if progress >= free:
        return 0.0, 1.0
    return EARLY_GATE[0] * (1.0 if progress <= fade else (free - progress) / (free - fade)), EARLY_GATE[1]


def gated(plain: Tensor, whitened: Tensor, grad: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """X + g(S − X), with S at X's size, for each matrix. A stale basis turns S from X and from G, which lowers g:

    g = clip((cos(S, X) − 0.2) / 0.8) · clip(cos(S, G) / cos(X, G))        each clip is to [0, 1]
    """
    x, s, g = (t / inner(t, t).sqrt().clamp_min(TINY) for t in (plain, whitened, grad))
    agreement = (inner(s, x) - LEAST_AGREEMENT) / (1 - LEAST_AGREEMENT)
    descent = inner(s, g) / inner(x, g).clamp_min(1e-8)
    gate = torch.clamp(agreement.clamp(0, 1) * descent.clamp(0, 1), least, most)
    return plain.lerp(whitened * (gram_norm(plain) / gram_norm(whitened).clamp_min(TINY)), gate)
