"""What wandb's real client records offline, which is all that `wandb sync` uploads."""

import json
import os
import signal
import socket
from functools import partial

import pytest
from forking import Run
from running import ROOT, TINY, wandb_records
from test_train_resume import signal_at


def on_a_named_host(then, train_gpt, rank):
    socket.gethostname = lambda: "private-host"
    os.environ |= dict.fromkeys(["USER", "LOGNAME"], "private-user")
    then(train_gpt, rank)


def test_a_resumed_run_keeps_its_steps_and_names_no_host_user_or_path(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(3000))))
    arguments = [*TINY, f"data.source=[{tmp_path / 'book.txt'}]", "wandb.mode=offline"]
    for step, status in ((7, 143), (99, 0)):
        prepare = partial(on_a_named_host, signal_at(step, signal.SIGTERM))
        assert "wandb" not in Run(tmp_path / "run", *arguments, prepare=prepare).ends_with(status)

    first, second = map(wandb_records, sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb")))
    rows = [record.history for record in first + second if record.HasField("history")]
    ours = [json.loads(item.value_json) for row in rows for item in row.item if "step" in (item.key, *item.nested_key)]
    assert [row.step.num for row in rows] == ours == [0, 6, 10, 12]
    assert len({record.run.run_id for record in first + second if record.HasField("run")}) == 1
    sent = str(first + second)
    assert "book.txt" in sent and "update_ratio/blocks.1" in sent and "lr_scale" in sent
    for private in ("private-host", socket.gethostname() + '"', "private-user", tmp_path.parent, ROOT, '"/'):
        assert str(private) not in sent
