"""The figures that explain a run, against a plain sum over whole tensors, and the parameter named when it diverges."""

import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from forking import Run
from running import TINY, metrics, summary, train
from test_train_resume import before_step

from gpt_speedrun import train_gpt
from gpt_speedrun.configs.schema import load
from gpt_speedrun.harness.checkpoint import read_latest
from gpt_speedrun.harness.ranks import Ranks
from gpt_speedrun.optim import Router, diagnostics, row_adam

SPARSE = [*TINY, "optim.embedding.use=row_adam", "model.zero_init=false", "train.warm_up=false"]


@pytest.mark.parametrize("case", ["plain", "clipped", "as on a GPU", "no norms"])
def test_figures_equal_norms_of_whole_tensors(case, monkeypatch):
    if case == "as on a GPU":  # where a row's repeats stay in
        monkeypatch.setattr(row_adam, "sum_by_sorting", lambda ids, values: row_adam.sum_in_place(ids, values, 512))
    if case == "no norms":  # as with a user's own sparse optimizer
        monkeypatch.setattr(row_adam.RowAdam, "gradient_norms", property(lambda _: {}))
    config = load([*SPARSE, *["optim.clip=0.01"] * (case == "clipped")])
    with train_gpt.set_up(config, Ranks(0, 1, torch.device("cpu"))) as parts:
        roles, step, grads = parts.model.roles(), parts.router.step, {}

        def watched(*arguments):
            grads.update({name: p.grad.to_dense().double() for name, (p, _) in roles.items()})
            step(*arguments)

        monkeypatch.setattr(parts.router, "step", watched)
        train_gpt.train_step(parts, {}, 0)
        assert set(parts.router.diagnostics.read()) == {"lr_scale", "grad_norm"}
        before = {name: p.detach().double() for name, (p, _) in roles.items()}
        parts.router.diagnostics.pause = nullcontext
        train_gpt.train_step(parts, {}, 11)
        figures = parts.router.diagnostics.read()

    def norm(tensors):
        return sum(tensor.square().sum().item() for tensor in tensors) ** 0.5

    rate = parts.router._routes[0].groups[0]["lr"] / config.optim.hidden.muon.lr
    wanted = {"lr_scale": rate, "grad_norm": norm(grads.values())}
    for part in ("hidden", "head", "embedding", "ngram", "vector", "blocks.0", "blocks.1"):
        now = {n: p.detach().double() for n, (p, role) in roles.items() if role == part or n.startswith(f"{part}.")}
        wanted |= {f"grad_norm/{part}": norm(grads[name] for name in now), f"weight_norm/{part}": norm(now.values())}
        wanted[f"update_ratio/{part}"] = norm(now[name] - before[name] for name in now) / norm(now.values())
    assert figures == pytest.approx(wanted, rel=1e-4) and all(figures.values()) and rate < 1


def test_rows_are_the_same_on_any_number_of_ranks_and_when_fewer_are_logged(tmp_path):
    settings = [*SPARSE, "optim.hidden.use=adamw", "optim.head.use=adamw", "train.steps=4", "train.val_every=2"]
    settings += ["model.ngram_sharded=true"]
    train(tmp_path / "one", *settings)
    Run(tmp_path / "three", *settings, "train.log_every=3", ranks=3).ends_with(0)
    one, three = metrics(tmp_path / "one"), metrics(tmp_path / "three")
    assert [row["step"] for row in three] == [0, 2, 3, 4] and "update_ratio/ngram" in one[2]
    assert summary(tmp_path / "three")["blew_up"] is None
    assert all(row["grad_norm"] > 0 and row["lr_scale"] > 0 for row in one[1:])
    for row in three:
        assert row | {"train_seconds": 0} == pytest.approx(one[row["step"]] | {"train_seconds": 0}, rel=2e-3)


def test_diagnostics_change_no_result_and_those_of_a_validation_are_off_the_clock(tmp_path, monkeypatch):
    settings, change = [*SPARSE, "optim.lookahead.scale=0.3", "train.steps=3"], diagnostics._change
    skipped, now = [], time.perf_counter
    monkeypatch.setattr(diagnostics, "_change", lambda *arguments: skipped.append(1000) or change(*arguments))
    monkeypatch.setattr(train_gpt, "Clock", partial(train_gpt.Clock, now=lambda: now() + sum(skipped)))
    train(tmp_path / "on", *settings)
    assert skipped and summary(tmp_path / "on")["train_seconds"] < 1000
    monkeypatch.setattr(train_gpt, "Router", lambda *given, **options: Router(*given, **options | {"diagnose": False}))
    train(tmp_path / "off", *settings)
    on, off = (read_latest(tmp_path / name, print) for name in ("on", "off"))
    torch.testing.assert_close((on.model, on.optim), (off.model, off.optim), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "scale"),
    [("blocks.0.mlp.up.weight", 1e30), ("ngrams.0", 1e38), ("head.weight", 1e6), ("head.weight", 500)],
)
def test_a_diverged_run_names_the_parameter_whose_rate_is_too_high(tmp_path, capsys, name, scale):
    groups = f"optim.groups=[{{match: {name}, lr_scale: {scale}}}]"
    status = train(tmp_path, *SPARSE, groups, "train.log_every=10", "model.softcap=0")
    words = f"{name} blew up first" if scale > 1e3 else f"the largest was {name}"
    assert status == 1 and words in capsys.readouterr().out
    assert summary(tmp_path)["blew_up"]["parameter"] == name


def test_a_run_that_finishes_on_wrecked_weights_says_so(tmp_path, capsys):
    assert train(tmp_path, *SPARSE, "train.steps=3", "optim.groups=[{match: ngrams.1, lr_scale: 1e6}]") == 0
    assert "ngrams.1 blew up first, to a gain of" in capsys.readouterr().out


def spoil_a_gradient(parts):
    parts.model.blocks[0].mlp.down.weight.register_hook(lambda grad: grad * torch.inf)


def test_the_culprit_is_found_on_any_rank_long_after_all_weights_are_lost(tmp_path):
    settings = [*SPARSE, "train.log_every=10", "train.val_every=0", "optim.hidden.use=adamw"]
    said = Run(tmp_path / "run", *settings, ranks=3, prepare=partial(before_step, 3, spoil_a_gradient, 1)).ends_with(1)
    assert "Diverged at step 4. blocks.0.mlp.down.weight blew up first, to a norm that is not finite at step 3." in said
    assert "diverged at step 4. blocks.0.mlp.down" in (tmp_path / "run" / "log.txt").read_text()
