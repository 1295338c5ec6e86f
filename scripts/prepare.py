"""Turn text into shards in the speedrun's format, named *_train_*.bin and *_val_*.bin."""

import gc
import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpt_speedrun.data import DataConfig, prepare, settled
from gpt_speedrun.data.config import GPT2, TOKENIZER_FILE, TRAIN
from gpt_speedrun.data.shards import MANIFEST
from gpt_speedrun.harness.files import user_path

TRAINED_VOCAB_SIZE = 8192


def arguments(parser: ArgumentParser) -> None:
    default = DataConfig()
    parser.add_argument("source", nargs="+", metavar="SOURCE", help="a file, folder or glob, hf:owner/name, or stdlib")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write the shards to")
    parser.add_argument(
        "--val",
        action="append",
        metavar="SOURCE",
        help="validation text; may be repeated (default: hold out a tenth)",
    )
    parser.add_argument(
        "--tokenizer",
        default=GPT2,
        metavar="NAME",
        help=f"{GPT2} (default), hf:owner/name, a {TOKENIZER_FILE}, or `{TRAIN}` to train one on the training text",
    )
    parser.add_argument(
        "--vocab-size",
        type=int,
        metavar="N",
        help=f"257 (bytes) to 50257 (default) of GPT-2's ids; or the size to train (default: {TRAINED_VOCAB_SIZE})",
    )
    parser.add_argument(
        "--text-column", default=default.text_column, metavar="NAME", help="the text field of records (default: text)"
    )
    parser.add_argument("--encoding", default=default.encoding, metavar="NAME", help="of text files (default: utf-8)")
    parser.add_argument("--stream-tokens", type=int, metavar="N", help="stop each hf: source after about N tokens")


def run(args: Namespace) -> None:
    gc.set_threshold(200_000)  # a tokenizer is many small objects, and none of them is garbage
    config = DataConfig(
        args.source, args.val, text_column=args.text_column, encoding=args.encoding, tokenizer=args.tokenizer
    )
    if args.tokenizer == TRAIN:
        config.vocab_size = TRAINED_VOCAB_SIZE
    if args.vocab_size is not None:
        config.vocab_size = args.vocab_size
        if args.tokenizer != TRAIN:
            config = settled(config, insisted=["data.vocab_size"])
    train, val = prepare(config, out := user_path(args.out), print, args.stream_tokens)
    print(f"wrote {train:,} training and {val:,} validation tokens to {args.out}")
    if (out / TOKENIZER_FILE).exists():
        size = json.loads((out / MANIFEST).read_bytes())["vocab_size"]
        print(f"their tokenizer, of {size:,} ids, is {args.out / TOKENIZER_FILE}")
