"""Every route of the matrix products against float64, and what happens when the Triton kernel is wrong."""

import sys
from functools import partial
from itertools import product as combinations
from types import SimpleNamespace

import pytest
import torch

from gpt_speedrun.harness.ranks import Ranks
from gpt_speedrun.harness.trials import Trials
from gpt_speedrun.optim import Router, products
from gpt_speedrun.optim.config import OptimConfig

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_near(got, wanted, tolerance):
    assert got.shape == wanted.shape
    assert (got.double() - wanted).abs().max() <= tolerance * wanted.abs().max()


def check_symmetric(function, shapes, dtype, device="cpu"):
    for shape in shapes:
        x = (normal(*shape) / shape[2] ** 0.5).to(device, dtype)
        exact, tall = x.double() @ x.double().mT, x.mT.contiguous()
        for left, right in (x, x.mT), (tall.mT, tall):
            assert_near(function(left, right, None, 1.0, 1.0, dtype), exact, TOLERANCE[dtype])
        assert_near(function(tall.mT, tall, None, 1.0, 1.0, torch.float32), exact, 2e-5)
        a = exact.to(dtype)
        wanted = -1.5 * a.double() + 0.5 * a.double() @ a.double()
        assert_near(function(a, a, a, 0.5, -1.5, dtype), wanted, TOLERANCE[dtype])


@pytest.fixture
def detours(monkeypatch):
    """Small matrices take the routes of large ones, on any chip."""
    monkeypatch.setattr(products, "_blas_is_narrow", torch.backends.mkldnn.is_available)
    for name, value in ("ONEDNN_FROM", 1), ("BANDS_FROM", 1), ("BAND", 8):
        monkeypatch.setattr(products, name, value)


@pytest.mark.parametrize("batch", [1, 3])
def test_products_in_every_layout(batch, detours):
    def layouts(x):
        return x, x.mT.contiguous().mT, x.repeat(1, 1, 2)[:, :, : x.shape[2]]

    for rows, inner, columns in (17, 9, 5), (1, 9, 5), (17, 1, 5), (17, 9, 1):
        a, b, c = normal(batch, rows, inner), normal(batch, inner, columns), normal(batch, rows, columns)
        for left, right in combinations(layouts(a), layouts(b)):
            assert_near(products.product(left, right), a.double() @ b.double(), 1e-5)
            assert_near(products.product(left, right, c, 2.0, -3.0), 2 * a.double() @ b.double() - 3 * c, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_twin(dtype, detours):
    check_symmetric(products.torch_symmetric_product, [(2, 1, 1), (1, 16, 9), (2, 29, 40), (1, 127, 129)], dtype)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *operands: products.torch_symmetric_product(*operands).triu(), "disagrees"),
        (lambda *operands: products.torch_symmetric_product(*operands), None),
    ],
)
def test_the_kernel_is_taken_up_only_if_it_passes_its_trial(kernel, reason, monkeypatch, tmp_path):
    module = SimpleNamespace(triton_symmetric_product=kernel)
    monkeypatch.setitem(sys.modules, "gpt_speedrun.optim.symmetric_kernel", module)
    monkeypatch.setattr(products, "_on_gpu", None)
    trials = Trials(Ranks(0, 1, torch.device("cpu")), tmp_path, "")
    router = Router({"w": (torch.nn.Parameter(normal(9, 5)), "hidden")}, OptimConfig(), dtype=torch.bfloat16)
    router.accelerate(False, lambda function: function, partial(trials.choose, timed=False))
    assert products._on_gpu is (products.torch_symmetric_product if reason else kernel)
    assert trials.engine == {"symmetric_product": "torch" if reason else "triton"}
    assert [reason in notice for notice in trials.notices] == ([True] if reason else [])
