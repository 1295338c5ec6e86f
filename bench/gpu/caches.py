"""Lets runs compile without leaving behind the choices that they made by timing."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt_speedrun.data.cache import cache_folder


@contextmanager
def throwaway_trials() -> Iterator[dict[str, str]]:
    """The environment of a run that has the user's text and tokenizer, but trials of its own."""
    with tempfile.TemporaryDirectory(prefix="speedrun-") as scratch:
        for entry in cache_folder().absolute().glob("*"):
            if entry.name != "trials":
                Path(scratch, entry.name).symlink_to(entry)
        yield {"SPEEDRUN_CACHE": scratch}


@contextmanager
def empty_compiler_caches() -> Iterator[dict[str, str]]:
    """The environment of a run on a machine that has never compiled."""
    with tempfile.TemporaryDirectory(prefix="speedrun-", ignore_cleanup_errors=True) as scratch:
        yield {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor", "TRITON_CACHE_DIR": f"{scratch}/triton"}


@contextmanager
def discarding_autotuning() -> Iterator[None]:
    """Delete the launch settings that inductor picks meanwhile. It keeps the compiled candidates, and picks again."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    def picks() -> set[Path]:
        return set(Path(cache_dir()).rglob("*.best_config"))

    before = picks()
    try:
        yield
    finally:
        for path in picks() - before:
            path.unlink(missing_ok=True)
