"""`data.weights`: each source gives its share of rows, whoever asks for them and in whatever pieces."""

import json

import numpy as np
import pytest
from forking import Run
from hypothesis import given
from hypothesis import strategies as st
from running import TINY, curve, summary
from test_data_loader import write

from gpt_speedrun.configs import schema
from gpt_speedrun.data import DataConfig, DataError, Tokenizer, open_corpus
from gpt_speedrun.data.mixture import PERIOD, source_order


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Source n counts up from 10,000 n, in 50, 100 and 150 rows of 8; its validation tokens from 5,000 after that."""
    firsts = [(10000 * n, 400 * n + 401) for n in range(3)]
    return [
        str(write(tmp_path_factory.mktemp("source"), [range(at, at + size)], [range(at + 5000, at + 6000)]))
        for at, size in firsts
    ]


def mixed(sources, weights, train_tokens=0, say=print, **settings):
    return open_corpus(DataConfig(sources, weights=weights, **settings), 8, train_tokens, say)


@given(weights=st.lists(st.floats(1e-3, 1e3), min_size=2, max_size=5))
def test_every_stretch_of_rows_has_about_the_shares(weights):
    order, rows = source_order(weights), np.arange(1, PERIOD + 1)
    for n, weight in enumerate(weights):
        assert np.abs(np.cumsum(order == n) - rows * weight / sum(weights)).max() <= len(weights) + 1


def test_each_source_goes_through_its_own_passes(sources):
    said = []
    corpus = mixed(sources, [2, 1, 1], 3200, said.append)
    starts = corpus.train_rows(0, 400, seed=3)[:, 0]
    assert sorted(starts[starts < 10000]) == sorted([*range(0, 400, 8)] * 4)
    assert sorted(starts[starts // 10000 == 1]) == [*range(10000, 10800, 8)]
    assert len(set(starts[starts >= 20000])) == 100
    assert corpus.rows_per_pass == 100
    assert len(said) == 1 and f"4.00 passes over the 400 training tokens of {sources[0]}" in said[0]


@pytest.mark.parametrize("first", [0, PERIOD - 9, 10**9])
def test_rows_do_not_depend_on_how_they_are_asked_for(sources, first):
    corpus = mixed(sources, [0.6, 0.3, 0.1], shuffle=False)
    rows = corpus.train_rows(first, 30, 1)
    pieces = [corpus.train_rows(first + start, count, 1) for start, count in [(0, 7), (7, 0), (7, 1), (8, 22)]]
    assert np.array_equal(np.concatenate(pieces), rows)
    assert set(np.diff(rows[rows[:, 0] < 10000, 0]) % 400) == {8}  # none is skipped or repeated


def test_skipped_tokens_are_the_mixtures_first(sources):
    rows = mixed(sources, [1, 2, 3]).train_rows(5, 20, 0)
    assert (mixed(sources, [1, 2, 3], skip_tokens=5 * 8).train_rows(0, 20, 0) == rows).all()


def test_validation_takes_from_each_source_alike_whatever_the_weights(sources):
    corpora = [mixed(sources, weights, val_tokens=300) for weights in ([1, 1, 1], [8, 1, 1], [0, 1, 0], [2, 2, 2])]
    assert len({corpus.val_fingerprint for corpus in corpora}) == 1
    assert len({corpus.train_fingerprint for corpus in corpora}) == 3
    targets = corpora[0].val_rows()[1]
    assert np.bincount(targets[targets >= 0] // 10000).tolist() == [100, 100, 100]
    assert set(corpora[2].train_rows(0, 50, 0).ravel() // 10000) == {1}
    assert mixed(sources, [1, 1, 1]).val_tokens == 2999
    assert mixed(sources, [1, 1, 1], val_source=sources[2]).val_rows()[0][0, 0] == 25000


def test_no_source_is_validated_on_what_another_trains_on(sources, tmp_path):
    both = [sources[0], str(write(tmp_path, [range(5300, 5700)], [range(9000, 10000)]))]
    corpora = [mixed(both, weights) for weights in ([1, 1], [1, 0])]
    scored = set(corpora[0].val_rows()[1].ravel())
    assert scored >= {*range(5001, 5300), *range(5700, 6000), *range(9000, 10000)}
    assert not scored & {*range(5300, 5700)} and corpora[0].val_fingerprint == corpora[1].val_fingerprint
    begun = open_corpus(DataConfig(both, weights=[1, 1]), 8, 0, print, {"data_format": 3})
    assert begun.val_tokens == 1999 and begun.val_overlap > 0.1
    write(tmp_path, [range(4984, 6024)], [range(9000, 10000)])
    with pytest.raises(DataError, match="train on all the validation text"):
        mixed(both, [1, 1])


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [0, 0, 0], [], [1, 1, float("nan")]], ids=str)
def test_weights_that_do_not_fit_are_refused(sources, weights):
    with pytest.raises(DataError, match="one for each of the 3"):
        mixed(sources, weights)


def test_text_does_not_mix_with_another_tokenizers_shards(sources):
    with pytest.raises(DataError, match="not in GPT-2's ids"):
        mixed([sources[0], json.__file__], [1, 1], vocab_size=6000)


def test_a_mix_of_text_and_shards_resumes_on_other_ranks(tmp_path):
    (shards := tmp_path / "shards").mkdir()
    write(shards, [Tokenizer(257).encode("a b c " * 400)], [Tokenizer(257).encode("c b a " * 40)])
    settings = [*TINY, f"data.source=[{json.__file__},{shards}]", "data.weights=[1,2]", "train.save_every=6"]
    assert schema.load(settings).data.weights == [1, 2]
    Run(run := tmp_path / "run", *settings, "train.keep_checkpoints=2").ends_with(0)
    unbroken = curve(run)
    (run / "checkpoints/step_000012.safetensors").unlink()
    (run / "summary.json").write_text(json.dumps(summary(run) | {"status": "interrupted"}))
    assert "resuming from step 6" in Run(run, run, ranks=2).ends_with(0)
    assert curve(run) == pytest.approx(unbroken, abs=1e-4)
