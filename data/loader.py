"""Rows of tokens from memory-mapped shards. Which row comes at which place depends on the seed alone."""

import hashlib
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .cache import Say
from .checks import SAMPLE_TOKENS, ZERO_RUN, check_zeros, samples
from .config import BYTES_VOCAB_SIZE, GPT2, GPT2_VOCAB_SIZE, DataConfig, DataError
from .documents import Documents, Shape
from .passages import Passages
from .scored import byte_scale, text_facts, val_slice
from .shards import Shard
from .tokenizer import Tokenizer

BLOCK_ROWS = 4096  # rows are located this many at a time, which spreads numpy's cost per call
FEISTEL_ROUNDS = 6
MAX_MAPPED = 512  # each map holds a file open, and a process often may have only 1024
SEARCHED_TRAIN, SEARCHED_VAL = 1 << 27, 1 << 20  # the most tokens that the overlap is measured on
GPT2_LAST_IDS = 50000  # no common tokenizer but GPT-2's ends between here and 50257


class Corpus:
    """A run's training and validation tokens."""

    skipped_rows = 0  # by `data.skip_tokens`

    def __init__(
        self,
        train: list[Shard],
        val: list[Shard],
        config: DataConfig,
        tokenizer: Tokenizer,
        seq_len: int,
        digest: str,
        data_format: int,
    ) -> None:
        self.seq_len, self._digest, self._format = seq_len, digest, data_format
        self.tokenizer, self.end_of_text = tokenizer, tokenizer.end_of_text
        self._shards, self._config, self._byte_scale = train, config, byte_scale(val)
        # A row's last token is the next row's first, so every token of a shard but its first is a target once.
        self._first_row = np.cumsum([0, *(max(shard.tokens - 1, 0) // seq_len for shard in train)])
        self.rows_per_pass = int(self._first_row[-1])
        if not self.rows_per_pass:
            raise DataError(
                f"too little training data: found {max((shard.tokens for shard in train), default=0):,} tokens and one "
                f"row needs {seq_len + 1:,}; add text to data.source, or lower train.seq_len"
            )
        self._val = val_slice(val, config, tokenizer)
        self.val_tokens = len(self._val) - 1
        self.val_fingerprint = hashlib.sha256(self._val.data).hexdigest()[:16]
        self.train_fingerprint = _sample_fingerprint(train, config.vocab_size, digest)
        if not digest and config.tokenizer == GPT2:
            _check_end_of_text(train[0], config.vocab_size)
        self._mapped = lru_cache(MAX_MAPPED)(lambda index: train[index].map())
        self._located = lru_cache(4)(self._locate)

    def train_rows(self, first: int, count: int, seed: int) -> np.ndarray:
        """Rows `first` to `first + count` of an endless sequence, int64 [count, seq_len + 1]. A pass has each once."""
        places: list[tuple[int, int]] = []
        while len(places) < count:
            block, start = divmod(self.skipped_rows + first + len(places), BLOCK_ROWS)
            places += self._located(block, seed)[start : start + count - len(places)]
        width = self.seq_len + 1
        rows = np.empty((count, width), np.int64)
        if count:
            np.concatenate([self._mapped(shard)[start : start + width] for shard, start in places], out=rows.ravel())
            if rows.max() >= self._config.vocab_size:
                shard, _ = places[rows.argmax() // width]
                self._shards[shard].check_ids(rows, self._config.vocab_size)
            if not self._digest and width >= ZERO_RUN and not (filled := rows.any(axis=1)).all():
                check_zeros(self._shards[places[filled.argmin()][0]], rows[filled.argmin()])
        return rows

    def documents(self, shape: Callable[[int], Shape], seed: int, say: Say) -> Documents:
        """The other way to read the training text: in rows that start with a document, for steps of that `shape`."""
        return Documents(self._shards, self._config, self.end_of_text, shape, seed, say)

    def val_rows(self, seq_len: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        return scoring_rows(self._val, seq_len or self.seq_len)

    def val_text(self, targets: int | None = None) -> tuple[str, int]:
        """A fingerprint of the text that validation scores, or that its first `targets` spell, and its bytes."""
        return text_facts(self._val[: targets and targets + 1], self.tokenizer, self._byte_scale)

    @cached_property
    def val_overlap(self) -> float:
        """The share of scored tokens in passages that training holds."""
        total = sum(shard.tokens for shard in self._shards)
        searched = [shard.part(0, shard.tokens * min(total, SEARCHED_TRAIN) // total) for shard in self._shards]
        copies = Passages(self._val[:SEARCHED_VAL], self._config.vocab_size - 1).copies(searched)
        return round(float(np.mean(copies > 0)), 4)

    def facts(self) -> dict[str, Any]:
        """What a run's summary records."""
        whole_vocabulary = self._config.vocab_size == GPT2_VOCAB_SIZE and int(self._val.max()) >= GPT2_LAST_IDS
        known = self._digest or whole_vocabulary or self._config.tokenizer != GPT2
        text, size = self.val_text() if known and self.tokenizer.at_hand() else (None, None)
        return {
            "val_tokens": self.val_tokens,
            "val_bytes": size,
            "val_text_fingerprint": text,
            "train_fingerprint": self.train_fingerprint,
            "val_fingerprint": self.val_fingerprint,
            "val_overlap": self.val_overlap,
            "val_overlap_searched": {  # as shares of each, from the start of each shard
                "train": min(1.0, SEARCHED_TRAIN / sum(shard.tokens for shard in self._shards)),
                "val": min(1.0, SEARCHED_VAL / len(self._val)),
            },
            "tokenizer": self.tokenizer.fingerprint if known else None,
            "data_format": self._format,
        }

    def keep_tokenizer(self, folder: Path) -> None:
        """Copy it into a run's folder, unless it is GPT-2's."""
        if self._config.tokenizer != GPT2:
            self.tokenizer.save(folder)

    def _locate(self, block: int, seed: int) -> list[tuple[int, int]]:
        """The shard and the offset of each row in one block of the sequence."""
        passes, rows = np.divmod(np.arange(block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS), self.rows_per_pass)
        if self._config.shuffle:
            rows = permute(rows, self.rows_per_pass, _mix(_mix(np.array([seed % 2**64], "u8")) + passes.astype("u8")))
        shards = np.searchsorted(self._first_row, rows, "right") - 1
        return list(zip(shards.tolist(), ((rows - self._first_row[shards]) * self.seq_len).tolist(), strict=True))


def scoring_rows(tokens: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets, int64 [rows, seq_len], that score every token but the first once. Padding is 0 and -1."""
    tokens = tokens.astype(np.int64)
    padding = (0, -(len(tokens) - 1) % seq_len)
    inputs, targets = np.pad(tokens[:-1], padding), np.pad(tokens[1:], padding, constant_values=-1)
    return inputs.reshape(-1, seq_len), targets.reshape(-1, seq_len)


def permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each index goes under its key's permutation of range(size), with no table.

    A Feistel network permutes the pairs of numbers under `side`. A result past `size` goes through it again.
    """
    side = np.uint64(np.sqrt(size) + 1)
    result = indices.astype(np.uint64)
    outside = np.arange(len(result))
    while len(outside):
        (left, right), key = np.divmod(result[outside], side), keys[outside]
        for turn in range(FEISTEL_ROUNDS):
            left, right = right, (left + (_mix(key + right * FEISTEL_ROUNDS + turn) >> 1)) % side
        result[outside] = left * side + right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _check_end_of_text(shard: Shard, vocab_size: int) -> None:
    """Shards copied without their manifest still show their vocabulary: they start with its highest id."""
    ids = shard.read(0, 8 * SAMPLE_TOKENS)
    starts_highest = shard.header_bytes and len(ids) > 1 and ids[1] < ids[0] == ids.max()
    if starts_highest and BYTES_VOCAB_SIZE <= int(ids[0]) + 1 < vocab_size:
        raise DataError(
            f"{shard.path} starts its documents with the id {ids[0]} and data.vocab_size is {vocab_size}; "
            f"set data.vocab_size={ids[0] + 1}, or prepare the text again"
        )


def _sample_fingerprint(shards: list[Shard], vocab_size: int, digest: str) -> str:
    """Hash each shard's length and evenly spaced samples, 16 MiB in all, whose ids are checked on the way."""
    fingerprint = hashlib.sha256(f"{digest} {[shard.tokens for shard in shards]}".encode())
    for shard, sample in samples(shards):
        shard.check_ids(sample, vocab_size)
        fingerprint.update(sample.data)
    return fingerprint.hexdigest()[:16]
