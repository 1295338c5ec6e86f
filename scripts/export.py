"""Write a run's weights, config, tokenizer and code to a folder, with no optimizer state.

from gpt_speedrun.scripts.export import load
model, tokenizer, config = load("DIR")

With --format hf, `transformers` loads the folder, and this package is not needed.
"""

__lazy_modules__ = ["gpt_speedrun.configs.trained", "gpt_speedrun.harness", "gpt_speedrun.scripts._hf_export"]

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from gpt_speedrun.configs.trained import load
from gpt_speedrun.harness import checkpoint, probe
from gpt_speedrun.harness.config_files import to_yaml
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.files import filling, user_path, write_text
from gpt_speedrun.harness.run_folder import CONFIG, WEIGHTS
from gpt_speedrun.harness.source import Source
from gpt_speedrun.scripts._hf_export import write

MODELS = "a run folder, an export or hf:owner/name"


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=MODELS)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", choices=["speedrun", "hf"], default="speedrun", help="hf is for `transformers`")


def run(args: Namespace) -> None:
    out = user_path(args.out).resolve()  # or `new/..` would pass for a new folder
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} is not empty; name a new folder with --out")
    model, tokenizer, config = trained = load(args.run, "cpu", "export")

    source = Source()
    source.add_user_modules()
    source.recipes.clear()  # they may name the owner's files
    # Only what builds the model: an export is for sharing, and the run's config names its owner's files.
    shape = {"seq_len": model.context, "batch_tokens": model.context, "windows": config.train.windows[-1:]}
    needed, form = {"data": tokenizer.settings(), "model": asdict(config.model), "train": shape}, ""
    with filling(out):
        if args.format == "hf":
            form = f", as a {write(trained, needed, source, out)}"
        else:
            tokenizer.save(out)
            checkpoint.write(out / WEIGHTS, checkpoint.Checkpoint(0, 0.0, model.state_dict(), {}, probe.outputs(model)))
            source.archive(out)
            write_text(out / CONFIG, to_yaml(needed))  # last, so that a folder with a config is whole
    print(f"exported {sum(p.numel() for p in model.parameters()):,} parameters to {out}{form}")
