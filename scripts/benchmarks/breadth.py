"""Time the commands on small and large models that no recipe uses, beside the plain PyTorch way. For CPUs.

Each figure is from one whole process on Python's own sources. A ratio above 1 is a loss. `bench prepare`,
`bench commands` and `bench optim` have the rest of the commands, and the optimizers as a library.
"""

import json
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NamedTuple

from gpt_speedrun.data import DataConfig, prepare
from gpt_speedrun.harness.run_folder import read_summary
from gpt_speedrun.scripts.benchmarks._process import PEER_ENVIRONMENT, SPEEDRUN, Cost, measure

LAYERS, VAL_TOKENS, SAMPLED_TOKENS = 2, 8192, 200
PROMPT = "def main(arguments):\n"


class Case(NamedTuple):
    width: int
    context: int
    ids: int
    batch_tokens: int
    steps: int
    ranks: int = 1
    commands: tuple[str, ...] = ()  # timed after `train`


CASES = {
    "small": Case(64, 64, 257, 2048, 50, commands=("sample", "eval", "export", "profile", "race", "sweep")),
    "wide": Case(768, 256, 2000, 2048, 5, commands=("sample", "eval", "export")),
    "long": Case(192, 2048, 5000, 4096, 8),
    "all-ids": Case(192, 256, 50257, 2048, 5, commands=("sample", "eval", "export")),
    "2-ranks": Case(192, 128, 5000, 4096, 10, ranks=2),
    "4-ranks": Case(192, 128, 5000, 4096, 10, ranks=4),
}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="time these cases")
    parser.add_argument("--compile", action="store_true", help="compile both trainers, and time only `train`")


def run(args: Namespace) -> None:
    print(f"{'':<28}{'ours':>9}{'plain':>9}{'ratio':>7}")
    for name in args.only:
        case = CASES[name]
        print(f"{name}: width {case.width}, context {case.context:,}, {case.ids:,} ids, {case.ranks} rank(s)")
        with tempfile.TemporaryDirectory() as scratch:
            _time_case(case, Path(scratch), args.compile)


def _show(label: str, ours: float, plain: float) -> None:
    print(f"  {label:<26}{ours:9.1f}{plain:9.1f}{ours / plain:7.2f}", flush=True)


def _time_case(case: Case, folder: Path, compile: bool) -> None:
    from gpt_speedrun.harness.analysis.runner import python_on

    prepare(DataConfig(vocab_size=case.ids), folder / "shards", lambda line: None)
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

    def plain(job: str) -> Cost:
        return measure([*python, "-m", f"{__package__}._plain", job, json.dumps(told)], environment=PEER_ENVIRONMENT)

    ours, theirs = measure([*python, "-m", "gpt_speedrun.train_gpt", *config, f"run.dir={trained}"]), plain("train")
    plain_step = json.loads((folder / "plain.json").read_text())["step_seconds"]
    _show("a step, ms", 1000 * read_summary(trained)["train_seconds"] / case.steps, 1000 * plain_step)
    _show(f"train, {case.steps} steps, s", ours.seconds, theirs.seconds)
    _show("train, MB", ours.megabytes, theirs.megabytes)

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
        _show(f"{command}, s", measure([*SPEEDRUN, command, *words]).seconds, sum(plain(j).seconds for j in plain_jobs))
