"""Adam for embedding tables, at a cost in proportion to the rows that a batch touched."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, Optimizer, State, zeros
from .limits import OptimError

Sums = tuple[Tensor, Tensor, Tensor, Tensor]  # row ids, the sum of each one's values, its norm, and the norm of all


class RowAdam(Optimizer):
    """One second moment for each row, and no momentum. For each row w that the gradient names, with g its sum:

        v ← β₂v + (1 − β₂) mean(g²)
        w ← w − η g / (√v + ε)

    Other rows, and their v, stay as they are. There is no bias correction, so a row's first step is its largest.
    Gradients must be sparse, as from `nn.Embedding(..., sparse=True)`.

    Record 92 of modded-nanogpt adds two things. With `decay_idle`, v first decays for the steps that the row missed,
    and η is multiplied by √(1 − β₂ᵗ). `weight_decay` λ also takes ηλw from the entries where g and w agree in sign.
    """

    row_wise = takes_sparse = True
    compiles = False  # every new number of rows would compile again

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        *,
        beta2: float = 0.8,
        eps: float = 1e-10,
        decay_idle: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "beta2": beta2, "eps": eps, "decay_idle": decay_idle, "weight_decay": weight_decay}
        )

    def initial_state(self, param: Tensor, group: Group) -> State:
        idle = {"step": 0, "touched": zeros(param, len(param))} if group["decay_idle"] else {}  # each row's last step
        return {"variance": zeros(param, len(param))} | idle

    def update(self, group: Group, params: list[Tensor]) -> None:
        for param in params:
            state = self.state_of(param, group)
            # torch.distributed.checkpoint makes the state by a step on dense zeros, at a rate of 0.
            if group["lr"] or cast(Tensor, param.grad).is_sparse:
                if group["decay_idle"]:
                    state["step"] += 1
                numbers = self.scalars(param, group["lr"], *([state["step"]] if group["decay_idle"] else []))
                arguments = group, param, state["variance"], state.get("touched"), *rows_of(param.grad), *numbers
                self.gradient_norms[param] = self.accelerate(_move)(*arguments)

    @property
    def gradient_norms(self) -> dict[Tensor, Tensor]:
        """Each table's from its last step, which spares the diagnostics summing its gradient again."""
        return vars(self).setdefault("_gradient_norms", {})  # not part of what is copied or pickled


def _move(
    group: Group,
    table: Tensor,
    variance: Tensor,
    touched: Tensor | None,
    ids: Tensor,
    values: Tensor,
    lr: Tensor,
    step: Any = None,
) -> Tensor:
    ids, sums, norms, whole = sum_by_row(ids, values.to(variance.dtype), len(table))
    moment, beta2, rate = variance.index_select(0, ids), group["beta2"], lr
    if touched is not None:
        decay = torch.full_like(step, beta2)  # made on the device, where a CUDA graph can record it
        moment *= decay ** (step - 1 - touched.index_select(0, ids))
        touched.scatter_(0, ids, step.expand_as(moment))
        rate = lr * (1 - decay**step).sqrt()
    variance.scatter_(0, ids, moment.lerp_(norms.square_().div_(table.shape[1]), 1 - beta2))
    change = sums.mul_((-rate / moment.sqrt_().add_(max(group["eps"], 1e-30)))[:, None])
    if group["weight_decay"]:
        rows = table.index_select(0, ids)
        change.addcmul_(rows.masked_fill_(change * rows >= 0, 0), lr, value=-group["weight_decay"])
    table.index_add_(0, ids, change.to(table.dtype))
    return whole


def sum_by_row(ids: Tensor, values: Tensor, rows: int) -> Sums:
    return sum_by_sorting(ids, values) if ids.is_cpu else sum_in_place(ids, values, rows)


def sum_by_sorting(ids: Tensor, values: Tensor) -> Sums:
    """With distinct ids. Counting them would make a GPU's host wait."""
    ids, order = ids.sort(stable=True)
    ids, counts = ids.unique_consecutive(return_counts=True)
    sums = F.embedding_bag(order, values, counts.cumsum(0).sub_(counts), mode="sum")
    norms = torch.linalg.vector_norm(sums, dim=1)
    return ids, sums, norms, torch.linalg.vector_norm(norms)


def sum_in_place(ids: Tensor, values: Tensor, rows: int) -> Sums:
    """With repeats left in: one position of an id gets its sum, the others zeros, and all of them its norm."""
    slots = ids.new_empty(rows).scatter_(0, ids, torch.arange(len(ids), device=ids.device))  # any writer may win
    collector = slots.index_select(0, ids)
    sums = torch.zeros_like(values).index_add_(0, collector, values)
    norms = torch.linalg.vector_norm(sums, dim=1)
    return ids, sums, norms.index_select(0, collector), torch.linalg.vector_norm(norms)


def sparse_norm(grad: Tensor) -> Tensor:
    ids, values = rows_of(grad)
    return sum_by_row(ids, values.to(torch.promote_types(values.dtype, torch.float32)), len(grad))[3]


def by_rows(ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """A sparse gradient, on the memory of `ids` and `values`. Checking them would wait for the device."""
    return torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False)


def rows_of(grad: Tensor | None) -> tuple[Tensor, Tensor]:
    """The row ids of a table's sparse gradient, which may repeat, and their values."""
    if grad is None or not grad.is_sparse or grad.sparse_dim() != 1:
        raise OptimError("RowAdam needs gradients that are sparse by row: use nn.Embedding(..., sparse=True), or AdamW")
    return grad._indices()[0], grad._values()
