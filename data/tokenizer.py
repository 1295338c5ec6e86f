"""GPT-2's tokenizer, whole or cut to its first ids."""

__lazy_modules__ = ["huggingface_hub", "tiktoken"]

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
import tiktoken

from .cache import cache_folder
from .config import BYTES_VOCAB_SIZE, GPT2, GPT2_VOCAB_SIZE, MAX_VOCAB_SIZE, TOKENIZER_FILE, DataError, check_vocab_size
from .cuts import slices

MARKER = "<|endoftext|>"
GPT2_REPO = "openai-community/gpt2"
MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
# GPT-2's split into words. The group lets the regex engine match its common cases without backtracking.
PATTERN = r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s++$|\s+(?!\S)|\s"

# GPT-2 numbers the visible Latin-1 bytes first. Its files spell those as themselves, and the rest from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
BYTE_ORDER = _VISIBLE + sorted(set(range(256)) - set(_VISIBLE))
LETTERS = [*map(chr, _VISIBLE), *map(chr, range(256, 512 - len(_VISIBLE)))]
_BYTE_OF_LETTER = np.full(512, ord("?"), np.uint8)
_BYTE_OF_LETTER[[*map(ord, LETTERS)]] = BYTE_ORDER


class Tokenizer:
    """GPT-2's first `vocab_size - 1` tokens, then end-of-text. GPT-2's merges are fetched when first needed.

    With a `refusal` it stands for a tokenizer that is not known, and any use of it raises that.
    """

    adds_space = False  # before each document
    pattern = PATTERN

    def __init__(self, vocab_size: int = GPT2_VOCAB_SIZE, refusal: str = "") -> None:
        check_vocab_size(vocab_size, MAX_VOCAB_SIZE)
        self.name = GPT2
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
        if not max(ids, default=0) < self.vocab_size <= GPT2_VOCAB_SIZE:
            return False
        documents = [list(run) for is_end, run in groupby(ids, self.end_of_text.__eq__) if not is_end]
        texts = [self.decode_bytes(document).decode(errors="ignore") for document in documents]
        again = Counter(token for text in texts for token in self.encode(text))
        lost = Counter(token for document in documents for token in document) - again
        return lost.total() <= len(ids) / 50 and any(" " in text or "\n" in text for text in texts)

    def at_hand(self) -> bool:
        """Whether tokens can be spelt with no download."""
        return self.vocab_size <= GPT2_VOCAB_SIZE and (
            self.vocab_size == BYTES_VOCAB_SIZE
            or (cache_folder() / "merges.txt").is_file()
            or isinstance(hub.try_to_load_from_cache(GPT2_REPO, "merges.txt"), str)
        )

    def is_lossless(self) -> bool:
        """Whether its tokens are known to spell exactly the text that they were made of."""
        return True

    def settings(self) -> dict[str, Any]:
        """The keys under `data` that name it in a folder where it is saved."""
        return {"vocab_size": self.vocab_size}

    def save(self, folder: Path) -> None:
        """Write a tokenizer.json, and merges.txt and vocab.json in GPT-2's own format."""
        self._save_spec(folder)
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *self._merges, ""]), encoding="utf-8")
        (folder / "vocab.json").write_text(json.dumps(self.spec["model"]["vocab"]), encoding="utf-8")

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
    def fingerprint(self) -> str:
        """Equal for two tokenizers of one size that give the same ids."""
        return GPT2

    @cached_property
    def spec(self) -> dict[str, Any]:
        """What a tokenizer.json holds."""
        return gpt2_spec(self._merges)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return from_letters(_spellings(self._merges))

    @cached_property
    def encoding(self) -> "tiktoken.Encoding":
        return tiktoken.Encoding(
            f"gpt2-{self.vocab_size}",
            pat_str=self.pattern,
            mergeable_ranks={token: rank for rank, token in enumerate(self.token_bytes[:-1])},
            special_tokens={MARKER: self.end_of_text},
        )

    @cached_property
    def _merges(self) -> list[str]:
        if self.refusal:
            raise DataError(self.refusal)
        check_vocab_size(self.vocab_size)
        return _gpt2_merges()[: self.vocab_size - BYTES_VOCAB_SIZE] if self.vocab_size > BYTES_VOCAB_SIZE else []

    def _save_spec(self, folder: Path) -> None:
        text = json.dumps(self.spec, ensure_ascii=False)
        folder.mkdir(parents=True, exist_ok=True)
        (partial := folder / f".{TOKENIZER_FILE}").write_text(text, encoding="utf-8")
        partial.replace(folder / TOKENIZER_FILE)


def as_gpt2(tokenizer: Tokenizer, cut: bool) -> Tokenizer | None:
    """GPT-2's, if that is what a tokenizer.json holds. With `cut`, it may be one that `Tokenizer.save` wrote."""
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer.spec["model"].get("merges", [])]
    if not tokenizer.end_of_text + 1 == tokenizer.vocab_size == BYTES_VOCAB_SIZE + len(merges):
        return None
    gpt2 = Tokenizer(tokenizer.vocab_size)
    gpt2._merges = merges
    whole = hashlib.sha256("\n".join(["#version: 0.2", *merges, ""]).encode()).hexdigest() == MERGES_SHA256
    return gpt2 if whole or (cut and gpt2.spec == tokenizer.spec) else None


def from_letters(spellings: list[str]) -> list[bytes]:
    letters = np.frombuffer("".join(spellings).encode("utf-32-le", "replace"), "<u4")
    return slices(_BYTE_OF_LETTER.take(letters, mode="clip").tobytes(), accumulate(map(len, spellings), initial=0))


def added_token(end_of_text: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": end_of_text, "content": MARKER, **flags, "special": True}


def gpt2_spec(merges: list[str]) -> dict[str, Any]:
    """The tokenizer.json of GPT-2's split into words, its 256 bytes, these merges and end-of-text."""
    vocab = {spelling: token for token, spelling in enumerate(dict.fromkeys(_spellings(merges)))}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [added_token(vocab[MARKER])],
        **dict.fromkeys(("truncation", "padding", "normalizer", "post_processor")),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": [merge.split(" ") for merge in merges]},
    }


def _spellings(merges: list[str]) -> list[str]:
    return [*LETTERS, *(merge.replace(" ", "") for merge in merges), MARKER]


def _gpt2_merges() -> list[str]:
    supplied = cache_folder() / "merges.txt"
    advice = (
        f"copy merges.txt from the Hugging Face model {GPT2_REPO} to {supplied}, "
        "or set data.vocab_size=257, which needs no file"
    )
    path = supplied if supplied.is_file() else hub_file(GPT2_REPO, "merges.txt", advice)
    text = path.read_text(encoding="utf-8", errors="replace")
    if hashlib.sha256(text.encode()).hexdigest() != MERGES_SHA256:
        raise DataError(f"{path} is not GPT-2's merges.txt; delete it, or replace it with the one from {GPT2_REPO}")
    return text.splitlines()[1:]


def hub_file(repo: str, name: str, advice: str) -> Path:
    """A file of a Hugging Face model, from the client's cache if it is there."""
    try:
        if isinstance(cached := hub.try_to_load_from_cache(repo, name), str):
            return Path(cached)
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, name))  # offline, fails at once; a download retries
        return Path(hub.hf_hub_download(repo, name))
    except Exception as error:  # the client's own errors and its HTTP library's share no narrower base
        raise DataError(f"cannot download {name} of {repo} ({type(error).__name__}); {advice}") from None
