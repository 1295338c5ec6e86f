"""The head and its cross-entropy as one operation, in chunks, so that the full logits are never stored."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .ahead import Ahead, ahead_loss
from .config import Cap
from .kernels.choice import Kernels
from .kernels.cross_entropy import softcap
from .kernels.fp8 import ALIGNMENT, Projection, projection
from .pointer import mixed_loss
from .sampler import Candidates

# Logits in a chunk: enough to stay in a CPU's last cache, or to fill a GPU.
CPU_CHUNK, GPU_CHUNK = 2**23, 2**30
CPU_ROWS = 512  # the fewest in a chunk, each of which costs a pass over the head's whole gradient


def chunk_rows(columns: int, device: torch.device) -> int:
    if device.type == "cpu":
        return max(CPU_ROWS, CPU_CHUNK // columns)
    return 2 ** ((GPU_CHUNK // columns).bit_length() - 1)  # a power of two fills whole tiles


def chunk_loss(
    x: Tensor,  # [..., tokens, width]; a sampled softmax has a leading axis of groups
    targets: Tensor,  # [..., tokens]; -1 is not scored
    skip: Tensor,  # [..., tokens]: where the target is among the negatives, or -1
    negatives: Tensor,  # [..., columns, width]: the rows of `weight` that compete with each target
    negative_offsets: Tensor,  # [..., columns]
    weight: Tensor,
    offsets: Tensor,
    cap: Cap,
    project: Projection,
    sum_exp: Callable[..., tuple[Tensor, Tensor, Tensor]],
    differentiate: bool,
    copies: Tensor | None = None,  # [..., tokens, 3], from a `Pointer`
    ahead: Ahead | None = None,
    listed: Tensor | None = None,  # whether each of its targets is among the negatives
) -> tuple[Tensor, ...]:
    """The summed loss; if asked, also its gradients in x, the negatives, the targets' rows of `weight` and `copies`."""
    scored, targets = targets >= 0, targets.clamp_min(0)
    # A target need not be among the negatives, so its logit is a product of its own.
    x32, target_rows = x.to(weight.dtype), F.embedding(targets, weight)
    capped, target_derivatives = softcap((x32 * target_rows).sum(-1), cap)
    target_logits = capped + offsets[targets]

    shift, total, derivatives = sum_exp(project(x), negative_offsets, skip, cap)
    log_partition = torch.logaddexp(shift + total.log(), target_logits)
    losses = log_partition - target_logits
    scale = (shift - log_partition).exp()  # turns the derivatives into ∂loss/∂logits
    target_grad, copy_grads = torch.expm1(-losses), []  # ∂loss/∂(the target's logit)
    if copies is not None:
        log_sum = torch.logaddexp(shift + total.log(), capped)  # the target counts once, whatever its chance
        losses, share, sum_grad, copy_grad = mixed_loss(losses, capped, log_sum, copies, cap)
        scale = share * scale + sum_grad * (shift - log_sum).exp()
        target_grad = share * target_grad + sum_grad * (capped - log_sum).exp()
        copy_grads = [copy_grad * scored[..., None]]
    if ahead is not None and listed is not None:
        later, weights = ahead.targets.clamp_min(0), ahead.weights * (ahead.targets >= 0)
        later_rows, own = F.embedding(later, weight), torch.where(skip >= 0, target_logits, -torch.inf)
        later_logits, slopes = softcap((x32[..., None, :] * later_rows).sum(-1), cap)
        log_sum = torch.logaddexp(shift + total.log(), own)
        more, later_grads, sum_grad = ahead_loss(later_logits + offsets[later], listed, weights, log_sum)
        losses, later_grads = losses + more, (later_grads * slopes * scored[..., None])[..., None]
        scale, target_grad = scale + sum_grad * (shift - log_sum).exp(), target_grad + sum_grad * (own - log_sum).exp()
    if not differentiate:
        return ((losses * scored).sum(),)
    scale, target_grad = (scale * scored)[..., None], (target_grad * target_derivatives * scored)[..., None]
    x_grad, row_grads = (derivatives @ negatives) * scale + target_rows * target_grad, x32 * target_grad
    if ahead is not None:
        x_grad = x_grad + (later_rows * later_grads).sum(-2)
        row_grads = x32[..., None, :] * torch.cat([target_grad[..., None], later_grads], -2)
    negative_grads = derivatives.mT @ (x32 * scale).to(x.dtype)
    return (losses * scored).sum(), x_grad.to(x.dtype), negative_grads, row_grads, *copy_grads


