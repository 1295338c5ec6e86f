"""Adam for embedding tables, at a cost in proportion to the rows that a batch touched."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, Optimizer, State, zeros
from .limits import OptimError


class RowAdam(Optimizer):
    """One second moment for each row, and no momentum. For each row w that the gradient names, with g its sum:

        v ← β₂v + (1 − β₂) mean(g²)
        w ← w − η g / (√v + ε)

    Other rows, and their v, stay as they are. There is no bias correction, so a row's first step is its largest.
    Gradients must be sparse, as from `nn.Embedding(..., sparse=True)`.
    """

    def __init__(self, params: ParamsT, lr: float = 0.1, *, beta2: float = 0.8, eps: float = 1e-10) -> None:
        super().__init__(params, {"lr": lr, "beta2": beta2, "eps": eps})

    def initial_state(self, param: Tensor, group: Group) -> State:
        return {"variance": zeros(param, len(param))}

    def update(self, group: Group, params: list[Tensor]) -> None:
        for param in params:
            variance = self.state_of(param, group)["variance"]
            ids, values = rows_of(param.grad)
            values = values.to(variance.dtype)
            # One of the positions that name a row, whichever is written last, collects the gradients of them all.
            slots = torch.empty(len(param), dtype=ids.dtype, device=ids.device)
            collector = slots.scatter_(0, ids, torch.arange(len(ids), device=ids.device)).index_select(0, ids)
            summed = torch.zeros_like(values).index_add_(0, collector, values)
            power = torch.linalg.vector_norm(summed, dim=1).square_().div_(param.shape[1]).index_select(0, collector)
            moment = variance.index_select(0, ids).lerp_(power, 1 - group["beta2"])
            variance.scatter_(0, ids, moment)
            scale = -float(group["lr"]) / moment.sqrt_().add_(max(group["eps"], 1e-30))
            param.index_add_(0, ids, summed.mul_(scale[:, None]).to(param.dtype))


def rows_of(grad: Tensor | None) -> tuple[Tensor, Tensor]:
    """The row ids of a table's sparse gradient, which may repeat, and their values."""
    if grad is None or not grad.is_sparse or grad.sparse_dim() != 1:
        raise OptimError("RowAdam needs gradients that are sparse by row: use nn.Embedding(..., sparse=True), or AdamW")
    return grad._indices()[0], grad._values()
