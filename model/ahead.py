"""Multi-token prediction, from record 53 of modded-nanogpt: the same logits are scored on later tokens too.

The loss gains Σₖ wₖ·(log Z − logit of the kth token after the target). It needs no more products with the head.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Ahead(NamedTuple):
    targets: Tensor  # [..., tokens, k]; -1 is not scored
    weights: Tensor  # [k]


def look_ahead(targets: Tensor, weights: Tensor) -> Ahead:
    """The tokens that follow each of `targets` [rows, time] in its row, with the rows laid end to end."""
    later = F.pad(targets[:, 1:], (0, len(weights)), value=-1).unfold(1, len(weights), 1)
    return Ahead(later.flatten(0, 1), weights)


def ahead_loss(logits: Tensor, listed: Tensor, weights: Tensor, log_sum: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss on `logits` [..., k], and its derivatives in them and in `log_sum`, the candidates' log Z.

    As the first target does, a later one that is not `listed` among the candidates joins them for its own term.
    """
    log_sum = log_sum[..., None]
    partition = torch.where(listed, log_sum, torch.logaddexp(log_sum, logits))
    grads = weights * (log_sum - partition).exp()
    return (weights * (partition - logits)).sum(-1), -grads, grads.sum(-1)
