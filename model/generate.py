"""Sampling from a trained model, one token at a time."""

from collections.abc import Iterator, Sequence

import torch

from .attention import KVCache
from .gpt import GPT


@torch.no_grad()
def generate(
    model: GPT, prompt: Sequence[int], window: int = 0, temperature: float = 1.0, top_k: int = 0, seed: int = 0
) -> Iterator[int]:
    """Yields tokens without end. A temperature of 0 takes the likeliest, and a `top_k` of 0 considers all."""
    random, device = torch.Generator().manual_seed(seed), model.head.weight.device
    ids, caches = list(prompt[-model.context :]), [KVCache() for _ in model.blocks]
    while True:
        if len(ids) > model.context:  # positions are absolute, so start again from the newer half
            ids, caches = ids[len(ids) // 2 :], [KVCache() for _ in model.blocks]
        logits = model.logits(torch.tensor([ids], device=device), window, caches, last=1)[0, 0].double().cpu()
        best, tokens = logits.topk(min(top_k or len(logits), len(logits)) if temperature else 1)
        probabilities = ((best - best[0]) / (temperature or 1)).softmax(0)
        ids.append(int(tokens[torch.multinomial(probabilities, 1, generator=random)]))
        yield ids[-1]
