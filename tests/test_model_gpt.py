"""The model as a whole: what a position may see, what each switch does, and how it compiles."""

from dataclasses import fields, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

from gpt_speedrun.model import attention, hints
from gpt_speedrun.model.attention import BLOCK, KVCache, block_mask, dense_mask
from gpt_speedrun.model.config import ModelConfig, ModelError
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.kernels.routes import Route
from gpt_speedrun.optim.config import ROLES

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

VOCAB = 50
EVERYTHING = ModelConfig(
    layers=3,
    width=32,
    head_dim=16,
    mlp_ratio=2,
    document_mask=True,
    norm="rms_gain",
    bias=True,
    shortcut=True,
    skips=True,
    value_embeddings=2,
    ngrams=3,
    ngram_rows=97,
    ngram_signs=8,
    attention_ratio=1.5,
    attention_span=24,
    key_offset=True,
    recall=2,
    topic=True,
    unigram_bias=True,
)
GPT2 = replace(
    EVERYTHING, positions="learned", qk_norm=False, activation="gelu", norm="layer", zero_init=False, tie_head=True
)
LLAMA = replace(EVERYTHING, kv_heads=1, mlp_ratio=2.67, activation="swiglu", rope_theta=1e4, key_offset=False)
ATTENTION_ALONE = replace(EVERYTHING, ngrams=0, recall=0, topic=False, key_offset=False, attention_span=0)


def build(config, context=64, dtype=torch.float32):
    """With no weight at zero, and the same values for a parameter of the same name and shape."""
    model = GPT(config, VOCAB, context, dtype)
    if model.ngrams.signs is not None:
        model.ngrams.signs.bernoulli_(0.5, generator=torch.Generator().manual_seed(0)).mul_(2).sub_(1)
    for name, parameter in model.named_parameters():
        parameter.detach().normal_(0, 0.3, generator=torch.Generator().manual_seed(sum(name.encode())))
    return model


def text(time=64, rows=2):
    ids = torch.randint(VOCAB - 1, (rows, time), generator=torch.Generator().manual_seed(0))
    ids[:, 50:58] = ids[:, 42:50]  # something to recall
    ids[0, 20] = ids[-1, 40] = VOCAB - 1
    return ids


def use_flex(model, monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # its slow form runs on any device
    model.kernels = replace(model.kernels, attention=Route("flex"))


@pytest.mark.parametrize("config", [EVERYTHING, GPT2, LLAMA], ids=["speedrun", "gpt2", "llama"])
@pytest.mark.parametrize(
    ("path", "documents", "window"),
    [("products", False, 0), ("products", True, 9), ("sdpa", False, 0), ("sdpa", True, 9), ("flex", True, 9)],
)
@torch.no_grad()
def test_later_tokens_change_nothing_earlier(config, path, documents, window, monkeypatch):
    model, ids = build(replace(config, document_mask=documents), BLOCK), text(BLOCK)
    plain = model.logits(ids, window)
    if path == "sdpa":
        monkeypatch.setattr(attention, "PLAIN_CONTEXT", 0)
    if path == "flex":
        use_flex(model, monkeypatch)
    before = model.logits(ids, window)
    torch.testing.assert_close(before, plain, atol=1e-4, rtol=1e-4)
    for k in (1, 17, 63, BLOCK - 1):
        after = model.logits(torch.cat([ids[:, :k], (ids[:, k:] + 1) % VOCAB], 1), window)
        assert torch.equal(after[:, :k], before[:, :k])
        assert not torch.allclose(after[:, k], before[:, k])


@torch.no_grad()
def test_a_token_reaches_to_the_end_of_its_window_or_document():
    model, ids = build(replace(ATTENTION_ALONE, layers=1, value_embeddings=1)), text()
    other = ids.clone()
    other[:, 15] = (ids[:, 15] + 1) % (VOCAB - 1)
    changed = (model.logits(ids, 9) != model.logits(other, 9)).any(-1)
    assert [row.nonzero()[:, 0].tolist() for row in changed] == [list(range(15, 20)), list(range(15, 24))]


@torch.no_grad()
def test_folding_a_row_into_spans_equals_masking_them():
    model, ids = build(replace(EVERYTHING, document_mask=False)), text()
    torch.testing.assert_close(model.logits(ids), model.logits(ids, window=64), atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(0, 3) | st.just(VOCAB - 1), min_size=1, max_size=30))
def test_recall_finds_what_followed_the_latest_match_in_the_document(row):
    model, ids = GPT(replace(EVERYTHING, layers=2, recall=3), VOCAB, 64), torch.tensor([row, row[::-1]])
    documents = (ids == VOCAB - 1).cumsum(1)
    for n, (_, found) in enumerate(model.embed(ids, documents, 0).hints[:3], 1):
        for t in range(len(row)):
            same = (s for s in range(n - 1, t) if row[s - n + 1 : s + 1] == row[t - n + 1 : t + 1])
            earlier = [s for s in same if documents[0, s] == documents[0, t]]
            assert found[0, t] == (row[earlier[-1] + 1] if earlier else -1)


