"""Tokenizers other than GPT-2's: their ids, their shards, and how they travel with runs and exports."""

import json
import shutil
import struct
from functools import cache
from itertools import count, islice
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from running import TINY, curve, summary, train
from test_data_loader import load
from test_data_tokenizer import awkward_text
from test_train_use import command  # noqa: F401
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from gpt_speedrun.configs import schema
from gpt_speedrun.data import DataConfig, DataError, Tokenizer, bulk, cuts, open_corpus, prepare
from gpt_speedrun.data.shards import open_shard
from gpt_speedrun.data.stdlib import read_stdlib
from gpt_speedrun.data.tokenizer import gpt2_spec
from gpt_speedrun.data.tokenizer_file import FileTokenizer, read_tokenizer
from gpt_speedrun.scripts import export

KINDS = ["gpt2", "digits", "llama3", "llama2", "unigram", "wordpiece", "phrases", "added"]
WORDS = "今天 天气 很好 我们 学习 语言 模型 训练 数据 山水 明月 春风 the model's 42".split()  # noqa: SIM905
LLAMA3 = r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def chinese(seed, sentences=12):
    draw = np.random.default_rng(seed)
    return "\n".join(
        "".join(draw.choice(WORDS, 4)) + "，" + " ".join(draw.choice(WORDS, 3)) + "。" for _ in range(sentences)
    )


@cache
def library(kind):
    """A small tokenizer that is built as a family of published ones is."""
    text = [next(read_stdlib("train"))[1:20000].decode(), *map(chinese, range(10)), "a b a  b 9 9\n\n " * 50]
    made, options = tokenizers.Tokenizer(models.BPE()), {"vocab_size": 700, "show_progress": False}
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options
    )
    made.decoder = decoders.ByteLevel()
    words = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in ("gpt2", "digits", "added"))
    first = {"digits": pre_tokenizers.Digits(True), "llama3": pre_tokenizers.Split(Regex(LLAMA3), "isolated")}
    made.pre_tokenizer = pre_tokenizers.Sequence([first[kind], words]) if kind in first else words
    if kind == "phrases":
        text = "\n".join(text).splitlines()
    if kind == "llama2":
        made = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        trainer = trainers.BpeTrainer(special_tokens=["</s>", *(f"<0x{n:02X}>" for n in range(256))], **options)
        text = " ".join(text).split()
    if kind == "unigram":
        made = tokenizers.Tokenizer(models.Unigram())
        made.normalizer, made.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        made.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(special_tokens=["<unk>", "</s>"], unk_token="<unk>", **options)
    if kind == "wordpiece":
        made = tokenizers.Tokenizer(models.WordPiece())
        made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        made.decoder, trainer = decoders.WordPiece(), trainers.WordPieceTrainer(special_tokens=["[UNK]"], **options)
    made.train_from_iterator(text, trainer)
    if kind == "added":
        made.add_tokens(["  ", "a.b", "<|"])
    if kind == "llama2":  # its bytes are in the vocabulary, and not added to it
        spec = json.loads(made.to_str())
        made = tokenizers.Tokenizer.from_str(json.dumps(spec | {"added_tokens": spec["added_tokens"][:1]}))
    made.encode_special_tokens = True
    return made


@cache
def ours(kind):
    return FileTokenizer(json.loads(library(kind).to_str()), kind)


def encode_all(documents, tokenizer):
    return np.concatenate([*bulk.encode_stream([bulk.SEPARATOR + d.encode() for d in documents], tokenizer)]).tolist()


def tokens(folder, split):
    return open_shard(folder / f"text_{split}_000000.bin").map().tolist()


@pytest.fixture
def text(tmp_path):
    (tmp_path / "zh.jsonl").write_text("".join(json.dumps({"text": chinese(seed)}) + "\n" for seed in range(40)))
    return str(tmp_path / "zh.jsonl")


def saved(kind, folder):
    library(kind).save(str(folder / f"{kind}.json"))
    return str(folder / f"{kind}.json")


