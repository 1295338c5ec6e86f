"""Tries an optimizer from outside on two tiny parameters, and refuses one that the router could not serve rightly."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .choice import Choice, first_line
from .collectives import Collectives
from .groups import Treatment
from .route import Route

STEPS, SAVED_AT, SIDE = 12, 5, 8


def vet(choice: Choice, device: torch.device, sharded: bool) -> dict[str, Any]:
    """Returns the settings that its groups have."""
    closure = inspect.signature(choice.kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise choice.refusal("needs a closure, and a step here has one forward and backward pass")
    if hasattr(choice.kind, "eval"):
        raise choice.refusal(
            "has an evaluation mode, and here validation and checkpoints use the weights as they train"
        )
    try:
        with torch.random.fork_rng(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            settings = _route(choice, _weights(choice, device, "ab")).first_groups[0]
            together, resumed = (_train(choice, device, "ab", resume=resume) for resume in (False, True))
            slower = _train(choice, device, "ab", cooled=0.5)
            apart = [_train(choice, device, "ac")[0], _train(choice, device, "db")[1]] if sharded else together
    except Exception as error:  # a wrong argument, a missing closure or Hessian: each has its own class
        raise choice.refusal(f"fails on a small trial ({first_line(error)})") from None
    if not all(moved.isfinite().all() for moved in together):
        raise choice.refusal("gives weights that are not finite on a small trial")
    if not _alike(together, resumed):
        raise choice.refusal("keeps state outside `state` and `param_groups`, so a run could not resume exactly")
    if settings["lr"] and _alike(together, slower):
        raise choice.refusal("does not move the weights by its groups' `lr`, so it could follow no schedule")
    if not _alike(together, apart):
        raise choice.refusal("ties its parameters' updates together, so it cannot be sharded; one rank would work")
    return settings


def _alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, first, second))


def _normal(choice: Choice, device: torch.device, name: str, step: int) -> Tensor:
    shape = (SIDE,) if choice.role == "vector" else (SIDE, SIDE)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(100 * ord(name) + step))
    return values.to(device) * (4 if name in "ac" else 0.5)  # unlike each other, and large enough to be clipped


def _weights(choice: Choice, device: torch.device, names: str) -> dict[str, Tensor]:
    return {name: _normal(choice, device, name, -1) / 16 for name in names}


def _route(choice: Choice, weights: dict[str, Tensor]) -> Route:
    return Route(
        choice, {name: (w, Treatment(choice.role)) for name, w in weights.items()}, Collectives(), torch.float32
    )


def _train(choice: Choice, device: torch.device, names: str, resume: bool = False, cooled: float = 1.0) -> list[Tensor]:
    """How far each weight moves."""
    weights = _weights(choice, device, names)
    route = _route(choice, weights)
    for step in range(STEPS):
        if resume and step == SAVED_AT:
            saved, route = route.gather_state(), _route(choice, weights)
            route.load_state(route.read_state(saved))
        torch.manual_seed(step)  # as the trainer does
        for shard in route.shards:
            grad = _normal(choice, device, shard.name, step)
            shard.local.grad = grad.to_sparse(1) if route.exchange.sparse else grad
        if hasattr(route.optimizer, "observe"):
            route.optimizer.observe(torch.arange(SIDE, device=device))
        route.step(1.0 if step < SAVED_AT else cooled, lambda momentum: momentum)
    return [weights[name] - start for name, start in _weights(choice, device, names).items()]
