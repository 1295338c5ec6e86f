"""`compare` pools and ranks only whole runs of one task."""

import json
import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from simulated import PEER_SOURCE, curve, peer_log, write_run

from gpt_speedrun.harness.analysis import plot
from gpt_speedrun.harness.analysis.comparison import compare
from gpt_speedrun.harness.analysis.groups import group_runs
from gpt_speedrun.harness.analysis.runner import file_name
from gpt_speedrun.harness.analysis.runs import read_runs
from gpt_speedrun.harness.analysis.tables import report

RULE = "=" * 100


def judge(*paths, target=None):
    runs, left_out = read_runs(paths)
    return (compare(group_runs(runs, paths), target) if runs else {"groups": []}) | {"left_out": left_out}


def write_log(path, loss, end=1480, steps=None, seconds=90.0, source="", gpu="H100", track=1):
    header = f"{PEER_SOURCE}{source}\n{RULE}\nRunning PyTorch 2.9 on NVIDIA {gpu} with world_size 8"
    points = [(0, 0, 10.8258), (500, seconds / 3, 3.8), (end - 5, seconds - 1, loss), (end, seconds, loss)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(peer_log(points, track, steps, "" if source is None else header))
    return path


def own_log(*headers, points=None):
    config = "seed: 4\ntrain:\n  target_loss: 3.05\n  val_every: 10\n"
    facts = {"world_size": 1, "val_fingerprint": "abc", "hardware": {"device": "CPU"}, "code_fingerprint": "a"}
    header = "".join(f"{PEER_SOURCE}{RULE}\n{config}{json.dumps(facts | more)}\n{RULE}\n" for more in headers)
    return peer_log(points or curve(), 1, 100, header)


def test_our_own_log_is_not_ranked_against_fineweb(tmp_path):
    (ours := tmp_path / "log.txt").write_text(own_log({}))
    peer = write_log(tmp_path / "peer" / "a.txt", 3.279)
    for paths, targets in ((ours, peer), [3.05, 3.28]), ((peer, ours), [3.28, 3.05]):
        result = judge(*paths)
        assert [row["target"] for row in result["groups"]] == targets and "as fast" not in report(result)
        assert "validation data" in result["groups"][1]["not_ranked"]


@pytest.mark.parametrize("resumed", [{"code_fingerprint": "b"}, {"world_size": 2}])
def test_a_log_shows_what_changed_on_a_resume(tmp_path, resumed):
    (tmp_path / "log.txt").write_text(own_log({}, resumed))
    assert "changed when it was resumed" in judge(tmp_path)["groups"][0]["not_ranked"]


def test_a_runs_terminal_output_is_left_out(tmp_path):
    (tmp_path / "out.log").write_text(peer_log(curve(), 1, header="1 × CPU, float32, into logs/run"))
    assert "name the run's folder" in judge(tmp_path)["left_out"][0]


@pytest.mark.parametrize(
    ("source", "loss"),
    [('files = "data/edu_val_*.bin"', 3.27), ("val_tokens = 2 * 524288", 3.27), (None, 1.9)],
)
def test_a_peers_log_on_other_data_is_not_ranked(tmp_path, source, loss):
    result = judge(write_log(tmp_path / "a.txt", 3.279), write_log(tmp_path / "b.txt", loss, source=source))
    assert "validation data" in result["groups"][1]["not_ranked"]


def test_track_2_races_to_its_own_target(tmp_path):
    small, medium = write_log(tmp_path / "a.txt", 3.279), write_log(tmp_path / "b.txt", 2.919, 5960, seconds=1400)
    assert "reaches 2.92" in judge(medium)["verdict"]
    row = judge(small, medium)["groups"][1]
    assert row["target"] == 2.92 and row["not_ranked"] == "it races to 2.92, and a.txt to 3.28"
    assert judge(small, medium, target=3.5)["groups"][1]["ratio_to_first"]


@pytest.mark.parametrize("lost", [slice(0, 1), slice(0, 10), slice(3, 4), slice(9, 10), slice(10, 11)])
def test_a_run_that_lost_any_validation_is_left_out(tmp_path, lost):
    folder, points = write_run(tmp_path / "run", curve(), {"train": {"val_every": 10}}), curve()
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    del lines[lost], points[lost]
    (folder / "metrics.jsonl").write_text("".join(lines))
    (tmp_path / "log.txt").write_text(own_log({}, points=points))
    result = judge(tmp_path)
    assert not result["groups"] and ["cut short" in line for line in result["left_out"]] == [True, True]


@pytest.mark.parametrize(("end", "steps"), [(2925, 3020), (2860, 2900), (2720, 2900)])
def test_track_3_trials_may_all_stop_at_one_step(tmp_path, end, steps):
    for i, gpu in enumerate(["H100"] * 3 + ["A40"]):  # neither kind has trials enough to pass by itself
        write_log(tmp_path / f"{i}.txt", 3.2779, end, steps, 90 + i, f"SEED = {i}", gpu, track=3)
    write_log(tmp_path / "4.txt", 3.5, 1000, steps, track=3)
    result = judge(tmp_path)
    passed = {"step": end, "count": 4, "val_loss": pytest.approx(3.2779), "train_seconds": None}
    assert [(row["count"], row["track_3"]) for row in result["groups"]] == [(3, passed), (1, passed)]
    assert result["left_out"] == [f"{tmp_path / '4.txt'} is cut short, at step 1000 of {steps}"]


@pytest.mark.parametrize(
    ("ends", "loss", "track"),
    [([2800], 3.27, 3), ([2800, 2825, 2850], 3.27, 3), ([1000, 1000], 3.5, 3), ([2800, 2800], 3.27, 1)],
)
def test_any_other_early_stop_is_a_cut(tmp_path, ends, loss, track):
    for i, end in enumerate(ends):
        write_log(tmp_path / f"{i}.txt", loss, end, 2900, 90 + i, track=track)
    assert len(judge(tmp_path)["left_out"]) == len(ends)


@pytest.mark.parametrize("by_source", [True, False])
def test_a_folder_of_several_experiments_is_as_many_groups(tmp_path, by_source):
    # Made to have the means and deviations of record 80.
    experiments = [("base", 1480, 8, 3.28, 0.0016), ("base", 1490, 4, 3.27825, 0.00085)]
    for name, steps, count, mean, spread in [*experiments, ("split", 1480, 8, 3.27875, 0.000845)]:
        for i in range(count):
            source = f'"""Run {i}."""\nrun_id = "{i}"  # {i}\nlayer = "{name}"' if by_source else None
            stem = f"{len(name)}{steps}{i}" if by_source else f"{name}{i}-{steps}"
            write_log(tmp_path / f"{stem}.txt", mean + spread * (-1) ** i, steps, seconds=90 + i, source=source)
    rows = judge(tmp_path)["groups"]
    assert [row["count"] for row in rows] == [8, 4, 8]
    assert [row["p_under_target"] for row in rows] == pytest.approx([0.5, 0.0187, 0.0029], abs=2e-4)


def test_a_copy_of_a_trial_counts_once(tmp_path):
    for seed in range(2):
        for name in "stdout.txt", "copy.txt":
            write_log(tmp_path / f"seed_{seed}" / name, 3.2775, seconds=90 + seed, source=None, track=3)
    result = judge(tmp_path)
    assert [(row["count"], row["track_3"]) for row in result["groups"]] == [(2, None)]
    assert "repeats a trial" in result["left_out"][0]


def test_steps_of_other_sizes_and_unknown_hardware_are_not_ranked(tmp_path):
    known, bare = write_log(tmp_path / "a.txt", 3.27, track=3), write_log(tmp_path / "b.txt", 3.26, source=None)
    result = judge(known, bare)
    assert "hardware (not recorded)" in result["groups"][1]["not_ranked"] and "On steps alone" not in report(result)
    assert "On steps alone" in report(judge(known, write_log(bare, 3.26, source=None, track=3)))


def test_training_on_the_validation_text_wins_nothing(tmp_path):
    leaky = write_run(tmp_path / "leaky", curve(pace=0.01), train_fingerprint="x", val_overlap=0.6)
    rows = judge(leaky, write_run(tmp_path / "clean", curve(), val_overlap=0.001))["groups"]
    assert [row["not_ranked"] for row in rows] == ["its training text holds 60% of the validation tokens", None]


def write_font(path, characters):
    names = {ord(character): f"glyph{ord(character)}" for character in characters}
    builder, order = FontBuilder(1000), [".notdef", *names.values()]
    builder.setupGlyphOrder(order)
    builder.setupCharacterMap(names)
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in order})
    builder.setupHorizontalMetrics(dict.fromkeys(order, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Made Up", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.mark.parametrize(("suffix", "japanese"), [("png", r"\u3042"), ("svg", "あ")])
def test_a_plot_keeps_chinese_and_japanese_names(tmp_path, monkeypatch, suffix, japanese):
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [write_font(tmp_path / "font.ttf", "基线")])
    runs = [write_run(tmp_path / file_name(name), curve(), {"name": name}) for name in ("基线", "あ")]
    groups = group_runs(read_runs(runs)[0])
    with warnings.catch_warnings(action="error"):  # as matplotlib warns of each character that it cannot draw
        figure = plot.draw(groups, compare(groups), tmp_path / f"plot.{suffix}")
    labels = [text.get_text().partition(":")[0] for text in figure.subfigs[0].legends[0].get_texts()]
    assert labels == ["基线", japanese]
