"""Which kernels a model takes up, and what happens when one is wrong."""

import os
import sys

import pytest
import torch
from running import ROOT, run

from gpt_speedrun.model.config import ModelConfig, ModelError
from gpt_speedrun.model.kernels import choice, fp8
from gpt_speedrun.model.kernels.choice import Kernels

TRITON = ["exponentiate", "norm_rotate", "relu2_mlp"]
SMALL = {"width": 32, "head_dim": 16}


def test_the_kernels_pass_their_tests_in_the_interpreter():
    pytest.importorskip("triton")
    # A process of its own, because Triton reads this setting when it is imported.
    environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = run(sys.executable, "-m", "pytest", "-q", "tests/test_gpu_cuda_kernels.py", env=environment, cwd=ROOT)
    assert "skipped" not in done.stdout


def test_the_model_trains_with_no_triton_installed():
    script = """
import sys
sys.modules["triton"] = None
import torch
from gpt_speedrun.model.config import ModelConfig
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.kernels.choice import Trials, fault
model, ids = GPT(ModelConfig(ngrams=0), 64, 4), torch.ones(1, 4).long()
model.initialise(0)
model.accelerate(compile=False)
model(ids, ids).backward()
assert not [name for name in sys.modules if name.startswith("gpt_speedrun") and name.endswith("_triton")]
print(fault("relu2_mlp", Trials(model.config, 64, ids.device, model.dtype)))
"""
    assert run(sys.executable, "-c", script).stdout.startswith("ModuleNotFoundError")


@pytest.mark.parametrize(
    ("settings", "capability", "dtype", "wanted"),
    [
        ({}, (0, 0), torch.bfloat16, []),
        ({}, (7, 5), torch.float32, []),
        ({}, (8, 0), torch.bfloat16, [*TRITON, "mask"]),
        ({}, (8, 9), torch.bfloat16, [*TRITON, "projection", "mask"]),
        ({}, (9, 0), torch.float32, ["mask"]),
        ({"kernels": "torch"}, (9, 0), torch.bfloat16, ["projection", "mask"]),
        ({"kernels": "triton"}, (0, 0), torch.float32, TRITON),
        ({"kernels": "triton", "qk_norm": False, "activation": "gelu"}, (0, 0), torch.float32, ["exponentiate"]),
    ],
)
def test_a_card_gets_what_it_can_run(settings, capability, dtype, wanted):
    assert choice.promising(ModelConfig(fp8_head=True, **settings), capability, dtype, flex=True) == wanted


def slightly_wrong_gradient(x, angles):
    return Kernels().norm_rotate(1.1 * x - 0.1 * x.detach(), angles)


def fails_to_launch(*_):
    raise RuntimeError("out of resource: shared memory\nmore detail")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (slightly_wrong_gradient, "it disagrees with its twin"),
        (lambda x, angles: x * torch.nan, "it disagrees with its twin"),
        (fails_to_launch, "RuntimeError: out of resource: shared memory"),
    ],
)
def test_a_broken_kernel_is_replaced_and_the_others_stay(broken, reason, dtype, monkeypatch):
    def sound_mlp(*inputs):
        return Kernels().relu2_mlp(*inputs)

    monkeypatch.setattr(choice, "promising", lambda *_: ["norm_rotate", "relu2_mlp"])
    monkeypatch.setattr(choice, "load", {"norm_rotate": broken, "relu2_mlp": sound_mlp}.get)
    kernels, lines = choice.choose(ModelConfig(**SMALL), torch.empty(64, 32), dtype, flex=False)
    assert kernels == Kernels(relu2_mlp=sound_mlp)
    assert lines[0] == f"the QK-norm + rotary kernel is replaced by its PyTorch twin: {reason}"


@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="the interpreter runs them on a CPU")
def test_insisting_on_triton_on_a_cpu_is_a_mistake():
    with pytest.raises(ModelError, match=r"needs a GPU .* model\.kernels=auto would work"):
        choice.choose(ModelConfig(kernels="triton", **SMALL), torch.empty(64, 32), torch.float32, flex=False)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
def test_fp8_logits_are_close_at_any_scale(scale):
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(5, 64, generator=random).bfloat16(), (scale * torch.randn(48, 64, generator=random))
    wanted = x.double() @ weight.double().T
    error = (fp8.fp8_projection(weight.bfloat16())(x) - wanted).norm() / wanted.norm()
    assert 0.01 < error < 0.05  # three bits of mantissa on each side


def test_fp8_takes_a_zero_head_and_leaves_an_odd_shape_alone():
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert not fp8.fp8_projection(torch.zeros(16, 32).bfloat16())(x).any()
    assert torch.equal(fp8.fp8_projection(x)(x), x @ x.T)


def test_fp8_passes_its_own_trial():
    assert choice.fault("projection", choice.Trials(ModelConfig(**SMALL), 64, "cpu", torch.bfloat16)) is None
