"""What a run shows as it goes: a progress bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from .errors import discard_output

LINE_EVERY = 10.0  # seconds between plain lines when no validation comes


def say(text: str) -> None:
    """Print a line from rank 0, above the bar if there is one. A closed pipe or terminal does not end the run."""
    if os.environ.get("RANK", "0") == "0":
        encoding = sys.stdout.encoding or "utf-8"
        try:
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except OSError:
            discard_output()


def warn(text: str) -> None:
    """Print a line that is no part of a command's result."""
    print(text, file=sys.stderr)


class Progress:
    def __init__(self, done: int, steps: int) -> None:
        layout = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"
        self.bar = tqdm(initial=done, total=steps, bar_format=layout, disable=None, leave=False, dynamic_ncols=True)
        self.steps, self.last_line = steps, time.monotonic()

    def show(self, row: Mapping[str, Any], line: str | None) -> None:
        """`line` is printed in any case. It is the step's validation line, if it has one."""
        if row.get("train_loss") is not None:
            state = f"loss {row['train_loss']:.4f}, {row['tokens'] / row['train_seconds']:,.0f} tokens/s"
            if not self.bar.disable:
                self.bar.set_postfix_str(state, refresh=False)
                self.bar.update(row["step"] - self.bar.n)
            elif time.monotonic() - self.last_line > LINE_EVERY:
                line = line or f"step {row['step']}/{self.steps}, {state}"
        if line:
            say(line)
            self.last_line = time.monotonic()

    def close(self) -> None:
        self.bar.close()
