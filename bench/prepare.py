"""Time `prepare` on text as many files and as one, beside `tokenizers` alone and nanoGPT's way.

`prepare` and `tokenizers` are timed as whole processes. The peers use every core and hold nothing out. nanoGPT's way,
`datasets.map` over tiktoken, is for GPT-2 only. It is timed from its imports until its tokens are on disk, and again
from `map` on, when the documents are already in an Arrow file.
"""

import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from gpt_speedrun.data import DataConfig, DataError, Tokenizer, open_tokenizer
from gpt_speedrun.data.bulk import usable_cores
from gpt_speedrun.data.config import GPT2, TRAIN
from gpt_speedrun.data.cuts import SEPARATOR
from gpt_speedrun.data.sources import find_text
from gpt_speedrun.scripts.prepare import TRAINED_VOCAB_SIZE

PEER = Path(__file__).with_name("_peer_tokenizers.py")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="*", default=["stdlib"], help="local text, repeated to size (default: stdlib)")
    parser.add_argument("--megabytes", type=float, default=100, help="how much text to prepare (default: 100)")
    parser.add_argument("--tokenizer", default=GPT2, metavar="NAME", help="as for `prepare` (default: gpt2)")
    parser.add_argument("--no-peer", action="store_true", help="time `prepare` alone")


def run(args: Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if args.tokenizer != TRAIN:
            open_tokenizer(DataConfig(tokenizer=args.tokenizer)).save(folder)  # any download happens off the clock
        files = _write_text(args.source, args.megabytes, folder)
        print(f"{args.megabytes:g} MB of text on {usable_cores()} cores")
        for label, text in (f"{files:,} files", "many"), ("one file", "one.txt"):
            options = "--out", folder / f"{text}.shards", "--tokenizer", args.tokenizer
            seconds, peak = _time_python("-m", "gpt_speedrun.scripts", "prepare", folder / text, *options)
            print(f"{f'prepare, {label}':<30}{seconds:7.2f} s, peak memory {peak:.0f} MB")
        if not args.no_peer:
            seconds, peak = _time_python("-P", PEER, folder, TRAINED_VOCAB_SIZE * (args.tokenizer == TRAIN))
            print(f"{f'tokenizers, {files:,} files':<30}{seconds:7.2f} s, peak memory {peak:.0f} MB")
        if not args.no_peer and args.tokenizer == GPT2:
            for label, seconds in zip((f"{files:,} files", "from Arrow"), _time_nanogpt(folder), strict=True):
                print(f"{f'datasets.map, {label}':<30}{seconds:7.2f} s")


def _write_text(source: list[str], megabytes: float, folder: Path) -> int:
    (folder / "many").mkdir()
    with (folder / "one.txt").open("wb") as whole:
        for number, document in enumerate(_endless(source), 1):
            text = b"%d\n%b\n" % (number, document)  # numbered, so that no document is a copy of another
            (folder / "many" / f"{number:07d}.txt").write_bytes(text)
            whole.write(text)
            if whole.tell() >= megabytes * 1e6:
                break
    return number


def _endless(source: list[str]) -> Iterator[bytes]:
    text = find_text(source, "train", DataConfig(), print)
    if not any(text.read_local()):
        raise DataError(f"{', '.join(source)} holds no local text to repeat; give files, or stdlib")
    return (part.removeprefix(SEPARATOR) for _ in count() for part in text.read_local())


def _time_python(*words: object) -> tuple[float, float]:
    """The seconds and the peak megabytes of the whole process."""
    command = [sys.executable, *map(str, words)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = "".join(process.stdout or [])
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise DataError(f"{' '.join(command)} failed: " + output.strip().rpartition("\n")[2])
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


# These two are not nested, because on Python 3.15 `datasets` can only pickle a function that it can import.
def _read(folder: str) -> Iterator[dict[str, str]]:
    for path in sorted(Path(folder).iterdir()):
        yield {"text": path.read_text(encoding="utf-8")}


def _tokenize(example: dict[str, str], encoding: Any) -> dict[str, object]:
    ids = [*encoding.encode_ordinary(example["text"]), encoding.eot_token]
    return {"ids": ids, "length": len(ids)}


def _time_nanogpt(folder: Path) -> tuple[float, float]:
    start = time.perf_counter()
    import datasets

    datasets.disable_progress_bars()
    tokenize = partial(_tokenize, encoding=Tokenizer().encoding)
    documents = datasets.Dataset.from_generator(partial(_read, str(folder / "many")), cache_dir=str(folder / "arrow"))
    loaded = time.perf_counter()
    encoded = documents.map(tokenize, remove_columns=["text"], num_proc=usable_cores(), new_fingerprint="encoded")
    with (folder / "train.bin").open("wb") as file:
        for batch in encoded.with_format("numpy").iter(1024):
            np.concatenate(batch["ids"]).astype(np.uint16).tofile(file)
    end = time.perf_counter()
    return end - start, end - loaded
