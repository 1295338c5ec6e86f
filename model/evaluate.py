"""Scoring a trained model on text and on multiple-choice questions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from .gpt import GPT

PASS_TOKENS = 8192


@torch.no_grad()
def total_loss(model: GPT, inputs: np.ndarray, targets: np.ndarray, window: int) -> float:
    """Summed cross-entropy of [rows, time] targets, leaving out those of -1."""
    rows, device = max(1, PASS_TOKENS // inputs.shape[1]), model.head.weight.device
    x, y = (torch.from_numpy(array).to(device).split(rows) for array in (inputs, targets))
    return sum(model.score(*batch, window).item() for batch in zip(x, y, strict=True))


@torch.no_grad()
def ending_losses(model: GPT, prompt: Sequence[int], endings: Sequence[Sequence[int]], window: int) -> list[float]:
    """The mean cross-entropy of each ending after `prompt`. A row longer than the context loses its start."""
    rows = [torch.tensor([*prompt, *ending][-model.context - 1 :]) for ending in endings]
    ids = pad_sequence(rows, batch_first=True).to(model.head.weight.device)
    features, losses = model.features(ids[:, :-1], window), []
    for x, targets, row, ending in zip(features, ids[:, 1:], rows, endings, strict=True):
        span = slice(max(0, len(row) - 1 - len(ending)), len(row) - 1)
        losses.append(model.loss(x[None, span], targets[None, span], None).item() / (span.stop - span.start))
    return losses
