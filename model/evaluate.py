"""Scoring a trained model on text and on multiple-choice questions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .gpt import GPT
from .loss import chunk_rows

PASS_TOKENS = 2048
# A token belongs to the first band of which it has the share of the scored text.
BANDS = {"frequent": 1e-3, "middling": 1e-4, "rare": 0.0}


def frequency_bands(targets: np.ndarray) -> dict[str, np.ndarray]:
    """Which of `targets` are in each band that has any. A target of -1 is in none."""
    left, bands = targets >= 0, {}
    shares = np.bincount(targets[left])[targets] / left.sum()
    for band, least in BANDS.items():
        bands[band], left = left & (shares >= least), left & (shares < least)
    return {band: chosen for band, chosen in bands.items() if chosen.any()}


@torch.no_grad()
def total_losses(
    model: GPT, inputs: np.ndarray, targets: np.ndarray, window: int, parts: Sequence[np.ndarray]
) -> list[float]:
    """The summed cross-entropy of each part of the [rows, time] `targets`. A part is a mask of that shape."""
    rows, device, totals = max(1, PASS_TOKENS // inputs.shape[1]), model.head.weight.device, [0.0] * len(parts)
    for first in range(0, len(inputs), rows):
        ids, wanted, *masks = (torch.from_numpy(a[first : first + rows]).to(device) for a in (inputs, targets, *parts))
        if not len(used := torch.stack(masks).any((0, 1)).nonzero()):
            continue
        ids, wanted, *masks = (t[:, : int(used[-1]) + 1] for t in (ids, wanted, *masks))
        x = model.features(ids, window)
        copies = model.copies(x, ids, wanted)
        for i, at in enumerate(masks):
            if at.any():
                its = None if copies is None else copies[at][None]
                totals[i] += model.loss(x[at][None], wanted[at][None], None, its).item()
    return totals


@torch.no_grad()
def predicted_counts(model: GPT, ids: Tensor, window: int, segments: int = 0) -> Tensor:
    """How often the model expects each token to follow, over all the positions of `ids` [rows, time]."""
    pieces = (
        model.features(ids, window, segments=segments).flatten(0, 1).split(chunk_rows(model.vocab_size, ids.device))
    )
    return torch.stack([model.unembed(x).softmax(-1).sum(0) for x in pieces]).sum(0)


@torch.no_grad()
def ending_losses(model: GPT, prompt: Sequence[int], endings: Sequence[Sequence[int]], window: int) -> list[float]:
    """The mean cross-entropy of each ending after `prompt`. A row longer than the context loses its start."""
    rows = [torch.tensor([*prompt, *ending][-model.context - 1 :]) for ending in endings]
    ids = pad_sequence(rows, batch_first=True).to(model.head.weight.device)
    features, losses = model.features(ids[:, :-1], window), []
    copies = model.copies(features, ids[:, :-1], ids[:, 1:])
    for i, (row, ending) in enumerate(zip(rows, endings, strict=True)):
        at = slice(i, i + 1), slice(max(0, len(row) - 1 - len(ending)), len(row) - 1)
        total = model.loss(features[at], ids[:, 1:][at], None, None if copies is None else copies[at])
        losses.append(total.item() / features[at].size(1))
    return losses
