"""Shard files, and the rows that are served from them."""

import hashlib
import struct
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpt_speedrun.data import DataConfig, DataError, checks, loader, open_corpus, prepare, shards


def shard_bytes(tokens, version=1):
    return struct.pack("<3i", 20240520, version, len(tokens)).ljust(1024, b"\0") + np.asarray(tokens, "<u2").tobytes()


def write(folder, train, val=(range(100),)):
    for split, parts in ("train", train), ("val", val):
        for index, tokens in enumerate(parts):
            (Path(folder) / f"fineweb_{split}_{index:06d}.bin").write_bytes(shard_bytes(tokens))
    return folder


def load(source, seq_len=8, train_tokens=0, say=print, **settings):
    return open_corpus(DataConfig(str(source), **settings), seq_len, train_tokens, say)


def consecutive(sizes):
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


@settings(max_examples=40, deadline=None)
@given(blocks=st.lists(st.lists(st.integers(0, 65535) | st.just(65535)), max_size=5), size=st.integers(3, 30))
def test_shards_round_trip(blocks, size):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(shards, "SHARD_TOKENS", size):
        written = shards.write_shards(Path(folder), "train", [np.array(block, np.int64) for block in blocks])
        assert [shards.open_shard(path) for path in shards.shard_paths(Path(folder), "train")] == written
        tokens = [token for block in blocks for token in block]
        expected = [tokens[start : start + size] for start in range(0, len(tokens), size)]
        assert [shard.map().tolist() for shard in written] == expected
        assert [shard.path.read_bytes() for shard in written] == [shard_bytes(part) for part in expected]


@pytest.mark.parametrize("token", [70000, -1])
def test_an_id_that_does_not_fit_is_refused_before_writing(tmp_path, token):
    with pytest.raises(DataError, match="0 to 65535"):
        shards.write_shards(tmp_path, "train", [np.array([1, token])])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("size", "starts"), [(193, [0, 64, 128, 0]), (192, [0, 64, 0, 64])])
def test_a_shard_is_read_to_its_last_whole_row(tmp_path, size, starts):
    rows = load(write(tmp_path, [range(size)]), 64, shuffle=False).train_rows(0, 4, seed=5)
    assert rows.dtype == np.int64
    assert rows.tolist() == [list(range(start, start + 65)) for start in starts]


@settings(max_examples=60, deadline=None)
@given(
    sizes=st.lists(st.integers(0, 120), min_size=1, max_size=4),
    seq_len=st.integers(1, 9),
    ranks=st.integers(1, 5),
    rows_per_rank=st.integers(1, 4),
    seed=st.integers(-1, 2**65),
    shuffle=st.booleans(),
)
def test_each_pass_serves_every_row_once_on_any_ranks(sizes, seq_len, ranks, rows_per_rank, seed, shuffle):
    parts = consecutive(sizes)
    whole = [part[at : at + seq_len + 1].tolist() for part in parts for at in range(0, len(part) - seq_len, seq_len)]
    assume(whole)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(loader, "BLOCK_ROWS", 50):
        corpora = [load(write(folder, parts), seq_len, shuffle=shuffle) for _ in range(ranks)]
        firsts = range(0, 2 * len(whole), rows_per_rank)
        dealt = [corpora[turn % ranks].train_rows(first, rows_per_rank, seed) for turn, first in enumerate(firsts)]
        served = np.concatenate(dealt)[: 2 * len(whole)]
        assert np.array_equal(served, corpora[0].train_rows(0, len(served), seed))
    for one_pass in np.split(served, 2):
        assert (sorted(one_pass.tolist()) if shuffle else one_pass.tolist()) == whole
        assert len(np.unique(one_pass[:, :-1])) == one_pass[:, :-1].size