@pytest.mark.parametrize("kind", KINDS)
@given(documents=st.lists(awkward_text, min_size=1, max_size=4))
def test_ids_are_the_librarys_own(kind, documents):
    encoded = [library(kind).encode(document, add_special_tokens=False).ids for document in documents]
    assert [ours(kind).encode(document) for document in documents] == encoded
    assert encode_all(documents, ours(kind)) == [token for ids in encoded for token in (ours(kind).end_of_text, *ids)]


@pytest.mark.parametrize("kind", KINDS)
def test_batches_and_remembered_words_change_no_id(kind, monkeypatch):
    documents = [part[1:9000].decode() for part in islice(read_stdlib("val"), 3)] + [chinese(50), chinese(51)]
    if kind not in ("phrases", "added"):  # these cannot be cut anywhere, so a batch holds whole documents
        monkeypatch.setattr(bulk, "BATCH_BYTES", 700)
        monkeypatch.setattr(bulk, "ARROW_BYTES", 700)  # so that batches go both ways
        assert bulk._finest_cut(ours(kind)) is not cuts.before_documents
    expected = [token for document in documents for token in (ours(kind).end_of_text, *ours(kind).encode(document))]
    assert encode_all(documents, ours(kind)) == expected


def test_tiktoken_runs_only_plain_byte_level_bpe():
    assert [kind for kind in KINDS if ours(kind).for_tiktoken] == ["gpt2", "digits"]
    text = "a  1 \n\n2\n ²  3x 45\n\n٣"
    for each in text, text + "  \U00011de0's":  # a digit since Unicode 17
        assert encode_all([each], ours("digits"))[1:] == library("digits").encode(each).ids


@given(pairs=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=6), text=st.text("ab", min_size=1))
def test_tiktoken_runs_merges_just_if_it_would_follow_them(pairs, text):
    made, merges = ["a", "b"], []
    for left, right in ((made[a % len(made)], made[b % len(made)]) for a, b in pairs):
        if left + right not in made:
            made.append(left + right)
            merges.append(f"{left} {right}")
    tokenizer = FileTokenizer(gpt2_spec(merges), "edited")
    assert bool(tokenizer.for_tiktoken) == all(len(ids) == 1 for ids in tokenizer.encode_each(made))
    with mock.patch.object(bulk, "_finest_cut", lambda _: cuts.before_documents):
        assert encode_all([text], tokenizer)[1:] == tokenizer.encode(text)


def test_a_byte_that_has_no_id_is_left_to_the_library():
    spec = gpt2_spec(["a b"])
    del spec["model"]["vocab"]["c"]
    spec["model"]["vocab"]["cc"] = 66
    tokenizer = FileTokenizer(spec, "lacking")
    assert tokenizer.for_tiktoken and not tokenizer.is_lossless()
    assert encode_all(["acb", "b"], tokenizer) == [257, 256, 257, 65]


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "added"])
@given(document=awkward_text)
def test_tokens_spell_the_text_one_at_a_time(kind, document):
    spelt = b"".join(ours(kind).decode_bytes([token]) for token in ours(kind).encode(document)).decode()
    assert spelt == (" " + document.replace("▁", " ") if kind == "llama2" and document else document)


def test_end_of_text_is_the_tokenizers_own_or_a_new_last_id_and_never_comes_from_text():
    assert [ours(kind).end_of_text for kind in ("gpt2", "unigram")] == [0, 1]
    assert ours("wordpiece").end_of_text == library("wordpiece").get_vocab_size() == ours("wordpiece").vocab_size - 1
    assert ours("wordpiece").decode_bytes(ours("wordpiece").encode("importself x")) == b" importself x"
    assert 1 in library("unigram").encode("a</s>b").ids
    for kind in KINDS:
        assert encode_all(["a</s>b<|endoftext|>"], ours(kind)).count(ours(kind).end_of_text) == 1


def test_gpt2_saved_as_a_tokenizer_json_gives_the_same_ids(tmp_path):
    Tokenizer(1000).save(tmp_path)
    again, sample = read_tokenizer(str(tmp_path)), chinese(0) + " it's the\n\n  end"
    assert (again.encode(sample), again.end_of_text) == (Tokenizer(1000).encode(sample), 999)


