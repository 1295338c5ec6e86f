"""Optimizers that stand alone, and the router that gives each parameter of a model to one of them.

The classes are imported on first use, so that reading `optim.config` does not import torch.
"""

__lazy_modules__ = [
    f"{__name__}.{name}"
    for name in ("adamw", "cautious_adam", "muon", "router", "row_adam", "shampoo", "soap", "soap_muon", "softmax_muon")
]

from .adamw import AdamW
from .cautious_adam import CautiousAdam
from .muon import Muon
from .router import Router
from .row_adam import RowAdam
from .shampoo import Shampoo
from .soap import SOAP
from .soap_muon import SOAPMuon
from .softmax_muon import SoftmaxMuon

__all__ = ["SOAP", "AdamW", "CautiousAdam", "Muon", "Router", "RowAdam", "SOAPMuon", "Shampoo", "SoftmaxMuon"]
