"""List the config keys, with their meanings and their values in a config."""

from argparse import ArgumentParser, Namespace

from gpt_speedrun.configs.schema import Config, load
from gpt_speedrun.harness.reference import entries, markdown


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", nargs="*", metavar="CONFIG", help="a YAML file or a recipe; then key=value settings")
    parser.add_argument("--markdown", action="store_true", help="print the schema's defaults as a Markdown table")


def run(args: Namespace) -> None:
    if args.markdown:
        print(markdown(Config()))
    else:
        print(
            "\n".join(
                f"{f'{key}={value}':<48}  # {meaning}" for key, value, meaning in entries(load(args.config, fit=False))
            )
        )
