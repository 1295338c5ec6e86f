"""Ranks that stand for nodes, each with its own folder and command, fail together and never for being slow."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from forking import CONTEXT, rank_main
from running import ONE_FILE, ROOT, TINY, summary
from test_train_resume import signal_at

from gpt_speedrun.harness import watch
from gpt_speedrun.harness.summary import resume_advice

RUN = [*TINY, ONE_FILE, "model.layers=1", "train.steps=6", "run.dir=run"]


def node_main(folder, arguments, environment, fault):
    os.chdir(folder)
    watch.GRACE = 0.2
    rank_main(arguments, environment, "output", fault)


def two_nodes(root, *commands, faults=(None, None)):
    """Each node's exit status and output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    processes, folders = [], [root / "0", root / "1"]
    for rank, (folder, command, fault) in enumerate(zip(folders, commands, faults, strict=True)):
        folder.mkdir(exist_ok=True)
        (folder / "output").write_text("")
        environment = shared | {"RANK": str(rank), "WORLD_SIZE": "2"}
        processes.append(CONTEXT.Process(target=node_main, args=(folder, command, environment, fault), daemon=True))
        processes[-1].start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes], [(folder / "output").read_text() for folder in folders]


def before_data(action, train_gpt, rank):
    open_corpus = train_gpt.open_corpus
    train_gpt.open_corpus = lambda *arguments: action() or open_corpus(*arguments)


def forever():
    threading.Event().wait()


BUSY = partial(before_data, forever)


def assert_refused(result, words):
    statuses, outputs = result
    assert statuses == [2, 2], outputs
    assert all(output.count("\n") == 1 and words in output for output in outputs), outputs


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([*RUN, "train.stepz=1"], RUN, "unknown key train.stepz"),
        (RUN, [*RUN, "train.stepz=1"], "unknown key train.stepz"),
        ([*RUN, "train.stepz=1"], [*RUN, "train.stepz=1"], "unknown key train.stepz"),
        (RUN, [*RUN, "seed=1"], "differ in seed: 0 on rank 0, 1 on rank 1"),
        (["run"], ["run"], "run is not a config file, a run folder"),
    ],
)
def test_a_bad_command_on_any_node_ends_both(tmp_path, first, second, words):
    assert_refused(two_nodes(tmp_path, first, second), words)


@pytest.mark.parametrize("order", [1, -1])
def test_missing_data_ends_a_node_that_is_still_preparing_its_own(tmp_path, order):
    command = [*RUN, "data.source=nowhere"]
    assert_refused(two_nodes(tmp_path, command, command, faults=[None, BUSY][::order]), "nowhere")


def load_forever(train_gpt, rank):
    train_gpt.load = lambda arguments: forever()


def test_a_bad_command_ends_a_first_node_that_is_still_fitting_its_run_to_the_text(tmp_path):
    assert_refused(two_nodes(tmp_path, RUN, [*RUN, "train.stepz=1"], faults=[load_forever, None]), "train.stepz")


def test_nodes_with_different_text_are_refused(tmp_path):
    for rank in (0, 1):
        (tmp_path / f"{rank}.txt").write_text(" ".join(map(str, range(rank, 3000))))
    statuses, outputs = two_nodes(tmp_path, *([*RUN, f"data.source=../{rank}.txt"] for rank in (0, 1)))
    assert statuses == [2, 2] and all("differ in their training data" in output for output in outputs)


def die():
    time.sleep(0.3)  # for the other to get stuck
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("order", [1, -1])
def test_a_death_ends_a_node_that_is_busy(tmp_path, order):
    statuses, outputs = two_nodes(tmp_path, RUN, RUN, faults=[partial(before_data, die), BUSY][::order])
    assert statuses[::order] == [-signal.SIGKILL, 1]
    assert "error: lost contact" in outputs[::order][1] and "Traceback" not in outputs[::order][1]


def test_a_bug_shows_its_traceback_on_its_own_node_only(tmp_path):
    statuses, outputs = two_nodes(tmp_path, RUN, RUN, faults=[None, partial(before_data, partial(divmod, 1, 0))])
    assert statuses == [1, 1] and "Traceback" in outputs[1]
    assert "error: rank 1 on " in outputs[0] and "ZeroDivisionError" in outputs[0] and "Traceback" not in outputs[0]


