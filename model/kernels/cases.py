"""What a trial runs: one part of the model on seeded inputs, at the run's own sizes and compiled if the run is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..attention import attend
from ..config import ModelConfig
from .rotary import rotary_angles
from .routes import Route

TOKENS = 2**15  # enough to fill a GPU
LOGIT_ROWS = 2**12
MASKED_TIME = 2**13  # the dense mask grows as the square of this
DOCUMENT = 700  # tokens, about FineWeb's mean

Run = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Cases:
    """One method for each field of `Kernels`. It makes the inputs, and returns a run of one version of that field,
    which gives the results and the gradients."""

    config: ModelConfig
    columns: int  # of the head
    rows: int  # in a pass
    context: int
    windows: Sequence[int]
    device: torch.device
    dtype: torch.dtype
    compiled: bool

    @property
    def masked(self) -> bool:
        return self.config.document_mask or any(self.windows)

    @property
    def window(self) -> int:
        """The run's middle one."""
        return sorted(window or self.context for window in self.windows)[len(self.windows) // 2]

    def shapes(self) -> list[object]:
        """All that the runs depend on. The depth, say, is not among it."""
        read = "width", "heads", "head_size", "mlp_width", "bias", "cap", "attention_span", "document_mask"
        sizes = self.columns, self.batch(), self.window, self.dtype, self.compiled
        return [*sizes, *(getattr(self.config, key) for key in read)]

    def batch(self, longest: int = TOKENS) -> tuple[int, int]:
        time = min(self.context, longest)
        return min(self.rows * self.context, TOKENS) // time, time

    def normal(self, *shape: int, std: float = 1.0, seed: int = 0) -> Tensor:
        random = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(0, std, generator=random)

    def layer(self, outputs: int, inputs: int) -> tuple[Tensor, Tensor | None]:
        bias = self.normal(outputs, seed=2) if self.config.bias else None
        return self.normal(outputs, inputs, std=inputs**-0.5, seed=1), bias

    def compile(self, function: Callable) -> Callable:
        return torch.compile(function, dynamic=False) if self.compiled else function

    def forward_backward(self, function: Callable[..., list[Tensor]], *inputs: Tensor | None) -> Run:
        leaves, function = [x.requires_grad_() for x in inputs if x is not None], self.compile(function)
        grads: list[Tensor] = []

        @torch.enable_grad()
        def run() -> list[Tensor]:
            outputs = function(*inputs)
            grads[:] = grads or [self.normal(*out.shape, seed=9 + i) for i, out in enumerate(outputs)]
            return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, grads)]

        return run

    def head(self) -> tuple[Tensor, Tensor]:
        x = self.normal(min(self.rows * self.context, LOGIT_ROWS), self.config.width, std=3)
        return x, self.layer(self.columns, self.config.width)[0]

    def sum_exp(self, function: Callable) -> Run:
        (x, weight), offsets, cap = self.head(), self.normal(self.columns, seed=3).float(), self.config.cap
        offsets[-1:].fill_(-torch.inf)
        skip = (x @ weight.T).argmax(-1).int()
        # With the product, because the kernel writes over its logits.
        return partial(self.compile(lambda x, weight: function(x @ weight.T, offsets, skip, cap)), x, weight)

    def projection(self, function: Callable) -> Run:
        x, weight = self.head()
        return partial(self.compile(lambda x, project: [project(x)]), x, function(weight))

    def norm_rotate(self, function: Callable) -> Run:
        (rows, time), size = self.batch(), self.config.head_size
        angles, qkv = rotary_angles(time, size).to(self.device), self.normal(rows, time, 3, self.config.heads, size)
        return self.forward_backward(lambda qkv: list(function(qkv, angles)), qkv)

    def relu2_mlp(self, function: Callable) -> Run:
        width, hidden = self.config.width, self.config.mlp_width
        inputs = self.normal(*self.batch(), width), *self.layer(hidden, width), *self.layer(width, hidden)
        return self.forward_backward(lambda *inputs: [function(*inputs)], *inputs)

    def linear(self, function: Callable) -> Run:
        width = self.config.width
        inputs = self.normal(*self.batch(), width), *self.layer(self.config.mlp_width, width)
        return self.forward_backward(lambda *inputs: [function(*inputs)], *inputs)

    def attention(self, route: Route) -> Run:
        config, mask, span = self.config, None, self.config.attention_span
        rows, time = self.batch(MASKED_TIME if self.masked else TOKENS)
        if self.masked:
            opens = torch.rand(rows, time, generator=torch.Generator().manual_seed(0), device="cpu") < 1 / DOCUMENT
            opens &= config.document_mask
            capacity = route.capacity(opens, span, True if config.document_mask else None)
            mask = route.mask(
                opens.cumsum(1, dtype=torch.int32).to(self.device), min(self.window, time), span, capacity
            )

        def mix(*qkv: Tensor) -> list[Tensor]:
            q, k, v = (t.transpose(1, 2) for t in qkv)
            return [attend(q, k, v, mask, config.head_size**-0.5, span, route.backend).transpose(1, 2)]

        # Long queries make attention sharp, so that one wrong key shows.
        shape = rows, time, config.heads, config.head_size
        run = self.forward_backward(
            mix, self.normal(*shape, std=3), self.normal(*shape, seed=1), self.normal(*shape, seed=2)
        )

        def activated() -> Sequence[Tensor]:
            route.activate()
            return run()

        return activated
