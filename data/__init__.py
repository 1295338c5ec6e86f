"""Text in, rows of tokens out: the tokenizer, text sources, shard files and the batch loader."""

from .config import DataConfig, DataError
from .corpus import Corpus, open_corpus, run_tokenizer
from .prepare import prepare
from .sources import read_tokens, would_read
from .tokenizer import Tokenizer

__all__ = [
    "Corpus",
    "DataConfig",
    "DataError",
    "Tokenizer",
    "open_corpus",
    "prepare",
    "read_tokens",
    "run_tokenizer",
    "would_read",
]
