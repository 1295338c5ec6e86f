"""Train a GPT to a target validation loss, change something, and see which run gets there sooner."""

import sys

from gpt_speedrun import scripts
from gpt_speedrun.configs.schema import MISTAKES
from gpt_speedrun.harness.collector import skip_last_collection
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.harness.errors import one_line_exit


def main() -> None:
    skip_last_collection()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with one_line_exit(*MISTAKES):
        dispatch(scripts, "speedrun", __doc__, sys.argv[1:])


if __name__ == "__main__":
    main()
