"""What explains a run: the norms of its gradients, weights and updates, and which parameter blew up first.

Each rank measures the pieces that it owns, once their gradients are summed. A step only queues a few norms on the
device, and of a sparse table it touches no row but those of its gradient. Reading them is left to the steps that log.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.profiler import record_function

from .collectives import Collectives
from .route import Route
from .row_adam import rows_of, sparse_norm
from .sharding import Shard
from .stacked import matrix_shape

BLOWN = 1e3  # a gain that healthy weights stay far below
WATCHED_ROWS = 128  # of a table or the head, for its gain
LAYER = re.compile(r".*?\.\d+(?=\.)")  # blocks.3, in blocks.3.mlp.up.weight

type Pause = Callable[[], AbstractContextManager]
type Gains = dict[str, float]  # by parameter


class Diagnostics:
    """All ranks make the same calls. `names` are the parameters in the model's order. Unless `on`, nothing is measured.

    While `pause` is set, steps also measure each role and layer, inside that context: off the clock.
    """

    def __init__(self, routes: Sequence[Route], names: Sequence[str], collectives: Collectives, on: bool) -> None:
        self.names, self.collectives, self.on = names, collectives, on
        self.shards = [(shard, route.choice.role) for route in routes for shard in route.shards]
        self.pause: Pause | None = None
        self.reset()

    def reset(self) -> None:
        self.seconds = 0.0  # that the host has spent here
        self._queued: list[tuple[int, dict[str, float], Tensor]] = []  # a step, what turns norms into gains, the norms
        self._gains: dict[int, Gains] = {}  # after so many steps
        self.begin(0, 0.0)

    def begin(self, step: int, lr_scale: float) -> None:
        self._step, self._lr_scale, self._clipped = step, lr_scale, cast(tuple[Tensor, float] | None, None)
        self._norms: dict[str, dict[str, Tensor]] = {"gradient": {}, "weight": {}, "update": {}}

    def clipped(self, squared_norm: Tensor, most: float) -> None:
        """The gradients were scaled down to a norm of `most`, and are reported as they were before."""
        self._clipped = squared_norm, most

    @contextmanager
    def around(self, route: Route) -> Iterator[None]:
        """The step of this route's optimizer, which may overwrite dense gradients."""
        if not self.on:
            yield
            return
        shards = [shard for shard in route.shards if shard.owned]
        with self._timed():
            self._queue(shards, route.choice.role)
        if self.pause:
            with self.pause(), self._timed():
                before = [_moving(shard).clone() for shard in shards]
        yield
        for shard in shards:
            if (grad := shard.local.grad) is not None and grad.is_sparse:
                norm = getattr(route.optimizer, "gradient_norms", {}).pop(route.pieces[shard.name][0], None)
                if norm is None:
                    with self._timed():
                        norm = sparse_norm(grad)
                self._norms["gradient"][shard.name] = norm
        if self.pause:
            with self.pause(), self._timed():
                for shard, old in zip(shards, before, strict=True):
                    self._norms["weight"][shard.name] = _norm(shard.local)
                    self._norms["update"][shard.name] = _change(shard, old)

    def read(self) -> dict[str, float | None]:
        """The last step's figures, with None for one that is not finite. This takes one collective."""
        with self._timed():
            self._read_gains()
            kinds = list(self._norms.values())[: 3 if self.pause else 1]
            known = iter(torch.stack(found).tolist() if (found := [n for kind in kinds for n in kind.values()]) else [])
            mine = [{name: next(known) for name in kind} for kind in kinds]
            norms = torch.tensor([[kind.get(s.name, 0) for s, _ in self.shards] for kind in mine], dtype=torch.float64)
            squares = self.collectives.sum(norms.square())  # [kind, parameter], on the host
            if self._clipped:
                squares[0] *= max(1, (self._clipped[0].sqrt().item() + 1e-6) / self._clipped[1]) ** 2
            figures = {"lr_scale": self._lr_scale, "grad_norm": math.sqrt(squares[0].sum())}
            figures |= self._by_part(squares) if self.pause else {}
            return {key: value if math.isfinite(value) else None for key, value in figures.items()}

    def culprit(self, last: int | None = None) -> dict[str, Any] | None:
        """After `read`, on rank 0: the first parameter that blew up, if any did.

        If the run diverged on its weights after `last` steps, later ones do not count, and the nearest will do.
        Of several that are not finite, it is the last in the model, since a gradient carries its fault backwards.
        """
        if last is not None:
            owned = [(shard.name, shard.local, role) for shard, role in self.shards if shard.owned]
            self._gains[self._step + 1] = {
                name: _gain(_norm(w).item(), _gain_factor(w, role)) for name, w, role in owned
            }
        gains: dict[int, Gains] = defaultdict(lambda: defaultdict(float))
        for seen in self.collectives.gather(self._gains):
            for at in [at for at in seen if seen[at] and (last is None or at <= last)]:
                gains[at] |= {name: max(gains[at][name], gain) for name, gain in seen[at].items()}
        blown = [at for at in gains if _blown(gains[at])]
        if not (gains if last is not None else blown):
            return None
        at = min(blown, default=max(gains))
        name = max(gains[at], key=lambda name: (gains[at][name], self.names.index(name)))
        gain = gains[at][name] if math.isfinite(gains[at][name]) else None
        return {"parameter": name, "step": at, "gain": gain, "blown": _blown(gains[at])}

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        with record_function("diagnostics"):
            yield
        self.seconds += time.perf_counter() - start

    def _queue(self, shards: Sequence[Shard], role: str) -> None:
        """The norms of the weights that this step ran on, and of its dense gradients."""
        grads = {shard.name: shard.local.grad for shard in shards if shard.local.grad is not None}
        weights = {shard.name: _watched(shard, role) for shard in shards if shard.name in grads}
        dense = {name: grad for name, grad in grads.items() if not grad.is_sparse}
        if weights:
            norms = torch._foreach_norm([*weights.values(), *dense.values()])
            factors = {name: _gain_factor(weight, role) for name, weight in weights.items()}
            self._queued.append((self._step, factors, torch.stack(norms[: len(weights)])))
            self._norms["gradient"] |= zip(dense, norms[len(weights) :], strict=True)

    def _read_gains(self) -> None:
        """Of the steps that were read before, only the first with a blow-up is kept."""
        self._gains = dict([pair for pair in self._gains.items() if _blown(pair[1])][:1])
        norms = iter(torch.cat([norms for *_, norms in self._queued]).tolist() if self._queued else [])
        for step, factors, _ in self._queued:
            self._gains.setdefault(step, {}).update({name: _gain(next(norms), f) for name, f in factors.items()})
        self._queued.clear()

    def _by_part(self, squares: Tensor) -> dict[str, float]:
        parts: dict[str, list[int]] = defaultdict(list)
        for index, (shard, role) in enumerate(self.shards):
            for part in (role, *LAYER.findall(shard.name)[:1]):
                parts[part].append(index)
        figures: dict[str, float] = {}
        for part, members in parts.items():
            gradient, weight, update = squares[:, members].sum(1).sqrt()
            figures |= {f"grad_norm/{part}": gradient.item(), f"weight_norm/{part}": weight.item()}
            figures[f"update_ratio/{part}"] = (update / weight).item() if update else 0.0
        return dict(sorted(figures.items()))


