"""Optimizers that stand alone, and the router that gives each parameter of a model to one of them.

The classes are imported on first use, so that reading `optim.config` does not import torch.
"""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from .limits import OptimError

if TYPE_CHECKING:
    from .adamw import AdamW
    from .muon import Muon
    from .router import Router
    from .row_adam import RowAdam
    from .shampoo import Shampoo
    from .soap import SOAP
    from .softmax_muon import SoftmaxMuon

__all__ = ["SOAP", "AdamW", "Muon", "Router", "RowAdam", "Shampoo", "SoftmaxMuon"]


def class_in(module: str) -> type:
    """The class that a module is named after, as `row_adam` is after RowAdam."""
    wanted = module.replace("_", "").lower()
    path = Path(__file__).with_name(f"{module}.py")
    for name, value in vars(import_module(f".{module}", __name__)).items() if path.exists() else ():
        if name.lower() == wanted and isinstance(value, type):
            return value
    raise OptimError(f"the optimizer {module} needs a class {module.title().replace('_', '')} in {path}")


def __getattr__(name: str) -> type:
    for module in iter_modules(__path__):
        if name[0].isupper() and module.name.replace("_", "") == name.lower():
            return class_in(module.name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
