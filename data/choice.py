"""Which tokenizer a config, a folder of shards or a run has."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .cache import cache_folder
from .config import FINEWEB, GPT2, GPT2_VOCAB_SIZE, HUB_PREFIX, TOKENIZER_FILE, DataConfig, DataError, as_list, is_local
from .shards import MANIFEST, Shard, holds_shards, split_of
from .sources import expand, given_shards
from .tokenizer import GPT2_REPO, Tokenizer
from .tokenizer_file import read_tokenizer

TRIED_TOKENS = 8192  # of a shard, to tell which tokenizer made it


def open_tokenizer(config: DataConfig) -> Tokenizer:
    return Tokenizer(config.vocab_size) if config.tokenizer == GPT2 else read_tokenizer(config.tokenizer)


def settled(config: DataConfig, insisted: Container[str] = ()) -> DataConfig:
    """`config` with the tokenizer that its shards carry, unless it names one, and with that tokenizer's size.

    The keys that are `insisted` on are not overruled.
    """
    name = config.tokenizer
    if name in (HUB_PREFIX + GPT2_REPO, HUB_PREFIX + GPT2):
        name, size = GPT2, GPT2_VOCAB_SIZE
    else:
        if name == GPT2 and "data.tokenizer" not in insisted:
            name = _carried(config) or GPT2
        size = config.vocab_size if name == GPT2 else read_tokenizer(name).vocab_size
    if size != config.vocab_size and "data.vocab_size" in insisted:
        raise DataError(
            f"{name} has {size} ids, not {config.vocab_size}; leave out data.vocab_size (--vocab-size for prepare)"
        )
    return replace(config, tokenizer=name, vocab_size=size)


def as_saved(config: DataConfig, folder: Path) -> DataConfig:
    """The `config` of a run or an export, with the copy of its tokenizer that its `folder` holds."""
    copy = (folder / TOKENIZER_FILE).absolute()
    return replace(config, tokenizer=str(copy)) if config.tokenizer != GPT2 and copy.exists() else config


def resumed_tokenizer(config: DataConfig, folder: Path) -> str:
    """The run's tokenizer by its first name, which other nodes and runs share, unless that has gone or changed."""
    saved = as_saved(config, folder)
    with suppress(DataError):
        if open_tokenizer(config).fingerprint == open_tokenizer(saved).fingerprint:
            return config.tokenizer
    return saved.tokenizer


def run_tokenizer(config: DataConfig, summary: Mapping[str, Any], folder: Path | None = None) -> Tokenizer:
    """The tokenizer of the run or the export in `folder`. If that is not known, one that refuses to be used."""
    if config.tokenizer != GPT2:
        return open_tokenizer(as_saved(config, folder) if folder else config)
    if folder and (folder / "merges.txt").exists():
        return Tokenizer.load(folder)
    try:
        sources = as_list(config.source) if config.weights else [config.source]
        shards = [shard for source in sources for shard in given_shards(source, "train", config) or []]
    except DataError:  # they have moved, so the run's own record must do
        doubt = "" if summary.get("tokenizer", GPT2) else f"{config.source} is not there to show its tokenizer"
    else:
        doubt = f"{path} was not made by GPT-2's" if (path := foreign(shards, config)) else ""
    advice = "only `eval` of the loss works without one, so for more, train with data.tokenizer set to theirs"
    return Tokenizer(config.vocab_size, doubt and f"this needs the run's tokenizer, and {doubt}; {advice}")


def foreign(shards: list[Shard], config: DataConfig) -> Path | None:
    """A shard that was taken for GPT-2's, if a trial of the first in each folder without a manifest finds another's."""
    if config.tokenizer != GPT2:
        return None
    tokenizer, firsts = Tokenizer(config.vocab_size), {s.path.parent: s for s in reversed(shards) if s.tokens}
    for folder, shard in firsts.items():
        known = (folder / MANIFEST).exists() or folder == cache_folder() / FINEWEB
        if not known and not tokenizer.made(shard.read(0, TRIED_TOKENS).tolist()):
            return shard.path
    return None


def _carried(config: DataConfig) -> str | None:
    for name in filter(is_local, as_list(config.source) + as_list(config.val_source)):
        with suppress(DataError):  # a source that is missing is reported once it is read
            for path in expand(name):
                folder = path.parent if split_of(path) else path
                if (folder / TOKENIZER_FILE).is_file() and holds_shards(folder):
                    return str(folder / TOKENIZER_FILE)
    return None
