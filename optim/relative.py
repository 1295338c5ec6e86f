"""Rules that size a matrix's step by the matrix itself, from entry 46 of modded-nanogpt's optimizer track.

https://github.com/KellerJordan/modded-nanogpt/tree/master/records/track_3_optimization

W moves by −ηU. Both are [..., outputs, inputs], and each matrix is treated by itself.
"""

import torch
from torch import Tensor

from .base import Group

LEAST_NORM = 1e-8


def inner(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((-2, -1), keepdim=True)


def norm(x: Tensor, dim: int | tuple[int, int] = (-2, -1)) -> Tensor:
    return torch.linalg.vector_norm(x, dim=dim, keepdim=True).clamp_min(LEAST_NORM)


def damp_outward(update: Tensor, weight: Tensor, kept: float) -> Tensor:
    """U − (1 − kept) min(c, 0) W, where cW is U's component along W."""
    along = inner(update, weight) / inner(weight, weight).clamp_min(1e-12)
    return update.addcmul(along.clamp_max(0), weight, value=kept - 1)


def floor_rows(update: Tensor, weight: Tensor, ratio: float) -> Tensor:
    """Each row of U, lengthened if need be to `ratio` times that row of W."""
    return update * (ratio * norm(weight, -1) / norm(update, -1)).clamp_min(1)


def pinned(moved: Tensor, update: Tensor, weight: Tensor, lr: Tensor) -> Tensor:
    """`moved`, at the norm ‖W‖ − η⟨U, W⟩/‖W‖. So the part of a step that is across W only turns it."""
    before = norm(weight)
    radius = (before - lr * inner(update, weight) / before).clamp_min(LEAST_NORM)
    return moved * (radius / norm(moved))


def is_relative(group: Group) -> bool:
    return group["outward"] != 1 or group["row_floor"] > 0 or group["pin_radius"]


def relative_step(group: Group, param: Tensor, update: Tensor, lr: Tensor) -> None:
    """The group's rules, in the order above. Weight decay comes last, since pinning would undo it."""
    weight = param.to(update.dtype)
    if group["outward"] != 1:
        update = damp_outward(update, weight, group["outward"])
    if group["row_floor"]:
        update = floor_rows(update, weight, group["row_floor"])
    moved = weight - lr * update
    if group["pin_radius"]:
        moved = pinned(moved, update, weight, lr)
    if decay := group["weight_decay"]:
        rate = lr * lr if group["squared_decay"] else lr
        moved *= 1 - rate * decay * (update * weight > 0 if group["cautious"] else 1)
    param.copy_(moved)
