"""Preparing text: what is written, what is held out, and what the cache keeps."""

import importlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt_speedrun.data import DataConfig, DataError, Tokenizer, corpus, open_corpus, prepare, shards
from gpt_speedrun.data.stdlib import stdlib_files

BYTES = Tokenizer(257)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SPEEDRUN_CACHE", str(tmp_path_factory.mktemp("cache")))


def prose(seed, words=20):
    return " ".join(map(str, random.Random(seed).choices(range(10**5, 10**6), k=words)))


def write_lines(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return str(path)


def tokens(folder, split):
    """Read shards as the speedrun's own trainers do."""
    found = []
    for path in sorted(folder.glob(f"*_{split}_*.bin")):
        header, body = np.fromfile(path, "<i4", 256), np.fromfile(path, "<u2", offset=1024)
        assert header.tolist() == [20240520, 1, len(body)] + [0] * 253
        found += body.tolist()
    return found


def documents(folder, split):
    return [text for text in BYTES.decode_bytes(tokens(folder, split)).decode().split("<|endoftext|>") if text]


def split(folder, texts):
    prepare(DataConfig(write_lines(folder / "a.jsonl", texts), vocab_size=257), folder / "out", print)
    return documents(folder / "out", "train"), documents(folder / "out", "val")


@settings(max_examples=25, deadline=None)
@given(seeds=st.lists(st.integers(0, 40), max_size=40).map(lambda seeds: [*seeds, *range(41)]))
def test_whole_documents_are_held_out_with_their_copies(seeds):
    texts = [prose(seed, 10) for seed in seeds]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(shards, "SHARD_TOKENS", 1000),
        mock.patch.object(shards, "BLOCK_TOKENS", 97),
    ):
        train, val = split(Path(folder), texts)
    assert sorted(train + val) == sorted(texts)
    assert train == [text for text in texts if text not in val]
    assert 0 < len(val) <= len(train)


def test_about_a_tenth_is_held_out_from_all_over(tmp_path):
    texts = [prose(seed) for seed in range(500)]
    _, val = split(tmp_path, texts)
    assert len(val) == 50
    assert np.ptp([texts.index(text) for text in val[:10]]) > 250


@pytest.mark.parametrize("copies", [1, 2])
def test_one_big_document_gives_up_its_end(tmp_path, copies):
    book = prose(0, 1000)
    train, val = split(tmp_path, [book] * copies)
    assert train == [book[:-700]] * copies
    assert val == [book[-700:] * copies]


def test_of_a_few_big_documents_the_smallest_gives_up_its_end(tmp_path):
    books = [prose(seed, words) for seed, words in enumerate([1100, 1000, 1200])]
    assert split(tmp_path, books) == ([books[0], books[1][:-2310], books[2]], [books[1][-2310:]])


def test_a_small_file_beside_a_big_one_is_not_all_of_validation(tmp_path):
    book = prose(0, 1000)
    train, val = split(tmp_path, ["read me", book])
    assert (train, val) == ([book[:-692]], ["read me" + book[-692:]])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\n\n"])
def test_a_record_and_a_file_of_one_text_stay_on_one_side(tmp_path, end):
    texts = [f"{prose(seed)}{end}and so on{end}" for seed in range(40)]
    (source := tmp_path / "text").mkdir()
    records = write_lines(source / "all.jsonl", texts)
    for index, text in enumerate(texts):
        (source / f"{index}.txt").write_bytes(text.encode())

    prepare(DataConfig(str(source), None, 257), tmp_path / "held", print)
    train, val = ([tuple(text.split()) for text in documents(tmp_path / "held", side)] for side in ("train", "val"))
    assert len(train + val) == 80
    assert not set(train) & set(val)

    prepare(DataConfig(records, str(source / "0.txt"), 257), tmp_path / "named", print)
    assert documents(tmp_path / "named", "train") == texts[1:]


