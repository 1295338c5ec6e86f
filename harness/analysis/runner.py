"""Carries out the runs of a race or a sweep, each at most once.

A run's folder is named by a hash of all that decides its result. So the same command finds its finished runs again,
and after any change to a config, the data or the code it finds none that are stale. Which data a run read, and which
modules of the user's own, is known only once it has run, so those are checked against its summary.
"""

import hashlib
import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from ..run_folder import summary_if_any
from ..source import content_hash
from .comparison import seconds_text
from .curves import Run
from .groups import Group
from .lanes import Lane, Lanes
from .revisions import environment, import_path
from .runs import read_folder
from .tables import plain

# Trains with the given settings, by dotted key, into the given run folder.
Launch = Callable[[Mapping[str, Any], Path, Lane], None]
# Says why the unfinished run in a folder is not worth going on with, if it is not.
Judge = Callable[[Path], str | None]
# The trainer's errors that a setting causes. Any other may be the machine's, as the operating system's always are.
SETTING_ERROR = re.compile(
    r"^(\[rank\d+\]: )?(error: (out of memory|(?!/)[^/\n]*\b(model|optim|train)\.\w)"
    r"|[\w.]*(Value|Memory|LinAlg|Assertion|ZeroDivision|Overflow)Error\b).*",
    re.M,
)
SYSTEM_ERROR = re.compile(r"\[Errno \d|\(os error \d|in use by another process")
DATA_CHANGED = "the data changed meanwhile; the same command starts anew on it, or goes on if you restore it"


class RunFailed(UsageError):
    """The trainer stopped with an error that says nothing about its config, such as a full disk."""


class BadSetting(UsageError):
    """A config cannot run: it is refused, or runs out of memory."""


class Dropped(Exception):
    """A trial was stopped early, as hopeless."""


class SourceChanged(UsageError):
    """The data, or a module of the user's own, changed between two runs. No copy of the source holds either."""


@dataclass(frozen=True)
class Entry:
    """A config to run over seeds."""

    name: str
    settings: Mapping[str, Any]  # every one, by dotted key
    context: str = ""  # all else that decides the result: the data, the code and the number of ranks
    source: Path = Path()  # the copy of the tree that runs it
    launch: Launch | None = None  # if not the runner's
    data: Mapping[str, str] = field(default_factory=dict)  # the fingerprints that its runs' summaries must have

    def changed(self, settings: Mapping[str, Any]) -> "Entry":
        return replace(self, settings={**self.settings, **settings})

    def digest(self) -> str:
        decisive = {key: value for key, value in self.settings.items() if not key.startswith(("seed", "wandb."))}
        return digest([decisive, self.context])


class Module(NamedTuple):
    """One of the user's own, as a run imported it."""

    source: Path  # the copy of the tree that ran
    name: str
    path: str
    hash: str


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def file_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", name).encode()[-60:].decode(errors="ignore").strip("._-") or "run"


def tell(text: str) -> None:
    """Progress goes to stderr, so that stdout holds the result alone."""
    print(f"{plain(text)}\n", end="", file=sys.stderr, flush=True)  # in one piece, since lanes share it


