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

    With `lazy`, only the rows that have a gradient take part, as after a sampled softmax. The others keep their weights
    and momenta, and the outer C, which changes no prediction, is left out. A CPU then works on those rows alone.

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
        lazy: bool = False,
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
            "lazy": lazy,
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
        assert param.grad is not None
        n = state["vocabulary"]
        whole = param.detach(), param.grad, state["momentum"], state["probabilities"]
        weight, grad, momentum, seen = held = [tensor[: max(0, n - self.first_row)] for tensor in whole]
        if not (group["lazy"] and param.is_cpu):  # a GPU's host would have to wait to learn how many rows there are
            self._move(group, n, seen, *held)
            return
        rows = _touched(grad).nonzero()[:, 0]
        some = [tensor.index_select(0, rows) for tensor in held]
        self._move(group, n, seen, *some)
        weight.index_copy_(0, rows, some[0])
        momentum.index_copy_(0, rows, some[2])

    def _move(self, group: Group, n: int, all_seen: Tensor, weight: Tensor, *rows: Tensor) -> None:
        """Four pieces of arithmetic, with a sum over the ranks between each and the next."""
        fast, summed = self.accelerate, self.collectives.sum
        y, q, live, sums = fast(_look_ahead)(group, all_seen, *rows)
        y, scale, k = fast(_whiten)(group, n, y, q, live, summed(sums))
        shift = fast(_descend)(group, weight, y, scale, summed(k), *self.scalars(weight, group["lr"]))
        if not group["lazy"]:
            weight.add_(summed(shift) / n)


def _touched(grad: Tensor) -> Tensor:
    return torch.linalg.vector_norm(grad, dim=1, keepdim=True) != 0


def _look_ahead(group: Group, all_seen: Tensor, grad: Tensor, momentum: Tensor, seen: Tensor) -> tuple[Tensor, ...]:
    """X; Q before it is normalized; 1 for each row that takes part; and the sums of their columns."""
    grad = grad.to(momentum.dtype)
    live = _touched(grad).to(grad.dtype) if group["lazy"] else torch.ones_like(seen)[:, None]
    momentum.lerp_(grad, (1 - group["momentum"]) * (live if group["lazy"] else 1))
    x = grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum.clone()
    columns = (x.mul_(live) if group["lazy"] else x).sum(0)
    totals = torch.stack([all_seen.pow(group["power"]).sum(), live.sum()])
    return x, seen.pow(group["power"]), live, torch.cat([columns, totals])


def _whiten(group: Group, n: int, x: Tensor, q: Tensor, live: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Y = diag(P)^(−½) C X, that diagonal, and K = YᵀY."""
    p = q * ((1 - group["mix"]) / sums[-2].clamp_min(1e-30)) + group["mix"] / n
    scale = p.clamp_min_(1e-12).rsqrt_()[:, None] * live
    y = x.sub_(sums[:-2] / sums[-1].clamp_min(1)).mul_(scale)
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
        weight.mul_(1 - lr * group["weight_decay"] * (scale != 0))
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
