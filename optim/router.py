"""Gives every parameter exactly one optimizer, by its role, and steps them all as one on any number of ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.profiler import record_function

from .choice import BUILT_IN, choose
from .collectives import Collectives, wait
from .config import ROLES, OptimConfig, OptimError
from .diagnostics import Diagnostics
from .groups import Treatment, treatments
from .products import choose_kernel
from .route import Route, Wrapper, gathered
from .row_adam import by_rows, rows_of, sparse_norm
from .row_exchange import RowExchange
from .schedule import lr_factor, momentum_at
from .sharding import OwnRows, whole_size
from .stacked import matrix_shape
from .trail import Trail
from .vetting import vet


class Router:
    """`parameters` maps each name to its parameter and role.

    Matrix products may use `dtype`, and gradients and weights travel in it. To `diagnose` is to feed `diagnostics`.

    On several ranks, all start from the same weights and each one's gradients are its share of the whole: they are
    summed, not averaged. All ranks then make the same calls. Only `whole_weights` makes their weights exact and equal.
    """

    def __init__(
        self,
        parameters: Mapping[str, tuple[Tensor, str]],
        config: OptimConfig,
        *,
        collectives: Collectives | None = None,
        dtype: torch.dtype = torch.float32,
        diagnose: bool = False,
    ) -> None:
        config.check()
        self.config, self._collectives, self._dtype = config, collectives or Collectives(), dtype
        self._treatments = treatments(parameters, config)
        self._parameters = {name: param for name, (param, _) in parameters.items()}
        self._device = next(iter(self._parameters.values())).device
        self._routes, self._lr = list[Route](), dict[str, float]()
        self.routes: dict[str, str] = {}  # each role's optimizer, by name
        self.sparse: list[str] = []  # the parameters that must be given sparse gradients
        for role in ROLES:
            if mine := {name: (self._parameters[name], it) for name, it in self._treatments.items() if it.role == role}:
                self._add(role, mine)
        self._trails = [Trail(config, route.choice.role, route.shards) for route in self._routes]
        self.diagnostics = Diagnostics(self._routes, list(parameters), self._collectives, diagnose)
        self._schedules = {role: config.schedule_of(role) for role in ROLES}
        self._squared_norm, self._scaled, self._reported = _squared_norm, _scaled, set[str]()
        # Steps in a row among which every optimizer moves.
        self.period = max([1] + [getattr(route.optimizer, "period", 1) for route in self._routes])
        self.warmup_steps = max(
            [2, self.period] + [getattr(route.optimizer, "warmup_steps", 0) for route in self._routes]
        )

    def _add(self, role: str, params: Mapping[str, tuple[Tensor, Treatment]]) -> None:
        choice = choose(self.config, role)
        device = torch.device("cpu") if self._device.type == "meta" else self._device
        settings = choice.arguments if choice.name in BUILT_IN else vet(choice, device, self._collectives.size > 1)
        for _, it in params.values():
            if lacking := [key for key, value in it.settings(settings).items() if value and key not in settings]:
                raise choice.refusal(f"has no {lacking[0]} for optim.groups to set")
        shards = role not in ("hidden", "vector") and all(
            getattr(choice.kind, can, 0) for can in ("row_wise", "takes_sparse")
        )
        for name, (param, it) in params.items():
            if hasattr(param, "share") and not (shards and settings["lr"] and it.lr_scale):
                raise OptimError(
                    f"{name} is sharded, so it must train with row_adam and cannot be frozen; "
                    "model.ngram_sharded=false would work"
                )
        self.routes[role], self._lr[role] = choice.name, settings["lr"]
        if getattr(choice.kind, "takes_sparse", False):
            self.sparse += params
        if moving := {name: pair for name, pair in params.items() if settings["lr"] and pair[1].lr_scale}:
            self._routes.append(Route(choice, moving, self._collectives, self._dtype))

    def table(self) -> str:
        """A row for each role, or for each part of it that is treated differently."""
        rows, longest = [("role", "optimizer", "lr", "tensors", "parameters", "")], max(map(len, self.routes.values()))
        for it in sorted(dict.fromkeys(self._treatments.values()), key=lambda it: ROLES.index(it.role)):
            names = [name for name in self._treatments if self._treatments[name] == it]
            lr, size = self._lr[it.role] * it.lr_scale, sum(whole_size(self._parameters[name]) for name in names)
            changes = it.changes() | vars(getattr(self.config, it.role).schedule)
            notes = [f"{key}={value}" for key, value in changes.items() if value is not None]
            notes += [", ".join(names[:2]) + ", ..." * (len(names) > 2)] * (it != Treatment(it.role))
            figures = f"{lr:g}" if lr else "frozen", str(len(names)), f"{size:,}"
            rows.append((it.role, self.routes[it.role], *figures, " ".join(notes)))
        return "\n".join(
            "{:<10} {:<{w}} {:>8} {:>8} {:>14}  {}".format(*row, w=max(13, longest)).rstrip() for row in rows
        )

    def accelerate(self, compile: bool, capture: Wrapper, choose: Callable[..., str] | None = None) -> None:
        """Compile the optimizers' arithmetic, and wrap it in `capture`. `choose` holds the trial of their kernel."""
        for route in self._routes:
            route.accelerate(partial(torch.compile, dynamic=False) if compile else lambda function: function, capture)
        self._squared_norm, self._scaled = capture(_squared_norm), capture(_scaled)
        matrices = [shard.param for route in self._routes if route.choice.role == "hidden" for shard in route.shards]
        if choose and matrices and self._dtype.itemsize == 2:
            shape = sorted(matrix_shape(max(matrices, key=torch.numel)))
            choose_kernel(
                choose, (-(-len(matrices) // (4 * self._collectives.size)), *shape), self._device, self._dtype
            )

    def bytes_held(self) -> int:
        """By this rank's optimizer state and exchange buffers. Undeclared state is taken to be as large as Adam's."""
        held = [buffer for route in self._routes for buffer in route.exchange.buffers()]
        held += [buffer for trail in self._trails for buffers in trail.buffers.values() for buffer in buffers]
        for route in self._routes:
            for piece, *_ in route.pieces.values():
                held += route.optimizer.state[piece].values() if route.ours else (piece, piece)
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))

    @torch.no_grad()
    def fetch(self, rows: Mapping[str, Tensor]) -> None:
        """Call before each step's forward passes, with the rows that they read in each table, as ids on the host."""
        with record_function("communication"):
            for route in self._routes:
                route.exchange.fetch(rows)

    @torch.no_grad()
    def fetch_exact(self, rows: Mapping[str, Tensor]) -> None:
        """The same for a pass that only scores, unrounded. `whole_weights` has brought all but sharded tables."""
        if shards := [shard for route in self._routes for shard in route.shards if isinstance(shard, OwnRows)]:
            RowExchange(shards, self._collectives, torch.float32).fetch(rows)

    def observe(self, probabilities: Tensor) -> None:
        """Takes this rank's prediction mass over the vocabulary, for softmax Muon, once in each step."""
        for route in self._routes:
            if hasattr(route.optimizer, "observe"):
                route.optimizer.observe(probabilities)

    @torch.no_grad()
    def step(self, step: int, steps: int, lr_scale: float = 1.0) -> None:
        """Takes step number `step`, from 0, of a run of `steps`, and clears the gradients.

        One role is updated while the next one's gradients, and the last one's weights, are on the way.
        """
        self.diagnostics.begin(step, lr_factor(self.config.schedule, step, steps) * lr_scale)
        with record_function("communication"):
            for route in self._routes:
                route.exchange.start_reduce()
        if self.config.clip:
            for route in self._routes:
                route.exchange.finish_reduce()
            self._clip()
        for route, trail in zip(self._routes, self._trails, strict=True):
            if not self.config.clip:
                route.exchange.finish_reduce()
            schedule, span = self._schedules[route.choice.role], f"optimizer {route.choice.role}: {route.choice.name}"
            with self.diagnostics.around(route), record_function(span):
                trail.before_step(step)
                momentum = partial(momentum_at, schedule, step=step, steps=steps)
                route.step(lr_factor(schedule, step, steps, lr_scale), momentum, step / steps)
            with record_function(span):
                trail.after_step(step, steps)
            route.exchange.start_gather()
        for route in self._routes:
            route.exchange.finish_gather()
        self._clear_gradients()

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Inside this, every rank has the weights to score and to save, exactly. Training goes on as if it had not.

        They are the owners' weights, before any look-ahead, and blended with any average. A sharded table stays
        with its owners: see `fetch_exact`.
        """
        with ExitStack() as readouts:
            for trail in self._trails:
                readouts.enter_context(trail.readout())
            shards = [shard for route in self._routes for shard in route.shards if not isinstance(shard, OwnRows)]
            wait([work for shard in shards for work in self._collectives.broadcast(shard.weights)])
            yield
        for route in self._routes:
            route.exchange.round()

    def _clear_gradients(self) -> None:
        for tensor in (*self._parameters.values(), *(shard.local for r in self._routes for shard in r.shards)):
            tensor.grad = None

    def _clip(self) -> None:
        owned = [shard.local for route in self._routes for shard in route.shards if shard.local.grad is not None]
        grads = [cast(Tensor, piece.grad) for piece in owned]
        squares = self._collectives.sum(self._squared_norm(grads, self._device))
        self.diagnostics.clipped(squares, self.config.clip)
        for piece, grad in zip(owned, self._scaled(grads, squares, self.config.clip), strict=True):
            piece.grad = grad

    def notices(self) -> list[str]:
        """What has happened since the last call that belongs in the run's log. The counts cover all ranks."""
        lines = []
        for route in self._routes:
            counts = route.ours and hasattr(route.optimizer, "failures")
            if counts and (count := int(self._collectives.sum(torch.tensor(int(route.optimizer.failures))))):
                news = f"{count} failed refreshes so far, each leaving the last result in use"
                lines.append(f"{route.choice.name} on {route.choice.role}: {news}")
        lines = [line for line in lines if line not in self._reported]
        self._reported.update(lines)
        return lines

    def reset(self) -> None:
        """Forgets every step taken and any gradient. The weights are the caller's to restore."""
        for route in self._routes:
            route.reset()
        for trail in self._trails:
            trail.live.clear()
        self.diagnostics.reset()
        self._clear_gradients()

    def state_dict(self) -> dict[str, Tensor]:
        """All state, keyed "<parameter name>/<state key>" and the same for any world size. Empty except on rank 0.

        Of a sharded table, though, each rank has the state of its own rows, and `load_state_dict` takes the same.
        """
        parts = [route.gather_state() for route in self._routes]
        parts += [
            gathered(t.own_state(self._collectives.rank), t.shards, self._collectives) for t in self._trails if t.live
        ]
        return {key: value for part in parts for key, value in part.items()}

    def read_state(self, flat: Mapping[str, Tensor]) -> list[dict[str, Any]]:
        """This rank's part of what `state_dict` returned, for each route. It refuses state that does not fit."""
        return [route.read_state(flat) for route in self._routes]

    def load_state_dict(self, flat: Mapping[str, Tensor]) -> None:
        """After the weights are loaded, every rank is given all that `state_dict` returned, and keeps its part."""
        for route, trail, state in zip(self._routes, self._trails, self.read_state(flat), strict=True):
            trail.load_state(flat, self._collectives.rank)
            route.load_state(state)


def _squared_norm(grads: list[Tensor], device: torch.device) -> Tensor:
    squares = torch.zeros((), device=device)
    for grad in grads:
        squares += (sparse_norm(grad) if grad.is_sparse else torch.linalg.vector_norm(grad)).square()
    return squares


def _scaled(grads: list[Tensor], squares: Tensor, most: float) -> list[Tensor]:
    """Two tables whose rows are added together can share the memory of their sparse gradients, so those are copied."""
    scale = (most / (squares.sqrt() + 1e-6)).clamp_max(1.0)
    return [by_rows(rows_of(g)[0], g._values() * scale, g.shape) if g.is_sparse else g.mul_(scale) for g in grads]
