"""What `compare`, `race` and `sweep` share: their flags, and the way from a config to runs that can be launched."""

import shutil
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpt_speedrun.configs.schema import Config
from gpt_speedrun.harness.config_files import settings
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import user_path
from gpt_speedrun.harness.plan import Plan

if TYPE_CHECKING:
    from gpt_speedrun.harness.analysis.runner import Entry, Runner


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not least <= int(text) < 2**31:
            raise ArgumentTypeError(f"must be from {least} to {2**31 - 1}")
        return int(text)

    return whole_number


def level(text: str) -> float:
    if not 0 < float(text) < 0.5:
        raise ArgumentTypeError("must lie between 0 and 0.5, such as 0.05")
    return float(text)


def verdict_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--alpha", type=level, default=0.05, metavar="P", help="the significance level (default: 0.05)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def launch_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--first-seed", type=at_least(0), metavar="N", help="default: the config's seed")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder for everything (default: under logs/)")
    parser.add_argument("--ranks", type=at_least(1), metavar="N", help="processes of a run (default: one for each GPU)")
    parser.add_argument("--keep-checkpoints", action="store_true", help="of finished runs; by default they are deleted")
    verdict_arguments(parser)


def count_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0  # without the wait for torch
    import torch

    return torch.cuda.device_count()


@dataclass
class Launcher:
    """Makes entries of configs, and runs them on one frozen copy of the source."""

    args: Namespace
    source: Path
    ranks: int
    first: tuple[str, str] | None = None  # the first entry's name and validation fingerprint

    def entry(self, name: str, config: Config) -> "Entry":
        """Checks all that can be checked without a model, and prepares the data."""
        from importlib.metadata import version

        from gpt_speedrun.data import open_corpus
        from gpt_speedrun.harness.analysis.runner import Entry, digest, tell
        from gpt_speedrun.harness.run_folder import source_listing

        tokens = Plan(config.train, config.data.vocab_size, self.ranks).tokens(config.train.steps)
        corpus = open_corpus(config.data, config.train.seq_len, tokens, tell)
        other, validation = self.first = self.first or (name, corpus.val_fingerprint)
        if corpus.val_fingerprint != validation:
            raise UsageError(
                f"{name} and {other} validate on different tokens, so their losses cannot be ranked; "
                "give them the same data.val_source, data.vocab_size, data.val_tokens and data.val_offset"
            )
        context = [
            corpus.train_fingerprint,
            validation,
            digest(source_listing(self.source)),
            version("torch"),
            self.ranks,
        ]
        return Entry(name, settings(config) | {"run.dir": None}, str(context))

    def runner(self, kind: str, entries: Sequence["Entry"]) -> "Runner":
        """Unless --out is given, its folder is named by `entries`, so that the same command comes back to it."""
        from gpt_speedrun.harness.analysis.runner import Runner, digest, launch_trainer, tell

        folder = self.args.out or Path("logs", f"{kind}-{digest([entry.digest() for entry in entries])}")
        folder = user_path(folder)
        tell(f"{'Going on with the' if folder.exists() else 'Starting a'} {kind} in {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        return Runner(folder, partial(launch_trainer, self.source, self.ranks), self.args.keep_checkpoints)


@contextmanager
def launching(args: Namespace) -> Iterator[Launcher]:
    from gpt_speedrun.harness.analysis.runner import frozen_source, tell

    with frozen_source(Path(__file__).parents[1]) as source:
        try:
            yield Launcher(args, source, args.ranks or count_gpus() or 1)
        except KeyboardInterrupt:
            tell("Stopped. The same command goes on from here, unless a config, the data or the code has changed.")
            raise


def refuse_idle_keys(keys: Sequence[str], configs: Sequence[Config]) -> None:
    """Varying a setting of an optimizer that nothing uses would run the same config again and again."""
    values = [settings(config) for config in configs]
    for key in keys:
        section, _, optimizer = key.rpartition(".")[0].rpartition(".")
        if (switch := f"{section}.use") in values[0] and all(value[switch] != optimizer for value in values):
            raise UsageError(f"{key} has no effect while {switch}={values[0][switch]}; add {switch}={optimizer}")
