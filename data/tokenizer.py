"""GPT-2's tokenizer, whole or cut to its first ids."""

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from .cache import cache_folder
from .config import BYTES_VOCAB_SIZE, GPT2_VOCAB_SIZE, DataError, check_vocab_size

if TYPE_CHECKING:
    import tiktoken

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
    """GPT-2's first `vocab_size - 1` tokens, then end-of-text. GPT-2's merges are fetched when first needed."""

    def __init__(self, vocab_size: int = GPT2_VOCAB_SIZE) -> None:
        check_vocab_size(vocab_size)
        self.vocab_size = vocab_size
        self.end_of_text = vocab_size - 1

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no separator. The end-of-text marker in it is text like any other."""
        return self.encoding.encode_ordinary(text)

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """Bytes, since a token may end inside a character."""
        return self.encoding.decode_bytes([int(token) for token in ids])

    def save(self, folder: Path) -> None:
        """Write merges.txt and vocab.json in GPT-2's own format."""
        folder.mkdir(parents=True, exist_ok=True)
        vocab = {spelling: token for token, spelling in enumerate([*self._spellings(), MARKER])}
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
        import tiktoken

        tokens = (spelling.translate(_LETTER_TO_BYTE).encode("latin-1") for spelling in self._spellings())
        return tiktoken.Encoding(
            f"gpt2-{self.vocab_size}",
            pat_str=PATTERN,
            mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
            special_tokens={MARKER: self.end_of_text},
        )

    @cached_property
    def _merges(self) -> list[str]:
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
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(GPT2_REPO, "merges.txt"), str):
        return Path(cached)
    try:
        get_hf_file_metadata(hf_hub_url(GPT2_REPO, "merges.txt"))  # offline, this fails at once; a download retries
        return Path(hf_hub_download(GPT2_REPO, "merges.txt"))
    except Exception as error:  # the client's own errors and its HTTP library's share no narrower base
        raise DataError(
            f"cannot download GPT-2's tokenizer ({type(error).__name__}); copy merges.txt from the Hugging Face model "
            f"{GPT2_REPO} to {supplied}, or set data.vocab_size=257, which needs no file"
        ) from None
