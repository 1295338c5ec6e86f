"""`check-gpu`: a whole rehearsal, and what it does about failures, hangs and the end of its time."""

import json
import math
import time
from pathlib import Path

import pytest
from forking import Python
from running import speedrun, summary

from gpt_speedrun import scripts
from gpt_speedrun.bench.gpu import caches, parts, processes
from gpt_speedrun.bench.gpu.check import ESTIMATES
from gpt_speedrun.bench.gpu.processes import Job, OutOfTime, run_together
from gpt_speedrun.data.cache import cache_folder
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.scripts import _checkout, check_gpu


def check(*words):
    dispatch(scripts, "speedrun", None, ["check-gpu", *map(str, words)])


def figures(folder):
    return {row["name"]: row for row in map(json.loads, (folder / "figures.jsonl").read_text().splitlines())}


def test_a_rehearsal_takes_every_part_and_repeats_no_run(tmp_path, monkeypatch):
    launched = {}

    def spawn(arguments, environment, log):
        key = log.stem, environment.get("RANK")
        assert key not in launched
        config = json.loads(Path(arguments[1]).read_text()) if arguments[0] != "-m" else {}
        launched[key] = config | {"cache": environment["SPEEDRUN_CACHE"]}
        return Python(arguments, environment, log)

    monkeypatch.setattr(processes, "spawn", spawn)
    monkeypatch.setattr(parts, "SCALES", {parts.PEER: (0.01, 1.0), parts.ENTRY: (1.0,)})
    check("--rehearse", "--out", tmp_path)
    found, runs = figures(tmp_path), {name: settings for (name, _), settings in launched.items()}
    assert [row["part"] for row in found.values() if "part" in row] == list(ESTIMATES)
    assert all(f"\n{part} " in check_gpu.__doc__ for part in ESTIMATES)

    def differences(stand_in):
        return {key for key, value in runs[stand_in].items() if value != runs["track3-seed0"][key]}

    apart = {"cache", "run.dir", "wandb.group"}
    assert differences("start_track3_model") == {*apart, "model.layers"}
    assert differences("start_track3_optimizers") == {*apart, "train.batch_tokens", "data.val_tokens", "model.kernels"}
    assert runs["start_track3_edited"]["cache"] == runs["track3-seed0"]["cache"] != runs["start_track3_cold"]["cache"]
    assert found["track3"]["step_ms"] == pytest.approx(384_000 / found["track3"]["tokens_per_second"])
    assert found["track3"]["engine"] == summary(found["track3"]["run"]).get("engine", {})
    assert runs["track3_FP8-seed0"]["model.fp8"] and runs["gpu_track_graphs-seed0"]["train.graphs"]
    assert ("two_ranks-seed0", "1") in launched and runs["two_ranks-seed0"]["model.ngrams"] == 3
    assert found["two ranks"]["largest_loss_difference"] < 0.01

    names = "baselines_track3_x0.01-seed0", "baselines_track3-seed2", "baselines_track3_FP8-seed2"
    track = [tuple(runs[name][k] for k in ("data.val_offset", "train.steps", "optim.hidden.muon.lr")) for name in names]
    assert track == [(64, 5, 0.00025), (0, 5, 0.025), (0, 5, 0.025)]  # one pass, tuned on other tokens
    peer, entry = found["peer"], found["entry"]
    assert peer["target"] == math.ceil(50 * sum(peer["val_losses"])) / 100
    assert runs["gpu_track-seed1"]["train.target_loss"] == peer["target"]
    assert entry["share_of_peer_time"] == entry["train_seconds"] / peer["train_seconds"]


