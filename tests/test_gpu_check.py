"""`check-gpu` from end to end, with tiny CPU runs standing in for the GPU's."""

import json
import math
import subprocess

import numpy as np
import pytest
from forking import Run
from running import ROOT, speedrun

from gpt_speedrun import scripts
from gpt_speedrun.bench import kernels, optim
from gpt_speedrun.harness.analysis import runner
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.scripts import check_gpu

TINY = [
    *("data.vocab_size=257", "data.val_tokens=64", "train.seq_len=16", "train.batch_tokens=384", "train.steps=3"),
    *("model.width=16", "model.layers=2", "model.value_embeddings=1", "model.ngram_rows=64", "train.compile=false"),
]


def check(*words):
    dispatch(scripts, "speedrun", None, ["check-gpu", *map(str, words)])


@pytest.fixture
def launched(monkeypatch):
    """The settings of each run, and each other command, that was started. The benchmarks only read their flags."""
    started = []

    def launch(source, ranks, settings, folder):
        started.append(settings)
        folder.parent.mkdir(parents=True, exist_ok=True)
        (config := source / "next_run.yaml").write_text(json.dumps(settings))
        Run(folder, config, ranks=ranks).ends_with(0)

    def call(command, **_):
        started.append(command[2:])
        if command[2] == "pytest":
            return 1
        dispatch(scripts, "speedrun", None, command[3:])
        return 0

    monkeypatch.setattr(runner, "launch_trainer", launch)
    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr(check_gpu, "count_gpus", lambda: 1)
    monkeypatch.setattr(check_gpu, "RANDOM_TOKENS", 4096)
    for benchmark in (kernels, optim):
        monkeypatch.setattr(benchmark, "run", lambda args: None)
    return started


def figures(folder):
    return {row["name"]: row for row in map(json.loads, (folder / "figures.jsonl").read_text().splitlines())}


def test_a_failed_part_leaves_the_others_their_figures(launched, tmp_path):
    with pytest.raises(SystemExit, match=r"these parts failed: tests$"):
        check(*TINY, "--out", tmp_path)
    found = figures(tmp_path)
    assert str(ROOT / "tests" / "test_gpu_cuda_training.py") in launched[0]
    assert found["kernels"]["passed"] and found["optim"]["passed"] and "peer" not in found
    assert found["fineweb"]["status"] == "finished"
    assert found["track3"]["step_ms"] == pytest.approx(384_000 / found["track3"]["tokens_per_second"])
    extra = found["track3 SOAP"]["step_ms"] / found["track3"]["step_ms"] - 1
    assert found["SOAP"]["extra_step_time"] == pytest.approx(extra)


def test_text_that_is_missing_fails_only_the_parts_that_read_it(launched, tmp_path):
    with pytest.raises(SystemExit, match=r"these parts failed: step$"):
        check("step", "kernels", *TINY, f"data.source={tmp_path / 'absent'}", "--out", tmp_path)
    assert "absent" in figures(tmp_path)["step"]["failed"] and figures(tmp_path)["kernels"]["passed"]


def test_the_track_tunes_on_other_tokens_and_repeats_no_run(launched, tmp_path, monkeypatch):
    monkeypatch.setattr(check_gpu, "SCALES", {check_gpu.PEER: (0.01, 1.0), check_gpu.ENTRY: (1.0,)})
    for split in ("train", "val"):
        (np.arange(1200) % 7).astype(np.uint16).tofile(tmp_path / f"{split}.bin")
    settings = [word for word in TINY if not word.startswith("train.steps")]
    monkeypatch.setattr(
        check_gpu, "load", lambda words, load=check_gpu.load: load([words[0], "train.steps=4", *words[1:]])
    )
    check(*check_gpu.TRACK_PARTS, *settings, f"data.source={tmp_path}", "--seeds", 2, "--out", tmp_path / "out")
    runs = [(run["seed"], run["data.val_offset"], run["train.steps"]) for run in launched]
    assert runs == [(0, 64, 3), (0, 64, 3), (1, 0, 3), (2, 0, 3), (0, 64, 4), (1, 0, 4), (2, 0, 4)]
    assert [run["optim.hidden.muon.lr"] for run in launched[:3]] == [0.00025, 0.025, 0.025]
    peer, entry = (figures(tmp_path / "out")[name] for name in ("peer", "entry"))
    assert launched[-1]["train.target_loss"] == peer["target"] == math.ceil(50 * sum(peer["val_losses"])) / 100
    assert entry["share_of_peer_time"] == entry["train_seconds"] / peer["train_seconds"]


@pytest.mark.parametrize("command", [["check-gpu"], ["bench", "kernels"]])
def test_with_no_gpu_it_ends_with_one_line(command, tmp_path):
    error = speedrun(*command, status=2, env={"CUDA_VISIBLE_DEVICES": ""}, cwd=tmp_path).stderr
    assert "needs a CUDA GPU" in error and error.count("\n") == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("word", "advice"), [("steps", "choose from tests, step"), ("peer", "add data.source"), ("train.step=1", "mean")]
)
def test_a_mistake_is_found_before_any_gpu_time_is_spent(word, advice):
    with pytest.raises(UsageError, match=advice):
        check(word)
