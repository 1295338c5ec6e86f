"""Time each Triton kernel beside its compiled PyTorch twin, forward and backward, on a GPU.

The head's loss is also set beside plain compiled logits, and beside Liger-Kernel if that is installed. Each figure is
a median, and the memory is the most that a call adds to what its inputs take.
"""

__lazy_modules__ = [
    "torch",
    "gpt_speedrun.model.kernels.choice",
    "gpt_speedrun.model.kernels.cross_entropy",
    "gpt_speedrun.model.kernels.rotary",
    "gpt_speedrun.model.loss",
    "gpt_speedrun.optim.products",
]

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.model.kernels.choice import Kernels, load
from gpt_speedrun.model.kernels.cross_entropy import softcap
from gpt_speedrun.model.kernels.rotary import rotary_angles
from gpt_speedrun.model.loss import chunk_loss, head_loss
from gpt_speedrun.optim.products import torch_symmetric_product
from gpt_speedrun.scripts._racing import at_least, count_gpus

HEAD_DIM, VOCAB_SIZE, CAP = 128, 50304, 15.0


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=at_least(1), default=48, help="rows of 1,024 tokens in a pass (default: 48)")
    parser.add_argument("--heads", type=at_least(1), default=6, help="the width, in heads of 128 (default: 6)")


def run(args: Namespace) -> None:
    if not count_gpus():
        raise UsageError("`speedrun bench kernels` needs a CUDA GPU and found none")
    from triton.testing import do_bench

    print(f"{args.rows * 1024:,} tokens of width {args.heads * HEAD_DIM}, in bf16, on {torch.cuda.get_device_name()}")
    for name, call in cases(args.rows, 1024, args.heads, VOCAB_SIZE, torch.device("cuda")).items():
        try:
            milliseconds = do_bench(call, warmup=100, rep=500, return_mode="median")
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            call()
            result = f"{milliseconds:9.3f} ms{(torch.cuda.max_memory_allocated() - before) / 2**20:9,.0f} MiB"
        except Exception as error:  # such as plain logits that do not fit; the other rows still count
            result = f"failed: {type(error).__name__}: {error}".splitlines()[0]
        print(f"{name:<42}{result}", flush=True)


def cases(rows: int, time: int, heads: int, vocab_size: int, device: Any) -> dict[str, Callable[[], object]]:
    from gpt_speedrun.optim.symmetric_kernel import triton_symmetric_product

    width, twins, compiled = heads * HEAD_DIM, Kernels(), partial(torch.compile, dynamic=False)

    def normal(*shape: int, std: float = 0.03, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return (std * torch.randn(shape, device=device)).to(dtype).requires_grad_()

    def both_ways(function: Callable, *inputs: torch.Tensor) -> Callable[[], object]:
        def call() -> object:
            out = function(*inputs)
            return torch.autograd.grad(out, inputs, out)  # any gradient of the right shape will do

        return call

    x, qkv = normal(rows * time, width, std=1), normal(rows, time, 3, heads, HEAD_DIM, std=1)
    up, down, head = normal(4 * width, width), normal(width, 4 * width), normal(vocab_size, width, dtype=torch.float32)
    angles, targets = rotary_angles(time, HEAD_DIM).to(device), torch.randint(vocab_size, (len(x),), device=device)
    stack = normal(24, width, 4 * width).detach()
    gram = stack, stack.mT, None, 1.0, 1.0, stack.dtype

    def fused(kernels: Kernels) -> Callable[[], object]:
        chunk = compiled(chunk_loss)  # as in the model
        return both_ways(lambda x, w: head_loss(x, w, None, targets, vocab_size, CAP, kernels, None, chunk), x, head)

    def plain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        logits = softcap((x @ weight.to(x.dtype).T).float(), CAP)[0]
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    def liger(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return LigerFusedLinearCrossEntropyLoss(softcap=CAP, reduction="sum")(weight.to(x.dtype), x, targets)

    # The next two are compiled on both sides, as in the model.
    def mlp(function: Callable) -> Callable[[], object]:
        return both_ways(compiled(lambda x, up, down: function(x, up, None, down, None)), x, up, down)

    def rotary(function: Callable) -> Callable[[], object]:
        return both_ways(compiled(lambda qkv: function(qkv, angles)), qkv)

    return {
        "head and loss: Triton": fused(Kernels(sum_exp=load("sum_exp"))),
        "head and loss: Triton, FP8 logits": fused(Kernels(load("sum_exp"), projection=load("projection"))),
        "head and loss: compiled twin": fused(twins),
        "head and loss: plain logits, compiled": both_ways(compiled(plain), x, head),
        **({"head and loss: Liger-Kernel": both_ways(liger, x, head)} if find_spec("liger_kernel") else {}),
        "MLP with ReLU²: Triton": mlp(load("relu2_mlp")),
        "MLP with ReLU²: FP8, compiled": mlp(partial(twins.relu2_mlp, linear=load("linear"))),
        "MLP with ReLU²: compiled twin": mlp(twins.relu2_mlp),
        "QK-norm + rotary: Triton": rotary(load("norm_rotate")),
        "QK-norm + rotary: compiled twin": rotary(twins.norm_rotate),
        "X Xᵀ of 24 MLP matrices: Triton": partial(triton_symmetric_product, *gram),
        "X Xᵀ of 24 MLP matrices: twin": partial(torch_symmetric_product, *gram),
    }
