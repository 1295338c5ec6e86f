"""Train one run, or resume an unfinished one.

speedrun train                                     the quickstart recipe
speedrun train smoke optim.hidden.use=soap         a recipe, with settings changed
speedrun train my.yaml data.source=corpus/         your config, on your text
speedrun train logs/RUN                            resume that run
"""

import os
from argparse import ArgumentParser, Namespace

from gpt_speedrun.configs.schema import load


def arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] [key=value ...]"
    parser.add_argument(
        "config", nargs="*", metavar="CONFIG", help="a YAML file, a recipe or a run folder; then settings"
    )


def run(args: Namespace) -> None:
    if "RANK" not in os.environ:  # ranks report a mistake together, once they have met
        load(args.config)  # before the slow import, so that a mistake is reported at once
    from gpt_speedrun.train_gpt import main

    raise SystemExit(main(args.config))
