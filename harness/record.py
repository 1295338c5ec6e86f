"""Where a run's metrics go: the run folder, the terminal and wandb."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .cards import mfu
from .clock import process_seconds
from .config import RunConfig
from .config_files import settings, to_yaml
from .progress import Progress, say
from .run_folder import DIVERGED, MIXED, RULE, THEN, RunFolder, followed_by
from .source import ARCHIVE, Source, listing
from .summary import bits_per_nat, cause, outcome, verdict
from .tracker import Tracker


class NoRecord:
    """What every rank but the first has."""

    def note(self, lines: Iterable[str]) -> None: ...

    def ran_with(self, engine: Mapping[str, str]) -> None: ...

    def log(self, row: dict[str, Any]) -> None: ...

    def add(self, **facts: Any) -> None: ...

    def summarise(self, status: str = "interrupted") -> None: ...

    def finish(self, status: str, **facts: Any) -> None: ...


class Record(NoRecord):
    """Rank 0's record of a run that starts, or goes on after `done` steps.

    `config` is the run's whole config, and `facts` go into the summary as they are. Until the run ends, its status
    there is `interrupted`, which is then the truth if the process is killed.
    """

    def __init__(self, folder: RunFolder, config: Any, source: Source, facts: Mapping[str, Any], done: int) -> None:
        previous = folder.previous or {}
        self.folder, self.train, self.source = folder, config.train, source
        config_yaml = to_yaml(replace(config, run=RunConfig()))  # training from it repeats the run in a new folder
        self.facts = {"id": previous.get("id", secrets.token_hex(8)), **facts, **source.git}
        self.earlier_code = previous.get("code_fingerprint") if done else None
        source.add_user_modules()
        if done and any(previous.get(key) != facts[key] for key in ("world_size", "hardware", "precision")):
            # Its time is now a sum over different machines, and must not be ranked as that of the last.
            self.facts["hardware"] = facts["hardware"] | {"device": MIXED + facts["hardware"]["device"]}
        self.facts["engine"] = previous.get("engine", {}) if done else {}
        self.earlier_seconds = previous.get("wall_seconds", 0.0)
        self.rows: list[dict[str, Any]] = []
        if not previous:
            self.summarise()  # first, because the summary is what marks the folder as a run's
        about = json.dumps({**facts, "code_fingerprint": source.fingerprint()})
        header = f"{listing(source.trainer)}{RULE}\n{config_yaml}{about}\n{RULE}\n"
        self.rows = folder.begin(config_yaml, header, done)
        self.tracker = Tracker(config.wandb, folder.path, self.facts["id"], settings(config), say)
        self.progress = Progress(done, self.train.steps)

    def note(self, lines: Iterable[str]) -> None:
        """Show and log each of `lines`."""
        for line in lines:
            self.folder.log.write(f"{line}\n")
            say(line)

    def ran_with(self, engine: Mapping[str, str]) -> None:
        """Record what really runs. Where the steps before a resume had something else, the summary names both."""
        for name, now in engine.items():
            self.facts["engine"][name] = followed_by(self.facts["engine"].get(name), now)
        self.source.add_user_modules()  # the warm-up may have loaded more
        self.note([f"engine: {', '.join(f'{name}={now}' for name, now in engine.items())}"])

    def log(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.folder.metrics.write(json.dumps(row) + "\n")
        line = None
        if "val_loss" in row:
            step, milliseconds = row["step"], 1000 * row["train_seconds"]
            line = (
                f"step:{step}/{self.train.steps} val_loss:{row['val_loss']:.4f} "
                f"train_time:{milliseconds:.0f}ms step_avg:{milliseconds / max(step, 1):.2f}ms"
            )
            self.folder.log.write(f"{line}\n")
        self.progress.show(row, line)
        self.tracker.log(row)

    def add(self, **facts: Any) -> None:
        """For the summary."""
        self.facts |= facts

    def summarise(self, status: str = "interrupted") -> None:
        """Put the record so far on disk."""
        if self.rows:
            self.folder.sync()
        self.source.add_user_modules()
        code = followed_by(self.earlier_code, self.source.fingerprint())
        archived = self.facts.get("code_fingerprint") == code
        self.facts |= {"code_fingerprint": code, "modules": self.source.modules}
        self.summary = outcome(self.rows, status, self.train.target_loss)
        self.summary["wall_seconds"] = round(self.earlier_seconds + process_seconds(), 2)
        self.summary |= self.facts
        self.summary["mfu"] = mfu(self.summary)
        loss, scale = self.summary["val_loss"], bits_per_nat(self.summary)
        self.summary["bits_per_byte"] = loss and scale and loss * scale
        self.folder.write_summary(self.summary)
        if not archived:
            self.keep_source(code)

    def keep_source(self, code: str) -> None:
        """The archive holds the newest code. What ran before an edit is kept beside it, numbered from 1."""
        newest = self.folder.path / ARCHIVE
        if self.earlier_code and code != self.earlier_code:
            earlier = newest.with_stem(f"source-{self.earlier_code.count(THEN) + 1}")
            if newest.exists() and not earlier.exists():
                newest.replace(earlier)
        self.source.archive(self.folder.path)

    def finish(self, status: str, **facts: Any) -> None:
        self.progress.close()
        self.facts |= facts
        if status == "diverged":
            self.folder.log.write(f"{DIVERGED}{self.rows[-1]['step']}. {cause(self.facts.get('blew_up'))}\n")
        self.summarise(status)
        self.tracker.finish({key: value for key, value in self.summary.items() if key != "modules"})  # paths stay here
        self.summarise(status)  # again, now that `wall_seconds` is whole
        self.folder.close()
        say(verdict(self.summary, self.folder.path, self.rows))
