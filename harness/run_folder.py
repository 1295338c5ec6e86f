"""The run folder: claiming it, the files in it, and rewinding them to a checkpoint. Only rank 0 writes here."""

import json
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .errors import UsageError
from .files import sync, user_path, write_text
from .source import ARCHIVE

FORMAT = 1
CONFIG, METRICS, SUMMARY, LOG = "config.yaml", "metrics.jsonl", "summary.json", "log.txt"
WEIGHTS = "model.safetensors"  # what an export holds beside its config
# These do not change what is computed, beyond rounding, so a resumed run may set them anew.
FREE_KEYS = (
    "run.",
    "wandb.",
    "train.micro_tokens",
    "train.save_every",
    "train.keep_checkpoints",
    "train.compile",  # and train.compile_blocks
    "train.graphs",
    "train.plain",
    "model.attention=",  # and not model.attention_scale
    "data.source",  # data may move: its fingerprints say whether it is the same
    "data.val_source",
    "data.tokenizer",
)
THEN = ", then "  # in the summary, between the values of a fact that changed on a resume
MIXED = "mixed, ending on "  # before the device of a run that was resumed on another
RULE, DIVERGED = "=" * 100, "diverged at step "  # lines of the log
STEP_LINE = re.compile(r"step:(\d+)/\d+ ")


def followed_by(history: str | None, now: str) -> str:
    """A fact's values over a run's resumes, ending with `now`."""
    if not history:
        return now
    return history if history.rpartition(THEN)[2] == now else f"{history}{THEN}{now}"


def new_folder_name() -> Path:
    return Path("logs", f"{time.strftime('%Y-%m-%d_%H%M%S')}_{secrets.token_hex(2)}")


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        version, _ = int(summary["format"]), summary["status"]
    except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError):
        raise UsageError(f"{folder} is not a run folder: it has no valid {SUMMARY}") from None
    if version > FORMAT:
        raise UsageError(f"{folder} has format {version}, and this release reads up to {FORMAT}; upgrade gpt-speedrun")
    return summary


def summary_if_any(folder: str | Path | None) -> dict[str, Any]:
    return read_summary(user_path(folder)) if folder and (user_path(folder) / SUMMARY).exists() else {}


def whole_lines(path: Path) -> list[str]:
    """A file's lines, less a last one that a crash cut short."""
    return path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if path.exists() else []


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    try:
        return json.loads(f"[{','.join(whole_lines(folder / METRICS))}]")
    except ValueError:
        raise UsageError(f"{folder / METRICS} is damaged: each line must be one JSON object") from None


class RunFolder:
    """A folder held by this process until it ends. `previous` is the summary that an earlier process left, if any."""

    def __init__(self, path: Path) -> None:
        self.path, self.previous = path, None
        if path.is_file():
            raise UsageError(f"run.dir={path} is a file; name a new folder")
        if not (path / SUMMARY).exists():
            for name in (CONFIG, METRICS, LOG, ARCHIVE, "checkpoints"):
                if (path / name).exists():
                    raise UsageError(f"{path} is not a run folder and has a {name} of its own; choose a new run.dir")
        path.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(path / ".lock")
        try:
            self.lock.acquire(blocking=False)
        except Timeout:
            raise UsageError(f"{path} is in use by another process; wait for it, or choose a new run.dir") from None
        if (path / SUMMARY).exists():
            self.previous = read_summary(path)

    def refuse_other_run(self, saved: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
        """Refuse unless the folder's settings and those asked for, both by dotted key, describe one run."""
        for key in {**saved, **asked}:
            then, now = saved.get(key, "(unset)"), asked.get(key, "(unset)")
            if then != now and not f"{key}=".startswith(FREE_KEYS):
                raise UsageError(f"{self.path} holds a run with {key}={then}, not {now}; choose a new run.dir")

    def refuse_other_data(self, facts: Mapping[str, Any]) -> None:
        if self.previous and any(
            self.previous.get(key) != facts[key] for key in ("train_fingerprint", "val_fingerprint")
        ):
            raise UsageError(f"the data has changed since {self.path} began; restore it, or choose a new run.dir")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_text(self.path / SUMMARY, json.dumps({"format": FORMAT, **summary}, indent=2, allow_nan=False) + "\n")

    def begin(self, config_yaml: str, header: str, step: int) -> list[dict[str, Any]]:
        """Open the logs, dropping what they hold past `step` (all, if that is 0). Returns the metrics that remain."""
        for leftover in [*self.path.glob("checkpoints/.tmp*"), *self.path.glob("checkpoints/*.partial")]:
            leftover.unlink()  # of a save that was killed
        rows, log = [], ""
        if step:
            rows = [row for row in read_metrics(self.path) if row["step"] <= step]
            lines = whole_lines(self.path / LOG)
            log = "".join(f"{line}\n" for line in lines if not (at := STEP_LINE.match(line)) or int(at[1]) <= step)
        write_text(self.path / CONFIG, config_yaml)
        write_text(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows))
        write_text(self.path / LOG, log if header in log else log + header)  # the source may have changed meanwhile
        self.metrics, self.log = (
            (self.path / name).open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
            for name in (METRICS, LOG)
        )
        return rows

    def sync(self) -> None:
        for name in (METRICS, LOG):
            sync(self.path / name)

    def close(self) -> None:
        self.metrics.close()
        self.log.close()
        self.lock.release()
