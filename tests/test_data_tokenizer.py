"""The tokenizer, and the bulk encoder that must give exactly tiktoken's ids."""

import json
import os
import subprocess
import sys
from functools import cache
from unittest import mock

import numpy as np
import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tiktoken_ext.openai_public import r50k_pat_str

from gpt_speedrun.data import DataError, Tokenizer, bulk
from gpt_speedrun.data.stdlib import read_stdlib

tokenizer = cache(Tokenizer)
WHITESPACE = [chr(code) for code in range(0x3001) if chr(code).isspace()]
FRAGMENTS = [*"ab'.,<|>_09é東の。🙂", " ", " ", "\n", "\n\n", "'s", "'ll", " the", "<|endoftext|>", "endoftext"]
awkward_text = st.lists(st.sampled_from(FRAGMENTS) | st.sampled_from(WHITESPACE) | st.text(max_size=2)).map("".join)


@cache
def reference(vocab_size):
    """tiktoken, with its own pattern for GPT-2."""
    ranks = {tokenizer(50257).decode_bytes([token]): token for token in range(vocab_size - 1)}
    return tiktoken.Encoding("reference", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def encode_all(parts, vocab_size):
    return np.concatenate([*bulk.encode_stream(parts, tokenizer(vocab_size))]).tolist()


def test_gpt2_ids():
    gpt2 = tokenizer(50257)
    assert gpt2.encode("hello world") == [31373, 995]
    assert gpt2.encode("<|endoftext|>") == [27, 91, 437, 1659, 5239, 91, 29]
    assert gpt2.end_of_text == 50256
    assert gpt2.decode_bytes(np.array([31373, 50256])) == b"hello<|endoftext|>"


@pytest.mark.parametrize("vocab_size", [257, 258, 8192])
def test_a_smaller_vocabulary_is_the_start_of_gpt2(vocab_size):
    small, ids = tokenizer(vocab_size), range(vocab_size - 1)
    assert [small.decode_bytes([i]) for i in ids] == [tokenizer(50257).decode_bytes([i]) for i in ids]
    text = "naïve 東京 🙂 tokenization <|endoftext|>"
    assert max(small.encode(text)) < small.end_of_text == vocab_size - 1
    assert small.decode_bytes(small.encode(text)).decode() == text


@pytest.mark.parametrize("vocab_size", [257, 50257])
@settings(max_examples=200, deadline=None)
@given(documents=st.lists(awkward_text, min_size=1, max_size=4))
def test_bulk_encoding_matches_tiktoken(vocab_size, documents):
    encoded = [reference(vocab_size).encode_ordinary(text) for text in documents]
    assert [tokenizer(vocab_size).encode(text) for text in documents] == encoded
    expected = [token for ids in encoded for token in (vocab_size - 1, *ids)]
    with mock.patch.object(bulk, "ARROW_BYTES", 20):  # so that examples go both ways
        assert encode_all([bulk.SEPARATOR + text.encode() for text in documents], vocab_size) == expected


@settings(max_examples=200, deadline=None)
@given(before=awkward_text, after=awkward_text, known=st.integers(0, 3))
def test_a_batch_ends_only_where_a_token_does(before, after, known):
    text = f"a {before}{after}".encode()
    cut = bulk.last_word_end(bytearray(f"a {before}".encode() + after.encode()[:known]))
    encode = tokenizer(50257).encode
    assert encode(text[:cut].decode()) + encode(text[cut:].decode()) == encode(text.decode())


@pytest.mark.parametrize("language", ["python", "chinese"])
def test_one_long_document_is_unchanged_by_batching(language):
    text = next(read_stdlib("train"))[1:].decode() if language == "python" else "　　他说，今天天气很好。\n" * 2000
    with mock.patch.object(bulk, "BATCH_BYTES", 1000):
        assert encode_all([text.encode()], 50257) == tokenizer(50257).encode(text)


def test_text_with_no_word_ending_is_refused_past_the_limit():
    with pytest.raises(DataError, match=r"from 'a+' on .* 4,194,304 bytes, the limit"):
        encode_all([b"a" * (bulk.BATCH_BYTES + 1)], 257)
    with pytest.raises(DataError, match="too long a run of whitespace"):
        encode_all([b"\t" * 2_000_000 + b"a"], 8192)


@pytest.mark.parametrize("vocab_size", [257, 1000])
def test_a_saved_tokenizer_loads_without_the_download(tmp_path, vocab_size):
    tokenizer(vocab_size).save(tmp_path)
    with mock.patch("gpt_speedrun.data.tokenizer._gpt2_merges", side_effect=AssertionError):
        loaded = Tokenizer.load(tmp_path)
        assert loaded.encode("the other naïve") == tokenizer(vocab_size).encode("the other naïve")
    vocab = json.loads((tmp_path / "vocab.json").read_text())
    assert (len(vocab), vocab["!"], vocab["Ġ"], vocab["<|endoftext|>"]) == (vocab_size, 0, 220, vocab_size - 1)


OFFLINE = """
import shutil, sys
from gpt_speedrun.data import DataError, Tokenizer
print(Tokenizer(257).encode("a"), "torch" in sys.modules)
try:
    Tokenizer().encode("hello world")
except DataError as error:
    print(error)
shutil.copy(*sys.argv[1:])
print(Tokenizer().encode("hello world"))
"""


def test_offline_the_error_says_where_to_put_the_file(tmp_path):
    tokenizer(50257).save(tmp_path / "saved")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "SPEEDRUN_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", OFFLINE, tmp_path / "saved/merges.txt", tmp_path]
    raw, error, supplied = subprocess.check_output(command, env=env, text=True).splitlines()
    assert raw == "[64] False"
    assert f"openai-community/gpt2 to {tmp_path / 'merges.txt'}" in error
    assert supplied == "[31373, 995]"


def test_other_merges_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEEDRUN_CACHE", str(tmp_path))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    with pytest.raises(DataError, match="is not GPT-2's"):
        Tokenizer().encode("a")
