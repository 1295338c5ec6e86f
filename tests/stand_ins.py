"""CPU stand-ins for PyTorch's GPU kernels, so that the code around them runs for real."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F

from gpt_speedrun.harness.ranks import Ranks
from gpt_speedrun.harness.trials import Trials


def trials_in(folder, device="cpu"):
    return Trials(Ranks(0, 1, torch.device(device)), folder, "")


def fp8_on_cpu(monkeypatch):
    """torch 2.11 emulates FP8 on a CPU only under the older name."""

    def scaled_mm(a, b, a_scale, a_recipe, b_scale, b_recipe, output_dtype, use_fast_accum):
        return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=output_dtype, use_fast_accum=use_fast_accum)

    if torch.__version__ < "2.12":
        monkeypatch.setattr(F, "scaled_mm", scaled_mm)


def chances(q, k, starts, longest, scale, window_size_left, window_size_right, **_):
    """[heads, tokens, tokens], by FlashAttention's rule for packed sequences."""
    lengths = starts.diff()
    assert starts.dtype == torch.int32 and starts[0] == 0 and starts[-1] == len(q) and lengths.max() <= longest
    sequence, gap = torch.repeat_interleave(lengths), torch.arange(len(q))[:, None] - torch.arange(len(q))
    seen = (sequence[:, None] == sequence) & (gap <= window_size_left) & (-gap <= window_size_right)
    return (scale * torch.einsum("qhd,khd->hqk", q.float(), k.float())).masked_fill(~seen, -torch.inf).softmax(-1)


def flash_forward(q, k, v, starts, _, longest, *unused, **options):
    out = torch.einsum("hqk,khd->qhd", chances(q, k, starts, longest, **options), v.float())
    return torch.empty_like(q).copy_(out), torch.zeros(q.size(1), len(q)), *(torch.empty(0) for _ in range(3))


def flash_backward(grad, q, k, v, out, lse, starts, _, longest, *unused, **options):
    p, grad = chances(q, k, starts, longest, **options), grad.float()
    p_grad = torch.einsum("qhd,khd->hqk", grad, v.float())
    scores = options["scale"] * p * (p_grad - (p * p_grad).sum(-1, keepdim=True))
    parts = (q, scores, k), (k, scores.mT, q), (v, p.mT, grad)
    return tuple(torch.empty_like(x).copy_(torch.einsum("hab,bhd->ahd", w, y.float())) for x, w, y in parts)


@contextmanager
def varlen_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield
