"""The routes that attention can take through PyTorch, and which of them fit a run."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention
from torch.nn.attention import SDPBackend

from ..attention import BAND_FROM, BLOCK, Band, Mask, block_mask, dense_mask

PACKAGES = {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute"}
# There is always room for documents this short on average, a third of FineWeb's, so the capacity seldom changes.
SHORT_DOCUMENT = 256


@dataclass(frozen=True)
class Route:
    masks: Literal["dense", "flex", "varlen"] = "dense"
    backend: SDPBackend | None = None  # of `scaled_dot_product_attention`; None leaves it to PyTorch
    flash: str | None = None  # the FlashAttention that stands in for PyTorch's own

    def activate(self) -> None:
        """PyTorch has one FlashAttention for the whole process."""
        if self.flash != attention.current_flash_attention_impl():
            if self.flash:
                attention.activate_flash_attention_impl(self.flash)
            else:
                attention.restore_flash_attention_impl()

    def capacity(self, tokens: np.ndarray | Tensor, span: int, separator: int | None) -> int:
        """Room for the segments of `tokens` [rows, time], where each `separator` starts a document; 0 if unused."""
        if self.masks != "varlen":
            return 0
        rows, time = tokens.shape
        count = rows * -(-time // (span or time))
        if separator is not None:
            count += max(int((tokens == separator).sum()), rows * (time // SHORT_DOCUMENT - 1))
        return 1 << (count - 1).bit_length()

    def mask(self, documents: Tensor, window: int, span: int, capacity: int, start: int = 0, longest: int = 0) -> Mask:
        """For the queries from `start` on. `documents` [rows, time] numbers each token's document."""
        if span:  # to attention, each stretch is one more document
            documents = documents + torch.arange(documents.size(1), device=documents.device).int() // span
        if self.masks == "varlen" and not start:
            from .varlen import segment_mask  # which imports the compiler

            return segment_mask(documents, window, capacity, longest)
        if documents.size(1) - start > BAND_FROM and (self.masks == "dense" or start):
            return Band(documents, window, start)
        # A tensor, so that one compiled graph serves every window.
        width = torch.full((), window, dtype=torch.int32, device=documents.device)
        return (
            block_mask(documents, width) if self.masks == "flex" and not start else dense_mask(documents, width, start)
        )


# The first of each is the plain one.
CAUSAL = {
    "sdpa": Route(),
    "cudnn": Route(backend=SDPBackend.CUDNN_ATTENTION),
    "flash": Route(backend=SDPBackend.FLASH_ATTENTION),
    "flash3": Route(backend=SDPBackend.FLASH_ATTENTION, flash="FA3"),
    "flash4": Route(backend=SDPBackend.FLASH_ATTENTION, flash="FA4"),
}
MASKED = {
    "dense": Route(),
    "flex": Route("flex"),
    "varlen": Route("varlen"),
    "varlen3": Route("varlen", flash="FA3"),
    "varlen4": Route("varlen", flash="FA4"),
}


def installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # of the package that would hold it
        return False


def fitting(masked: bool, context: int, dtype: torch.dtype, compiled: bool) -> dict[str, Route]:
    """The routes that such a run could take, the plain one first."""

    def fits(route: Route) -> bool:
        if route.masks == "flex":  # uncompiled, it would store every score
            return compiled and context % BLOCK == 0
        return route == Route() or (dtype == torch.bfloat16 and (not route.flash or installed(PACKAGES[route.flash])))

    return {name: route for name, route in (MASKED if masked else CAUSAL).items() if fits(route)}
