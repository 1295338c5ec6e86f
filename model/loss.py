"""The head and its cross-entropy as one operation, in chunks, so that the full logits are never stored."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels.choice import Kernels
from .kernels.cross_entropy import softcap
from .kernels.fp8 import ALIGNMENT, projection
from .sampler import Candidates

# Logits in a chunk: enough to stay in a CPU's cache, or to fill a GPU.
CPU_CHUNK, GPU_CHUNK = 2**21, 2**29


def chunk_rows(columns: int, device: torch.device) -> int:
    if device.type == "cpu":
        return max(1, CPU_CHUNK // columns)
    return 2 ** ((GPU_CHUNK // columns).bit_length() - 1)  # a power of two fills whole tiles


class HeadLoss(torch.autograd.Function):
    """Summed cross-entropy of cap(x·weightᵀ). The forward pass finds the gradients too, while each chunk is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,  # [tokens, width]
        weight: Tensor,  # [padded vocabulary, width]
        targets: Tensor,  # [tokens]; -1 is not scored
        offsets: Tensor,  # [padded vocabulary], added after the cap
        ids: Tensor | None,  # the rows of `weight` that compete with each target, if not all
        cap: float,
        kernels: Kernels,
        differentiate: bool,
    ) -> Tensor:
        scored, targets = targets >= 0, targets.clamp_min(0)
        if ids is None:
            rivals, rival_offsets, skip = weight.to(x.dtype), offsets, targets.int()
        else:
            rivals, rival_offsets = weight.index_select(0, ids).to(x.dtype), offsets[ids]
            columns = torch.full_like(offsets, -1, dtype=torch.int32)
            columns[ids] = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
            skip = columns[targets]

        # A target need not be a candidate, so its logit is a product of its own.
        wide_x, target_rows = x.to(weight.dtype), weight.index_select(0, targets)
        target_logits, target_slopes = softcap((wide_x * target_rows).sum(1), cap)
        target_logits = target_logits + offsets[targets]

        losses, x_grad, rival_grad = torch.empty_like(target_logits), torch.empty_like(x), None
        project = (kernels.projection if differentiate else projection)(rivals)  # validation is never in FP8
        rows = chunk_rows(len(rivals), x.device)
        for start in range(0, len(x), rows):
            chunk = slice(start, start + rows)
            shift, total, slopes = kernels.exponentiate(project(x[chunk]), rival_offsets, skip[chunk], cap)
            log_partition = torch.logaddexp(shift + total.log(), target_logits[chunk])
            losses[chunk] = log_partition - target_logits[chunk]
            if differentiate:
                share = ((shift - log_partition).exp() * scored[chunk])[:, None]
                x_grad[chunk] = (slopes @ rivals) * share
                part = slopes.T @ (wide_x[chunk] * share).to(x.dtype)
                rival_grad = part.to(weight.dtype) if rival_grad is None else rival_grad.add_(part)
            del slopes  # before the next chunk is made

        if rival_grad is not None:
            pull = (torch.expm1(-losses) * target_slopes * scored)[:, None]  # ∂loss/∂(the target's raw logit)
            weight_grad = rival_grad if ids is None else torch.zeros_like(weight).index_copy_(0, ids, rival_grad)
            weight_grad.index_add_(0, targets, wide_x * pull)
            ctx.save_for_backward(torch.addcmul(x_grad, target_rows, pull).to(x.dtype), weight_grad)
        return (losses * scored).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * grad, weight_grad * grad, *[None] * 6


def head_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocab_size: int,
    cap: float,
    kernels: Kernels,
    candidates: Candidates | None = None,
) -> Tensor:
    """Cross-entropy summed over the targets. Rows of `weight` past `vocab_size` are padding and take no part.

    With `candidates`, each target competes with those alone, and every logit is lowered by the log of its token's
    chance of being one, so that the best predictor is still the true distribution.
    """
    if bias is not None:  # one more input channel, always 1, padded to keep the products aligned
        x = F.pad(F.pad(x, (0, 1), value=1.0), (0, ALIGNMENT - 1))
        weight = F.pad(torch.cat([weight, bias[:, None]], dim=1), (0, ALIGNMENT - 1))
    ids, offsets = (
        (None, weight.new_zeros(vocab_size)) if candidates is None else (candidates.ids, -candidates.log_chance)
    )
    offsets = F.pad(offsets, (0, len(weight) - vocab_size), value=-torch.inf)
    differentiate = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return HeadLoss.apply(x, weight, targets, offsets, ids, cap, kernels, differentiate)