def test_validation_files_and_documents_leave_the_training_text(tmp_path):
    write_lines(tmp_path / "a.jsonl", ["one", "leaked", "two"])
    val, said = write_lines(tmp_path / "b.jsonl", ["three", "leaked"]), []
    assert prepare(DataConfig(str(tmp_path), val, 257), tmp_path / "out", said.append) == (8, 13)
    assert documents(tmp_path / "out", "train") == ["one", "two"]
    assert documents(tmp_path / "out", "val") == ["three", "leaked"]
    assert len(said) == 2
    with pytest.raises(DataError, match="all the training text is validation text"):
        prepare(DataConfig(val, val, 257), tmp_path / "other", print)


def test_the_marker_in_a_document_is_text(tmp_path):
    config = DataConfig(write_lines(tmp_path / "a.jsonl", ["<|endoftext|>"]), write_lines(tmp_path / "b.jsonl", ["a"]))
    prepare(config, tmp_path / "out", print)
    assert tokens(tmp_path / "out", "train") == [50256, 27, 91, 437, 1659, 5239, 91, 29]


def test_the_command_gives_the_same_shards_in_any_locale(tmp_path):
    (tmp_path / "été.txt").write_bytes("naïve 東京 🙂".encode())
    (tmp_path / "val.txt").write_text("other")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "gpt_speedrun.scripts", "prepare", tmp_path / "été.txt", "--vocab-size", "257"]
    command += ["--val", tmp_path / "val.txt", "--out", tmp_path / "out"]
    assert "19 training and 6 validation" in subprocess.check_output(command, env=ascii_only, text=True)
    assert documents(tmp_path / "out", "train") == ["naïve 東京 🙂"]

    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    again = subprocess.run(command, capture_output=True, text=True)
    assert (again.returncode, again.stderr.count("\n")) == (2, 1)
    assert "already holds shards" in again.stderr
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


@pytest.mark.parametrize(("text", "message"), [("", "found 0 training"), ("{", "broken JSON")])
def test_a_refused_source_leaves_no_folder(tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(DataError, match=message):
        prepare(DataConfig(str(tmp_path / "a.jsonl"), vocab_size=257), tmp_path / "out", print)
    assert not (tmp_path / "out").exists()


KILLED = """
import os, pathlib, sys
from gpt_speedrun.data import DataConfig, prepare
os.fsync = lambda file: os.kill(os.getpid(), 9)
prepare(DataConfig(sys.argv[1], vocab_size=257), pathlib.Path(sys.argv[2]), print)
"""


def test_a_killed_prepare_leaves_no_shards_and_can_be_run_again(tmp_path):
    source, out = write_lines(tmp_path / "a.jsonl", map(prose, range(10))), tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED, source, out]).returncode == -signal.SIGKILL
    with pytest.raises(DataError, match="holds no text"):
        open_corpus(DataConfig(str(out), vocab_size=257), 8, 8, print)
    prepare(DataConfig(source, vocab_size=257), out, print)
    assert sorted(path.name for path in out.iterdir()) == [
        "shards.json",
        "text_train_000000.bin",
        "text_val_000000.bin",
    ]


def test_a_full_disk_is_one_line_and_leaves_nothing(tmp_path):
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left")), pytest.raises(DataError, match="No space"):
        split(tmp_path, map(prose, range(10)))
    assert not (tmp_path / "out").exists()


def test_text_is_cached_by_content(tmp_path):
    def start(path, vocab_size=257):
        said = []
        opened = open_corpus(DataConfig(str(path), vocab_size=vocab_size), 8, 8, said.append)
        return bool(said), opened.train_fingerprint + opened.val_fingerprint

    texts = [prose(seed) for seed in range(10)]
    path = write_lines(tmp_path / "a.jsonl", texts)
    with ThreadPoolExecutor(4) as pool:
        starts = list(pool.map(start, [path] * 4))
    fingerprint = starts[0][1]
    assert sorted(starts) == [(False, fingerprint)] * 3 + [(True, fingerprint)]
    with mock.patch.object(corpus, "_content", side_effect=AssertionError("read an unchanged file")):
        assert start(path) == (False, fingerprint)
    assert start(write_lines(tmp_path / "copy.jsonl", texts)) == (False, fingerprint)

    next(Path(os.environ["SPEEDRUN_CACHE"]).glob("text/*/*_train_*")).write_bytes(b"damaged")
    assert start(path) == (True, fingerprint)
    assert start(path, 300)[0]

    before = Path(path).stat()
    write_lines(Path(path), [prose(99), *texts[1:]])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(path)[1] != fingerprint


