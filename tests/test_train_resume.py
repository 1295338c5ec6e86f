"""A run survives kills, signals, full disks and mistakes, and goes on as if nothing had happened."""

import itertools
import os
import random
import resource
import shutil
import signal
import time
from functools import partial

import pytest
import torch
from forking import Run
from running import ONE_FILE, ROOT, TINY, curve, metrics, summary

from gpt_speedrun.harness.checkpoint import read_latest, saved_steps, write

KILLS = int(os.environ.get("SPEEDRUN_KILLS", "3"))  # at least this many for each case
LONG = [*TINY, "train.steps=24", "train.save_every=3", "train.candidates=[64,0]"]
LONG += ["model.unigram_bias=true", "model.recall=2", "model.topic=true", "optim.embedding.use=row_adam"]


def assert_identical(folder, unbroken):
    ours, theirs = read_latest(folder, print), read_latest(unbroken, print)
    torch.testing.assert_close((ours.model, ours.optim), (theirs.model, theirs.optim), rtol=0, atol=0)
    for key in ("step", "tokens", "train_loss", "val_loss"):
        assert curve(folder, key) == curve(unbroken, key)
    assert curve(folder, "train_seconds") == sorted(curve(folder, "train_seconds"))
    lines = [line for line in (folder / "log.txt").read_text().splitlines() if line.startswith("step:")]
    assert len(lines) == len(curve(folder, "val_loss"))


def before_step(number, action, on_rank, train_gpt, rank):
    train_step = train_gpt.train_step

    def stepping(parts, samplers, step):
        if step == number - 1 and rank == on_rank:
            action(parts)
        return train_step(parts, samplers, step)

    train_gpt.train_step = stepping


def send(number, parts):
    os.kill(os.getpid(), number)


def signal_at(step, number, rank=0):
    return partial(before_step, step, partial(send, number), rank)


def die_while_saving(saves, train_gpt, rank):
    """Half of the file is written when the kill comes."""
    save_file, count = train_gpt.checkpoint.save_file, itertools.count(1)

    def saving(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if next(count) == saves:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    train_gpt.checkpoint.save_file = saving


KILLED = [("muon", "softmax_muon", 2), ("soap", "adamw", 2), ("shampoo", "muon", 1), ("adamw", "soap", 1)]
if "SPEEDRUN_KILLS" in os.environ:
    KILLED += [(hidden, head, 3 - ranks) for hidden, head, ranks in KILLED]


@pytest.mark.parametrize(("hidden", "head", "ranks"), KILLED)
def test_kills_at_random_moments_lose_nothing(tmp_path, ranks, hidden, head):
    arguments = [*LONG, ONE_FILE, "model.layers=1", f"optim.hidden.use={hidden}", f"optim.head.use={head}"]
    dice = random.Random(f"{hidden}{ranks}")
    Run(tmp_path / "unbroken", *arguments, ranks=ranks).ends_with(0)
    for attempt in range(0, KILLS, 3):
        folder = tmp_path / f"killed{attempt}"
        first, second = sorted(dice.sample(range(-1, 12), 2))
        for step in (first, second):
            run = Run(folder, *arguments, ranks=ranks)
            run.until(lambda: folder.exists() and run.step() >= step)  # noqa: B023
            time.sleep(dice.uniform(0, 0.01))
            run.kill()
        statuses = Run(
            folder, *arguments, ranks=ranks, prepare=partial(die_while_saving, dice.randint(1, 2))
        ).statuses()
        assert statuses[0] == -signal.SIGKILL and all(statuses)  # the other rank gives up too
        Run(folder, *arguments, ranks=ranks).ends_with(0)
        assert_identical(folder, tmp_path / "unbroken")
        assert len(list(folder.glob("checkpoints/*"))) == 2


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "unbroken"
    Run(folder, *LONG).ends_with(0)
    return folder


def test_ctrl_c_saves_and_the_folder_alone_resumes(tmp_path, unbroken):
    folder = tmp_path / "a run"
    output = Run(folder, *LONG, prepare=signal_at(14, signal.SIGINT)).ends_with(130)
    assert f"'{folder}'" in output.partition("To resume:")[2]
    stopped = summary(folder)
    assert (stopped["status"], stopped["steps"], stopped["steps_to_target"]) == ("interrupted", 14, None)
    assert "resuming from step 14" in Run(folder, folder).ends_with(0)
    assert_identical(folder, unbroken)
    assert summary(folder)["id"] == stopped["id"]


def test_sigterm_to_one_of_two_ranks_stops_both_and_other_ranks_finish(tmp_path, unbroken):
    Run(tmp_path / "two", *LONG, ranks=2, prepare=signal_at(14, signal.SIGTERM, rank=1)).ends_with(143)
    assert next(iter(saved_steps(tmp_path / "two"))) == 14
    for ranks in (1, 3):
        folder = shutil.copytree(tmp_path / "two", tmp_path / f"on{ranks}")
        Run(folder, *LONG, ranks=ranks).ends_with(0)
        assert "mixed" in summary(folder)["hardware"]["device"]
        for key in ("train_loss", "val_loss"):
            assert curve(folder, key) == pytest.approx(curve(unbroken, key), abs=1e-4)


def fill_disk(parts):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (sum(p.nbytes for p in parts.model.parameters()),) * 2)


