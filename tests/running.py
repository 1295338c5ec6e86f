"""Launching real runs from tests, and reading what they wrote."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TRAINER = str(ROOT / "train_gpt.py")
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}

# A model and a run that take a fraction of a second.
TINY = [
    "smoke",
    "model.width=32",
    "model.head_dim=16",
    "model.ngram_rows=256",
    "train.steps=12",
    "train.seq_len=16",
    "train.batch_tokens=192",
    "train.val_every=6",
    "data.val_tokens=112",
]
# Spares each process listing and fingerprinting the whole standard library. It is one document.
ONE_FILE = f"data.source={argparse.__file__}"


def python(ranks=0):
    """The start of a command that runs a script under plain Python, or under torchrun with so many ranks."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(torchrun if ranks else [])]


def run(*command, status=0, env=None, cwd=None):
    environment = os.environ | ENVIRONMENT | (env or {})
    done = subprocess.run(
        list(map(str, command)), env=environment, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def speedrun(*arguments, **options):
    return run(sys.executable, "-m", "gpt_speedrun.scripts", *arguments, **options)


def train(folder, *arguments):
    """Run the trainer in this process, which saves starting torch again. Returns its exit status."""
    from gpt_speedrun import train_gpt

    return train_gpt.main([*arguments, f"run.dir={folder}"])


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def curve(folder, key="train_loss"):
    return [row[key] for row in metrics(folder) if key in row]


def wandb_records(path):
    """A .wandb file is a 7-byte header, then records that each follow a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, records = path.read_bytes(), 7, []
    while place < len(content):
        end = place + 7 + int.from_bytes(content[place + 4 : place + 6], "little")
        records.append(Record.FromString(content[place + 7 : end]))
        place = end
    return records
