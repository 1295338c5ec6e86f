"""What users do with a trained model: sample, evaluate, export. And profile."""

import json
import math
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from forking import Run
from hypothesis import given
from hypothesis import strategies as st
from running import TINY, summary

from gpt_speedrun import scripts
from gpt_speedrun.configs.schema import MISTAKES
from gpt_speedrun.harness.commands import dispatch
from gpt_speedrun.harness.profile import STEP, idle_share
from gpt_speedrun.model.evaluate import BANDS, ending_losses, frequency_bands, predicted_counts
from gpt_speedrun.model.generate import chances, generate, lay_out_for_decoding
from gpt_speedrun.scripts.export import load


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "trained"
    Run(folder, *TINY, "train.steps=30", "train.windows=[8]", "model.document_mask=true").ends_with(0)
    return folder


@pytest.fixture
def command(capsys):
    def call(*arguments):
        dispatch(scripts, "speedrun", "", list(map(str, arguments)))
        return capsys.readouterr().out

    return call


def test_greedy_sampling_follows_the_full_forward_pass_and_outlasts_the_context(trained):
    model, tokenizer, _ = load(trained)
    ids = tokenizer.encode("def ")
    tokens = list(islice(generate(model, ids, window=8, temperature=0), 40))
    for token in tokens[: model.context - len(ids)]:
        assert token == model.logits(torch.tensor([ids]), 8)[0, -1].argmax()
        ids.append(token)
    assert tokens == list(islice(generate(model, ids[:4], window=8, top_k=1, seed=5), 40))


@given(st.integers(0, 99), st.floats(0.1, 3), st.integers(0, 25), st.floats(0.01, 0.99) | st.just(1.0))
def test_top_k_and_top_p_keep_the_likeliest_tokens_one_by_one(seed, temperature, top_k, top_p):
    logits = np.random.default_rng(seed).normal(size=20).astype(np.float32)
    ranked, wanted = np.argsort(-logits)[: top_k or None], np.zeros(20)
    for token, chance in zip(ranked, torch.tensor(logits[ranked] / temperature).double().softmax(0), strict=True):
        wanted[token] = chance if wanted.sum() < top_p or top_p == 1 else 0
    got = chances(logits, temperature, top_k, top_p)
    np.testing.assert_allclose(got / got.sum(), wanted / wanted.sum(), atol=1e-5)


def test_draws_follow_the_models_distribution(trained):
    model = load(trained).model
    wanted = model.logits(torch.tensor([[5, 6]]))[0, -1].softmax(0).numpy()
    lay_out_for_decoding(model)
    drawn = np.bincount([next(generate(model, [5, 6], seed=seed)) for seed in range(600)], minlength=len(wanted))
    assert abs(drawn.cumsum() / 600 - wanted.cumsum()).max() < 0.08  # Kolmogorov's bound at 0.1%