def test_a_full_disk_ends_every_rank_and_spares_the_last_checkpoint(tmp_path):
    run = Run(tmp_path / "run", *LONG, "model.ngram_rows=8192", ranks=2, prepare=partial(before_step, 8, fill_disk, 0))
    assert "could not write" in run.ends_with(2)
    assert read_latest(run.folder, print).step == 6
    assert len(list(run.folder.glob("checkpoints/*"))) == 2


def poison(parts):
    parts.model.token.data.fill_(torch.nan)


@pytest.mark.parametrize("log_every", [1, 10])
def test_a_nan_on_one_rank_ends_all_and_never_meets_the_target(tmp_path, log_every):
    arguments = [*LONG, "train.target_loss=100", f"train.log_every={log_every}"]
    run = Run(tmp_path / "run", *arguments, ranks=2, prepare=partial(before_step, 5, poison, 1))
    assert "Diverged at step 5" in run.ends_with(1)
    assert (summary(run.folder)["status"], summary(run.folder)["steps_to_target"]) == ("diverged", None)
    saved = read_latest(run.folder, print)
    assert saved.step == 3 and all(weight.isfinite().all() for weight in saved.model.values())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_finished_run_is_never_overwritten(tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    before = contents(folder)
    assert "already ended" in Run(folder, *LONG).ends_with(0)
    assert "seed=0, not 1" in Run(folder, *LONG, "seed=1").ends_with(2)
    assert contents(folder) == before


def test_optimizer_state_that_does_not_fit_is_refused_before_anything_changes(tmp_path):
    folder = tmp_path / "run"
    Run(folder, *LONG, prepare=signal_at(5, signal.SIGTERM)).ends_with(143)
    os.truncate(saved_steps(folder)[5], 1000)
    saved = read_latest(folder, print)
    del saved.optim["head.weight/probabilities"]
    write(saved_steps(folder)[3], saved)
    before = contents(folder)
    assert "does not fit the saved optimizer state" in Run(folder, folder, "train.save_every=4", ranks=2).ends_with(2)
    assert contents(folder) == before


def test_a_folder_of_the_users_own_is_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "log.txt").write_text("my notes")
    assert "not a run folder" in Run(tmp_path / "mine", *TINY).ends_with(2)
    assert list(contents(tmp_path / "mine").values()) == [b"my notes"]


def test_two_processes_cannot_share_a_folder(tmp_path):
    first = Run(tmp_path / "run", *LONG, prepare=signal_at(4, signal.SIGSTOP))
    first.until(lambda: first.step() >= 3)
    assert "in use by another process" in Run(tmp_path / "run", *LONG).ends_with(2)
    first.kill()


def test_data_that_changed_under_a_run_is_noticed(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(map(str, range(5000))))
    Run(tmp_path / "run", *LONG, f"data.source={text}", prepare=signal_at(4, signal.SIGTERM)).ends_with(143)
    text.write_text(text.read_text().replace("1234", "4321"))
    assert "data has changed" in Run(tmp_path / "run", *LONG, f"data.source={text}").ends_with(2)


def test_data_may_move_and_a_setting_changed_on_resume_is_kept(tmp_path):
    (tmp_path / "here.txt").write_text(" ".join(map(str, range(5000))))
    folder, arguments = tmp_path / "run", [*LONG, f"data.source={tmp_path / 'here.txt'}"]
    Run(folder, *arguments, prepare=signal_at(4, signal.SIGHUP)).ends_with(129)
    moved = (tmp_path / "here.txt").rename(tmp_path / "there.txt")
    Run(folder, folder, f"data.source={moved}", "train.micro_tokens=64").ends_with(0)
    assert "micro_tokens: 64" in (folder / "config.yaml").read_text()
    assert "mixed" not in summary(folder)["hardware"]["device"]


def close_output(parts):
    reading, writing = os.pipe()
    os.dup2(writing, 1)
    os.close(reading)
    send(signal.SIGINT, parts)


def test_ctrl_c_saves_even_if_it_also_killed_the_pipes_reader(tmp_path):
    Run(tmp_path / "run", *LONG, prepare=partial(before_step, 6, close_output, 0)).ends_with(130)
    assert read_latest(tmp_path / "run", print).step == 6


def test_a_damaged_checkpoint_is_set_aside_and_the_run_still_ends_the_same(tmp_path, unbroken):
    Run(tmp_path / "run", *LONG, prepare=signal_at(14, signal.SIGTERM)).ends_with(143)
    os.truncate(saved_steps(tmp_path / "run")[14], 1000)
    output = Run(tmp_path / "run", *LONG).ends_with(0)
    assert "warning" in output and "resuming from step 12" in output
    assert len(list(tmp_path.glob("run/checkpoints/*.damaged"))) == 1
    assert_identical(tmp_path / "run", unbroken)


def test_a_wrecked_model_has_diverged_although_its_loss_is_finite(tmp_path):
    assert "Diverged" in Run(tmp_path / "run", *TINY, "optim.head.softmax_muon.lr=1e4", "model.softcap=50").ends_with(1)


def test_a_format_1_run_folder_opens_and_resumes(tmp_path):
    """The fixture is never regenerated: it stands for the run folders that users hold."""
    fixture = shutil.copytree(ROOT / "tests" / "fixtures" / "format1", tmp_path / "format1")
    stored = metrics(fixture / "run")
    Run(fixture / "run", fixture / "run", prepare=partial(enter, fixture)).ends_with(0)
    assert metrics(fixture / "run")[: len(stored)] == stored
    assert curve(fixture / "run") == pytest.approx(curve(fixture / "unbroken"), abs=1e-3)


def enter(folder, train_gpt, rank):
    os.chdir(folder)
