"""The GPT's methods that concern speed alone: taking up fast paths, and estimating what a token costs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .kernels.cases import Cases
from .kernels.choice import Choose, choose_kernels, untried
from .loss import chunk_loss

if TYPE_CHECKING:
    from .gpt import GPT


def accelerate(
    model: "GPT",
    compile: bool,
    windows: Sequence[int] = (0,),
    rows: int = 1,
    blocks: bool = False,
    choose: Choose = untried,
) -> None:
    """Take up the fast paths that `choose` picks for passes of so many `rows` under these `windows`, and compile.

    With `blocks`, one compiled block serves all the layers, which is ready sooner than the whole trunk.
    """
    head = model.head.weight
    cases = Cases(model.config, len(head), rows, model.context, windows, head.device, model.dtype, compile)
    model.kernels = choose_kernels(cases, choose)
    if not compile:
        return
    compiled = partial(torch.compile, dynamic=False)
    model.chunk_loss = compiled(chunk_loss)
    if model.pointer:
        model.pointer.forward = compiled(model.pointer.forward)  # type: ignore[method-assign]
    for name in ("stem", "finish") if blocks else ("trunk",):
        setattr(model, name, compiled(getattr(model, name)))
    if blocks:
        model.skip = unaliased(compiled(model.skip))  # type: ignore[method-assign]
        for block in model.blocks:
            block.forward = unaliased(compiled(block.forward))


def unaliased(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In one layer the stream may be the very tensor that another argument is, which would compile a second graph."""
    return lambda x, *rest: function(x.view_as(x), *rest)


def flops_per_token(model: "GPT", window: int = 0, candidates: int = 0) -> float:
    """The matrix products of a forward and a backward pass. Attention counts only the keys that a query sees,
    and not at all under a document mask, where that depends on the text."""
    config, span = model.config, min(model.config.attention_span or model.context, model.context)
    window = min(window or span, span)
    keys = 0 if config.document_mask else window * (1 - (window - 1) / (2 * span))
    hidden = sum(p.numel() for p, role in model.roles().values() if role == "hidden")
    head = config.width * (candidates or model.vocab_size)
    pointer = model.pointer.flops_per_token(model.context, config.pointer_window) if model.pointer else 0
    return pointer + 6 * (hidden + head + 2 * config.layers * config.attention_width * keys)


def bytes_per_token(model: "GPT") -> int:
    """A generous estimate of the activations that one token keeps for the backward pass."""
    config = model.config
    tables = 2 + config.ngrams + config.value_embeddings + config.recall + config.topic
    block = 14 * config.width + (4 if config.activation == "swiglu" else 3) * config.mlp_width
    stream = config.layers * block * model.dtype.itemsize + config.width * (8 * tables + 32)
    return stream + (model.pointer.bytes_per_token(model.context, config.pointer_window) if model.pointer else 0)
