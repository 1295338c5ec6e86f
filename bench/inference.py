"""Time `sample`, `eval`, fine-tuning and `export` beside `transformers`, as whole processes.

Both sides read the same folder and compute in fp32. Sampling is greedy, so that they must write the same text.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpt_speedrun.bench._peer_transformers import ROW
from gpt_speedrun.harness.errors import UsageError

SPEEDRUN = [sys.executable, "-m", "gpt_speedrun.scripts"]
# Without -P, our kernels.py would hide theirs.
PEER = [sys.executable, "-P", str(Path(__file__).with_name("_peer_transformers.py"))]
SMALL, PROMPT = "small", "import os"
TUNING = [f"train.batch_tokens={ROW}", f"data.val_tokens={ROW}", "train.val_every=0", "train.precision=fp32"]
SMALL_RUN = ["baselines/llama_cpu", "train.seq_len=1024", "train.steps=40", "data.val_tokens=1024"]


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        default=[SMALL, "hf:openai-community/gpt2"],
        help=f"hf:owner/name, a folder in that format, or `{SMALL}`: a Llama of 1.4M weights (default: it and GPT-2)",
    )
    parser.add_argument("--sample", type=int, nargs="*", default=[20, 900], metavar="N", help="tokens to write")
    parser.add_argument("--eval", type=int, nargs="*", default=[1024, 32768], metavar="N", help="tokens to score")
    parser.add_argument("--tune", type=int, nargs="*", default=[2, 16], metavar="N", help=f"steps of {ROW} tokens")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="the best of so many counts (default: 3)")


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"{' '.join(map(str, command))} failed: {done.stderr.strip().rpartition('\n')[2]}")
    return time.perf_counter() - start, done.stdout


def commands(model: str, task: str, tokens: int, text: Path, out: Path) -> tuple[list[object], list[object]]:
    """Ours and the peer's."""
    run = [f"train.init_from={model}", f"data.source={text}", f"train.steps={tokens // ROW}", f"run.dir={out}"]
    tasks: dict[str, tuple[list[object], list[object]]] = {
        "sample": (["sample", model, "--prompt", PROMPT, "--temperature", 0, "--tokens", tokens], [PROMPT]),
        "eval": (["eval", model, "--text", text, "--json", "--limit", tokens], [text]),
        "tune": (["train", *run, *TUNING, "wandb.mode=disabled"], [text, out]),
        "export": (["export", model, "--format", "hf", "--out", out], ["", out]),
    }
    ours, theirs = tasks[task]
    return [*SPEEDRUN, *ours], [*PEER, model.removeprefix("hf:"), task, tokens, *theirs]


def same(task: str, ours: str, theirs: str) -> str:
    if task not in ("sample", "eval"):
        return "not compared"
    agree = ours == theirs if task == "sample" else abs(json.loads(ours)["loss"] - float(theirs)) < 1e-4
    return "yes" if agree else "no"


def run(args: argparse.Namespace) -> None:
    print(f"{'model':<28}{'task':<8}{'tokens':>8}{'ours':>10}{'transformers':>14}{'ratio':>8}  same result")
    counts = {"sample": args.sample, "eval": args.eval, "tune": [ROW * steps for steps in args.tune], "export": [0]}
    with tempfile.TemporaryDirectory() as scratch:
        text, out = Path(scratch, "text.txt"), Path(scratch, "out")
        code = "".join(file.read_text(encoding="utf-8") for file in sorted(Path(argparse.__file__).parent.glob("*.py")))
        text.write_text(code[: 8 * max([8 * ROW, *args.eval, *counts["tune"]])], encoding="utf-8")

        def afresh(command: list[object]) -> tuple[float, str]:
            shutil.rmtree(out, ignore_errors=True)
            return timed(*command)

        for label in args.models:
            model = f"{scratch}/{SMALL}" if label == SMALL else label
            if label == SMALL:
                timed(
                    *SPEEDRUN, "train", *SMALL_RUN, "train.compile=false", "wandb.mode=disabled", f"run.dir={model}.run"
                )
                timed(*SPEEDRUN, "export", f"{model}.run", "--out", model, "--format", "hf")
            for task, tokens in [(name, size) for name, sizes in counts.items() for size in sizes]:
                sides = commands(model, task, tokens, text, out)
                rounds = [list(map(afresh, sides)) for _ in range(max(1, args.repeats))]
                (ours, result), (theirs, wanted) = map(min, zip(*rounds, strict=True))
                figures = f"{tokens or '':>8}{ours:>8.2f} s{theirs:>12.2f} s{theirs / ours:>7.2f}x"
                print(f"{label:<28}{task:<8}{figures}  {same(task, result, wanted)}", flush=True)
