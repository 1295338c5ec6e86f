"""The chunked head loss against plain float64 formulas, and the sampler behind its sampled form."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stand_ins import fp8_on_cpu

from gpt_speedrun.model import loss
from gpt_speedrun.model.kernels.choice import Kernels
from gpt_speedrun.model.kernels.fp8 import fp8_projection
from gpt_speedrun.model.sampler import Candidates, CandidateSampler, inclusion_probabilities

CPU = torch.device("cpu")


def formula(x, weight, bias, targets, vocab_size, cap, candidates):
    total = 0 * x.sum()
    for i, (row, target) in enumerate(zip(x, targets.tolist(), strict=True)):
        z = (weight @ row + (0 if bias is None else bias))[:vocab_size]
        z = cap * z / (z**2 + cap**2).sqrt() if cap else z
        negatives = range(vocab_size) if candidates is None else {target, *candidates.ids[i % 3].tolist()}
        z = z if candidates is None else z - candidates.log_probability
        if target >= 0:
            total = total + z[list(negatives)].logsumexp(0) - z[target]
    return total


def case(vocab_size=37, padding=11, bias=False, sampled=False, scale=1.0, seed=0):
    random = torch.Generator().manual_seed(seed)
    x, weight = torch.randn(9, 16, generator=random), scale * torch.randn(vocab_size + padding, 16, generator=random)
    targets = torch.randint(vocab_size, (9,), generator=random)
    targets[3], targets[5] = -1, targets[4]
    ids = torch.stack([torch.randperm(vocab_size, generator=random)[: -(-vocab_size // 2)] for _ in range(3)])
    candidates = Candidates(ids, -3 * torch.rand(vocab_size, generator=random)) if sampled else None
    return [x, weight, torch.randn(len(weight), generator=random) if bias else None], targets, candidates


def assert_matches(inputs, targets, vocab_size, cap, candidates, tolerance=2e-5, kernels=None):
    narrow = [None if t is None else t.clone().requires_grad_() for t in inputs]
    wide = [None if t is None else t.double().requires_grad_() for t in inputs]
    got = loss.head_loss(*narrow, targets, vocab_size, cap, kernels or Kernels(), candidates)
    wanted = formula(*wide, targets, vocab_size, cap, candidates)
    (0.25 * got).backward()
    (0.25 * wanted).backward()
    assert got.item() == pytest.approx(wanted.item(), rel=tolerance, abs=1e-5)
    for a, b in zip(narrow, wide, strict=True):
        if a is not None:
            assert a.grad.dtype == a.dtype
            assert (a.grad - b.grad).abs().max() <= tolerance * b.grad.abs().max() + 1e-6
    assert not narrow[1].grad[vocab_size:].any()


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("cap", [0.0, 15.0])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("padding", [0, 11])
def test_loss_and_gradients(sampled, cap, bias, padding, monkeypatch):
    monkeypatch.setattr(loss, "chunk_rows", lambda *_: 2)  # several chunks, the last one short
    inputs, targets, candidates = case(37, padding, bias, sampled)
    assert_matches(inputs, targets, 37, cap, candidates)


@given(st.integers(1, 70), st.integers(0, 3), st.booleans(), st.booleans(), st.sampled_from([0.0, 2.0, 50.0]))
def test_any_vocabulary(vocab_size, padding, bias, sampled, cap):
    inputs, targets, candidates = case(vocab_size, padding, bias, sampled, seed=vocab_size)
    assert_matches(inputs, targets, vocab_size, cap, candidates)


@pytest.mark.parametrize("cap", [0.0, 50.0])
def test_huge_logits_do_not_overflow(cap):
    inputs, targets, _ = case(scale=100.0)
    assert_matches(inputs, targets, 37, cap, None, tolerance=2e-4)


@pytest.mark.parametrize("sampled", [False, True])
def test_bf16_activations(sampled):
    (x, *head), targets, candidates = case(bias=True, sampled=sampled, scale=0.3)
    assert_matches([x.bfloat16(), *head], targets, 37, 15.0, candidates, tolerance=0.02)


@pytest.mark.parametrize("sampled", [False, True])
def test_the_same_loss_without_gradients(sampled):
    (x, weight, bias), targets, candidates = case(bias=True, sampled=sampled)
    wanted = pytest.approx(formula(x.double(), weight.double(), bias, targets, 37, 15.0, candidates).item(), rel=1e-5)
    assert loss.head_loss(x, weight, bias, targets, 37, 15.0, Kernels(), candidates).item() == wanted
    with torch.no_grad():
        assert loss.head_loss(x.requires_grad_(), weight, bias, targets, 37, 15.0, Kernels(), candidates) == wanted


def test_fp8_changes_training_a_little_and_validation_not_at_all(monkeypatch):
    fp8_on_cpu(monkeypatch)
    (x, weight, bias), targets, _ = case(bias=True, scale=0.1)
    x, fp8 = x.bfloat16(), Kernels(projection=fp8_projection)
    assert_matches([x, weight, bias], targets, 37, 15.0, None, tolerance=0.05, kernels=fp8)
    exact = loss.head_loss(x, weight, bias, targets, 37, 15.0, Kernels())
    assert loss.head_loss(x, weight, bias, targets, 37, 15.0, fp8) == exact
    assert loss.head_loss(x, weight.requires_grad_(), bias, targets, 37, 15.0, fp8) != exact


@given(st.lists(st.integers(0, 10) | st.integers(0, 10**6), min_size=2, max_size=60), st.data())
def test_a_draw_is_as_many_distinct_tokens_as_asked_for(counts, data):
    size, counts = data.draw(st.integers(1, len(counts) - 1)), np.array(counts)
    chances = inclusion_probabilities(counts, size)
    assert chances.sum() == pytest.approx(size)
    assert 0 < chances.min() <= chances.max() <= 1
    assert (np.diff(chances[counts.argsort()]) >= 0).all()
    assert all(len(set(group)) == size for group in CandidateSampler(counts, size, 0, CPU).draw(3, 64).ids.tolist())


def test_each_token_comes_as_often_as_its_stated_chance():
    sampler, draws = CandidateSampler(1000 // np.arange(1, 41) ** 2, 10, 0, CPU), 2000
    seen = np.bincount(
        np.concatenate([sampler.draw(step, 4).ids[step % 4].numpy() for step in range(draws)]), minlength=40
    )
    chances = sampler.draw(0, 4).log_probability.exp().numpy()
    assert chances[0] == 1
    assert (abs(seen - draws * chances) <= 4 * np.sqrt(draws * chances * (1 - chances))).all()


def test_a_steps_sets_cover_the_vocabulary_evenly():
    ids, log_probability = CandidateSampler(1000 // np.arange(1, 41), 10, 0, CPU).draw(0, 64)
    assert (ids.flatten().bincount(minlength=40) - len(ids) * log_probability.exp()).abs().max() <= 1


def test_a_draw_depends_on_the_seed_and_the_step_alone():
    def draw(seed, step):
        return CandidateSampler(np.ones(100), 10, seed, CPU).draw(step, 4).ids.tolist()

    assert draw(0, 5) == draw(0, 5)
    assert draw(1, 5) != draw(0, 5) != draw(0, 6)
