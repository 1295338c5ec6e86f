"""How many graphs a model compiles, and that they compute what it does uncompiled."""

from dataclasses import replace

import pytest
import torch
from stand_ins import fp8_on_cpu, varlen_on_cpu
from test_model_gpt import EVERYTHING, VOCAB, build, text
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention

from gpt_speedrun.model.config import ModelConfig
from gpt_speedrun.model.kernels import fp8, routes
from gpt_speedrun.model.kernels.choice import Kernels

BARE = ModelConfig(layers=3, width=32, head_dim=16, ngrams=0, value_embeddings=0)  # its first block's x is x0


@pytest.fixture
def graphs(monkeypatch):
    """A function that gives the number of graphs so far, by the name of what was compiled."""
    counters, compile = {}, torch.compile

    def counted(function, **options):
        counter = counters.setdefault(function.__name__, CompileCounterWithBackend("aot_eager"))
        return compile(function, backend=counter, fullgraph=True, **options)

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", counted)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    with varlen_on_cpu():
        yield lambda: {name: counter.frame_count for name, counter in counters.items() if counter.frame_count}


@pytest.mark.parametrize(
    ("config", "route", "rows"),
    [
        (BARE, "sdpa", 1),
        (BARE, "flash", 2),
        (EVERYTHING, "dense", 2),
        (EVERYTHING, "flex", 2),
        (EVERYTHING, "varlen", 2),
    ],
)
def test_one_block_serves_every_layer_window_and_batch(config, route, rows, graphs):
    config = replace(config, layers=4)
    model, eager = build(config, 128), build(config, 128)
    model.accelerate(True, blocks=True)
    model.kernels = Kernels(attention=(routes.CAUSAL | routes.MASKED)[route])
    ids = text(128, rows)
    short_documents = ids.masked_fill(ids < 9, VOCAB - 1)
    for batch, window in (ids, 9), (short_documents, 30), (ids, 0):
        for each in (model, eager):
            each(batch, ids, window * config.document_mask).backward()
    assert graphs() == dict.fromkeys(["stem", "forward", "finish", "chunk_loss"] + ["skip"] * config.skips, 1)
    model.score(ids, ids)
    assert graphs()["forward"] == 1
    for got, wanted in zip(model.parameters(), eager.parameters(), strict=True):
        assert (got.grad - wanted.grad).abs().max() <= 1e-3 * wanted.grad.abs().max()


def test_fp8_compiles_once_for_training_and_once_for_validation(graphs, monkeypatch):
    fp8_on_cpu(monkeypatch)
    model, ids = build(BARE, dtype=torch.bfloat16), text()
    model.accelerate(True, blocks=True)
    model.kernels = Kernels(projection=fp8.fp8_projection, linear=fp8.linear)
    for _ in range(2):
        model(ids, ids).backward()
        model.score(ids, ids)
    assert graphs() == {"stem": 1, "forward": 2, "finish": 1, "chunk_loss": 2}