def test_the_same_command_goes_on_past_a_failure_and_the_end_of_its_time(tmp_path, monkeypatch, capsys):
    taken, troubles = [], {"step": UsageError("no luck"), "idle": OutOfTime()}

    def take(name):
        taken.append(name)
        if name in troubles:
            raise troubles.pop(name)

    def command(*words):
        taken.clear()
        check("--rehearse", "--out", tmp_path, *words)

    for part in ESTIMATES:
        monkeypatch.setattr(parts.Parts, part, lambda _, part=part: take(part))
    with pytest.raises(SystemExit, match=r"try it again: step$"):
        command()
    assert taken == ["compile", "step", "fineweb", "idle"] and figures(tmp_path)["end of step"]["failed"] == "no luck"
    assert "goes on with: idle, nccl" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"try it again: step$"):
        command("--minutes", 1e-6)
    assert taken == ["idle"]
    command("step", "fineweb")
    assert taken == ["step", "fineweb"]
    command()
    assert taken == list(ESTIMATES)[4:]
    command("model.width=32")
    assert taken == list(ESTIMATES)


def test_no_process_outlives_its_job(tmp_path):
    def job(code, **options):
        return Job(["-c", f"import os, time; {code}; time.sleep(600)"], tmp_path / f"{len(code)}.txt", **options)

    hung, ready = job("pass", patience=0.1), job("print('ready')", until="ready")
    crashed = job("assert os.environ['RANK'] == '0'", ranks=processes.rank_environments(2, one_card=True))
    with pytest.raises(UsageError, match=r"silent for 0\.1 s.*status 1"):
        run_together([hung, ready, crashed], math.inf)
    assert ready.fault is None
    with pytest.raises(OutOfTime):
        run_together([late := job("pass")], time.monotonic() - 1)
    assert all(process.poll() is not None for each in (hung, ready, crashed, late) for process in each.processes)


@pytest.mark.parametrize(("one_card", "cards", "hosts"), [(True, ["0", "0"], 2), (False, ["0", "1"], 0)])
def test_ranks_that_share_a_card_are_hosts_of_their_own(one_card, cards, hosts):
    ranks = processes.rank_environments(2, one_card)
    assert [rank["LOCAL_RANK"] for rank in ranks] == cards
    assert len({rank["NCCL_HOSTID"] for rank in ranks if rank.get("NCCL_SOCKET_IFNAME") == "lo"}) == hosts


def test_disturbed_timings_are_thrown_away_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SPEEDRUN_CACHE", str(tmp_path / "cache"))
    for name in ("cache/trials/old", "cache/text/shard", "ab/old.best_config"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    with pytest.raises(OutOfTime), caches.discarding_autotuning(), caches.throwaway_trials() as environment:
        assert [path.name for path in Path(environment["SPEEDRUN_CACHE"]).iterdir()] == ["text"]
        for name in ("new.best_config", "new.py"):
            (tmp_path / "ab" / name).touch()
        raise OutOfTime
    assert {path.name for path in (tmp_path / "ab").iterdir()} == {"old.best_config", "new.py"}
    assert {path.name for path in cache_folder().glob("*/*")} == {"old", "shard"}


@pytest.mark.parametrize("command", [["check-gpu"], ["bench", "kernels"]])
def test_with_no_gpu_or_no_checkout_it_ends_with_one_line(command, tmp_path, monkeypatch):
    error = speedrun(*command, status=2, env={"CUDA_VISIBLE_DEVICES": ""}, cwd=tmp_path).stderr
    assert "needs a CUDA GPU" in error and error.count("\n") == 1 and not list(tmp_path.iterdir())
    monkeypatch.setattr(_checkout, "ROOT", tmp_path)
    with pytest.raises(UsageError, match="needs a checkout"):
        dispatch(scripts, "speedrun", None, command)


@pytest.mark.parametrize(
    ("word", "advice"),
    [("steps", "compile, step"), ("peer", "add data.source"), ("train.step=1", "mean"), ("--minutes=0", "positive")],
)
def test_a_mistake_is_found_before_any_gpu_time_is_spent(word, advice):
    with pytest.raises(UsageError, match=advice):
        check(word)
