"""Stacks matrices of one shape, so that one batched product serves them all."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .base import Group, Optimizer, State, state_dtype

# Elements in one stack. A CPU wants a stack's temporaries to stay in its cache, and a GPU wants few launches.
CPU_STACK, GPU_STACK = 2**20, 2**27
# Elements in a matrix that a CPU transposes in less time than it takes to start the products of another stack.
TRANSPOSE_UP_TO = 2**16


def matrix_shape(param: Tensor) -> tuple[int, int]:
    """A 3-D parameter is several matrices of this shape, and a vector is one row."""
    return (param.shape[-2], param.shape[-1]) if param.ndim >= 2 else (1, param.numel())


def spectral_gain(param: Tensor) -> float:
    """Enlarges a tall matrix's orthogonal step, so that its outputs move as far as a square one's."""
    return max(1.0, param.shape[-2] / param.shape[-1]) ** 0.5


class Stack:
    """Parameters of one matrix shape and step count. Each one's state becomes a view of the stack's.

    A parameter whose shape is the transpose of the first one's is held transposed.
    """

    def __init__(self, params: list[Tensor], states: list[State]) -> None:
        self.params, self.states = params, states
        self.shape, self.dtype = matrix_shape(params[0]), state_dtype(params[0])
        self.flips = [matrix_shape(param) != self.shape for param in params]
        self.counts = [len(param) if param.ndim == 3 else 1 for param in params]
        self.state: dict[str, Tensor] = {}
        for key in states[0].keys() - {"step"}:
            tensors = [state[key] for state in states]
            self.state[key] = self.join(tensors)
            for state, view in zip(states, self.split(self.state[key], tensors), strict=True):
                state[key] = view

    def join(self, tensors: list[Tensor]) -> Tensor:
        """[matrices, rows, columns]. A stack of one parameter gives a view of its tensor."""
        parts = [tensor.reshape(-1, *matrix_shape(tensor)) for tensor in tensors]
        parts = [part.mT if flip else part for part, flip in zip(parts, self.flips, strict=True)]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(self.dtype)

    def split(self, stacked: Tensor, like: list[Tensor] | None = None) -> list[Tensor]:
        """One view for each parameter, of its shape or of that of its entry in `like`."""
        parts = zip(stacked.split_with_sizes(self.counts), self.flips, like or self.params, strict=True)
        return [(part.mT if flip else part).view_as(model) for part, flip, model in parts]

    def count_step(self) -> int:
        """Returns the number of this call, from 1."""
        for state in self.states:
            state["step"] += 1
        return self.states[0]["step"]

    @property
    def grads(self) -> list[Tensor]:
        return [param.grad for param in self.params if param.grad is not None]

    def gradients(self) -> Tensor:
        """Read only."""
        return self.join(self.grads)

    def decay(self, amount: Tensor | float) -> None:
        torch._foreach_mul_(self.params, 1 - amount)

    def descend(self, update: Tensor, lr: Tensor | float, *, spectral: bool = False) -> None:
        for param, part in zip(self.params, self.split(update.to(self.dtype)), strict=True):
            gain = spectral_gain(param) if spectral else 1.0
            param.addcmul_(part, torch.as_tensor(lr, dtype=self.dtype), value=-gain)


class StackedOptimizer(Optimizer):
    """A subclass moves one stack at a time. Its state is "step" and tensors that end in two matrix dimensions."""

    dimensions: tuple[int, ...] = (2, 3)
    # Whether transposing a matrix and its state just transposes its update.
    transposable = False

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._stacks: dict[int, tuple[list[tuple[int, ...]], list[Stack]]] = {}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stacks = {}  # loading and unpickling both come through here, with state that is no longer stacked

    def update_stack(self, group: Group, stack: Stack) -> None:
        raise NotImplementedError

    def refusal(self, param: Tensor, group: Group) -> str | None:
        if param.ndim == 3 and not group.get("stacked", True):
            return (
                f"cannot tell what a parameter of shape {tuple(param.shape)} is: pass stacked=True if it is "
                f"{len(param)} independent matrices, and give a convolution's kernel to AdamW"
            )
        return super().refusal(param, group)

    def update(self, group: Group, params: list[Tensor]) -> None:
        params = [param for param in params if param.numel()]
        members, stacks = self._stacks.get(id(group), ([], []))
        if members != self._members(group, params):
            stacks = self._stack(params)
            if any(group is own for own in self.param_groups):  # and not a stand-in for one step
                self._stacks[id(group)] = self._members(group, params), stacks
        for stack in stacks:
            self.update_stack(group, stack)

    def _members(self, group: Group, params: list[Tensor]) -> list[tuple[int, ...]]:
        """What the stacks depend on. A caller may replace any of it between steps, as offloading does."""
        states = [self.state_of(param, group) for param in params]
        return [
            (id(state), state["step"] - states[0]["step"], *(state[key].data_ptr() for key in state if key != "step"))
            for state in states
        ]

    def _stack(self, params: list[Tensor]) -> list[Stack]:
        alike: dict[tuple, list[list[Tensor]]] = defaultdict(lambda: [[]])
        for param in params:
            shape = matrix_shape(param)
            if self.transposable and param.is_cpu and param.numel() <= TRANSPOSE_UP_TO:
                shape = (min(shape), max(shape))
            batches = alike[shape, param.ndim < 2, param.dtype, param.device, self.state[param]["step"]]
            limit = CPU_STACK if param.is_cpu else GPU_STACK
            if batches[-1] and sum(map(torch.numel, batches[-1])) + param.numel() > limit:
                batches.append([])
            batches[-1].append(param)
        return [Stack(batch, [self.state[p] for p in batch]) for batches in alike.values() for batch in batches]
