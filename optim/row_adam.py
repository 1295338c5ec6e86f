"""Adam for embedding tables, at a cost in proportion to the rows that a batch touched."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, Optimizer, State, zeros
from .limits import OptimError

Moments = tuple[Tensor, Tensor]  # a gradient's row ids, which may repeat, and each one's mean(g²)


class RowAdam(Optimizer):
    """One second moment for each row, and no momentum. For each row w that the gradient names, with g its sum:

        v ← β₂v + (1 − β₂) mean(g²)
        w ← w − η g / (√v + ε)

    Other rows, and their v, stay as they are. There is no bias correction, so a row's first step is its largest.
    Gradients must be sparse, as from `nn.Embedding(..., sparse=True)`.
    """

    row_wise = takes_sparse = True
    compiles = False  # every new number of rows would compile again

    def __init__(self, params: ParamsT, lr: float = 0.1, *, beta2: float = 0.8, eps: float = 1e-10) -> None:
        super().__init__(params, {"lr": lr, "beta2": beta2, "eps": eps})

    def initial_state(self, param: Tensor, group: Group) -> State:
        return {"variance": zeros(param, len(param))}

    def update(self, group: Group, params: list[Tensor]) -> None:
        for param in params:
            variance = self.state_of(param, group)["variance"]
            # torch.distributed.checkpoint makes the state by a step on dense zeros, at a rate of 0.
            if group["lr"] or cast(Tensor, param.grad).is_sparse:
                arguments = group, param, variance, *rows_of(param.grad), *self.scalars(param, group["lr"])
                self.row_moments[param] = self.accelerate(_move)(*arguments)

    @property
    def row_moments(self) -> dict[Tensor, Moments]:
        """Each table's from its last step, which spares the diagnostics summing its gradient again."""
        return vars(self).setdefault("_row_moments", {})  # not part of what is copied or pickled


def _move(group: Group, table: Tensor, variance: Tensor, ids: Tensor, values: Tensor, lr: Tensor) -> Moments:
    ids, sums, norms = sum_by_row(ids, values.to(variance.dtype), len(table))
    moment = variance.index_select(0, ids).lerp_(norms.square_().div_(table.shape[1]), 1 - group["beta2"])
    variance.scatter_(0, ids, moment)
    scale = -lr / moment.sqrt_().add_(max(group["eps"], 1e-30))
    table.index_add_(0, ids, sums.mul_(scale[:, None]).to(table.dtype))
    return ids, norms


def sum_by_row(ids: Tensor, values: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    return sum_by_sorting(ids, values) if ids.is_cpu else sum_in_place(ids, values, rows)


def sum_by_sorting(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct ids, the sum of each one's values, and its norm. Counting them would make a GPU's host wait."""
    ids, order = ids.sort(stable=True)
    ids, counts = ids.unique_consecutive(return_counts=True)
    sums = F.embedding_bag(order, values, counts.cumsum(0).sub_(counts), mode="sum")
    return ids, sums, torch.linalg.vector_norm(sums, dim=1)


def sum_in_place(ids: Tensor, values: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same with repeats left in: one position of an id gets its sum, the others zeros, and all of them its norm."""
    slots = ids.new_empty(rows).scatter_(0, ids, torch.arange(len(ids), device=ids.device))  # any writer may win
    collector = slots.index_select(0, ids)
    sums = torch.zeros_like(values).index_add_(0, collector, values)
    return ids, sums, torch.linalg.vector_norm(sums, dim=1).index_select(0, collector)


def by_rows(ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """A sparse gradient, on the memory of `ids` and `values`. Checking them would wait for the device."""
    return torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False)


def rows_of(grad: Tensor | None) -> tuple[Tensor, Tensor]:
    """The row ids of a table's sparse gradient, which may repeat, and their values."""
    if grad is None or not grad.is_sparse or grad.sparse_dim() != 1:
        raise OptimError("RowAdam needs gradients that are sparse by row: use nn.Embedding(..., sparse=True), or AdamW")
    return grad._indices()[0], grad._values()
