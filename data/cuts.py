"""Places where a text can be cut without changing its tokens. A `Cut` gives their offsets, with 0 and the length."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

Cut = Callable[[bytearray], np.ndarray]

SEPARATOR = b"\xff"  # stands before each document in a stream of UTF-8, where this byte cannot otherwise occur
# Text up to the last place where a document begins, or where a word or number meets whitespace or punctuation.
_UP_TO_LAST_WORD_END = re.compile(r".*(?:[^\W_](?=[\s!-/:-@、。，])|.(?=\udcff))", re.DOTALL)


def before_documents(text: bytearray) -> np.ndarray:
    return _offsets(np.frombuffer(text, np.uint8)[1:] == SEPARATOR[0])


def before_spaces(text: bytearray) -> np.ndarray:
    """Before each document and each lone space."""
    byte = np.frombuffer(text, np.uint8)
    return _offsets((byte[1:] == SEPARATOR[0]) | _lone_spaces(byte))


def before_punctuation(text: bytearray) -> np.ndarray:
    """Those, and in ASCII: where a word meets a line end or a sign but an apostrophe, and after a lone line end."""
    byte = np.frombuffer(text, np.uint8)
    letter, line_end, visible = _is_letter(byte), byte == 10, (byte - np.uint8(33)) < 94
    sign = visible & ~letter & ((byte - np.uint8(48)) > 9) & (byte != ord("'"))
    starts = (byte[1:] == SEPARATOR[0]) | _lone_spaces(byte) | (letter[:-1] & (sign | line_end)[1:])
    starts[1:] |= visible[:-2] & line_end[1:-1] & letter[2:]
    return _offsets(starts)


def around_words(text: bytearray, lone_digits: bool = False) -> np.ndarray:
    """Where GPT-2's pattern starts a token whatever comes before and after, and around each separator."""
    byte = np.frombuffer(text, np.uint8)
    letter, separator = _is_letter(byte), byte == SEPARATOR[0]
    blank = (byte == 32) | (byte == 10)
    starts = letter[:-1] & ~letter[1:] & (byte[1:] < 128)  # after a word
    if lone_digits:  # a run of blanks before a digit stays whole
        blank[:-1] &= ((byte[1:] - np.uint8(48)) > 9) & (byte[1:] < 128)
    starts[:-1] |= blank[1:-1] & ~_may_be_blank(byte[2:])  # before a run's last blank, which GPT-2 parts from the rest
    return _offsets(starts | separator[:-1] | separator[1:])


def last_word_end(text: bytes | bytearray) -> int:
    """0 if there is none."""
    for start in (max(0, len(text) - 4096), 0):
        if found := _UP_TO_LAST_WORD_END.match(text[start:].decode(errors="surrogateescape")):
            return start + len(found[0].encode(errors="surrogateescape"))
    return 0


def last_pause(text: bytearray) -> int:
    """The safest place for a tokenizer of any kind: before a document, or else a space, or else at a word's end."""
    return max(0, text.rfind(SEPARATOR)) or int(before_spaces(text)[-2]) or last_word_end(text)


def slices(data: bytes, offsets: Iterable[int]) -> list[bytes]:
    return [data[start:stop] for start, stop in pairwise(offsets)]


def _lone_spaces(byte: np.ndarray) -> np.ndarray:
    """Which bytes but the first are a space between two characters that no normalizer makes blank."""
    odd = _may_be_blank(byte) | (byte == 127) | (byte == 0xEF)  # EF begins the byte-order mark
    lone = np.zeros(len(byte) - 1, bool)
    lone[:-1] = (byte[1:-1] == 32) & ~odd[:-2] & ~odd[2:]
    lone[1:] &= byte[:-2] != 0xC2
    lone[2:] &= ~odd[:-3] | (byte[:-3] < 0xE0)
    return lone


def _is_letter(byte: np.ndarray) -> np.ndarray:
    return ((byte | 32) - np.uint8(97)) < 26


def _may_be_blank(byte: np.ndarray) -> np.ndarray:
    """Bytes C2 and E1 to E3 begin, among others, every whitespace character outside ASCII."""
    return (byte <= 32) | (byte == 0xC2) | ((byte - np.uint8(0xE1)) <= 2) | (byte == SEPARATOR[0])


def _offsets(starts: np.ndarray) -> np.ndarray:
    """From whether a piece starts at each byte but the first."""
    return np.flatnonzero(np.concatenate([[True], starts, [True]]))
