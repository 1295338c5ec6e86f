"""Write a run's weights, config, tokenizer and code to a folder, with no optimizer state.

from gpt_speedrun.scripts.export import load
model, tokenizer, config = load("DIR")
"""

__lazy_modules__ = [
    "torch",
    "gpt_speedrun.harness",
    "gpt_speedrun.harness.progress",
    "gpt_speedrun.model.gpt",
    "gpt_speedrun.model.ngrams",
]

import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch

from gpt_speedrun.configs import schema
from gpt_speedrun.data import Tokenizer, as_saved, run_tokenizer
from gpt_speedrun.harness import checkpoint, probe
from gpt_speedrun.harness.config_files import build, read_config, to_yaml
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import filling, user_path, write_text
from gpt_speedrun.harness.plan import Plan
from gpt_speedrun.harness.progress import warn
from gpt_speedrun.harness.run_folder import CONFIG, WEIGHTS, summary_if_any
from gpt_speedrun.harness.source import Source, original_code_advice
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.ngrams import Place, tables_at


class Trained(NamedTuple):
    model: "GPT"  # in quotes, or NamedTuple would import torch
    tokenizer: Tokenizer
    config: schema.Config


def load(folder: str | Path, device: str | None = None, command: str = "eval") -> Trained:
    """The model in an export or in a run folder's newest checkpoint, in fp32, on the GPU if there is one.

    Sharded tables stay in the host's memory.
    The config's `optim` is the default, whatever trained the model. A refusal shows how to run `command` instead.
    """
    folder = user_path(folder)
    if not folder.exists():
        raise UsageError(f"{folder} does not exist; name the run folder that `train` printed, or an export")
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{folder} is not a run folder or an export: it has no {CONFIG}")
    values = read_config(folder / CONFIG, schema.RECIPES)
    with original_code_advice(folder, command):
        config = build(schema.Config, {key: value for key, value in values.items() if not key.startswith("optim.")})
        config.check()
    config.data = as_saved(config.data.absolute(), folder)

    exported = (folder / WEIGHTS).exists()
    saved = checkpoint.read(folder / WEIGHTS) if exported else checkpoint.read_latest(folder, warn)
    if saved is None:
        raise UsageError(f"{folder} has no checkpoint; train it first with `speedrun train {shlex.quote(str(folder))}`")
    if not exported and saved.step < config.train.steps:
        warn(f"{folder} has not finished; this is its checkpoint at step {saved.step} of {config.train.steps}")
        config.train.windows = [Plan(config.train, config.data.vocab_size, 1).stage(saved.step - 1).window]
    with torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")), tables_at(Place(device="cpu")):
        model = GPT(config.model, config.data.vocab_size, config.train.seq_len).eval()
    tokenizer = run_tokenizer(config.data, summary_if_any(folder), folder)
    model.end_of_text = tokenizer.end_of_text
    with original_code_advice(folder, command):
        probe.load_checked(model, saved.model, saved.probe)
    return Trained(model.requires_grad_(False).eval(), tokenizer, config)


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def run(args: Namespace) -> None:
    out = user_path(args.out).resolve()  # or `new/..` would pass for a new folder
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} is not empty; name a new folder with --out")
    model, tokenizer, config = load(args.run, "cpu", "export")

    source = Source()
    source.add_user_modules()
    source.recipes.clear()  # they may name the owner's files
    # Only what builds the model: an export is for sharing, and the run's config names its owner's files.
    shape = {
        "seq_len": config.train.seq_len,
        "batch_tokens": config.train.seq_len,
        "windows": config.train.windows[-1:],
    }
    needed = {"data": tokenizer.settings(), "model": asdict(config.model), "train": shape}
    with filling(out):
        tokenizer.save(out)
        checkpoint.write(out / WEIGHTS, checkpoint.Checkpoint(0, 0.0, model.state_dict(), {}, probe.outputs(model)))
        source.archive(out)
        write_text(out / CONFIG, to_yaml(needed))  # last, so that a folder with a config is whole
    print(f"exported {sum(p.numel() for p in model.parameters()):,} parameters to {out}")
