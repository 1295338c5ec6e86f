"""Makes this checkout importable as `gpt_speedrun`, the package that the wheel installs it under."""

from pathlib import Path

__path__ = [str(Path(__file__).parent)]
