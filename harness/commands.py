"""Runs a package's modules as subcommands.

Each has a docstring, `arguments(parser)` and `run(args)`. One that hands its arguments on to another program has no
`arguments`, and its `run` gets them as typed.
"""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from .errors import UsageError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def dispatch(package: ModuleType, program: str, about: str | None, argv: Sequence[str]) -> None:
    """Run the command that `argv` names, importing no other, or list them all."""
    modules = {
        found.name.replace("_", "-"): f"{package.__name__}.{found.name}"
        for found in pkgutil.iter_modules(package.__path__)
        if not found.ispkg and not found.name.startswith("_")
    }
    if not argv or argv[0] in ("-h", "--help"):
        print(f"usage: {program} NAME [--help] ...\n\n{about}\n")
        for name, path in modules.items():
            print(f"  {name:<11}{str(importlib.import_module(path).__doc__).splitlines()[0]}")
        return
    if argv[0] not in modules:
        raise UsageError(f"`{program} {argv[0]}` does not exist; choose from {', '.join(modules)}")
    command = importlib.import_module(modules[argv[0]])
    if not hasattr(command, "arguments"):
        command.run(argv[1:])
        return
    parser = Parser(
        f"{program} {argv[0]}", description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.arguments(parser)
    command.run(parser.parse_intermixed_args(argv[1:]))
