"""The tokens that are scored, and the text that they spell, by which runs with different tokenizers are compared."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np

from .config import DEFAULT_VAL_TOKENS, DataConfig, DataError
from .cuts import SEPARATOR, last_word_end
from .shards import MANIFEST, Shard
from .tokenizer import Tokenizer


def val_slice(shards: list[Shard], config: DataConfig, tokenizer: Tokenizer) -> np.ndarray:
    """The targets, after one token that is only read."""
    if config.val_bytes:
        return _by_bytes(shards, config, tokenizer, config.val_offset + config.val_bytes)
    found, skip = sum(shard.tokens for shard in shards), config.val_offset
    targets = config.val_tokens or max(1, min(DEFAULT_VAL_TOKENS, found - skip - 1))
    if skip + targets + 1 > found:
        fix = f"set data.val_tokens={found - skip - 1} or null" if found - skip > 1 else "lower data.val_offset"
        raise DataError(
            f"too little validation data: found {found:,} tokens, and {targets:,} targets from offset {skip:,} need "
            f"{skip + targets + 1:,}; {fix}, or give a larger data.val_source"
        )
    return read_range(shards, skip, targets + 1, config.vocab_size)


def spell(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Each token's bytes, with SEPARATOR for end-of-text, and less any space that the tokenizer put after that."""
    table = np.array(tokenizer.token_bytes, object)
    table[tokenizer.end_of_text] = SEPARATOR
    spelt = table[ids]
    if tokenizer.adds_space:
        for at in np.flatnonzero(ids[:-1] == tokenizer.end_of_text) + 1:
            spelt[at] = spelt[at].removeprefix(b" ")
    return spelt


def spelt_size(blocks: Iterable[np.ndarray], tokenizer: Tokenizer) -> int:
    """The bytes of text in the tokens of `blocks`."""
    return sum(sum(map(len, spell(ids, tokenizer))) - int((ids == tokenizer.end_of_text).sum()) for ids in blocks)


def text_facts(ids: np.ndarray, tokenizer: Tokenizer, scale: float) -> tuple[str, int]:
    """A fingerprint of the text of the targets `ids[1:]`, and its size."""
    text = b"".join(spell(ids, tokenizer)[1:].tolist())
    return hashlib.sha256(text).hexdigest()[:16], round(
        scale * (len(text) - int((ids[1:] == tokenizer.end_of_text).sum()))
    )


def byte_scale(shards: list[Shard]) -> float:
    """The bytes of validation text for each that its tokens spell: 1, unless the tokenizer changes the text."""
    paths = {shard.path.with_name(MANIFEST) for shard in shards}
    return sum(json.loads(p.read_bytes()).get("byte_scale", 1) if p.exists() else 1 for p in paths) / len(paths)


def _by_bytes(shards: list[Shard], config: DataConfig, tokenizer: Tokenizer, stop: int) -> np.ndarray:
    """Each end moves back to the end of a word, where tokenizers agree that a token ends."""
    ids = read_range(shards, 0, 2 * stop, config.vocab_size)
    spelt = spell(ids, tokenizer).tolist()
    text, ends = b"".join(spelt), np.cumsum(list(map(len, spelt)))
    edges = [last_word_end(text[:edge]) if edge < len(text) else len(text) for edge in (config.val_offset, stop)]
    first, last = np.searchsorted(ends, edges, "right").tolist()
    if last <= max(1, first):
        raise DataError(
            f"no word ends in bytes {config.val_offset:,} to {stop:,} of the validation text; "
            "raise data.val_bytes, or lower data.val_offset"
        )
    return ids[max(1, first) - 1 : last]


def read_range(shards: list[Shard], skip: int, wanted: int, vocab_size: int) -> np.ndarray:
    parts = [np.empty(0, shards[0].dtype)]
    for shard in shards:
        if wanted and skip < shard.tokens:
            parts.append(shard.read(skip, wanted))
            shard.check_ids(parts[-1], vocab_size)
            wanted -= len(parts[-1])
        skip = max(0, skip - shard.tokens)
    return np.concatenate(parts)