def test_a_file_is_one_tokenizer_however_it_was_saved_and_never_truncates(tmp_path):
    spec = json.loads(library("gpt2").to_str())
    spec["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "t.json").write_text(json.dumps(spec, indent=1, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    again = read_tokenizer(str(tmp_path / "t.json"))
    assert (again.fingerprint, again.encode(chinese(0))) == (ours("gpt2").fingerprint, ours("gpt2").encode(chinese(0)))


NO_TOKENIZERS = ["", "[]", '{"a": 1}', '{"model": {"vocab": {"a": 0}, "type": "new"}}', None]
NO_TOKENIZERS += [json.dumps(gpt2_spec([])).replace(": 256", f": {last}") for last in (256.0, -1, 2**31)]


@pytest.mark.parametrize("content", NO_TOKENIZERS, ids=range(len(NO_TOKENIZERS)))
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, text, content):
    if content is not None:
        (tmp_path / "t.json").write_text(content)
    with pytest.raises(DataError, match=r"t\.json"):
        prepare(DataConfig(text, tokenizer=str(tmp_path / "t.json")), tmp_path / "out", print)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arrow_bytes", [0, bulk.ARROW_BYTES])
def test_a_trained_tokenizer_is_the_librarys_on_the_training_text_alone(tmp_path, text, monkeypatch, arrow_bytes):
    monkeypatch.setattr(bulk, "ARROW_BYTES", arrow_bytes)
    (tmp_path / "val.txt").write_text("鹦鹉鹦鹉 zebra " * 200, encoding="utf-8")
    prepare(DataConfig(text, str(tmp_path / "val.txt"), 400, tokenizer="train"), tmp_path / "out", print)
    expected = tokenizers.ByteLevelBPETokenizer()
    expected.train_from_iterator(map(chinese, range(40)), vocab_size=399, show_progress=False)
    made = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    assert made.get_vocab() == expected.get_vocab() | {"<|endoftext|>": 399}
    assert tokens(tmp_path / "out", "train") == [
        t for seed in range(40) for t in (399, *made.encode(chinese(seed)).ids)
    ]


def test_a_tokenizer_of_a_few_characters_works_and_its_losses_are_told(tmp_path, text):
    tokenizers.Tokenizer(models.BPE({c: n for n, c in enumerate("the modl's42")}, [])).save(
        name := f"{tmp_path}/t.json"
    )
    said = []
    assert open_corpus(DataConfig(text, tokenizer=name), 8, 8, said.append).facts()["val_bytes"]
    assert "drops or does not know" in said[-1]


def test_an_added_token_that_the_library_would_renumber_is_refused():
    spec = gpt2_spec([])
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 300, "content": "the", "special": False})
    with pytest.raises(DataError, match="gives 'the' the id 300; change that to 257"):
        FileTokenizer(spec, "edited").encode("the")


def test_the_users_own_tokenizer_file_is_not_rewritten(tmp_path, text):
    (out := tmp_path / "model").mkdir()
    spec = json.loads(library("gpt2").to_str())
    spec["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (out / "tokenizer.json").write_text(json.dumps(spec))
    prepare(DataConfig(text, tokenizer=str(out)), out, print)
    assert json.loads((out / "tokenizer.json").read_text()) == spec
    assert load(out, tokenizer=str(out)).end_of_text == 0


def test_every_tokenizer_holds_out_the_text_that_bytes_do(tmp_path, text):
    found = []
    for n, (name, size) in enumerate([("gpt2", 257), ("train", 400), (saved("llama3", tmp_path), 257)]):
        prepare(DataConfig(text, vocab_size=size, tokenizer=name), out := tmp_path / str(n), print)
        tokenizer = read_tokenizer(str(out)) if n else Tokenizer(257)
        found.append([tokenizer.decode_bytes(tokens(out, split)).decode(errors="ignore") for split in ("train", "val")])
    assert found[0] == found[1] == found[2]


def test_a_stream_is_read_only_as_far_as_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "gpt_speedrun.data.readers._hub_records", lambda _: ((n, {"text": chinese(n)}) for n in count())
    )
    monkeypatch.setattr(bulk, "BATCH_BYTES", 4000)
    counts = prepare(DataConfig("hf:a/b", tokenizer=saved("llama3", tmp_path)), tmp_path / "out", print, 5000)
    assert 2500 < sum(counts) < 10000


