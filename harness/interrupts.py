"""Lets a run choose the step on which Ctrl-C, SIGTERM or a closed terminal stops it."""

import signal
from types import FrameType


class Interrupts:
    """While entered, `received` holds the number of a signal to stop, or 0, and the signal does nothing else."""

    def __enter__(self) -> "Interrupts":
        self.received = 0
        hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # not under nohup
        self.before = {number: signal.signal(number, self.note) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}
        return self

    def note(self, number: int, frame: FrameType | None) -> None:
        self.received = number

    def __exit__(self, *error: object) -> None:
        for number, handler in self.before.items():
            signal.signal(number, handler)
