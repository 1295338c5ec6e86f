"""Which kernels a model takes up, and what happens when one is wrong."""

import os
import sys
from functools import partial
from itertools import count

import pytest
import torch
from running import ROOT, run
from stand_ins import fp8_on_cpu, trials_in
from torch._dynamo.testing import CompileCounterWithBackend

from gpt_speedrun.harness import trials
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.model.config import ModelConfig
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.kernels import choice, fp8
from gpt_speedrun.model.kernels.choice import Kernels

TRITON = ["loss", "norm_rotate", "mlp"]
PLAIN = {"attention": "sdpa", "fp8_head": "off", "fp8_blocks": "off"} | dict.fromkeys(TRITON, "torch")


def small(dtype=torch.bfloat16, **settings):
    return GPT(ModelConfig(**{"width": 32, "head_dim": 16, "ngrams": 0} | settings), 64, 40, dtype)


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
model, ids = GPT(ModelConfig(ngrams=0), 64, 4), torch.ones(1, 4).long()
model.initialise(0)
model.accelerate(compile=False)
model(ids, ids).backward()
assert not [name for name in sys.modules if name.startswith("gpt_speedrun") and name.endswith("_triton")]
print("trained")
"""
    assert run(sys.executable, "-c", script).stdout == "trained\n"


@pytest.mark.parametrize(
    ("settings", "capability", "dtype", "wanted"),
    [
        ({}, (0, 0), torch.bfloat16, []),
        ({}, (7, 5), torch.float32, []),
        ({}, (8, 0), torch.bfloat16, ["attention", *TRITON]),
        ({}, (8, 9), torch.bfloat16, ["attention", "fp8_head", "fp8_blocks", *TRITON]),
        ({"width": 40, "attention": "sdpa"}, (9, 0), torch.bfloat16, TRITON),
        ({}, (9, 0), torch.float32, []),
        ({"kernels": "torch", "fp8": False}, (9, 0), torch.bfloat16, ["attention", "fp8_head"]),
        ({"kernels": "triton"}, (0, 0), torch.float32, TRITON),
        ({"kernels": "triton", "qk_norm": False, "activation": "gelu"}, (0, 0), torch.float32, ["loss"]),
    ],
)
def test_a_card_tries_what_it_can_run(settings, capability, dtype, wanted, monkeypatch):
    offered = {}

    def choose(name, runs, **_):
        offered[name] = list(runs)
        return offered[name][0]

    monkeypatch.setattr(choice, "capability", lambda _: capability)
    small(dtype, **{"fp8_head": True, "fp8": True} | settings).accelerate(False, choose=choose)
    assert [name for name, options in offered.items() if options[1:]] == wanted
    assert {name: options[0] for name, options in offered.items()} == PLAIN


def ticking(step):
    """A clock by which each run is slower than the last, or faster."""
    times = count(99, step)
    return lambda *_: next(times)


@pytest.fixture
def h100(monkeypatch):
    """Each kernel is its twin under another name, and slower. Returns them, for a test to replace."""
    versions = {field: partial(getattr(Kernels(), field)) for field in choice.TRITON_MODULES}
    versions |= {"projection": fp8.fp8_projection, "linear": fp8.linear}
    fp8_on_cpu(monkeypatch)
    monkeypatch.setattr(choice, "capability", lambda _: (9, 0))
    monkeypatch.setattr(choice, "load", versions.get)
    monkeypatch.setattr(trials, "nanoseconds", ticking(1))
    return versions


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, {}),
        ({"kernels": "triton"}, dict.fromkeys(TRITON, "triton")),
        ({"fp8": True, "fp8_head": True, "bias": True}, {"fp8_head": "on", "fp8_blocks": "on"}),
        ({"fp8": True, "kernels": "triton"}, {"fp8_blocks": "on", "loss": "triton", "norm_rotate": "triton"}),
    ],
)
def test_a_slower_path_is_kept_only_if_the_config_asks_for_it(settings, wanted, h100, tmp_path):
    held = trials_in(tmp_path)
    small(**settings).accelerate(False, rows=2, choose=held.choose)
    assert held.engine == PLAIN | wanted, held.notices


def test_a_compiled_run_has_compiled_trials(h100, tmp_path, monkeypatch):
    counter, held = CompileCounterWithBackend("aot_eager"), trials_in(tmp_path)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    torch._dynamo.reset()
    small(fp8=True, fp8_head=True, kernels="triton").accelerate(True, choose=held.choose)
    assert len(held.notices) == 2 and all(notice.startswith("attention") for notice in held.notices), held.notices
    assert counter.frame_count == 10  # both sides of five trials; cuDNN does not compile here


def test_the_plain_model_tries_nothing(h100, tmp_path):
    config = ModelConfig(ngrams=0, kernels="triton", fp8=True, fp8_head=True, attention="flex", document_mask=True)
    model, held = GPT(config.plain(), 64, 128, torch.bfloat16), trials_in(tmp_path)
    model.accelerate(False, choose=held.choose)
    assert model.kernels == Kernels() and held.engine == PLAIN | {"attention": "dense"} and not held.notices


def test_a_verdict_outlasts_a_change_of_depth_and_not_of_width(h100, tmp_path):
    def verdicts(**settings):
        small(**settings).accelerate(False, choose=trials_in(tmp_path).choose)
        return len(list(tmp_path.iterdir()))

    assert [verdicts(), verdicts(layers=5, skips=True), verdicts(width=64)] == [4, 4, 8]


def slightly_wrong_gradient(x, angles):
    return Kernels().norm_rotate(1.1 * x - 0.1 * x.detach(), angles)


def fails_to_launch(*_):
    raise RuntimeError("out of resource: shared memory\nmore detail")


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (slightly_wrong_gradient, "it disagrees with torch"),
        (lambda qkv, angles: (qkv * torch.nan).unbind(2), "it disagrees with torch"),
        (fails_to_launch, "RuntimeError: out of resource: shared memory"),
    ],
)
def test_a_broken_kernel_is_replaced_and_the_others_stay(broken, reason, h100, monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "nanoseconds", ticking(-1))
    h100["norm_rotate"], model, held = broken, small(attention="sdpa"), trials_in(tmp_path)
    model.accelerate(False, choose=held.choose)
    assert model.kernels == Kernels(sum_exp=h100["sum_exp"], relu2_mlp=h100["relu2_mlp"])
    assert held.notices == [f"norm_rotate: triton is not used: {reason}"]


@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="the interpreter runs them on a CPU")
def test_insisting_on_triton_on_a_cpu_is_a_mistake(tmp_path):
    with pytest.raises(UsageError, match=r"fails its loss trial .* model\.kernels=auto would work"):
        small(kernels="triton").accelerate(False, choose=trials_in(tmp_path).choose)