def test_a_seed_repeats_a_sample(trained, command):
    sample = partial(command, "sample", trained, "--tokens", 40)
    first, again, other = (sample("--prompt", "déf ", "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first.startswith("déf ")
    assert sample("--top-p", 1e-9) == sample("--temperature", 0)


def test_eval_repeats_the_runs_own_validation(trained, command):
    assert json.loads(command("eval", trained, "--json"))["loss"] == pytest.approx(
        summary(trained)["val_loss"], abs=1e-5
    )


def test_bits_per_byte_are_the_loss_in_bits_when_tokens_are_bytes(trained, command, tmp_path):
    (tmp_path / "text.txt").write_text("naïve text " * 9, encoding="utf-8")
    figures = json.loads(command("eval", trained, "--text", tmp_path / "text.txt", "--json"))
    assert figures["tokens"] == 108
    assert figures["bits_per_byte"] == pytest.approx(figures["loss"] / math.log(2))


def test_an_ending_is_scored_by_its_own_tokens(trained):
    model, prompt, endings = load(trained).model, [5, 6, 7], [[8], [9, 10, 11]]
    for ending, loss in zip(endings, ending_losses(model, prompt, endings, 0), strict=True):
        logits = model.logits(torch.tensor([prompt + ending]))[0, 2:-1]
        assert loss == pytest.approx(torch.nn.functional.cross_entropy(logits, torch.tensor(ending)).item(), abs=1e-5)


def test_hellaswag_counts_the_questions_whose_likeliest_ending_is_right(trained, command, tmp_path):
    endings, path = ["ΩΨΩΨ", "self the", "§§§§", "¤¤¤"], tmp_path / "questions.jsonl"
    lines = [json.dumps({"ctx": "a context longer than a row", "endings": endings, "label": n}) for n in (1, "1", 0, 1)]
    path.write_text("\ufeff" + "\r\n\r\n".join(lines), encoding="utf-8")
    assert json.loads(command("eval", trained, "--hellaswag", path, "--json")) == {"questions": 4, "accuracy": 0.75}
    path.write_text(lines[0] + '\n{"ctx": "no endings"}')
    with pytest.raises(MISTAKES, match="line 2"):
        command("eval", trained, "--hellaswag", path)


def test_an_export_gives_the_same_logits_and_holds_no_optimizer_state(trained, command, tmp_path):
    from safetensors.torch import load_file

    command("export", trained, "--out", tmp_path / "out")
    exported, ids = load(tmp_path / "out"), torch.arange(16)[None]
    assert torch.equal(exported.model.logits(ids), load(trained).model.logits(ids))
    assert all(name.startswith(("model/", "probe/")) for name in load_file(tmp_path / "out" / "model.safetensors"))
    assert command("sample", tmp_path / "out") == command("sample", trained)
    with pytest.raises(MISTAKES, match="not empty"):
        command("export", trained, "--out", tmp_path / "out")


@pytest.mark.parametrize("out", ["new/folder", "."])
def test_a_failed_export_leaves_nothing(trained, command, tmp_path, monkeypatch, out):
    def full_disk(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr("gpt_speedrun.scripts.export.write_text", full_disk)
    with pytest.raises(MISTAKES, match="No space"):
        command("export", trained, "--out", tmp_path / out)
    assert not list(tmp_path.iterdir())


def test_profile_names_each_phase_and_writes_a_trace(command, tmp_path):
    table = command("profile", *TINY, "--steps", 2, "--trace", tmp_path / "trace.json")
    for phase in ("data", "forward", "backward", "hidden: muon", "head: softmax_muon", "whole step"):
        assert phase in table
    assert any(
        event.get("name") == "backward" for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    )
    assert idle_share(tmp_path / "trace.json") is None and "idle" not in table


def test_the_card_is_idle_when_no_stream_runs_a_kernel_or_a_copy(tmp_path):
    spans = [
        *[("gpu_user_annotation", 90, 120), ("user_annotation", 100, 100), ("cpu_op", 100, 100)],
        *[("kernel", 125, 15), ("kernel", 120, 30), ("gpu_memcpy", 145, 15)],  # together 120 to 160
        *[("kernel", 50, 10), ("kernel", 95, 10), ("gpu_memset", 190, 30), ("kernel", 230, 5)],  # 5 and 10 are inside
    ]
    events = [{"cat": kind, "name": STEP, "ts": start, "dur": length} for kind, start, length in spans]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [{"ph": "M"}, *events]}))
    assert idle_share(tmp_path / "trace.json") == pytest.approx(0.45)


def test_eval_by_frequency_divides_the_loss(trained, command):
    figures = json.loads(command("eval", trained, "--text", json.__file__, "--by-frequency", "--json"))
    bands = [band for band in BANDS if f"{band}_loss" in figures]
    assert len(bands) > 1 and figures["frequent_loss"] < figures[f"{bands[-1]}_loss"]
    assert sum(figures[f"{band}_tokens"] for band in bands) == figures["tokens"]
    nats = sum(figures[f"{band}_tokens"] * figures[f"{band}_loss"] for band in bands)
    assert nats == pytest.approx(figures["tokens"] * figures["loss"], rel=1e-5)


def test_bands_follow_each_tokens_share():
    targets = np.array([0] * 19_969 + [1] * 20 + [2] * 10 + [3] + [-1] * 5)
    assert {band: set(targets[at]) for band, at in frequency_bands(targets).items()} == {
        "frequent": {0, 1},
        "middling": {2},
        "rare": {3},
    }


def test_predicted_counts_sum_the_models_distributions(trained):
    model, ids = load(trained).model, torch.arange(48).view(3, 16)
    torch.testing.assert_close(predicted_counts(model, ids, 8), model.logits(ids, 8).softmax(-1).sum((0, 1)))
