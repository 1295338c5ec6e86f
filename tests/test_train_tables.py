"""Sharded n-gram tables: the same run on any number of ranks, none of which holds or saves more than its share."""

import json
import os
import shutil
import signal
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from forking import Run
from hypothesis import given
from hypothesis import strategies as st
from running import TINY, curve, summary, train
from test_model_gpt import EVERYTHING, VOCAB, build, text
from test_train_nodes import two_nodes
from test_train_resume import assert_identical, signal_at

from gpt_speedrun.configs.schema import load
from gpt_speedrun.harness import checkpoint
from gpt_speedrun.model import ngrams
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.optim import Router, RowAdam, row_adam
from gpt_speedrun.optim.config import OptimError
from gpt_speedrun.scripts import eval as evaluate
from gpt_speedrun.scripts import export
from gpt_speedrun.scripts.plan import count

ROWS = 4001
WHOLE = [*TINY, f"model.ngram_rows={ROWS}", "model.ngram_signs=16", "model.layers=1", "model.pointer=8"]
WHOLE += ["optim.ngram.row_adam.decay_idle=true", "optim.ngram.row_adam.weight_decay=0.1", "train.batch_ramp=[1,2]"]
WHOLE += ["model.shortcut=false"]  # whose first gradient from a pointer is rounding alone, which Adam would follow
WHOLE += ["train.warm_up=false"]
SHARDED = [*WHOLE, "model.ngram_sharded=true"]


@given(st.lists(st.integers(0, 50256), min_size=1, max_size=12), st.integers(0, 3))
def test_a_position_reads_the_signed_rows_of_its_last_tokens(row, start):
    def hashed(t, n, multiplier):
        if t < 0:
            return -1
        return row[t] if n == 1 else ((hashed(t - 1, n - 1, multiplier) + 1) * multiplier + row[t]) % (2**31 - 1)

    tables, ids = build(EVERYTHING).ngrams, torch.tensor([row])
    got = tables.combine(tables.find(tables.rows(ids), ids, start), torch.float32)[0]
    assert len(got) == len(row[start:]) and set(tables.signs.unique().tolist()) == {-1, 1}
    for t, vector in enumerate(got, start):
        terms = [tables[n - 2][hashed(t, n, 1_000_003) % 97] * tables.signs[hashed(t, n, 48_271) % 8] for n in (2, 3)]
        assert torch.equal(vector, sum(terms))


