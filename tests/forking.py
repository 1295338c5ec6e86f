"""Real training processes that start in milliseconds, by forking a server that has already imported torch."""

import atexit
import gc
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path
from subprocess import CompletedProcess

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloaded"])
STREAMS = "stdout", "stderr"


def settle(environment, output):
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def python_main(arguments, environment, output):
    os.setpgid(0, 0)
    settle(environment, output)
    run, sys.argv = (runpy.run_module, arguments[1:]) if arguments[0] == "-m" else (runpy.run_path, arguments)
    run(sys.argv[0], run_name="__main__")


class Python:
    """`python ARGUMENTS` in a process group of its own, with as much of Popen as `check-gpu` uses."""

    def __init__(self, arguments, environment, output):
        self.process = CONTEXT.Process(target=python_main, args=(arguments, environment, output), daemon=True)
        self.process.start()
        self.pid, self.wait = self.process.pid, self.process.join

    def poll(self):
        return self.process.exitcode


def speedrun_main(arguments, environment, cwd, folder):
    settle(environment, folder / "stdout")
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    os.chdir(cwd)
    sys.argv[1:] = arguments
    runpy.run_module("gpt_speedrun.scripts", run_name="__main__", alter_sys=True)


def speedrun(*arguments, status=0, cwd=None):
    """As `running.speedrun`, for a test of anything but what the command imports."""
    with tempfile.TemporaryDirectory() as folder:
        job = list(map(str, arguments)), dict(os.environ), cwd or Path.cwd(), Path(folder)
        process = CONTEXT.Process(target=speedrun_main, args=job, daemon=True)
        process.start()
        process.join(120)
        done = CompletedProcess(arguments, process.exitcode, *(Path(folder, name).read_text() for name in STREAMS))
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def rank_main(arguments, environment, output, prepare):
    from gpt_speedrun import train_gpt
    from gpt_speedrun.configs.schema import MISTAKES
    from gpt_speedrun.harness.errors import one_line_exit

    settle(environment, output)
    if prepare:
        prepare(train_gpt, int(environment.get("RANK", 0)))
    try:
        with one_line_exit(*MISTAKES):
            sys.exit(train_gpt.main(arguments))
    finally:
        atexit.unregister(gc.collect)  # a fork ends without the interpreter's shutdown, which that prepares


class Run:
    """A run on so many ranks. `prepare(train_gpt, rank)` is called in each first, to set up a fault."""

    def __init__(self, folder, *arguments, ranks=1, prepare=None):
        self.folder, self.output = Path(folder), Path(f"{folder}.out")
        self.output.write_text("")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        arguments, self.processes = [*map(str, arguments), f"run.dir={folder}"], []
        for rank in range(ranks):
            environment = os.environ | (shared | {"RANK": str(rank)} if ranks > 1 else {})
            process = CONTEXT.Process(
                target=rank_main, args=(arguments, environment, self.output, prepare), daemon=True
            )
            process.start()
            self.processes.append(process)

    def alive(self):
        return any(process.is_alive() for process in self.processes)

    def until(self, condition):
        """Wait for `condition()`, or for the run to end."""
        deadline = time.monotonic() + 120
        while self.alive() and not condition():
            assert time.monotonic() < deadline, self.output.read_text()
            time.sleep(0.002)
        return self

    def step(self):
        path = self.folder / "metrics.jsonl"
        return path.read_text().count("\n") - 1 if path.exists() else -1

    def kill(self):
        for process in self.processes:
            process.kill()
        self.statuses()

    def statuses(self):
        for process in self.processes:
            process.join(120)
        return [process.exitcode for process in self.processes]

    def ends_with(self, status=0):
        assert set(self.statuses()) == {status}, self.output.read_text()
        return self.output.read_text()
