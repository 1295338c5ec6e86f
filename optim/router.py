"""Gives every parameter exactly one optimizer, by its role, and steps them all as one on any number of ranks."""

from collections.abc import Mapping
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from .config import ROLES, OptimConfig, OptimError
from .factors import FactoredOptimizer
from .products import kernel_fault, uses_kernel
from .route import Route
from .schedule import lr_factor, momentum_at
from .sharding import Bundle, Ranks, wait

DIMENSIONS = {"hidden": (2, 3), "head": (2,), "embedding": (2,), "ngram": (2,), "vector": (0, 1)}


class Router:
    """`parameters` maps each name to its parameter and role.

    Matrix products may use `dtype`.

    With a `group`, every rank starts from the same weights and its gradients are its share of the whole: they are
    summed, not averaged. `step` and `state_dict` are then collective.
    """

    def __init__(
        self,
        parameters: Mapping[str, tuple[nn.Parameter, str]],
        config: OptimConfig,
        *,
        group: dist.ProcessGroup | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        config.check()
        _check_roles(parameters)
        self.config, self._ranks = config, Ranks(group)
        by_role = {role: {name: p for name, (p, its) in parameters.items() if its == role} for role in ROLES}
        self._all = [Route(role, params, config, self._ranks, dtype) for role, params in by_role.items() if params]
        self.routes = {route.role: route.name for route in self._all}
        moving = [route for route in self._all if route.settings["lr"]]
        self._dense = [route for route in moving if route.name != "row_adam"]
        self._sparse = [route for route in moving if route.name == "row_adam"]
        self._bundle = Bundle([shard for route in self._dense for shard in route.shards], self._ranks)
        self._alone = {route: [shard for shard in route.shards if shard not in self._bundle.shards] for route in moving}
        self._observer = next((route for route in moving if route.name == "softmax_muon"), None)
        self._observed: Tensor | None = None
        self._failures: dict[str, Tensor] = {}
        self._vocabulary, self._reported = 0, set[str]()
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

    def observe(self, probabilities: Tensor) -> None:
        """Takes this rank's prediction mass over the vocabulary, for softmax Muon. Calls within a step add up."""
        if self._observer is not None:
            seen = probabilities.detach()
            self._observed = seen.clone() if self._observed is None else self._observed + seen

    @torch.no_grad()
    def step(self, step: int, steps: int, lr_scale: float = 1.0) -> None:
        """Takes step number `step`, from 0, of a run of `steps`, and clears the gradients."""
        self._schedule(step, steps, lr_scale)
        if self._observer is not None:
            self._pass_on_observed(self._observer)
        # Packing sparse rows waits for the device, so unless clipping needs them first they go when all else is queued.
        phases = [self._dense + self._sparse] if self.config.clip else [self._dense, self._sparse]
        with record_function("communication"):
            bundled, gathers = self._bundle.start_reduce(), []
        for routes in phases:
            with record_function("communication"):
                reduces = [[each for shard in self._alone[route] for each in shard.start_reduce()] for route in routes]
            wait(bundled)
            if self.config.clip:
                wait([transfer for transfers in reduces for transfer in transfers])
                self._clip(routes)
            for route, transfers in zip(routes, reduces, strict=True):
                wait(transfers)
                with record_function(f"optimizer {route.role}: {route.name}"):
                    route.optimizer.step()
                gathers += [each for shard in self._alone[route] for each in shard.start_gather()]
        wait(gathers + self._bundle.start_gather())
        self._bundle.finish()
        for route, shards in self._alone.items():
            for shard in shards:
                shard.finish()
            if isinstance(route.optimizer, FactoredOptimizer):
                count = torch.zeros((), dtype=torch.int64, device=self._device) + route.optimizer.failures
                self._failures[route.role] = self._ranks.all_reduce(count)
        for route in self._all:
            route.clear_gradients()

    def _schedule(self, step: int, steps: int, lr_scale: float) -> None:
        factor = lr_factor(self.config.schedule, step, steps) * lr_scale
        for route in self._all:
            route.group["lr"] = route.settings["lr"] * factor
            if route.name == "muon":
                route.group["momentum"] = momentum_at(self.config.schedule, route.settings["momentum"], step, steps)

    def _pass_on_observed(self, head: Route) -> None:
        """`observe` is collective on the optimizer, so a rank that saw nothing in this step gives it zeros."""
        seen, self._observed = self._observed, None
        if not self._vocabulary:
            length = torch.tensor(0 if seen is None else seen.numel(), device=self._device)
            self._vocabulary = int(self._ranks.all_reduce(length, dist.ReduceOp.MAX))
        if self._vocabulary:
            head.optimizer.observe(torch.zeros(self._vocabulary, device=self._device) if seen is None else seen)

    def _clip(self, routes: list[Route]) -> None:
        owned = [shard.local for route in routes for shard in route.shards if shard.local.grad is not None]
        grads = [cast(Tensor, piece.grad) for piece in owned]
        squares = torch.zeros((), device=self._device)
        for grad in grads:
            squares += torch.linalg.vector_norm(grad.coalesce().values() if grad.is_sparse else grad).square()
        scale = (self.config.clip / (self._ranks.all_reduce(squares).sqrt() + 1e-6)).clamp_max(1.0)
        for piece, grad in zip(owned, grads, strict=True):
            # Two tables whose rows are added together can share the memory of their sparse gradients.
            piece.grad = grad * scale if grad.is_sparse else grad.mul_(scale)

    def notices(self) -> list[str]:
        """What has happened since the last call that belongs in the run's log. The counts cover all ranks."""
        lines = [
            f"{self.routes[role]} on {role}: {int(count)} failed refreshes so far, each leaving the last result in use"
            for role, count in self._failures.items()
            if count
        ]
        if uses_kernel(self._device, self._dtype) and (fault := kernel_fault(self._device, self._dtype)):
            lines.append(f"the symmetric product kernel is replaced by its PyTorch twin: {fault}")
        lines = [line for line in lines if line not in self._reported]
        self._reported.update(lines)
        return lines

    def reset(self) -> None:
        """Forgets every step taken and any gradient. The weights are the caller's to restore."""
        self._observed, self._failures = None, {}
        for route in self._all:
            route.reset()
            route.clear_gradients()

    def state_dict(self) -> dict[str, Tensor]:
        """All state, keyed "<parameter name>/<state key>" and the same for any world size. Empty except on rank 0."""
        return {key: value for route in self._all for key, value in route.gather_state().items()}

    def load_state_dict(self, flat: Mapping[str, Tensor]) -> None:
        """Every rank is given the whole of what `state_dict` returned, and keeps its own part."""
        for route in self._all:
            route.check_state(flat)
        for route in self._all:
            route.load_state(flat)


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
        if param.ndim not in DIMENSIONS[role]:
            allowed = " or ".join(map(str, DIMENSIONS[role]))
            raise OptimError(f"{name} has shape {tuple(param.shape)}, but a {role} parameter has {allowed} dimensions")
        if names.setdefault(id(param), name) != name:
            raise OptimError(f"{name} and {names[id(param)]} are one parameter: list it once, under one role")