class HeadLoss(torch.autograd.Function):
    """Summed cross-entropy of cap(x·weightᵀ) + offsets. The forward pass finds the gradients too, chunk by chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        copies: Tensor | None,
        targets: Tensor,
        ahead: Ahead | None,
        offsets: Tensor,
        ids: Tensor | None,  # [groups, columns]: each group's negatives, if not the whole vocabulary
        cap: Cap,
        kernels: Kernels,
        each_chunk: Callable[..., tuple[Tensor, ...]],
        differentiate: bool,
    ) -> Tensor:
        if ids is None:
            negatives, negative_offsets, skip = weight.to(x.dtype), offsets, targets.int()
            listed = None if ahead is None else ahead.targets >= 0
        else:
            negatives, negative_offsets = F.embedding(ids, weight).to(x.dtype), offsets[ids]
            column = torch.arange(ids.size(1), dtype=torch.int32, device=ids.device).expand_as(ids)
            places = column.new_full((len(ids), len(weight)), -1).scatter_(1, ids, column)
            skip, later = places.gather(1, targets.clamp_min(0)), None if ahead is None else ahead.targets.clamp_min(0)
            listed = None if later is None else places.gather(1, later.flatten(1)).view_as(later) >= 0
        project = (kernels.projection if differentiate else projection)(negatives)  # validation is never in FP8
        shared = negatives, negative_offsets, weight, offsets, cap, project, kernels.sum_exp, differentiate

        loss, x_grads, copy_grads = weight.new_zeros(()), [], []
        weight_grad = torch.zeros_like(weight) if differentiate else None
        rows = chunk_rows(negative_offsets.numel(), x.device)
        for i, chunk in enumerate(zip(x.split(rows, -2), targets.split(rows, -1), skip.split(rows, -1), strict=True)):
            extras = copies, None if ahead is None else ahead.targets, listed
            its_copies, later, its_listed = (None if t is None else t.split(rows, -2)[i] for t in extras)
            its_ahead = None if ahead is None or later is None else Ahead(later, ahead.weights)
            part, *grads = each_chunk(*chunk, *shared, its_copies, its_ahead, its_listed)
            loss += part
            if weight_grad is not None:
                x_grads.append(grads[0])
                copy_grads += grads[3:]
                if ids is None:
                    weight_grad += grads[1]
                else:
                    weight_grad.index_add_(0, ids.flatten(), grads[1].flatten(0, 1).to(weight.dtype))
                trained = chunk[1] if later is None else torch.cat([chunk[1][..., None], later], -1)
                weight_grad.index_add_(0, trained.clamp_min(0).flatten(), grads[2].flatten(0, -2))
            del grads  # before the next chunk is made
        if differentiate:
            ctx.save_for_backward(
                torch.cat(x_grads, -2), weight_grad, torch.cat(copy_grads, -2) if copy_grads else None
            )
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * grad for saved in ctx.saved_tensors), *[None] * 8


def head_loss(
    x: Tensor,  # [tokens, width]
    weight: Tensor,  # [padded vocabulary, width]
    bias: Tensor | None,
    targets: Tensor,  # [tokens]; -1 is not scored
    vocab_size: int,
    cap: Cap,
    kernels: Kernels,
    candidates: Candidates | None = None,
    each_chunk: Callable[..., tuple[Tensor, ...]] = chunk_loss,  # or a compiled copy
    copies: Tensor | None = None,  # [tokens, 3]: what a `Pointer` returns, to score its mixture with the head
    ahead: Ahead | None = None,
) -> Tensor:
    """Cross-entropy summed over the targets. Rows of `weight` past `vocab_size` are padding and take no part.

    With `candidates`, target i competes only with set i modulo their number, and every logit is lowered by the log of
    its token's chance of being in a set, so that the best predictor is still the true distribution.
    """
    if bias is not None:  # one more input channel, always 1, padded to keep the products aligned
        x = F.pad(F.pad(x, (0, 1), value=1.0), (0, ALIGNMENT - 1))
        weight = F.pad(torch.cat([weight, bias[:, None]], dim=1), (0, ALIGNMENT - 1))
    ids, offsets = None, weight.new_zeros(vocab_size)
    if candidates is not None:
        ids, offsets = candidates.ids, -candidates.log_probability
        x, targets = in_groups(x, len(ids)), in_groups(targets, len(ids))
        copies = None if copies is None else in_groups(copies, len(ids))
        ahead = None if ahead is None else ahead._replace(targets=in_groups(ahead.targets, len(ids)))
    offsets = F.pad(offsets, (0, len(weight) - vocab_size), value=-torch.inf)
    differentiate = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, copies))
    return HeadLoss.apply(x, weight, copies, targets, ahead, offsets, ids, cap, kernels, each_chunk, differentiate)


def in_groups(values: Tensor, groups: int) -> Tensor:
    return values.unflatten(0, (-1, groups)).transpose(0, 1).contiguous()
