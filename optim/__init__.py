"""Optimizers that stand alone, and the router that gives each parameter of a model to one of them.

The classes are imported on first use, so that reading `optim.config` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .adamw import AdamW
    from .muon import Muon
    from .router import Router
    from .row_adam import RowAdam
    from .shampoo import Shampoo
    from .soap import SOAP
    from .softmax_muon import SoftmaxMuon

__all__ = ["SOAP", "AdamW", "Muon", "Router", "RowAdam", "Shampoo", "SoftmaxMuon"]

# An optimizer's name in a config, which is also its module's, and its class.
OPTIMIZERS = {
    "adamw": "AdamW",
    "muon": "Muon",
    "row_adam": "RowAdam",
    "shampoo": "Shampoo",
    "soap": "SOAP",
    "softmax_muon": "SoftmaxMuon",
}


def __getattr__(name: str) -> type:
    for module, exported in {**OPTIMIZERS, "router": "Router"}.items():
        if exported == name:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