@given(st.integers(1, 200), st.integers(1, 60))
def test_every_row_has_one_owner_and_whole_weights_load_on_any_rank(rows, ranks):
    config, owned = replace(EVERYTHING, ngram_rows=rows, ngram_sharded=True), []
    for rank in range(ranks):
        with ngrams.tables_at(ngrams.Place(rank, ranks, 5)):
            owned.append(ngrams.NgramTables(config, 1)[0].share.own)
    assert [row for own in owned for row in own] == list(range(rows))
    assert max(map(len, owned)) <= len(owned[0]) + 1
    with ngrams.tables_at(ngrams.Place(ranks // 2, ranks, 5)):
        model, own = GPT(config, VOCAB, 64), owned[ranks // 2]
    model.load_weights(whole := build(config).state_dict())
    assert torch.equal(model.own_weights()["ngrams.1"], whole["ngrams.1"][own.start : own.stop])


def test_starting_again_builds_no_second_table_and_the_host_may_hold_them(monkeypatch):
    config, devices, make = replace(EVERYTHING, ngram_sharded=True), [], ngrams.sharded_table
    model = build(config)
    monkeypatch.setattr(ngrams, "sharded_table", lambda *a: devices.append((table := make(*a)).device.type) or table)
    model.initialise(0)
    assert devices == ["meta"] * 2 and not model.ngrams[1].any()
    with torch.device("meta"), ngrams.tables_at(ngrams.Place(device="cpu")):
        model = GPT(config, VOCAB, 64)
    assert {name for name, p in model.named_parameters() if p.is_cpu} == {"ngrams.0", "ngrams.1"}
    assert all(rows.is_meta for rows, _ in model.ngrams.find(model.ngrams.rows(text()), text().to("meta")))


@given(st.lists(st.lists(st.integers(0, 9), max_size=12), min_size=1, max_size=6), st.booleans())
def test_idle_decay_is_dense_adam_with_one_moment_a_row(batches, as_on_a_gpu):
    rng = np.random.default_rng(0)
    wanted, variance = rng.normal(size=(10, 3)), np.zeros((10, 1))
    table = torch.tensor(wanted)
    optimizer = RowAdam([table], 0.5, beta2=0.9, decay_idle=True, weight_decay=0.2)
    for step, ids in enumerate(batches, 1):
        values = rng.normal(size=(len(ids), 3))
        table.grad = torch.sparse_coo_tensor([ids], torch.tensor(values), table.shape, check_invariants=True)
        with pytest.MonkeyPatch.context() as patch:
            if as_on_a_gpu:
                patch.setattr(row_adam, "sum_by_row", row_adam.sum_in_place)
            optimizer.step()
        g = table.grad.to_dense().numpy()
        variance = 0.9 * variance + 0.1 * np.mean(g**2, 1, keepdims=True)
        wanted -= 0.5 * (g * (1 - 0.9**step) ** 0.5 / (np.sqrt(variance) + 1e-10) + 0.2 * wanted * (g * wanted > 0))
    np.testing.assert_allclose(table, wanted, atol=1e-12)


def note_rows(notes, stop, trainer, rank):
    """The most rows of any tensor that this rank holds for a table, and the rows that it writes."""
    save, save_file, written = trainer.save, trainer.checkpoint.save_file, []

    def writing(tensors, *arguments):
        written.append(len(tensors.get("model/ngrams.0", ())))
        save_file(tensors, *arguments)

    def saving(parts, *arguments):
        written.clear()
        save(parts, *arguments)
        held = parts.model.state_dict() | parts.router.state_dict()
        most = max(len(t) for key, t in held.items() if key.startswith("ngrams") and t.ndim)
        Path(f"{notes}.{rank}").write_text(json.dumps([most, sum(written)]))

    trainer.save, trainer.checkpoint.save_file = saving, writing
    signal_at(stop, signal.SIGTERM)(trainer, rank)


def files(run):
    return sorted(path.relative_to(run) for path in run.glob("checkpoints/**/*"))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables") / "alone"
    assert train(folder, *SHARDED) == 0
    torch.set_flush_denormal(False)
    return folder


def assert_close_to(run, alone):
    for key in ("train_loss", "val_loss"):
        assert curve(run, key) == pytest.approx(curve(alone, key), abs=1e-3)
    ours, theirs = (checkpoint.read_latest(folder, print) for folder in (run, alone))
    assert (ours.model["ngrams.1"] - theirs.model["ngrams.1"]).norm() < 0.01 * theirs.model["ngrams.1"].norm()
    assert torch.equal(ours.optim["ngrams.1/touched"], theirs.optim["ngrams.1/touched"])
    assert files(run) == files(alone) and summary(run)["parameters"] == summary(alone)["parameters"]


def test_sharding_changes_nothing_on_one_rank(alone, tmp_path):
    train(tmp_path, *WHOLE)
    assert_identical(alone, tmp_path)
    assert count(load(SHARDED), 3)["parameters"] == summary(tmp_path)["parameters"]


def test_eight_ranks_and_then_three_agree_with_one_and_keep_to_their_own_rows(alone, tmp_path):
    """The three resume from before a damaged part."""
    run = tmp_path / "run"
    Run(run, *SHARDED, "train.save_every=5", ranks=8, prepare=partial(note_rows, tmp_path / "8", 7)).ends_with(143)
    os.truncate(max(run.glob("checkpoints/step_000007.tables/*")), 100)
    output = Run(run, *SHARDED, "train.keep_checkpoints=1", ranks=3, prepare=partial(note_rows, tmp_path / "3", 0))
    assert all(words in output.ends_with(0) for words in ("cut short", "resuming from step 5"))
    (run / "checkpoints/step_000007.damaged").unlink()
    assert_close_to(run, alone)
    for ranks in (8, 3):
        for rank in range(ranks):
            held, written = json.loads((tmp_path / f"{ranks}.{rank}").read_text())
            assert written == pytest.approx(ROWS / ranks, abs=1) and held == written + 384 // ranks


def test_bf16_averaged_tables_resume_exactly_on_nodes_that_share_no_disk(tmp_path):
    settings = [*SHARDED, "model.ngram_bf16=true", "train.precision=bf16", "train.micro_tokens=48", "optim.clip=0.5"]
    settings += ["optim.average.blend=0.5", "optim.average.start=0.3", "train.warm_up=true", "train.steps=6"]
    settings += ["train.batch_ramp=[1]"]
    Run(tmp_path / "unbroken", *settings, ranks=2).ends_with(0)
    commands = [[*settings, "run.dir=run"]] * 2
    assert two_nodes(tmp_path, *commands, faults=(signal_at(4, signal.SIGTERM), None))[0] == [143, 143]
    statuses, outputs = two_nodes(tmp_path, *commands)
    assert statuses == [0, 0] and "resuming from step 4" in outputs[0] and not (tmp_path / "1/run").exists()
    assert_identical(tmp_path / "0/run", tmp_path / "unbroken")
    assert export.load(tmp_path / "0/run").model.ngrams[0].dtype == torch.bfloat16  # which has passed its probe


def test_a_part_that_is_missing_or_from_another_save_is_noticed(alone, tmp_path):
    path = checkpoint.saved_steps(shutil.copytree(alone, tmp_path / "run"))[12]
    file = min(path.with_suffix(".tables").iterdir())
    checkpoint.write(file, replace(checkpoint.read(file), train_seconds=0.0))
    with pytest.raises(checkpoint.DamagedCheckpoint, match="part of another"):
        checkpoint.read(path)
    file.unlink()
    with pytest.raises(checkpoint.DamagedCheckpoint, match="is missing"):
        checkpoint.read(path)


def test_eval_and_an_export_give_the_runs_own_loss(alone, tmp_path):
    export.run(Namespace(run=alone, out=tmp_path, format="speedrun"))
    options = Namespace(run=alone, seq_len=None, text=None, limit=None, by_frequency=False)
    trained, exported = export.load(alone), export.load(tmp_path)
    assert evaluate.score_text(trained, options)["loss"] == pytest.approx(summary(alone)["val_loss"], abs=1e-5)
    assert torch.equal(exported.model.logits(text()[:, :16]), trained.model.logits(text()[:, :16]))


@pytest.mark.parametrize("setting", ["optim.ngram.use=adamw", "optim.ngram.row_adam.lr=0"])
def test_a_sharded_table_must_train_by_rows(setting):
    config = load([*SHARDED, setting])
    with pytest.raises(OptimError, match="ngram_sharded=false would work"):
        Router(GPT(config.model, 257, 16).roles(), config.optim)


def test_plan_gives_each_rank_its_share_of_record_92s_tables():
    settings = ["fineweb_simple", "model.ngrams=3", "model.ngram_sharded=true", "model.ngram_bf16=true"]
    settings += ["train.micro_tokens=49152"]
    small, large = (count(load([*settings, f"model.ngram_rows={rows}"]), 8) for rows in (480_000, 42_301_440))
    more = 2 * (42_301_440 - 480_000)
    assert large["parameters"] - small["parameters"] == more * 768
    assert large["bytes_per_rank"] - small["bytes_per_rank"] == more // 8 * (2 * 768 + 4)
    assert all(large[key] == small[key] for key in ("collectives", "bytes_exchanged", "flops"))
