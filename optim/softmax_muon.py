"""Softmax Muon: Muon for the unembedding, with the step measured by the KL divergence between predictions."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, Optimizer, State, zeros
from .limits import OptimError
from .newton_schulz import inverse_root
from .products import gram, product

ROUNDED_ROOT_FROM = 0.05  # the damping from which K's root spans so little that it can be applied in half precision


class SoftmaxMuon(Optimizer):
    """https://steepishdescent.com/2026/02/21/softmax-muon/. For W of n tokens by d, and X, Muon's look-ahead:

        P = (1 − mix) Q + mix / n       Q ∝ (running mean of what `observe` was given) ^ power
        B = C diag(1/P) C X             C subtracts the mean over the vocabulary
        K = Xᵀ B                        d × d, damped
        W ← (1 − ηλ)W − η B K^(−½) / √d

    D = B K^(−½) has DᵀHD = I for H = diag(P) − PPᵀ. So for an input of unit root mean square, a step changes the
    prediction by a KL divergence of about η²/2, whatever n and d are.

    K is formed from operands in `dtype`, by default the precision of the state.
    With `process_group`, each rank holds the rows from its `first_row` on, and `observe` and `step` are collective.
    """

    process_group: dist.ProcessGroup | None = None
    first_row = 0

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.045,
        *,
        momentum: float = 0.8,
        nesterov: bool = True,
        weight_decay: float = 0.0,
        mix: float = 0.5,
        power: float = 1.0,
        probability_beta: float = 0.9,
        damping: float = 1e-4,
        iterations: int = 6,
        dtype: torch.dtype | None = None,
        process_group: dist.ProcessGroup | None = None,
        first_row: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "weight_decay": weight_decay,
            "mix": mix,
            "power": power,
            "probability_beta": probability_beta,
            "damping": damping,
            "iterations": iterations,
            "dtype": dtype,
        }
        super().__init__(params, defaults)
        self.process_group, self.first_row = process_group, first_row

    def initial_state(self, param: Tensor, group: Group) -> State:
        return {"vocabulary": 0, "momentum": zeros(param, *param.shape), "probabilities": zeros(param, len(param))}

    @torch.no_grad()
    def observe(self, probabilities: Tensor) -> None:
        """Adds a distribution over the vocabulary to P's running mean: mean predictions, or token counts.

        It need not be normalized. Rows of the weight beyond its length are padding, and never move.
        """
        for group in self.param_groups:
            for param in group["params"]:
                too_long = self.process_group is None and probabilities.numel() > len(param)
                if probabilities.ndim != 1 or not len(probabilities) or too_long:
                    raise OptimError(
                        f"observe takes a vector of 1 to {len(param)} probabilities, one for each token, "
                        f"not a tensor of shape {tuple(probabilities.shape)}"
                    )
                state = self.state_of(param, group)
                seen = self._summed(probabilities.to(state["probabilities"], copy=True))
                total = seen.sum()
                weight = total.sign() * (1 - group["probability_beta"])  # all zeros say nothing
                mine = seen[self.first_row :][: len(param)] / total.clamp_min(1e-30)
                state["vocabulary"] = len(seen)
                state["probabilities"][: len(mine)].lerp_(mine, weight)

    def update(self, group: Group, params: list[Tensor]) -> None:
        for param in params:
            state = self.state_of(param, group)
            if not state["vocabulary"]:
                raise OptimError("SoftmaxMuon has no distribution yet: call observe(probabilities) before step()")
            self._update(group, param, state)

    def _update(self, group: Group, param: Tensor, state: State) -> None:
        assert param.grad is not None
        n, width, lr = state["vocabulary"], param.shape[1], float(group["lr"])
        real = slice(max(0, n - self.first_row))
        weight, momentum = param.detach()[real], state["momentum"][real]
        grad = param.grad[real].to(momentum.dtype)
        momentum.lerp_(grad, 1 - group["momentum"])
        y = grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum.clone()
        q = state["probabilities"][real].pow(group["power"])
        column_sums, mass = self._summed(torch.cat([y.sum(0), q.sum()[None]])).split([width, 1])

        p = q * ((1 - group["mix"]) / mass.clamp_min(1e-30)) + group["mix"] / n
        scale = p.clamp_min_(1e-12).rsqrt_()[:, None]
        y.sub_(column_sums / n).mul_(scale)  # Y = diag(P)^(−½) C X, so that K = YᵀY
        # K is summed from slabs of rows, which keeps more cores busy than one product with so small a result.
        # It is never rounded to half precision, which would bury its small eigenvalues.
        slabs, rounded = math.gcd(len(y), 2 if y.is_cpu else 8), y.to(group["dtype"] or y.dtype)
        k = gram(rounded.reshape(slabs, len(y) // slabs, width), 1, y.dtype)
        root = _damped_inverse_root(self._summed(k.sum(0, keepdim=True)), group["damping"], group["iterations"])
        operand = rounded if group["damping"] >= ROUNDED_ROOT_FROM else y
        y = product(operand[None], root.to(operand.dtype))[0].to(y.dtype)  # D = C diag(P)^(−½) Y K^(−½)
        scale *= lr / width**0.5
        if group["weight_decay"]:
            weight.mul_(1 - lr * group["weight_decay"])
        weight.addcmul_(y, scale, value=-1).add_(self._summed(scale.T @ y) / n)

    def _summed(self, tensor: Tensor) -> Tensor:
        if self.process_group is not None:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor


def _damped_inverse_root(k: Tensor, damping: float, iterations: int) -> Tensor:
    diagonal = k.diagonal(dim1=1, dim2=2)
    mean = diagonal.mean().clamp_min_(1e-30)
    k /= mean
    # Rounding leaves a singular K with slightly negative eigenvalues, on which the iteration would diverge.
    diagonal += (16 * torch.finfo(k.dtype).eps * k.norm()).clamp_min_(max(damping, 1e-30))
    # On CUDA a program may have switched fp32 products to TF32, which is too coarse for this.
    return inverse_root(k.double() if k.is_cuda else k, iterations).to(k.dtype).mul_(mean.rsqrt_())