@pytest.mark.parametrize("config", [EVERYTHING, GPT2], ids=["speedrun", "gpt2"])
def test_the_host_knows_which_rows_of_each_table_a_batch_will_train(config):
    model, ids = build(config), text(59)
    model(ids, ids).backward()
    with torch.device("meta"):
        rows = GPT(config, VOCAB, 64).table_rows
    tables = {name: p for name, (p, role) in model.roles().items() if role in ("embedding", "ngram")}
    assert rows(ids).keys() == tables.keys()
    for name, index in rows(ids).items():
        assert torch.equal(index.unique(), tables[name].grad.any(1).nonzero()[:, 0]), name


def test_the_first_bias_predicts_the_counts():
    model, counts = GPT(replace(EVERYTHING, softcap=0), VOCAB, 64), 1000 * torch.arange(1, VOCAB + 1)
    model.initialise(0)
    hints.set_unigram_bias(model.head.weight, counts)
    torch.testing.assert_close(model.logits(text())[1, 60].softmax(0), counts / counts.sum(), atol=0, rtol=1e-3)


def test_the_topic_is_the_sum_of_the_rarer_tokens_in_earlier_stretches():
    head, ids = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)), text(61)
    sums, index = hints.topics(ids, head)
    for t in range(61):
        earlier = ids[1, : t - t % hints.TOPIC_STRIDE]
        torch.testing.assert_close(sums[index[1, t]], head[earlier[earlier > 4]].sum(0))


@given(
    st.lists(st.integers(0, 8 * BLOCK - 1) | st.sampled_from([127, 128, 129, 255, 256, 383, 384]), max_size=5),
    st.integers(1, 5 * BLOCK) | st.sampled_from([128, 129, 130, 255, 256, 257, 258, 512]),
)
def test_the_block_mask_lists_exactly_the_blocks_that_are_needed(openings, window):
    opens = torch.zeros(8 * BLOCK, dtype=torch.int32).index_fill_(0, torch.tensor(openings, dtype=torch.int64), 1)
    documents, reach = opens.view(2, -1).cumsum(1, dtype=torch.int32), torch.tensor(window, dtype=torch.int32)
    mask, pairs = block_mask(documents, reach), dense_mask(documents, reach).view(2, 4, BLOCK, 4, BLOCK).sum((2, 4))

    def table(counts, indices):
        assert counts.dtype == indices.dtype == torch.int32 and counts.is_contiguous() and indices.is_contiguous()
        return torch.zeros(2, 4, 4).bool().scatter(2, indices[:, 0].long(), torch.arange(4) < counts[:, 0, :, None])

    assert torch.equal(table(mask.full_kv_num_blocks, mask.full_kv_indices), pairs == BLOCK**2)
    assert torch.equal(table(mask.kv_num_blocks, mask.kv_indices), (pairs > 0) & (pairs < BLOCK**2))


def test_a_row_of_broken_blocks_gets_a_dense_mask():
    documents, reach = torch.zeros(1, 100, dtype=torch.int32), torch.tensor(9)
    assert torch.equal(block_mask(documents, reach), dense_mask(documents, reach))


@pytest.mark.parametrize("config", [EVERYTHING, GPT2, LLAMA, replace(EVERYTHING, document_mask=False)])
@pytest.mark.parametrize("window", [0, 9])
@torch.no_grad()
def test_cached_logits_equal_a_full_pass(config, window):
    model, ids = build(config), text()
    caches = [KVCache() for _ in model.blocks]
    pieces = [model.logits(ids[:, :end], window, caches) for end in (7, 8, 20, 21, 22, 45, 64)]
    torch.testing.assert_close(torch.cat(pieces, 1), model.logits(ids, window), atol=1e-4, rtol=1e-4)


SWITCHES = {
    "layers": 2,
    "width": 16,
    "head_dim": 8,
    "kv_heads": 1,
    "mlp_ratio": 2.5,
    "norm_eps": 0.1,
    "head_bias": False,
    "positions": "learned",
    "qk_norm": False,
    "attention_scale": 0.12,
    "document_mask": False,
    "activation": "gelu",
    "norm": "layer",
    "bias": False,
    "zero_init": False,
    "tie_head": True,
    "shortcut": False,
    "skips": False,
    "value_embeddings": 0,
    "ngrams": 2,
    "ngram_rows": 89,
    "ngram_signs": 0,
    "softcap": 0.0,
    "attention_ratio": 0.5,
    "attention_span": 0,
    "key_offset": False,
    "recall": 1,
    "topic": False,
    "unigram_bias": False,
}