def test_a_large_vocabulary_gets_llm_cs_wide_shards(tmp_path):
    wide = tokenizers.Tokenizer(models.WordLevel({f"w{n}": n for n in range(70000)}, "w0"))
    wide.pre_tokenizer = pre_tokenizers.Whitespace()
    wide.save(str(tmp_path / "wide.json"))
    for name, first in ("a.txt", 65000), ("b.txt", 69000):
        (tmp_path / name).write_text(" ".join(f"w{n}" for n in range(first, first + 1000)))
    config = DataConfig(str(tmp_path / "a.txt"), str(tmp_path / "b.txt"), tokenizer=str(tmp_path / "wide.json"))
    prepare(config, out := tmp_path / "out", print)
    ids = [70000, *range(65000, 66000)]
    header = struct.pack("<3i", 20240801, 7, 1001).ljust(1024, b"\0")
    assert (out / "text_train_000000.bin").read_bytes() == header + struct.pack("<1001I", *ids)
    assert load(out, 1000, tokenizer=str(out)).train_rows(0, 1, 0).tolist() == [ids]

    for name in "shards.json", "tokenizer.json":  # as llm.c writes them
        (out / name).unlink()
    corpus = load(out, 1000, vocab_size=70001)
    assert corpus.train_rows(0, 1, 0).tolist() == [ids] and corpus.facts()["tokenizer"] is None
    assert load(out, tokenizer=config.tokenizer).facts()["tokenizer"]
    with pytest.raises(DataError, match="holds the id 70000"):
        load(out)


def test_shards_bring_their_tokenizer_and_refuse_another(tmp_path, text):
    prepare(DataConfig(text, tokenizer=saved("llama3", tmp_path)), out := tmp_path / "out", print)
    for source in out, out / "*":
        config = schema.load([*TINY, f"data.source={source}"])
        assert (config.data.tokenizer, config.data.vocab_size) == (str(out / "tokenizer.json"), 700)
        assert open_corpus(config.data, 8, 8, print).end_of_text == 0
    for other in "gpt2", "hf:openai-community/gpt2", saved("gpt2", tmp_path):
        with pytest.raises(DataError, match="were not made by"):
            open_corpus(schema.load(["smoke", f"data.source={out}", f"data.tokenizer={other}"]).data, 8, 8, print)
    with pytest.raises(DataError, match="has 700 ids, not 300"):
        schema.load(["smoke", f"data.source={out}", "data.vocab_size=300"])
    with pytest.raises(DataError, match="GPT-2's ids"):
        load("fineweb10B", tokenizer=str(out))
    (out / "tokenizer.json").unlink()
    with pytest.raises(DataError, match=r"the tokenizer\.json that came with them"):
        load(out)


def test_a_run_resumes_samples_scores_and_exports_once_its_tokenizer_is_gone(tmp_path, text, command):  # noqa: F811
    name, run = saved("llama3", tmp_path), tmp_path / "run"
    settings = [f"data.source={text}", f"data.tokenizer={name}", "model.document_mask=true", "train.save_every=6"]
    assert train(run, *TINY, *settings, "train.keep_checkpoints=2", "data.val_tokens=null") == 0
    unbroken, loss = curve(run), summary(run)["val_loss"]
    (tmp_path / "llama3.json").unlink()
    (run / "checkpoints/step_000012.safetensors").unlink()
    (run / "summary.json").write_text(json.dumps(summary(run) | {"status": "interrupted"}))
    assert train(run, str(run)) == 0 and curve(run) == unbroken

    command("export", run, "--out", tmp_path / "export")
    assert json.loads(command("eval", run, "--json"))["loss"] == pytest.approx(loss, abs=1e-5)
    sample = command("sample", run, "--prompt", "今天", "--tokens", 20)
    shutil.rmtree(run)
    assert command("sample", tmp_path / "export", "--prompt", "今天", "--tokens", 20) == sample
    assert str(tmp_path) not in (tmp_path / "export/config.yaml").read_text()

    model = export.load(tmp_path / "export").model
    first, second = (model.logits(torch.tensor([[before, 9, 9, 0, 5, 6]]))[0, 3:] for before in (7, 8))
    torch.testing.assert_close(first, second)  # its id 0 parts two documents
