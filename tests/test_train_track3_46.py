"""`baselines/track3_46`: its schedules and first values against the entry's, and a small run from end to end."""

import json
import signal
from dataclasses import replace

import pytest
import torch
from forking import Run
from running import ONE_FILE, curve, summary
from test_gpu_recipes import TINY
from test_train_resume import assert_identical, signal_at

from gpt_speedrun import scripts
from gpt_speedrun.configs.schema import load
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.model.config import ModelConfig, ModelError
from gpt_speedrun.model.first_values import gain_signs
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.optim import Router
from gpt_speedrun.optim.schedule import lr_factor, momentum_at
from gpt_speedrun.optim.soap_muon import gate_bounds
from gpt_speedrun.scripts import export

RECIPE = "baselines/track3_46"


def test_every_step_has_the_entrys_schedule():
    config = load([RECIPE])
    optim, steps = config.optim, config.train.steps
    for t in range(steps):
        for role, span in ("hidden", 2386.4), ("head", 1413), ("embedding", 1413), ("vector", 1413):
            assert abs(lr_factor(optim.schedule_of(role), t, steps) - min(1, ((2900 - t) / span) ** 1.2)) < 1e-5
        assert abs(momentum_at(optim.schedule, 0.95, t, steps) - (0.85 + 0.1 * min(1, t / 300))) < 1e-5
        least, most = gate_bounds(vars(optim.hidden.soap_muon) | {"progress": t / steps})
        assert abs(least - 0.45 * min(1, max(0, (1625 - t) / 250))) < 1e-5 and most == (0.85 if t < 1625 else 1)
        assert (optim.lookahead.start <= t / steps < optim.lookahead.end) == (300 <= t < 1950)
        assert (t / steps >= optim.average.start) == (t >= 2400)
    assert optim.average.span * steps == pytest.approx(150, abs=0.01)


def test_its_steps_at_full_size_read_nothing_from_the_device():
    config = load([RECIPE, "model.layers=1", "optim.hidden.soap_muon.refresh=cholesky"])
    with torch.device("meta"):  # whose tensors raise when read
        model = GPT(config.model, 50257, 1024, torch.bfloat16)
    router = Router(model.roles(), config.optim, dtype=torch.bfloat16)
    for step in 0, 1000, 2500, 2501:
        router.step(step, config.train.steps)


def test_first_values():
    torch.manual_seed(0)
    model = GPT(replace(load([RECIPE]).model, layers=4, width=128, head_dim=32), 257, 8)
    for depth, block in enumerate(model.blocks):
        up, qkv = block.mlp.up, block.attention.qkv
        for values, scale in (up.weight, 1 - 0.1 * depth), (up.bias, 1), (qkv.weight, 1), (qkv.bias, 1):
            assert values.abs().max().item() == pytest.approx(scale / 128**0.5, rel=0.02)
            assert values.std().item() == pytest.approx(scale / (3 * 128) ** 0.5, rel=0.1)
        assert not any(p.any() for layer in (block.attention.out, block.mlp.down) for p in layer.parameters())
        assert set(block.mlp_norm.gain.tolist()) == {0.875, 1.125}
        assert (block.attention_norm.gain + block.mlp_norm.gain == 2).all()
    with pytest.raises(ModelError, match="rms_gain would work"):
        ModelConfig(gain_split=0.1).check()


def test_late_blocks_have_gains_in_balanced_pairs():
    torch.manual_seed(0)
    signs = torch.stack(gain_signs(ModelConfig(layers=5, width=128 * 400, head_dim=128))).view(5, 400, 128)
    plus = (signs > 0).sum(2).float()
    assert plus.std(1).tolist() == pytest.approx([32**0.5] * 2 + [8**0.5] * 3, rel=0.15)
    assert (plus[2] + plus[3] == 128).all()
    assert (signs[2] * signs[3]).mean().abs() < 0.03  # shuffled apart


def test_padding_columns_compete_as_tokens_that_never_occur():
    config = replace(load([RECIPE]).model, layers=1, width=16, zero_init=False)
    model, ids = GPT(config, 257, 8), torch.arange(8)[None]
    logits = model.head(model.features(ids))[0]
    wanted = torch.nn.functional.cross_entropy(15 * logits / (logits**2 + 225).sqrt(), ids[0], reduction="sum")
    assert logits.shape == (8, 320)
    torch.testing.assert_close(model(ids, ids), wanted)


def test_a_run_resumes_exactly_and_eval_and_export_use_the_average(tmp_path, capsys):
    settings = [RECIPE, *TINY, ONE_FILE, "model.layers=1", "train.steps=12", "train.batch_tokens=128"]
    settings += ["optim.average.start=0.4", "optim.average.span=0.5"]
    whole, broken, plain = (tmp_path / name for name in ("whole", "broken", "plain"))
    Run(whole, *settings, ranks=2).ends_with(0)
    Run(broken, *settings, ranks=2, prepare=signal_at(7, signal.SIGTERM)).ends_with(128 + signal.SIGTERM)
    Run(broken, *settings, ranks=2).ends_with(0)
    assert_identical(broken, whole)

    Run(plain, *settings, "optim.average.blend=0", "train.warm_up=false", ranks=2).ends_with(0)
    assert curve(plain) == curve(whole) and abs(summary(plain)["val_loss"] - summary(whole)["val_loss"]) > 0.01
    dispatch(scripts, "speedrun", "", ["eval", str(whole), "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(summary(whole)["val_loss"], abs=1e-5)
    dispatch(scripts, "speedrun", "", ["export", str(whole), "--out", str(tmp_path / "out")])
    torch.testing.assert_close(*(export.load(folder).model.state_dict() for folder in (whole, tmp_path / "out")))
