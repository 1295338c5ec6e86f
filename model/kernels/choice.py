"""Which fast paths are worth a trial on this card, and the model's kernels once the trials have decided."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import Cap, ModelError
from . import cross_entropy, fp8, mlp, rotary
from .cases import Cases, Run
from .routes import Route, fitting

# The largest difference from the twin, as a share of the twin's largest value.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.03}
FP8_TOLERANCE = 0.15
TRITON_MODULES = {"sum_exp": "cross_entropy_triton", "norm_rotate": "rotary_triton", "relu2_mlp": "mlp_triton"}

Choose = Callable[..., str]  # holds a trial, as `harness.trials.Trials.choose` does


@dataclass(frozen=True)
class Kernels:
    """What a model computes with. The defaults are the twins."""

    sum_exp: Callable[[Tensor, Tensor, Tensor, Cap], tuple[Tensor, Tensor, Tensor]] = cross_entropy.sum_exp
    norm_rotate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] = rotary.norm_rotate
    relu2_mlp: Callable[..., Tensor] = mlp.relu2_mlp
    projection: Callable[[Tensor], fp8.Projection] = fp8.projection
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear  # in the blocks
    attention: Route = Route()  # noqa: RUF009  it is frozen

    def mlp(self, *inputs: Any) -> Tensor:
        """`relu2_mlp`, with FP8 products if `linear` has them."""
        with torch.autocast("cuda", enabled=False):  # which would square in fp32
            function = self.relu2_mlp if self.linear is F.linear else partial(mlp.relu2_mlp, linear=self.linear)
            return function(*inputs)


def untried(name: str, runs: Mapping[str, Run], *, timed: bool, **_: object) -> str:
    """With nobody to hold trials: what the config asks for, and otherwise the plain path."""
    return list(runs)[0 if timed else -1]


def load(field: str) -> Any:
    """The fast version of a function in `Kernels`. Only here is Triton imported."""
    if field in TRITON_MODULES:
        return getattr(importlib.import_module(f".{TRITON_MODULES[field]}", __package__), field)
    return {"projection": fp8.fp8_projection, "linear": fp8.linear}[field]


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def deferred(case: Callable[[Any], Run], version: Callable[[], object]) -> Run:
    """Nothing is imported, made or compiled until the first call, which a remembered verdict never makes."""
    prepared = cache(lambda: case(version()))
    return lambda: prepared()()


def choose_attention(cases: Cases, choose: Choose) -> Route:
    routes, asked = fitting(cases.masked, cases.context, cases.dtype, cases.compiled), cases.config.attention
    plain, forced = next(iter(routes)), asked not in ("auto", "sdpa", "dense")
    if forced and asked not in routes:
        raise ModelError(
            f"model.attention={asked} is not installed, or does not fit this run's masks, precision or compiling; "
            f"one of auto, {', '.join(routes)} would work"
        )
    if asked != "auto" or capability(cases.device) < (8, 0):
        routes = {name: routes[name] for name in (plain, asked) if name in routes}
    runs = {name: deferred(cases.attention, partial(routes.get, name)) for name in routes}
    terms = {"timed": not forced, "forced_by": f"model.attention={asked}" if forced else None}
    route = routes[choose("attention", runs, shapes=cases.shapes(), tolerance=TOLERANCE[cases.dtype], **terms)]
    if any(other.flash for other in routes.values()):
        route.activate()
    return route


def choose_kernels(cases: Cases, choose: Choose) -> Kernels:
    config, card, chosen = cases.config, capability(cases.device), dict[str, Any]()
    modern = card >= (8, 0) and cases.dtype == torch.bfloat16

    def trial(name: str, field: str, plain: str, fast: str, wanted: bool, **terms: object) -> None:
        runs = {plain: deferred(getattr(cases, field), partial(getattr, Kernels(), field))}
        if wanted:
            runs[fast] = deferred(getattr(cases, field), partial(load, field))
        if choose(name, runs, shapes=cases.shapes(), **terms) == fast:
            chosen[field] = load(field)

    def fp8_trial(name: str, field: str, wanted: bool) -> None:
        """FP8 changes the maths, so the config decides on it and a clock never does."""
        wanted = wanted and modern and card >= (8, 9) and config.width % fp8.ALIGNMENT == 0
        trial(name, field, "off", "on", wanted, tolerance=FP8_TOLERANCE, timed=False)

    def kernel(name: str, field: str, used: bool) -> None:
        forced = config.kernels == "triton"
        terms = {"timed": not forced, "forced_by": "model.kernels=triton" if forced else None}
        wanted = used and (forced or (config.kernels == "auto" and modern))
        trial(name, field, "torch", "triton", wanted, tolerance=TOLERANCE[cases.dtype], **terms)

    attention = choose_attention(cases, choose)
    fp8_trial("fp8_head", "projection", config.fp8_head)
    aligned = all(side % fp8.ALIGNMENT == 0 for side in (config.attention_width, config.kv_width, config.mlp_width))
    aligned &= config.architecture == "gpt" or config.attention_width % (2 * fp8.ALIGNMENT) == 0  # for narrow heads
    fp8_trial("fp8_blocks", "linear", config.fp8 and aligned)
    kernel("loss", "sum_exp", True)
    rotates = config.architecture == "gpt" and config.qk_norm and config.positions == "rotary"
    kernel("norm_rotate", "norm_rotate", rotates and not config.grouped)
    kernel("mlp", "relu2_mlp", config.activation == "relu2" and "linear" not in chosen)
    return Kernels(**chosen, attention=attention)
