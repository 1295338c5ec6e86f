"""Races over sizes, runs side by side, trials that are dropped early, and plots of any metric."""

# ruff: noqa: F811 (the fixtures are imported)

import json
import math
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import running
from hypothesis import given
from hypothesis import strategies as st
from simulated import Trainer, curve, write_run
from test_analysis_race import LR, SMALL, ask, bowl, copy, entry, text  # noqa: F401

from gpt_speedrun import scripts
from gpt_speedrun.configs.schema import MISTAKES
from gpt_speedrun.harness.analysis.curves import Point, Run
from gpt_speedrun.harness.analysis.groups import Group, group_runs
from gpt_speedrun.harness.analysis.lanes import Lanes
from gpt_speedrun.harness.analysis.plot_metrics import draw_metrics
from gpt_speedrun.harness.analysis.runner import RunFailed, Runner, launch_trainer
from gpt_speedrun.harness.analysis.runs import read_runs
from gpt_speedrun.harness.analysis.scaling import compare_sizes, needed
from gpt_speedrun.harness.analysis.sweep import far_behind, too_late
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.scripts import _racing, race

SIZES = ["--sizes=model.width=128,64,256", "--sizes=train.steps=200,100,400"]
SAVING = {
    "muon": {64: 1, 128: 1, 256: 1},
    "soap": {64: 2, 128: 1.5, 256: 1.1},
    "adamw": {64: 0.01, 128: 0.5, 256: None},
}


def power_law(settings, folder, lane):
    """Each optimizer's compute counts for so many times muon's, and soap's steps take twice as long."""
    use, width, steps, seed = (settings[key] for key in ("optim.hidden.use", "model.width", "train.steps", "seed"))
    saving, pace = SAVING[use][width], width * (2 if use == "soap" else 1)
    loss = 10 * ((saving or 1) * width * steps * (1 + 0.001 * seed * math.sin(pace))) ** -0.1
    points = [Point(0, 0.0, 9.0), Point(steps, steps * pace / 1000, loss)]
    write_run(folder, points, settings, "finished" if saving else "diverged", flops_per_token=width, parameters=width)


def test_a_race_over_sizes_finds_each_saving_and_that_it_shrinks(ask, monkeypatch):
    words = ["race", "smoke", "data.val_tokens=64", "train.val_every=0", "optim.hidden.use=muon,soap,adamw", *SIZES]
    result = ask(power_law, *words, "--seeds=3", "--json")
    assert [size["name"] for size in result["sizes"]] == [f"width={64 * n} steps={100 * n}" for n in (1, 2, 4)]
    muon, soap, adamw = zip(*(size["entrants"] for size in result["sizes"]), strict=True)
    assert [row["flops"] for row in muon] == [6400, 25600, 102400] and not any(row["flops_saving"] for row in muon)
    assert [row["flops_saving"]["ratio"] for row in soap] == pytest.approx([2, 1.5, 1.1], rel=0.01)
    assert [row["seconds_saving"]["ratio"] for row in soap] == pytest.approx([1, 0.75, 0.55], rel=0.01)
    assert [row["extrapolated"] for row in soap] == [False, False, True]
    assert [row["flops_saving"] and round(row["flops_saving"]["ratio"], 1) for row in adamw] == [None, 0.5, None]
    assert "it shrinks with size" in result["verdict"] and "adamw has a saving at 1 of 3 sizes" in result["verdict"]
    assert Path(result["folder"], "race.png").stat().st_size
    monkeypatch.setattr(race, "draw_sizes", lambda *arguments: None)
    printed = ask(None, *words, "--seeds=1")  # with no run launched again
    assert "*1.10" in printed and "1 diverged" in printed and "a trend cannot" in printed


@given(st.floats(0.02, 1), st.floats(1, 1e4), st.permutations([3.0, 40.0, 700.0]))
def test_the_cost_of_a_loss_is_exact_on_a_power_law_and_unknown_far_from_it(power, cost, costs):
    found = needed([(each, 5 * each**-power) for each in costs], 5 * cost**-power)
    assert found == (pytest.approx(cost) if cost < 700 * (700 / 40) ** 0.5 else None)
    assert needed([(1, 3), (2, 3.1), (4, 2)], 2.5) is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("race --sizes=model.width=64", "one value for each size"),
        ("race --sizes=model.width=64,128 --sizes=model.layers=1,2,3", "as many"),
        ("race --sizes=model.width=64,64", "same size twice"),
        ("race model.width=32 --sizes=model.width=64,128", "twice"),
        ("race --sizes=model.widht=64,128", "model.width"),
        ("race --sizes=model.width=64,128 --fit", "not allowed"),
        ("race --side-by-side", "needs 2 GPUs"),
        ("race --prune", "unrecognized"),
        ("sweep model.layers=1,2 train.val_every=0 --prune", "train.val_every"),
    ],
)
def test_mistakes_are_found_before_any_run(ask, words, cause):
    command, *rest = words.split()
    with pytest.raises(MISTAKES, match=cause):
        ask(None, command, "smoke", "data.val_tokens=64", *rest)
    assert not Path("logs").exists()


