"""Places where a text can be cut without changing its tokens. Each rule gives their offsets, with 0 and the length."""

from collections.abc import Callable

import numpy as np

SEPARATOR = b"\xff"  # stands before each document in a stream of UTF-8, where this byte cannot otherwise occur

Cut = Callable[[bytearray], np.ndarray]


def around_documents(text: bytearray) -> np.ndarray:
    byte = np.frombuffer(text, np.uint8)
    return _offsets(np.zeros(len(byte) + 1, bool), byte)


def around_words(text: bytearray) -> np.ndarray:
    """Where GPT-2's pattern starts a token whatever comes before and after."""
    byte = np.frombuffer(text, np.uint8)
    letter = ((byte | 32) - np.uint8(97)) < 26
    blank = (byte == 32) | (byte == 10)
    # Bytes C2 and E1 to E3 begin, among others, every whitespace character outside ASCII.
    visible = (byte > 32) & (byte != 0xC2) & ((byte - np.uint8(0xE1)) > 2) & (byte != SEPARATOR[0])

    starts = np.ones(len(byte) + 1, bool)
    starts[1:-1] = letter[:-1] & ~letter[1:] & (byte[1:] < 128)  # after a word
    starts[:-2] |= blank[:-1] & visible[1:]  # before the last blank of a run, which GPT-2 parts from the others
    return _offsets(starts, byte)


def _offsets(starts: np.ndarray, byte: np.ndarray) -> np.ndarray:
    separator = byte == SEPARATOR[0]
    starts[:-1] |= separator
    starts[1:] |= separator
    starts[[0, -1]] = True
    return np.flatnonzero(starts)
