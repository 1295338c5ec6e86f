"""Time the waits of the edit-and-rerun loop: help, a config error, `compare`, and a rerun's start.

Each is a whole process, from its launch. The reruns change a learning rate, the seed and the step count of a short
run of CONFIG, and count the kernels and graphs that they add to torch.compile's cache.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from gpt_speedrun.bench._process import SPEEDRUN, measure
from gpt_speedrun.configs.schema import DEFAULT_RECIPE, load
from gpt_speedrun.harness.config_files import settings, to_yaml
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.run_folder import CONFIG, FORMAT, METRICS, SUMMARY
from gpt_speedrun.harness.summary import outcome

STEPS, SHORT = 500, 12
# What one would write in place of `compare`: each config's mean time, tested against the first's.
PLAIN_COMPARE = """
import collections, json, pathlib, sys, scipy.stats, yaml
groups = collections.defaultdict(list)
for run in pathlib.Path(sys.argv[1]).iterdir():
    config = yaml.load((run / "config.yaml").read_text(), yaml.CSafeLoader)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").open()]
    groups[str(config | {"seed": 0})].append(rows[-1]["train_seconds"])
for times in groups.values():
    print(sum(times) / len(times), scipy.stats.ttest_ind(times, next(iter(groups.values()))).pvalue)
"""


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="*", metavar="CONFIG", help="for the reruns, then settings (default: quickstart)"
    )
    parser.add_argument("--only", choices=["messages", "compare", "reruns"], help="time one part")


def run(args: Namespace) -> None:
    print(f"{'':<44}{'seconds':>8}{'goal':>6}")
    with tempfile.TemporaryDirectory() as scratch:
        if args.only in (None, "messages"):
            for words in ["--help"], ["race", "--help"]:
                _show(" ".join(words), _time(words), 0.5)
            for words in ["train", "train.stpes=1"], ["race", "train.stpes=1,2"], ["sweep", "train.stpes=1,2"]:
                _show(f"{words[0]} with a misspelt key", _time(words, status=2), 0.5)
        if args.only in (None, "compare"):
            for runs, configs in (10, 2), (1000, 200), (1000, 1000), (10_000, 200):
                folder = Path(scratch, f"{runs} of {configs}")
                _write_runs(folder, runs, configs)
                seconds, plain = _time(["compare", str(folder)], repeats=3), [sys.executable, "-c", PLAIN_COMPARE]
                remark = f"a plain script: {measure([*plain, str(folder)]).seconds:.2f}"
                _show(f"compare, {runs:,} runs of {configs:,} configs", seconds, 3 if runs == 1000 else None, remark)
        if args.only in (None, "reruns"):
            _time_reruns(args.config or [DEFAULT_RECIPE], Path(scratch))


def _show(label: str, seconds: float, goal: float | None, remark: str = "") -> None:
    print(f"{label:<44}{seconds:8.2f}{goal or '':>6}  {remark}".rstrip(), flush=True)


def _time(words: Sequence[str], status: int = 0, repeats: int = 5) -> float:
    """The median of the seconds that a command takes."""
    return median(measure([*SPEEDRUN, *words], status).seconds for _ in range(repeats))


def _write_runs(folder: Path, runs: int, configs: int) -> None:
    """Made-up run folders with whole configs, a training loss at every step, and ten validations."""
    config_yaml, noise = to_yaml(load([DEFAULT_RECIPE, "seed=123456789", "train.steps=987654321"])), random.Random(0)
    for number in range(runs):
        steps, pace, offset = STEPS + number % configs // 2, noise.gauss(0.03, 0.001), noise.gauss(0, 0.01)
        rows = []
        for step in range(steps + 1):
            loss = 3 + offset + 6 / (1 + step) ** 0.5
            rows.append({"step": step, "train_seconds": step * pace, "tokens": step * 4096, "train_loss": loss})
            if step % (steps // 10) == 0 or step == steps:
                rows[-1]["val_loss"] = loss
        text = config_yaml.replace("123456789", str(number)).replace("987654321", str(steps))
        path = folder / f"run{number}"
        path.mkdir(parents=True)
        (path / CONFIG).write_text(f"{text}variant: {number % 2}\n")
        (path / METRICS).write_text("".join(json.dumps(row) + "\n" for row in rows))
        (path / SUMMARY).write_text(json.dumps({"format": FORMAT, **outcome(rows, "finished", 3.3)}))


def _time_reruns(config: Sequence[str], scratch: Path) -> None:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    def compiled() -> set[Path]:
        return {path for pattern in ("*.so", "*.cubin", "fxgraph/*/*/*") for path in Path(cache_dir()).rglob(pattern)}

    values = settings(load(config))
    rate = f"optim.hidden.{values['optim.hidden.use']}.lr"
    changes = {
        "first run": [],
        "new learning rate": [f"{rate}={values[rate] * random.uniform(0.5, 1)}"],
        "new seed": [f"seed={random.randrange(2**32)}"],
        "new step count": [f"train.steps={SHORT + random.randint(1, SHORT)}"],
    }
    for label, change in changes.items():
        words = [*config, f"train.steps={SHORT}", "train.val_every=0", *change, f"run.dir={scratch / label}"]
        before, start, wait = compiled(), time.perf_counter(), None
        environment = {"WANDB_MODE": "offline"} | os.environ  # wandb's start counts, but nothing is uploaded
        with subprocess.Popen([*SPEEDRUN, "train", *words], stdout=subprocess.PIPE, env=environment) as trainer:
            for line in trainer.stdout or []:
                if line.startswith(b"step:0/"):  # the last thing before the clock starts
                    wait = time.perf_counter() - start
        if trainer.returncode or wait is None:
            raise UsageError(f"the {label} of {config[0]} failed")
        _show(f"to the first timed step, {label}", wait, 10 if change else None, f"{len(compiled() - before)} compiled")
