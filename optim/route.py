"""One role's parameters, the optimizer that they share, and this rank's part of both."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import class_in
from .collectives import Collectives, wait
from .config import OptimConfig, OptimError
from .exchange import Exchange, FlatExchange
from .row_exchange import RowExchange
from .sharding import RowShard, Shard, balance
from .stacked import matrix_shape

# These need no row but its own to update a row, or else exchange what they need themselves.
ROW_WISE = ("adamw", "row_adam", "softmax_muon")

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class Route:
    def __init__(
        self, role: str, params: Mapping[str, Tensor], config: OptimConfig, collectives: Collectives, dtype: torch.dtype
    ) -> None:
        self.role, self.collectives = role, collectives
        self.name: str = getattr(config, role).use
        self.settings = config.arguments(role)
        self.shards = self._shard(params)

        kind = class_in(self.name)
        offered = {"dtype": dtype, "first_row": getattr(self.shards[0], "first_row", 0)}
        extras = {key: value for key, value in offered.items() if key in inspect.signature(kind).parameters}
        self.optimizer = kind([shard.local for shard in self.shards], **self.settings, **extras)
        self.optimizer.collectives, self.group = collectives, self.optimizer.param_groups[0]
        self.reset()
        self.exchange = self._exchange(dtype)

    def _shard(self, params: Mapping[str, Tensor]) -> list[Any]:
        if self.role in ("head", "embedding", "ngram") and self.name in ROW_WISE:
            return [RowShard(name, param, self.collectives) for name, param in params.items()]
        # The cost of a matrix optimizer goes as a matrix's size times its shorter side.
        owners = balance([param.numel() * min(matrix_shape(param)) for param in params.values()], self.collectives.size)
        return [Shard(name, params[name], self.collectives.rank, its) for name, its in zip(params, owners, strict=True)]

    def _exchange(self, dtype: torch.dtype) -> Exchange:
        sparse = self.name == "row_adam"
        if self.collectives.size == 1 or not self.settings["lr"]:
            return Exchange(self.shards, sparse)
        if self.role == "vector" or dtype.itemsize > 2:  # vectors are few, and the model uses some of them unrounded
            dtype = self.shards[0].param.dtype
        return (RowExchange if sparse else FlatExchange)(self.shards, self.collectives, dtype)

    def accelerate(self, compile: Wrapper, capture: Wrapper) -> None:
        compiles = getattr(self.optimizer, "compiles", False)
        self.optimizer.accelerate = cache(lambda function: capture(compile(function) if compiles else function))

    def reset(self) -> None:
        """The state of this rank's pieces before any step."""
        vars(self.optimizer).pop("failures", None)
        for shard in self.shards:
            if shard.owned:
                self._set_state(shard, self.optimizer.initial_state(shard.local, self.group))

    def _set_state(self, shard: Shard, values: Mapping[str, Any]) -> None:
        """Tensors stay where they are, since a CUDA graph may hold their addresses."""
        state = self.optimizer.state[shard.local]
        for key, value in values.items():
            if isinstance(state.get(key), Tensor):
                state[key][...] = value
            else:
                state[key] = value

    def clear_gradients(self) -> None:
        for shard in self.shards:
            shard.param.grad = shard.local.grad = None

    def _layout(self, shard: Shard) -> dict[str, Tensor]:
        """The shape and dtype of each entry of the whole parameter's state."""
        state = self.optimizer.initial_state(torch.empty_like(shard.param, device="meta"), self.group)
        return {key: torch.as_tensor(value) for key, value in state.items()}

    def gather_state(self) -> dict[str, Tensor]:
        """Collective. Rank 0 gets a copy of all the state, on the CPU, and the others nothing."""
        flat, rank = {}, self.collectives.rank
        for shard in self.shards:
            for key, layout in self._layout(shard).items():
                whole = torch.empty(layout.shape, dtype=layout.dtype, device=shard.param.device)
                pieces = shard.pieces(whole)
                if rank in pieces:
                    pieces[rank].copy_(torch.as_tensor(self.optimizer.state[shard.local][key]))
                wait(self.collectives.broadcast(pieces))
                if rank == 0:
                    flat[f"{shard.name}/{key}"] = whole.cpu()
        return flat

    def check_state(self, flat: Mapping[str, Tensor]) -> None:
        for shard in self.shards:
            for key, layout in self._layout(shard).items():
                saved = flat.get(f"{shard.name}/{key}")
                if saved is None or (saved.shape, saved.dtype) != (layout.shape, layout.dtype):
                    found = "is missing" if saved is None else f"is {saved.dtype} {tuple(saved.shape)}"
                    raise OptimError(
                        f"the saved optimizer state {shard.name}/{key} {found}, but optim.{self.role}.use={self.name} "
                        f"needs {layout.dtype} {tuple(layout.shape)}: load it with the config that saved it"
                    )

    def load_state(self, flat: Mapping[str, Tensor]) -> None:
        for shard in self.shards:
            if shard.owned:
                saved = {key: flat[f"{shard.name}/{key}"] for key in self.optimizer.state[shard.local]}
                mine = {k: shard.pieces(v)[self.collectives.rank] if v.ndim else v.item() for k, v in saved.items()}
                self._set_state(shard, mine)