def never_start(train_gpt, rank):
    watch.JOIN = timedelta(seconds=0.5)
    if rank:
        sys.exit(3)


def test_a_node_that_never_starts_is_given_up(tmp_path):
    statuses, outputs = two_nodes(tmp_path, RUN, RUN, faults=[never_start] * 2)
    assert statuses == [1, 3] and "could not all connect" in outputs[0]


def slow_second(train_gpt, rank):
    """Preparing takes longer than the wait for a silent node, and than any ordinary collective may."""
    watch.SILENCE = timedelta(seconds=2)
    connect = watch.dist.init_process_group

    def impatient(backend, store, **options):
        assert store.timeout > watch.JOIN  # NCCL's ranks meet in it after compiling
        connect(backend, store=store, timeout=watch.SILENCE, **options)

    watch.dist.init_process_group = impatient
    before_data(partial(time.sleep, 3 * rank), train_gpt, rank)


def test_a_slow_node_is_waited_for(tmp_path):
    statuses, outputs = two_nodes(tmp_path, RUN, RUN, faults=[slow_second] * 2)
    assert statuses == [0, 0], outputs


def test_only_the_first_node_needs_the_run_folder(tmp_path):
    assert two_nodes(tmp_path, RUN, RUN, faults=[signal_at(4, signal.SIGTERM), None])[0] == [143, 143]
    shutil.move(tmp_path / "0/run", tmp_path / "1")
    assert_refused(two_nodes(tmp_path, RUN, RUN), "not on rank 0's node")
    shutil.move(tmp_path / "1/run", tmp_path / "0")
    statuses, outputs = two_nodes(tmp_path, ["run"], ["run"])
    assert statuses == [0, 0] and "resuming from step 4" in outputs[0]
    assert summary(tmp_path / "0/run")["status"] == "finished" and not (tmp_path / "1/run").exists()


NODES = {"LOCAL_WORLD_SIZE": "8", "GROUP_WORLD_SIZE": "2", "MASTER_ADDR": "first"}
TORCHRUN = "-m torch.distributed.run --nproc_per_node 8 --nnodes 2 --node_rank 0 --master_addr first"


@pytest.mark.parametrize(
    ("program", "environment", "start"),
    [
        ("my code/train_gpt.py", {}, "PYTHON 'my code/train_gpt.py'"),
        ("train_gpt.py", NODES, f"PYTHON {TORCHRUN} train_gpt.py"),
        ("old/source.zip", NODES, f"PYTHON {TORCHRUN} old/source.zip train"),
        ("scripts/__main__.py", {"SPEEDRUN_COMMAND": "my code/speedrun"}, "'my code/speedrun' train"),
        ("bin/speedrun", {}, "PYTHON -m gpt_speedrun.scripts train"),
    ],
)
def test_a_shell_reads_the_resume_command_as_meant(program, environment, start, monkeypatch):
    monkeypatch.setattr(sys, "argv", [program])
    monkeypatch.setattr(sys, "executable", "PYTHON")
    monkeypatch.setattr(os, "environ", environment)
    command = resume_advice(Path("-it's a $run (1)")).splitlines()[1]
    words = subprocess.check_output(["/bin/sh", "-c", f"printf '%s\\n' {command}"], text=True, env={})
    assert words.splitlines() == [*shlex.split(start), "./-it's a $run (1)"]


def test_the_slurm_script_has_slurm_end_all_nodes_and_passes_its_arguments_whole(tmp_path):
    for name, body in {"scontrol": "echo a; echo b", "srun": "printf '%s\\n' \"$@\""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {f"SLURM_{name}": "2" for name in ("JOB_NODELIST", "CPUS_PER_TASK", "JOB_NUM_NODES", "JOB_ID")}
    job["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    words = subprocess.check_output(["bash", ROOT / "scripts/nodes.slurm", "my run"], text=True, env=job).splitlines()
    assert "--kill-on-bad-exit=1" in words[: words.index("torchrun")]
    assert words[-3:] == ["a:29500", "train_gpt.py", "my run"]
