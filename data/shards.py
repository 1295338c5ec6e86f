"""Shard files: 256 little-endian int32 (magic, version, token count, zeros), then the tokens as uint16.

llm.c's shards for larger vocabularies have another magic and version, and uint32 tokens. nanoGPT's train.bin and
val.bin are uint16 with no header. A folder that `prepare` wrote also has a manifest, which says which tokenizer made
the shards and which shards there are.
"""

import json
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from .config import GPT2, TOKENIZER_FILE, DataError
from .tokenizer import Tokenizer

HEADER = struct.Struct("<3i1012x")
TOKEN, WIDE_TOKEN = np.dtype("<u2"), np.dtype("<u4")
MAGIC_AND_VERSION: dict[np.dtype, tuple[int, int]] = {TOKEN: (20240520, 1), WIDE_TOKEN: (20240801, 7)}
SHARD_TOKENS = 10**8
HEADERLESS = ("train.bin", "val.bin")
MANIFEST = "shards.json"
GPT2_FORMAT, MANIFEST_FORMAT = 1, 2  # a release that knows only GPT-2's tokenizer must refuse another's shards
BLOCK_TOKENS = 1 << 21

Span = tuple[int, int]


@dataclass(frozen=True)
class Shard:
    path: Path
    tokens: int
    header_bytes: int
    dtype: np.dtype = TOKEN

    def read(self, start: int, count: int) -> np.ndarray:
        """Up to `count` tokens from `start` on."""
        count = min(count, self.tokens - start)
        return np.fromfile(self.path, self.dtype, count, offset=self.header_bytes + self.dtype.itemsize * start)

    def part(self, start: int, stop: int) -> "Shard":
        return replace(self, tokens=stop - start, header_bytes=self.header_bytes + self.dtype.itemsize * start)

    def map(self) -> np.ndarray:
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.header_bytes, (self.tokens,)))
        except (OSError, ValueError) as error:
            raise DataError(f"cannot map {self.path}, which may have changed since the run began: {error}") from None

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        if ids.size and ids.max() >= vocab_size:
            raise DataError(
                f"{self.path} holds the id {ids.max()}, outside data.vocab_size={vocab_size}; "
                "set that (50257 for GPT-2) or data.tokenizer as the shards were made, or prepare the text again"
            )


def token_type(vocab_size: int) -> np.dtype:
    return TOKEN if vocab_size <= 1 << 16 else WIDE_TOKEN


def read_spans(tokens: Shard, spans: Iterable[Span]) -> Iterator[np.ndarray]:
    for start, stop in spans:
        for position in range(start, stop, BLOCK_TOKENS):
            yield tokens.read(position, min(BLOCK_TOKENS, stop - position))


def read_whole(shards: Iterable[Shard]) -> Iterator[np.ndarray]:
    return (block for shard in shards for block in read_spans(shard, [(0, shard.tokens)]))


