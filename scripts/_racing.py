"""What `compare`, `race` and `sweep` share: their flags, and the way from a config to runs that can be launched."""

__lazy_modules__ = [
    "importlib.metadata",
    "torch",
    "gpt_speedrun.data",
    "gpt_speedrun.harness.analysis.revisions",
    "gpt_speedrun.harness.analysis.runner",
]

import shutil
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from gpt_speedrun.configs.schema import Config
from gpt_speedrun.data import open_corpus
from gpt_speedrun.harness.analysis.revisions import frozen_source
from gpt_speedrun.harness.analysis.runner import Entry, Runner, digest, launch_trainer, tell
from gpt_speedrun.harness.config_files import build, settings
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import user_path
from gpt_speedrun.harness.plan import Plan
from gpt_speedrun.harness.source import ROOT, Source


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

    return torch.cuda.device_count()


@dataclass
class Launcher:
    """Makes entries of configs, and runs them on one frozen copy of the source."""

    args: Namespace
    source: Path
    ranks: int
    first: tuple[str, str] | None = None  # the first entry's name and validation fingerprint

    def entry(self, name: str, config: Config, source: Path | None = None) -> Entry:
        """Checks all that can be checked without a model, and prepares the data."""

        tokens = Plan(config.train, config.data.vocab_size, self.ranks).tokens(config.train.steps)
        corpus = open_corpus(config.data, config.train.seq_len, tokens, tell)
        other, validation = self.first = self.first or (name, corpus.val_fingerprint)
        if corpus.val_fingerprint != validation:
            raise UsageError(
                f"{name} and {other} validate on different tokens, so their losses cannot be ranked; "
                "give them the same data.val_source, data.vocab_size, data.val_tokens and data.val_offset"
            )
        source = source or self.source
        context = [corpus.train_fingerprint, validation, Source(source).fingerprint(), version("torch"), self.ranks]
        return Entry(name, settings(config) | {"run.dir": None}, str(context), source)

    def entry_in(self, source: Path, name: str, values: Mapping[str, Any]) -> Entry:
        """The same for another copy of the source, and settings that its code made. This code checks their data."""
        known = settings(Config())
        shared = {key: value for key, value in values.items() if key in known and key.startswith(("data.", "train."))}
        entry = self.entry(name, build(Config, shared), source)
        return replace(entry, settings={**values, "run.dir": None}, launch=partial(launch_trainer, source, self.ranks))

    def runner(self, kind: str, entries: Sequence[Entry]) -> Runner:
        """Unless --out is given, its folder is named by `entries`, so that the same command comes back to it."""

        folder = self.args.out or Path("logs", f"{kind}-{digest([entry.digest() for entry in entries])}")
        folder = user_path(folder)
        tell(f"{'Going on with the' if folder.exists() else 'Starting a'} {kind} in {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        return Runner(folder, partial(launch_trainer, self.source, self.ranks), self.args.keep_checkpoints)


@contextmanager
def launching(args: Namespace) -> Iterator[Launcher]:

    with frozen_source(ROOT) as source:
        try:
            yield Launcher(args, source, args.ranks or count_gpus() or 1)
        except KeyboardInterrupt:
            tell("Stopped. The same command goes on from here, unless a config, the data or the code has changed.")
            raise


def refuse_idle_keys(keys: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> None:
    """Varying a setting of an optimizer that none of `configs` uses would run the same config again and again."""
    for key in keys:
        section, _, optimizer = key.rpartition(".")[0].rpartition(".")
        switch = f"{section}.use"
        used = [config[switch] for config in configs if switch in config]
        if used and optimizer not in (*used, "args", "schedule"):
            raise UsageError(f"{key} has no effect while {switch}={used[0]}; add {switch}={optimizer}")
