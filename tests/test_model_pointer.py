"""The copy pointer against its formula, one position at a time, and as a probability."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_model_gpt import EVERYTHING, VOCAB, build, text
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from gpt_speedrun.model import loss, pointer
from gpt_speedrun.model.attention import KVCache
from gpt_speedrun.model.evaluate import ending_losses
from gpt_speedrun.model.generate import generate
from gpt_speedrun.model.kernels.choice import Kernels
from gpt_speedrun.model.sampler import Candidates

CONFIG = replace(EVERYTHING, layers=2, pointer=8, pointer_window=13, pointer_val_window=13)


def formula(head, x, weight, ids, targets, documents, window, cap, candidates):
    def capped(z):
        return cap * z / (z**2 + cap**2).sqrt() if cap else z

    def unit(v):
        return v / (v.square().mean() + 1e-6).sqrt()

    total, (to_query, to_key) = 0 * x.sum(), head.qk.weight
    for t, target in enumerate(targets.tolist()):
        earlier = [j for j in range(max(0, t - window), t) if documents[j] == documents[t]]
        keys = torch.stack([unit(to_key @ x[j]) for j in earlier] + [head.sink])
        *weights, sink = (head.gain * keys @ unit(to_query @ x[t]) / len(head.sink) ** 0.5).softmax(0)
        copied = sum(a for a, j in zip(weights, earlier, strict=True) if ids[j] == target)
        mass, gate = capped(weight @ x[t]).exp(), capped(pointer.GATE_SCALE * head.gate @ x[t]).exp()
        rivals = set(range(len(weight)) if candidates is None else candidates.ids[t % 2].tolist()) - {target}
        chance = torch.ones(len(weight)) if candidates is None else candidates.log_probability.exp()
        rest = sum(mass[v] / chance[v] for v in rivals)
        alpha, own = gate / (gate + mass[target] + rest), mass[target] / (mass[target] + rest)
        p = (1 - alpha * (1 - sink)) * own + alpha * copied
        sampled = mass[target] / (mass[target] + chance[target] * rest)  # which is `own` with no candidates
        if target >= 0:
            total = total - p.log() + (1 - alpha * copied / p).detach() * (own / sampled).log()
    return total


@settings(max_examples=30)
@given(st.integers(1, 9), st.integers(1, 20), st.integers(1, 7), st.booleans(), st.sampled_from([0.0, 3.0]))
def test_the_loss_and_every_gradient_match_the_formula(pairs, window, block, sampled, cap):
    torch.manual_seed(window)
    head, time = pointer.Pointer(6, 4).double(), 2 * pairs
    head.gate.data.normal_(0, 5)
    x, weight = (torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((2, time, 6), (5, 6)))
    ids, targets, documents = torch.randint(5, (2, time)), torch.randint(-1, 5, (2, time)), torch.rand(2, time) < 0.15
    documents = documents.cumsum(1)
    candidates = Candidates(torch.tensor([[0, 1, 2], [4, 2, 0]]), -2 * torch.rand(5).double()) if sampled else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pointer, "BLOCK", block)
        patch.setattr(loss, "chunk_rows", lambda *_: 3)
        copies = head(x, ids, targets, documents, window).flatten(0, 1)
        got = loss.head_loss(
            x.flatten(0, 1), weight, None, targets.flatten(), 5, cap, Kernels(), candidates, copies=copies
        )
    wanted = sum(formula(head, x[r], weight, ids[r], targets[r], documents[r], window, cap, candidates) for r in (0, 1))
    leaves = x, weight, *head.parameters()
    found, expected = ([y, *torch.autograd.grad(y / 4, leaves, materialize_grads=True)] for y in (got, wanted))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_what_validation_scores_sums_to_one_and_reads_no_later_token(dtype):
    model, ids = build(CONFIG, dtype=dtype), text()[:1]
    x, before = model.features(ids), model.logits(ids)
    torch.testing.assert_close(before.exp().sum(-1), torch.ones(1, 64))
    for t in (0, 20, 21, 55):
        chances = []
        for token in range(VOCAB):
            targets = torch.full_like(ids, -1).index_fill_(1, torch.tensor(t), token)
            chances.append(-model.loss(x, targets, None, model.copies(x, ids, targets)))
        tolerance = 1e-5 if dtype == torch.float32 else 0.01  # the target's own logit is not rounded
        assert torch.stack(chances).exp().sum() == pytest.approx(1, abs=tolerance)
        torch.testing.assert_close(torch.stack(chances), before[0, t], atol=10 * tolerance, rtol=0)

        other = torch.cat([ids[:, : t + 1], (ids[:, t + 1 :] + 1) % VOCAB], 1)
        targets = torch.where(torch.arange(64) <= t, ids.roll(-1, 1), -1)
        assert torch.equal(model.logits(other)[:, : t + 1], before[:, : t + 1])
        assert model.score(other, targets) == model.score(ids, targets)


@torch.no_grad()
def test_sampling_and_endings_use_the_mixture_with_the_cache_as_without():
    model, ids = build(replace(CONFIG, pointer_window=2)), text()
    whole, caches = model.logits(ids), [KVCache() for _ in model.blocks]
    assert not torch.allclose(whole, model.unembed(model.features(ids)).log_softmax(-1), atol=0.1)
    pieces = [model.logits(ids[:, :end], 0, caches) for end in (7, 8, 20, 21, 22, 45, 64)]
    torch.testing.assert_close(torch.cat(pieces, 1), whole, atol=1e-4, rtol=1e-4)

    row = ids[0, :30].tolist()
    for token in islice(generate(model, list(row), temperature=0), 5):
        assert token == model.logits(torch.tensor([row]))[0, -1].argmax()
        row.append(token)
    wanted = [-whole[0, range(49, end - 1), ids[0, 50:end]].mean().item() for end in (53, 58)]
    endings = [ids[0, 50:end].tolist() for end in (53, 58)]
    assert ending_losses(model, ids[0, :50].tolist(), endings, 0) == pytest.approx(wanted, rel=1e-4)


def test_it_compiles_as_one_graph_and_trains_every_parameter():
    ids, model, eager = text(65), build(CONFIG), build(CONFIG)
    model.pointer.forward, model.chunk_loss = (
        torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)
        for function in (model.pointer.forward, model.chunk_loss)
    )
    for each in model, eager:
        each(ids[:, :-1], ids[:, 1:]).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)), atol=1e-3, rtol=1e-3)
    assert all(p.grad.any() for p in model.pointer.parameters())


def test_a_long_row_costs_its_band_and_reads_nothing_back():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            self.size = max([self.size] + [t.numel() for t in tree_leaves(result) if torch.is_tensor(t)])
            return result

    time, window = 49152, 2048
    with torch.device("meta"):
        head, x, ids = (
            pointer.Pointer(768, 128),
            torch.empty(1, time, 768, requires_grad=True),
            torch.empty(1, time).int(),
        )
    with Largest() as largest, FlopCounterMode(display=False) as counter:
        head(x, ids, ids, ids, window).sum().backward()
    assert largest.size == time * (window + pointer.BLOCK)
    assert counter.get_total_flops() / time == head.flops_per_token(time, window) + 6 * head.qk.weight.numel()
    with_it, without = (build(replace(CONFIG, pointer=size)).flops_per_token() for size in (8, 0))
    assert with_it - without == 6 * (2 * 8 * CONFIG.width + 8 * 2 * 13)