class Node(Trainer):
    """Its first runs end only once there is one on each of the `lanes`. It refuses two runs on one card."""

    def __init__(self, lanes, offset=lambda settings: 0.0):
        super().__init__(offset)
        self.together, self.busy, self.cards = threading.Barrier(lanes, timeout=30), set(), set()

    def __call__(self, settings, folder, lane):
        card = lane.environment["CUDA_VISIBLE_DEVICES"]
        assert card not in self.busy
        self.busy.add(card)
        if card not in self.cards:
            self.cards.add(card)
            self.together.wait()
        super().__call__(settings, folder)
        self.busy.remove(card)


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(_racing, "count_gpus", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-abc,7")


@pytest.mark.parametrize("more", [[], ["--fit"]])
def test_a_race_side_by_side_gives_the_same_losses_and_never_pools_times_with_another(ask, three_gpus, more):
    words, node, alone = ["race", *SMALL, "model.layers=1,2,3", "--seeds=2", "--json", *more], Node(3), Trainer()
    results = ask(node, *words, "--out=x", "--side-by-side"), ask(alone, *words, "--out=x")
    losses = [[[(run["seed"], run["val_loss"]) for run in row["runs"]] for row in each["groups"]] for each in results]
    assert losses[0] == losses[1] and len(node.launched) == len(alone.launched)
    assert node.cards == {"4", "GPU-abc", "7"} and "shared the host" in results[0]["notes"][-1]


def test_a_sweep_side_by_side_retraces_its_steps(ask, three_gpus):
    pytest.importorskip("optuna")
    words = ["sweep", *SMALL, "optim.hidden.use=muon", f"{LR}=0.001:2:log", "--trials=8", "--seeds=0", "--json"]
    first = ask(Node(3, bowl), *words, "--side-by-side")
    assert ask(None, *words, "--side-by-side") == first and len(first["trials"]) == 8


def test_lanes_of_several_ranks_share_no_card(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    lanes = Lanes.sharing(7, 3)
    assert [lanes.free.get()["CUDA_VISIBLE_DEVICES"] for _ in range(lanes.count)] == ["0,1,2", "3,4,5"]


WAITING = """
import json, os, pathlib, signal, sys, time
config = json.load(open(sys.argv[1]))
mark = pathlib.Path(config["run.dir"]).parents[2] / f"seed{config['seed']}"
signal.signal(signal.SIGTERM, lambda *_: sys.exit(mark.with_suffix(".saved").touch()))
mark.write_text(os.environ["CUDA_VISIBLE_DEVICES"])
while not mark.with_suffix(".crash").exists():
    time.sleep(0.01)
"""


@pytest.mark.parametrize("error", [KeyboardInterrupt, RunFailed])
def test_ctrl_c_or_one_failure_lets_every_lane_save_and_starts_no_more(tmp_path, monkeypatch, error):
    def disturb():
        while len(list(tmp_path.glob("seed?"))) < 2:
            time.sleep(0.01)
        (tmp_path / "seed1.crash").touch() if error is RunFailed else os.kill(os.getpid(), signal.SIGINT)

    (tmp_path / "train_gpt.py").write_text(WAITING)
    threading.Thread(target=disturb, daemon=True).start()
    runner = Runner(tmp_path, lambda *run: launch_trainer(tmp_path, 1, *run), lanes=Lanes.sharing(2, 1))
    with pytest.raises(error):
        runner.interleave([entry("a")], range(4))
    assert len(list(tmp_path.glob("*.saved"))) == (1 if error is RunFailed else 2)
    assert {path.name for path in tmp_path.glob("seed?")} == {"seed0", "seed1"}
    assert (tmp_path / "seed0").read_text() in ("0", "1")


class Stoppable(Trainer):
    """Writes one validation at a time, for as long as its lane allows."""

    def __call__(self, settings, folder, lane):
        points = curve(offset=self.offset(settings))
        (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        self.launched.append(settings)
        for count in range(1, len(points)):
            write_run(folder, points[:count], settings, "interrupted")
            if lane.must_stop():
                return
        write_run(folder, points, settings)


def test_a_sweep_drops_only_hopeless_trials_and_only_if_asked(ask):
    words = ["sweep", *SMALL, "train.val_every=10", "optim.hidden.use=muon", f"{LR}=0.04,0.0001,0.2", "--seeds=0"]
    result = ask(Stoppable(bowl), *words, "--prune", "--json")
    assert [trial["failure"] for trial in result["trials"]] == [None, None, "dropped"]
    (dropped,) = Path().glob("logs/*/trials/lr_0.0001*/*")
    assert running.summary(dropped)["steps"] == 30 and not list(Path().rglob("checkpoints"))
    assert ask(None, *words, "--prune", "--json") == result and result["best"] == {LR: "0.04"}
    trainer = Stoppable(bowl)
    assert "dropped" not in ask(trainer, *words) and [run[LR] for run in trainer.launched] == [0.0001]


def test_a_trial_that_trails_until_its_cooldown_is_kept():
    best = Run(Path(), curve())
    assert far_behind(curve(offset=0.35), 100, best) is None and far_behind(curve(offset=0.5), 100, best) == 30
    assert far_behind(curve(400, offset=0.35 + 0.4 * math.log(4), every=40), 400, best) is None
    assert too_late(curve(), 3.05, 5.5) == 60 and too_late(curve(), 3.3, 5.5) is too_late(curve(), 3.05, None) is None


def test_the_fitted_batch_suits_the_ranks_of_a_race_and_of_a_sweep(tmp_path, monkeypatch, text):
    trainer, words = Trainer(), [*text, "data.vocab_size=257", "train.target_loss=3", "model.layers=1,2", "--ranks=8"]
    monkeypatch.setattr(_racing, "launch_trainer", lambda source, ranks, *run, trial=False: trainer(*run))
    monkeypatch.setattr(race, "draw", lambda *arguments: None)
    for command in ["race", "--seeds=1"], ["sweep", "--seeds=0"]:
        dispatch(scripts, "speedrun", None, [*command, *words, "train.seq_len=128", f"--out={tmp_path}"])
    assert [run["train.batch_tokens"] for run in trainer.launched] == [8 * 128] * 4


def test_any_metric_can_be_drawn_for_every_run_even_one_that_diverged(tmp_path, capsys):
    for name, status in ("$a$", "finished"), ("b", "diverged"):
        folder = write_run(tmp_path / name, curve(20), {"name": name}, status)
        figures = [{"x/blocks.10": 10.0**n, "x/blocks.2": None if n == 1 else n, "y": 1} for n in range(3)]
        rows = [row | more for row, more in zip(running.metrics(folder), figures, strict=True)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    figure = draw_metrics(group_runs(read_runs([tmp_path])[0]), ["x/*", "x/blocks.2"], tmp_path / "why.svg")
    panels = [(axes.get_title(), axes.get_yscale()) for axes in figure.axes]
    assert panels == [("x/blocks.2", "linear"), ("x/blocks.10", "log")]
    drawn = [(line.get_xydata().tolist(), line.get_linestyle()) for line in figure.axes[0].lines]
    assert drawn == [([[0, 0], [20, 2]], "-"), ([[0, 0], [20, 2]], "--")]
    for words, cause in ([f"--plot={tmp_path / 'no.png'}"], "nearest that they have: x/blocks.2"), ([], "add --plot"):
        with pytest.raises(MISTAKES, match=cause):
            dispatch(scripts, "speedrun", None, ["compare", str(tmp_path), "--metric=x/block.2", *words])
    assert not capsys.readouterr().out


def sized_race(folder, loss, costs=(1, 8, 64)):
    """`loss(name, cost, seed)` gives each run's final loss, or None for a divergence."""

    def group(name, cost):
        for seed in range(3):
            final = loss(name, cost, seed)
            points, status = [Point(0, 0.0, 9.0), Point(1, cost, final or 9.0)], "finished" if final else "diverged"
            write_run(
                folder / f"{name}{cost}/{seed}", points, {"seed": seed}, status, flops_per_token=cost, parameters=1
            )
        return Group(name, read_runs([folder / f"{name}{cost}"])[0])

    return compare_sizes({f"x{cost}": [group("old", cost), group("new", cost)] for cost in costs}, 0.05)


def steady(name, cost, seed):
    """Losses level off, as real ones do, and `new` saves 1.5 times at every size."""
    return (
        1.1 + 1.2 * (cost * (1.5 if name == "new" else 1)) ** -0.33 + 0.001 * (seed - 1) * math.sin(cost + ord(name[0]))
    )


def test_a_steady_saving_is_not_said_to_shrink_because_losses_level_off(tmp_path):
    result = sized_race(tmp_path, steady)
    savings = [size["entrants"][1]["flops_saving"]["ratio"] for size in result["sizes"]]
    assert savings == pytest.approx([1.5] * 3, rel=0.01) and "may be noise" in result["verdict"]
    assert "takes three sizes" in sized_race(tmp_path, steady, (1, 8))["verdict"]


def test_sizes_stay_in_order_when_the_first_entrant_diverges_at_one(tmp_path):
    result = sized_race(tmp_path, lambda *run: None if run[:2] == ("old", 8) else steady(*run), (64, 8, 1, 512))
    assert [size["name"] for size in result["sizes"]] == ["x1", "x8", "x64", "x512"]


def test_lanes_share_only_the_cores_that_this_process_may_use(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert Lanes.sharing(2, 1).free.get()["OMP_NUM_THREADS"] == "4"
