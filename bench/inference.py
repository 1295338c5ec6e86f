"""Time `sample` and `eval` beside `transformers`, as whole processes, on a little text and on much.

Both sides read the same folder and compute in fp32. Sampling is greedy, so that they must write the same text.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpt_speedrun.harness.errors import UsageError

SPEEDRUN = [sys.executable, "-m", "gpt_speedrun.scripts"]
PEER = [
    sys.executable,
    "-P",
    str(Path(__file__).with_name("_peer_transformers.py")),
]  # or our kernels.py would hide theirs
SMALL, PROMPT = "small", "import os"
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
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="the best of so many counts (default: 3)")


def timed(*command: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"{' '.join(map(str, command))} failed: {done.stderr.strip().rpartition('\n')[2]}")
    return time.perf_counter() - start, done.stdout


def run(args: argparse.Namespace) -> None:
    print(f"{'model':<28}{'task':<8}{'tokens':>8}{'ours':>10}{'transformers':>14}{'ratio':>8}  same result")
    with tempfile.TemporaryDirectory() as scratch:
        code, text = Path(argparse.__file__).read_text(encoding="utf-8"), Path(scratch, "text.txt")
        text.write_text(code * math.ceil(8 * max(args.eval, default=1) / len(code)), encoding="utf-8")
        for label in args.models:
            model = f"{scratch}/{SMALL}" if label == SMALL else label
            if label == SMALL:
                timed(
                    *SPEEDRUN, "train", *SMALL_RUN, "train.compile=false", "wandb.mode=disabled", f"run.dir={model}.run"
                )
                timed(*SPEEDRUN, "export", f"{model}.run", "--out", model, "--format", "hf")
            for task, tokens in [*(("sample", n) for n in args.sample), *(("eval", n) for n in args.eval)]:
                options = ["--prompt", PROMPT, "--temperature", 0, "--tokens"]
                options = options if task == "sample" else ["--text", text, "--json", "--limit"]
                sides = [*SPEEDRUN, task, model, *options], [*PEER, model.removeprefix("hf:"), task, options[1]]
                rounds = [[timed(*side, tokens) for side in sides] for _ in range(max(1, args.repeats))]
                (ours, result), (theirs, wanted) = map(min, zip(*rounds, strict=True))
                same = result == wanted if task == "sample" else abs(json.loads(result)["loss"] - float(wanted)) < 1e-4
                figures = f"{tokens:>8,}{ours:>8.2f} s{theirs:>12.2f} s{theirs / ours:>7.2f}x"
                print(f"{label:<28}{task:<8}{figures}  {'yes' if same else 'no'}", flush=True)