def test_every_switch_is_tried():
    fast_paths = "kernels", "fp8_head", "fp8", "attention", "ngram_sharded", "ngram_bf16"
    in_records = "architecture", "record", "softcap_shape"
    in_track3_46 = "uniform_init", "mlp_taper", "gain_split", "score_padding"  # which has tests of its own
    pointer = "pointer", "pointer_window", "pointer_val_window"  # likewise
    published = "rope_theta", "position_rows"  # which are checked against `transformers`
    assert {f.name for f in fields(ModelConfig)} == {
        *SWITCHES,
        *fast_paths,
        *in_records,
        *in_track3_46,
        *pointer,
        *published,
    }


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_changes_the_model_and_leaves_no_parameter_idle(switch):
    model, ids = build(replace(EVERYTHING, **{switch: SWITCHES[switch]})), text(65)
    x, y = ids[:, :-1], ids[:, 1:]
    logits, loss = model.logits(x), model(x, y)
    assert not torch.allclose(logits, build(EVERYTHING).logits(x), atol=1e-3)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits.mT, y, reduction="sum"))
    torch.testing.assert_close(model.score(x, y), loss)
    loss.backward()
    roles = model.roles()
    assert list(roles) == [name for name, _ in model.named_parameters()]
    for name, (parameter, role) in roles.items():
        assert role in ROLES and (role == "vector") == (parameter.ndim < 2), name
        assert parameter.grad.any(), name


@pytest.mark.parametrize("config", [EVERYTHING, GPT2])
def test_initial_weights_depend_on_the_seed_alone(config):
    used, fresh, other = build(config), GPT(config, VOCAB, 64), GPT(config, VOCAB, 64)
    for model, seed in (used, 3), (fresh, 3), (other, 4):
        model.initialise(seed)
    assert all(map(torch.equal, used.parameters(), fresh.parameters()))
    assert not all(map(torch.equal, used.parameters(), other.parameters()))


@pytest.mark.parametrize("config", [EVERYTHING, GPT2, LLAMA, replace(GPT2, norm="layer_bias")])
def test_nothing_promotes_bf16_activations(config):
    assert build(config, dtype=torch.bfloat16).features(text(), 9).dtype == torch.bfloat16


@pytest.mark.parametrize("flex", [False, True])
def test_one_graph_serves_every_window_every_batch_and_validation(flex, monkeypatch):
    config, ids = replace(EVERYTHING, layers=2 - flex, value_embeddings=1), text(BLOCK + 1)
    model, eager = build(config, BLOCK), build(config, BLOCK)
    if flex:
        use_flex(model, monkeypatch)
    counter = CompileCounterWithBackend("aot_eager" if flex else "eager")
    model.trunk = torch.compile(model.trunk, backend=counter, fullgraph=True, dynamic=False)
    for batch, window in (ids, 9), (ids.flip(1), 30), (ids, 0):
        for each in (model, eager):
            each(batch[:, :-1], batch[:, 1:], window).backward()
    model.score(ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), 5)
    assert counter.frame_count == 1
    for got, wanted in zip(model.parameters(), eager.parameters(), strict=True):
        assert (got.grad - wanted.grad).abs().max() <= 1e-3 * wanted.grad.abs().max()


def test_flops_match_a_count_of_the_products():
    config = replace(ATTENTION_ALONE, document_mask=False, bias=False)
    model, ids = GPT(config, 64, 64), text()
    model.initialise(0)
    with FlopCounterMode(display=False) as counter:
        model.logits(ids).sum().backward()
    per_key = 12 * config.layers * config.attention_width
    for window in (0, 9):
        seen = dense_mask(torch.zeros_like(ids), torch.tensor(window or 64)).sum() / ids.numel()
        wanted = counter.get_total_flops() / ids.numel() - per_key * (64 - seen.item())  # a CPU multiplies all 64
        assert model.flops_per_token(window) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"layers": 0}, "model.layers is 0"),
        ({"attention_ratio": 0.0}, "such as 1"),
        ({"width": 12, "head_dim": 6}, "model.head_dim=8 would work"),
        ({"value_embeddings": 4}, "3 would work"),
        ({"kv_heads": 2}, "does not divide the 3 heads"),
        ({"mlp_ratio": 0.0}, "such as 2"),
        ({"rope_theta": 1e4}, "model.rope_theta=0 would work"),
        ({"softcap": 99.0}, "such as 15"),
        ({"attention_scale": 0.0}, "such as 0.12"),
    ],
)
def test_a_bad_setting_is_named(settings, advice):
    with pytest.raises(ModelError, match=advice):
        replace(EVERYTHING, **settings).check()
