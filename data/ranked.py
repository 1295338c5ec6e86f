"""Run a tokenizer.json in tiktoken, which is several times as fast, where that is sure to give the same ids."""

from typing import Any

import numpy as np

from .config import BYTES_VOCAB_SIZE
from .tokenizer import LETTERS, Tokenizer

# GPT-2's pattern, as it acts on the text between digits that have been set apart one by one.
LONE_DIGITS = r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+)|\s++(?=\p{N}|$)|\s+(?!\S)|\s"


class Ranked(Tokenizer):
    """A file's merges over GPT-2's bytes, numbered by rank. `ids` has the file's id for each, or -1 if it has none."""

    def __init__(self, merges: list[str], ids: np.ndarray, lone_digits: bool) -> None:
        super().__init__(BYTES_VOCAB_SIZE + len(merges))
        self._merges, self.ids, self.lone_digits = merges, ids, lone_digits
        if lone_digits:
            self.pattern = LONE_DIGITS


def ranked(spec: dict[str, Any], end_of_text: int) -> Ranked | None:
    """None unless `spec` is plain byte-level BPE on GPT-2's words, with or without single digits."""
    model, words = spec["model"], spec.get("pre_tokenizer") or {}
    *digits, words = words.get("pretokenizers") or [words]
    if not (
        model.get("type", "BPE") == "BPE"
        and words.get("type") == "ByteLevel"
        and words.get("use_regex", True)
        and words.get("add_prefix_space") is False
        and digits in ([], [{"type": "Digits", "individual_digits": True}])
        and not spec.get("normalizer")
        and not any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")))
        and all(token.get("special") for token in spec["added_tokens"])
    ):
        return None
    try:
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        spellings = [*LETTERS, *(merge.replace(" ", "") for merge in merges)]
        ranks = {spelling: rank for rank, spelling in enumerate(spellings)}
        parts = np.array([*map(ranks.__getitem__, " ".join(merges).split())], int).reshape(len(merges), 2)
        ids = np.array([*(model["vocab"].get(spelling, -1) for spelling in spellings), end_of_text], np.int32)
    except (LookupError, TypeError, ValueError, OverflowError):  # the library runs it, or says what is wrong with it
        return None
    whole = len(ranks) == len(spellings) and ids[256:].min() >= 0 and ids[parts].min(initial=0) >= 0
    if not whole or end_of_text in ids[:-1] or not _each_merge_is_reached(parts):
        return None
    return Ranked(merges, ids, bool(digits))


def _each_merge_is_reached(parts: np.ndarray) -> bool:
    """Whether each token's own bytes encode to it, as they do if the merges were learnt.

    tiktoken joins any two neighbours that spell a token, and the library only the pair that is listed. If this holds,
    no other pair ever meets. Each token's two parts are taken apart again, the newer first, and what then touches
    across their seam must not be a merge that would have come earlier.
    """
    size = 256 + len(parts)
    if (parts.max(axis=1, initial=0) >= np.arange(256, size)).any():
        return False
    keys = parts[:, 0] * size + parts[:, 1]
    order = keys.argsort()
    keys, (left, right) = keys[order], parts.T
    while (more := np.maximum(left, right) >= 256).any():
        left, right = left[more], right[more]
        newer, on_left = np.maximum(left, right), left > right
        left, right = np.where(on_left, parts[newer - 256, 1], left), np.where(on_left, right, parts[newer - 256, 0])
        seam = left * size + right
        at = np.searchsorted(keys, seam).clip(max=len(keys) - 1)
        if ((keys[at] == seam) & (256 + order[at] < newer + ~on_left)).any():  # of equal merges, the leftmost is first
            return False
    return True
