"""`compare` on run folders and a peer's logs, whole and damaged."""

import json
import math
import shutil
import sys

import pytest
import running
import yaml
from simulated import PEER_SOURCE, curve, peer_log, write_run

from gpt_speedrun import scripts
from gpt_speedrun.configs.schema import load
from gpt_speedrun.harness.analysis import plot
from gpt_speedrun.harness.analysis.comparison import compare
from gpt_speedrun.harness.analysis.groups import group_runs
from gpt_speedrun.harness.analysis.runs import Point, read_folder, read_runs
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.harness.config_files import flatten, to_yaml
from gpt_speedrun.harness.errors import UsageError
from gpt_speedrun.harness.summary import verdict

RULE = "=" * 100


@pytest.fixture
def ask(capsys):
    def ask(*words):
        dispatch(scripts, "speedrun", None, ["compare", *map(str, words)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return ask


def write_group(folder, settings=None, pace=0.1, seeds=range(3), **facts):
    for seed in seeds:
        points = curve(pace=pace + seed / 2000, offset=seed / 500)
        write_run(folder / f"seed{seed}", points, {"seed": seed, **(settings or {})}, **facts)
    return folder


def test_runs_are_grouped_by_all_but_their_seed(tmp_path, ask):
    slow = write_group(tmp_path / "slow", {"optim": {"lr": 0.1}, "wandb": {"group": "a"}}, pace=0.2)
    fast = write_group(tmp_path / "fast", {"optim": {"lr": 0.2}, "wandb": {"group": "b"}})
    result = ask(slow, fast, slow / "seed0", "--json")
    assert [(g["name"], g["count"], g["differences"]) for g in result["groups"]] == [
        ("slow", 3, {"optim.lr": 0.1}),
        ("fast", 3, {"optim.lr": 0.2}),
    ]
    row = result["groups"][1]
    assert row["steps_to_target"]["mean"] == pytest.approx(100 * math.exp(-0.048 / 0.4), rel=0.002)
    assert row["runs"][0]["steps_to_target"] == running.summary(fast / "seed0")["steps_to_target"] == 90
    assert row["ratio_to_first"]["ratio"] == pytest.approx(0.5, abs=0.005) and result["winner"] == "fast"
    text = ask(slow, fast)
    assert "fast is fastest" in text and "optim.lr=0.2" in text and "0.50 (" in text
    assert "Nothing reached 2" in ask(slow, fast, "--target", "2")


def test_only_what_differs_in_the_engines_is_shown(tmp_path, ask):
    usual = {"compile": "blocks", "attention": "cudnn"}
    a = write_group(tmp_path / "a", {"lr": 1}, engine=usual)
    b = write_group(tmp_path / "b", {"lr": 2}, engine=usual | {"attention": "cudnn, then flash", "graphs": "off"})
    old = write_group(tmp_path / "old", {"lr": 3})
    groups = ask(a, b, old, "--json")["groups"]
    assert [g["engine"] for g in groups] == [{"attention": {"cudnn": 3}}, {"attention": {"cudnn, then flash": 3}}, {}]
    lines = "What ran differently\n  a: attention=cudnn\n  b: attention=cudnn, then flash\n  old: not recorded\n"
    assert lines in ask(a, b, old) and "mix" not in ask(a, b, old)
    assert "What ran differently" not in ask(a, old, write_group(tmp_path / "odd", {"lr": 4}, engine="fast"))


def test_runs_of_one_config_stay_one_group_and_show_their_engines(tmp_path, ask):
    write_group(tmp_path / "a", seeds=[0, 1], engine={"mlp": "triton"})
    write_group(tmp_path / "a", seeds=[2], engine={"mlp": "torch"})
    write_group(tmp_path / "a", seeds=[3])
    (group,) = ask(tmp_path, "--json")["groups"]
    assert (group["name"], group["differences"]) == ("a", {})
    assert [run["engine"].get("mlp") for run in group["runs"]] == ["triton", "triton", "torch", None]
    text = ask(tmp_path)
    assert "a: mlp=triton (2 of 4 runs) or torch (1 of 4 runs)" in text and "differ in their engine (mlp)" in text


def test_a_loss_that_rose_is_not_told_to_take_more_steps(tmp_path, ask):
    points = [Point(0, 0.0, 9.0), Point(10, 1.0, 4.0), Point(20, 2.0, 5.0)]
    folder = write_run(tmp_path, points)
    assert "more steps will not help" in ask(folder, "--json")["verdict"]
    assert "rose from 4.0000 at step 10" in verdict(running.summary(folder), folder, running.metrics(folder))
    folder = write_run(tmp_path, points[:2])
    assert "Take more steps" in ask(folder, "--json")["verdict"]
    assert "rose from" not in verdict(running.summary(folder), folder, running.metrics(folder))


def test_a_folder_of_runs_is_read_without_its_exports_or_the_projects_records(tmp_path, monkeypatch):
    records = write_group(tmp_path / "records")
    monkeypatch.setattr("gpt_speedrun.harness.analysis.runs.RECORDS", records.resolve())
    mine = write_run(tmp_path / "mine", curve())
    (tmp_path / "export").mkdir()
    for name in "config.yaml", "model.safetensors", "merges.txt":
        (tmp_path / "export" / name).touch()
    runs, problems = read_runs([tmp_path])
    assert ([run.path for run in runs], problems) == ([mine], [])
    assert len(read_runs([records])[0]) == 3


def test_an_edit_to_the_code_makes_a_new_group(tmp_path, ask):
    write_group(tmp_path, code_fingerprint="old")
    write_group(tmp_path, seeds=range(3, 5), code_fingerprint="new")
    assert [(g["name"], g["count"]) for g in ask(tmp_path, "--json")["groups"]] == [
        ("(code)=old", 3),
        ("(code)=new", 2),
    ]


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"val_fingerprint": "xyz"}, "validation data"),
        ({"world_size": 8}, "hardware"),
        ({"status": "diverged"}, "3 of"),
    ],
)
def test_what_cannot_be_compared_is_flagged_and_not_ranked(tmp_path, ask, facts, reason):
    folders = write_group(tmp_path / "a"), write_group(tmp_path / "b", {"x": 1}, pace=0.01, **facts)
    result = ask(*folders, "--json")
    assert result["winner"] is None and result["groups"][1]["ratio_to_first"] is None
    assert reason in result["groups"][1]["not_ranked"] and "b is not ranked" in " ".join(ask(*folders).split())


