"""Run every GPU test and measure every GPU figure, in parts that can be run one by one. Needs a GPU.

speedrun check-gpu                                          the parts that need no data
speedrun check-gpu data.source=TRAIN data.val_source=VAL    the GPU track too
speedrun check-gpu tests step                               only these parts

Settings apply to every run. Each figure goes to figures.jsonl at once, and a finished run is not repeated.

tests       the kernels against float64, and whole steps
step        tokens a second and MFU of baselines/track3
kernels     each kernel beside its compiled twin
fineweb     a short run of that recipe, on all GPUs
optim       the optimizers' steps, and what SOAP adds to baselines/track3
tune-peer   the learning rates of baselines/track3 on the GPU track
peer        five seeds of it, which set the target
tune-entry  the learning rates of gpu_track
entry       five seeds of it, against the target
"""

import json
import math
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from gpt_speedrun.configs.schema import MISTAKES, Config, load
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import user_path
from gpt_speedrun.optim.config import ROLES
from gpt_speedrun.scripts._racing import Launcher, at_least, count_gpus

if TYPE_CHECKING:
    from gpt_speedrun.harness.analysis.runs import Run

ROOT = Path(__file__).parents[1]
TRACK_PARTS = ("tune-peer", "peer", "tune-entry", "entry")
PARTS = ("tests", "step", "kernels", "fineweb", "optim", *TRACK_PARTS)
PEER, ENTRY = "baselines/track3", "gpu_track"
# Multiples of each recipe's learning rates. The peer's were tuned for a batch eight times as large.
SCALES = {PEER: (0.25, 0.5, 1.0), ENTRY: (0.5, 1.0, 2.0)}
PUBLISHED_TOKENS_PER_SECOND = 423_000  # of the peer's own script, for each of eight H100s
RANDOM_TOKENS = 2**22


def arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [PART ...] [key=value ...] [options]"
    parser.add_argument("word", nargs="*", metavar="PART", help="parts, and settings")
    parser.add_argument("--out", type=Path, default=Path("logs/check-gpu"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--seeds", type=at_least(2), default=5, metavar="N", help="for the GPU track (default: 5)")


class Check:
    """One method for each part."""

    def __init__(self, args: Namespace, settings: Sequence[str], source: Path, gpus: int) -> None:
        self.args, self.out, self.settings, self.source, self.gpus = args, user_path(args.out), settings, source, gpus
        self.out.mkdir(parents=True, exist_ok=True)

    def report(self, name: str, **figures: object) -> None:
        line = json.dumps({"name": name, **figures})
        with (self.out / "figures.jsonl").open("a", encoding="utf-8") as file:
            print(line, file=file)
        print(line, flush=True)

    def python(self, name: str, *command: str) -> None:
        """Run a module, whose output goes to a file as it comes."""
        path = self.out / f"{name}.txt"
        with path.open("wb") as file:
            status = subprocess.call([sys.executable, "-um", *command], stdout=file, stderr=file, cwd=ROOT)
        print(path.read_text(encoding="utf-8", errors="replace"), flush=True)
        self.report(name, passed=not status, output=str(path))
        if status:
            raise UsageError(f"see {path}")

    def train(self, name: str, config: Config, seeds: Sequence[int], ranks: int = 1) -> list["Run"]:
        from gpt_speedrun.harness.analysis import runner

        entry = Launcher(self.args, self.source, ranks).entry(name, config)
        launch = partial(runner.launch_trainer, self.source, ranks)
        return [runner.Runner(self.out, launch).run(entry, seed) for seed in seeds]

    def random_text(self, vocab_size: int) -> Path:
        """Shards with Zipf's law and FineWeb's mean document length, so that timing needs no download."""
        import numpy as np

        folder, random = self.out / f"random-{vocab_size}", np.random.default_rng(0)
        folder.mkdir(exist_ok=True)
        for split in ("train", "val"):
            ids = (vocab_size ** random.random(RANDOM_TOKENS)).astype(np.uint16) - 1
            ids[random.random(RANDOM_TOKENS) < 1 / 700] = vocab_size - 1
            ids.tofile(folder / f"{split}.bin")
        return folder

    def time(self, name: str, recipe: str, *changes: str, ranks: int = 1) -> float:
        """Seconds for a step, from a short run."""
        from gpt_speedrun.harness.run_folder import read_summary

        text = self.random_text(load([recipe, *self.settings]).data.vocab_size)
        short = [f"data.source={text}", "data.val_tokens=131072", "train.steps=30", "train.val_every=0"]
        (run,) = self.train(name, load([recipe, *short, *changes, *self.settings]), [0], ranks)
        summary = read_summary(run.path)
        keys = ("status", "hardware", "world_size", "tokens_per_second", "mfu", "peak_memory_bytes")
        seconds, figures = summary["train_seconds"] / summary["steps"], {key: summary[key] for key in keys}
        if recipe == PEER:
            figures["ratio_to_published"] = summary["tokens_per_second"] / PUBLISHED_TOKENS_PER_SECOND
        self.report(name, step_ms=1000 * seconds, **figures, run=str(run.path))
        if run.diverged:
            raise UsageError(f"{run.path} diverged")
        return seconds

    def track(self, recipe: str, scale: float, *changes: str) -> Config:
        """A recipe on the GPU track's text, with its learning rates times `scale`."""
        from gpt_speedrun.data import open_corpus

        words = [recipe, "data.val_tokens=1048576", "train.val_every=0", "train.target_loss=null"]
        if recipe == PEER:  # one pass, in batches of 65,536 tokens
            words += ["data.shuffle=true", "train.batch_tokens=65536"]
            config = load([*words, *self.settings])
            rows = open_corpus(config.data, config.train.seq_len, 0, print).rows_per_pass
            words.append(f"train.steps={max(1, rows * config.train.seq_len // config.train.batch_tokens)}")
        config = load([*words, *self.settings, *changes])
        for section in (getattr(config.optim, role) for role in ROLES):
            getattr(section, section.use).lr *= scale
        return config

    def tune(self, recipe: str) -> float:
        """The best scale, on the validation tokens after those that are scored, and on a seed that no record uses."""
        data, losses = self.track(recipe, 1).data, {}
        later = f"data.val_offset={data.val_offset + (data.val_tokens or 0)}"
        for scale in SCALES[recipe]:
            (run,) = self.train(f"{recipe} x{scale}", self.track(recipe, scale, later), [0])
            losses[scale] = run.loss
            self.report(f"tune {recipe}", lr_scale=scale, val_loss=None if run.diverged else run.loss)
        return min(losses, key=losses.__getitem__)

    def record(self, recipe: str, *changes: str) -> tuple[list[float], float]:
        """The final losses of fresh seeds, and their mean time."""
        runs = self.train(recipe, self.track(recipe, self.tune(recipe), *changes), range(1, self.args.seeds + 1))
        if any(run.diverged for run in runs):
            raise UsageError(f"{recipe} diverged on some of its seeds")
        return [run.loss for run in runs], fmean(run.curve[-1].seconds for run in runs)

    def tests(self) -> None:
        if not (files := sorted(ROOT.glob("tests/test_gpu_cuda_*.py"))):
            raise UsageError("the tests are only in a checkout; run ./speedrun check-gpu there")
        self.python("tests", "pytest", "-v", "--noconftest", *map(str, files))  # conftest.py sets up the CPU's suite

    def step(self) -> float:
        return self.time("track3", PEER)

    def kernels(self) -> None:
        self.python("kernels", "gpt_speedrun.scripts", "bench", "kernels")

    def fineweb(self) -> None:
        self.time("fineweb", "fineweb", ranks=self.gpus)

    def optim(self) -> None:
        self.report("SOAP", extra_step_time=self.time("track3 SOAP", PEER, "optim.hidden.use=soap") / self.step() - 1)
        size = ["--width", "768", "--layers", "12", "--vocab-size", "50304", "--rounds", "3"]
        self.python("optim", "gpt_speedrun.scripts", "bench", "optim", *size, "--only", "bf16", "AdamW")

    def tune_peer(self) -> None:
        self.tune(PEER)

    def peer(self) -> tuple[float, float]:
        losses, seconds = self.record(PEER)
        target = math.ceil(100 * fmean(losses)) / 100
        self.report("peer", val_losses=losses, train_seconds=seconds, target=target)
        return target, seconds

    def tune_entry(self) -> None:
        self.tune(ENTRY)

    def entry(self) -> None:
        from gpt_speedrun.harness.analysis.stats import p_under_target

        target, peer_seconds = self.peer()
        losses, seconds = self.record(ENTRY, f"train.target_loss={target}")
        p, share = p_under_target(losses, target), seconds / peer_seconds
        self.report("entry", val_losses=losses, train_seconds=seconds, p_under_target=p, share_of_peer_time=share)


def run(args: Namespace) -> None:
    parts, settings = [word for word in args.word if "=" not in word], [word for word in args.word if "=" in word]
    if unknown := [part for part in parts if part not in PARTS]:
        raise UsageError(f"{unknown[0]} is not a part; choose from {', '.join(PARTS)}")
    load([ENTRY, *settings])
    has_text = any(setting.startswith("data.source=") for setting in settings)
    if not has_text and set(parts) & set(TRACK_PARTS):
        raise UsageError("the GPU track needs its text; add data.source=TRAIN data.val_source=VAL")
    if not (gpus := count_gpus()):
        raise UsageError("check-gpu needs a CUDA GPU and found none; `speedrun test` runs the checks that a CPU allows")

    from gpt_speedrun.harness.analysis.runner import frozen_source

    with frozen_source(ROOT) as source:
        check, failed = Check(args, settings, source, gpus), []
        for part in parts or [part for part in PARTS if has_text or part not in TRACK_PARTS]:
            print(f"== {part}", flush=True)
            try:
                getattr(check, part.replace("-", "_"))()
            except MISTAKES as error:  # GPU time is scarce, so the other parts still get theirs
                check.report(part, failed=str(error))
                failed.append(part)
    if failed:
        raise SystemExit(f"these parts failed: {', '.join(failed)}")
