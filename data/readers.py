"""Read one file or Hugging Face dataset as UTF-8, with SEPARATOR before each document."""

import atexit
import bz2
import codecs
import gc
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .bulk import SEPARATOR
from .config import HUB_PREFIX, DataConfig, DataError

COMPRESSED = (".gz", ".xz", ".bz2", ".zst", ".zstd")
JSON_LINES = (".jsonl", ".ndjson", ".json")
MAX_RECORD_CHARS = 1 << 26
BLOCK_CHARS = 1 << 16
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x1a]|\A%PDF-")


def read_file(path: Path, config: DataConfig) -> Iterator[bytes]:
    """A plain file is one document, of any size. JSON Lines and Parquet hold one in each record."""
    kind, _ = suffixes(path)
    if kind == ".parquet":
        return _documents(_parquet_records(path, config), f"{path}, row", config)
    if kind in JSON_LINES:
        return _documents(_json_records(path, config), f"{path}, line", config)
    return _plain_text(path, config)


def read_hub(name: str, config: DataConfig) -> Iterator[bytes]:
    """Stream `hf:owner/name[/subset][:split]`."""
    return _documents(_hub_records(name), f"{name}, row", config)


def is_binary(path: Path, config: DataConfig) -> bool:
    """Whether a file is no kind of text. Text in the wrong encoding is not binary: reading it says what to set."""
    if suffixes(path)[0] in (".txt", ".md", ".parquet", *JSON_LINES):
        return False
    with _open_bytes(path) as file:
        head = file.read(8192)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    return _CONTROL.search(head.decode(config.encoding, "replace")) is not None


def suffixes(path: Path) -> tuple[str, str]:
    """The lower-case extensions of a file's format and of its compression: all that reading takes from its name."""
    last = path.suffix.lower()
    return (Path(path.stem).suffix.lower(), last) if last in COMPRESSED else (last, "")


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    openers: dict[str, Any] = {"": open, ".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
    try:
        with openers.get(suffixes(path)[1], _open_zstd)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _open_zstd(path: Path, mode: str) -> IO[bytes]:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(path.open(mode), "zstd"))


@contextmanager
def _open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Parquet is read from its end, so a compressed file is unpacked first."""
    with _open_bytes(path) as file:
        if suffixes(path)[1]:
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(file, unpacked)
                yield unpacked
        else:
            yield file


@contextmanager
def _open_text(path: Path, config: DataConfig) -> Iterator[IO[str]]:
    """Line ends become LF. A byte that is not in the encoding becomes a surrogate, for `_to_utf8` to locate."""
    try:
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, config.encoding, "surrogateescape")
    except UnicodeError:
        raise _wrong_encoding(str(path), config) from None


def _to_utf8(text: str, path: Path, first_line: int, config: DataConfig) -> bytes:
    try:
        bad = text.find("\0")  # UTF-16 read as UTF-8 has one in every other place
        if bad < 0:
            return text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
    line = first_line + text.count("\n", 0, bad)
    raise _wrong_encoding(f"{path}, line {line}", config, " (it holds a NUL)" if text[bad] == "\0" else "")


def _wrong_encoding(place: str, config: DataConfig, sign: str = "") -> DataError:
    return DataError(
        f"{place}: not {config.encoding} text{sign}; set data.encoding (--encoding for prepare) to the file's own, "
        "such as cp1252 or utf-16"
    )


def _plain_text(path: Path, config: DataConfig) -> Iterator[bytes]:
    """Less one final line break, so that a file gives the same tokens with it and without."""
    with _open_text(path, config) as file:
        lead, line = SEPARATOR, 1
        block = file.read(BLOCK_CHARS).removeprefix("\ufeff")
        while block:
            following = file.read(BLOCK_CHARS)
            if text := _to_utf8(block if following else block.removesuffix("\n"), path, line, config):
                yield lead + text
            if following:
                line += text.count(b"\n")
            lead, block = b"", following


def _documents(records: Iterable[tuple[int, Any]], place: str, config: DataConfig) -> Iterator[bytes]:
    for number, record in records:
        if not isinstance(record, Mapping):
            raise DataError(
                f'{place} {number}: not a JSON object; write one a line, as {{"{config.text_column}": "..."}}'
            )
        if config.text_column not in record:
            raise _wrong_column(f"{place} {number}", "is missing", record, config)
        text = record[config.text_column]
        if text is None or text == "":
            continue
        if not isinstance(text, str):
            raise _wrong_column(f"{place} {number}", f"holds {type(text).__name__}, not text", record, config)
        try:
            yield SEPARATOR + text.encode()
        except UnicodeEncodeError:  # JSON can escape half of a surrogate pair, which tiktoken too reads as U+FFFD
            yield SEPARATOR + text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _wrong_column(place: str, fault: str, columns: Iterable[str], config: DataConfig) -> DataError:
    return DataError(
        f"{place}: column {config.text_column!r} {fault}; set data.text_column (--text-column for prepare) "
        f"to one of {list(columns)[:20]}"
    )


def _json_records(path: Path, config: DataConfig) -> Iterator[tuple[int, Any]]:
    with _open_text(path, config) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS), ""), 1):
            if len(line) == MAX_RECORD_CHARS:
                raise DataError(
                    f"{path}, line {number}: over the limit of {MAX_RECORD_CHARS:,} characters a line; "
                    "save so long a document as a plain text file, which has no limit"
                )
            _to_utf8(line, path, number, config)
            if line := line.removeprefix("\ufeff").strip():
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise DataError(
                        f"{path}, line {number}: broken JSON ({getattr(error, 'msg', 'too large a value')}); "
                        "JSON Lines has one whole object a line, so mend it or leave the file out of data.source"
                    ) from None


def _parquet_records(path: Path, config: DataConfig) -> Iterator[tuple[int, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with _open_seekable(path) as file:
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            if config.text_column not in table.schema_arrow.names:
                raise _wrong_column(str(path), "is missing", table.schema_arrow.names, config)
            batches = table.iter_batches(256, columns=[config.text_column], use_threads=False)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from None


def _let_arrow_finish() -> None:
    """A Parquet stream that is left early has Arrow's threads still reading ahead through a Python file.

    They abort the process if the interpreter ends under them, and Arrow offers no way to join them.
    """
    gc.collect()
    time.sleep(0.5)


def _hub_records(name: str) -> Iterator[tuple[int, Any]]:
    parts = re.fullmatch(r"([\w.-]+/[\w.-]+)(?:/([^:]+))?(?::(.+))?", name.removeprefix(HUB_PREFIX))
    if not parts:
        raise DataError(f"{name} names no dataset; write hf:owner/name, or hf:owner/name/subset:split")
    repo, subset, split = parts.groups()
    try:
        import datasets

        atexit.unregister(_let_arrow_finish)  # once, however many streams there are
        atexit.register(_let_arrow_finish)
        yield from enumerate(datasets.load_dataset(repo, subset, split=split or "train", streaming=True), 1)
    except Exception as error:  # the library passes on the errors of every format and transport under it
        raise DataError(f"cannot read {name}: {' '.join(str(error).split())[:300]}") from None
