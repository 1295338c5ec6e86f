"""The settings under `data`, and the error that bad data raises."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

GPT2_VOCAB_SIZE = 50257
BYTES_VOCAB_SIZE = 257
MAX_VOCAB_SIZE = 1 << 24
DEFAULT_VAL_TOKENS = 131072
STDLIB, FINEWEB, HUB_PREFIX = "stdlib", "fineweb10B", "hf:"
GPT2, TRAIN, TOKENIZER_FILE = "gpt2", "train", "tokenizer.json"
# Raise DATA_FORMAT whenever the same text would be split otherwise. A run keeps the format that it began with.
# Format 2 held out whole documents, however large, and did not look for passages.
# Format 3 has the same shards as 4, but a mix validated on text that another of its entries trained on.
DATA_FORMAT, PASSAGES_FORMAT, DOCUMENTS_FORMAT = 4, 3, 2


class DataError(ValueError):
    """Data that cannot be used. The message is one line: the cause, and what would work."""


@dataclass
class DataConfig:
    # Text (file, folder, glob, hf:owner/name, or a list of them), a folder of shards, `stdlib` or `fineweb10B`.
    source: str | list[str] = STDLIB
    # Validation text or shards. Without it, about a tenth of `source` is held out.
    val_source: str | list[str] | None = None
    # 50257 is GPT-2. A smaller N keeps GPT-2's first N-1 tokens and ends documents with N-1; 257 is raw bytes.
    # Any other tokenizer sets this to its own size.
    vocab_size: int = GPT2_VOCAB_SIZE
    # How many targets validation scores. null takes all there are from `val_offset` on, up to 131072.
    val_tokens: int | None = None
    # How many validation tokens to skip. Tune on a later slice than the one that you report.
    val_offset: int = 0
    # How many training tokens to skip. A branch off a run, by `train.init_from`, skips those that the run has read.
    skip_tokens: int = 0
    # Draw the training rows in a fresh seeded order on each pass. false reads them in file order.
    shuffle: bool = True
    # The field of JSON Lines, CSV, TSV, Parquet and hf: records that holds the text.
    text_column: str = "text"
    # The encoding of all the text files, by its Python name, such as cp1252 or utf-16.
    encoding: str = "utf-8"
    # `gpt2`, hf:owner/name or a tokenizer.json. Shards that `prepare` made with another bring theirs along.
    tokenizer: str = GPT2
    # Score up to this many bytes of text in place of `val_tokens`, and count `val_offset` in bytes too. With one
    # `val_source`, runs with different tokenizers then score the same text.
    val_bytes: int | None = None
    # The share of training rows that each entry of `source` gives, such as [3,1]. null pools them, each at its size.
    weights: list[float] | None = None

    def check(self) -> None:
        if not all(as_list(self.source) or [""]):
            raise DataError(f"data.source is empty; give a file, a folder, a glob or {STDLIB}")
        if not all(as_list(self.val_source)):
            raise DataError("data.val_source is empty; give a file, a folder, a glob or null")
        if not self.tokenizer:
            raise DataError(f"data.tokenizer is empty; give {GPT2}, hf:owner/name or a {TOKENIZER_FILE}")
        if self.tokenizer == TRAIN and not BYTES_VOCAB_SIZE <= self.vocab_size <= MAX_VOCAB_SIZE:
            raise DataError(f"cannot train a tokenizer of {self.vocab_size} ids; use 257 to {MAX_VOCAB_SIZE:,}")
        if self.tokenizer == GPT2:
            check_vocab_size(self.vocab_size, MAX_VOCAB_SIZE)  # shards may be of a larger tokenizer
        if self.val_tokens is not None and self.val_tokens < 1:
            raise DataError(f"data.val_tokens is {self.val_tokens}; use a positive number, such as 131072, or null")
        if self.val_bytes is not None and self.val_bytes < 1:
            raise DataError(f"data.val_bytes is {self.val_bytes}; use a positive number, such as 500000, or null")
        if self.weights is not None:
            sources = len(as_list(self.source))
            if len(self.weights) != sources or not (all(0 <= w < math.inf for w in self.weights) and any(self.weights)):
                raise DataError(
                    f"data.weights is {self.weights}; give one for each of the {sources} in data.source, "
                    "none negative and not all 0"
                )
        for key in ("val_offset", "skip_tokens"):
            if not 0 <= getattr(self, key) < 2**62:
                raise DataError(f"data.{key} is {getattr(self, key)}; use 0 or more")
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise DataError(f"data.encoding is {self.encoding!r}; use a known one, such as utf-8 or cp1252") from None

    def absolute(self) -> "DataConfig":
        """A copy whose local paths are absolute, so that it names the same data from any folder."""
        val_source = None if self.val_source is None else _absolute(self.val_source)
        tokenizer = self.tokenizer if self.tokenizer == GPT2 else str(_absolute(self.tokenizer))
        return replace(self, source=_absolute(self.source), val_source=val_source, tokenizer=tokenizer)


def check_vocab_size(vocab_size: int, most: int = GPT2_VOCAB_SIZE) -> None:
    if not BYTES_VOCAB_SIZE <= vocab_size <= most:
        raise DataError(
            f"data.vocab_size is {vocab_size}; use {BYTES_VOCAB_SIZE} (bytes) to {GPT2_VOCAB_SIZE} (GPT-2), "
            "or another data.tokenizer"
        )


def as_list(source: str | list[str] | None) -> list[str]:
    return [source] if isinstance(source, str) else list(source or [])


def is_local(name: str) -> bool:
    return name not in (STDLIB, FINEWEB) and not name.startswith(HUB_PREFIX)


def local_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  Path.expanduser raises on a name such as "~draft.txt"


def _absolute(source: str | list[str]) -> str | list[str]:
    names = [str(local_path(name).absolute()) if name and is_local(name) else name for name in as_list(source)]
    return names[0] if isinstance(source, str) else names
