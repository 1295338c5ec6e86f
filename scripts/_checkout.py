"""For the commands whose code is in bench/, which the wheel leaves out."""

from pathlib import Path

from gpt_speedrun.harness.errors import UsageError

ROOT = Path(__file__).parents[1]


def require_checkout(command: str) -> None:
    if not (ROOT / "bench").is_dir():
        raise UsageError(f"`speedrun {command}` needs a checkout of the repository; run ./speedrun {command} there")