def _watched(shard: Shard, role: str) -> Tensor:
    """The weights that a gain is taken from. Reading all of a table or the head would slow the step."""
    weights = _moving(shard, WATCHED_ROWS)
    whole = role in ("hidden", "vector") or len(weights) <= WATCHED_ROWS
    return weights if whole else weights[:: len(weights) // WATCHED_ROWS]


def _moving(shard: Shard, most: int | None = None) -> Tensor:
    """This rank's weights. Of a sparse table, a copy of the first `most` rows in its gradient, which may repeat."""
    if (grad := shard.local.grad) is None:
        return shard.local.new_empty(0)
    return shard.local.index_select(0, rows_of(grad)[0][:most]) if grad.is_sparse else shard.local


def _change(shard: Shard, old: Tensor) -> Tensor:
    """The norm of the update since `old` was copied from `_moving`."""
    change = old.float().sub_(_moving(shard))
    if (grad := shard.local.grad) is not None and grad.is_sparse:
        squares = change.new_zeros(len(grad)).scatter_(0, rows_of(grad)[0], change.square_().sum(1))  # each row once
        return squares.sum().sqrt()
    return _norm(change)


def _norm(tensor: Tensor) -> Tensor:
    """By rows, so that a bf16 table is neither copied to fp32 nor has its whole norm rounded."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(tensor, dim=-1).float())


def _gain_factor(weights: Tensor, role: str) -> float:
    """A gain is the RMS of a table or a vector, and of what a matrix makes of a random input with an RMS of 1."""
    return math.sqrt((matrix_shape(weights)[1] if role in ("hidden", "head") else 1) / max(1, weights.numel()))


def _gain(norm: float, factor: float) -> float:
    return norm * factor if math.isfinite(norm) else math.inf


def _blown(gains: Gains) -> int:
    return sum(gain > BLOWN for gain in gains.values())
