"""From `optim.<role>.use` to an optimizer's class and its keyword arguments. Only training calls this."""

import inspect
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from .adamw import AdamW
from .cautious_adam import CautiousAdam
from .config import OptimConfig, OptimError
from .muon import Muon
from .row_adam import RowAdam
from .shampoo import Shampoo
from .soap import SOAP
from .soap_muon import SOAPMuon
from .softmax_muon import SoftmaxMuon

BUILT_IN = {
    "adamw": AdamW,
    "cautious_adam": CautiousAdam,
    "muon": Muon,
    "row_adam": RowAdam,
    "shampoo": Shampoo,
    "soap": SOAP,
    "soap_muon": SOAPMuon,
    "softmax_muon": SoftmaxMuon,
}


class Choice(NamedTuple):
    role: str
    name: str
    kind: type[Any]
    arguments: dict[str, Any]

    def refusal(self, reason: str) -> OptimError:
        return OptimError(f"optim.{self.role}.use={self.name} {reason}")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def choose(config: OptimConfig, role: str) -> Choice:
    section = getattr(config, role)
    if section.use in BUILT_IN:
        return Choice(role, section.use, BUILT_IN[section.use], config.arguments(role))
    choice = Choice(role, section.use, object, {})
    sys.path.append(str(Path.cwd()))  # so that a file of one's own needs no installing
    try:
        kind = resolve_name(section.use)
    except Exception as error:  # whatever the module's own code raises
        raise choice.refusal(f"cannot be imported ({first_line(error)})") from None
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise choice.refusal("is not a subclass of torch.optim.Optimizer")

    # A subclass of one of ours starts from that one's tuned settings, as far as it takes them.
    takes, arguments = inspect.signature(kind).parameters, {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    for name in section.choices():
        if issubclass(kind, BUILT_IN[name]):
            arguments = {key: value for key, value in config.arguments(role, name).items() if takes_any or key in takes}
    arguments |= {key: tuple(value) if isinstance(value, list) else value for key, value in section.args.items()}
    return choice._replace(kind=kind, arguments=arguments)