def test_a_diverged_run_stays_in_its_group(tmp_path, ask):
    write_group(tmp_path)
    write_run(tmp_path / "seed3", curve(10), {"seed": 3}, "diverged")
    (row,) = ask(tmp_path, "--json", "--plot", tmp_path / "plot.svg")["groups"]
    assert (row["count"], row["met"], row["diverged"], row["seconds_to_target"]) == (4, 3, 1, None)


@pytest.mark.parametrize("header", ["", f"{PEER_SOURCE}{RULE}\nRunning PyTorch 2.9 on NVIDIA H100 with world_size 8"])
@pytest.mark.parametrize("track", [1, 3])
def test_a_folder_of_peer_logs_is_judged_by_track_3s_rule(tmp_path, ask, header, track):
    # At step 200 the mean is under the target, but by less than 0.004/√4. One run never gets there.
    for i, loss in enumerate([3.274, 3.276, 3.278, 3.281]):
        points = [(0, 0, 10.8), (200, 20 + i, loss + 0.002), (300, 30 + i, loss), (400, 40 + i, loss - 0.0005)]
        text = peer_log(points, track, header=header)
        (tmp_path / f"{i}.txt").write_text(text, encoding="utf-8-sig" if i else "utf-8", newline="\r\n" if i else "\n")
    for words in [tmp_path], sorted(tmp_path.iterdir()):
        (row,) = ask(*words, "--json")["groups"]
        assert row["track_3"] == pytest.approx({"step": 300, "count": 4, "val_loss": 3.27725, "train_seconds": 31.5})
        assert (row["count"], row["met"], row["hardware"]) == (4, 3, "8 × NVIDIA H100" if header else None)


def test_a_peer_log_may_hold_several_trials_averaged_weights_or_a_divergence(tmp_path):
    averaged = "step:9/9 val_loss:3.3 val_avg_loss:3.29 val_ema_loss:3.27 train_time:2.5s step_avg:1ms\n"
    start = "step:0/9 val_loss:10.8 train_time:0ms step_avg:nanms\n"
    (tmp_path / "a.txt").write_text(f"{start}{averaged}{start}step:5/9 val_loss:nan train_time:9ms\n{start}")
    runs, problems = read_runs([tmp_path])
    assert [run.loss for run in runs] == [3.27, math.inf] and "cut short" in problems[0]


def test_a_peer_is_not_ranked_against_other_validation_data(tmp_path, ask):
    (tmp_path / "peer.txt").write_text(peer_log(curve()))
    result = ask(write_group(tmp_path / "ours"), tmp_path / "peer.txt", "--json")
    assert "validation data" in result["groups"][1]["not_ranked"]


