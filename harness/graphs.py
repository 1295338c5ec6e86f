"""CUDA graphs: a function's kernels are recorded once, in the warm-up, and replayed with one launch at each step.

A replay runs no Python, and reads the addresses that it recorded. So each graph is kept under all that its call
depended on, and a call that matches none simply runs.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .trials import Trials

TOLERANCE = 0.02  # between rehearsals, whose kernels add in no fixed order


class Graph(NamedTuple):
    replay: Callable[[], None]
    outputs: Any  # each replay writes over these


def record(function: Callable[[], Any], pool: dict[str, Any]) -> Graph:
    """Record `function` and run it once. Graphs with one `pool` share their working memory."""
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread calls CUDA meanwhile, which the default mode takes for an error.
    with torch.cuda.graph(
        graph, pool.setdefault("id", torch.cuda.graph_pool_handle()), capture_error_mode="thread_local"
    ):
        outputs = function()
    graph.replay()
    return Graph(graph.replay, outputs)


def signature(value: Any, addresses: bool) -> Hashable:
    """A tensor's layout and perhaps its address, a dict's identity, and the value of anything else."""
    if isinstance(value, Tensor):
        if value.is_sparse:
            return signature([value._indices(), value._values()], addresses)
        return value.shape, value.dtype, addresses and (value.data_ptr(), value.stride())
    if isinstance(value, list | tuple):
        return tuple(signature(item, addresses) for item in value)
    return id(value) if isinstance(value, dict) else value


class Graphs:
    def __init__(self) -> None:
        self.replaying = self.recording = False
        self.graphs: dict[Hashable, tuple[Sequence[Any], Graph]] = {}  # each with the arguments that it reads
        self.fault: Exception | None = None

    def capture(
        self, function: Callable[..., Any], *, differentiates: Iterable[Tensor] | None = None
    ) -> Callable[..., Any]:
        """`function`, replayed where it can be. What it returns is good until its next call.

        One that `differentiates` parameters also leaves them their gradients. Its arguments are the batch, which is
        new at each step, so they are copied to where the graph reads them.
        """
        copies, parameters, pool = differentiates is not None, list(differentiates or ()), dict[str, Any]()

        def call(arguments: Sequence[Any]) -> tuple[Any, list[Tensor | None]]:
            for parameter in parameters:
                parameter.grad = None
            return function(*arguments), [parameter.grad for parameter in parameters]

        def captured(*arguments: Any) -> Any:
            if not self.replaying:
                return function(*arguments)
            if (key := (captured, signature(arguments, not copies))) in self.graphs:
                held, graph = self.graphs[key]
                for old, new in zip(tree_leaves(held), tree_leaves(arguments), strict=True) if copies else ():
                    if isinstance(old, Tensor):
                        old.copy_(new)
                graph.replay()
            elif self.recording and not self.fault:
                held = tree_map_only(Tensor, Tensor.clone, arguments) if copies else arguments
                try:
                    graph = record(partial(call, held), pool)
                except Exception as error:  # the step must go on, because other ranks are waiting in its collectives
                    self.fault = error
                    return call(arguments)[0]
                self.graphs[key] = held, graph
            else:
                return function(*arguments)
            result, grads = graph.outputs
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad
            return result

        return captured

    def try_out(self, rehearse: Callable[[], list[Tensor]], trials: Trials, shapes: object) -> None:
        """Record the graphs that `rehearse` calls for, and keep them if they win the trial.

        It holds collectives, so it must give every rank the same results: they then all repeat it equally often.
        """

        def run(replaying: bool) -> list[Tensor]:
            self.replaying, self.recording = replaying, not self.graphs
            results = rehearse()
            if replaying and trials.ranks.max(self.fault is not None)[0]:
                raise self.fault or RuntimeError("it failed on another rank")
            return results

        runs = {"off": partial(run, False), "on": partial(run, True)}
        self.replaying = trials.choose("graphs", runs, shapes=shapes, tolerance=TOLERANCE) == "on"
        if self.replaying and not self.graphs:  # the verdict was remembered
            run(True)
        if not self.replaying:
            self.graphs.clear()
        self.recording = False
