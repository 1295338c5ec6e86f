"""The kernels against float64 formulas: on a GPU, or on a CPU under TRITON_INTERPRET=1."""

import math
import os
from functools import partial

import pytest
import torch
from stand_ins import fp8_on_cpu, trials_in
from test_optim_products import check_symmetric

CUDA = torch.cuda.is_available()
if not CUDA and os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip("needs a GPU or Triton's interpreter", allow_module_level=True)

from gpt_speedrun.bench import kernels as benchmark  # noqa: E402
from gpt_speedrun.model.config import ModelConfig, Sigmoid  # noqa: E402
from gpt_speedrun.model.gpt import GPT  # noqa: E402
from gpt_speedrun.model.kernels import cross_entropy_triton, mlp_triton, rotary_triton  # noqa: E402
from gpt_speedrun.model.kernels.choice import Kernels  # noqa: E402
from gpt_speedrun.model.loss import head_loss  # noqa: E402
from gpt_speedrun.optim.symmetric_kernel import triton_symmetric_product  # noqa: E402

DEVICE = "cuda" if CUDA else "cpu"
# The interpreter's bf16 products are wrong, so fp16 stands in there for the half-precision tiles.
HALF = torch.bfloat16 if CUDA else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
WIDTHS = [1, 127, 129, 768]
KERNELS = Kernels(sum_exp=cross_entropy_triton.sum_exp)


