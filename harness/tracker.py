"""A copy of the metrics in wandb. The run folder is the record: nothing that goes wrong here ends a run."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .config import WandbConfig

LOG_EVERY = 10  # steps between training losses; every validation is sent
PATIENCE = 20  # seconds to wait for the service


def without_paths(value: Any) -> Any:
    """`value` with each path in it cut to its last name, since the folders above say who and where the user is."""
    if isinstance(value, Mapping):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    return Path(value).name if isinstance(value, str) and value.startswith(("/", "~")) else value


class Tracker:
    def __init__(
        self, config: WandbConfig, folder: Path, run_id: str, settings: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        self.run: Any = None
        self.say = say
        mode: Any = os.environ.get("WANDB_MODE", "auto") if config.mode == "auto" else config.mode
        if mode == "disabled":
            return
        with self.harmless():
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            os.environ.setdefault("WANDB_SILENT", "true")
            import wandb

            if mode in ("auto", "online"):
                logged_in = wandb.login(prompt=False, verify=False)
                if mode == "online" and not logged_in:
                    say("wandb: not logged in, so this run is kept offline; `wandb login` changes that")
                mode = "online" if logged_in else "offline"
            private = wandb.Settings(
                host="",
                console="off",
                save_code=False,
                disable_code=True,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                init_timeout=PATIENCE,
                finish_timeout=PATIENCE,
            )
            self.run = wandb.init(
                entity=config.entity,
                project=config.project,
                group=config.group,
                name=folder.resolve().name,
                id=run_id,
                resume="allow",
                dir=folder,
                config=without_paths(settings),
                mode=mode,
                settings=private,
            )
            self.run.define_metric("*", step_metric="step")
            self.run.define_metric("val_loss_by_seconds", step_metric="train_seconds")
            if mode == "online":
                say(f"wandb: {self.run.url}")

    @contextmanager
    def harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            self.say(f"wandb is off for the rest of this run ({type(error).__name__}); the run folder has everything")

    def log(self, row: Mapping[str, Any]) -> None:
        if self.run and ("val_loss" in row or row["step"] % LOG_EVERY == 0):
            with self.harmless():
                by_seconds = {"val_loss_by_seconds": row["val_loss"]} if "val_loss" in row else {}
                self.run.log({**row, **by_seconds}, step=row["step"], commit=True)  # wandb's own count would restart

    def finish(self, summary: Mapping[str, Any]) -> None:
        if self.run:
            with self.harmless():
                self.run.summary.update(without_paths(summary))
                self.run.finish(exit_code=int(summary["status"] != "finished"))
