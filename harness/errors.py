"""How a user's mistake ends a command."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """A mistake in a command or a config. The message is one line: the cause, and what would work."""


def report(cause: object) -> None:
    sys.stderr.write(f"error: {' '.join(str(cause).splitlines())}\n")


def discard_output() -> None:
    """For when nothing reads standard output any more."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def one_line_exit(*mistakes: type[Exception]) -> Iterator[None]:
    """Turn any of `mistakes` into one line on stderr and exit status 2, and Ctrl-C into a quiet exit."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except BrokenPipeError:  # as after `| head`
        discard_output()
        raise SystemExit(128 + signal.SIGPIPE) from None
    except ModuleNotFoundError as error:
        report(f"this needs the Python package {error.name}; install requirements.txt")
        raise SystemExit(2) from None
    except mistakes as error:
        report(error)
        raise SystemExit(2) from None
