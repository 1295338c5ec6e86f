"""The GPU recipes, as far as a CPU can take them: at full size on meta tensors, and scaled down for real."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from forking import Run
from running import curve, summary
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpt_speedrun.configs.schema import load
from gpt_speedrun.harness.cards import mfu
from gpt_speedrun.harness.plan import Plan
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.kernels import choice, routes
from gpt_speedrun.model.loss import head_loss
from gpt_speedrun.model.sampler import Candidates

TINY = [
    *("data.source=stdlib", "data.vocab_size=257", "data.val_tokens=512", "train.steps=6", "train.seq_len=32"),
    *("model.width=32", "model.head_dim=16", "model.layers=3", "train.batch_tokens=768", "train.val_every=2"),
    *("train.compile=false", "train.precision=fp32"),
]


class Watch(TorchDispatchMode):
    """Notes the operations on meta tensors, and the most memory that their results held at once."""

    def __init__(self):
        super().__init__()
        self.operations, self.held, self.peak = set(), weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        inputs, outputs = ([t for t in tree_leaves(part) if torch.is_tensor(t)] for part in ((args, kwargs), result))
        # Reading a meta tensor raises. This is the other way to make a GPU wait: sending it a tensor from the host.
        assert all(t.is_meta for t in inputs + outputs), operation
        self.operations.add(operation.name())
        given = {t.untyped_storage() for t in inputs}
        self.held |= {storage: storage.nbytes() for storage in {t.untyped_storage() for t in outputs} - given}
        self.peak = max(self.peak, sum(self.held.values()))
        return result


def on_meta(recipe, *settings):
    config = load([recipe, "model.kernels=triton", *settings])
    with torch.device("meta"):
        return config, GPT(config.model, 50257, config.train.seq_len, torch.bfloat16)


@pytest.mark.parametrize(("recipe", "count"), [("baselines/track3", 162_354_816), ("baselines/nanogpt", 124_373_760)])
def test_a_baseline_has_its_peers_parameters(recipe, count):
    assert sum(p.numel() for p in on_meta(recipe)[1].parameters()) == count


def test_track3_starts_from_the_uniform_loss():
    config = replace(load(["baselines/track3"]).model, layers=1, width=16)
    model, ids = GPT(config, 50257, 8), torch.arange(8)[None]
    model.initialise(0)
    assert round(model.score(ids, ids + 1).item() / 8, 4) == 10.8258  # ln 50304


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("recipe", "rows", "attention"), [("fineweb_simple", 3, "varlen"), ("gpu_track", 32, "sdpa")])
def test_the_kernel_branch_at_full_size_never_visits_the_host(recipe, rows, attention, fp8, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(choice, "capability", lambda _: (9, 0))
    config, model = on_meta(recipe, "model.fp8_head=true", f"model.fp8={fp8}", f"model.attention={attention}")
    model.accelerate(compile=False)
    segments = model.segments(np.zeros((rows, config.train.seq_len)))
    stage = Plan(config.train, 50257, 8).stages[0]
    with torch.device("meta"):
        ids = torch.empty(rows, config.train.seq_len + 1, dtype=torch.int64)
        candidates = (
            Candidates(torch.empty(16, stage.candidates).long(), torch.empty(50257)) if stage.candidates else None
        )
    with Watch() as watch:
        model(ids[:, :-1], ids[:, 1:], stage.window, candidates, segments).backward()
    ours = {"sum_exp_", "norm_rotate", "norm_rotate_backward"}
    ours |= {"fp8_product"} if fp8 else {"relu2_mlp", "relu2_backward"}
    assert {f"gpt_speedrun::{name}" for name in ours} <= watch.operations
    assert ("gpt_speedrun::fp8_product" in watch.operations) == (fp8 or not stage.candidates)  # no sampled FP8 head
    assert ("torch_attn::_varlen_attn_backward" in watch.operations) == (attention == "varlen")
    assert all(p.grad.shape == p.shape for p in model.parameters())


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_fineweb_at_full_size_with_flex_attention(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    config, model = on_meta("fineweb_simple")
    model.accelerate(compile=False)
    model.kernels = replace(model.kernels, attention=routes.MASKED["flex"])
    ids = torch.empty(3, config.train.seq_len, dtype=torch.int64, device="meta")
    with Watch() as watch:
        assert isinstance(model.mask(ids, 1792, 0, 0), flex_attention.BlockMask)
    assert watch.peak < 2**23  # against 2**30 bytes for one bool a pair of tokens
    model(ids, ids, 1792).backward()
    assert all(p.grad.shape == p.shape for p in model.parameters())


def test_the_fused_head_holds_under_a_quarter_of_plain_logits():
    pytest.importorskip("triton")
    with torch.device("meta"):
        x = torch.empty(65536, 768, dtype=torch.bfloat16, requires_grad=True)
        weight, targets = torch.empty(50304, 768, requires_grad=True), torch.empty(65536, dtype=torch.int64)
    kernels = choice.Kernels(sum_exp=choice.load("sum_exp"))
    with Watch() as watch:
        head_loss(x, weight, None, targets, 50257, 15.0, kernels).backward()
    plain = 65536 * 50304 * 2 * 2  # the logits and their gradient, in bf16
    print(f"{watch.peak / 1e9:.2f} GB against {plain / 1e9:.2f} GB")
    assert 0 < watch.peak < plain / 4


def test_fineweb_splits_evenly_over_eight_ranks_in_whole_blocks():
    config = load(["fineweb_simple"])
    plan = Plan(config.train, 50257, 8)
    assert {stage.rows for stage in plan.stages} == {8, 16, 24} and config.train.seq_len % 128 == 0
    assert plan.tokens(config.train.steps) == 983_040_000


@pytest.mark.parametrize("recipe", ["baselines/track3", "baselines/nanogpt", "baselines/llama_cpu"])
def test_a_small_baseline_learns(recipe, tmp_path):
    Run(tmp_path / "run", recipe, *TINY).ends_with(0)
    losses = curve(tmp_path / "run", "val_loss")
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 0.05
    assert summary(tmp_path / "run")["mfu"] is None


def test_the_plain_path_overrules_every_fast_one_and_attention_is_free_on_resume(tmp_path):
    fast = ["fineweb_simple", *TINY, "model.kernels=triton", "train.compile=true", "train.plain=true"]
    Run(tmp_path / "run", *fast, "model.attention=flash4").ends_with(0)
    assert "already ended" in Run(tmp_path / "run", *fast, "model.attention=dense").ends_with(0)
    assert "model.attention_span=0, not 8" in Run(tmp_path / "run", *fast, "model.attention_span=8").ends_with(2)


def test_mfu_is_against_the_right_card_or_absent():
    run = {"tokens_per_second": 4e6, "flops_per_token": 989e6, "world_size": 8, "precision": "bfloat16"}
    assert mfu(run | {"hardware": {"device": "NVIDIA H100 80GB HBM3"}}) == pytest.approx(0.5)
    assert mfu(run | {"hardware": {"device": "NVIDIA H100 PCIe"}}) == pytest.approx(0.654, abs=1e-3)
    assert mfu(run | {"hardware": {"device": "NVIDIA H100 80GB HBM3 MIG 1g.10gb"}}) is None
    assert mfu(run | {"hardware": {"device": "NVIDIA H200"}, "precision": "float32"}) is None
