"""Each parameter's role, learning-rate scale and own settings, once `optim.groups` has had its say."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from .config import ROLES, OptimConfig, OptimError


@dataclass(frozen=True)
class Treatment:
    role: str
    lr_scale: float = 1.0  # 0 is frozen
    # None is the optimizer's own.
    weight_decay: float | None = None
    beta1: float | None = None
    beta2: float | None = None
    gate: bool | None = None

    def changes(self) -> dict[str, Any]:
        keys = "weight_decay", "beta1", "beta2", "gate"
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    def settings(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The changes, under the names that an optimizer with this `group` has for them."""
        changes = self.changes()
        if changes.keys() & {"beta1", "beta2"} and "betas" in group:
            changes["betas"] = tuple(changes.pop(f"beta{i}", beta) for i, beta in enumerate(group["betas"], 1))
        return changes


def treatments(parameters: Mapping[str, tuple[Tensor, str]], config: OptimConfig) -> dict[str, Treatment]:
    """By parameter name. A later group overrides what it sets, and a parameter that needs no gradient is frozen."""
    if not parameters:
        raise OptimError("the router was given no parameters")
    result = {name: Treatment(role) for name, (_, role) in parameters.items()}
    uses = {role: getattr(config, role).use for role in ROLES}
    for group in config.groups:
        names = [name for name in parameters if fnmatchcase(name, group.match)]
        if group.only:
            names = [name for name in names if uses.get(result[name].role) == group.only]
        elif not names:
            (nearest,) = get_close_matches(group.match, parameters, 1, 0)
            raise OptimError(f"optim.groups: {group.match} matches no parameter; the nearest name is {nearest}")
        changes = {
            key: value for key, value in asdict(group).items() if key not in ("match", "only") and value is not None
        }
        result |= {name: replace(result[name], **changes) for name in names}

    if len(heads := [name for name in result if result[name].role == "head"]) > 1:
        raise OptimError(f"{' and '.join(heads)} have the role head, which only one parameter may have")
    first_names: dict[int, str] = {}
    for name, (param, _) in parameters.items():
        if (role := result[name].role) not in ROLES:
            raise OptimError(f"{name} has the role {role!r}, which has no optimizer: use one of {', '.join(ROLES)}")
        if role != "vector" and param.ndim not in ((2, 3) if role == "hidden" else (2,)):
            raise OptimError(f"{name} has shape {tuple(param.shape)}, but the role {role} is for matrices")
        if (first := first_names.setdefault(id(param), name)) != name:
            raise OptimError(f"{name} and {first} are one parameter: list it once, under one role")
        if not param.requires_grad:
            result[name] = replace(result[name], lr_scale=0.0)
    return result
