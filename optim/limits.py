"""The values that each optimizer setting may take. Configs and optimizers used alone are held to the same limits."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class OptimError(ValueError):
    """A setting, parameter or saved state that the optimizers cannot work with."""


class Limit(NamedTuple):
    allows: Callable[[Any], bool]
    wanted: str


def _one_of(*choices: str) -> Limit:
    return Limit(lambda value: value in choices, "one of " + ", ".join(choices))


def _size(example: float) -> Limit:
    return Limit(lambda value: 0 <= value < math.inf, f"finite and at least 0, such as {example}")


def _count(example: int) -> Limit:
    return Limit(lambda value: value >= 1, f"at least 1, such as {example}")


_DECAY = Limit(lambda value: 0 <= value < 1, "at least 0 and below 1, such as 0.9")
_FRACTION = Limit(lambda value: 0 <= value <= 1, "a fraction from 0 to 1, such as 0.1")

LIMITS = {
    "lr": _size(0.01),
    "lr_scale": _size(0.5),
    "weight_decay": _size(0.01),
    "eps": _size(1e-10),
    "damping": _size(1e-4),
    "clip": _size(1.0),
    "max_side": _size(4096),
    "power": _size(0.5),
    "iterations": _count(5),
    "every": _count(2),
    "refresh_every": _count(10),
    "coefficients": _one_of("polar_express", "original", "track3"),
    "refresh_long_every": _count(10),
    "refresh": _one_of("power", "cholesky", "eigh"),
    "prescale": _one_of("frobenius", "gram"),
    "restraint": _size(0.2),
    "row_floor": _size(0.38),
    "scale": _size(0.3),
    "horizon": Limit(lambda value: 0 < value < math.inf, "finite and above 0, such as 1.1"),
    "shape": _one_of("linear", "cosine"),
    "mix": Limit(lambda value: 0 <= value <= 1, "a fraction from 0 to 1, such as 0.5"),
    "betas": Limit(lambda pair: len(pair) == 2 and all(map(_DECAY.allows, pair)), "two numbers in [0, 1)"),
    **dict.fromkeys(["beta", "beta1", "beta2", "momentum", "momentum_start"], _DECAY),
    **dict.fromkeys(["factor_beta", "normuon_beta", "probability_beta"], _DECAY),
    **dict.fromkeys(["warmup", "cooldown", "floor", "momentum_warmup", "momentum_cooldown"], _FRACTION),
    **dict.fromkeys(["outward", "gate_fade", "gate_free", "start", "end", "blend", "span"], _FRACTION),
}


def check_limits(settings: Mapping[str, Any], prefix: str = "") -> None:
    """Raises OptimError for the first setting out of range, looking inside nested mappings too."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            check_limits(value, f"{prefix}{key}.")
        elif key in LIMITS and value is not None and not LIMITS[key].allows(value):
            raise OptimError(f"{prefix}{key} is {value}, but must be {LIMITS[key].wanted}")
