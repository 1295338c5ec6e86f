"""`race` and `sweep`: on a simulated trainer, and once each on the real one."""

import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace

import forking
import pytest
import running
from hypothesis import given
from hypothesis import strategies as st
from simulated import SLOPE, Trainer, curve

from gpt_speedrun import scripts
from gpt_speedrun.configs.schema import MISTAKES, load
from gpt_speedrun.data import DataConfig, open_corpus
from gpt_speedrun.harness import source
from gpt_speedrun.harness.analysis import revisions
from gpt_speedrun.harness.analysis.alternatives import read_words
from gpt_speedrun.harness.analysis.comparison import compare
from gpt_speedrun.harness.analysis.curves import Run
from gpt_speedrun.harness.analysis.fit import ATTEMPTS, fitted_race
from gpt_speedrun.harness.analysis.runner import BadSetting, Entry, RunFailed, Runner, SourceChanged, launch_trainer
from gpt_speedrun.harness.analysis.runs import read_runs
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.scripts import _racing, race

SMALL = ["smoke", "train.steps=100", "train.target_loss=3.05", "data.val_tokens=64"]
LR = "optim.hidden.muon.lr"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "train.txt").write_text("the quick brown fox\n" * 500)
    (folder / "val.txt").write_text("the slow red dog\n" * 50)
    return [f"data.source={folder / 'train.txt'}", f"data.val_source={folder / 'val.txt'}"]


@pytest.fixture(scope="module")
def copy():
    with revisions.frozen_source(source.ROOT) as path:
        yield path


