"""Time the commands on small and large models that no recipe uses, beside the plain PyTorch way. For CPUs.

Each figure is from a whole process on Python's own sources. "tuned" is the plain way with our settings for the
allocator and the garbage collector. A ratio above 1 is a loss. `bench prepare`, `bench commands` and `bench optim`
have the rest of the commands, and the optimizers as a library.
"""

import json
import tempfile
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpt_speedrun.bench._process import PEER_ENVIRONMENT, SPEEDRUN, Cost, measure
from gpt_speedrun.data import DataConfig, prepare
from gpt_speedrun.data.shards import MANIFEST, open_shard, shard_paths, write_shards
from gpt_speedrun.harness.run_folder import read_summary
from gpt_speedrun.scripts._racing import at_least

LAYERS, VAL_TOKENS, SAMPLED_TOKENS = 2, 8192, 200
PROMPT = "def main(arguments):\n"
WAYS = {"plain": {}, "tuned": PEER_ENVIRONMENT}


class Case(NamedTuple):
    width: int
    context: int
    ids: int
    batch_tokens: int
    steps: int
    ranks: int = 1
    copies: int = 1  # of the training text
    commands: tuple[str, ...] = ()  # timed after `train`


CASES = {
    "small": Case(64, 64, 257, 2048, 50, commands=("sample", "eval", "export", "profile", "race", "sweep")),
    "more-data": Case(64, 64, 257, 2048, 50, copies=10),
    "wide": Case(768, 256, 2000, 2048, 5, commands=("sample", "eval", "export")),
    "long": Case(192, 2048, 5000, 4096, 8),
    "all-ids": Case(192, 256, 50257, 2048, 5, commands=("sample", "eval", "export")),
    "2-ranks": Case(192, 128, 5000, 4096, 10, ranks=2),
    "4-ranks": Case(192, 128, 5000, 4096, 10, ranks=4),
}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="time these cases")
    parser.add_argument("--compile", action="store_true", help="compile all trainers, and time only `train`")
    parser.add_argument("--rounds", type=at_least(1), default=2, metavar="N", help="keep the best of N (default: 2)")


def run(args: Namespace) -> None:
    print(f"{'':<20}{'ours':>9}" + "".join(f"{way:>9}{'ratio':>7}" for way in WAYS))
    for name in args.only:
        case, figures = CASES[name], defaultdict(list)
        print(f"{name}: width {case.width}, context {case.context:,}, {case.ids:,} ids, {case.ranks} rank(s)")
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as scratch:
                for label, row in _time_case(case, Path(scratch), args.compile):
                    figures[label].append(row)
        for label, rows in figures.items():
            ours, *others = map(min, zip(*rows, strict=True))
            print(f"  {label:<18}{ours:9.1f}" + "".join(f"{x:9.1f}{ours / x:7.2f}" for x in others), flush=True)


def _write_data(case: Case, folder: Path) -> None:
    prepare(DataConfig(vocab_size=case.ids), folder, lambda line: None)
    if case.copies > 1:
        (path,) = shard_paths(folder, "train")
        tokens = open_shard(path).map().copy()
        path.unlink()
        (folder / MANIFEST).unlink()
        write_shards(folder, "train", [tokens] * case.copies)


def _time_case(case: Case, folder: Path, compile: bool) -> Iterator[tuple[str, list[float]]]:
    """Each figure's name, with our value and then that of each of the `WAYS`."""
    from gpt_speedrun.harness.analysis.runner import python_on

    _write_data(case, folder / "shards")
    model = f"layers={LAYERS} width={case.width} mlp_ratio=4 ngrams=0 value_embeddings=0 shortcut=false"
    train = f"steps={case.steps} seq_len={case.context} batch_tokens={case.batch_tokens} compile={compile}"
    config = [
        "smoke",
        *(f"model.{word}" for word in f"{model} head_dim=64 softcap=0".split()),
        *(f"train.{word}" for word in f"{train} val_every=0 precision=auto".split()),
        *(f"data.source={folder / 'shards'}", f"data.vocab_size={case.ids}", f"data.val_tokens={VAL_TOKENS}"),
        "wandb.mode=disabled",
    ]
    python, trained = python_on(case.ranks), folder / "run"
    told = case._asdict() | {"layers": LAYERS, "val_tokens": VAL_TOKENS, "compile": compile, "folder": str(folder)}
    told |= {"prompt": PROMPT, "tokens": SAMPLED_TOKENS}

    def plain(job: str, way: str) -> Cost:
        command = [*python, "-m", f"{__package__}._plain", job, json.dumps(told | {"way": way})]
        return measure(command, environment=WAYS[way])

    costs = [measure([*python, "-m", "gpt_speedrun.train_gpt", *config, f"run.dir={trained}"])]
    costs += [plain("train", way) for way in WAYS]
    results = [read_summary(trained), *(json.loads((folder / f"{way}.json").read_text()) for way in WAYS)]
    yield "a step, ms", [1000 * result["train_seconds"] / case.steps for result in results]
    yield f"train {case.steps} steps, s", [cost.seconds for cost in costs]
    yield "train, MB", [cost.megabytes for cost in costs]

    rates = "optim.hidden.muon.lr=0.01,0.02"
    jobs: dict[str, tuple[list[str | Path], list[str]]] = {  # our arguments, and the plain jobs that do the same
        "sample": ([trained, f"--prompt={PROMPT}", f"--tokens={SAMPLED_TOKENS}"], ["sample"]),
        "eval": ([trained], ["evaluate"]),
        "export": ([trained, "--out", folder / "export"], ["export"]),
        "profile": ([*config, f"--steps={case.steps}", "--trace", folder / "trace.json"], ["profile"]),
        "race": ([*config, rates, "--seeds=2", "--out", folder / "race"], ["train"] * 4),
        "sweep": ([*config, rates, "--seeds=0", "--out", folder / "sweep"], ["train"] * 2),
    }
    for command in () if compile else case.commands:
        words, plain_jobs = jobs[command]
        ours = measure([*SPEEDRUN, command, *words]).seconds
        yield f"{command}, s", [ours, *(sum(plain(job, way).seconds for job in plain_jobs) for way in WAYS)]
