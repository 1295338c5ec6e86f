"""What every optimizer here shares: checked settings, closures, and state that keeps its dtype when loaded."""

from collections.abc import Callable
from copy import deepcopy
from inspect import unwrap
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .dtensors import is_sharded, step_sharded
from .limits import OptimError, check_limits

Group = dict[str, Any]
State = dict[str, Any]
# Without the wrapper that hides it from the compiler, which imports the compiler: over a second of an uncompiled run.
add_param_group = unwrap(torch.optim.Optimizer.add_param_group)


def state_dtype(param: Tensor) -> torch.dtype:
    """State is fp32 even for half-precision weights, and float64 for float64 ones."""
    return torch.promote_types(param.dtype, torch.float32)


def zeros(param: Tensor, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=state_dtype(param), device=param.device)


class Optimizer(torch.optim.Optimizer):
    """A subclass says what a parameter's state is, in `initial_state`, and how a group moves, in `update`."""

    # What a router goes by. It also shows each step's predictions to an optimizer that has an `observe` method.
    dimensions: tuple[int, ...] = (2,)  # that a parameter may have; with 3, stacks of matrices are not taken apart
    row_wise = False  # ranks may each take some of a table's rows
    takes_sparse = False  # its tables must have sparse gradients
    warms_momentum = False  # the schedule sets each group's "momentum"
    follows_progress = False  # the schedule sets each group's "progress": the fraction of the run that is done
    compiles = True  # the compiler can speed up what is given to `accelerate`

    def initial_state(self, param: Tensor, group: Group) -> State:
        """Tensors, and counters as plain integers, so that reading one never waits for the device."""
        raise NotImplementedError

    def update(self, group: Group, params: list[Tensor]) -> None:
        """One step for those of the group's parameters that have a gradient, which it leaves as it is."""
        raise NotImplementedError

    def accelerate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A router replaces this with a wrapper that compiles `function` or replays it as a CUDA graph.

        So `function` may only work on tensors. Its gradients and `scalars` must be among its arguments.
        """
        return function

    def scalars(self, like: Tensor, *values: float) -> list[Tensor]:
        """Numbers that change from step to step, as tensors that keep their addresses. Good until the next call."""
        held = vars(self).setdefault("_scalars", {})  # not part of what is copied or pickled
        if (key := (like.device, like.dtype, len(values))) not in held:
            held[key] = [zeros(like) for _ in values]
        return [tensor.fill_(value) for tensor, value in zip(held[key], values, strict=True)]

    def state_of(self, param: Tensor, group: Group) -> State:
        if not self.state[param]:
            self.state[param] = self.initial_state(param, group)
        return self.state[param]

    def add_param_group(self, param_group: Group) -> None:
        check_limits({**self.defaults, **param_group})
        add_param_group(self, param_group)
        group = self.param_groups[-1]
        for param in group["params"]:
            if reason := self.refusal(param, group):
                self.param_groups.pop()
                raise OptimError(f"{type(self).__name__} {reason}")

    def refusal(self, param: Tensor, group: Group) -> str | None:
        if not param.is_floating_point():
            return f"takes real floating-point parameters, not {param.dtype}"
        if param.ndim not in self.dimensions:
            allowed = " or ".join(map(str, self.dimensions))
            return f"takes parameters of {allowed} dimensions, not shape {tuple(param.shape)}: give that one to AdamW"
        return None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # A caller's autocast would round the products that must stay in fp32.
        with torch.no_grad(), torch._C._DisableAutocast():
            for group in self.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                if not self.takes_sparse and any(param.grad.is_sparse for param in params):
                    raise OptimError(f"{type(self).__name__} takes no sparse gradients: give that table to RowAdam")
                self.update(group, [param for param in params if not is_sharded(param)])
                for param in filter(is_sharded, params):
                    step_sharded(self, group, param)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast the state to each parameter's dtype, so it is given only the groups to load."""
        states: list[State] = []

        def withhold(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = [self.defaults | group for group in saved["param_groups"]]  # for settings newer than the state
            states.extend(saved["state"].get(index, {}) for group in groups for index in group["params"])
            return {"state": {}, "param_groups": groups}

        def restore(_: Any) -> None:
            params = chain.from_iterable(group["params"] for group in self.param_groups)
            for param, state in zip(params, states, strict=True):
                for key, value in state.items():
                    is_tensor = isinstance(value, Tensor)
                    self.state[param][key] = value.to(param.device, copy=True) if is_tensor else deepcopy(value)

        with self.register_load_state_dict_pre_hook(withhold), self.register_load_state_dict_post_hook(restore, True):
            super().load_state_dict(state_dict)
