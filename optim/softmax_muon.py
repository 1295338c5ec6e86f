"""Softmax Muon: Muon for the unembedding, with the step measured by the KL divergence between predictions."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, Optimizer, State, zeros
from .collectives import Collectives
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

    row_wise = True  # it exchanges what else it needs itself
    collectives = Collectives()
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
        if process_group is not None:
            self.collectives, self.first_row = Collectives(process_group), first_row

    def initial_state(self, param: Tensor, group: Group) -> State:
        return {"vocabulary": 0, "momentum": zeros(param, *param.shape), "probabilities": zeros(param, len(param))}

    @torch.no_grad()
    def observe(self, probabilities: Tensor, ranks: dist.ProcessGroup | None = None) -> None:
        """Adds a distribution over the vocabulary to P's running mean: mean predictions, or token counts.

        It need not be normalized. Rows of the weight beyond its length are padding, and never move.
        Under DDP or FSDP2 every rank must have the same P, so this sums over `ranks`: by default, all of them.
        """
        peers = self.collectives
        if peers is SoftmaxMuon.collectives and dist.is_initialized():
            peers = Collectives(ranks or dist.group.WORLD)
        for group in self.param_groups:
            for param in group["params"]:
                too_long = self.collectives.size == 1 and probabilities.numel() > len(param)
                if probabilities.ndim != 1 or not len(probabilities) or too_long:
                    raise OptimError(
                        f"observe takes a vector of 1 to {len(param)} probabilities, one for each token, "
                        f"not a tensor of shape {tuple(probabilities.shape)}"
                    )
                state = self.state_of(param, group)
                seen = peers.sum(probabilities.to(state["probabilities"], copy=True))
                total = seen.sum()
                weight = total.sign() * (1 - group["probability_beta"])  # all zeros say nothing
                mine = seen[self.first_row :][: len(param)] / total.clamp_min(1e-30)
                state["vocabulary"] = len(seen)
                state["probabilities"][: len(mine)].lerp_(mine, weight)

    def update(self, group: Group, params: list[Tensor]) -> None:
        for param in params:
            state = self.state_of(param, group)
            if state["vocabulary"]:
                self._update(group, param, state)
            elif group["lr"]:  # torch.distributed.checkpoint makes the state by a step at a rate of 0
                raise OptimError("SoftmaxMuon has no distribution yet: call observe(probabilities) before step()")

    def _update(self, group: Group, param: Tensor, state: State) -> None:
        """Four pieces of arithmetic, with a sum over the ranks between each and the next."""
        assert param.grad is not None
        n, fast, summed = state["vocabulary"], self.accelerate, self.collectives.sum
        whole = param.detach(), param.grad, state["momentum"], state["probabilities"]
        weight, *tensors = (tensor[: max(0, n - self.first_row)] for tensor in whole)
        y, q, sums = fast(_look_ahead)(group, *tensors)
        y, scale, k = fast(_whiten)(group, n, y, q, summed(sums))
        shift = fast(_descend)(group, weight, y, scale, summed(k), *self.scalars(param, group["lr"]))
        weight.add_(summed(shift) / n)


def _look_ahead(group: Group, grad: Tensor, momentum: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """X, Q before it is normalized, and the sums of their columns."""
    grad = grad.to(momentum.dtype)
    momentum.lerp_(grad, 1 - group["momentum"])
    x = grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum.clone()
    q = probabilities.pow(group["power"])
    return x, q, torch.cat([x.sum(0), q.sum()[None]])


def _whiten(group: Group, n: int, x: Tensor, q: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Y = diag(P)^(−½) C X, that diagonal, and K = YᵀY."""
    p = q * ((1 - group["mix"]) / sums[-1:].clamp_min(1e-30)) + group["mix"] / n
    scale = p.clamp_min_(1e-12).rsqrt_()[:, None]
    y = x.sub_(sums[:-1] / n).mul_(scale)
    # K is summed from slabs of rows, which keeps more cores busy than one product with so small a result.
    # It is never rounded to half precision, which would bury its small eigenvalues.
    slabs = next(count for count in ((2, 1) if y.is_cpu else (8, 4, 2, 1)) if len(y) % count == 0)
    rounded = y.to(group["dtype"] or y.dtype)
    k = gram(rounded.reshape(slabs, len(y) // slabs, y.size(1)), 1, y.dtype).sum(0, keepdim=True)
    return rounded if group["damping"] >= ROUNDED_ROOT_FROM else y, scale, k


def _descend(group: Group, weight: Tensor, y: Tensor, scale: Tensor, k: Tensor, lr: Tensor) -> Tensor:
    """Steps along diag(P)^(−½) Y K^(−½). Returns the step's column sums, of which C would have taken the mean away."""
    root = _damped_inverse_root(k, group["damping"], group["iterations"])
    y = product(y[None], root.to(y.dtype))[0].to(k.dtype)
    scale = scale * (lr / weight.size(1) ** 0.5)
    if group["weight_decay"]:
        weight.mul_(1 - lr * group["weight_decay"])
    weight.addcmul_(y, scale, value=-1)
    return scale.T @ y


def _damped_inverse_root(k: Tensor, damping: float, iterations: int) -> Tensor:
    eye = torch.eye(k.size(1), dtype=k.dtype, device=k.device)
    mean = ((k * eye).sum() / len(eye)).clamp_min_(1e-30)
    k = k / mean
    # Rounding leaves a singular K with slightly negative eigenvalues, on which the iteration would diverge.
    k.addcmul_(eye, (16 * torch.finfo(k.dtype).eps * k.norm()).clamp_min_(max(damping, 1e-30)))
    # On CUDA a program may have switched fp32 products to TF32, which is too coarse for this.
    return inverse_root(k.double() if k.is_cuda else k, iterations).to(k.dtype).mul_(mean.rsqrt_())
