"""Runs know their code: what an edit does to a run folder, an export and a race."""

import importlib
import json
import os
import shlex
import shutil
import signal
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import running
import torch
import yaml
from forking import Run
from running import ROOT, TINY, summary
from simulated import Trainer
from test_train_resume import contents, signal_at

from gpt_speedrun import scripts
from gpt_speedrun.configs import schema
from gpt_speedrun.configs.schema import MISTAKES
from gpt_speedrun.data.sources import find_text
from gpt_speedrun.harness import checkpoint, source
from gpt_speedrun.harness.analysis import revisions
from gpt_speedrun.harness.analysis.runner import Entry, Runner, SourceChanged
from gpt_speedrun.harness.analysis.sweep import Trials
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.harness.run_folder import RunFolder
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.scripts import _racing, race
from gpt_speedrun.scripts.export import load


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Three steps into a run in bf16, when the layers that start at zero have hardly moved."""
    folder = tmp_path_factory.mktemp("runs") / "stopped"
    arguments = [*TINY, "train.precision=bf16", "train.target_loss=5.5", "train.save_every=2"]
    Run(folder, *arguments, prepare=signal_at(3, signal.SIGTERM)).ends_with(143)
    return folder


@pytest.fixture
def folder(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "a run")


@pytest.fixture
def command(capsys):
    def call(*arguments):
        dispatch(scripts, "speedrun", "", list(map(str, arguments)))
        return capsys.readouterr().out

    return call


def edit_config(folder, section, **values):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config[section] |= values
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    "change",
    [
        {"activation": "gelu"},
        {"attention_scale": 0.2},
        {"attention_span": 8},
        {"document_mask": True},
        {"key_offset": True},
        {"qk_norm": False},
        {"softcap": 1},
        {"layers": 3},
        {"a_switch_that_is_gone": True},
    ],
    ids=str,
)
def test_another_function_is_refused_even_early_in_training(folder, change):
    edit_config(folder, "model", **change)
    with pytest.raises(MISTAKES, match=r"to use the code that made it, run: .*source\.zip' eval"):
        load(folder)


def test_every_command_refuses_edited_code_and_prints_one_that_works(folder, command, tmp_path, monkeypatch):
    command("export", folder, "--out", tmp_path / "export")
    expected = command("eval", folder)
    os.truncate(checkpoint.saved_steps(folder)[3], 100)  # a refusal does not even set this aside
    before, features = contents(folder), GPT.features
    monkeypatch.setattr(GPT, "features", lambda *arguments, **options: features(*arguments, **options) * 1.001)
    for words in (["eval"], ["sample"], ["export", "--out", tmp_path / "other"], ["train"]):
        with pytest.raises(MISTAKES, match=f"code has changed.*source.zip' {words[0]} "):
            command(*words, folder)
    assert contents(folder) == before and not (tmp_path / "other").exists()

    with pytest.raises(MISTAKES, match="code has changed") as refusal:
        command("eval", tmp_path / "export")
    advice = shlex.split(str(refusal.value).partition("run: ")[2])
    printed = running.run(*advice, "--text", ROOT / "LICENSE", cwd=tmp_path, env={"PYTHONPATH": ""}).stdout
    assert printed.split()[::2] == expected.split()[::2]


def test_a_checkpoint_with_no_probe_loads(folder):
    saved = checkpoint.read(path := checkpoint.saved_steps(folder)[3])
    saved.probe = {}
    checkpoint.write(path, saved)
    torch.testing.assert_close(load(folder).model.state_dict(), saved.model, rtol=0, atol=0)


def import_from(place, name, train_gpt=None, rank=0):
    sys.path.insert(0, str(place))
    importlib.import_module(name)


def test_a_resume_after_an_edit_keeps_both_sources_and_is_neither_pooled_nor_ranked(stopped, tmp_path, command):
    (tmp_path / "my_optimizer.py").write_text("RATE = 2\n")
    for name in ("plain", "edited", "edited too"):
        folder = shutil.copytree(stopped, tmp_path / "runs" / name)
        Run(
            folder, folder, prepare=None if name == "plain" else partial(import_from, tmp_path, "my_optimizer")
        ).ends_with(0)
    assert (folder / "source-1.zip").read_bytes() == (stopped / "source.zip").read_bytes()
    assert zipfile.ZipFile(folder / "source.zip").read("my_optimizer.py") == b"RATE = 2\n"
    assert list(summary(folder)["modules"]) == ["my_optimizer.py"] and "RATE = 2" in (folder / "log.txt").read_text()
    assert [path.name for path in (tmp_path / "runs" / "plain").glob("*.zip")] == ["source.zip"]
    groups = json.loads(command("compare", tmp_path / "runs", "--json"))["groups"]
    reason = "its code changed when it was resumed"
    assert {row["name"]: row["not_ranked"] for row in groups} == {"edited": reason, "edited too": reason, "plain": None}


def test_the_source_is_not_read_as_text(stopped):
    config = schema.load(["smoke"]).data
    assert stopped / "source.zip" not in find_text(str(stopped), "train", config, print).parts


def test_using_a_model_needs_no_optimizer(folder, command, tmp_path):
    Run(folder, folder).ends_with(0)
    expected = command("eval", folder), command("sample", folder)
    hidden = {"use": "gone.Optimizer", "args": {"betas": [0.9, 0.99]}, "gone": {"lr": 1}}
    edit_config(folder, "optim", hidden=hidden, groups=[{"match": "blocks.0.*", "lr_scale": 0.5}])
    assert (command("eval", folder), command("sample", folder)) == expected
    assert "exported" in command("export", folder, "--out", tmp_path / "export")
    assert json.loads(command("compare", folder, "--json"))["groups"][0]["count"] == 1


def test_a_key_that_only_one_config_has_makes_another_run(tmp_path):
    held = RunFolder(tmp_path)
    for saved, asked in [({}, {"optim.hidden.args.lr": 1}), ({"optim.hidden.args.lr": 1}, {})]:
        with pytest.raises(MISTAKES, match=r"optim\.hidden\.args\.lr"):
            held.refuse_other_run(saved, asked)


def test_training_never_starts_from_random_weights_in_place_of_those_named(folder, command, tmp_path):
    command("export", folder, "--out", tmp_path / "export")
    for words in ([tmp_path / "export"], [tmp_path / "export", "run.dir=new"], [folder, "run.dir=new"]):
        with pytest.raises(MISTAKES, match=r"config\.yaml"):
            schema.load(list(map(str, words)))
    assert schema.load([str(folder), f"run.dir={folder}/."]).train.steps == 12


class Importing(Trainer):
    """A trainer that imports the user's `mine.py`."""

    def __call__(self, settings, folder, lane):
        super().__call__(settings, folder)
        path = Path("mine.py").absolute()
        modules = {"mine.py": {"path": str(path), "hash": source.content_hash(path.read_bytes())}}
        (folder / "summary.json").write_text(json.dumps(summary(folder) | {"modules": modules}))


