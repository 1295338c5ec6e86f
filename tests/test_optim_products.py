"""Every route of the matrix products against float64, and the Triton kernel as far as a CPU can check it.

Run as a script, this checks the kernel: on a GPU, or under TRITON_INTERPRET=1.
"""

import re
import subprocess
import sys
from itertools import product as combinations
from types import SimpleNamespace

import pytest
import torch
from running import run

from gpt_speedrun.optim import products

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}  # the most that one block may ask for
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


def check_kernel(device, dtypes):
    from gpt_speedrun.optim.symmetric_kernel import triton_symmetric_product

    for dtype in dtypes:
        shapes = [(2, 1, 1), (1, 127, 129), (2, 129, 127), (1, 5, 768), (1, 300, 1)]
        check_symmetric(triton_symmetric_product, shapes + [(3, 768, 3072)] * (device == "cuda"), dtype, device)
    assert products.kernel_fault(torch.device(device), dtypes[0]) is None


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


def test_the_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    # A process of its own, because Triton reads this setting when it is imported.
    assert "agrees" in run(sys.executable, __file__, env={"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}).stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_kernel_on_a_gpu():
    check_kernel("cuda", [torch.bfloat16, torch.float16])


@pytest.mark.parametrize(("kernel", "reason"), [(lambda *_: 1 / 0, "ZeroDivisionError"), (None, "disagrees")])
def test_a_kernel_that_fails_its_check_gives_way_to_the_twin_with_a_notice(kernel, reason, monkeypatch, request):
    from gpt_speedrun.optim import Router, router
    from gpt_speedrun.optim.config import OptimConfig

    wrong = SimpleNamespace(triton_symmetric_product=kernel or (lambda *a: products.torch_symmetric_product(*a).triu()))
    monkeypatch.setitem(sys.modules, "gpt_speedrun.optim.symmetric_kernel", wrong)
    for module in products, router:
        monkeypatch.setattr(module, "uses_kernel", lambda *_: True)
    request.addfinalizer(products.kernel_fault.cache_clear)
    x = normal(1, 9, 5).bfloat16()
    assert_near(products.gram(x, 0), x.double() @ x.double().mT, 2e-2)
    (notice,) = Router({"w": (torch.nn.Parameter(x.float()), "hidden")}, OptimConfig(), dtype=x.dtype).notices()
    assert "twin" in notice
    assert reason in notice


@pytest.mark.parametrize("card", SHARED_BYTES)
def test_the_kernel_compiles_within_shared_memory(card, monkeypatch, tmp_path):
    """`pytest -s` prints what each launch needs."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from gpt_speedrun.optim.symmetric_kernel import triton_symmetric_product

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{card}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )
    binaries, launch = [], triton.JITFunction.run
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: binaries.append(launch(*a, **k | {"warmup": True})))
    x, a = torch.empty(2, 768, 3072, dtype=torch.bfloat16), torch.empty(2, 768, 768, dtype=torch.bfloat16)
    triton_symmetric_product(x, x.mT, None, 1.0, 1.0, x.dtype)
    triton_symmetric_product(x.mT, x, None, 1.0, 1.0, x.dtype)
    triton_symmetric_product(x.mT, x, None, 1.0, 1.0, torch.float32)
    triton_symmetric_product(a, a, a, 0.5, -1.5, x.dtype)
    assert len(binaries) == 4
    for binary in binaries:
        (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
        registers, spilled = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
        print(f"sm_{card}: {binary.metadata.shared} bytes shared, {registers} registers, {spilled} bytes spilled")
        assert binary.metadata.shared <= SHARED_BYTES[card]
        assert spilled == 0
        assert {80: "mma.sync", 89: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}[card] in binary.asm["ptx"]
        assert "cp.async" in binary.asm["ptx"]  # loads overlap the products


if __name__ == "__main__":
    if torch.cuda.is_available():
        check_kernel("cuda", [torch.bfloat16, torch.float16])
    else:  # the interpreter's bf16 products are wrong, so fp16 stands in
        check_kernel("cpu", [torch.float16, torch.float32])
    print("the kernel agrees with float64")
