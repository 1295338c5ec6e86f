"""Whole runs, as users launch them."""

import json
import math
import os
import pty
import re
import subprocess
import sys
import termios

import forking
import pytest
from forking import Run
from running import (
    ENVIRONMENT,
    ONE_FILE,
    TINY,
    TRAINER,
    curve,
    metrics,
    python,
    run,
    speedrun,
    summary,
    train,
    wandb_records,
)

from gpt_speedrun.configs.schema import MISTAKES, load
from gpt_speedrun.harness.config_files import settings
from gpt_speedrun.harness.errors import UsageError


def test_smoke_meets_its_target_and_leaves_a_whole_folder(tmp_path):
    output = speedrun("train", "smoke", cwd=tmp_path).stdout
    (folder,) = (tmp_path / "logs").iterdir()
    result, rows, config = summary(folder), metrics(folder), load(["smoke"])
    assert "Met the target" in output and folder.name in output and "softmax_muon" in output
    assert (result["format"], result["status"], result["world_size"]) == (1, "finished", 1)
    assert result["tokens"] == config.train.steps * config.train.batch_tokens
    assert 0 < result["seconds_to_target"] <= result["train_seconds"] < result["wall_seconds"]
    assert [row["step"] for row in rows] == list(range(config.train.steps + 1))
    assert rows[0]["val_loss"] == pytest.approx(math.log(257))
    log = (folder / "log.txt").read_text()
    assert "def train_step" in log and "class SoftmaxMuon" in log
    logged = re.findall(r"^step:\d+/\d+ val_loss:(\S+) train_time:\d+ms step_avg:\S+ms$", log, re.MULTILINE)
    assert logged == [f"{loss:.4f}" for loss in curve(folder, "val_loss")]
    assert settings(load([str(folder / "config.yaml")])) == settings(config)


def test_each_hidden_optimizer_beats_frozen_matrices_and_each_head_optimizer_learns(tmp_path):
    small = ["smoke", "model.ngrams=0", "model.value_embeddings=0", "model.layers=1", "data.val_tokens=4096"]
    small += ["train.seq_len=32", "train.batch_tokens=1024", "train.val_every=0"]

    def final_loss(*changes):
        folder = tmp_path / "_".join(changes)
        Run(folder, *small, *changes).ends_with(0)
        return summary(folder)["val_loss"]

    frozen = final_loss("optim.hidden.muon.lr=0")
    for name in ("muon", "soap", "shampoo", "adamw"):
        assert final_loss(f"optim.hidden.use={name}") < frozen - 0.2, name
    for name in ("adamw", "muon", "soap"):
        assert final_loss(f"optim.head.use={name}", "train.steps=40") < math.log(257) / 2, name


def test_softmax_muon_is_given_the_datas_distribution(tmp_path):
    from gpt_speedrun.data import Tokenizer
    from gpt_speedrun.harness.checkpoint import read_latest

    Run(tmp_path / "run", *TINY).ends_with(0)
    chances = read_latest(tmp_path / "run", print).optim["head.weight/probabilities"]
    assert [int(chances.argmax())] == Tokenizer(257).encode(" ")
    assert chances.max() > 0.1 * chances.sum()


ADAMW = [*TINY, "optim.hidden.use=adamw", "optim.head.use=adamw"]


def test_torchrun_matches_one_process(tmp_path):
    Run(tmp_path / "one", *ADAMW).ends_with(0)
    run(*python(ranks=2), TRAINER, *ADAMW, f"run.dir={tmp_path / 'two'}")
    assert summary(tmp_path / "two")["world_size"] == 2
    for key in ("train_loss", "val_loss"):
        assert curve(tmp_path / "two", key) == pytest.approx(curve(tmp_path / "one", key), abs=1e-4)


ONE_STEP = [*ADAMW, ONE_FILE, "train.steps=1", "model.zero_init=false", "train.candidates=64", "data.val_tokens=40"]


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "unsplit"
    Run(folder, *ONE_STEP).ends_with(0)
    return folder


@pytest.mark.parametrize(("ranks", "micro_tokens"), [(1, 48), (2, 48), (4, 48), (5, 192)])
def test_gradients_and_validation_do_not_depend_on_the_split(tmp_path, unsplit, ranks, micro_tokens):
    """After one step, Adam's first moment is the gradient times a constant. Five ranks share 12 and 3 rows unevenly."""
    import torch

    from gpt_speedrun.harness.checkpoint import read_latest

    Run(tmp_path / "split", *ONE_STEP, f"train.micro_tokens={micro_tokens}", ranks=ranks).ends_with(0)
    whole, split = (read_latest(folder, print).optim for folder in (unsplit, tmp_path / "split"))
    assert whole["blocks.0.mlp.up.weight/exp_avg"].norm() > 0
    for name, expected in whole.items():
        assert torch.dist(split[name].double(), expected.double()) <= 1e-5 * expected.double().norm() + 1e-8, name
    assert curve(tmp_path / "split", "val_loss") == pytest.approx(curve(unsplit, "val_loss"), abs=1e-5)


