"""Sampling from a trained model, one token at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .attention import KVCache
from .gpt import GPT
from .layers import Linear


def lay_out_for_decoding(model: GPT) -> None:
    """Store each matrix input by input. A CPU then multiplies one token by it in about two thirds of the time."""
    for layer in model.modules():
        if isinstance(layer, Linear) and layer.weight.is_cpu:
            layer.weight.data = layer.weight.data.flatten(0, -2).T.contiguous().T.view_as(layer.weight)


def chances(logits: np.ndarray, temperature: float, top_k: int = 0, top_p: float = 1.0) -> np.ndarray:
    """Each token's chance, up to a common factor.

    Of the `top_k` likeliest, only the fewest that hold `top_p` of their sum stay. So does a tie with the last of them.
    """
    with np.errstate(over="ignore"):  # at a temperature near 0
        weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    if not top_k and top_p == 1:
        return weights
    best = np.sort(weights)[::-1][: top_k or None]
    sums = best.cumsum()
    return weights * (weights >= best[sums.searchsorted(top_p * sums[-1])])


@torch.inference_mode()
def generate(
    model: GPT,
    prompt: Sequence[int],
    window: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    top_p: float = 1.0,
) -> Iterator[int]:
    """Yields tokens without end. A temperature of 0 takes the likeliest, and a `top_k` of 0 considers all."""
    random, device = np.random.default_rng(seed), model.head.weight.device
    ids, caches = np.array(prompt[-model.context :], np.int64), [KVCache() for _ in model.blocks]
    while True:
        if len(ids) > model.context:  # positions are absolute, so start again from the newer half
            ids, caches = ids[len(ids) // 2 :], [KVCache() for _ in model.blocks]
        logits = model.logits(torch.from_numpy(ids[None]).to(device), window, caches, last=1)[0, 0].cpu().numpy()
        if temperature:
            sums = chances(logits, temperature, top_k, top_p).cumsum()
        token = int(sums.searchsorted(random.random() * sums[-1], "right") if temperature else logits.argmax())
        ids = np.append(ids, token)
        yield token
