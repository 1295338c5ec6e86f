"""What only a GPU can show: sizes past 32 bits, FlexAttention, FP8, waits for the device, and the clock."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from running import curve, summary, train
from stand_ins import trials_in

from gpt_speedrun import train_gpt
from gpt_speedrun.configs.schema import load
from gpt_speedrun.harness import trials
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.kernels import choice

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


@pytest.fixture
def small(tmp_path):
    """fineweb_simple's every feature in two layers, with one shape to compile, on text that counts upwards."""
    for split in ("train", "val"):
        (np.arange(2**18) % 1024).astype(np.uint16).tofile(tmp_path / f"{split}.bin")
    data = [f"data.source={tmp_path}", "data.vocab_size=1024", "data.val_tokens=2048", "train.val_every=0"]
    model = ["model.layers=2", "model.width=256", "model.value_embeddings=1", "train.compile=true"]
    sizes = ["train.steps=60", "train.seq_len=512", "train.batch_tokens=3072", "train.micro_tokens=1024"]
    return ["fineweb_simple", *data, *model, *sizes, "train.windows=[100,300]", "wandb.mode=disabled"]


@pytest.mark.parametrize("recipe", ["fineweb_simple", "baselines/track3", "gpu_track", "baselines/nanogpt"])
def test_every_fast_path_runs_and_agrees_with_the_plain_one(recipe, tmp_path):
    config, held = load([recipe, "model.layers=3", "model.ngram_rows=64"]), trials_in(tmp_path, DEVICE)
    with torch.device(DEVICE):
        model = GPT(config.model, 50257, config.train.seq_len, torch.bfloat16)
    model.accelerate(True, config.train.windows, choose=held.choose)
    assert [line for line in held.notices if "it takes" not in line] == []


@pytest.mark.parametrize("name", choice.TRITON_MODULES)
@torch.no_grad()
def test_the_last_rows_past_two_to_the_31(name):
    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=DEVICE, dtype=dtype)

    if name == "sum_exp":
        skip = torch.full((43008,), 7, dtype=torch.int32, device=DEVICE)
        x, rest = normal(43008, 50304), [normal(50304, dtype=torch.float32), skip, 15.0]
        wanted = choice.Kernels().sum_exp(x[-4:], rest[0], skip[-4:], 15.0)[1:]
        got = choice.load(name)(x, *rest)[1:]
    elif name == "norm_rotate":
        x, angles = normal(1000, 1024, 3, 6, 128), normal(2, 1024, 64, dtype=torch.float32)
        wanted, got = choice.Kernels().norm_rotate(x[-4:], angles), choice.load(name)(x, angles)
    else:
        x, rest = normal(700_000, 64), [normal(3072, 64), None, normal(64, 3072), None]
        wanted, got = [choice.Kernels().relu2_mlp(x[-4:], *rest)], [choice.load(name)(x, *rest)]
    for a, b in zip(got, wanted, strict=True):
        assert (a[-4:] - b).abs().max() <= 0.02 * b.abs().max()


def test_the_fast_model_matches_plain_fp32_and_is_causal(small, tmp_path):
    config, ids = replace(load(small).model, zero_init=False), torch.randint(1023, (2, 513), device=DEVICE)
    ids[0, 200] = 1023
    with torch.device(DEVICE):
        plain, fast = GPT(config, 1024, 512), GPT(config, 1024, 512, torch.bfloat16)
    fast.accelerate(True, [300], 2, True, trials_in(tmp_path, DEVICE).choose)
    losses = []
    for model in (plain, fast):
        model.initialise(0)
        losses.append(model(ids[:, :-1], ids[:, 1:], 300))
        losses[-1].backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=2e-3)
    for (name, wanted), got in zip(plain.named_parameters(), fast.parameters(), strict=True):
        assert wanted.ndim < 2 or (got.grad - wanted.grad).norm() <= 0.05 * wanted.grad.norm(), name
    before = fast.features(ids[:, :-1], 300)
    for k in (1, 17, 128, 511):
        after = fast.features(torch.cat([ids[:, :k], ids[:, k:-1] // 2], 1), 300)
        assert torch.equal(after[:, :k], before[:, :k])


@pytest.mark.parametrize("changes", [[], ["train.candidates=[512]", "optim.embedding.use=row_adam"]])
def test_after_the_warm_up_a_step_neither_compiles_nor_waits(small, changes):
    with train_gpt.set_up(load([*small, *changes]), train_gpt.Ranks.from_environment()) as parts:
        train_gpt.warm_up(parts)
        samplers = train_gpt.count_tokens(parts, 0)
        with torch.compiler.set_stance("fail_on_recompile"):
            train_gpt.validate(parts, 0)
            torch.cuda.set_sync_debug_mode("error")
            try:
                losses = [train_gpt.train_step(parts, samplers, step) for step in range(60)]
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize("changes", [["model.ngrams=3"], ["optim.hidden.use=soap", "model.fp8=true"]])
def test_cuda_graphs_train_as_plain_launches_do(small, changes, tmp_path, monkeypatch):
    monkeypatch.setenv("SPEEDRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trials, "nanoseconds", lambda run, _: int(getattr(run, "args", ()) != (True,)))  # graphs win
    for graphs in ("false", "true"):
        assert train(tmp_path / graphs, *small, *changes, f"train.graphs={graphs}", "train.log_every=1") == 0
    assert summary(tmp_path / "true")["engine"]["graphs"] == "on", (tmp_path / "true/log.txt").read_text()[-2000:]
    assert curve(tmp_path / "true") == pytest.approx(curve(tmp_path / "false"), abs=0.05)


@pytest.mark.parametrize("log_every", [1, 10])
def test_the_clock_agrees_with_an_outside_timer(small, log_every, tmp_path, monkeypatch):
    step, marks = train_gpt.train_step, []

    def slow_step(parts, samplers, number):
        if number == 0:
            torch.cuda.synchronize()
            marks[:] = [time.perf_counter()]
        loss = step(parts, samplers, number)
        torch.cuda._sleep(10**8)  # so that the host runs far ahead of the device
        return loss

    def validate(*_):
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
        return 1.0

    monkeypatch.setattr(train_gpt, "train_step", slow_step)
    monkeypatch.setattr(train_gpt, "validate", validate)
    assert train(tmp_path / "run", *small, f"train.log_every={log_every}") == 0
    assert summary(tmp_path / "run")["train_seconds"] == pytest.approx(marks[-1] - marks[0], rel=0.02)
