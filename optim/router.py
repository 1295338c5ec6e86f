"""Gives every parameter exactly one optimizer, by its role, and steps them all as one on any number of ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from .collectives import Collectives, wait
from .config import ROLES, OptimConfig, OptimError
from .factors import FactoredOptimizer
from .products import choose_kernel
from .route import Route, Wrapper
from .row_adam import by_rows, rows_of, sum_by_row
from .schedule import lr_factor, momentum_at
from .stacked import matrix_shape

DIMENSIONS = {"hidden": (2, 3), "head": (2,), "embedding": (2,), "ngram": (2,), "vector": (0, 1)}


class Router:
    """`parameters` maps each name to its parameter and role.

    Matrix products may use `dtype`, and gradients and weights travel in it.

    On several ranks, all start from the same weights and each one's gradients are its share of the whole: they are
    summed, not averaged. All ranks then make the same calls. Only `whole_weights` makes their weights exact and equal.
    """

    def __init__(
        self,
        parameters: Mapping[str, tuple[nn.Parameter, str]],
        config: OptimConfig,
        *,
        collectives: Collectives | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        config.check()
        _check_roles(parameters)
        self.config, self._collectives = config, collectives or Collectives()
        by_role = {role: {name: p for name, (p, its) in parameters.items() if its == role} for role in ROLES}
        self._all = [
            Route(role, params, config, self._collectives, dtype) for role, params in by_role.items() if params
        ]
        self.routes = {route.role: route.name for route in self._all}
        self._moving = moving = [route for route in self._all if route.settings["lr"]]
        self._squared_norm, self._scaled, self._reported = _squared_norm, _scaled, set[str]()
        self._device, self._dtype = next(iter(parameters.values()))[0].device, dtype
        # Enough steps to take every code path, of which SOAP's refresh comes last.
        self.warmup_steps = max([2] + [route.settings["refresh_every"] + 1 for route in moving if route.name == "soap"])

    def table(self) -> str:
        rows = [("role", "optimizer", "lr", "tensors", "parameters")]
        for route in self._all:
            size = sum(shard.param.numel() for shard in route.shards)
            lr = f"{route.settings['lr']:g}" if route.settings["lr"] else "frozen"
            rows.append((route.role, route.name, lr, str(len(route.shards)), f"{size:,}"))
        return "\n".join("{:<10} {:<13} {:>8} {:>8} {:>14}".format(*row) for row in rows)

    def accelerate(self, compile: bool, capture: Wrapper, choose: Callable[..., str] | None = None) -> None:
        """Compile the optimizers' arithmetic, and wrap it in `capture`. `choose` holds the trial of their kernel."""
        for route in self._moving:
            route.accelerate(partial(torch.compile, dynamic=False) if compile else lambda function: function, capture)
        self._squared_norm, self._scaled = capture(_squared_norm), capture(_scaled)
        matrices = [shard.param for route in self._moving if route.role == "hidden" for shard in route.shards]
        if choose and matrices and self._dtype.itemsize == 2:
            shape = sorted(matrix_shape(max(matrices, key=torch.numel)))
            choose_kernel(
                choose, (-(-len(matrices) // (4 * self._collectives.size)), *shape), self._device, self._dtype
            )

    def bytes_held(self) -> int:
        """By this rank's optimizer state and exchange buffers."""
        states = [value for route in self._all for state in route.optimizer.state.values() for value in state.values()]
        buffers = [buffer for route in self._all for buffer in route.exchange.buffers()]
        return sum(tensor.nbytes for tensor in states + buffers if isinstance(tensor, Tensor))

    @torch.no_grad()
    def fetch(self, rows: Mapping[str, Tensor]) -> None:
        """Call before each step's forward passes, with the rows that they read in each table, as ids on the host."""
        with record_function("communication"):
            for route in self._moving:
                route.exchange.fetch(rows)

    def observe(self, probabilities: Tensor) -> None:
        """Takes this rank's prediction mass over the vocabulary, for softmax Muon, once in each step."""
        for route in self._moving:
            if route.name == "softmax_muon":
                route.optimizer.observe(probabilities)

    @torch.no_grad()
    def step(self, step: int, steps: int, lr_scale: float = 1.0) -> None:
        """Takes step number `step`, from 0, of a run of `steps`, and clears the gradients.

        One role is updated while the next one's gradients, and the last one's weights, are on the way.
        """
        self._schedule(step, steps, lr_scale)
        with record_function("communication"):
            for route in self._moving:
                route.exchange.start_reduce()
        if self.config.clip:
            for route in self._moving:
                route.exchange.finish_reduce()
            self._clip()
        for route in self._moving:
            if not self.config.clip:
                route.exchange.finish_reduce()
            with record_function(f"optimizer {route.role}: {route.name}"):
                route.optimizer.step()
            route.exchange.start_gather()
        for route in self._all:
            route.exchange.finish_gather()
            route.clear_gradients()

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Inside this, every rank has every weight exactly as its owner has it. Training goes on as if it had not."""
        wait([work for r in self._moving for shard in r.shards for work in self._collectives.broadcast(shard.weights)])
        yield
        for route in self._moving:
            route.exchange.round()

    def _schedule(self, step: int, steps: int, lr_scale: float) -> None:
        factor = lr_factor(self.config.schedule, step, steps) * lr_scale
        for route in self._all:
            route.group["lr"] = route.settings["lr"] * factor
            if route.name == "muon":
                route.group["momentum"] = momentum_at(self.config.schedule, route.settings["momentum"], step, steps)

    def _clip(self) -> None:
        owned = [shard.local for route in self._moving for shard in route.shards if shard.local.grad is not None]
        grads = [cast(Tensor, piece.grad) for piece in owned]
        squares = self._collectives.sum(self._squared_norm(grads, self._device))
        for piece, grad in zip(owned, self._scaled(grads, squares, self.config.clip), strict=True):
            piece.grad = grad

    def notices(self) -> list[str]:
        """What has happened since the last call that belongs in the run's log. The counts cover all ranks."""
        lines = [
            f"{route.name} on {route.role}: {count} failed refreshes so far, each leaving the last result in use"
            for route in self._moving
            if isinstance(route.optimizer, FactoredOptimizer)
            and (count := int(self._collectives.sum(torch.tensor(int(route.optimizer.failures)))))
        ]
        lines = [line for line in lines if line not in self._reported]
        self._reported.update(lines)
        return lines

    def reset(self) -> None:
        """Forgets every step taken and any gradient. The weights are the caller's to restore."""
        for route in self._all:
            route.reset()
            route.clear_gradients()

    def state_dict(self) -> dict[str, Tensor]:
        """All state, keyed "<parameter name>/<state key>" and the same for any world size. Empty except on rank 0."""
        return {key: value for route in self._all for key, value in route.gather_state().items()}

    def load_state_dict(self, flat: Mapping[str, Tensor]) -> None:
        """After the weights are loaded, every rank is given all that `state_dict` returned, and keeps its part."""
        for route in self._all:
            route.check_state(flat)
        for route in self._all:
            route.load_state(flat)
            route.exchange.round()


def _squared_norm(grads: list[Tensor], device: torch.device) -> Tensor:
    squares = torch.zeros((), device=device)
    for grad in grads:
        squares += torch.linalg.vector_norm(
            sum_by_row(*rows_of(grad), len(grad))[1] if grad.is_sparse else grad
        ).square()
    return squares


def _scaled(grads: list[Tensor], squares: Tensor, most: float) -> list[Tensor]:
    """Two tables whose rows are added together can share the memory of their sparse gradients, so those are copied."""
    scale = (most / (squares.sqrt() + 1e-6)).clamp_max(1.0)
    return [by_rows(rows_of(g)[0], g._values() * scale, g.shape) if g.is_sparse else g.mul_(scale) for g in grads]


def _check_roles(parameters: Mapping[str, tuple[nn.Parameter, str]]) -> None:
    if not parameters:
        raise OptimError("the router was given no parameters")
    heads = [name for name, (_, role) in parameters.items() if role == "head"]
    if len(heads) > 1:
        raise OptimError(f"{' and '.join(heads)} have the role head, which only one parameter may have")
    names: dict[int, str] = {}
    for name, (param, role) in parameters.items():
        if role not in ROLES:
            raise OptimError(f"{name} has the role {role!r}, which has no optimizer: use one of {', '.join(ROLES)}")
        if (param.squeeze() if role == "vector" else param).ndim not in DIMENSIONS[role]:
            allowed = " or ".join(map(str, DIMENSIONS[role]))
            raise OptimError(f"{name} has shape {tuple(param.shape)}, but a {role} parameter has {allowed} dimensions")
        if names.setdefault(id(param), name) != name:
            raise OptimError(f"{name} and {names[id(param)]} are one parameter: list it once, under one role")
