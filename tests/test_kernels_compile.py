"""Every launch of every kernel, compiled for real cards with no GPU. `pytest -s` prints what each one needs."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from gpt_speedrun.model.config import Sigmoid  # noqa: E402
from gpt_speedrun.model.kernels import cross_entropy_triton, mlp_triton, rotary_triton  # noqa: E402
from gpt_speedrun.optim.symmetric_kernel import triton_symmetric_product  # noqa: E402

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}  # the most that one block may ask for


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def loss(cap):
    return cross_entropy_triton.sum_exp(
        empty(16, 50304), empty(50304, dtype=torch.float32), empty(16, dtype=torch.int32), cap
    )


def rotary(*others):
    return rotary_triton.launch(empty(1, 16, 3, 6, 128), empty(2, 16, 64, dtype=torch.float32), *others)


def symmetric(x, add=None, dtype=torch.bfloat16):
    return triton_symmetric_product(x, x.mT if add is None else x, add, 0.5, -1.5, dtype)


LAUNCHES = {
    "loss": lambda: loss(15.0),
    "loss, sigmoid": lambda: loss(Sigmoid(23.0)),
    "loss, no cap": lambda: loss(0.0),
    "rotary": lambda: rotary(empty(16), empty(16), None, None),
    "rotary, backward": lambda: rotary(*[empty(16)] * 4),
    "mlp": lambda: mlp_triton.launch(empty(16, 768), empty(3072, 768), None, None),
    "mlp, bias": lambda: mlp_triton.launch(empty(16, 768), empty(3072, 768), empty(3072), None),
    "mlp, backward": lambda: mlp_triton.launch(empty(16, 768), empty(768, 3072), None, empty(16, 3072)),
    "fp32 mlp": lambda: mlp_triton.launch(empty(16, 768).float(), empty(3072, 768).float(), None, None),
    "symmetric, rows": lambda: symmetric(empty(2, 768, 3072)),
    "symmetric, columns": lambda: symmetric(empty(2, 768, 3072).mT),
    "symmetric, to fp32": lambda: symmetric(empty(2, 768, 3072).mT, dtype=torch.float32),
    "symmetric, added": lambda: symmetric(empty(2, 768, 768), add=empty(2, 768, 768)),
}


@pytest.fixture
def binaries(card, monkeypatch):
    """Make launches stop after compiling for `card`, with Triton's own reading of their arguments."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{card}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )
    built, run, tile_for = [], triton.JITFunction.run, mlp_triton.tile_for
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: built.append(run(*a, **k | {"warmup": True})))
    monkeypatch.setattr(mlp_triton, "tile_for", lambda dtype, _: tile_for(dtype, card // 10))
    return built


@pytest.mark.parametrize("card", SHARED_BYTES)
@pytest.mark.parametrize("name", LAUNCHES)
def test_compiles_within_shared_memory_and_registers(name, card, binaries, tmp_path):
    LAUNCHES[name]()
    (binary,) = binaries
    (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
    registers, spilled = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    print(f"\nsm_{card} {name}: {binary.metadata.shared} bytes shared, {registers} registers, {spilled} bytes spilled")
    assert binary.metadata.shared <= SHARED_BYTES[card]
    assert spilled == 0
    if name.startswith(("mlp", "symmetric")):
        assert {80: "mma.sync", 89: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}[card] in binary.asm["ptx"]
        assert "cp.async" in binary.asm["ptx"]  # loads overlap the products
