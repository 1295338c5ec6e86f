"""Text that was split into training and validation as bytes becomes any tokenizer's ids, or trains a new tokenizer.

So every such tokenizer gets the same split, and a new one has never seen the validation text.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from .bulk import batches
from .config import BYTES_VOCAB_SIZE
from .cuts import SEPARATOR, around_words
from .shards import Shard, Span, read_spans
from .tokenizer import BYTE_ORDER, LETTERS, gpt2_spec
from .tokenizer_file import FileTokenizer

MOST_LEARNT = 1 << 26  # bytes of text that a tokenizer is trained on, in evenly spaced blocks
PART_WORDS = 512
_BYTES = np.array([*BYTE_ORDER, *SEPARATOR], np.uint8)


def as_text(blocks: Iterable[np.ndarray]) -> Iterator[bytes]:
    """From the ids of the vocabulary of 257."""
    return (_BYTES.take(block).tobytes() for block in blocks)


def train_tokenizer(text: Shard, spans: list[Span], vocab_size: int) -> FileTokenizer:
    """Byte-level BPE in GPT-2's form, with end-of-text last. A text with too few repeats gives fewer ids."""
    import tokenizers

    every = -(-sum(stop - start for start, stop in spans) // MOST_LEARNT)
    sample = (batch for n, batch in enumerate(batches(as_text(read_spans(text, spans)))) if n % every == 0)
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1, min_frequency=2, initial_alphabet=LETTERS, show_progress=False
    )
    library.train_from_iterator((part for batch in sample for part in _short_parts(batch)), trainer)
    merges = json.loads(library.to_str())["model"]["merges"]
    return FileTokenizer(gpt2_spec([" ".join(pair) for pair in merges[: vocab_size - BYTES_VOCAB_SIZE]]), "trained")


def _short_parts(text: bytearray) -> Iterator[str]:
    """The library takes many times a text's size in memory while it splits it into words."""
    for start, stop in pairwise([*around_words(text)[::PART_WORDS].tolist(), len(text)]):
        yield from (part.decode(errors="ignore") for part in text[start:stop].split(SEPARATOR))
