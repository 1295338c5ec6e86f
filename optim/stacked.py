"""Stacks matrices of one shape, so that one batched product serves them all."""

from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .base import Group, Optimizer, State, state_dtype

# Elements in one stack. A CPU wants a stack's temporaries to stay in its cache, and a GPU wants few launches.
CPU_STACK, GPU_STACK = 2**20, 2**27


def matrix_shape(param: Tensor) -> tuple[int, int]:
    """A 3-D parameter is several matrices of this shape, and a vector is one row."""
    return (param.shape[-2], param.shape[-1]) if param.ndim >= 2 else (1, param.numel())


class Stack:
    """Parameters of one matrix shape and step count. Each one's state becomes a view of the stack's."""

    def __init__(self, params: list[Tensor], states: list[State]) -> None:
        self.params, self.states = params, states
        self.shape = matrix_shape(params[0])
        self.dtype = state_dtype(params[0])
        self.counts = [len(param) if param.ndim == 3 else 1 for param in params]
        self.spans = [slice(*ends) for ends in pairwise(accumulate(self.counts, initial=0))]
        self.state: dict[str, Tensor] = {}
        for key in states[0].keys() - {"step"}:
            self.state[key] = torch.cat([state[key].reshape(-1, *state[key].shape[-2:]) for state in states])
            for state, span in zip(states, self.spans, strict=True):
                state[key] = self.state[key][span].view(state[key].shape)

    def count_step(self) -> int:
        """Returns the number of this call, from 1."""
        for state in self.states:
            state["step"] += 1
        return self.states[0]["step"]

    def gradients(self) -> Tensor:
        """[matrices, rows, columns]. Read only: a stack of one parameter gives its gradient itself."""
        grads = [param.grad.reshape(-1, *self.shape) for param in self.params if param.grad is not None]
        return (torch.cat(grads) if len(grads) > 1 else grads[0]).to(self.dtype)

    def decay(self, amount: float) -> None:
        if amount:
            torch._foreach_mul_(self.params, 1 - amount)

    def split(self, stacked: Tensor) -> list[Tensor]:
        """One tensor for each parameter, of its shape."""
        parts = stacked.split_with_sizes(self.counts)
        return [part.view_as(param) for part, param in zip(parts, self.params, strict=True)]

    def descend(self, update: Tensor, lr: float) -> None:
        torch._foreach_add_(self.params, self.split(update.to(self.dtype)), alpha=-lr)


class StackedOptimizer(Optimizer):
    """A subclass moves one stack at a time. Its state is "step" and tensors that end in two matrix dimensions."""

    dimensions: tuple[int, ...] = (2, 3)

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._stacks: dict[int, tuple[list[int], list[Stack]]] = {}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stacks = {}  # loading and unpickling both come through here, with state that is no longer stacked

    def update_stack(self, group: Group, stack: Stack) -> None:
        raise NotImplementedError

    def update(self, group: Group, params: list[Tensor]) -> None:
        members = [id(self.state_of(param, group)) for param in params]
        stacked, stacks = self._stacks.get(id(group), ([], []))
        if stacked != members:
            stacks = self._stack(params)
            self._stacks[id(group)] = (members, stacks)
        for stack in stacks:
            self.update_stack(group, stack)

    def _stack(self, params: list[Tensor]) -> list[Stack]:
        alike: dict[tuple, list[list[Tensor]]] = defaultdict(lambda: [[]])
        for param in params:
            batches = alike[matrix_shape(param), param.ndim < 2, param.dtype, param.device, self.state[param]["step"]]
            limit = CPU_STACK if param.is_cpu else GPU_STACK
            if batches[-1] and sum(map(torch.numel, batches[-1])) + param.numel() > limit:
                batches.append([])
            batches[-1].append(param)
        return [Stack(batch, [self.state[p] for p in batch]) for batches in alike.values() for batch in batches]
