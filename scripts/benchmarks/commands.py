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

from gpt_speedrun.configs.schema import DEFAULT_RECIPE, load
from gpt_speedrun.harness.config_files import settings, to_yaml
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.run_folder import CONFIG, FORMAT, METRICS, SUMMARY
from gpt_speedrun.harness.summary import outcome

SPEEDRUN = [sys.executable, "-m", "gpt_speedrun.scripts"]
RUNS, STEPS, SHORT = 1000, 500, 12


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
            for configs in 200, RUNS:
                folder = Path(scratch, str(configs))
                _write_runs(folder, configs)
                _show(f"compare, {RUNS:,} runs of {configs:,} configs", _time(["compare", str(folder)], repeats=3), 3)
        if args.only in (None, "reruns"):
            _time_reruns(args.config or [DEFAULT_RECIPE], Path(scratch))


def _show(label: str, seconds: float, goal: float | None, remark: str = "") -> None:
    print(f"{label:<44}{seconds:8.2f}{goal or '':>6}  {remark}".rstrip(), flush=True)


def _time(words: Sequence[str], status: int = 0, repeats: int = 5) -> float:
    """The median of the seconds that a command takes."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run([*SPEEDRUN, *words], capture_output=True, text=True)
        times.append(time.perf_counter() - start)
        if done.returncode != status:
            raise UsageError(f"`speedrun {' '.join(words)}` ended with status {done.returncode}: {done.stderr[-200:]}")
    return median(times)


def _write_runs(folder: Path, configs: int) -> None:
    """Made-up run folders with whole configs, a training loss at every step, and ten validations."""
    config_yaml, noise = to_yaml(load([DEFAULT_RECIPE, "seed=123456789", "train.steps=987654321"])), random.Random(0)
    for number in range(RUNS):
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
