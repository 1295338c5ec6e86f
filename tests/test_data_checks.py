"""Token files that are damaged, mixed with text, or another tokenizer's are not taken for what they claim."""

import gzip
import inspect
import io
import json
import shutil
from argparse import ArgumentParser
from collections import Counter

import numpy as np
import pytest
from running import TINY, train
from test_data_loader import load, shard_bytes, write

from gpt_speedrun.data import DataConfig, DataError, Tokenizer, prepare, run_tokenizer
from gpt_speedrun.scripts import eval as evaluate
from gpt_speedrun.scripts import export, sample

TEXT = inspect.getsource(json.decoder) + inspect.getsource(json.encoder)


@pytest.fixture(scope="module")
def ids():
    return np.array([*Tokenizer().encode(TEXT), *Tokenizer().encode(" gazed")])


def renumbered(ids):
    """As another tokenizer would have them: the commoner a token, the lower its id."""
    ranks = {token: rank for rank, (token, _) in enumerate(Counter(ids.tolist()).most_common(), 256)}
    return np.array([ranks[token] for token in ids.tolist()])


def prepared(folder):
    (folder / "a.txt").write_text(TEXT)
    prepare(DataConfig(str(folder / "a.txt"), vocab_size=257), folder / "out", print)
    return folder / "out"


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("zeros", [slice(4000, None), slice(2048, 2304), slice(None)], ids=str)
@pytest.mark.parametrize("name", ["fineweb_{}_000000.bin", "{}.bin"])
def test_zeros_from_a_broken_copy_are_refused(tmp_path, ids, name, zeros, split):
    broken = ids.copy()
    broken[zeros] = 0
    for side in "train", "val":
        data = shard_bytes(broken if side == split else ids)
        (tmp_path / name.format(side)).write_bytes(data[1024 * (name == "{}.bin") :])
    with pytest.raises(DataError, match=f"{name.format(split)} is damaged"):
        load(tmp_path)


@pytest.mark.parametrize("split", ["train", "val"])
def test_one_changed_token_in_prepared_shards_is_refused(tmp_path, split):
    load(folder := prepared(tmp_path), vocab_size=257)
    data = bytearray((path := folder / f"text_{split}_000000.bin").read_bytes())
    data[2000] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=f"the {split} shards in .* are damaged"):
        load(folder, vocab_size=257)


def test_real_exclamation_marks_are_not_damage(tmp_path):
    (tmp_path / "a.txt").write_text("!" * 500 + TEXT)
    assert not load(tmp_path, 128, vocab_size=257, shuffle=False).train_rows(1, 1, 0).any()


def npy(ids):
    np.save(file := io.BytesIO(), ids.astype("<u2"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("saved", "fault"),
    [
        (lambda ids: ids.astype("<u4").tobytes(), "wider than 16 bits"),
        (lambda ids: ids.astype("<i8").tobytes(), "wider than 16 bits"),
        (lambda ids: TEXT[:5000].encode(), "it is text"),
        (lambda ids: gzip.compress(npy(ids))[:2000], "an archive"),
        (npy, "NumPy"),
    ],
)
def test_other_files_named_train_bin_are_refused(tmp_path, ids, saved, fault):
    (tmp_path / "train.bin").write_bytes(saved(ids))
    ids.astype("<u2").tofile(tmp_path / "val.bin")
    with pytest.raises(DataError, match=rf"train\.bin does not hold uint16 tokens: .*{fault}"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["more.txt", "more.jsonl", "input.txt", "books/chapter"])
def test_text_among_shards_is_refused(tmp_path, name):
    folder = prepared(tmp_path)
    for harmless in "README.md", "prepare.py", ".cache/notes.txt", "logs/run/config.yaml", "logs/run/log.txt", name:
        assert load(folder, vocab_size=257).val_tokens
        (folder / harmless).parent.mkdir(parents=True, exist_ok=True)
        (folder / harmless).write_text('{"text": "some words"}')
    with pytest.raises(DataError, match=f"mixes shards and text, such as {name};"):
        load(folder, vocab_size=257)
    assert load(folder / "*.bin", vocab_size=257).val_tokens
    assert load(folder, vocab_size=257, val_source=str(folder / name)).val_tokens


def test_only_shards_of_gpt2_have_a_tokenizer(tmp_path, ids):
    def refusal(tokens, vocab_size=50257):
        return run_tokenizer(DataConfig(str(write(tmp_path, [tokens])), vocab_size=vocab_size), {}).refusal

    assert not refusal(ids)
    assert not refusal([50256, *ids[:500], 50256, *ids[500:]])
    assert not refusal(Tokenizer(8192).encode(TEXT), 8192)
    assert not refusal(Tokenizer(257).encode(TEXT), 257)
    characters = np.unique(list(TEXT), return_inverse=True)[1]
    for vocab_size in 8192, 50257:
        assert "not made by GPT-2's" in refusal(renumbered(ids), vocab_size)
    for vocab_size in 257, 50257:
        assert "not made by GPT-2's" in refusal(characters, vocab_size)
        assert "not made by GPT-2's" in refusal(list(TEXT.encode()), vocab_size)
    (text := tmp_path.parent / "held-out.txt").write_text(TEXT)
    with pytest.raises(DataError, match="not in GPT-2's ids"):
        load(tmp_path, val_source=str(text))


def test_a_run_whose_shards_are_gone_goes_by_its_summary(tmp_path, ids):
    config = DataConfig(str(tmp_path / "gone"))
    assert not run_tokenizer(config, load(write(tmp_path, [ids], [ids])).facts()).refusal
    assert run_tokenizer(config, load(write(tmp_path, [renumbered(ids)], [renumbered(ids)])).facts()).refusal


def test_a_model_of_another_tokenizer_gives_only_its_loss(tmp_path, ids, capsys):
    def command(script, *arguments):
        script.arguments(parser := ArgumentParser())
        script.run(parser.parse_args([str(tmp_path / "run"), *map(str, arguments)]))

    (shards := tmp_path / "shards").mkdir()
    write(shards, [renumbered(ids)], [renumbered(ids)])
    assert train(tmp_path / "run", *TINY, f"data.source={shards}", "data.vocab_size=2000") == 0
    capsys.readouterr()
    command(evaluate, "--json")
    assert json.loads(capsys.readouterr().out).keys() == {"tokens", "loss"}
    for refused in (sample,), (evaluate, "--text", __file__), (export, "--out", tmp_path / "export"):
        with pytest.raises(DataError, match="needs the run's tokenizer"):
            command(*refused)
    assert not (tmp_path / "export").exists()
    shutil.rmtree(shards)
    with pytest.raises(DataError, match="needs the run's tokenizer"):
        command(sample)
