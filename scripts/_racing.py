"""What `compare`, `race` and `sweep` share: their flags, and the way from a config to runs that can be launched."""

__lazy_modules__ = [
    "importlib.metadata",
    "torch",
    "gpt_speedrun.data",
    "gpt_speedrun.harness.analysis.groups",
    "gpt_speedrun.harness.analysis.lanes",
    "gpt_speedrun.harness.analysis.revisions",
    "gpt_speedrun.harness.analysis.runner",
]

import shutil
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from gpt_speedrun.configs.schema import Config
from gpt_speedrun.data import open_corpus
from gpt_speedrun.data.config import STDLIB, as_list, is_local
from gpt_speedrun.harness.analysis.groups import why_idle
from gpt_speedrun.harness.analysis.lanes import Lanes
from gpt_speedrun.harness.analysis.revisions import Fingerprints, frozen_source
from gpt_speedrun.harness.analysis.runner import (
    DATA_CHANGED,
    Entry,
    Runner,
    SourceChanged,
    digest,
    launch_trainer,
    tell,
)
from gpt_speedrun.harness.config_files import settings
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
    parser.add_argument(
        "--side-by-side", action="store_true", help="run several at once, each on one GPU of its own, or on --ranks"
    )
    parser.add_argument("--keep-checkpoints", action="store_true", help="of finished runs; by default they are deleted")
    verdict_arguments(parser)


def count_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0  # without the wait for torch

    return torch.cuda.device_count()


def count_ranks(args: Namespace) -> int:
    return args.ranks or (1 if args.side_by_side else count_gpus() or 1)


@dataclass
class Launcher:
    """Makes entries of configs, and runs them on one frozen copy of the source."""

    args: Namespace
    source: Path
    ranks: int
    lanes: "Lanes | None" = None  # if runs go side by side
    first: tuple[str, str] | None = None  # the first entry's name and validation fingerprint
    seen: dict[str, dict[str, str]] = field(default_factory=dict)  # the fingerprints of each source's data settings
    opened: dict[str, "Fingerprints"] = field(default_factory=dict)  # so that configs with the same data open it once
    code: dict[Path, list[str]] = field(default_factory=dict)  # each source's fingerprint, and torch's version
    texts: dict[str, str] | None = None  # if bits per byte will do: the text that each validation fingerprint spells

    def entry(self, name: str, config: Config) -> Entry:
        return self.entry_in(self.source, name, settings(config), self.prepare(config))

    def prepare(self, config: Config) -> Fingerprints:
        """Checks all that can be checked without a model, and prepares the data."""
        tokens = Plan(config.train, config.data.vocab_size, self.ranks).tokens(config.train.steps)
        if (asked := repr([config.data, config.train.seq_len, tokens])) not in self.opened:
            corpus = open_corpus(config.data, config.train.seq_len, tokens, tell)
            if self.texts is not None and config.data.val_bytes:
                self.texts[corpus.val_fingerprint], _ = corpus.val_text()
            self.opened[asked] = corpus.train_fingerprint, corpus.val_fingerprint
        return self.opened[asked]

    def entry_in(self, source: Path, name: str, values: Mapping[str, Any], fingerprints: Fingerprints) -> Entry:
        """An entry for any copy of the source, from the settings and the data that its code made."""
        training, validation = fingerprints
        data = {"val_fingerprint": validation}
        if all(part == STDLIB or is_local(part) for part in as_list(values["data.source"])):
            data["train_fingerprint"] = training  # of a download, a longer run fetches more
        asked = str([source, *(value for key, value in values.items() if key.startswith("data."))])
        if self.seen.setdefault(asked, data) != data:
            raise SourceChanged(DATA_CHANGED)
        scored = (self.texts or {}).get(validation, validation)
        other, shared = self.first = self.first or (name, scored)
        if scored != shared:
            raise UsageError(
                f"{name} and {other} validate on different tokens, so their losses cannot be ranked; "
                "give them the same data.val_source, data.vocab_size, data.val_tokens and data.val_offset "
                "(a plain race ranks tokenizers that keep the text as it is, by one data.val_source and data.val_bytes)"
            )
        if source not in self.code:
            self.code[source] = [Source(source).fingerprint(), version("torch")]
        context = [training, validation, *self.code[source], self.ranks]
        context += ["side by side"] if self.lanes else []  # runs that share the host take other times
        launch = None if source == self.source else partial(launch_trainer, source, self.ranks)
        return Entry(name, {**values, "run.dir": None}, str(context), source, launch, data)

    def runner(self, kind: str, entries: Sequence[Entry], keys: Sequence[str] = ()) -> Runner:
        """Unless --out is given, its folder is named by `entries` and the `keys` searched, to be found again."""
        folder = self.args.out or Path(
            "logs", f"{kind}-{digest([*(entry.digest() for entry in entries), *sorted(keys)])}"
        )
        folder = user_path(folder)
        tell(f"{'Going on with the' if folder.exists() else 'Starting a'} {kind} in {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        launch = partial(launch_trainer, self.source, self.ranks)
        launch = partial(launch, trial=True) if keys else launch
        return Runner(folder, launch, self.args.keep_checkpoints, self.lanes or Lanes())


@contextmanager
def launching(args: Namespace) -> Iterator[Launcher]:
    ranks = count_ranks(args)
    lanes = Lanes.sharing(count_gpus(), ranks) if args.side_by_side else None
    with frozen_source(ROOT) as source:
        try:
            yield Launcher(args, source, ranks, lanes)
        except KeyboardInterrupt:
            tell("Stopped. The same command goes on from here, unless a config, the data or the code has changed.")
            raise


def refuse_idle_keys(keys: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> None:
    """Varying a setting of an optimizer that none of `configs` uses would run the same config again and again."""
    for key in keys:
        if reason := why_idle(key, configs):
            raise UsageError(reason)
