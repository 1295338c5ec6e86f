"""The records' model, and what must hold for the model of every recipe."""

from dataclasses import fields, replace

import pytest
import torch
from running import ROOT
from stand_ins import varlen_on_cpu
from test_model_compile import graphs  # noqa: F401
from test_model_gpt import VOCAB, text

from gpt_speedrun.configs.schema import load
from gpt_speedrun.model import attention
from gpt_speedrun.model.architectures import build_model
from gpt_speedrun.model.attention import KVCache
from gpt_speedrun.model.config import ModelConfig
from gpt_speedrun.model.kernels import routes
from gpt_speedrun.model.kernels.choice import Kernels
from gpt_speedrun.model.record.config import RecordConfig

RECIPES = sorted(str(path.relative_to(ROOT / "configs").with_suffix("")) for path in ROOT.glob("configs/**/*.yaml"))
SWITCHES = {  # each is in ALL, and has this value when off
    **dict.fromkeys(["no_attention", "long", "yarn", "paired", "narrow_keys", "narrow_values"], ()),
    **dict.fromkeys(["values", "exclusive", "skip"], ()),
    **dict.fromkeys(["head_gates", "scales", "smear", "shortcut_gates", "dense", "xor_bigrams"], False),
    **{"backout": None, "shared_input": None, "long_extra": 0, "long_val_window": 0, "narrow_scale": 0.3},
}
LAYERS = {"no_attention": [3], "long": [1, 4], "paired": [0], "values": [0, 1], "exclusive": [1]}
LAYERS |= {"narrow_keys": [0], "narrow_values": [1], "skip": [0, 2], "backout": 1, "shared_input": 1}
OTHERS = {"yarn": [3, 6], "long_extra": 2, "long_val_window": 20, "shortcut_gates": True, "dense": True}
ALL = ModelConfig(
    architecture="record",
    layers=5,
    width=32,
    head_dim=8,
    key_offset=True,
    document_mask=True,
    ngram_rows=97,
    pointer=8,
    softcap_shape="sigmoid",
    record=RecordConfig(**LAYERS, **OTHERS, xor_bigrams=True),
)


def build(config, context=64):
    """With no weight at zero, and the same values for a parameter of the same name and shape."""
    model = build_model(config, VOCAB, context)
    for name, parameter in model.named_parameters():
        random = torch.Generator().manual_seed(sum(name.encode()))
        parameter.detach().normal_(parameter.ndim == 0, 0.3, generator=random)
    return model


def small(recipe):
    config = load([recipe], fit=False).model
    sizes = {"width": 32, "head_dim": 8, "ngram_rows": 97, "kv_heads": min(config.kv_heads, 1)}
    return replace(config, **sizes, attention_span=min(config.attention_span, 24))


@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_every_recipe_scores_a_causal_distribution(recipe):
    model, ids = build(replace(small(recipe), score_padding=False)), text(59, 1)
    before, after = (model.logits(row, 9) for row in (ids, torch.cat([ids[:, :53], (ids[:, 53:] + 1) % VOCAB], 1)))
    assert torch.equal(after[:, :53], before[:, :53]) and not torch.allclose(after[:, 53], before[:, 53])
    # The same for what validation adds up: the probability that it gives each token in turn, at one position.
    x, targets = model.features(ids, 9), torch.full_like(ids, -1)
    total = torch.zeros(VOCAB)
    for token in range(VOCAB):
        targets[0, 52] = token
        total[token] = model.loss(x, targets, None, model.copies(x, ids, targets)).neg().exp()
    assert total.sum() == pytest.approx(1, abs=1e-4)
    torch.testing.assert_close(total, before[0, 52].softmax(0), atol=1e-5, rtol=1e-3)


def test_every_switch_is_tried():
    in_training = "split_heads", "tied_until"
    assert {field.name for field in fields(RecordConfig)} == {*SWITCHES, *in_training}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_changes_the_model_and_leaves_no_parameter_idle(switch):
    off = [] if SWITCHES[switch] == () else SWITCHES[switch]
    config = replace(ALL, record=replace(ALL.record, **{switch: off}))
    config.check()
    model, whole, ids = build(config), build(ALL), text(60)
    assert not torch.allclose(
        model.logits(ids, 3 + 3 * (switch != "long_extra")),
        whole.logits(ids, 3 + 3 * (switch != "long_extra")),
        atol=1e-3,
    )
    model(ids[:, :-1], ids[:, 1:], 6).backward()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == []


@pytest.mark.parametrize("config", [ALL, small("baselines/record80"), small("fineweb")])
@torch.no_grad()
def test_sampling_with_the_cache_equals_sampling_without(config):
    model, ids = build(config), text(59)
    caches = [KVCache() for _ in model.blocks]
    parts = [model.logits(ids[:, :end], 6, caches) for end in (19, 20, 21, 22, 58, 59)]
    torch.testing.assert_close(torch.cat(parts, 1), model.logits(ids, 6), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "reach"), [({}, 6), ({"paired": [0]}, 3), ({"long": [0], "long_extra": 1}, 13)])
@torch.no_grad()
def test_how_far_each_kind_of_layer_sees(kind, reach):
    record = RecordConfig(smear=False, **kind)
    model, ids = build(replace(ALL, layers=1, ngrams=0, pointer=0, key_offset=False, record=record)), text()[:1]
    other = ids.index_fill(1, torch.tensor(30), (ids[0, 30] + 1) % (VOCAB - 1))
    changed = (model.logits(ids, 6) != model.logits(other, 6)).any(-1)[0]
    assert changed.nonzero()[:, 0].tolist() == list(range(30, 31 + reach))


def test_long_rows_in_bands_and_by_segments_equal_one_mask(monkeypatch):
    model, ids = build(ALL), text()
    wanted, scored = model(ids, ids, 6), model.score(ids, ids, 6)
    monkeypatch.setattr(routes, "BAND_FROM", 16)
    monkeypatch.setattr(attention, "BAND", 10)
    torch.testing.assert_close(model(ids, ids, 6), wanted)
    model.kernels, model.longest_document = Kernels(attention=routes.MASKED["varlen"]), 44
    with varlen_on_cpu():
        torch.testing.assert_close((model(ids, ids, 6), model.score(ids, ids, 6)), (wanted, scored))


def test_a_new_window_compiles_nothing(graphs):  # noqa: F811
    record = RecordConfig(paired=[0], values=[0], yarn=[3, 6], dense=True)
    model, ids = build(replace(ALL, layers=1, pointer=0, record=record)), text()
    wanted = model(ids, ids, 6, ahead=torch.tensor([0.2]))
    model.accelerate(True, blocks=True)
    model.kernels = Kernels(attention=routes.MASKED["varlen"])
    model(ids, ids, 3, ahead=torch.tensor([0.5])).backward()
    torch.testing.assert_close(model(ids, ids, 6, ahead=torch.tensor([0.2])), wanted)
    assert set(graphs().values()) == {1}
