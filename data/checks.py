"""Refuse token files that are damaged, or are not what their names say."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .cache import remembered, stamp
from .config import DataError
from .shards import MANIFEST, TOKEN, Shard, open_shard, read_manifest, read_whole, split_of
from .tokenizer import Tokenizer

SAMPLES, SAMPLE_TOKENS = 256, 1 << 15
ZERO_RUN = 64  # tokens. The id 0 is "!", and what a broken copy is filled with
# NumPy, zip (which torch.save writes), gzip, zstd, xz and bzip2.
_OTHER_FORMATS = (b"\x93NUMPY", b"PK\3\4", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")


def check_shards(shards: list[Shard], tokenizer: Tokenizer) -> str:
    """Check shards against their manifest's digests, or else by samples. Returns the training digests known."""
    digest, proven = "", set[Path]()
    for folder in dict.fromkeys(shard.path.parent for shard in shards):
        names, digests = check_folder(folder, tokenizer)
        proven |= {folder / name for name in names if split_of(Path(name)) in digests}
        digest += digests.get("train", "")
    unproven = [shard for shard in shards if shard.path not in proven]
    for shard in unproven:
        _check_format(shard)
        check_zeros(shard, shard.read(max(0, shard.tokens - 2 * ZERO_RUN), 2 * ZERO_RUN))
    for shard, sample in samples(unproven):
        check_zeros(shard, sample)
    return digest


def check_folder(folder: Path, tokenizer: Tokenizer) -> tuple[list[str], dict[str, str]]:
    """`read_manifest`, with the shards held to their digests. Unchanged files are read only once."""
    names, digests = read_manifest(folder, tokenizer)
    for split, digest in digests.items():
        shards = [open_shard(folder / name) for name in names if split_of(Path(name)) == split]
        if _digest(shards) != digest[:24]:
            raise DataError(
                f"the {split} shards in {folder} are damaged: they are not the tokens that {MANIFEST} records; "
                "copy or prepare them again"
            )
    return names, digests


def samples(shards: list[Shard]) -> Iterator[tuple[Shard, np.ndarray]]:
    """Evenly spaced samples of each shard, about 16 MiB in all."""
    total = sum(shard.tokens for shard in shards)
    for shard in shards:
        for start in range(0, shard.tokens, max(SAMPLE_TOKENS, -(-total // SAMPLES))):
            yield shard, shard.read(start, SAMPLE_TOKENS)


def check_zeros(shard: Shard, ids: np.ndarray) -> None:
    if not ids[: len(ids) // ZERO_RUN * ZERO_RUN].reshape(-1, ZERO_RUN).any(axis=1).all():
        raise DataError(f"{shard.path} is damaged: it has a long run of zeros, as after a broken copy; copy it again")


def _check_format(shard: Shard) -> None:
    """nanoGPT's files have no header, so any file would pass for one."""
    ids = shard.read(0, SAMPLE_TOKENS)
    if len(ids) < ZERO_RUN or shard.dtype != TOKEN:
        return
    if not ids[1::2].any() and ids.any():
        fault = "its ids are wider than 16 bits"
    elif ids.tobytes().startswith(_OTHER_FORMATS):
        fault = "it is an archive or a NumPy file"
    elif not re.search(rb"[\x00-\x08\x0e-\x1a]", ids.tobytes()):
        fault = "it is text"
    else:
        return
    raise DataError(f"{shard.path} does not hold uint16 tokens: {fault}; make shards with `speedrun prepare`")


def _digest(shards: list[Shard]) -> str:
    def compute() -> str:
        digest = hashlib.sha256()
        for block in read_whole(shards):
            digest.update(block.data)
        return digest.hexdigest()

    return remembered([stamp(shard.path) for shard in shards], compute)
