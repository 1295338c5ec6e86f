"""Steps for parameters that FSDP2 or tensor parallelism has sharded. A matrix optimizer needs each one whole."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module takes a second to import


def step_sharded(optimizer: Any, group: dict[str, Any], param: Any) -> None:
    """Every rank gathers the parameter, its gradient and its state, takes the same step, and keeps its own shards."""
    whole, state = param.full_tensor().contiguous(), optimizer.state[param]
    whole.grad = param.grad.full_tensor().to(whole.dtype).contiguous()
    optimizer.state[whole] = {key: value.full_tensor() if is_sharded(value) else value for key, value in state.items()}
    try:
        optimizer.update(group | {"params": [whole if each is param else each for each in group["params"]]}, [whole])
    finally:
        stepped = optimizer.state.pop(whole)
    param.copy_(shard(whole, param))
    state |= {key: shard(value, param) if getattr(value, "ndim", 0) > 1 else value for key, value in stepped.items()}


def shard(whole: Tensor, param: Any) -> Tensor:
    """This rank's part of `whole`, cut as `param` is or, if of another shape, by rows. Nothing is sent."""
    dtensor = torch.distributed.tensor
    by_rows = [place if place.is_replicate() else dtensor.Shard(0) for place in param.placements]
    places = param.placements if whole.shape == param.shape else by_rows
    return dtensor.distribute_tensor(whole, param.device_mesh, places, src_data_rank=None).clone()
