"""The runs of `check-gpu`: their configs, and launching them."""

import json
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpt_speedrun.configs.schema import Config, load
from gpt_speedrun.data import open_corpus
from gpt_speedrun.harness.analysis.runner import Entry, Runner, file_name, has_ended
from gpt_speedrun.harness.analysis.runs import Run
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import replacing
from gpt_speedrun.optim.config import ROLES
from gpt_speedrun.scripts._racing import Launcher

from .processes import PATIENCE, Job, rank_environments, run_together

PEER, SOAP, ENTRY, FINEWEB = "baselines/track3", "track3_soap", "gpu_track", "fineweb_simple"
SHORT_STEPS = {PEER: 20, SOAP: 24, FINEWEB: 30, ENTRY: 200}
# The pass that an 80 GB card takes by itself. It is fixed so that a model of fewer layers has the same shapes.
COMMON = ("train.micro_tokens=65536", "train.val_every=0", "train.target_loss=null", "wandb.mode=disabled")
FIRST_STEP = "step:0/"  # the trainer prints this just before the clock starts


@dataclass
class Trainer:
    """Launches the copy of the trainer in `source`. The user's `settings` have the last word in every config."""

    out: Path
    source: Path
    settings: Sequence[str]
    deadline: float

    def config(self, recipe: str, *changes: str) -> Config:
        return load([recipe, *COMMON, *changes, *self.settings])

    def short(self, recipe: str, *changes: str) -> Config:
        """A recipe at full size, for just long enough to be timed."""
        return self.config(recipe, "data.val_tokens=131072", f"train.steps={SHORT_STEPS[recipe]}", *changes)

    def track(self, recipe: str, scale: float, *changes: str) -> Config:
        """A recipe by the GPU track's rules, with its learning rates times `scale`."""
        batch = ["data.shuffle=true", "train.batch_tokens=65536"] if recipe == PEER else []
        config = self.config(recipe, "data.val_tokens=1048576", *batch, *changes)
        if recipe == PEER:  # one pass
            rows = open_corpus(config.data, config.train.seq_len, 0, print).rows_per_pass
            config.train.steps = max(1, rows * config.train.seq_len // config.train.batch_tokens)
        for section in (getattr(config.optim, role) for role in ROLES):
            getattr(section, section.use).lr *= scale
        return config

    def entry(self, name: str, config: Config, ranks: int = 1) -> Entry:
        return Launcher(Namespace(), self.source, ranks).entry(name, config)

    def log(self, name: str) -> Path:
        return self.out / "output" / f"{file_name(name)}.txt"

    def config_file(self, name: str, settings: Mapping[str, Any]) -> str:
        path = self.source / f"{file_name(name)}.yaml"
        path.write_text(json.dumps(settings, ensure_ascii=False), encoding="utf-8")
        return str(path)

    def job(self, name: str, settings: Mapping[str, Any], folder: Path, **options: Any) -> Job:
        config = self.config_file(name, {**settings, "run.dir": str(folder)})
        return Job([str(self.source / "train_gpt.py"), config], self.log(name), **options)

    def train(
        self,
        name: str,
        config: Config,
        seed: int = 0,
        ranks: int = 1,
        one_card: bool = False,
        patience: float = PATIENCE,
    ) -> Run:
        """A whole run with the card to itself, or the same one from earlier. It may have diverged."""

        def launch(settings: Mapping[str, Any], folder: Path, _: object) -> None:
            shutil.rmtree(folder, ignore_errors=True)  # of a run that was stopped, whose time would mean little
            job = self.job(folder.name, settings, folder, ranks=rank_environments(ranks, one_card), patience=patience)
            try:
                run_together([job], self.deadline)
            except UsageError:
                if not has_ended(folder):
                    raise

        return Runner(self.out, launch).run(self.entry(name, config, ranks), seed)

    @contextmanager
    def start(self, entry: Entry, environment: Mapping[str, str]) -> Iterator[Job]:
        """A job that is stopped at its first step, and leaves no run folder."""
        with tempfile.TemporaryDirectory(prefix="speedrun-") as scratch:
            name, folder = f"start {entry.name}", Path(scratch, "run")
            yield self.job(name, entry.settings, folder, ranks=[environment], until=FIRST_STEP)


def random_text(out: Path, vocab_size: int, tokens: int) -> Path:
    """Shards with Zipf's law and FineWeb's mean document length, so that timing needs no download."""
    folder, random = out / f"random-{vocab_size}-{tokens}", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "val"):
        ids = (vocab_size ** random.random(tokens)).astype(np.uint16) - 1
        ids[random.random(tokens) < 1 / 700] = vocab_size - 1
        with replacing(folder / f"{split}.bin") as partial:
            ids.tofile(partial)
    return folder
