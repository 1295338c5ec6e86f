"""What a trainer asks of a network's parameters, answered for whatever modules it has."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .config import ModelError
from .ngrams import NgramTables, Place, Share, tables_at


class Model(nn.Module):
    longest_document = 0  # in training, where that is known. It spares `varlen_attn` idle work

    def __init__(self, *arguments: object) -> None:
        super().__init__()
        self.arguments, self.sparse = arguments, set[str]()

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Take, in place, the values that the modules give themselves when built after `torch.manual_seed(seed)`."""
        device = next(self.parameters()).device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(seed)
            with tables_at(Place(device="meta")):  # there may be no room for a second copy
                fresh = type(self)(*self.arguments)
        for old, new in zip(*([*model.parameters(), *model.buffers()] for model in (self, fresh)), strict=True):
            if hasattr(old, "share"):
                old.zero_()
            else:
                old.copy_(new)

    def shares(self) -> dict[str, Share]:
        """Of the sharded tables, by name."""
        return {name: p.share for name, p in self.named_parameters() if hasattr(p, "share")}

    def parameter_count(self) -> int:
        """Over all ranks."""
        return sum(p.share.cuts[-1] * p.size(1) if hasattr(p, "share") else p.numel() for p in self.parameters())

    def weight_bytes(self) -> tuple[int, int]:
        """On this rank: of all but the sharded tables, and of those."""
        tables = sum(self.get_parameter(name).nbytes for name in self.shares())
        return sum(p.nbytes for p in self.parameters()) - tables, tables

    def roles(self) -> dict[str, tuple[nn.Parameter, str]]:
        """Each parameter by name, with the role by which a router picks its optimizer.

        A module's `ROLES` gives the role of the matrices in each attribute that it names, and overrules its children.
        """
        role = dict[Tensor, str]()
        for module in reversed(list(self.modules())):
            default = {"weight": "embedding"} if isinstance(module, nn.Embedding) else {}
            for attribute, its in getattr(module, "ROLES", default).items():
                part = getattr(module, attribute)
                role |= dict.fromkeys(part.parameters() if isinstance(part, nn.Module) else [part], its)
        unnamed = {p: "hidden" if p.squeeze().ndim > 1 else "vector" for p in self.parameters()}
        return {name: (p, role.get(p, unnamed[p]) if p.ndim > 1 else "vector") for name, p in self.named_parameters()}

    def use_sparse_gradients(self, names: Iterable[str]) -> None:
        """Give these tables, and no others, gradients that hold only the rows that were read."""
        self.sparse = set(names)
        for name, module in self.named_modules():
            if isinstance(module, NgramTables):
                module.sparse = [f"{name}.{i}" in self.sparse for i in range(len(module))]
            if isinstance(module, nn.Embedding):
                module.sparse = f"{name}.weight" in self.sparse
                if module.sparse:  # a compiled graph cannot give a sparse gradient
                    module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]

    def finish_gradients(self, step: int, steps: int) -> None:
        """Called between each step's backward passes and its optimizers."""

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn dropout off for a while."""
        training = [module for module in self.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True

    def is_finite(self) -> bool:
        return all(p.detach().sum().isfinite() for p in self.parameters())

    def own_weights(self) -> dict[str, Tensor]:
        """The `state_dict`, with only this rank's own rows of a sharded table."""
        weights = self.state_dict()
        return weights | {name: weights[name][: len(share.own)] for name, share in self.shares().items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """A sharded table may be given whole, or as `own_weights` has it."""
        weights, own = dict(weights), self.own_weights()
        for name, share in self.shares().items():
            if name in weights and len(weights[name]) == share.cuts[-1]:
                weights[name] = weights[name][share.own.start : share.own.stop]
            if name in weights and weights[name].shape == own[name].shape:
                own[name].copy_(weights[name])
                weights[name] = self.get_parameter(name)
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            raise ModelError(f"the weights do not fit the config: {str(error).splitlines()[1].strip()}") from None