@dataclass
class Runner:
    folder: Path
    launch: Launch
    keep_checkpoints: bool = False
    lanes: Lanes = field(default_factory=Lanes)
    used: set[Path] = field(default_factory=set)  # each run folder so far
    modules: set[Module] = field(default_factory=set)  # that they imported
    hardware: set[str | None] = field(default_factory=set)  # that they ran on

    def place(self, entry: Entry, seed: int, part: str = "runs") -> Path:
        name = file_name(entry.name)
        return self.folder / part / f"{name}-{entry.digest()}" / f"{name}-seed{seed}"

    def run(self, entry: Entry, seed: int, part: str = "runs", judge: Judge = lambda _: None) -> Run:
        """The entry's run with this seed, in the subfolder `part`: read if it has ended, else trained or resumed.

        Call this within `lanes.map`, which lets Ctrl-C save the run.
        """
        folder = self.place(entry, seed, part)
        if is_damaged(folder) or edited(modules_of(folder, entry)) or read_other_data(folder, entry):
            set_aside(folder)
        earlier = has_ended(folder)
        if not earlier:
            self.train(entry, seed, folder, judge)
        self.use(folder, entry)
        if not earlier and (path := edited(self.modules.copy())):
            raise SourceChanged(f"{path} was edited meanwhile; the same command repeats the runs that used it")
        run = read_folder(folder)
        self.hardware.add(run.hardware)
        result = "diverged" if run.diverged else f"loss {run.loss:.4f} in {seconds_text(run.curve[-1].seconds)}"
        steps = entry.settings["train.steps"]
        tell(f"  {entry.name}, seed {seed}, {steps} steps: {result}{' (run earlier)' if earlier else ''}")
        return run

    def use(self, folder: Path, entry: Entry) -> None:
        self.used.add(folder)
        self.modules.update(modules_of(folder, entry))

    def train(self, entry: Entry, seed: int, folder: Path, judge: Judge) -> None:
        group = entry.settings.get("wandb.group") or self.folder.resolve().name
        try:
            with self.lanes.taken(give_up=lambda: judge(folder)) as lane:
                if not lane.must_stop():
                    (entry.launch or self.launch)({**entry.settings, "seed": seed, "wandb.group": group}, folder, lane)
        finally:
            reason = None if has_ended(folder) else judge(folder)
            if (reason or has_ended(folder)) and not self.keep_checkpoints:
                shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        if read_other_data(folder, entry):
            set_aside(folder)
            raise SourceChanged(DATA_CHANGED)
        if reason:
            self.use(folder, entry)
            raise Dropped(reason)
        if not has_ended(folder):
            if self.lanes.stopping():
                raise KeyboardInterrupt
            raise RunFailed(f"the run in {folder} failed, as shown above; the same command goes on from there")

    def interleave(self, entries: Sequence[Entry], seeds: Sequence[int], part: str = "runs") -> list[Group]:
        """Run every entry on every seed. They take turns at going first, so that a machine's drift hits all alike."""
        order = [((turn + i) % len(entries), seed) for turn, seed in enumerate(seeds) for i in range(len(entries))]
        runs = dict(zip(order, self.lanes.map(lambda job: self.run(entries[job[0]], job[1], part), order), strict=True))
        return [Group(entry.name, [runs[index, seed] for seed in seeds]) for index, entry in enumerate(entries)]

    def claim(self, kind: str, *terms: str) -> tuple[str, list[str]]:
        """A suffix for the files of a result, and what it rests on: the runs so far, and any other `terms`.

        A result only takes the place of one that rested on no more, such as the same race on fewer seeds.
        """
        basis = [*terms, *sorted(str(folder.relative_to(self.folder)) for folder in self.used)]

        def is_free(suffix: str) -> bool:
            path = self.folder / f"{kind}{suffix}.json"
            try:
                return not path.exists() or set(json.loads(path.read_bytes())["rests_on"]) <= set(basis)
            except (ValueError, LookupError, TypeError):
                return False

        return next(filter(is_free, (f"-{number}" if number > 1 else "" for number in count(1)))), basis


def has_ended(folder: Path) -> bool:
    return summary_if_any(folder).get("status", "interrupted") != "interrupted"


def is_damaged(folder: Path) -> bool:
    try:
        if has_ended(folder):
            read_folder(folder)
    except (UsageError, FileNotFoundError):
        return True
    return False


def read_other_data(folder: Path, entry: Entry) -> bool:
    summary = summary_if_any(folder)
    return "train_fingerprint" in summary and any(summary.get(key) != value for key, value in entry.data.items())


def modules_of(folder: Path, entry: Entry) -> list[Module]:
    imported = summary_if_any(folder).get("modules", {})
    return [Module(entry.source, name, then["path"], then["hash"]) for name, then in imported.items()]


def edited(modules: Iterable[Module]) -> Path | None:
    """The first of `modules` that its source would now find changed."""
    for module in modules:
        places = [*(Path(place, module.name) for place in import_path(module.source)), Path(module.path)]
        path = next(filter(Path.is_file, places), places[-1])
        if not path.is_file() or content_hash(path.read_bytes()) != module.hash:
            return path
    return None


def set_aside(folder: Path) -> None:
    names = (folder.with_name(f"{folder.name}.stale{number}") for number in count(1))
    folder.rename(next(name for name in names if not name.exists()))


def python_on(ranks: int) -> list[str]:
    """The start of a command that runs Python on so many ranks of this node."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [sys.executable, *(torchrun if ranks > 1 else [])]


def launch_trainer(
    source: Path, ranks: int, settings: Mapping[str, Any], folder: Path, lane: Lane, trial: bool = False
) -> None:
    """Train in a new process, which is left to save if its lane must stop.

    The errors of a `trial` are read, to raise BadSetting if its config is to blame.
    """
    config = source / f"run-{digest(str(folder))}.yaml"
    config.write_text(json.dumps({**settings, "run.dir": str(folder)}, ensure_ascii=False), encoding="utf-8")
    # torchrun answers every interrupt and divergence with a traceback, so its errors wait for a real failure.
    with tempfile.TemporaryFile("w+", errors="replace") as held:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # inherited, or Ctrl-C breaks into its imports
        trainer = subprocess.Popen(
            [*python_on(ranks), source / "train_gpt.py", config],
            env={**environment(source), **lane.environment},
            stdout=subprocess.DEVNULL,
            stderr=held if ranks > 1 or trial or lane.environment else None,
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            while trainer.poll() is None:
                if lane.must_stop():
                    return
                with suppress(subprocess.TimeoutExpired):
                    trainer.wait(0.2)
        finally:
            trainer.terminate()
            trainer.wait()
        if not has_ended(folder) and not lane.must_stop():
            held.seek(0)
            sys.stderr.write(errors := held.read())
            if trial and SETTING_ERROR.search(errors) and not SYSTEM_ERROR.search(errors):
                raise BadSetting("it cannot run, as shown above")
