"""Turn text into shards in the speedrun's format, named *_train_*.bin and *_val_*.bin."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpt_speedrun.data import DataConfig, prepare
from gpt_speedrun.harness.files import user_path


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
        "--vocab-size", type=int, default=default.vocab_size, metavar="N", help="257 (bytes) to 50257 (GPT-2, default)"
    )
    parser.add_argument(
        "--text-column", default=default.text_column, metavar="NAME", help="the text field of records (default: text)"
    )
    parser.add_argument("--encoding", default=default.encoding, metavar="NAME", help="of text files (default: utf-8)")
    parser.add_argument("--stream-tokens", type=int, metavar="N", help="stop each hf: source after about N tokens")


def run(args: Namespace) -> None:
    config = DataConfig(args.source, args.val, args.vocab_size, text_column=args.text_column, encoding=args.encoding)
    train, val = prepare(config, user_path(args.out), print, args.stream_tokens)
    print(f"wrote {train:,} training and {val:,} validation tokens to {args.out}")