def open_shard(path: Path) -> Shard:
    """Check a shard against its header, without reading its tokens."""
    try:
        with path.open("rb") as file:
            head, size = file.read(HEADER.size), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    kinds = {struct.pack("<i", magic): (dtype, version) for dtype, (magic, version) in MAGIC_AND_VERSION.items()}
    if head[:4] not in kinds:
        if path.name.lower() not in HEADERLESS:
            raise DataError(
                f"{path} is not a shard: it lacks the speedrun's header; make shards with `speedrun prepare`"
            )
        if size % TOKEN.itemsize:
            raise DataError(f"{path} is truncated: {size:,} bytes are no whole number of uint16 tokens; copy it again")
        return Shard(path, size // TOKEN.itemsize, 0)
    if len(head) < HEADER.size:
        raise DataError(f"{path} is truncated inside its header; copy or prepare it again")
    (_, version, tokens), (dtype, known) = HEADER.unpack(head), kinds[head[:4]]
    if version != known:
        raise DataError(f"{path} is a shard of version {version}; only version {known}, of {dtype} tokens, is read")
    if size != HEADER.size + dtype.itemsize * tokens:
        raise DataError(
            f"{path} is truncated or damaged: its header promises {tokens:,} tokens and it holds "
            f"{(size - HEADER.size) // dtype.itemsize:,}; copy or prepare it again"
        )
    return Shard(path, tokens, HEADER.size, dtype)


def write_shards(folder: Path, split: str, blocks: Iterable[np.ndarray], dtype: np.dtype = TOKEN) -> list[Shard]:
    """Write the tokens of `blocks` to as many shards as they fill."""
    shards = []
    for index, parts in groupby(_by_shard(blocks, dtype), lambda part: part[0]):
        path = folder / f"text_{split}_{index:06d}.bin"
        with path.open("wb") as file:
            file.seek(HEADER.size)
            tokens = sum(file.write(part.data) for _, part in parts) // dtype.itemsize
            file.seek(0)
            file.write(HEADER.pack(*MAGIC_AND_VERSION[dtype], tokens))
            file.flush()
            os.fsync(file.fileno())
        shards.append(Shard(path, tokens, HEADER.size, dtype))
    return shards


def _by_shard(blocks: Iterable[np.ndarray], dtype: np.dtype) -> Iterator[tuple[int, np.ndarray]]:
    written, most = 0, np.iinfo(dtype).max
    for block in blocks:
        if block.dtype != dtype and block.size and not 0 <= block.min() <= block.max() <= most:
            raise DataError(f"ids {block.min()} to {block.max()} do not fit a shard, which holds 0 to {most}")
        while len(block):
            index, filled = divmod(written, SHARD_TOKENS)
            part, block = block[: SHARD_TOKENS - filled], block[SHARD_TOKENS - filled :]
            written += len(part)
            yield index, np.ascontiguousarray(part, dtype)


def split_of(path: Path) -> str | None:
    """Which split a file's name says that it is a shard of."""
    names = (split for split in ("val", "train") if f"_{split}_" in path.stem.lower() or path.stem.lower() == split)
    return next(names, None) if path.suffix.lower() == ".bin" and not path.name.startswith(".") else None


def holds_shards(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(map(split_of, folder.glob("*.[bB][iI][nN]")))


def shard_paths(folder: Path, split: str) -> list[Path]:
    """The shards of one split in `folder`, in name order."""
    return sorted(path for path in folder.iterdir() if split_of(path) == split)


def write_manifest(
    folder: Path, vocab_size: int, shards: list[Shard], digests: dict[str, str], **tokenizer: Any
) -> None:
    """`tokenizer` describes one that is not GPT-2's."""
    manifest = {
        "format": MANIFEST_FORMAT if tokenizer else GPT2_FORMAT,
        **tokenizer,
        "vocab_size": vocab_size,
        **{f"{split}_digest": digest for split, digest in digests.items()},
        "shards": {shard.path.name: shard.tokens for shard in shards},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Path, tokenizer: Tokenizer) -> tuple[list[str], dict[str, str]]:
    """The shards' names and their digests by split, if recorded. Refuses another tokenizer, or an incomplete set."""
    if (folder / "meta.pkl").exists():
        raise DataError(
            f"{folder} has a meta.pkl, so its ids are nanoGPT's characters and not this tokenizer's; "
            "set data.source to the text itself, with data.vocab_size=257 for bytes"
        )
    path, vocab_size = folder / MANIFEST, tokenizer.vocab_size
    if not path.exists():
        return [], {}
    try:
        manifest = json.loads(path.read_bytes())
        version, made_with, names = manifest["format"], manifest["vocab_size"], list(manifest["shards"])
        splits = ("train", "val") if "val_digest" in manifest else ("train",)  # earlier releases wrote only one
        digests = {split: str(manifest[f"{split}_digest"]) for split in splits}
        missing = [name for name in names if not (folder / name).is_file()]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise DataError(f"{path} is damaged; prepare the text again") from None
    if version not in (GPT2_FORMAT, MANIFEST_FORMAT):
        raise DataError(
            f"{path} has format {version!r} and this release reads up to {MANIFEST_FORMAT}; prepare the text again"
        )
    if (theirs := manifest.get("tokenizer", GPT2)) != tokenizer.fingerprint:
        fix = f"set data.tokenizer={GPT2}" if theirs == GPT2 else f"set it to the {TOKENIZER_FILE} that came with them"
        raise DataError(
            f"the shards in {folder} were not made by data.tokenizer={tokenizer.name}; {fix}, or prepare the text again"
        )
    if made_with != vocab_size:
        raise DataError(
            f"the shards in {folder} have {made_with!r} ids and data.vocab_size is {vocab_size}; "
            f"set data.vocab_size={made_with!r}, or prepare the text again"
        )
    if missing:
        raise DataError(f"{folder} is incomplete: {missing[0]} is missing; copy or prepare it again")
    return names, digests
