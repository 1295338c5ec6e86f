"""GPT-2's tokenizer, whole or cut to its first ids."""

__lazy_modules__ = ["huggingface_hub", "tiktoken"]

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path

import huggingface_hub as hub
import tiktoken

from .cache import cache_folder
from .config import BYTES_VOCAB_SIZE, GPT2_VOCAB_SIZE, DataError, check_vocab_size

MARKER = "<|endoftext|>"
GPT2_REPO = "openai-community/gpt2"
MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
# GPT-2's split into words. The group lets the regex engine match its common cases without backtracking.
PATTERN = r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s++$|\s+(?!\S)|\s"

# GPT-2 numbers the visible Latin-1 bytes first. Its files spell those as themselves, and the rest from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
BYTE_ORDER = _VISIBLE + sorted(set(range(256)) - set(_VISIBLE))
_LETTERS = [*map(chr, _VISIBLE), *map(chr, range(256, 512 - len(_VISIBLE)))]
_LETTER_TO_BYTE = dict(zip(map(ord, _LETTERS), BYTE_ORDER, strict=True))


class Tokenizer:
    """GPT-2's first `vocab_size - 1` tokens, then end-of-text. GPT-2's merges are fetched when first needed.

    With a `refusal` it stands for a tokenizer that is not known, and any use of it raises that.
    """

    def __init__(self, vocab_size: int = GPT2_VOCAB_SIZE, refusal: str = "") -> None:
        check_vocab_size(vocab_size)
        self.vocab_size, self.refusal = vocab_size, refusal
        self.end_of_text = vocab_size - 1

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no separator. The end-of-text marker in it is text like any other."""
        return self.encoding.encode_ordinary(text)

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """Bytes, since a token may end inside a character."""
        return self.encoding.decode_bytes([int(token) for token in ids])

    def made(self, ids: list[int]) -> bool:
        """Whether `ids` are this tokenizer's: they spell words, which it encodes to the same ids again."""
        if max(ids, default=0) > self.end_of_text:
            return False
        documents = [list(run) for is_end, run in groupby(ids, self.end_of_text.__eq__) if not is_end]
        texts = [self.decode_bytes(document).decode(errors="ignore") for document in documents]
        again = Counter(token for text in texts for token in self.encode(text))
        lost = Counter(token for document in documents for token in document) - again
        return lost.total() <= len(ids) / 50 and any(" " in text or "\n" in text for text in texts)

    def save(self, folder: Path) -> None:
        """Write merges.txt and vocab.json in GPT-2's own format."""
        vocab = {spelling: token for token, spelling in enumerate([*self._spellings(), MARKER])}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *self._merges, ""]), encoding="utf-8")
        (folder / "vocab.json").write_text(json.dumps(vocab), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """The tokenizer that `save` wrote to `folder`. It needs no network."""
        try:
            merges = (folder / "merges.txt").read_text(encoding="utf-8").splitlines()[1:]
        except (OSError, UnicodeError) as error:
            raise DataError(f"{folder} holds no tokenizer: {error}") from None
        tokenizer = cls(BYTES_VOCAB_SIZE + len(merges))
        tokenizer._merges = merges
        return tokenizer

    @cached_property
    def encoding(self) -> "tiktoken.Encoding":
        tokens = (spelling.translate(_LETTER_TO_BYTE).encode("latin-1") for spelling in self._spellings())
        return tiktoken.Encoding(
            f"gpt2-{self.vocab_size}",
            pat_str=PATTERN,
            mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
            special_tokens={MARKER: self.end_of_text},
        )

    @cached_property
    def _merges(self) -> list[str]:
        if self.refusal:
            raise DataError(self.refusal)
        return _gpt2_merges()[: self.vocab_size - BYTES_VOCAB_SIZE] if self.vocab_size > BYTES_VOCAB_SIZE else []

    def _spellings(self) -> list[str]:
        return _LETTERS + [merge.replace(" ", "") for merge in self._merges]


def _gpt2_merges() -> list[str]:
    supplied = cache_folder() / "merges.txt"
    path = supplied if supplied.is_file() else _download_merges(supplied)
    text = path.read_text(encoding="utf-8", errors="replace")
    if hashlib.sha256(text.encode()).hexdigest() != MERGES_SHA256:
        raise DataError(f"{path} is not GPT-2's merges.txt; delete it, or replace it with the one from {GPT2_REPO}")
    return text.splitlines()[1:]


def _download_merges(supplied: Path) -> Path:
    if isinstance(cached := hub.try_to_load_from_cache(GPT2_REPO, "merges.txt"), str):
        return Path(cached)
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(GPT2_REPO, "merges.txt"))  # offline, fails at once; a download retries
        return Path(hub.hf_hub_download(GPT2_REPO, "merges.txt"))
    except Exception as error:  # the client's own errors and its HTTP library's share no narrower base
        raise DataError(
            f"cannot download GPT-2's tokenizer ({type(error).__name__}); copy merges.txt from the Hugging Face model "
            f"{GPT2_REPO} to {supplied}, or set data.vocab_size=257, which needs no file"
        ) from None