def test_bad_inputs_are_named_and_the_rest_compared(tmp_path, ask):
    good = write_group(tmp_path / "good")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "foreign.log").write_text("step 10: train loss 2.1, val loss 2.2\n")
    (tmp_path / "binary.txt").write_bytes(bytes(range(256)))
    (tmp_path / "cut.txt").write_text(peer_log(curve())[:-24])
    write_run(tmp_path / "unfinished", curve(50), status="interrupted")
    damages = {"metrics.jsonl": '{"val_loss\n', "config.yaml": "a: [", "summary.json": ""}
    for name, text in damages.items():
        (shutil.copytree(good / "seed0", tmp_path / f"bad {name}") / name).write_text(text)
    result = ask(tmp_path, tmp_path / "absent", "--json")
    assert [row["count"] for row in result["groups"]] == [3]
    names = [
        "empty.txt",
        "foreign.log",
        "binary.txt",
        "cut.txt",
        "unfinished",
        "absent",
        *(f"bad {n}" for n in damages),
    ]
    assert all(sum(str(tmp_path / name) in line for line in result["left_out"]) == 1 for name in names)
    with pytest.raises(UsageError, match=r"empty\.txt is empty"):
        ask(tmp_path / "empty.txt")
    for words in ["--target", "nan"], ["--alpha", "2"], ["--plot", "plot.doc"]:
        with pytest.raises(UsageError):
            ask(good, *words)


def test_the_fast_config_reader_agrees_with_yaml(tmp_path):
    text = to_yaml(
        load(["smoke", "train.val_every=10", "wandb.project=123", "wandb.group=a: [b", "optim.hidden.muon.lr=1e-5"])
    )
    (write_run(tmp_path, curve()) / "config.yaml").write_text(text)
    run = read_folder(tmp_path)
    assert flatten(yaml.safe_load(text)).items() <= (run.settings | {"seed": run.seed}).items()


def test_names_stay_text_and_the_plot_shows_the_winner(tmp_path, ask):
    names = ["_$\\bad{x}$ <b>", "two\nlines\x1b[31m"]
    folders = [write_group(tmp_path / name, {"x": i}, pace=0.1 * (i + 1)) for i, name in enumerate(names)]
    text = ask(*folders)
    assert names[0] in text and "two\\nlines\\x1b[31m" in text and "\x1b" not in text
    groups = group_runs(read_runs(folders[::-1])[0])
    figure = plot.draw(groups, compare(groups), tmp_path / "new" / "plot.png")
    assert figure.get_suptitle().startswith(f"{names[0]} wins")
    assert figure.subfigs[0].legends[0].get_texts()[0].get_text().startswith(names[0])
    low, high = figure.axes[0].get_ylim()
    assert 2.9 < low < 3.05 < high < 3.4 and (tmp_path / "new" / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15 on")
def test_compare_does_not_import_torch(tmp_path):
    done = running.run(
        sys.executable, "-X", "importtime", "-m", "gpt_speedrun.scripts", "compare", write_group(tmp_path)
    )
    assert "reaches 3.05" in done.stdout and " scipy.special\n" in done.stderr and " torch\n" not in done.stderr


def test_an_optimizers_settings_differ_only_among_the_groups_that_use_it(tmp_path, ask):
    for name, use, muon, soap in ("a", "muon", 1, 1), ("b", "muon", 2, 2), ("c", "soap", 3, 3):
        settings = {"optim.hidden.use": use, "optim.hidden.muon.lr": muon, "optim.hidden.soap.lr": soap}
        write_group(tmp_path / name, settings)
    lines = ["a: optim.hidden.muon.lr=1 optim.hidden.use=muon", "b: optim.hidden.muon.lr=2 optim.hidden.use=muon"]
    assert "\n  ".join([*lines, "c: optim.hidden.use=soap\n"]) in ask(tmp_path)


def test_the_text_has_the_main_differences_and_the_json_all(tmp_path, ask):
    for name, value in ("a", 1), ("b", 2), ("c", 2):
        many = {f"model.switch{i}": value for i in range(40)} | {"data.source": [f"part{value}.txt"] * 50}
        write_group(tmp_path / name, many | {"train.steps": value, "train.z": name == "c"})
    listing = ask(tmp_path).partition("What differs")[2].partition("\n\n")[0]
    assert len(listing) < 800 and listing.count("train.steps=") == 3 and "c: train.z=true" in listing
    assert "37 more" in listing and [len(g["differences"]) for g in ask(tmp_path, "--json")["groups"]] == [43] * 3


def test_runs_named_alike_but_for_their_seed_give_their_group_that_name(tmp_path, ask):
    for name, seed in ("old", 0), ("old", 1), ("new", 0), ("new", 1):
        write_run(tmp_path / f"{name}-seed{seed}", curve(), {"seed": seed, "a": name, "b": name, "c": name})
    assert [group["name"] for group in ask(tmp_path, "--json")["groups"]] == ["new", "old"]
