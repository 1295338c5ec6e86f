"""Text in, rows of tokens out: the tokenizer, text sources, shard files and the batch loader."""

from .choice import as_saved, open_tokenizer, resumed_tokenizer, run_tokenizer, settled
from .config import DataConfig, DataError
from .corpus import Corpus, open_corpus
from .prepare import prepare
from .sources import read_tokens, text_bytes, would_read
from .tokenizer import Tokenizer

__all__ = [
    "Corpus",
    "DataConfig",
    "DataError",
    "Tokenizer",
    "as_saved",
    "open_corpus",
    "open_tokenizer",
    "prepare",
    "read_tokens",
    "resumed_tokenizer",
    "run_tokenizer",
    "settled",
    "text_bytes",
    "would_read",
]
