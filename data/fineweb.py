"""Download the speedrun's FineWeb shards, and only those that a run reads."""

from contextlib import suppress
from pathlib import Path

from .cache import Say, cache_folder, locked
from .config import FINEWEB, GPT2_VOCAB_SIZE, DataError
from .shards import Shard, open_shard

REPO = "kjj0/fineweb10B-gpt2"
TRAIN_SHARDS = 103


def fineweb_shards(split: str, vocab_size: int, seq_len: int, train_tokens: int, say: Say) -> list[Shard]:
    if vocab_size != GPT2_VOCAB_SIZE:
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
        for leftover in [path, *path.parent.rglob("*.incomplete")]:
            leftover.unlink(missing_ok=True)
        _download(path)
    return open_shard(path)


def _download(path: Path) -> None:
    """The client shows progress, resumes a broken transfer, and names the file only once it is whole."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(REPO, path.name, repo_type="dataset", local_dir=path.parent)
    except Exception as error:  # the client's own errors and its HTTP library's share no narrower base
        raise DataError(
            f"cannot download {path.name} ({type(error).__name__}); run the same command again, or copy it from the "
            f"Hugging Face dataset {REPO} to {path.parent}"
        ) from None
