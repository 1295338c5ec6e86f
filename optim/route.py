"""One role's parameters, the optimizer that they share, and this rank's part of both.

All that depends on the optimizer goes by what its class declares: see `base.Optimizer`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn

from . import base
from .choice import Choice
from .collectives import Collectives
from .exchange import Exchange, FlatExchange
from .groups import Treatment
from .row_exchange import RowExchange
from .sharding import OwnRows, RowShard, Shard, balance
from .stacked import matrix_shape
from .state import LAYOUT, counters, pack, unpack

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class Route:
    def __init__(
        self,
        choice: Choice,
        params: Mapping[str, tuple[Tensor, Treatment]],
        collectives: Collectives,
        dtype: torch.dtype,
    ) -> None:
        self.choice, self.collectives, self.dtype = choice, collectives, dtype
        self.ours = issubclass(choice.kind, base.Optimizer)
        self.shards = self._shard({name: param for name, (param, _) in params.items()})
        self.exchange = self._exchange()

        # What the optimizer is given, by name: each with its shard, and its place if that is a stack of matrices.
        self.pieces: dict[str, tuple[Tensor, Shard, Any]] = {}
        self.members: dict[Treatment, list[Tensor]] = {}
        splits = choice.role == "hidden" and 3 not in getattr(choice.kind, "dimensions", ())
        for shard in self.shards:
            if not (shard.owned or self.ours):  # ours skip what has no gradient, and may stagger work by position
                continue
            for index in range(len(shard.local)) if splits and shard.local.ndim == 3 else [...]:
                piece = shard.local[index] if self.ours else nn.Parameter(shard.local[index])
                self.pieces[shard.name if index is ... else f"{shard.name}.{index}"] = piece, shard, index
                self.members.setdefault(params[shard.name][1], []).append(piece)
        self._build()
        self.reset()

    def _shard(self, params: Mapping[str, Tensor]) -> list[Any]:
        if self.choice.role not in ("hidden", "vector") and getattr(self.choice.kind, "row_wise", False):
            return [
                OwnRows(name, param, self.collectives.rank)
                if hasattr(param, "share") and self.collectives.size > 1
                else RowShard(name, param, self.collectives)
                for name, param in params.items()
            ]
        # The cost of a matrix optimizer goes as a matrix's size times its shorter side.
        owners = balance([param.numel() * min(matrix_shape(param)) for param in params.values()], self.collectives.size)
        return [Shard(name, params[name], self.collectives.rank, its) for name, its in zip(params, owners, strict=True)]

    def _exchange(self) -> Exchange:
        sparse, dtype = getattr(self.choice.kind, "takes_sparse", False), self.dtype
        if self.collectives.size == 1:
            return Exchange(self.shards, sparse)
        if self.choice.role == "vector" or dtype.itemsize > 2:  # vectors are few, and some are used unrounded
            dtype = base.state_dtype(self.shards[0].param)
        return (RowExchange if sparse else FlatExchange)(self.shards, self.collectives, dtype)

    def _build(self) -> None:
        """A rank that owns nothing may have no optimizer."""
        named = self.choice.arguments if self.ours else inspect.signature(self.choice.kind).parameters
        unnamed = {key: value for key, value in self.choice.arguments.items() if key not in named}  # such as use_muon
        unnamed |= {"stacked": True} if self.ours else {}  # the model's 3-D parameters are several matrices
        groups = [{"params": list(pieces), **unnamed} for pieces in self.members.values()]
        self.optimizer = cast(Any, self.choice.kind(groups, **self.choice.arguments) if groups else None)
        self.groups: list[base.Group] = self.optimizer.param_groups if groups else []
        for group, treatment in zip(self.groups, self.members, strict=True):
            group["lr"] = float(group["lr"]) * treatment.lr_scale
            group.update(treatment.settings(group))
            if self.ours and group.get("dtype", False) is None:
                group["dtype"] = self.dtype
        if self.ours:
            self.optimizer.collectives = self.collectives
            self.optimizer.first_row = getattr(self.shards[0], "first_row", 0)
        self.first_groups, self.first_counters = [dict(group) for group in self.groups], counters(self.optimizer)

    def accelerate(self, compile: Wrapper, capture: Wrapper) -> None:
        if self.ours:
            compiles = self.optimizer.compiles
            self.optimizer.accelerate = cache(lambda function: capture(compile(function) if compiles else function))

    def step(self, lr_factor: float, momentum: Callable[[float], float], progress: float = 0.0) -> None:
        """`momentum` gives this step's from the final one."""
        for group, first in zip(self.groups, self.first_groups, strict=True):
            group["lr"] = first["lr"] * lr_factor
            if getattr(self.optimizer, "warms_momentum", False):
                group["momentum"] = momentum(first["momentum"])
            if getattr(self.optimizer, "follows_progress", False):
                group["progress"] = progress
        for piece, shard, index in self.pieces.values():
            piece.grad = shard.local.grad if index is ... or shard.local.grad is None else shard.local.grad[index]
        if self.ours or (self.optimizer and not self.shards[0].param.is_meta):  # others may read a value
            self.optimizer.step()
        for piece, shard, index in self.pieces.values():
            piece.grad = None
            if piece.untyped_storage() is not shard.local.untyped_storage():  # the optimizer assigned to its `data`
                piece.data = shard.local[index].copy_(piece)

    def reset(self) -> None:
        """As before any step. Our optimizers' tensors stay where they are, since a CUDA graph may hold them."""
        if not self.ours:
            self._build()
            return
        vars(self.optimizer).pop("failures", None)
        vars(self.optimizer).update(deepcopy(self.first_counters))
        for group, first in zip(self.groups, self.first_groups, strict=True):
            group.clear()
            group.update(first)
        for piece, shard, _ in self.pieces.values():
            if shard.owned:
                self._set_state(piece, self._declared(piece, piece))

    def _group_of(self, piece: Tensor) -> tuple[base.Group, base.Group]:
        """Its group, and what that held at first."""
        at = next(i for i, pieces in enumerate(self.members.values()) if any(each is piece for each in pieces))
        return self.groups[at], self.first_groups[at]

    def _declared(self, piece: Tensor, like: Tensor) -> base.State:
        return self.optimizer.initial_state(like, self._group_of(piece)[0]) if self.ours else {}

    def _set_state(self, piece: Tensor, values: Mapping[str, Any]) -> None:
        state = self.optimizer.state[piece]
        for key in state.keys() - values.keys():
            del state[key]
        for key, value in values.items():
            kept = self.ours and isinstance(value, Tensor) and getattr(state.get(key), "shape", None) == value.shape
            state[key] = state[key].copy_(value) if kept else value

    def own_state(self) -> dict[str, dict[str, Tensor]]:
        """A copy of the state of each piece that this rank owns. What its class declared has entries of its own."""
        saved = {}
        counted = {
            key: value for key, value in counters(self.optimizer).items() if value != self.first_counters.get(key)
        }
        for name, (piece, shard, _) in self.pieces.items():
            if shard.owned:
                state, (group, first) = dict(self.optimizer.state.get(piece, {})), self._group_of(piece)
                declared = self._declared(piece, piece.to("meta"))
                plain = [key for key, value in declared.items() if type(value) is type(state.get(key)) in (int, Tensor)]
                saved[name] = {key: torch.as_tensor(state.pop(key)).to("cpu", copy=True).contiguous() for key in plain}
                scheduled = ("params", "lr", "momentum", "progress") if self.ours else ("params", "lr")
                changed = {
                    key: value
                    for key, value in group.items()
                    if key not in scheduled and (value is not first.get(key) or isinstance(value, Tensor | list | dict))
                }
                if state or changed or counted or not self.ours:
                    saved[name] |= pack({"state": state, "group": changed, "attributes": counted})
        return saved

    def gather_state(self) -> dict[str, Tensor]:
        """Collective. See `gathered`."""
        return gathered(self.own_state(), self.shards, self.collectives)

    def read_state(self, flat: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
        """This rank's part of `flat`, checked and ready for `load_state`."""
        trees = {}
        for name, (piece, shard, index) in self.pieces.items():
            entries = {key.removeprefix(f"{name}/"): flat[key] for key in flat if key.startswith(f"{name}/")}
            declared = self._declared(piece, shard.param[index].detach().to("meta"))
            lacking = [] if self.ours or LAYOUT in entries else [f"{name}/{LAYOUT} is missing"]
            for key, like in declared.items():
                saved = entries.get(key)
                if saved is None and LAYOUT not in entries:
                    lacking.append(f"{name}/{key} is missing")
                elif (
                    saved is not None
                    and isinstance(like, Tensor)
                    and (saved.shape, saved.dtype) != (like.shape, like.dtype)
                ):
                    lacking.append(
                        f"{name}/{key} is {saved.dtype} {tuple(saved.shape)}, not {like.dtype} {tuple(like.shape)}"
                    )
            if lacking:
                raise self.choice.refusal(f"does not fit the saved optimizer state, where {lacking[0]}")
            if shard.owned:
                mine = {k: shard.pieces(v)[self.collectives.rank] if _by_rows(k, v) else v for k, v in entries.items()}
                trees[name] = (
                    unpack(mine, piece.device) if LAYOUT in mine else {"state": {}, "group": {}, "attributes": {}}
                )
                for key in declared.keys() & mine.keys():
                    trees[name]["state"][key] = mine[key] if isinstance(declared[key], Tensor) else mine[key].item()
        return trees

    def load_state(self, trees: Mapping[str, Mapping[str, Any]]) -> None:
        self.reset()
        for name, tree in trees.items():
            piece = self.pieces[name][0]
            self._set_state(piece, tree["state"])
            self._group_of(piece)[0].update(tree["group"])
            vars(self.optimizer).update(tree["attributes"])
        self.exchange.round()


def gathered(
    own: Mapping[str, Mapping[str, Tensor]], shards: Sequence[Shard], collectives: Collectives
) -> dict[str, Tensor]:
    """Every rank's `own` entries of each piece, on rank 0, keyed "<name>/<key>". Those of `OwnRows` stay put."""
    parts: dict[str, list[Tensor]] = {}
    kept = {shard.name: own[shard.name] for shard in shards if isinstance(shard, OwnRows)}
    for owned in [kept, *collectives.gather({name: own[name] for name in own if name not in kept})]:
        for name, entries in owned.items():
            for key, tensor in entries.items():
                parts.setdefault(f"{name}/{key}", []).append(tensor)
    return {key: torch.cat(part) if part[1:] and _by_rows(key, part[0]) else part[0] for key, part in parts.items()}


def _by_rows(key: str, tensor: Tensor) -> bool:
    """Whether a table's owners each hold some rows of this entry, and not a copy."""
    return tensor.ndim > 0 and key.rpartition("/")[2] != LAYOUT
