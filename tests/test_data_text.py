"""Text as people have it gives the tokens of a clean copy, or an error that says what to set."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpt_speedrun.data import DataConfig, DataError, Tokenizer, prepare, read_tokens, readers

DOCUMENTS = ["naïve café\n\nsecond paragraph", "a line\u2028separator", "東京 🙂"]
PLAIN = "naïve café\n\nsecond paragraph\n"
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
COMPRESS = {
    ".gz": gzip.compress,
    ".XZ": lzma.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
SAVED_AS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
}


def read(source, say=print, **settings):
    tokenizer = Tokenizer(257)
    tokens = read_tokens(DataConfig(str(source), **settings), tokenizer, say)
    return tokenizer.decode_bytes(tokens).decode().split("<|endoftext|>")[1:]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.mark.parametrize("form", SAVED_AS)
def test_ways_to_save_a_file(tmp_path, form):
    assert read(write(tmp_path / "mes données [1]" / "a b.TXT", SAVED_AS[form](PLAIN))) == DOCUMENTS[:1]
    assert read(write(tmp_path / "mes données [1]" / "a b.JSONL", SAVED_AS[form](LINES))) == DOCUMENTS
    assert read(tmp_path / "mes données [1]" / "*.JSONL") == DOCUMENTS


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_whole_joined_and_cut_short(tmp_path, suffix):
    data = COMPRESS[suffix](LINES.encode())
    assert read(write(tmp_path / f"a.jsonl{suffix}", data + data)) == 2 * DOCUMENTS
    assert read(write(tmp_path / f"book{suffix}", COMPRESS[suffix](PLAIN.encode()))) == DOCUMENTS[:1]
    for damaged in data[:-9], b"not compressed at all":
        with pytest.raises(DataError, match=r"cannot read .*b\.jsonl"):
            read(write(tmp_path / f"b.jsonl{suffix}", damaged))


def test_json_lines_with_gaps(tmp_path):
    text = f'\n{LINES}  \n{{"text": ""}}\n{{"text": null}}\n\ufeff{{"text": "half \\ud83d"}}\n\n'
    assert read(write(tmp_path / "a.jsonl", text)) == [*DOCUMENTS, "half \ufffd"]


def test_a_long_file_is_one_document_and_its_lines_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK_CHARS", 7)
    assert read(write(tmp_path / "a.txt", SAVED_AS["crlf"](PLAIN * 9))) == [(PLAIN * 9)[:-1]]
    with pytest.raises(DataError, match="line 28:"):
        read(write(tmp_path / "a.txt", (PLAIN * 9).encode() + b"caf\xe9"))


@pytest.mark.parametrize("name", ["a.jsonlines", "a.JL", "a.ndjson", "a.ldjson", "a.jsonl.bak", "a.jsonl~"])
def test_other_names_for_json_lines(tmp_path, name):
    assert read(write(tmp_path / name, LINES)) == DOCUMENTS


def test_julia_is_not_json_lines(tmp_path):
    assert read(write(tmp_path / "a.jl", "f(x) = 2x\n")) == ["f(x) = 2x"]


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.csv.gz", "\t")])
def test_a_table_has_one_document_a_row(tmp_path, name, delimiter, quoting, form):
    texts, table = [*DOCUMENTS, '"Yes," she said;\tno', "NA", "007", "long " * 30_000], io.StringIO()
    rows = [["id", "body"], *enumerate(texts), [], ["", ""], [9, ""]]
    csv.writer(table, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    data = SAVED_AS[form](table.getvalue())
    assert read(write(tmp_path / name, gzip.compress(data) if ".gz" in name else data), text_column="body") == texts


def test_a_column_that_no_file_has_is_not_ignored(tmp_path):
    config = DataConfig(str(write(tmp_path / "table.dat", "id,body\n1,text\n")), text_column="body")
    with pytest.raises(DataError, match=r"table\.dat is plain text by its name"):
        prepare(config, tmp_path / "out", print)


@pytest.mark.parametrize(("name", "text"), [("a.txt", "plain " * 20_000 + "café"), ("a.csv", "text\ncafé")], ids=len)
def test_one_file_in_another_encoding_is_to_be_converted(tmp_path, name, text):
    write(tmp_path / name, text)
    odd = write(tmp_path / "b.txt", "naïve".encode("cp1252"))
    with pytest.raises(DataError, match=r"b\.txt, line 1: .*convert this file.*iconv -f cp1252 -t utf-8"):
        read(tmp_path)
    with pytest.raises(DataError, match=f"{name} is UTF-8, not cp1252"):
        read(tmp_path, encoding="cp1252")
    write(odd, odd.read_text("cp1252"))
    assert [document[-4:] for document in read(tmp_path)] == ["café", "aïve"]


def test_parquet(tmp_path):
    pq.write_table(pa.table({"id": [1, 2, 3, 4], "body": [*DOCUMENTS, None]}), tmp_path / "a.Parquet", row_group_size=2)
    assert read(tmp_path, text_column="body") == DOCUMENTS
    with pytest.raises(DataError, match=r"'text' is missing; set data.text_column .*\['id', 'body'\]"):
        read(tmp_path)
    with pytest.raises(DataError, match="row 1: column 'id' holds int"):
        read(tmp_path, text_column="id")


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_parquet(tmp_path, suffix):
    pq.write_table(pa.table({"text": DOCUMENTS}), tmp_path / "a.parquet", row_group_size=2)
    data = COMPRESS[suffix]((tmp_path / "a.parquet").read_bytes())
    assert read(write(tmp_path / f"a.parquet{suffix}", data)) == DOCUMENTS
    with pytest.raises(DataError, match=r"cannot read .*b\.parquet"):
        read(write(tmp_path / f"b.parquet{suffix}", data[:-9]))


def test_a_folder_gives_its_text_and_counts_the_rest(tmp_path):
    for name, data in {
        "b/notes": "second",
        "a.md": "first",
        "empty.txt": "",
        ".git/HEAD": "ref: refs/heads/main",
        "b/logo.png": b"\x89PNG\r\n\x1a\n\0\0",
        "b/paper.pdf": b"%PDF-1.4\n%\xe2\xe3",
    }.items():
        write(tmp_path / name, data)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "b/pipe")
    said = []
    assert read(tmp_path, said.append) == ["first", "second"]
    assert "skipped 3 binary and 1 hidden" in said[0]
    assert read(tmp_path / "**") == ["first", "second"]


def test_a_skipped_name_that_is_not_utf8_can_be_printed(tmp_path):
    write(tmp_path / "a.txt", "text")
    write(tmp_path / os.fsdecode(b"caf\xe9.png"), b"\0")
    said = []
    assert read(tmp_path, said.append) == ["text"]
    assert said[0].encode().endswith(rb"'caf\udce9.png'")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding):
    write(tmp_path / "a.txt", f"plain\n{PLAIN}".encode(encoding))
    with pytest.raises(DataError, match=rf"a\.txt, line {2 if encoding == 'cp1252' else 1}: not utf-8 .*data.encoding"):
        read(tmp_path)
    assert read(tmp_path, encoding=encoding) == [f"plain\n{DOCUMENTS[0]}"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "cut', r"a\.jsonl, line 5: broken JSON"),
        ("a.jsonl", "[" * 100_000, "line 1: broken JSON"),
        ("a.jsonl", LINES + '{"body": "x"}', r"line 4: column 'text' is missing; set data.text_column .*\['body'\]"),
        ("a.jsonl", '{"text": ["x"]}', "line 1: column 'text' holds list"),
        ("a.jsonl", b'{"text": "x"}\n{"text": "caf\xe9"}', "line 2: not utf-8"),
        ("a.json", '[{"text": "x"}]', "line 1: not a JSON object"),
        ("notes.log", "wide".encode("utf-16"), "line 1: not utf-8"),
        ("a.txt", "one\ntwo\0", "line 2: .* holds a NUL"),
        ("a.csv", "id,body\n1,x", r"column 'text' is missing; set data.text_column .*\['id', 'body'\]"),
        ("a.csv", "text,text\nx,y", "column 'text' is there twice"),
        ("a.csv", "id,text\n1,x\n2,one, two", r"line 3: broken table \(3 fields under a header of 2"),
        ("a.csv", 'id,text\n1,"cut sho', "line 2: broken table"),
        ("a.tsv", 'id\ttext\n1\t"Yes," she said', "line 2: broken table"),
        ("a.csv", b"text\ncaf\xe9", "line 2: not utf-8"),
        ("a.parquet", "text", "cannot read .* as Parquet"),
        ("a.zip", b"PK\3\4\0\0", "holds no text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_files(tmp_path, name, data, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path / name, data))


def test_a_record_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARS", 20)
    with pytest.raises(DataError, match="line 1: over the limit of 20"):
        read(write(tmp_path / "a.jsonl", LINES))


@pytest.mark.parametrize("name", ["missing", "*.txt", "x" * 5000], ids=len)
def test_a_missing_source(tmp_path, name):
    with pytest.raises(DataError, match="no file or folder matches"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    "setting",
    [
        {"source": ""},
        {"source": []},
        {"val_source": ""},
        {"vocab_size": 256},
        {"vocab_size": 2**25},
        {"tokenizer": ""},
        {"val_tokens": 0},
        {"val_offset": -1},
        {"encoding": "base64"},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(DataError, match=f"data.{next(iter(setting))} is"):
        DataConfig(**setting).check()


def test_absolute_changes_only_local_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = DataConfig(["books/*.txt", "stdlib", "hf:a/b"], "fineweb10B").absolute()
    assert config == DataConfig([f"{tmp_path}/books/*.txt", "stdlib", "hf:a/b"], "fineweb10B")
    assert DataConfig("a", "b").absolute() == DataConfig(f"{tmp_path}/a", f"{tmp_path}/b")