def normal(*shape, dtype=torch.float32, std=1.0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return (std * values).to(DEVICE, dtype)


def assert_close(got, wanted, dtype):
    assert got.shape == wanted.shape
    assert (got.double() - wanted).abs().max() <= TOLERANCE[dtype] * wanted.abs().max()


def assert_same_function(kernel, formula, *inputs):
    """The result and every gradient."""
    narrow = [None if x is None else x.clone().requires_grad_() for x in inputs]
    wide = [None if x is None else x.double().requires_grad_() for x in inputs]
    got, wanted, dtype = kernel(*narrow), formula(*wide), inputs[0].dtype
    grad = normal(*got.shape, dtype=dtype).flatten().roll(1).view(got.shape)
    got.backward(grad)
    wanted.backward(grad.double())
    assert_close(got, wanted, dtype)
    for a, b in zip(narrow, wide, strict=True):
        if a is not None:
            assert_close(a.grad, b.grad, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cap", [0.0, 15.0])
@pytest.mark.parametrize("columns", [*WIDTHS, 50257, 50304])
def test_loss_pass(columns, cap, dtype):
    z, offsets = normal(2, columns, dtype=dtype, std=8), normal(columns)
    offsets[50257:] = -torch.inf
    skip = torch.stack([z[0].argmax(), torch.tensor(-1, device=DEVICE)]).int()
    wide = z.double().requires_grad_()
    y = (cap * wide / (wide**2 + cap**2).sqrt() if cap else wide) + offsets
    shift = torch.zeros_like(y[:, 0]) if cap else y.detach().amax(1)
    total = ((y - shift[:, None]).exp() * (torch.arange(columns, device=DEVICE) != skip[:, None])).sum(1)
    total.sum().backward()
    got = cross_entropy_triton.sum_exp(z, offsets, skip, cap)
    assert_close(got[0], shift, torch.float32)
    assert_close(got[1], total, torch.float32)
    assert_close(got[2], wide.grad, dtype)


@pytest.mark.parametrize("cap", [15.0, Sigmoid(23.0)])
def test_each_group_of_rows_has_its_own_offsets(cap):
    z, offsets, skip = normal(3, 2, 129), normal(3, 129), torch.arange(6, dtype=torch.int32, device=DEVICE).view(3, 2)
    wanted = Kernels().sum_exp(z.double(), offsets.double(), skip, cap)
    for got, expected in zip(cross_entropy_triton.sum_exp(z, offsets, skip, cap), wanted, strict=True):
        assert_close(got, expected, torch.float32)


@pytest.mark.parametrize("cap", [0.0, 15.0])
def test_head_loss(cap):
    targets = torch.tensor([0, 126, -1, 5, 5], device=DEVICE)

    def formula(x, weight):
        z = x @ weight[:127].T
        z = cap * z / (z**2 + cap**2).sqrt() if cap else z
        return torch.nn.functional.cross_entropy(z, targets, ignore_index=-1, reduction="sum")

    def kernel(x, weight):
        return head_loss(x, weight, None, targets, 127, cap, KERNELS)

    assert_same_function(kernel, formula, normal(5, 24), normal(129, 24))


@pytest.mark.parametrize(("requires_grad", "enabled"), [(True, True), (False, True), (True, False)])
def test_zero_logits_give_ln_3(requires_grad, enabled):
    x, weight = normal(4, 8), torch.zeros(3, 8, device=DEVICE, requires_grad=requires_grad)
    with torch.set_grad_enabled(enabled):
        loss = head_loss(x, weight, None, torch.tensor([0, 1, 2, 0], device=DEVICE), 3, 15.0, KERNELS)
    assert loss.item() / 4 == pytest.approx(math.log(3), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pairs", [*WIDTHS, 64])
def test_norm_rotate(pairs, dtype):
    theta = normal(3, pairs, std=3)
    angles = torch.stack([theta.cos(), theta.sin()])

    def formula(qkv):
        x = qkv[:, :, :2]
        x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(-1j * theta.double())[:, None, None]
        return torch.cat([torch.cat([turned.real, turned.imag], -1), qkv[:, :, 2:]], 2)

    qkv = normal(2, 3, 3, 2, 2 * pairs, dtype=dtype)
    assert_same_function(lambda qkv: torch.stack(rotary_triton.norm_rotate(qkv, angles), 2), formula, qkv)


def mlp_formula(x, up, up_bias, down, down_bias):
    hidden = (x @ up.T + (0 if up_bias is None else up_bias)).clamp_min(0) ** 2
    return hidden @ down.T + (0 if down_bias is None else down_bias)


def mlp_inputs(rows, width, hidden, bias, dtype):
    up, down = normal(hidden, width, dtype=dtype, std=width**-0.5), normal(width, hidden, dtype=dtype, std=0.1)
    up_bias, down_bias = (normal(size, dtype=dtype).abs() if bias else None for size in (hidden, width))
    return normal(1, rows, width, dtype=dtype), up, up_bias, down, down_bias


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(
    ("rows", "width", "hidden", "bias"),
    [(7, 1, 127, False), (1, 127, 129, True), (129, 129, 1, True), (3, 768, 65, False), (3, 33, 768, True)],
)
def test_relu2_mlp(rows, width, hidden, bias, dtype):
    assert_same_function(mlp_triton.relu2_mlp, mlp_formula, *mlp_inputs(rows, width, hidden, bias, dtype))


@pytest.mark.skipif(CUDA, reason="a GPU runs its own tile, and may not have room for the others")
def test_relu2_mlp_with_hoppers_tile(monkeypatch):
    monkeypatch.setattr(mlp_triton, "tile_for", lambda *_: mlp_triton.LARGE)
    assert_same_function(mlp_triton.relu2_mlp, mlp_formula, *mlp_inputs(129, 65, 257, True, HALF))


def test_a_nan_survives_relu2():
    x, *weights = mlp_inputs(2, 16, 16, False, torch.float32)
    x[0, 0, 0] = torch.nan
    assert mlp_triton.relu2_mlp(x, *weights).isnan().all(-1).tolist() == [[True, False]]


# Only half precision reaches this kernel. In the interpreter, fp32 checks its indexing more tightly.
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16 if CUDA else torch.float32])
def test_symmetric_product(dtype):
    shapes = [(2, 1, 1), (1, 127, 129), (2, 129, 127), (1, 5, 768), (1, 300, 1)] + [(3, 768, 3072)] * CUDA
    check_symmetric(triton_symmetric_product, shapes, dtype, DEVICE)


def test_the_model_takes_the_kernels_with_no_graph_break(tmp_path):
    ids = torch.randint(100, (1, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    results = []
    for kernels in ("torch", "triton"):
        config = ModelConfig(
            layers=1, width=16, head_dim=16, mlp_ratio=2, bias=True, zero_init=False, ngrams=0, kernels=kernels
        )
        with torch.device(DEVICE):
            model = GPT(config, 100, 8)
        model.initialise(0)
        model.accelerate(compile=False, choose=trials_in(tmp_path, DEVICE).choose)
        if kernels == "triton":
            compiled = partial(torch.compile, fullgraph=True, backend="inductor" if CUDA else "aot_eager")
            model.trunk, model.chunk_loss = compiled(model.trunk), compiled(model.chunk_loss)
        loss = model(ids[:, :-1], ids[:, 1:])
        loss.backward()
        results.append([loss, torch.cat([p.grad.flatten() for p in model.parameters()])])
    assert model.kernels == Kernels(KERNELS.sum_exp, rotary_triton.norm_rotate, mlp_triton.relu2_mlp)
    for wanted, got in zip(*results, strict=True):
        assert_close(got, wanted.double(), torch.float32)


@pytest.mark.skipif(CUDA, reason="on a GPU the benchmark itself is run")
def test_every_row_of_the_benchmark_runs(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    fp8_on_cpu(monkeypatch)
    monkeypatch.setattr(benchmark, "HEAD_DIM", 16)
    shapes = {}
    for name, call in benchmark.cases(1, 4, 1, 32, DEVICE).items():
        if "Liger" not in name:
            result = [tensor.shape for tensor in call()]
            assert shapes.setdefault(name.partition(":")[0], result) == result
    assert len(shapes) == 4