SCHEDULES = ["train.batch_ramp=[1,2]", "train.windows=[4,0]", "train.candidates=[64,0]", "model.unigram_bias=true"]


def test_the_warm_up_leaves_no_trace(tmp_path):
    for name in ("true", "false"):
        Run(tmp_path / name, *TINY, *SCHEDULES, "optim.hidden.use=soap", f"train.warm_up={name}").ends_with(0)
    assert curve(tmp_path / "true") == curve(tmp_path / "false")


def forbid_compiling_on_the_clock(train_gpt, rank):
    import functools

    import torch

    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # the same guards, with no C++ build
    train_step, stats = train_gpt.train_step, torch._dynamo.utils.counters["stats"]

    def watched(*arguments):
        graphs, loss = stats["unique_graphs"], train_step(*arguments)
        assert sys._getframe(1).f_code.co_name == "rehearse" or stats["unique_graphs"] == graphs > 0
        return loss

    train_gpt.train_step = watched


def test_nothing_compiles_on_the_clock_and_the_checkpoint_fits_a_plain_model(tmp_path):
    from gpt_speedrun.scripts.export import load as load_trained

    arguments = [*TINY, *SCHEDULES, "model.layers=1", "train.compile=true"]
    Run(tmp_path / "run", *arguments, prepare=forbid_compiling_on_the_clock).ends_with(0)
    assert load_trained(tmp_path / "run").model.head.weight.any()
    assert not [name for name in summary(tmp_path / "run")["modules"] if not name.endswith(".py")]  # compiled kernels


def test_an_uncompiled_run_does_not_wait_for_the_compiler_to_load(tmp_path):
    command = [sys.executable, "-X", "importtime", TRAINER, *TINY, "optim.hidden.use=soap", f"run.dir={tmp_path}"]
    imported = run(*command).stderr
    assert " torch\n" in imported and " torch._dynamo\n" not in imported


def test_without_a_compiler_it_runs_uncompiled(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "running uncompiled" in Run(tmp_path / "auto", *TINY, "train.compile=auto").ends_with(0)
    assert "train.compile=false would work" in Run(tmp_path / "forced", *TINY, "train.compile=true").ends_with(2)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("train.stepz=1", "train.steps"),
        ("data.source=nowhere.txt", "nowhere.txt"),
        ("data.source=short.txt", "too little"),
        ("data.source=shards", "a_train_0.bin"),
        ("model.ngram_rows=1e13", "out of memory"),
    ],
)
def test_a_mistake_is_one_line_and_makes_no_run_folder(tmp_path, argument, words):
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "shards").mkdir()
    for name in ("a_train_0.bin", "a_val_0.bin"):
        (tmp_path / "shards" / name).write_bytes(b"junk" * 1000)
    launch = speedrun if "nowhere" in argument else forking.speedrun  # once with all that the imports may print
    error = launch("train", "smoke", argument, status=2, cwd=tmp_path).stderr
    assert error.count("\n") == 1 and (words in error or words.replace("train", "val") in error)
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(
    "key", ["model.width", "model.layers", "model.mlp_ratio", "model.value_embeddings", "train.batch_tokens"]
)
def test_a_size_that_cannot_fit_is_refused_before_any_memory_is_taken(tmp_path, key):
    for size in (10**7 if key == "model.width" else 2**42, 2**70):
        with pytest.raises(MISTAKES, match=f"out of memory|{key}"):
            train(tmp_path / "run", *TINY, f"{key}={size}")
    assert not (tmp_path / "run").exists()


def test_a_run_writes_nothing_into_its_own_text(tmp_path):
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(3000))))
    for folder in tmp_path, tmp_path / "logs" / "run":
        with pytest.raises(UsageError, match="part of the text"):
            train(folder, *TINY, f"data.source={tmp_path}")
    assert [path.name for path in tmp_path.iterdir()] == ["book.txt"]


def test_on_a_terminal_with_no_login_there_is_a_bar_and_an_offline_wandb_run(tmp_path):
    pytest.importorskip("wandb")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("WANDB")}
    environment |= ENVIRONMENT | {"HOME": str(tmp_path), "MY_SECRET": "hunter2hunter2", "TQDM_MININTERVAL": "0"}
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [sys.executable, TRAINER, *TINY, f"run.dir={tmp_path / 'run'}"]
    process = subprocess.Popen(command, env=environment, stdin=theirs, stdout=theirs, stderr=theirs)
    screen = b""
    while b"Run folder" not in screen and b"Traceback" not in screen:
        screen += os.read(ours, 4096)
    assert process.wait(60) == 0
    assert re.search(r"step 12/12, loss \S+ [\d,]+ tokens/s, \S+ left", screen.decode())

    (path,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    sent = {}
    for record in wandb_records(path):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        if "val_loss" in row:
            sent[row["step"]] = row["val_loss"]
    assert sent == {row["step"]: row["val_loss"] for row in metrics(tmp_path / "run") if "val_loss" in row}
    assert not any(b"hunter2hunter2" in file.read_bytes() for file in tmp_path.glob("run/**/*") if file.is_file())
    assert not list(path.parent.glob("files/*"))