@pytest.fixture
def ask(tmp_path, monkeypatch, capsys, text, copy):
    """Run a command in this process, in an empty folder, on a simulated trainer."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_racing, "frozen_source", lambda root: nullcontext(copy))
    monkeypatch.setattr(race, "draw", lambda *arguments: None)

    def ask(trainer, command, *words, data=text):
        monkeypatch.setattr(_racing, "launch_trainer", lambda source, ranks, *run, trial=False: trainer(*run))
        dispatch(scripts, "speedrun", None, [command, *words, *data, "--ranks=1"])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return ask


@pytest.fixture
def forked(tmp_path, monkeypatch, capsys):
    """Run a command in this process on the real trainer, whose processes are forked so that they start at once."""

    def popen(command, env, **streams):
        trainer = forking.Python(list(map(str, command[1:])), env, tmp_path / "trainer.out")
        trainer.terminate = trainer.process.terminate
        return trainer

    def forked(*words):
        dispatch(scripts, "speedrun", None, list(words))
        return json.loads(capsys.readouterr().out)

    forkserver.ensure_running()  # now, or it would inherit the signal mask of a launch
    monkeypatch.setattr(
        "gpt_speedrun.harness.analysis.runner.subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    )
    return forked


def by_optimizer(settings):
    return {"muon": -0.1, "soap": 0.0, "adamw": 0.3, "shampoo": None}[settings["optim.hidden.use"]]


def test_a_race_interleaves_shared_seeds_and_names_the_winner(ask):
    trainer = Trainer(by_optimizer)
    result = ask(trainer, "race", *SMALL, "optim.hidden.use=soap,muon,adamw", "--seeds=3", "--first-seed=7", "--json")
    order = " ".join(f"{run['optim.hidden.use']}{run['seed']}" for run in trainer.launched)
    assert order == "soap7 muon7 adamw7 muon8 adamw8 soap8 adamw9 soap9 muon9"
    assert result["winner"] == "muon" and [row["met"] for row in result["groups"]] == [3, 3, 0]
    assert {run["wandb.group"] for run in trainer.launched} == {Path(result["folder"]).name}
    assert json.loads(Path(result["folder"], "race.json").read_text()) == result
    assert not list(Path().rglob("checkpoints"))


def test_a_config_can_race_itself_and_keep_its_checkpoints(ask):
    result = ask(Trainer(), "race", "smoke", *SMALL, "--seeds=2", "--keep-checkpoints", "--json")
    assert [row["name"] for row in result["groups"]] == ["smoke", "smoke #2"]
    assert len(list(Path().rglob("checkpoints"))) == 4


@pytest.mark.parametrize("out", [[], ["--out=here"]])
def test_a_race_goes_on_where_it_stopped_but_never_with_stale_runs(ask, monkeypatch, out):
    def launches(*more, **options):
        trainer = Trainer(**options)
        ask(trainer, "race", "my.yaml", *SMALL[1:], "model.layers=2,3", "--seeds=2", *out, *more, data=[])
        return len(trainer.launched)

    config = "extends: smoke\ndata:\n  source: train.txt\n  val_source: val.txt\n"
    for name, content in {"my.yaml": config, "train.txt": "abc " * 999, "val.txt": "de " * 99}.items():
        Path(name).write_text(content)
    with pytest.raises(KeyboardInterrupt):
        launches(stop_at=3)
    assert len(list(Path().rglob("checkpoints"))) == 1  # of the run to resume
    assert (launches(), launches("--seeds=3")) == (1, 2)
    Path("my.yaml").write_text(f"{config}model:\n  width: 128\n")
    assert launches() == 4
    Path("train.txt").write_text("abd " * 999)
    assert launches() == 4
    files = source.source_files
    monkeypatch.setattr(source, "source_files", lambda root: files(root)[:-1])  # other code
    assert launches() == 4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("race optim.hidden.use=muon,sope", "sope"),
        ("race train.seq_len=64,100", "cannot be split"),
        ("race train.target_loss=3,4", "one target"),
        ("race data.val_offset=0,64", "different tokens"),
        ("race seed=1,2", "--seeds"),
        ("race run.dir=x", "--out"),
        ("race model.layers=2,", "empty alternative"),
        ("race model.layers=2 model.layers=3", "twice"),
        ("race model.layers=2:4", "`sweep` takes ranges"),
        ("race --seeds=0", "--seeds"),
        ("race --fit --seeds=1", "one seed"),
        ("sweep model.layers=2", "nothing to search"),
        ("sweep model.layers=4:2", "not a range"),
        ("sweep model.layers=1.5:3", "whole number"),
        (f"sweep {LR}=0:1:log", "above 0"),
        ("sweep optim.hidden.use=muon optim.hidden.soap.lr=0.1,0.2", "no effect"),
        ("sweep optim.hidden.args.lr=0.1,0.2", "no effect"),
    ],
)
def test_mistakes_are_found_before_any_run(ask, words, cause):
    trainer, (command, *rest) = Trainer(), words.split()
    with pytest.raises(MISTAKES, match=cause):
        ask(trainer, command, "smoke", "data.val_tokens=64", *rest)
    assert not trainer.launched and not Path("logs").exists()


@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=3), min_size=2, max_size=4))
def test_commas_inside_lists_do_not_split_alternatives(lists):
    words = read_words([f"a={','.join(map(str, lists))}", f"b={lists[0]}", "c=hf:owner/name"])
    assert [json.loads(value) for value in words.choices["a"]] == lists and len(words.fixed) == 2


def test_fit_finds_each_shortest_schedule_and_confirms_it_on_fresh_seeds(ask):
    trainer = Trainer(by_optimizer)
    result = ask(trainer, "race", *SMALL, "optim.hidden.use=adamw,muon,shampoo", "--fit", "--json")
    for row, offset in zip(result["groups"], [0.3, -0.1], strict=False):
        shortest = 100 * math.exp((offset - 0.05) / SLOPE)
        assert shortest < row["steps"] < 1.1 * shortest and row["p_under_target"] < 0.025
        assert row["steps_to_target"]["mean"] == pytest.approx(shortest, rel=0.02)
    assert result["winner"] == "muon" and "shampoo: the search diverged" in result["notes"][-1]
    searched = {path.name.rpartition("seed")[2] for path in Path().glob("logs/*/search/*/*")}
    assert searched and not searched & {str(run["seed"]) for row in result["groups"] for run in row["runs"]}


def entry(name):
    return Entry(name, {"train.steps": 100, "train.val_every": 10})


def test_fit_lengthens_a_schedule_that_fresh_seeds_reject(tmp_path):
    lucky_search = Trainer(lambda settings: 0.0 if settings["seed"] > 100 else 0.05, noise=0.002)
    (group,), (note,) = fitted_race(Runner(tmp_path, lucky_search), [entry("a")], 3.05, range(4))
    assert [run.seed for run in group.runs] == [4, 5, 6, 7] and "is confirmed" in note
    _, (note,) = fitted_race(Runner(tmp_path, Trainer()), [entry("b")], 0.5, range(2))
    assert "never met the target" in note


class Unwritten(Runner):
    """Noisy runs with no folders, for a test that takes a thousand."""

    def run(self, entry, seed, part):
        steps = entry.settings["train.steps"]
        rng = random.Random(f"{entry.name}-seed{seed} {steps}")
        return Run(self.folder, curve(steps, 0.1 * rng.lognormvariate(0, 0.01), rng.gauss(0, 0.02), 0), seed=seed)


def test_the_noise_in_fitted_lengths_names_no_false_winner(tmp_path):
    winners = 0
    for n in range(40):
        groups, _ = fitted_race(Unwritten(tmp_path, None), [entry(f"a{n}"), entry(f"b{n}")], 3.05, range(4))
        winners += compare(groups, 3.05, tries=ATTEMPTS)["winner"] is not None
    assert winners <= 3


def bowl(settings):
    """Best at a learning rate of 0.04."""
    return None if settings[LR] > 0.5 else 0.1 * math.log(settings[LR] / 0.04) ** 2


def test_a_grid_warns_at_its_edge_retests_and_writes_a_config(ask):
    words = [*SMALL, "optim.hidden.use=muon", "--json"]
    narrow = ask(Trainer(bowl), "sweep", *words, f"{LR}=0.005,0.01,0.04", "--seeds=0")
    assert "high edge" in narrow["warnings"][0] and narrow["retest"] is None
    trainer = Trainer(lambda settings: bowl(settings) if settings["seed"] == 0 else 0.2 * (settings[LR] != 0.04))
    wide = ask(trainer, "sweep", *words, f"{LR}=0.005,0.01,0.04,0.1,1")
    assert [run["seed"] for run in trainer.launched] == [0, 0, 1, 1, 2, 2, 3, 3]  # two new trials, then the retest
    assert wide["best"] == {LR: "0.04"} and not wide["warnings"] and wide["trials"][-1]["failure"] == "diverged"
    assert wide["retest"]["winner"] == "best" and load([wide["config"]]).optim.hidden.muon.lr == 0.04


def test_a_winner_that_was_luck_is_not_confirmed(ask):
    printed = ask(Trainer(), "sweep", *SMALL, "optim.clip=1,2,3")
    assert "may be noise" in printed and "best.yaml" in printed


def test_optuna_finds_the_best_value_and_retraces_its_steps(ask):
    pytest.importorskip("optuna")
    words = [*SMALL, "optim.hidden.use=muon", f"{LR}=0.001:2:log", "model.head_dim=4:8", "--seeds=0", "--json"]
    words += ["--trials=24", "--by=seconds"]
    with pytest.raises(KeyboardInterrupt):
        ask(Trainer(bowl, stop_at=3), "sweep", *words)
    trainer = Trainer(bowl)
    result = ask(trainer, "sweep", *words)
    failures = [trial["failure"] for trial in result["trials"]]
    assert "invalid" in failures and len(trainer.launched) == len(failures) - failures.count("invalid") - 3
    assert 0.025 < float(result["best"][LR]) < 0.065


class Reading(Trainer):
    """Records which data each run read. The training text is edited just before run number `edit_at`."""

    def __init__(self, edit_at=None):
        super().__init__()
        self.edit_at = edit_at

    def __call__(self, settings, folder, lane):
        if len(self.launched) == self.edit_at:
            Path("train.txt").write_text("new text " * 999)
        data = DataConfig(**{key[5:]: value for key, value in settings.items() if key.startswith("data.")})
        facts = open_corpus(data, 64, 1, lambda _: None).facts()
        super().__call__(settings, folder)
        (folder / "summary.json").write_text(json.dumps(running.summary(folder) | facts))


def test_runs_on_an_old_and_a_new_text_are_never_pooled(ask, text):
    def launches(trainer):
        ask(trainer, "race", *SMALL, "--seeds=3", data=["data.source=train.txt", text[1]])
        return len(trainer.launched)

    Path("train.txt").write_text("old " * 999)
    with pytest.raises(SourceChanged, match="the data changed"):
        launches(Reading(edit_at=1))
    assert launches(Reading()) == 3
    Path("train.txt").write_text("old " * 999)
    assert launches(Reading()) == 2
    for metrics in Path().glob("logs/*/runs/*/*seed0/metrics.jsonl"):
        metrics.write_text("")
    assert launches(Reading()) == 1


def test_a_run_with_a_damaged_summary_is_set_aside_and_runs_again(tmp_path):
    runner = Runner(tmp_path, trainer := Trainer())
    (runner.run(entry("a"), 0).path / "summary.json").write_text('{"format": 1, "sta')
    runner.run(entry("a"), 0)
    assert len(trainer.launched) == 2 and len(list(tmp_path.rglob("*.stale1"))) == 1


def test_a_sweep_stops_when_the_text_changes_between_trials(ask, text):
    def edit(settings):
        Path("train.txt").write_text("new text " * 999)
        return 0.0

    Path("train.txt").write_text("old " * 999)
    with pytest.raises(SourceChanged):
        ask(Trainer(edit), "sweep", *SMALL, "model.layers=2,3", data=["data.source=train.txt", text[1]])


@pytest.mark.parametrize(
    ("error", "blamed"),
    [
        ("error: logs/x is in use by another process; wait for it, or choose a new run.dir", False),
        ("error: [Errno 28] No space left on device: 'model.safetensors'", False),
        ("RuntimeError: CUDA error: unspecified launch failure", False),
        ("", False),
        ("error: out of memory; lower train.micro_tokens", True),
        ("error: optim.hidden.use=torch.optim.SGD cannot be built", True),
        ("[rank1]: torch._C._LinAlgError: linalg.eigh failed to converge", True),
    ],
)
def test_a_trial_is_only_blamed_for_what_its_settings_cause(tmp_path, error, blamed):
    (tmp_path / "train_gpt.py").write_text(f"raise SystemExit({error!r})")
    runner = Runner(tmp_path, lambda *run: launch_trainer(tmp_path, 1, *run, trial=True))
    with pytest.raises(BadSetting if blamed else RunFailed):
        runner.run(entry("a"), 0)


def test_a_sweep_stops_at_a_failure_of_the_machine_and_goes_on_later(ask):
    words, trainer = ["sweep", *SMALL, "model.layers=2,3", "--seeds=0", "--json"], Trainer()
    with pytest.raises(RunFailed):
        ask(lambda settings, folder, lane: settings["model.layers"] == 3 or trainer(settings, folder), *words)
    assert not list(Path().rglob("best.yaml"))
    assert [trial["failure"] for trial in ask(trainer, *words)["trials"]] == [None] * 2 and len(trainer.launched) == 2


def test_no_sweep_overwrites_the_result_of_another(ask):
    searches = ["model.layers=3,4", "optim.clip=1,2", "model.layers=5,6"]
    results = [ask(Trainer(), "sweep", *SMALL, words, "--seeds=0", "--json") for words in searches]
    assert [Path(result["config"]).name for result in results] == ["best.yaml", "best.yaml", "best-2.yaml"]
    for result in results:
        ((key, value),) = result["best"].items()
        assert f"{key}={value}" in Path(result["config"]).read_text()
    assert len(list(Path().rglob("sweep*.json"))) == 3


def test_any_optimizers_arguments_and_groups_can_be_varied(ask):
    pytest.importorskip("optuna")
    groups = '[],[{match: "blocks.[01].*", lr_scale: 0.5}, {match: "a],b", weight_decay: 0}]'
    words, trainer = [*SMALL, "optim.hidden.use=torch.optim.AdamW", "--json"], Trainer()
    ask(trainer, "race", *words, f"optim.groups={groups}", "optim.hidden.args.betas=[0.8,0.9],[0.9,0.99]", "--seeds=1")
    tried = [(len(run["optim.groups"]), run["optim.hidden.args.betas"][0]) for run in trainer.launched]
    assert tried == [(0, 0.8), (0, 0.9), (2, 0.8), (2, 0.9)]
    ranges = ["optim.hidden.args.rank=2:9", "optim.hidden.args.weight_decay=0:1", "--trials=2", "--seeds=0"]
    best = load([ask(trainer, "sweep", *words, *ranges)["config"]]).optim.hidden.args
    assert type(best["rank"]) is int and 0 < best["weight_decay"] < 1


def test_a_real_race_survives_ctrl_c(tmp_path, text, forked):
    configs = {tmp_path / "muon.yaml": 100, tmp_path / "adamw.yaml": 2}  # the first must last until Ctrl-C
    for path, steps in configs.items():
        path.write_text(f"extends: smoke\ntrain.steps: {steps}\noptim.hidden.use: {path.stem}\n")
    tiny = [word for word in running.TINY[1:] if not word.startswith(("train.steps", "train.val_every"))]
    words = [*map(str, configs), *tiny, *text, "train.val_every=0", "train.target_loss=5.5", "--seeds=1", "--ranks=1"]
    command = [sys.executable, "-m", "gpt_speedrun.scripts", "race", *words, "--out", str(tmp_path), "--json"]
    environment = os.environ | running.ENVIRONMENT
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, process_group=0) as racing:
        while racing.poll() is None and not any("train_loss" in f.read_text() for f in tmp_path.rglob("metrics.jsonl")):
            time.sleep(0.02)
        os.killpg(racing.pid, signal.SIGINT)
        said = racing.stderr.read()
    assert racing.returncode == 130 and "The same command goes on" in said and "Traceback" not in said

    result = forked(*command[3:])
    folders = [Path(row["runs"][0]["path"]) for row in result["groups"]]
    assert [running.summary(folder)["routes"]["hidden"] for folder in folders] == ["muon", "adamw"]
    assert "resuming from step" in (folders[0] / "log.txt").read_text().rpartition("=" * 100)[2]
    assert (tmp_path / "race.png").exists() and not list(tmp_path.rglob("*.safetensors"))


def test_a_real_sweep(tmp_path, text, forked):
    words = [*running.TINY, *text, "optim.embedding.use=adamw", "optim.embedding.adamw.lr=1e38,0.1", "--seeds=0"]
    result = forked("sweep", *words, "--ranks=1", f"--out={tmp_path}", "--json")
    assert [trial["failure"] for trial in result["trials"]] == [None, "diverged"]
    assert load([result["config"]]).optim.embedding.adamw.lr == 0.1
    for folder in tmp_path.glob("trials/*/*"):  # a log says by itself what its folder does
        (run, log), _ = read_runs([folder, Path(shutil.copy(folder / "log.txt", tmp_path))])
        assert vars(log) | {"path": folder, "curve": run.curve, "engine": run.engine} == vars(run)


def test_interpolating_finds_each_length_with_two_runs_a_seed(ask):
    trainer = Trainer(lambda settings: by_optimizer(settings) / 2, noise=0.001)
    result = ask(trainer, "race", *SMALL, "optim.hidden.use=soap,muon", "--interpolate", "--seeds=3", "--json")
    assert sorted(run["train.steps"] for run in trainer.launched) == [80] * 6 + [100] * 6
    wanted = [100 * math.exp((offset - 0.05) / SLOPE) for offset in (0, -0.05)]
    assert [row["steps_to_target"]["mean"] for row in result["groups"]] == pytest.approx(wanted, rel=0.01)
    assert result["winner"] == "muon"


def test_a_sweep_by_seconds_says_when_no_trial_reached_the_target(ask):
    result = ask(
        Trainer(lambda settings: 1.0), "sweep", *SMALL, "optim.clip=0,1", "--by=seconds", "--seeds=0", "--json"
    )
    assert "No trial reached the target" in result["warnings"][0]


def test_revisions_can_race_the_default_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(revisions, "PRINT_CONFIG", "import sys; print([{}, len(sys.argv[1:]), 0])")
    assert revisions.settings_in(tmp_path, [], 1) == ({}, (0, 0))