def test_a_race_never_reuses_or_pools_runs_of_another_version_of_a_users_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry, trainer = Entry("a", {"train.steps": 100, "train.val_every": 10}, source=tmp_path / "copy"), Importing()
    for text, launched in [("A = 1", 2), ("A = 1", 2), ("A = 2", 4)]:
        Path("mine.py").write_text(text)
        (runner := Runner(tmp_path, trainer)).interleave([entry], range(2))
        assert len(trainer.launched) == launched
    assert len(list(tmp_path.glob("runs/*/*.stale1"))) == 2
    Path("mine.py").write_text("A = 3")
    with pytest.raises(SourceChanged, match=r"mine\.py was edited"):
        Trials(runner, lambda values: entry, 2).attempt({})


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A repository of this tree, with a branch `main`, which `race` takes for its own."""
    with revisions.frozen_source(ROOT) as copy:
        root = shutil.copytree(copy, tmp_path / "clone", ignore=shutil.ignore_patterns(source.COMMIT))
    shutil.copy(ROOT / "gpt_speedrun.py", root)
    assert source.git_state(root) == {"commit": None, "dirty": None}
    with pytest.raises(MISTAKES, match="needs git and a clone"):
        revisions.find_commit(root, "main")
    author = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init", "-b", "main"], ["add", "."], [*author, "commit", "-m", "Start"]):
        source.git(root, *words)
    for module in (race, revisions):
        monkeypatch.setattr(module, "ROOT", root)
    monkeypatch.setattr(race, "draw", lambda *arguments: None)
    monkeypatch.chdir(root)
    return root


def test_revisions_race_with_their_own_code_and_recipe(clone, command, monkeypatch, tmp_path):
    trainer, seen, commit = Trainer(), [], source.git(clone, "rev-parse", "main").decode().strip()

    def launch(copy, ranks, settings, folder, lane):
        seen.append((source.git_state(copy), (copy / "model" / "new.py").exists(), settings["model.width"]))
        trainer(settings, folder)

    def ask(*more):
        words = ["configs/smoke.yaml", "train.steps=50", "data.val_tokens=64", "--seeds=2", "--ranks=1", "--json"]
        return json.loads(command("race", *words, "--out", tmp_path / "race", *more))

    monkeypatch.setattr(_racing, "launch_trainer", launch)
    recipe = clone / "configs" / "smoke.yaml"
    recipe.write_text(recipe.read_text().replace("width: 64", "width: 96"))
    (clone / "model" / "new.py").write_text("")
    result = ask("--revisions=main,.")
    old, new = ({"commit": commit, "dirty": False}, False, 64), ({"commit": commit, "dirty": True}, True, 96)
    assert seen == [old, new, new, old] and {run["train.steps"] for run in trainer.launched} == {50}
    assert [row["name"] for row in result["groups"]] == ["main", "working tree"] and "identical" not in str(result)
    assert "main and HEAD are identical" in ask("--revisions=main,HEAD")["notes"][-1]
    assert len(seen) == 6  # main's runs were there already

    with pytest.raises(MISTAKES, match="no revision 'mian'"):
        ask("--revisions=mian,.")
    with pytest.raises(MISTAKES, match=r"^main: unknown key model\.new"):
        ask("--revisions=main,.", "model.new=1")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MISTAKES, match="git is not installed"):
        ask("--revisions=main,.")


def test_a_copy_finds_the_modules_beside_the_trainer(clone, tmp_path):
    for name in ("beside", "within"):
        (clone / f"{name}.py").write_text("")
    script = "import beside, gpt_speedrun.within, gpt_speedrun.harness.source as s; print(*s.user_modules().values())"
    with revisions.frozen_source(clone) as copy:
        printed = running.run(sys.executable, "-c", script, env=revisions.environment(copy), cwd=tmp_path).stdout
    assert printed.split() == [str(clone / "beside.py"), str(clone / "within.py")]
