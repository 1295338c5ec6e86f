"""Runs with different tokenizers score one text, and are compared in bits per byte."""

import json
import math

import pytest
from running import ROOT, TINY, summary, train
from test_data_any_tokenizer import chinese, saved, text  # noqa: F401
from test_data_loader import load
from test_train_use import command  # noqa: F401

from gpt_speedrun.configs import schema
from gpt_speedrun.data import DataError
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.scripts._racing import Launcher

# ruff: noqa: F811


@pytest.fixture
def val(tmp_path):
    documents = [chinese(seed, 3) for seed in range(100, 110)]
    (tmp_path / "val.jsonl").write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    return str(tmp_path / "val.jsonl"), len("".join(documents).encode())


@pytest.mark.parametrize(("offset", "size"), [(0, 700), (333, 500), (0, 10**6)])
def test_tokenizers_that_keep_a_text_score_the_same_bytes_of_it(tmp_path, text, val, offset, size):
    choices = [
        {"vocab_size": 257},
        {"vocab_size": 8192},
        *({"tokenizer": saved(k, tmp_path)} for k in ("gpt2", "llama2")),
    ]
    facts = [load(text, val_source=val[0], val_bytes=size, val_offset=offset, **choice).facts() for choice in choices]
    assert len({(found["val_text_fingerprint"], found["val_bytes"]) for found in facts}) == 1
    assert len({found["val_tokens"] for found in facts}) >= 3
    assert facts[0]["val_bytes"] == (val[1] if size > val[1] else pytest.approx(size, abs=30))


def test_the_end_of_one_long_document_is_the_same_text_too(tmp_path):
    (tmp_path / "one.txt").write_text(chinese(0, 300), encoding="utf-8")
    corpora = [load(tmp_path / "one.txt", tokenizer=saved(kind, tmp_path)) for kind in ("gpt2", "llama3", "llama2")]
    assert len({corpus.val_text() for corpus in corpora}) == 1


def test_bytes_in_which_no_word_ends_are_refused(text, val):
    with pytest.raises(DataError, match=r"raise data\.val_bytes"):
        load(text, val_source=val[0], vocab_size=257, val_bytes=2)


def test_a_plain_race_admits_tokenizers_that_score_one_text(tmp_path, text, val):
    words = [*TINY, f"data.source={text}", f"data.val_source={val[0]}", "data.val_bytes=700"]
    configs = [schema.load([*words, f"data.tokenizer={name}"]) for name in ("gpt2", saved("llama3", tmp_path))]
    race, sweep = Launcher(None, ROOT, 1, texts={}), Launcher(None, ROOT, 1)
    assert len({race.entry("a", config).data["val_fingerprint"] for config in configs}) == 2
    with pytest.raises(UsageError, match="different tokens"):
        [sweep.entry("a", config) for config in configs]


def test_compare_and_eval_count_the_texts_own_bytes(tmp_path, text, val, command, capsys):
    settings = [*TINY, f"data.source={text}", f"data.val_source={val[0]}", "data.val_tokens=null", "train.steps=4"]
    bits = []
    for name in "bytes", "llama3", "wordpiece":
        run, tokenizer = tmp_path / name, "gpt2" if name == "bytes" else saved(name, tmp_path)
        assert train(run, *settings, f"data.tokenizer={tokenizer}") == 0
        bits.append(summary(run)["val_loss"] * summary(run)["val_tokens"] / math.log(2) / val[1])
        assert summary(run)["bits_per_byte"] == pytest.approx(bits[-1])
    capsys.readouterr()
    for words in [], ["--text", val[0]]:  # WordPiece spells a space between any two Chinese characters
        assert json.loads(command("eval", run, "--json", *words))["bits_per_byte"] == pytest.approx(bits[2], rel=1e-4)
    part = json.loads(command("eval", run, "--json", "--text", val[0], "--limit", 200))
    assert part["bits_per_byte"] / part["loss"] == pytest.approx(bits[2] / summary(run)["val_loss"], rel=0.1)

    runs = [tmp_path / name for name in ("bytes", "llama3", "wordpiece")]
    result = json.loads(command("compare", *runs, "--json", "--target", (bits[0] + bits[1]) / 2))
    first, second, lossy = result["groups"]
    assert [group["bits_per_byte"] for group in result["groups"]] == pytest.approx(bits)
    assert summary(runs[0])["val_loss"] < summary(runs[1])["val_loss"]  # per token, bytes would seem to win
    assert (first["met"], second["met"], second["not_ranked"]) == (0, 1, None)
    assert "another tokenizer" in lossy["not_ranked"]
    assert "bits per byte (95%)" in command("compare", *runs[:2])
