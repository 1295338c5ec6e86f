"""Chooses between each kernel and its twin, by running both once on the device that will train."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..attention import BLOCK, Mask, attend, block_mask, dense_mask
from ..config import ModelConfig, ModelError
from . import cross_entropy, fp8, mlp, rotary

# The largest difference from the twin, as a share of the twin's largest value.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.03}
FP8_TOLERANCE = 0.1
TRIAL_TOKENS = 272  # over two tiles, the last one partly filled
TRITON_MODULES = {"exponentiate": "cross_entropy_triton", "norm_rotate": "rotary_triton", "relu2_mlp": "mlp_triton"}
TITLES = {
    "exponentiate": "the loss kernel",
    "norm_rotate": "the QK-norm + rotary kernel",
    "relu2_mlp": "the linear + ReLU² kernel",
    "projection": "the FP8 head",
    "mask": "FlexAttention",
}


@dataclass(frozen=True)
class Kernels:
    """What a model computes with. The defaults are the twins."""

    exponentiate: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]] = cross_entropy.exponentiate
    norm_rotate: Callable[[Tensor, Tensor], Tensor] = rotary.norm_rotate
    relu2_mlp: Callable[..., Tensor] = mlp.relu2_mlp
    projection: Callable[[Tensor], fp8.Projection] = fp8.projection
    mask: Callable[[Tensor, Tensor], Mask] = dense_mask


class Trials:
    """One method for each field of `Kernels`. It runs a function on seeded inputs of the model's own widths, and
    returns the results and the gradients."""

    def __init__(self, config: ModelConfig, columns: int, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.columns, self.device, self.dtype = config, columns, device, dtype
        self.head_dim = config.head_size

    def normal(self, *shape: int, std: float = 1.0, seed: int = 0) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        return (std * values).to(self.device, self.dtype)

    def differentiate(self, function: Callable[..., Tensor], *inputs: Tensor | None) -> list[Tensor]:
        leaves = [x.requires_grad_() for x in inputs if x is not None]
        with torch.enable_grad():
            out = function(*inputs)
            return [out.detach(), *torch.autograd.grad(out, leaves, self.normal(*out.shape, seed=9))]

    def exponentiate(self, function: Callable) -> list[Tensor]:
        offsets = self.normal(2, self.columns, seed=1).float()
        offsets[:, -1:].fill_(-torch.inf)
        z = self.normal(2, 2, self.columns, std=3)
        return list(function(z, offsets, z.argmax(-1).int(), self.config.softcap))

    def norm_rotate(self, function: Callable) -> list[Tensor]:
        angles = rotary.rotary_angles(TRIAL_TOKENS // 2, self.head_dim).to(self.device)
        qkv = self.normal(2, TRIAL_TOKENS // 2, 3, self.config.heads, self.head_dim, std=3)
        return self.differentiate(lambda qkv: function(qkv[:, :, 1], angles), qkv)

    def relu2_mlp(self, function: Callable) -> list[Tensor]:
        width, hidden = self.config.width, self.config.width * self.config.mlp_ratio
        up, down = self.normal(hidden, width, std=width**-0.5, seed=1), self.normal(width, hidden, std=0.1, seed=2)
        up_bias, down_bias = (self.normal(size, seed=3) if self.config.bias else None for size in (hidden, width))
        return self.differentiate(function, self.normal(TRIAL_TOKENS, width), up, up_bias, down, down_bias)

    def projection(self, function: Callable) -> list[Tensor]:
        weight = self.normal(1024, self.config.width, std=0.02, seed=1)
        return [function(weight)(self.normal(TRIAL_TOKENS, self.config.width))]

    def mask(self, function: Callable) -> list[Tensor]:
        # Two rows, whose documents and window give empty, partial and full blocks.
        position = torch.arange(4 * BLOCK, device=self.device)
        documents = torch.stack([position // 450, position // 100]).int()
        mask = function(documents, torch.full((), 300, dtype=torch.int32, device=self.device))
        run = attend if function is dense_mask else torch.compile(attend, fullgraph=True, dynamic=False)
        q, k, v = (self.normal(2, 4 * BLOCK, 2, self.head_dim, seed=seed).transpose(1, 2) for seed in range(3))
        return self.differentiate(partial(run, mask=mask, scale=self.head_dim**-0.5), q, k, v)


def load(name: str) -> Any:
    """The fast version of a field of `Kernels`. Only here is Triton imported."""
    if name in TRITON_MODULES:
        return getattr(importlib.import_module(f".{TRITON_MODULES[name]}", __package__), name)
    return {"projection": fp8.fp8_projection, "mask": block_mask}[name]


def fault(name: str, trials: Trials) -> str | None:
    """Why the fast version of `name` cannot be used, or None if it can."""
    trial, tolerance = getattr(trials, name), FP8_TOLERANCE if name == "projection" else TOLERANCE[trials.dtype]
    try:
        for got, wanted in zip(trial(load(name)), trial(getattr(Kernels(), name)), strict=True):
            if not got.is_meta and not (got.float() - wanted.float()).abs().max() <= tolerance * wanted.abs().max():
                return "it disagrees with its twin"
    except Exception as error:  # no Triton, no compiler, too little shared memory: each has its own class
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


def promising(config: ModelConfig, capability: tuple[int, int], dtype: torch.dtype, flex: bool) -> list[str]:
    """The fields that the model uses and that a card of this compute capability can speed up. A CPU has (0, 0)."""
    modern = capability >= (8, 0) and dtype == torch.bfloat16
    triton = config.kernels == "triton" or (config.kernels == "auto" and modern)
    wanted = {
        "exponentiate": triton,
        "norm_rotate": triton and config.qk_norm and config.positions == "rotary",
        "relu2_mlp": triton and config.activation == "relu2",
        "projection": config.fp8_head and modern and capability >= (8, 9),
        "mask": flex and capability >= (8, 0),
    }
    return [name for name in wanted if wanted[name]]


def choose(config: ModelConfig, head: Tensor, dtype: torch.dtype, flex: bool) -> tuple[Kernels, list[str]]:
    """The kernels for a model with this `head` weight, and the lines that belong in the run's log."""
    capability = torch.cuda.get_device_capability(head.device) if head.is_cuda else (0, 0)
    trials, chosen, lines = Trials(config, len(head), head.device, dtype), {}, []
    for name in promising(config, capability, dtype, flex):
        if not (reason := fault(name, trials)):
            chosen[name] = load(name)
        elif config.kernels == "triton" and name in TRITON_MODULES:
            raise ModelError(
                f"model.kernels=triton needs a GPU that runs {TITLES[name]} ({reason}); model.kernels=auto would work"
            )
        else:
            lines.append(f"{TITLES[name]} is replaced by its PyTorch twin: {reason}")
    if chosen:
        lines.append(f"checked on this device and in use: {', '.join(TITLES[name] for name in chosen)}")
    return Kernels(**chosen), lines
