"""FineWeb and hf: sources, through the real Hugging Face clients. They read their settings at import, in a child."""

import hashlib
import json
import os
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpt_speedrun.data import DataConfig, DataError, open_corpus

TOKENS = 4001
RANK = """
import sys
from huggingface_hub import constants
from gpt_speedrun.data import DataConfig, DataError, open_corpus
constants.DOWNLOAD_CHUNK_SIZE = 1000
try:
    corpus = open_corpus(DataConfig("fineweb10B", shuffle=False), 100, int(sys.argv[1]), lambda line: None)
    print(corpus.train_rows(0, corpus.rows_per_pass, 0)[::40, 0].tolist())
except DataError as error:
    print(error)
"""


def shard(name):
    tokens = int(name[-10:-4]) + np.arange(TOKENS)
    return struct.pack("<3i", 20240520, 1, TOKENS).ljust(1024, b"\0") + tokens.astype("<u2").tobytes()


class Hub(BaseHTTPRequestHandler):
    """Serves the shards. The first transfer of shard 2 breaks after 3,000 bytes."""

    def do_HEAD(self):
        self.reply()

    def do_GET(self):
        name, start, body = self.reply()
        if body:
            self.server.transfers.append((name, start))
            self.wfile.write(body[:3000] if (name, start) == ("fineweb_train_000002.bin", 0) else body)

    def reply(self):
        folder, name = self.path.rsplit("/", 1)
        if folder != "/datasets/kjj0/fineweb10B-gpt2/resolve/main" or name in self.server.refused:
            self.send_error(404)
            return name, 0, b""
        data, start = shard(name), int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
        self.send_response(206 if start else 200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()
        return name, start, data[start:]

    def log_message(self, *args):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.transfers, server.refused = [], set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def environment(tmp_path, **settings):
    kept = {key: value for key, value in os.environ.items() if not key.upper().endswith("_PROXY") and key[:3] != "HF_"}
    return kept | {"HF_HOME": str(tmp_path / "hf"), "SPEEDRUN_CACHE": str(tmp_path / "cache")} | settings


def test_fineweb_fetches_what_the_run_needs_once_and_resumes(tmp_path, hub, monkeypatch):
    env = environment(tmp_path, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_DISABLE_TELEMETRY="1")

    def start(train_tokens, ranks=1):
        command = [sys.executable, "-c", RANK, str(train_tokens)]
        processes = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for _ in range(ranks)]
        return [process.communicate(timeout=120)[0].strip() for process in processes]

    assert start(8000, ranks=2) == ["[1, 2]"] * 2
    names = ["fineweb_val_000000.bin", *(f"fineweb_train_00000{number}.bin" for number in (1, 2, 3))]
    assert hub.transfers == [(names[0], 0), (names[1], 0), (names[2], 0), (names[2], 3000)]

    folder = tmp_path / "cache/fineweb10B"
    hub.refused = {names[3]}
    assert start(8001)[0].startswith(f"cannot download {names[3]}")
    assert not (folder / names[3]).exists()

    hub.transfers, hub.refused = [], set()
    (folder / names[1]).write_bytes(shard(names[1])[:-10])
    (elsewhere := folder / ".download-node2/shard.incomplete").parent.mkdir()
    elsewhere.write_bytes(b"another node is writing this")
    assert start(8001) == ["[1, 2, 3]"]
    assert list(folder.glob(".download-*/*")) == [elsewhere]
    assert hub.transfers == [(names[1], 0), (names[3], 0)]
    assert all((folder / name).read_bytes() == shard(name) for name in names)

    monkeypatch.setenv("SPEEDRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # a later start needs no client
    assert open_corpus(DataConfig("fineweb10B"), 100, 4000, print).rows_per_pass == 40


def test_fineweb_needs_the_whole_vocabulary():
    with pytest.raises(DataError, match=r"set data\.vocab_size=50257"):
        open_corpus(DataConfig("fineweb10B", vocab_size=8192), 8, 8, print)


STREAM = """
from gpt_speedrun.data import DataConfig, DataError, Tokenizer, bulk, read_tokens
bulk.BATCH_BYTES = 100
for name in "hf:owner/lines", "hf:owner/lines:validation", "hf:owner/table", "hf:owner/missing", "hf:nonsense":
    try:
        print(Tokenizer(257).decode_bytes(read_tokens(DataConfig(name), Tokenizer(257), print, limit=14)))
    except DataError as error:
        print(error)
"""


def test_datasets_are_streamed(tmp_path):
    pytest.importorskip("datasets")
    for name in "lines", "table":
        (tmp_path / "owner" / name).mkdir(parents=True)
    (tmp_path / "owner/lines/train.jsonl").write_text(json.dumps({"text": "two\nlines"}))
    (tmp_path / "owner/lines/validation.jsonl").write_text(json.dumps({"text": "held"}))
    rows = pa.table({"text": [f"row {number}" for number in range(10_000)]})
    pq.write_table(rows, tmp_path / "owner/table/train.parquet", row_group_size=100)
    env = environment(tmp_path, HF_HUB_OFFLINE="1", PYTHONPATH=str(Path(__file__).parents[1]))
    output = subprocess.check_output([sys.executable, "-c", STREAM], env=env, cwd=tmp_path, text=True, timeout=120)
    *read, missing, nonsense = output.replace("<|endoftext|>", "|").splitlines()
    assert read == [r"b'|two\nlines'", "b'|held'", "b'|row 0|row 1|r'"]
    assert missing.startswith("cannot read hf:owner/missing")
    assert "write hf:owner/name" in nonsense
