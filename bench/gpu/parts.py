"""What each part of `check-gpu` runs, and the figures that it reports."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from gpt_speedrun.harness.analysis.runner import Entry
from gpt_speedrun.harness.analysis.runs import Run
from gpt_speedrun.harness.analysis.stats import p_under_target
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.run_folder import read_metrics, read_summary
from gpt_speedrun.scripts._checkout import ROOT

from .caches import discarding_autotuning, empty_compiler_caches, throwaway_trials
from .processes import PATIENCE, Job, run_together
from .trainer import ENTRY, FINEWEB, PEER, SOAP, Trainer

PUBLISHED_TOKENS_PER_SECOND = 423_000  # of the peer's own script, for each of eight H100s
# Multiples of each recipe's learning rates. The peer's were tuned for a batch eight times as large.
SCALES = {PEER: (0.25, 0.5, 1.0), ENTRY: (0.5, 1.0, 2.0)}
FP8, GRAPHS = "model.fp8=true", "train.graphs=true"
SHORT_PATIENCE = 120  # for what may well hang, and has little left to compile
# `fineweb` with sparse tables, small enough for a socket, in passes that have one shape on one rank and on two.
EXCHANGE = (
    *("model.layers=2", "model.width=256", "model.value_embeddings=1", "model.ngrams=3", "model.ngram_rows=4096"),
    *("train.seq_len=1024", "train.batch_tokens=8192", "train.micro_tokens=4096", "train.batch_ramp=[1]"),
    *("train.steps=12", "train.log_every=1", "data.val_tokens=8192"),
)
RANKS_TOLERANCE = 0.01  # between their losses, in bf16


@dataclass
class Parts:
    """One method for each part."""

    trainer: Trainer
    report: Callable[..., None]  # takes a name, and figures as keywords
    gpus: int  # 0 in a rehearsal
    seeds: int
    scales: dict[str, float] = field(default_factory=dict)  # the best of each recipe that has been tuned

    def compile(self) -> None:
        with discarding_autotuning(), ExitStack() as stack:
            enter = stack.enter_context
            jobs = [enter(self.trainer.start(entry, enter(throwaway_trials()))) for entry in self._stand_ins()]
            run_together(jobs, self.trainer.deadline)
        self.report("compiled", seconds={job.log.stem: job.seconds for job in jobs})

    def step(self) -> None:
        self._time("track3", PEER)
        self._time("track3 FP8", PEER, FP8)

    def fineweb(self) -> None:
        self._time("fineweb", FINEWEB, ranks=max(1, self.gpus))

    def idle(self) -> None:
        from gpt_speedrun.harness.profile import idle_share

        trainer, trace = self.trainer, self.trainer.out / "gpu_track.trace.json"
        engine = self._time("gpu_track", ENTRY)["engine"]  # the profiled steps take the choices that its trials made
        config = trainer.config_file("profile", trainer.entry("profile", trainer.short(ENTRY)).settings)
        steps = f"--steps={10 if self.gpus else 1}"
        self._python("profile", "gpt_speedrun.scripts", "profile", config, steps, f"--trace={trace}")
        self.report("gpu_track idle", idle_share=idle_share(trace), engine=engine, trace=str(trace))

    def nccl(self) -> None:
        config = self.trainer.short(FINEWEB, *EXCHANGE)
        one = self.trainer.train("one rank", config)
        two = self.trainer.train("two ranks", config, ranks=2, one_card=True, patience=SHORT_PATIENCE)
        _refuse_diverged([one, two])
        gap = max(abs(a - b) for a, b in zip(_losses(one), _losses(two), strict=True))
        self.report("two ranks", largest_loss_difference=gap, val_losses=[one.loss, two.loss], engine=two.engine)
        if not gap <= RANKS_TOLERANCE:
            raise UsageError(f"the losses of one rank and of two differ by {gap:.4f}, which is over {RANKS_TOLERANCE}")

    def peer(self) -> None:
        runs = self._record(PEER, PEER)
        self.report("peer", **_outcome(runs), target=_target(runs))

    def entry(self) -> None:
        peer = self._record(PEER, PEER)
        runs = self._record(ENTRY, ENTRY, f"train.target_loss={_target(peer)}")
        p = p_under_target([run.loss for run in runs], _target(peer))
        self.report("entry", **_outcome(runs), p_under_target=p, share_of_peer_time=_seconds(runs) / _seconds(peer))

    def fp8(self) -> None:
        peer, runs = self._record(PEER, PEER), self._record(f"{PEER} FP8", PEER, FP8)
        gaps = [ours.loss - theirs.loss for ours, theirs in zip(runs, peer, strict=True)]
        self.report("peer FP8", **_outcome(runs), loss_over_bf16=fmean(gaps), by_seed=gaps)

    def graphs(self) -> None:
        self._time("track3 graphs", PEER, GRAPHS, patience=SHORT_PATIENCE)
        self._time("gpu_track graphs", ENTRY, GRAPHS, patience=SHORT_PATIENCE)

    def start(self) -> None:
        self._first_step("track3 edited", _edit())
        with empty_compiler_caches() as caches, throwaway_trials() as trials:
            self._first_step("track3 cold", environment=caches | trials)

    def whole(self) -> None:
        changes = "train.compile_blocks=false", _edit()
        self._first_step("track3 whole, edited", *changes)
        self._time("track3 whole", PEER, *changes)

    def tests(self) -> None:
        files = map(str, sorted(ROOT.glob("tests/test_gpu_cuda_*.py")))
        workers = ["-n", "4"] if self.gpus else []
        with discarding_autotuning(), throwaway_trials() as trials:  # conftest.py sets up the CPU's suite
            self._python("tests", "pytest", "-v", "--noconftest", *workers, *files, environment=trials)

    def kernels(self) -> None:
        self._python("kernels", "gpt_speedrun.scripts", "bench", "kernels", *([] if self.gpus else ["--help"]))

    def optim(self) -> None:
        steady = "optim.hidden.soap_muon.refresh_ramp=false", "train.log_every=8"  # a row for each period
        muon, soap = self._time("track3", PEER), self._time("track3 SOAP", SOAP, *steady)
        self.report("SOAP", extra_step_time=_steady_step_ms(Path(soap["run"])) / muon["step_ms"] - 1)
        config = self.trainer.short(PEER)
        size = f"--width {config.model.width} --layers {config.model.layers} --vocab-size {config.data.vocab_size}"
        only = ["--only", "bf16", "AdamW"] if self.gpus else ["--only", "AdamW"]
        self._python("optim", "gpt_speedrun.scripts", "bench", "optim", *size.split(), "--rounds", "3", *only)

    def _stand_ins(self) -> Iterator[Entry]:
        """Runs that fit on the card together, and between them compile what the other parts' runs need."""
        entry, short = self.trainer.entry, self.trainer.short
        # One block is compiled for all the layers, so a few layers on whole passes have the model's shapes.
        for name, config in ("track3", short(PEER)), ("track3 FP8", short(PEER, FP8)), ("fineweb", short(FINEWEB)):
            config.model.layers = min(config.model.layers, max(2, config.model.value_embeddings))
            yield entry(f"{name} model", config)
        # And all the layers on one short row have the optimizers'.
        for name, config in ("track3", short(PEER)), ("fineweb", short(FINEWEB)):
            row = config.train.seq_len = min(config.train.seq_len, 1024)
            config.train.batch_tokens = config.data.val_tokens = row
            config.model.kernels = "torch"  # spares the trials of kernels at a shape that no part needs
            yield entry(f"{name} optimizers", config)
        yield entry("gpu_track", short(ENTRY))
        yield entry("one rank", short(FINEWEB, *EXCHANGE))

    def _time(
        self, name: str, recipe: str, *changes: str, ranks: int = 1, patience: float = PATIENCE
    ) -> dict[str, Any]:
        run = self.trainer.train(name, self.trainer.short(recipe, *changes), ranks=ranks, patience=patience)
        _refuse_diverged([run])
        summary = read_summary(run.path)
        keys = ("tokens_per_second", "mfu", "warm_up_seconds", "peak_memory_bytes", "hardware", "world_size")
        figures = {"step_ms": 1000 * summary["train_seconds"] / summary["steps"], **{key: summary[key] for key in keys}}
        if recipe == PEER:
            figures["ratio_to_published"] = summary["tokens_per_second"] / PUBLISHED_TOKENS_PER_SECOND
        figures |= {"val_loss": run.loss, "engine": run.engine, "run": str(run.path)}
        self.report(name, **figures)
        return figures

    def _first_step(self, name: str, *changes: str, environment: dict[str, str] | None = None) -> None:
        entry = self.trainer.entry(name, self.trainer.short(PEER, *changes))
        with self.trainer.start(entry, environment or {}) as job:
            run_together([job], self.trainer.deadline)
        self.report(name, seconds_to_first_step=job.seconds)

    def _python(self, name: str, *module: str, environment: dict[str, str] | None = None) -> None:
        job = Job(["-m", *module], self.trainer.log(name), [environment or {}])
        run_together([job], self.trainer.deadline)
        self.report(name, output=str(job.log), last_lines=job.output().splitlines()[-1 if name == "tests" else -20 :])

    def _tune(self, recipe: str) -> float:
        """The best scale, on the validation tokens after those that are scored, and on a seed that no record uses."""
        if recipe not in self.scales:
            losses = {}
            for scale in SCALES[recipe]:
                config = self.trainer.track(recipe, scale)
                config.data.val_offset += config.data.val_tokens or 0
                run = self.trainer.train(f"{recipe} x{scale}", config)
                losses[scale] = run.loss
                self.report(f"tune {recipe}", lr_scale=scale, val_loss=None if run.diverged else run.loss)
            self.scales[recipe] = min(losses, key=losses.__getitem__)
        return self.scales[recipe]

    def _record(self, name: str, recipe: str, *changes: str) -> list[Run]:
        """The tuned recipe on fresh seeds."""
        config = self.trainer.track(recipe, self._tune(recipe), *changes)
        runs = [self.trainer.train(name, config, seed) for seed in range(1, self.seeds + 1)]
        _refuse_diverged(runs)
        return runs


def _edit() -> str:
    """A new constant in the block stands for an edit: no cache has its graph, though most of its kernels are there."""
    return f"model.attention_scale={random.uniform(0.119, 0.121)}"


def _refuse_diverged(runs: Sequence[Run]) -> None:
    if paths := [run.path for run in runs if run.diverged]:
        raise UsageError(f"{paths[0]} diverged")


def _losses(run: Run) -> list[float]:
    return [row[key] for row in read_metrics(run.path) for key in ("train_loss", "val_loss") if key in row]


def _steady_step_ms(folder: Path) -> float:
    """Without the steps before the first training row, in which SOAP finds its first bases."""
    *earlier, last = read_metrics(folder)
    first = earlier[:2][-1]
    return 1000 * (last["train_seconds"] - first["train_seconds"]) / (last["step"] - first["step"])


def _seconds(runs: Sequence[Run]) -> float:
    return fmean(run.curve[-1].seconds for run in runs)


def _target(peer: Sequence[Run]) -> float:
    return math.ceil(100 * fmean(run.loss for run in peer)) / 100


def _outcome(runs: Sequence[Run]) -> dict[str, Any]:
    return {"val_losses": [run.loss for run in runs], "train_seconds": _seconds(runs), "engine": runs[0].engine}
