"""Attention's routes: that they agree, and how one is chosen."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from stand_ins import trials_in, varlen_on_cpu
from test_model_gpt import EVERYTHING, VOCAB, build, text
from torch.nn import attention
from torch.nn.attention import _registry, flex_attention

from gpt_speedrun.harness import trials
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.model.attention import KVCache
from gpt_speedrun.model.config import ModelError
from gpt_speedrun.model.kernels import choice, routes
from gpt_speedrun.model.kernels.choice import Kernels

SMALL = replace(EVERYTHING, layers=2, kernels="torch")


@pytest.fixture(autouse=True)
def flash():
    with varlen_on_cpu():
        yield


def routed(route, config=SMALL, context=64):
    model = build(config, context)
    model.kernels = Kernels(attention=route)
    return model


def assert_same_training(got, wanted, ids, window, segments=0):
    losses = got(ids, ids, window, None, segments), wanted(ids, ids, window)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for a, b in zip(got.parameters(), wanted.parameters(), strict=True):
        assert (a.grad - b.grad).abs().max() <= 1e-3 * b.grad.abs().max()


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(("documents", "span", "window"), [(True, 24, 9), (True, 0, 0), (False, 24, 0), (False, 0, 2)])
def test_varlen_matches_the_dense_mask(documents, span, window, counted):
    config, ids = replace(SMALL, document_mask=documents, attention_span=span), text(rows=3)
    ids[1, :9] = ids[1, -1] = VOCAB - 1
    model = routed(routes.MASKED["varlen"], config)
    assert_same_training(model, build(config), ids, window, counted * model.segments(ids.numpy()))


@torch.no_grad()
def test_decoding_goes_on_from_a_varlen_pass():
    model, ids, caches = routed(routes.MASKED["varlen"]), text(), [KVCache(), KVCache()]
    pieces = [model.logits(ids[:, :end], 9, caches) for end in (30, 64)]
    torch.testing.assert_close(torch.cat(pieces, 1), build(SMALL).logits(ids, 9), atol=1e-4, rtol=1e-4)


def test_a_named_back_end_matches_the_plain_one():
    config = replace(SMALL, document_mask=False)
    assert_same_training(routed(routes.CAUSAL["flash"], config), build(config), text(), 0)


def test_the_room_for_segments_moves_only_for_very_short_documents():
    model, tokens = routed(routes.MASKED["varlen"], replace(SMALL, attention_span=0)), np.zeros((2, 16384), np.int64)
    sizes = []
    for length in (16384, 700, 300, 100, 1):
        tokens[:, length - 1 :: length] = VOCAB - 1
        sizes.append(model.segments(tokens))
        tokens.fill(0)
    assert sizes == [128, 128, 128, 512, 65536] and build(SMALL).segments(tokens) == 0


@pytest.fixture
def card(monkeypatch):
    """A CPU that passes for an H100 with FlashAttention 3. Returns what was active at each timing."""
    active, compile = [], torch.compile

    def clock(run, device):
        run()
        active.append(attention.current_flash_attention_impl())
        return card.times.pop(0)

    card = SimpleNamespace(active=active, times=[])
    monkeypatch.setattr(trials, "nanoseconds", clock)
    monkeypatch.setattr(choice, "capability", lambda _: (9, 0))
    monkeypatch.setattr(routes, "installed", "flash_attn_interface".__eq__)
    monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, "FA3", lambda: SimpleNamespace(remove=lambda: None))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, **options | {"backend": "eager"}))
    torch._dynamo.reset()
    yield card
    routes.Route().activate()


@pytest.mark.parametrize(("times", "wanted"), [([9, 3, 2, 1], "varlen3"), ([9, 1, 2, 3], "flex")])
def test_the_fastest_masked_route_is_left_active(times, wanted, card, tmp_path):
    card.times = list(times)
    for _ in ("tried", "remembered"):
        routes.Route().activate()
        model, held = build(SMALL, 256, torch.bfloat16), trials_in(tmp_path)
        model.accelerate(True, [20, 100], rows=2, choose=held.choose)
        assert held.engine["attention"] == wanted and model.kernels.attention == routes.MASKED[wanted], held.notices
        assert attention.current_flash_attention_impl() == routes.MASKED[wanted].flash
    assert card.active == [None, None, None, "FA3"]


def test_a_back_end_that_the_device_lacks_is_dropped(card, tmp_path):
    card.times, held = [3, 1, 2], trials_in(tmp_path)
    build(replace(SMALL, document_mask=False), 64, torch.bfloat16).accelerate(False, choose=held.choose)
    assert held.engine["attention"] == "flash" and held.notices[0].startswith("attention: cudnn is not used: Runtime")


def test_a_window_that_is_off_by_one_fails_its_trial(card, tmp_path, monkeypatch):
    from gpt_speedrun.model.kernels import varlen

    monkeypatch.setattr(varlen, "DynamicInt", lambda before: before + 1)
    card.times, held = [9], trials_in(tmp_path)
    build(replace(SMALL, attention_span=0), 512, torch.bfloat16).accelerate(False, [200], choose=held.choose)
    assert held.engine["attention"] == "dense" and held.notices[0].endswith("it disagrees with dense")


@pytest.mark.parametrize(
    ("asked", "documents", "error", "message"),
    [
        ("cudnn", False, UsageError, r"cudnn fails its attention trial \(RuntimeError.*model.attention=auto would"),
        ("cudnn", True, ModelError, "one of auto, dense, varlen would work"),
        ("flex", True, ModelError, "one of auto, dense, varlen would work"),
        ("flash4", False, ModelError, "one of auto, sdpa, cudnn, flash would work"),
    ],
)
def test_a_forced_route_that_cannot_run_is_a_mistake(asked, documents, error, message, tmp_path):
    model = build(replace(SMALL, attention=asked, document_mask=documents), 128, torch.bfloat16)
    with pytest.raises(error, match=message):
        model.accelerate(False, choose=trials_in(tmp_path).choose)
