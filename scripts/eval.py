"""Score a trained model: loss and bits per byte on any text, or HellaSwag.

With neither --text nor --hellaswag, the text is the run's own validation slice.
"""

__lazy_modules__ = [
    "tqdm",
    "gpt_speedrun.configs.trained",
    "gpt_speedrun.data",
    "gpt_speedrun.data.hellaswag",
    "gpt_speedrun.data.loader",
    "gpt_speedrun.harness.device",
    "gpt_speedrun.harness.progress",
    "gpt_speedrun.model.evaluate",
    "gpt_speedrun.model.kernels.cross_entropy",
]

import json
import math
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import islice

from tqdm import tqdm

from gpt_speedrun.configs.origin import Origin
from gpt_speedrun.configs.trained import Trained, load
from gpt_speedrun.data import open_corpus, read_tokens, text_bytes
from gpt_speedrun.data.hellaswag import questions
from gpt_speedrun.data.loader import scoring_rows
from gpt_speedrun.harness.device import tune_process
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.progress import warn
from gpt_speedrun.harness.run_folder import SUMMARY, read_summary
from gpt_speedrun.model.evaluate import ending_losses, frequency_bands, total_losses
from gpt_speedrun.model.kernels.cross_entropy import sum_exp_alone
from gpt_speedrun.scripts.export import MODELS


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=MODELS)
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--text", nargs="+", metavar="SOURCE", help="a file, folder, glob or hf:owner/name")
    task.add_argument("--hellaswag", nargs="?", const="", metavar="FILE", help="from Hugging Face, or from JSON Lines")
    parser.add_argument("--limit", type=int, metavar="N", help="score only the first N tokens or questions")
    parser.add_argument("--seq-len", type=int, metavar="N", help="a shorter context than the model was trained at")
    parser.add_argument("--by-frequency", action="store_true", help="also the loss on frequent and rare tokens apart")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def score_text(trained: Trained, args: Namespace) -> dict[str, float]:

    model, tokenizer, config = trained
    seq_len = args.seq_len or config.train.val_row
    if seq_len > model.context:
        raise UsageError(f"--seq-len is {seq_len}; the model's context is {model.context}, so use that or less")
    if args.text:
        tokens = read_tokens(replace(config.data, source=args.text), tokenizer, warn, args.limit and args.limit + 1)
        if len(tokens) < 2:
            raise UsageError(f"{' '.join(args.text)} has no text to score")
        inputs, targets = scoring_rows(tokens, min(seq_len, len(tokens) - 1))
    else:
        if not (folder := Origin.find(args.run).folder) or not (folder / SUMMARY).exists():
            raise UsageError(f"{args.run} has no validation text of its own; name some with --text")
        data, train_row = replace(config.data, skip_tokens=0), min(seq_len, config.train.seq_len)
        corpus = open_corpus(data, train_row, 1, warn, read_summary(folder))
        if corpus.val_fingerprint != read_summary(folder).get("val_fingerprint"):
            raise UsageError(f"the validation text has changed since {args.run} was trained; name some with --text")
        inputs, targets = corpus.val_rows(seq_len)
        targets.ravel()[args.limit or targets.size :] = -1
    bands = frequency_bands(targets) if args.by_frequency else {}
    totals = total_losses(model, inputs, targets, config.train.windows[-1], [*bands.values()] or [targets >= 0])
    nats, scored = sum(totals), targets[targets >= 0]
    figures = {"tokens": len(scored), "loss": nats / len(scored)}
    if args.text or not tokenizer.refusal:  # bytes can be counted only by the tokenizer that made the ids
        text = replace(config.data, source=args.text)
        size = text_bytes(text, tokenizer, tokens, not args.limit) if args.text else corpus.val_text(args.limit)[1]
        figures["bits_per_byte"] = nats / math.log(2) / max(size, 1)
    for (band, chosen), total in zip(bands.items(), totals, strict=False):
        figures |= {f"{band}_tokens": int(chosen.sum()), f"{band}_loss": total / int(chosen.sum())}
    return figures


def score_hellaswag(trained: Trained, args: Namespace) -> dict[str, float]:

    model, tokenizer, config = trained
    if not (asked := list(islice(questions(args.hellaswag), args.limit))):
        raise UsageError(f"{args.hellaswag} has no questions")
    right = 0
    for context, endings, answer in tqdm(asked, disable=None, leave=False):
        prompt = [tokenizer.end_of_text, *tokenizer.encode(context)]
        options = [tokenizer.encode(f" {ending}") for ending in endings]
        losses = ending_losses(model, prompt, options, config.train.windows[-1])
        right += losses.index(min(losses)) == answer
    return {"questions": len(asked), "accuracy": right / len(asked)}


def run(args: Namespace) -> None:
    for option, value in (("--limit", args.limit), ("--seq-len", args.seq_len)):
        if value is not None and value < 1:
            raise UsageError(f"{option} is {value}; it must be at least 1")
    if args.by_frequency and args.hellaswag is not None:
        raise UsageError("--by-frequency divides the loss on text, and --hellaswag has none; give one of them")

    tune_process()
    trained = load(args.run)
    trained.model.kernels = replace(trained.model.kernels, sum_exp=sum_exp_alone)
    figures = (score_text if args.hellaswag is None else score_hellaswag)(trained, args)
    print(json.dumps(figures) if args.json else "\n".join(f"{name:<16}{round(x, 4)}" for name, x in figures.items()))
