"""`fineweb`: what `plan` promises of it, a full-size step on meta tensors, and a small one through every stage."""

import math
import re
import signal
from operator import attrgetter

import pytest
import torch
from forking import Run
from running import ROOT, curve, summary
from test_gpu_recipes import Watch
from test_train_resume import signal_at

from gpt_speedrun.configs.schema import load
from gpt_speedrun.configs.trained import load as load_trained
from gpt_speedrun.data import open_corpus
from gpt_speedrun.model.architectures import build_model
from gpt_speedrun.model.kernels import choice
from gpt_speedrun.model.sampler import Candidates
from gpt_speedrun.optim import Router
from gpt_speedrun.scripts.plan import count

SMALL = [
    *("fineweb", "data.source=stdlib", "data.vocab_size=257", "data.val_tokens=512", "train.val_every=4"),
    *("model.layers=4", "model.width=16", "model.head_dim=8", "model.ngram_rows=480", "model.ngram_bf16=false"),
    *("model.ngram_signs=16", "model.pointer=8", "model.record.yarn=[2,4,6,8]", "model.record.long_extra=2"),
    *("train.steps=8", "train.parts=[2,2,1,1,1,1]", "train.seq_len=16", "train.val_seq_len=64"),
    *("train.batch_tokens=128", "train.document_tokens=[7,12]", "train.windows=[2,4,6,6,6,8]", "train.ahead_until=0.5"),
    *("train.candidates=[64,64,96,128,0,0]", "model.record.tied_until=0.75", "optim.average.span=0.3"),
    *("train.compile=false", "train.precision=fp32", "train.warm_up=false", "train.deterministic=true"),
]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fineweb") / "whole"
    Run(folder, *SMALL, "train.warm_up=true").ends_with(0)
    assert summary(folder)["val_loss"] < math.log(257) - 0.1
    return folder


def test_it_resumes_exactly_in_every_stage(whole, tmp_path):
    for step in (1, 3, 5, 6, 7):  # an odd one leaves gradients waiting in Adam
        Run(tmp_path / "run", *SMALL, prepare=signal_at(step, signal.SIGINT)).ends_with(130)
    Run(tmp_path / "run", *SMALL).ends_with(0)
    ours, theirs = (load_trained(folder, "cpu").model.state_dict() for folder in (tmp_path / "run", whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert curve(tmp_path / "run") == curve(whole)


def test_it_goes_on_alike_from_eight_ranks_to_three(whole, tmp_path):
    Run(tmp_path / "run", *SMALL, ranks=8, prepare=signal_at(5, signal.SIGINT)).ends_with(130)
    Run(tmp_path / "run", *SMALL, ranks=3).ends_with(0)
    for key in ("train_loss", "val_loss"):
        assert curve(tmp_path / "run", key) == pytest.approx(curve(whole, key), abs=1e-3)


def test_the_tables_are_tied_until_they_part_and_the_saved_model_scores_the_same(whole, tmp_path):
    Run(tmp_path / "run", *SMALL, prepare=signal_at(7, signal.SIGINT)).ends_with(130)
    early, (model, _, config) = load_trained(tmp_path / "run", "cpu").model, load_trained(whole, "cpu")
    assert torch.equal(early.token, early.head.weight) and not torch.equal(model.token, model.head.weight)
    rows = map(torch.from_numpy, open_corpus(config.data, 16, 1, print).val_rows(64))
    assert model.score(*rows, 8).item() / 512 == pytest.approx(summary(whole)["val_loss"], abs=1e-5)


def test_each_setting_in_the_table_of_techniques_is_taken():
    page, recipe = (ROOT / "docs" / "fineweb.md").read_text(encoding="utf-8"), load(["fineweb"])
    settings = re.findall(r"^\| [^|]+ \| `([^`]+=[^`]+)` \|", page, re.MULTILINE)
    assert len(settings) > 30
    off = " ".join(settings).replace("R.", "model.record.").replace("ROLE", "head").split()
    config = load(["fineweb", *off])
    for key in (attrgetter(word.partition("=")[0]) for word in off if "ramp_by" not in word):
        assert key(config) != key(recipe), key
    with torch.device("meta"):  # no entry of optim.groups misses its parameters
        Router(build_model(config.model, 257, 16).roles(), config.optim)


def test_the_plans():
    record, ours = (count(load([name]), 1) for name in ("baselines/record80", "fineweb"))
    assert ours["tokens"] <= 340e6 and ours["flops"] <= 0.6 * record["flops"] and ours["bytes_per_rank"] < 80e9
    assert count(load(["fineweb_24gb"]), 1)["bytes_per_rank"] < 24e9
    assert count(load(["fineweb_8cards"]), 8)["bytes_per_rank"] < 80e9


def test_a_full_size_pass_with_every_fast_path_never_visits_the_host(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(choice, "capability", lambda _: (9, 0))
    config = load(["fineweb", "model.kernels=triton", "model.attention=varlen"])
    with torch.device("meta"):
        model = build_model(config.model, 50257, config.train.context, torch.bfloat16)
        ids, ahead = torch.empty(3, 16384).long(), torch.empty(2)
        candidates = Candidates(torch.empty(16, 10240).long(), torch.empty(50257))
    model.accelerate(compile=False)
    with Watch() as watch:
        model(ids, ids, 640, candidates, 256, ahead).backward()
    assert {"gpt_speedrun::sum_exp_", "gpt_speedrun::fp8_product", "torch_attn::_varlen_attn"} <= watch.operations
    assert all(p.grad.shape == p.shape for p in model.parameters())