def test_orders_are_unrelated_across_seeds_and_passes_and_never_change(tmp_path):
    corpus = load(write(tmp_path, [range(20001)]), 1)
    orders = [corpus.train_rows(first, 20000, seed)[:, 0] for first, seed in [(0, 0), (0, 1), (20000, 0), (20000, 1)]]
    correlations = np.corrcoef([*orders, np.roll(orders[0], 1), np.arange(20000)])
    assert np.abs(correlations - np.eye(6)).max() < 4 / np.sqrt(20000)
    assert orders[0][:4].tolist() == [9344, 5502, 6041, 11245]  # saved runs resume on this order
    assert corpus.train_rows(10**15, 3, 0).shape == (3, 2)
    assert corpus.train_rows(7, 0, 0).shape == (0, 2)


@settings(max_examples=40, deadline=None)
@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    seq_len=st.integers(1, 9),
    offset=st.integers(0, 30),
    count=st.none() | st.integers(1, 40),
)
def test_validation_scores_exactly_the_slice(sizes, seq_len, offset, count):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, [range(20)], consecutive(sizes))
        if offset + (count or 1) >= sum(sizes):
            with pytest.raises(DataError, match=f"found {sum(sizes)} tokens.* need {offset + (count or 1) + 1};"):
                load(folder, seq_len, val_offset=offset, val_tokens=count)
            return
        corpus = load(folder, seq_len, val_offset=offset, val_tokens=count)
    inputs, targets = corpus.val_rows()
    count = count or sum(sizes) - offset - 1
    padding = -count % seq_len
    assert (corpus.val_tokens, inputs.shape[1], targets.shape) == (count, seq_len, inputs.shape)
    assert inputs.ravel().tolist() == [*range(offset, offset + count), *[0] * padding]
    assert targets.ravel().tolist() == [*range(offset + 1, offset + count + 1), *[-1] * padding]


def test_fingerprints_follow_the_tokens(tmp_path):
    def fingerprints(train, val, seq_len=8):
        corpus = load(write(tmp_path, [train], [val]), seq_len, val_tokens=10)
        return corpus.train_fingerprint, corpus.val_fingerprint

    train, val = fingerprints(range(50), range(30))
    assert fingerprints(range(50), range(11), seq_len=3) == (train, val)
    other_train, other_val = fingerprints([*range(49), 7], [*range(10), 7])
    assert other_train != train
    assert other_val != val


def test_opening_reads_a_fixed_amount_of_huge_shards(tmp_path):
    for name in "a_train_1.bin", "a_train_2.bin", "a_val_0.bin":
        with (tmp_path / name).open("wb") as file:
            file.write(struct.pack("<3i", 20240520, 1, 2 * 10**9))
            file.truncate(1024 + 4 * 10**9)  # sparse, so it takes no room
    with mock.patch("numpy.fromfile", side_effect=lambda path, dtype, count, offset: np.ones(count, dtype)) as read:
        corpus = load(tmp_path, 1024)
    assert sum(call.args[2] for call in read.call_args_list) < 3 * 10**7
    assert corpus.val_tokens == 131072
    with pytest.raises(DataError, match="run of zeros"):  # what the samples missed
        corpus.train_rows(10**9, 4, 0)


def test_nanogpt_files_are_read_as_they_are(tmp_path):
    np.arange(17, dtype="<u2").tofile(tmp_path / "train.bin")
    np.arange(50, 60, dtype="<u2").tofile(tmp_path / "val.bin")
    (tmp_path / "input.txt").write_text("the text that they came from")
    for corpus in load(tmp_path, shuffle=False), load(tmp_path / "*.bin", shuffle=False):
        assert corpus.train_rows(1, 1, 0).tolist() == [list(range(8, 17))]
        assert corpus.val_rows()[1][0].tolist() == list(range(51, 59))
    (tmp_path / "meta.pkl").touch()
    with pytest.raises(DataError, match="nanoGPT's characters"):
        load(tmp_path)


def test_a_validation_shard_is_never_trained_on(tmp_path):
    write(tmp_path, consecutive([17, 17]), [])
    corpus = load(tmp_path, val_source=str(tmp_path / "fineweb_train_000000.bin"))
    assert corpus.train_rows(0, 10, 0).min() == 17
    with pytest.raises(DataError, match="every training shard is a validation shard"):
        load(tmp_path, val_source=str(tmp_path / "*.bin"))
    with pytest.raises(DataError, match=r"no val shards .* set data\.val_source"):
        load(tmp_path)


