"""The records' loss, Adam, schedules and batches, each against a slow and obvious form."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_model_loss import case

from gpt_speedrun.configs.schema import MISTAKES, load
from gpt_speedrun.data import DataConfig, DataError, open_corpus
from gpt_speedrun.harness.config import TrainConfig
from gpt_speedrun.harness.plan import Plan
from gpt_speedrun.model import loss
from gpt_speedrun.model.ahead import look_ahead
from gpt_speedrun.model.config import Sigmoid
from gpt_speedrun.model.kernels.choice import Kernels
from gpt_speedrun.optim import CautiousAdam, Muon
from gpt_speedrun.optim.schedule import lr_factor, momentum_at

END = 256


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_later_targets_under_the_sigmoid_softcap(sampled, seed, monkeypatch):
    monkeypatch.setattr(loss, "chunk_rows", lambda *_: 2)
    (x, weight, _), targets, candidates = case(7, 1, sampled=sampled, seed=seed)
    narrow, wide = ([t.to(dtype, copy=True).requires_grad_() for t in (x, weight)] for dtype in (x.dtype, torch.double))
    ahead = look_ahead(targets[None], torch.tensor([0.5, 0.2]))
    got = loss.head_loss(*narrow, None, targets, 7, Sigmoid(23.0), Kernels(), candidates, ahead=ahead)

    z, wanted = 23 * ((wide[0] @ wide[1].T + 5) / 7.5).sigmoid()[:, :7], 0
    z = z - candidates.log_probability if sampled else z
    for i in np.flatnonzero(targets >= 0):
        for weight, target in zip((1, 0.5, 0.2), targets[i:].tolist(), strict=False):
            rivals = list({target, *candidates.ids[i % 3].tolist()} if sampled else range(7))
            wanted = wanted + weight * (target >= 0) * (z[i, rivals].logsumexp(0) - z[i, target])
    for a, b in zip(
        (got, *torch.autograd.grad(got, narrow)), (wanted, *torch.autograd.grad(wanted, wide)), strict=True
    ):
        torch.testing.assert_close(a.double(), b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("every", [1, 2, 3])
def test_cautious_adam_follows_its_formula(every):
    w, *grads = np.random.default_rng(0).normal(size=(8, 5, 3))
    param, m, v = torch.tensor(w), 0, 0
    optimizer = CautiousAdam([param], 0.1, (0.5, 0.9), 0.01, 3.0, every=every)
    for grad in grads:
        param.grad = torch.tensor(grad)
        optimizer.step()
    for t in range(1, len(grads) // every + 1):
        g = sum(grads[(t - 1) * every : t * every])
        m, v = 0.5 * m + 0.5 * g, 0.9 * v + 0.1 * g * g
        w = w - 0.1 * (1 - 0.9**t) ** 0.5 / (1 - 0.5**t) * m / (v**0.5 + 0.01) - 0.01 * 3 * w * (m * w > 0)
    np.testing.assert_allclose(param, w, rtol=1e-12)


@pytest.mark.parametrize("rules", [{}, {"cautious": True}, {"pin_radius": True}])
def test_squared_decay_is_decay_times_the_rate(rules):
    first, second, grad = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))[[0, 0, 1]].unbind()
    first.grad = second.grad = grad
    Muon([first], 0.1, weight_decay=2.0, squared_decay=True, **rules).step()
    Muon([second], 0.1, weight_decay=0.2, **rules).step()
    torch.testing.assert_close(first, second)


def test_record80_has_the_records_schedules():
    config = load(["baselines/record80"])
    plan, schedule = Plan(config.train, 50257, 8), config.optim.schedule
    assert plan.tokens(1480) == 393_216_000
    for step in range(1480):
        part, stage, cooled = step // 480, plan.stage(step), np.clip((step - 576) / 864, 0, 1)
        shape = 8, 16384 * min(part + 1, 3), 2048 if part else 896, [128, 384, 640, 768][part]
        assert (stage.rows, stage.seq_len, stage.document_tokens, stage.window) == shape
        left = 1 - step % 480 / 480
        assert plan.ahead(step) == pytest.approx([[0.5, 0.25 * left], [0.5 * left], [], []][part])
        rate = [1, 1.52, 1.73, 1.73][part] * (1 - cooled) + 0.15 * cooled
        assert lr_factor(schedule, step, 1480, stage.lr_scale) == pytest.approx(rate, abs=1e-5)
        momentum = 0.85 + 0.1 * min(1, step / 300, (1480 - step) / 50)
        assert momentum_at(schedule, 0.95, step, 1480) == pytest.approx(momentum, abs=1e-6)


def documents_of(folder, shards, plan, shuffle=False, said=None, skip=0):
    for name, tokens in {"val_0": [END, 1, 2], **{f"train_{i}": t for i, t in enumerate(shards)}}.items():
        header = np.array([20240520, 1, len(tokens), *[0] * 253], "<i4")
        (folder / f"a_{name}.bin").write_bytes(header.tobytes() + np.array(tokens, "<u2").tobytes())
    config = DataConfig(str(folder), vocab_size=END + 1, shuffle=shuffle, skip_tokens=skip)
    return open_corpus(config, 4, 1, print).documents(plan.stage, 0, print if said is None else said.append)


PLAN = Plan(
    TrainConfig(steps=6, seq_len=4, batch_tokens=8, batch_ramp=[1, 2], ramp_by="length", document_tokens=[3, 6]), 257, 1
)


@given(st.lists(st.lists(st.integers(0, 9), min_size=18, max_size=40), min_size=1, max_size=3))
def test_rows_are_filled_with_the_starts_of_documents(tmp_path_factory, sizes):
    shards = [[[END, *[1 + (40 * s + d) % 250] * size] for d, size in enumerate(its)] for s, its in enumerate(sizes)]
    flat = [[7, *(token for document in shard for token in document)] for shard in shards]  # 7 ends an earlier one
    documents, turn, left, wanted = documents_of(tmp_path_factory.mktemp("shards"), flat, PLAN), 0, shards[0][:], []
    while len(wanted) < 6:
        stage, rows = PLAN.stage(len(wanted)), [[], []]
        for row in rows:
            while len(row) <= stage.seq_len and left:
                row += left.pop(0)[: stage.document_tokens][: stage.seq_len + 1 - len(row)]
        if len(rows[1]) > stage.seq_len:
            wanted.append(rows)
        else:
            turn, left = turn + 1, shards[(turn + 1) % len(shards)][:]
    for step in (4, 0, 1, 2, 3, 5):  # as after a resume
        assert documents.rows(step, range(2)).tolist() == wanted[step]
        assert documents.rows(step, range(1, 2)).tolist() == wanted[step][1:]


def test_shuffled_documents_come_once_before_any_comes_again(tmp_path):
    text, said = [token for d in range(1, 25) for token in [END, *[d] * 9]], []
    documents = documents_of(tmp_path, [text], PLAN, True, said)
    seen = [d for step in range(6) for row in documents.rows(step, range(2)) for d in set(row) - {END}]
    assert sorted(seen) == list(range(1, 25)) != seen and not said
    documents.rows(6, range(2))
    assert "run out at step 6" in said[0]
    later = documents_of(tmp_path, [text], PLAN, True, skip=9)
    assert later.rows(0, range(2)).tolist() == documents.rows(2, range(2)).tolist()


def test_text_of_one_long_document_is_refused(tmp_path):
    with pytest.raises(DataError, match="document_tokens=0"):
        documents_of(tmp_path, [[END, *[1] * 99]], PLAN).rows(0, range(2))


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model.recall=2", "has no model.recall"),
        ("model.architecture=gpt", "needs model.architecture=record"),
        ("model.head_dim=256", "even number of heads"),
        ("model.record.skip=[6,3]", "an earlier and a later layer"),
        ("model.record.paired=[-1]", "below 0"),
        ("model.record.yarn=[8,4]", "growing windows"),
        ("optim.head.use=softmax_muon", "tied_until=0"),
        ("optim.groups=[{match: token, only: adam}]", "only: adam"),
        ("train.document_tokens=0", "ramp_by=rows"),
        ("train.parts=[]", "positive"),
    ],
)
def test_a_mistake_is_named(setting, named):
    with pytest.raises(MISTAKES, match=named):
        load(["baselines/record80", setting])
