"""Read one file or Hugging Face dataset as UTF-8, with SEPARATOR before each document."""

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]

import atexit
import bz2
import codecs
import csv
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

import pyarrow as pa
import pyarrow.parquet as pq

from .config import HUB_PREFIX, DataConfig, DataError
from .cuts import SEPARATOR

COMPRESSED = (".gz", ".xz", ".bz2", ".zst", ".zstd")
BACKUPS = (".bak", ".orig", ".old")
JSON_LINES = (".jsonl", ".jsonlines", ".jl", ".ndjson", ".ldjson", ".json")
PARQUET = (".parquet", ".parq", ".pq")
TABLES = {".csv": ",;\t|", ".tsv": "\t", ".tab": "\t"}  # the delimiters that each may have
RECORDS = (*JSON_LINES, *PARQUET, *TABLES)
MAX_RECORD_CHARS = 1 << 26
BLOCK_CHARS = 1 << 16
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x1a]|\A%PDF-")


def read_file(path: Path, config: DataConfig) -> Iterator[bytes]:
    """A plain file is one document, of any size. JSON Lines, tables and Parquet hold one in each record."""
    kind, _ = suffixes(path)
    if kind in PARQUET:
        return _documents(_parquet_records(path, config), f"{path}, row", config)
    _refuse_mojibake(path, config)
    if kind in TABLES:
        return _documents(_table_records(path, config), f"{path}, line", config)
    if kind in JSON_LINES and not (kind == ".jl" and _is_julia(path, config)):
        return _documents(_json_records(path, config), f"{path}, line", config)
    return _plain_text(path, config)


def read_hub(name: str, config: DataConfig) -> Iterator[bytes]:
    """Stream `hf:owner/name[/subset][:split]`."""
    return _documents(_hub_records(name), f"{name}, row", config)


def is_binary(path: Path, config: DataConfig) -> bool:
    """Whether a file is no kind of text. Text in the wrong encoding is not binary: reading it says what to set."""
    if suffixes(path)[0] in (".txt", ".md", *RECORDS):
        return False
    with _open_bytes(path) as file:
        head = file.read(8192)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    return _CONTROL.search(head.decode(config.encoding, "replace")) is not None


def suffixes(path: Path) -> tuple[str, str]:
    """The lower-case extensions of a file's format and of its compression: all that reading takes from its name."""
    *_, kind, last = (
        "",
        "",
        *(found for suffix in path.suffixes if (found := suffix.lower().rstrip("~")) not in BACKUPS),
    )
    return (kind, last) if last in COMPRESSED else (last, "")


def _is_julia(path: Path, config: DataConfig) -> bool:
    """Julia's sources are named .jl too, and cannot start with a brace."""
    with _open_text(path, config) as file:
        return not file.read(BLOCK_CHARS).lstrip("\ufeff \t\n").startswith("{")


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    openers: dict[str, Any] = {"": open, ".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
    try:
        with openers.get(suffixes(path)[1], _open_zstd)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _open_zstd(path: Path, mode: str) -> IO[bytes]:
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
        f"{place}: not {config.encoding} text{sign}; convert this file from its own encoding, as with "
        f"`iconv -f cp1252 -t {config.encoding}`, or if all files share it, set data.encoding (--encoding for prepare)"
    )


def _refuse_mojibake(path: Path, config: DataConfig) -> None:
    """An encoding such as cp1252 would read a UTF-8 file without an error, as other characters."""
    if codecs.lookup(config.encoding).name.startswith("utf-8"):
        return
    try:
        with _open_bytes(path) as file:
            blocks = codecs.iterdecode(iter(lambda: file.read(BLOCK_CHARS), b""), "utf-8")
            accented = sum(not block.isascii() for block in blocks)
    except UnicodeDecodeError:
        return
    if accented:
        raise DataError(
            f"{path} is UTF-8, not {config.encoding}; convert the files that are not, as with "
            f"`iconv -f {config.encoding} -t utf-8`, and leave out data.encoding (--encoding for prepare)"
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


def _lines(path: Path, config: DataConfig) -> Iterator[str]:
    with _open_text(path, config) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS), ""), 1):
            if len(line) == MAX_RECORD_CHARS:
                raise DataError(
                    f"{path}, line {number}: over the limit of {MAX_RECORD_CHARS:,} characters a line; "
                    "save so long a document as a plain text file, which has no limit"
                )
            _to_utf8(line, path, number, config)
            yield line.removeprefix("\ufeff")


def _json_records(path: Path, config: DataConfig) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_lines(path, config), 1):
        if line := line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"{path}, line {number}: broken JSON ({getattr(error, 'msg', 'too large a value')}); "
                    "JSON Lines has one whole object a line, so mend it or leave the file out of data.source"
                ) from None


def _table_records(path: Path, config: DataConfig) -> Iterator[tuple[int, Any]]:
    """The first row names the columns. The delimiter is the one that parts the text's column from the others."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    first = next((line for line in _lines(path, config) if line.strip()), "")
    delimiters = TABLES[suffixes(path)[0]]
    fitting = (d for d in delimiters if config.text_column in next(csv.reader([first], delimiter=d), []))
    reader = csv.reader(_lines(path, config), delimiter=next(fitting, delimiters[0]), strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = next(rows, [config.text_column])
        if (count := header.count(config.text_column)) != 1:
            raise _wrong_column(f"{path}, first row", "is there twice" if count else "is missing", header, config)
        column = header.index(config.text_column)
        for row in rows:
            if len(row) != len(header):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
            yield reader.line_num, {config.text_column: row[column]}
    except csv.Error as error:
        raise DataError(
            f"{path}, line {reader.line_num}: broken table ({error}); put a text that holds a delimiter, a quote or a "
            'line break in quotes, with each " doubled'
        ) from None


def _parquet_records(path: Path, config: DataConfig) -> Iterator[tuple[int, Any]]:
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