def test_nodes_that_no_lock_joins_prepare_side_by_side(tmp_path, monkeypatch):
    config, opened = DataConfig(write_lines(tmp_path / "a.jsonl", map(prose, range(10))), vocab_size=257), []
    monkeypatch.setattr("filelock.FileLock", mock.MagicMock())

    def overtaken(*arguments):
        monkeypatch.setattr(corpus, "write_folder", write_folder)
        write_folder(*arguments)
        opened.append(open_corpus(config, 8, 8, print))

    write_folder = corpus.write_folder
    monkeypatch.setattr(corpus, "write_folder", overtaken)
    assert open_corpus(config, 8, 8, print).facts() == opened[0].facts()
    assert len(list(Path(os.environ["SPEEDRUN_CACHE"], "text").iterdir())) == 1


def test_text_and_shards_mix_across_the_splits(tmp_path):
    split(tmp_path, map(prose, range(10)))
    text, folder = write_lines(tmp_path / "b.jsonl", ["some other text"]), str(tmp_path / "out")
    assert open_corpus(DataConfig(folder, text, 257), 4, 4, print).val_tokens == 15
    opened = open_corpus(DataConfig(text, folder, 257), 5, 4, print)
    assert (opened.rows_per_pass, opened.val_tokens) == (3, 139)
    with pytest.raises(DataError, match="mixes shards and text"):
        open_corpus(DataConfig([text, folder], vocab_size=257), 4, 4, print)


def test_shards_among_the_text_are_not_read_as_text(tmp_path):
    train, val = split(tmp_path, map(prose, range(10)))
    prepare(DataConfig(str(tmp_path / "**"), vocab_size=257), tmp_path / "again", print)
    assert (documents(tmp_path / "again", "train"), documents(tmp_path / "again", "val")) == (train, val)
    with pytest.raises(DataError, match="holds no text"):
        prepare(DataConfig(str(tmp_path / "out/*"), vocab_size=257), tmp_path / "other", print)


def test_the_standard_library_validates_on_many_unseen_modules():
    train, val = stdlib_files("train"), stdlib_files("val")
    assert len(train) > 200
    assert not set(train) & set(val)
    assert not any({"site-packages", "test"} & set(path.parts[-3:]) for path in train + val)
    _, targets = open_corpus(DataConfig(vocab_size=257), 128, 128, print).val_rows()
    scored = BYTES.decode_bytes(targets.ravel())
    assert sum(path.read_bytes()[:300] in scored for path in val if path.stat().st_size) >= 20


def test_an_endless_stream_stops_and_keeps_its_validation_text(monkeypatch):
    def records(name):
        return ((number, {"text": prose(number)}) for number in range(10**12))

    monkeypatch.setattr("gpt_speedrun.data.readers._hub_records", records)
    monkeypatch.setattr("gpt_speedrun.data.bulk.BATCH_BYTES", 1000)
    for module in corpus, importlib.import_module("gpt_speedrun.data.prepare"):
        monkeypatch.setattr(module, "STREAM_WINDOW", 8192)
    monkeypatch.setattr(corpus, "MAX_HELD_OUT", 1000)
    short, long = (open_corpus(DataConfig("hf:a/b", vocab_size=257), 8, count, print) for count in (100, 50_000))
    assert 8 * short.rows_per_pass < 50_000 <= 8 * long.rows_per_pass < 100_000
    assert short.val_fingerprint == long.val_fingerprint
