"""The validation text that we choose is unseen, and a split that the user fixed has its overlap measured."""

import random

import numpy as np
import pytest
from test_data_prepare import own_cache, tokens, write_lines  # noqa: F401  own_cache is a fixture

from gpt_speedrun.data import DataConfig, DataError, Tokenizer, loader, open_corpus, passages, prepare, shards


def lines(seed, count=100):
    draw = random.Random(seed)
    return [" ".join("".join(draw.choices("etaoinshrdlu", k=5)) for _ in range(10)) for _ in range(count)]


def text(seed, count=100):
    return "\n".join(lines(seed, count)) + "\n"


def edited(seed):
    return "\n".join([*lines(seed)[:50], "a line that was added", *lines(seed)[50:]])


def split(folder, texts, vocab_size=257):
    prepare(DataConfig(write_lines(folder / "a.jsonl", texts), None, vocab_size), folder / "out", print)
    return tokens(folder / "out", "train"), tokens(folder / "out", "val")


CHAPTERS = [text(seed) for seed in range(10)]
CORPORA = {  # each holds CHAPTERS, and copies of them
    "backups": [*CHAPTERS, *map(edited, range(10))],
    "backups of some": [*CHAPTERS, *map(edited, range(5))],
    "backups with CRLF": [*CHAPTERS, *(edited(seed).replace("\n", "\r\n") for seed in range(10))],
    "five drafts": [f"draft {draft}\n{chapter}" for draft in range(5) for chapter in CHAPTERS],
    "an omnibus": [*CHAPTERS, "".join(CHAPTERS)],
    "twice in one file": ["".join(CHAPTERS) * 2],
    "twelve times in one file": ["".join(CHAPTERS) * 12],
    "a licence on each": [text("licence", 30) + chapter for chapter in CHAPTERS],
    "shuffled paragraphs": [
        *CHAPTERS,
        "\n".join(line for at in range(0, 100, 5) for seed in range(10) for line in lines(seed)[at : at + 5]),
    ],
}


@pytest.mark.parametrize("vocab_size", [257, 8192])
@pytest.mark.parametrize("corpus", CORPORA)
def test_no_long_passage_of_validation_is_trained_on(tmp_path, corpus, vocab_size):
    train, val = split(tmp_path, CORPORA[corpus], vocab_size)
    tokenizer = Tokenizer(vocab_size)
    trained, scored = ("".join(tokenizer.decode_bytes(ids).decode().split()) for ids in (train, val))
    assert not [at for at in range(0, len(scored) - 110, 20) if scored[at : at + 110] in trained]
    distinct = [line.replace(" ", "") for seed in range(10) for line in lines(seed)]
    assert 50 <= sum(line in scored for line in distinct) <= 250
    assert sum(line in trained for line in distinct) >= 500


def test_a_licence_on_each_file_is_trained_on_and_not_scored(tmp_path):
    train, val = (Tokenizer(257).decode_bytes(ids).decode() for ids in split(tmp_path, CORPORA["a licence on each"]))
    assert train.count(text("licence", 30)) == 9
    assert lines("licence")[10] not in val


@pytest.mark.parametrize("files", range(1, 9))
def test_a_tenth_is_held_out_from_a_few_files(tmp_path, files):
    train, val = split(tmp_path, [text(seed, 100 + seed) for seed in range(files)])
    assert 0.075 <= len(val) / len(train + val) <= 0.125


@pytest.mark.parametrize("texts", [[text(0, 3) * 200], ["ab" * 5000], [f"{n}{text(0, 5)}" for n in range(200)]])
def test_text_that_only_repeats_itself_is_refused(tmp_path, texts):
    with pytest.raises(DataError, match=r"repeats itself too much.* set data\.val_source"):
        split(tmp_path, texts)


@pytest.mark.parametrize("end_of_text", [256, 50256])
def test_passages_are_found_wherever_they_lie(tmp_path, monkeypatch, end_of_text):
    monkeypatch.setattr(passages, "BLOCK_TOKENS", 1 << 15)
    draw, window = np.random.default_rng(0), passages.window_tokens(end_of_text)
    val, train = (draw.integers(1, 190, size).astype(shards.TOKEN) for size in (70_001, 100_003))
    length, copied, planted = window * 3 // 2, np.zeros(len(val), bool), np.zeros(len(train), bool)
    sources = [0, 32_750, len(val) - length, *range(1000, 30_000, 701)]
    places = [len(train) - length, 0, 32_730, *range(40_000, 99_000, 1001)]
    for source, place in zip(sources, places, strict=False):
        train[place : place + length] = val[source : source + length]
        copied[source : source + length] = planted[place : place + length] = True
    (shard,), known = shards.write_shards(tmp_path, "train", [train]), passages.Passages(val, end_of_text)
    scored, cut = known.copies([shard]) > 0, np.zeros(len(train), bool)
    for start, stop in known.spans_in(shard):
        cut[start:stop] = True
    for found, truth, starts in (scored, copied, sources), (cut, planted, places[: len(sources)]):
        assert all(found[start : start + length].sum() >= window for start in starts)
        assert (found & ~truth).sum() <= 2  # a neighbour that matches by chance


def test_a_split_that_the_user_fixed_stays_and_has_its_overlap(tmp_path, monkeypatch):
    train, val = write_lines(tmp_path / "a.jsonl", CHAPTERS), write_lines(tmp_path / "b.jsonl", [edited(9), text(10)])
    prepare(DataConfig(train, val, 257), tmp_path / "out", print)
    assert len(tokens(tmp_path / "out", "train")) == 10 * 6001
    for config in DataConfig(train, val, 257), DataConfig(str(tmp_path / "out"), None, 257):
        facts = open_corpus(config, 8, 8, print).facts()
        assert facts["val_overlap"] == pytest.approx(0.5, abs=0.02)
        assert facts["val_overlap_searched"] == {"train": 1, "val": 1}
    monkeypatch.setattr(loader, "SEARCHED_TRAIN", 5 * 6001)
    facts = open_corpus(config, 8, 8, print).facts()
    assert (facts["val_overlap"], facts["val_overlap_searched"]) == (0, {"train": 0.5, "val": 1})


def test_the_standard_library_validates_on_unseen_passages():
    assert open_corpus(DataConfig(vocab_size=8192), 8, 8, print).facts()["val_overlap"] < 0.005


def test_a_run_of_an_earlier_release_keeps_its_split(tmp_path):
    config = DataConfig(write_lines(tmp_path / "a.jsonl", [text(0), edited(0), text(1, 110)]), None, 257)
    then = open_corpus(config, 8, 8, print, {"status": "interrupted"})
    assert (then.train_fingerprint, then.val_fingerprint) == (
        "79f284a6d5db0cec",
        "f796e4b2efbb1daf",
    )  # as that release gave
    now = open_corpus(config, 8, 8, print)
    assert now.val_fingerprint != then.val_fingerprint
    for corpus in then, now:
        assert open_corpus(config, 8, 8, print, corpus.facts()).facts() == corpus.facts()
