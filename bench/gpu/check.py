"""Takes the parts of `check-gpu` in turn, and remembers in figures.jsonl which of them have ended."""

import json
import os
import time
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gpt_speedrun.configs.schema import MISTAKES, load
from gpt_speedrun.harness.analysis.revisions import frozen_source
from gpt_speedrun.harness.analysis.runner import digest
from gpt_speedrun.harness.clock import process_seconds
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import user_path
from gpt_speedrun.harness.run_folder import whole_lines
from gpt_speedrun.scripts._checkout import ROOT
from gpt_speedrun.scripts._racing import count_gpus

from .parts import Parts
from .processes import OutOfTime
from .trainer import ENTRY, SHORT_STEPS, Trainer, random_text

# The parts, most valuable first, with an estimate of their seconds on one H100 with 16 cores. None is measured yet.
ESTIMATES = {
    **{"compile": 180, "step": 110, "fineweb": 60, "idle": 60, "nccl": 80},
    **{"peer": 300, "entry": 150, "fp8": 100},
    **{"graphs": 80, "start": 120, "whole": 130, "tests": 100, "kernels": 50, "optim": 80},
}
TRACK_PARTS = ("peer", "entry", "fp8")
RANDOM_TOKENS, REHEARSAL_TOKENS = 2**24, 2000
REHEARSAL = (
    *("data.vocab_size=257", "data.val_tokens=64", "model.width=16", "model.layers=3", "model.value_embeddings=1"),
    *("model.ngram_rows=64", "train.steps=4", "train.seq_len=16", "train.batch_tokens=384", "train.compile=false"),
)


def report(path: Path, name: str, **figures: object) -> None:
    line = json.dumps({"name": name, **figures})
    with path.open("a", encoding="utf-8") as file:
        print(line, file=file)
    print(line, flush=True)


def check(args: Namespace) -> None:
    named, settings = [word for word in args.word if "=" not in word], [word for word in args.word if "=" in word]
    if unknown := [part for part in named if part not in ESTIMATES]:
        raise UsageError(f"{unknown[0]} is not a part; choose from {', '.join(ESTIMATES)}")
    if not args.minutes > 0:
        raise UsageError(f"--minutes is {args.minutes:g}; it must be positive, such as 9.5")
    settings = [*REHEARSAL, *settings] if args.rehearse else settings
    vocab_size = load([ENTRY, *settings]).data.vocab_size
    has_text = any(setting.startswith("data.source=") for setting in settings)
    possible = [part for part in ESTIMATES if has_text or args.rehearse or part not in TRACK_PARTS]
    if set(named) - set(possible):
        raise UsageError("the GPU track needs its text; add data.source=TRAIN data.val_source=VAL")
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"], gpus = "", 0
    elif not (gpus := count_gpus()):
        raise UsageError("check-gpu needs a CUDA GPU and found none; --rehearse tries its parts on the CPU")

    out = user_path(args.out or f"logs/check-gpu{'-rehearsal' if args.rehearse else ''}").absolute()
    out.mkdir(parents=True, exist_ok=True)
    if not has_text:
        text = random_text(out, vocab_size, REHEARSAL_TOKENS if args.rehearse else RANDOM_TOKENS)
        settings = [f"data.source={text}", *settings]
    deadline = time.monotonic() - process_seconds() + 60 * args.minutes
    with frozen_source(ROOT) as source:
        trainer, figures = Trainer(out, source, settings, deadline), out / "figures.jsonl"
        parts = Parts(trainer, partial(report, figures), gpus, args.seeds)
        # This prepares the text, and changes with it, the code, the recipes and the settings.
        key = digest([args.seeds, gpus, *(trainer.entry(name, trainer.short(name)).digest() for name in SHORT_STEPS)])
        earlier = map(json.loads, [] if named else whole_lines(figures))
        faults = {row["part"]: row["failed"] for row in earlier if row.get("key") == key}
        faults |= take_turns(parts, named or [part for part in possible if part not in faults], key)
    if left := [part for part in named or possible if part not in faults]:
        print(f"Out of time. The same command goes on with: {', '.join(left)}")
    if failed := [part for part, fault in faults.items() if fault]:
        raise SystemExit(f"these parts failed; name one to try it again: {', '.join(failed)}")
    print(f"Figures: {figures}")


def take_turns(parts: Parts, names: Sequence[str], key: str) -> dict[str, str | None]:
    """Run parts while there is time. For each that ended, why it failed or None."""
    faults: dict[str, str | None] = {}
    for name in names:
        began = time.monotonic()
        if faults and began + ESTIMATES[name] > parts.trainer.deadline:
            break
        print(f"== {name}", flush=True)
        try:
            getattr(parts, name)()
            faults[name] = None
        except MISTAKES as error:  # GPU time is scarce, so the other parts still get theirs
            faults[name] = str(error)
        except OutOfTime:
            break
        parts.report(f"end of {name}", part=name, failed=faults[name], seconds=round(time.monotonic() - began), key=key)
    return faults
