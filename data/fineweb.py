"""Download the speedrun's FineWeb shards, and only those that a run reads."""

__lazy_modules__ = ["huggingface_hub"]

import tempfile
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub

from .cache import Say, cache_folder, locked
from .config import FINEWEB, GPT2, GPT2_VOCAB_SIZE, DataConfig, DataError
from .shards import Shard, open_shard

REPO = "kjj0/fineweb10B-gpt2"
TRAIN_SHARDS = 103


def fineweb_shards(split: str, config: DataConfig, seq_len: int, train_tokens: int, say: Say) -> list[Shard]:
    if config.tokenizer != GPT2:
        raise DataError(f"{FINEWEB} is in GPT-2's ids; for another tokenizer, name the text: hf:HuggingFaceFW/fineweb")
    if (vocab_size := config.vocab_size) != GPT2_VOCAB_SIZE:
        raise DataError(f"{FINEWEB} has all of GPT-2's ids; set data.vocab_size={GPT2_VOCAB_SIZE}, not {vocab_size}")
    if split == "val":
        return [_fetch("fineweb_val_000000.bin", say)]
    shards: list[Shard] = []
    while not shards or (train_tokens > 0 and len(shards) < TRAIN_SHARDS):
        shards.append(_fetch(f"fineweb_train_{len(shards) + 1:06d}.bin", say))
        train_tokens -= (shards[-1].tokens - 1) // seq_len * seq_len
    return shards


def _fetch(name: str, say: Say) -> Shard:
    path = cache_folder() / FINEWEB / name
    with suppress(DataError):
        return open_shard(path)
    with locked(path.parent):
        with suppress(DataError):
            return open_shard(path)  # another rank fetched it meanwhile
        say(f"downloading {name} to {path.parent}")
        path.parent.mkdir(exist_ok=True)
        # In a folder of its own, since a node that the lock does not reach may be fetching the same shard.
        with tempfile.TemporaryDirectory(prefix=".download-", dir=path.parent) as scratch:
            _download(path, scratch).replace(path)
    return open_shard(path)


def _download(path: Path, scratch: str) -> Path:
    """The client shows progress, and resumes a broken transfer."""
    try:
        return Path(hub.hf_hub_download(REPO, path.name, repo_type="dataset", local_dir=scratch))
    except Exception as error:  # the client's own errors and its HTTP library's share no narrower base
        raise DataError(
            f"cannot download {path.name} ({type(error).__name__}); run the same command again, or copy it from the "
            f"Hugging Face dataset {REPO} to {path.parent}"
        ) from None
