"""Race the CPU track's recipes against a peer's command, by turns, and print the ratio of their training times.

speedrun bench track CORPUS --peer "python peer.py {shards} --seed {seed}"

CORPUS is a folder of text files, the last of which is the validation text. The peer gets a folder of shards with
8,192 ids, and prints last a line of JSON with val_loss and train_seconds.
"""

__lazy_modules__ = ["gpt_speedrun.harness.analysis.runner", "gpt_speedrun.harness.analysis.stats"]

import json
import os
import shlex
import subprocess
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from gpt_speedrun.configs.schema import load
from gpt_speedrun.data import DataConfig, prepare
from gpt_speedrun.harness.analysis.runner import tell
from gpt_speedrun.harness.analysis.stats import p_under_target
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import write_text
from gpt_speedrun.harness.run_folder import read_summary
from gpt_speedrun.scripts._racing import at_least, launch_arguments, launching

VOCAB_SIZE = 8192
# The trainer sets its allocator like this by itself. A peer without it loses a third of each step to page faults.
PEER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, metavar="CORPUS", help="a folder of text files")
    parser.add_argument("setting", nargs="*", metavar="key=value", help="for every recipe")
    parser.add_argument("--peer", required=True, metavar="COMMAND", help="{shards} and {seed} are filled in")
    parser.add_argument(
        "--recipe",
        action="append",
        metavar="NAME[:K]",
        help="the peer needs K times its run for this one's target (default: cpu_track and cpu_track_long:4)",
    )
    parser.add_argument("--seeds", type=at_least(1), default=5, metavar="N", help="runs of each recipe (default: 5)")
    parser.add_argument("--peer-runs", type=at_least(1), default=2, metavar="N", help="spread among them (default: 2)")
    launch_arguments(parser)


def run_peer(command: str, shards: Path, seed: int) -> dict[str, float]:
    words = [word.replace("{shards}", str(shards)).replace("{seed}", str(seed)) for word in shlex.split(command)]
    done = subprocess.run(words, env=os.environ | PEER_ENVIRONMENT, stdout=subprocess.PIPE, text=True)
    try:
        result = json.loads(done.stdout.splitlines()[-1])
        return {"seed": seed, **{key: float(result[key]) for key in ("val_loss", "train_seconds")}}
    except (IndexError, KeyError, TypeError, ValueError):
        raise UsageError("the peer did not end by printing JSON with val_loss and train_seconds") from None


def figures(summaries: list[dict[str, Any]], peer_seconds: float) -> dict[str, Any]:
    first = summaries[0]
    if any(summary["status"] != "finished" for summary in summaries):
        raise UsageError("a run diverged, so there is no record; lower a learning rate")
    mean = {key: fmean(run[key] for run in summaries) for key in ("val_loss", "train_seconds", "wall_seconds")}
    return {
        "target": first["target_loss"],
        "steps": first["steps"],
        **mean,
        "p_under_target": p_under_target([run["val_loss"] for run in summaries], first["target_loss"]),
        "peer_seconds": peer_seconds,
        "ratio": peer_seconds / mean["train_seconds"] if mean["val_loss"] <= first["target_loss"] else None,
        "parameters": first["parameters"],
        "gflops": first["flops_per_token"] * first["tokens"] / mean["train_seconds"] / 1e9,
        "longest_warm_up_seconds": max(run["warm_up_seconds"] for run in summaries),
        "peak_memory_gb": max(run["peak_memory_bytes"] for run in summaries) / 1e9,
    }


def run(args: Namespace) -> None:
    texts = sorted(str(path) for path in args.corpus.iterdir() if path.suffix != ".md")
    if len(texts) < 2:
        raise UsageError(f"{args.corpus} needs two text files or more; the last is for validation")
    multiples = {}
    for recipe in args.recipe or ["cpu_track", "cpu_track_long:4"]:
        name, _, multiple = recipe.partition(":")
        if not (multiple or "1").isdecimal() or load([name, *args.setting]).train.target_loss is None:
            raise UsageError(f"--recipe {recipe} needs a train.target_loss and a whole K, as in cpu_track_long:4")
        multiples[name] = int(multiple or 1)
    first = 100 if args.first_seed is None else args.first_seed  # tuning uses the low seeds

    with tempfile.TemporaryDirectory() as scratch, launching(args) as launcher:
        prepare(DataConfig(texts[:-1], texts[-1], VOCAB_SIZE), Path(scratch, "shards"), tell)
        data = [f"data.source={json.dumps(texts[:-1])}", f"data.val_source={texts[-1]}"]
        entries = [launcher.entry(name, load([name, *data, *args.setting])) for name in multiples]
        runner, peer = launcher.runner("track", entries), list[dict[str, float]]()
        summaries: dict[str, list[dict[str, Any]]] = {name: [] for name in multiples}
        for turn in range(args.seeds):
            for entry in entries:
                runner.run(entry, first + turn)
                summaries[entry.name].append(read_summary(runner.place(entry, first + turn)))
            while len(peer) < round((turn + 1) * args.peer_runs / args.seeds):
                peer.append(run_peer(args.peer, Path(scratch, "shards"), first + len(peer)))
                tell(f"  the peer: loss {peer[-1]['val_loss']:.4f} in {peer[-1]['train_seconds']:.1f} s")

    seconds = fmean(run["train_seconds"] for run in peer)
    results = {name: figures(summaries[name], multiple * seconds) for name, multiple in multiples.items()}
    text = json.dumps({"peer": peer, **results}, indent=2)
    write_text(runner.folder / "track.json", text + "\n")
    if args.json:
        print(text)
        return
    print(f"{'':<26}" + "".join(f"{name[-24:]:>26}" for name in results))
    for key in next(iter(results.values())):
        cells = ("-" if row[key] is None else f"{row[key]:.5g}" for row in results.values())
        print(f"{key:<26}" + "".join(f"{cell:>26}" for cell in cells))
