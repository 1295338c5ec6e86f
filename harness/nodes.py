"""What each node reads from its own disk. Only rank 0's needs the run folder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .config_files import settings
from .errors import UsageError
from .ranks import Ranks
from .run_folder import CONFIG, summary_if_any

# Only rank 0 uses the first two. Data may lie anywhere: its fingerprints say whether it is the same.
LOCAL_KEYS = (
    "run.",
    "wandb.",
    "train.micro_tokens",
    "data.source",
    "data.val_source",
    "data.tokenizer",
    "train.init_from",
)


def common_config(ranks: Ranks, load: Callable[[Sequence[str]], Any], arguments: Sequence[str]) -> Any:
    """This rank's config, which must be rank 0's. A command that names a run folder reads it on rank 0 alone."""
    resuming = ranks.share(arguments if arguments and Path(arguments[0], CONFIG).is_file() else None)
    config = None if ranks.rank and arguments == resuming else load(arguments)  # which may prepare text
    if resuming:
        first = ranks.share(config)
        config = config or first
    ranks.agree({key: value for key, value in settings(config).items() if not key.startswith(LOCAL_KEYS)})
    return config


def common_summary(ranks: Ranks, folder: str | None) -> dict[str, Any]:
    """The summary of the run that rank 0 will resume, if there is one."""
    here = summary_if_any(folder)
    if not (summary := ranks.share(here)) and here:
        raise UsageError(f"the run {folder} is not on rank 0's node; copy it there, or give its node --node_rank 0")
    return summary
