"""A model's outputs on fixed tokens. Saved beside its weights, they tell whether other code computes the same function.

Stored checkpoints hold these outputs, so the tokens and what is kept of each output must never change.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .errors import UsageError

TOKENS, LOGIT_TOKENS, KEPT_VALUES = 512, 32, 4096
TOLERANCE = 1e-4  # of an output's norm


def plain_view(model: Any) -> Any:
    """A model that shares the weights of `model` and computes in fp32. Take it before `model` is accelerated."""
    shared = [*model.parameters(), *model.buffers(), *(module._buffers for module in model.modules())]
    view = copy.deepcopy(model, {id(item): item for item in shared})
    view.dtype = torch.float32
    return view.eval()


def tokens(model: Any) -> Tensor:
    length, end_of_text = min(model.context, TOKENS), model.vocab_size - 1
    ids = ((torch.arange(length) ** 2 // 3 % 97) ** 3 % end_of_text)[None]  # few distinct tokens, so that n-grams recur
    ids[:, length // 3] = end_of_text
    return ids


@torch.no_grad()
def outputs(model: Any) -> dict[str, Tensor]:
    """Evenly spaced values of each output. The features show a change that a head near zero would hide."""
    ids = tokens(model).to(model.head.weight.device)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(ids.device.type, enabled=False):
            whole = {
                "features": model.features(ids),
                "windowed": model.features(ids, ids.size(1) // 4),
                "logits": model.logits(ids[:, :LOGIT_TOKENS]),
            }
    finally:
        torch.set_float32_matmul_precision(precision)
    return {name: x.flatten()[:: x.numel() // KEPT_VALUES | 1].nan_to_num().cpu() for name, x in whole.items()}


def load_checked(model: Any, weights: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Load `weights` into a plain model, and refuse unless it gives the `saved` outputs. Old checkpoints have none."""
    model.load_weights(weights)
    check(model, saved)


def check(model: Any, saved: Mapping[str, Tensor]) -> None:
    now = outputs(model) if saved else {}
    for name, then in saved.items():
        if now[name].shape != then.shape or (now[name] - then).norm() > TOLERANCE * then.norm():
            raise UsageError("the model's code has changed, and these weights no longer give the outputs that they did")
