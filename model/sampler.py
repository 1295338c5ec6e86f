"""Candidates for a sampled softmax, which trains on a part of the vocabulary at each step."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A token's chance of being a candidate grows as its count to this power.
COUNT_POWER = 0.75
# Sets drawn for each step. With only one, a rare token's row of the head gets a large push now and then, and none in
# between; that noise costs far more loss than the small sets do.
GROUPS = 16


class Candidates(NamedTuple):
    ids: Tensor  # [groups, size], distinct in each group
    log_probability: Tensor  # [vocabulary]: the log of each token's chance of being in a group


def inclusion_probabilities(counts: np.ndarray, size: int) -> np.ndarray:
    """Chances that sum to `size`: proportional to the tempered counts, except that none exceeds 1."""
    weights = (counts + 1.0) ** COUNT_POWER
    ordered = np.sort(weights)[::-1]
    # With the i commonest tokens certain, the rest share size - i places. The first i that overfills none is right.
    scales = (size - np.arange(size)) / np.cumsum(ordered[::-1])[::-1][:size]
    return np.minimum(1.0, weights * scales[np.argmax(scales * ordered[:size] <= 1 + 1e-9)])


class CandidateSampler:
    """Draws sets of exactly `size` distinct tokens, each with a known chance, from the seed and the step alone.

    The draw ignores the batch. Taking the batch's own targets would be biased: a document's rare words would be
    candidates far more often than their stated chance, just where the model should learn to expect them.
    """

    def __init__(self, counts: np.ndarray, size: int, seed: int, device: torch.device) -> None:
        self.chances, self.size, self.seed = inclusion_probabilities(counts, size), size, seed
        self.log_probability = torch.from_numpy(np.log(self.chances)).float().to(device)

    def draw(self, step: int, seq_len: int) -> Candidates:
        """Sets that divide a row evenly, so that a token meets the same one however the batch is split."""
        # Systematic sampling: lay the chances end to end in a random order, and take a token at every whole unit.
        # The sets start at evenly spaced points, so that together they cover the vocabulary evenly.
        groups = math.gcd(GROUPS, seq_len)
        random = np.random.default_rng([self.seed, step])
        order = random.permutation(len(self.chances))
        ends, points = np.cumsum(self.chances[order])[:-1], groups * self.size
        before = np.ceil(groups * ends - random.random()).astype(int).clip(max=points)  # points before each end
        ids = order.repeat(np.diff(before, prepend=0, append=points)).reshape(self.size, groups).T.copy()
        drawn = torch.from_numpy(ids)
        if self.log_probability.is_cuda:  # a copy from memory that is not pinned may wait for the GPU
            drawn = drawn.pin_memory()
        return Candidates(drawn.to(self.log_probability.device, non_blocking=True), self.log_probability)
