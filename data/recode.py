"""Text that was split into training and validation as bytes becomes any tokenizer's ids, or trains a new tokenizer.

So every such tokenizer gets the same split, and a new one has never seen the validation text.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np

from .bulk import batches, count_pieces
from .config import BYTES_VOCAB_SIZE
from .cuts import SEPARATOR
from .shards import Shard, Span, read_spans
from .tokenizer import BYTE_ORDER, LETTERS, gpt2_spec
from .tokenizer_file import FileTokenizer

MOST_LEARNT = 1 << 26  # bytes of text that a tokenizer is trained on, in evenly spaced blocks
PART_WORDS = 128  # the library takes many times a text's size in memory while it splits it
_BYTES = np.array([*BYTE_ORDER, *SEPARATOR], np.uint8)
_LETTER_OF_BYTE = dict(zip(BYTE_ORDER, LETTERS, strict=True))


def as_text(blocks: Iterable[np.ndarray]) -> Iterator[bytes]:
    """From the ids of the vocabulary of 257."""
    return (_BYTES.take(block).tobytes() for block in blocks)


def train_tokenizer(text: Shard, spans: list[Span], vocab_size: int) -> FileTokenizer:
    """Byte-level BPE in GPT-2's form, with end-of-text last. A text with too few repeats gives fewer ids."""
    import tokenizers

    every = -(-sum(stop - start for start, stop in spans) // MOST_LEARNT)
    sample = (batch for n, batch in enumerate(batches(as_text(read_spans(text, spans)))) if n % every == 0)
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = tokenizers.pre_tokenizers.CharDelimiterSplit(" ")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size - 1, min_frequency=2, initial_alphabet=LETTERS, show_progress=False
    )
    library.train_from_iterator(map("".join, batched(_words(sample), PART_WORDS)), trainer)
    merges = json.loads(library.to_str())["model"]["merges"]
    return FileTokenizer(gpt2_spec([" ".join(pair) for pair in merges[: vocab_size - BYTES_VOCAB_SIZE]]), "trained")


def _words(text: Iterable[bytearray]) -> Iterator[str]:
    """The words of `text` in GPT-2's letters, each as often as it occurs and with a space after it.

    The trainer only counts them, and splits at spaces several times as fast as by GPT-2's pattern.
    """
    from tokenizers.pre_tokenizers import ByteLevel

    split, counts = ByteLevel(add_prefix_space=False).pre_tokenize_str, Counter[bytes]()
    for batch in text:
        counts.update(count_pieces(batch))
    for piece, count in counts.items():
        if len(piece) == 1:  # it has no pair to learn
            continue
        if piece.removeprefix(b" ").isalpha():
            spelt = piece.decode().translate(_LETTER_OF_BYTE) + " "
        else:
            spelt = "".join(f"{word} " for word, _ in split(piece.decode(errors="ignore")))
        for done in range(0, count, PART_WORDS):
            yield spelt * min(PART_WORDS, count - done)