def test_passes_are_announced_and_too_little_is_refused(tmp_path):
    said = []
    for train_tokens in 32, 80:
        load(write(tmp_path, [range(33)]), 8, train_tokens, said.append)
    assert said == [
        "this run makes 2.50 passes over its 32 training tokens; the validation loss may rise after the first"
    ]
    with pytest.raises(DataError, match="found 33 tokens and one row needs 65"):
        load(tmp_path, 64)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a shard"),
        (b"version https://git-lfs.github.com/spec/v1", "not a shard"),
        (shard_bytes(range(50))[:500], "truncated inside its header"),
        (shard_bytes(range(50))[:-2], "promises 50 tokens and it holds 49"),
        (shard_bytes(range(50)) + b"\0\0", "promises 50 tokens and it holds 51"),
        (shard_bytes(range(50), version=7), "version 7"),
        (shard_bytes([*range(50), 60000]), "id 60000, outside data.vocab_size=50257"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("split", ["train", "val"])
def test_bad_shards_are_refused(tmp_path, split, data, message):
    (write(tmp_path, [range(50)]) / f"fineweb_{split}_000000.bin").write_bytes(data)
    with pytest.raises(DataError, match=f"fineweb_{split}_000000.bin.*{message}"):
        load(tmp_path)


def test_an_id_that_sampling_missed_is_refused_when_served(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "SAMPLES", 1)
    monkeypatch.setattr(checks, "SAMPLE_TOKENS", 2)
    corpus = load(write(tmp_path, [range(17), [*range(16), 257]]), vocab_size=257)
    with pytest.raises(DataError, match=r"000001\.bin holds the id 257"):
        corpus.train_rows(0, 4, 0)


def test_another_tokenizer_and_a_missing_shard_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 100)
    (tmp_path / "a.txt").write_text("some text " * 30)
    out = tmp_path / "out"
    prepare(DataConfig(str(tmp_path / "a.txt"), vocab_size=257), out, print)
    assert load(out / "*", vocab_size=257).train_fingerprint == load(out, vocab_size=257).train_fingerprint
    with pytest.raises(DataError, match=r"have 257 ids .* set data\.vocab_size=257"):
        load(out)
    (out / "text_train_000001.bin").unlink()
    with pytest.raises(DataError, match=r"000001\.bin is missing"):
        load(out, vocab_size=257)
    (out / "shards.json").unlink()
    with pytest.raises(DataError, match=r"set data\.vocab_size=257"):
        load(out)


@settings(max_examples=200, deadline=None)
@given(
    name=st.sampled_from(["a_train_0.bin", "a_val_0.bin", "train.bin", "shards.json"]),
    edits=st.lists(st.tuples(st.integers(0, 100) | st.integers(1024, 1100), st.binary(max_size=4)), max_size=3),
    length=st.none() | st.integers(0, 1200),
)
def test_damaged_files_are_read_in_range_or_refused(name, edits, length):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for file in "a_train_0.bin", "a_val_0.bin", "train.bin":
            (folder / file).write_bytes(shard_bytes(range(40))[1024 * (file == "train.bin") :])
        digest = hashlib.sha256(shard_bytes(range(40))[1024:]).hexdigest()
        shards.write_manifest(folder, 257, [shards.open_shard(folder / "a_train_0.bin")], {"train": digest})
        data = bytearray((folder / name).read_bytes())
        for at, patch in edits:
            data[at : at + len(patch)] = patch
        (folder / name).write_bytes(data[:length])
        try:
            corpus = load(folder, vocab_size=257)
            served = corpus.train_rows(0, 20, 0), *corpus.val_rows()
        except DataError as error:
            assert scratch in str(error)
        else:
            assert all(rows.max() < 257 for rows in served)
