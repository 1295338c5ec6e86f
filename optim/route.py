"""One role's parameters, the optimizer that they share, and this rank's part of both."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import class_in
from .config import OptimConfig, OptimError
from .sharding import Ranks, RowShard, Shard, SparseShard, balance, wait
from .stacked import matrix_shape

# These need no row but its own to update a row, or else exchange what they need themselves.
ROW_WISE = ("adamw", "row_adam", "softmax_muon")


class Route:
    def __init__(
        self, role: str, params: Mapping[str, Tensor], config: OptimConfig, ranks: Ranks, dtype: torch.dtype
    ) -> None:
        self.role, self.ranks, self.dtype = role, ranks, dtype
        self.name: str = getattr(config, role).use
        self.settings = config.arguments(role)
        self.shards = self._shard(params)
        self.reset()

    def _shard(self, params: Mapping[str, Tensor]) -> list[Shard]:
        if self.role in ("head", "embedding", "ngram") and self.name in ROW_WISE:
            kind = SparseShard if self.name == "row_adam" else RowShard
            return [kind(name, param, self.ranks) for name, param in params.items()]
        if self.role == "vector":  # on the last rank, which `balance` fills last
            return [Shard(name, param, self.ranks, self.ranks.size - 1) for name, param in params.items()]
        # The cost of a matrix optimizer goes as a matrix's size times its shorter side.
        owners = balance([param.numel() * min(matrix_shape(param)) for param in params.values()], self.ranks.size)
        return [Shard(name, params[name], self.ranks, owner) for name, owner in zip(params, owners, strict=True)]

    def reset(self) -> None:
        """A new optimizer, with the state of this rank's pieces already allocated."""
        kind = class_in(self.name)
        offered = {  # the optimizer gets those that it takes
            "dtype": self.dtype,
            "process_group": self.ranks.group,
            "first_row": getattr(self.shards[0], "first_row", 0),
        }
        extras = {key: value for key, value in offered.items() if key in inspect.signature(kind).parameters}
        self.optimizer = kind([shard.local for shard in self.shards], **self.settings, **extras)
        self.group = self.optimizer.param_groups[0]
        for shard in self.shards:
            if shard.owned:
                self.optimizer.state[shard.local] = self.optimizer.initial_state(shard.local, self.group)

    def clear_gradients(self) -> None:
        for shard in self.shards:
            shard.param.grad = shard.local.grad = None

    def _layout(self, shard: Shard) -> dict[str, Tensor]:
        """The shape and dtype of each entry of the whole parameter's state."""
        state = self.optimizer.initial_state(torch.empty_like(shard.param, device="meta"), self.group)
        return {key: torch.as_tensor(value) for key, value in state.items()}

    def gather_state(self) -> dict[str, Tensor]:
        """Collective. Rank 0 gets a copy of all the state, on the CPU, and the others nothing."""
        flat = {}
        for shard in self.shards:
            for key, layout in self._layout(shard).items():
                whole = torch.empty(layout.shape, dtype=layout.dtype, device=shard.param.device)
                pieces = shard.pieces(whole)
                if self.ranks.rank in pieces:
                    pieces[self.ranks.rank].copy_(torch.as_tensor(self.optimizer.state[shard.local][key]))
                wait(self.ranks.send_from_owners(pieces))
                if self.ranks.rank == 0:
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
        self.reset()
        for shard in self.shards:
            state: dict[str, Any] = self.optimizer.state.get(shard.local, {})
            for key, value in state.items():
                saved = flat[f"{shard.name}/{key}"]
                if isinstance(value, Tensor):
                    value.copy_(shard.pieces(saved)[self.ranks.rank] if saved.ndim else saved)
                else:
                    state[key] = int(saved)
