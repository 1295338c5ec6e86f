"""A step on several ranks: its losses, its traffic beside `plan`'s count, and that it never waits for the device."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from forking import Run, speedrun
from running import TINY, curve
from safetensors.torch import load_file

from gpt_speedrun import train_gpt
from gpt_speedrun.configs.schema import load
from gpt_speedrun.harness.plan import Plan
from gpt_speedrun.harness.ranks import Ranks
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.optim import Router
from gpt_speedrun.optim.collectives import CountedCollectives
from gpt_speedrun.scripts.plan import count

# Tables of two widths on RowAdam, and a batch that outgrows any buffer made for the first steps.
SPARSE = [*TINY, "model.attention_ratio=0.5", "optim.embedding.use=row_adam", "train.batch_ramp=[1,3]"]
COLLECTIVES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "reduce_scatter_tensor",
    "all_gather_into_tensor",
    "all_to_all_single",
)


@pytest.mark.parametrize(("precision", "many", "tolerance"), [("fp32", 8, 1e-3), ("bf16", 3, 1e-2)])
def test_losses_agree_on_one_rank_and_many(precision, many, tolerance, tmp_path):
    for ranks in (1, many):
        Run(tmp_path / str(ranks), *SPARSE, f"train.precision={precision}", ranks=ranks).ends_with(0)
        for key in ("train_loss", "val_loss"):
            assert curve(tmp_path / str(ranks), key) == pytest.approx(curve(tmp_path / "1", key), abs=tolerance)


def test_bf16_keeps_exact_weights_and_resumes_exactly(tmp_path):
    settings = [*SPARSE, "train.precision=bf16", "optim.clip=0.5", "train.keep_checkpoints=9"]
    Run(tmp_path / "straight", *settings, "train.val_every=0", ranks=3).ends_with(0)
    Run(tmp_path / "run", *settings, "train.save_every=5", ranks=3).ends_with(0)
    for step in (10, 12):
        (tmp_path / f"run/checkpoints/step_{step:06}.safetensors").unlink()
    summary = tmp_path / "run/summary.json"
    summary.write_text(summary.read_text().replace("finished", "interrupted"))
    assert "resuming from step 5" in Run(tmp_path / "run", tmp_path / "run", ranks=3).ends_with(0)

    straight, resumed = (
        load_file(tmp_path / run / "checkpoints/step_000012.safetensors") for run in ("straight", "run")
    )
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    for name, weight in straight.items():
        if name.startswith("model/") and weight.ndim > 1:
            moved = weight[weight != 0]
            assert (moved != moved.bfloat16().float()).float().mean() > 0.99, name


def count_traffic(trainer, rank):
    """Notes the larger buffer of each collective in the latest plain step, at torch.distributed's own door."""
    train_step, sizes = trainer.train_step, []

    def counted(collective):
        def call(*arguments, **options):
            sizes.append(max(each.nbytes for each in arguments if torch.is_tensor(each)))
            return collective(*arguments, **options)

        return call

    def step(*arguments):
        sizes.clear()
        loss = train_step(*arguments)
        if not arguments[0].plan.validates(arguments[2] + 1):  # whose diagnostics stop the clock
            Path(os.environ["TRAFFIC"], f"{rank}.json").write_text(json.dumps(sizes))
        return loss

    for name in COLLECTIVES:
        setattr(dist, name, counted(getattr(dist, name)))
    trainer.train_step = step


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (3, ["model.ngrams=0", "train.precision=bf16"]),
        (2, ["model.ngrams=0", "train.precision=fp32", "optim.hidden.use=soap", "optim.clip=1"]),
        (2, ["train.precision=bf16", "optim.embedding.use=row_adam"]),
    ],
)
def test_plan_counts_what_real_ranks_send(ranks, settings, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAFFIC", str(tmp_path))
    Run(tmp_path / "run", *TINY, *settings, ranks=ranks, prepare=count_traffic).ends_with(0)
    sizes, planned = json.loads((tmp_path / "0.json").read_text()), count(load([*TINY, *settings]), ranks)
    assert planned["collectives"] == len(sizes)
    assert planned["tokens"] == curve(tmp_path / "run", "tokens")[-1]
    if "model.ngrams=0" in settings:
        assert planned["bytes_exchanged"] == sum(sizes)
    else:  # text repeats its tokens, so it reads fewer rows than it might
        assert planned["bytes_exchanged"] / 2 < sum(sizes) <= planned["bytes_exchanged"]


def test_fineweb_on_eight_ranks_sends_four_bytes_a_parameter():
    planned = json.loads(speedrun("plan", "fineweb_simple", "--ranks", 8, "--json").stdout)
    assert planned["collectives"] <= 24 and planned["tokens"] == 983_040_000
    assert planned["bytes_exchanged"] / planned["parameters"] == pytest.approx(4, rel=0.01)
    assert 4 * planned["parameters"] < planned["bytes_per_rank"] < 80e9
    assert count(load(["fineweb_simple", "model.ngrams=3", "optim.embedding.use=row_adam"]), 8)["collectives"] <= 24


def test_plan_refuses_a_batch_that_the_ranks_cannot_share():
    assert "cannot be split over 16 ranks" in speedrun("plan", "fineweb_simple", "--ranks", 16, status=2).stderr


class RandomText:
    def __init__(self, seq_len):
        self.seq_len = seq_len

    def train_rows(self, first, rows, seed):
        return np.random.default_rng(first).integers(50257, size=(rows, self.seq_len + 1))


@pytest.mark.parametrize("size", [1, 8])
def test_a_full_size_step_with_sparse_tables_reads_nothing_back(size):
    """A meta tensor has no values, so any read of one raises."""
    config = load(["fineweb_simple", "model.ngrams=3", "optim.embedding.use=row_adam", "optim.clip=1"])
    with torch.device("meta") as meta:
        model = GPT(config.model, 50257, config.train.seq_len, torch.bfloat16)
    router = Router(
        model.roles(), config.optim, collectives=CountedCollectives(size), dtype=torch.bfloat16, diagnose=True
    )
    model.use_sparse_gradients(router.sparse)
    stepped, found = [], {}
    for table in model.parameters():  # autograd copies a sparse gradient, and a copy on meta has no rows
        table.register_hook(lambda grad, table=table: found.update({table: grad}))
        table.register_post_accumulate_grad_hook(lambda table: setattr(table, "grad", found[table]))
    for route in router._routes:
        route.optimizer.register_step_post_hook(lambda _, *__, r=route: stepped.append(r.shards[0].local.grad))
    plan = Plan(replace(config.train, batch_ramp=[1]), 50257, size)
    parts = train_gpt.Parts(
        *(config, Ranks(0, size, meta), plan, RandomText(config.train.seq_len), model, router, 24, None, None),
        *(lambda *arguments: train_gpt.passes(model, *arguments), None, None),
    )
    assert all(train_gpt.train_step(parts, {}, step).is_meta for step in range(2))
    assert sum(grad is not None and grad.is_sparse and grad._values().numel() > 2**20 for grad in stepped) == 4
