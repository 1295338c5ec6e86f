"""Optimizers by import path, parameter groups and each role's schedule."""

import re

import pytest
import torch
from forking import Run
from running import ROOT, TINY, curve, summary, train
from safetensors.torch import load_file

from gpt_speedrun.configs.schema import MISTAKES, load
from gpt_speedrun.harness.config_files import to_yaml
from gpt_speedrun.optim import Router
from gpt_speedrun.optim.collectives import CountedCollectives

LAST = "checkpoints/step_000012.safetensors"


def routed(*settings, ranks=1, frozen=()):
    generator = torch.Generator().manual_seed(0)
    shapes = {"blocks.0.w": (3, 4, 4), "blocks.1.w": (4, 4), "head": (6, 4), "gain": (4,)}
    weights = {
        name: torch.randn(shape, generator=generator).requires_grad_(name not in frozen)
        for name, shape in shapes.items()
    }
    roles = dict(zip(weights, zip(weights.values(), ["hidden", "hidden", "head", "vector"], strict=True), strict=True))
    return weights, Router(roles, load(["smoke", *settings]).optim, collectives=CountedCollectives(ranks))


def moves(*settings, steps=range(3), **options):
    """How far each weight goes."""
    weights, router = routed(*settings, **options)
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in weights.values():
            weight.grad = torch.randn(weight.shape, generator=generator)
        router.observe(torch.arange(6))
        router.step(step, 10)
    return {name: weight.detach() - start[name] for name, weight in weights.items()}


@pytest.mark.parametrize("use", ["torch.optim.Muon", "own_optimizers.Careless", "own_optimizers.Decaying"])
def test_any_optimizer_resumes_exactly_and_agrees_on_one_and_two_ranks(use, tmp_path):
    settings = [*TINY, f"optim.hidden.use={use}", "optim.hidden.args.lr=0.01", "train.save_every=6"]
    for ranks in (1, 2):
        folder = tmp_path / str(ranks)
        Run(folder, *settings, ranks=ranks).ends_with(0)
        straight = {name: tensor.clone() for name, tensor in load_file(folder / LAST).items()}
        (folder / LAST).unlink()
        (folder / "summary.json").write_text((folder / "summary.json").read_text().replace("finished", "interrupted"))
        assert "resuming from step 6" in Run(folder, folder, ranks=ranks).ends_with(0)
        torch.testing.assert_close(load_file(folder / LAST), straight, rtol=0, atol=0)
    assert load_file(tmp_path / "1" / LAST).keys() == straight.keys()
    assert curve(tmp_path / "2") == pytest.approx(curve(tmp_path / "1"), abs=1e-3)
    assert summary(folder)["routes"]["hidden"] == use


def test_an_imported_optimizer_gets_whole_matrices_and_the_schedule():
    got = moves(
        "optim.hidden.use=torch.optim.Muon", "optim.hidden.args={lr: 0.1, ns_coefficients: [3, -4, 2]}", steps=[0, 8]
    )
    matrices = [torch.nn.Parameter(matrix.detach().clone()) for matrix in routed()[0]["blocks.0.w"]]
    start, muon = torch.stack(matrices), torch.optim.Muon(matrices, ns_coefficients=(3, -4, 2))
    for step, factor in (0, 1.0), (8, 0.1 + 0.9 * 0.2 / 0.7):
        for matrix, grad in zip(
            matrices, torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(step)), strict=True
        ):
            matrix.grad = grad
        muon.param_groups[0]["lr"] = 0.1 * factor
        muon.step()
    torch.testing.assert_close(got["blocks.0.w"], torch.stack(matrices) - start)


def test_a_subclass_behaves_as_its_parent():
    tuned = "optim.schedule.momentum_warmup=0.5", "optim.hidden.muon.lr=0.07", "optim.head.softmax_muon.mix=0.1"
    subclassed = moves(*tuned, "optim.hidden.use=own_optimizers.MyMuon", "optim.head.use=own_optimizers.MyHead")
    torch.testing.assert_close(subclassed, moves(*tuned), rtol=0, atol=0)
    assert not torch.equal(subclassed["blocks.1.w"], moves(*tuned[1:])["blocks.1.w"])


@pytest.mark.parametrize(
    ("use", "words"),
    [
        ("torch.optim.LBFGS", "needs a closure"),
        ("torch.optim.Rprop", "could follow no schedule"),
        ("torch.optim.SparseAdam", "does not support dense gradients"),
        ("own_optimizers.ScheduleFree", "evaluation mode"),
        ("own_optimizers.JointlyNormalized", "one rank would work"),
        ("own_optimizers.Secretive", "could not resume exactly"),
        ("own_optimizers.Absent", "cannot be imported"),
        ("os.getcwd", "not a subclass"),
    ],
)
def test_what_cannot_be_served_rightly_is_refused_by_name(use, words):
    with pytest.raises(MISTAKES, match=f"^optim.hidden.use={use} .*{words}"):
        routed(f"optim.hidden.use={use}", ranks=2)


def test_groups_scale_decay_freeze_and_reassign():
    sgd = "optim.hidden.use=torch.optim.SGD", "optim.hidden.args.lr=0.1"
    plain = moves(*sgd, steps=[0])
    groups = 'optim.groups=[{match: "blocks.*", lr_scale: 0.5}, {match: "*.1.*", weight_decay: 2}, '
    groups += "{match: gain, lr_scale: 0}]"
    grouped = moves(*sgd, groups, steps=[0])
    torch.testing.assert_close(grouped["blocks.0.w"], plain["blocks.0.w"] / 2)
    torch.testing.assert_close(grouped["blocks.1.w"], plain["blocks.1.w"] / 2 - 0.05 * 2 * routed()[0]["blocks.1.w"])
    assert plain["gain"].all() and not grouped["gain"].any() and torch.equal(grouped["head"], plain["head"])
    table = [line.split() for line in routed(*sgd, groups)[1].table().splitlines()]
    assert ["hidden", "torch.optim.SGD", "0.05", "1", "16", "weight_decay=2.0", "blocks.1.w"] in table
    assert ["vector", "adamw", "frozen", "1", "4", "gain"] in table

    adam = moves('optim.groups=[{match: "blocks.0.*", role: vector}]', steps=[0])["blocks.0.w"]
    torch.testing.assert_close(adam.abs(), torch.full_like(adam, 0.015))  # Adam's first step is its rate


def test_a_matrix_that_needs_no_gradient_is_not_decayed():
    moved = moves("optim.hidden.muon.weight_decay=0.5", frozen=["blocks.1.w"])
    assert moved["blocks.0.w"].all() and not moved["blocks.1.w"].any()


def test_a_role_may_have_its_own_schedule():
    shared, own = moves(steps=[8]), moves("optim.vector.schedule.cooldown=0", steps=[8])
    torch.testing.assert_close(own["gain"] * (0.1 + 0.9 * 0.2 / 0.7), shared["gain"])
    assert torch.equal(own["head"], shared["head"])


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ('optim.groups=[{match: "block.0.*"}]', "matches no parameter; the nearest name is blocks.0.w"),
        ("optim.groups=[{match: gain, lr: 1}]", "a list of {match: ..., only: ..., lr_scale"),
        ("optim.groups=[{lr_scale: 1}]", "the first key is needed"),
        ("optim.groups=[{match: gain, lr_scale: -1}]", "optim.groups.0.lr_scale is -1"),
        ("optim.groups=[{match: gain, role: hidden}]", "the role hidden is for matrices"),
        ("optim.groups=[{match: gain, role: gate}]", "use one of hidden"),
        ("optim.hidden.args=3", "is a section"),
        ("optim.head.schedule.floor=2", "optim.head.schedule.floor is 2"),
    ],
)
def test_a_bad_setting_is_named(setting, words):
    with pytest.raises(MISTAKES, match=re.escape(words)):
        routed(setting)


def test_arguments_and_groups_survive_saving(tmp_path):
    config = load(
        [
            "smoke",
            "optim.head.args={eps: 1e-8, decay: 0.0, steps: 5, fused: true, name: $x}",
            'optim.groups=[{match: "*"}]',
        ]
    )
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert repr(load([str(tmp_path / "saved.yaml")])) == repr(config)
    assert [type(value) for value in config.optim.head.args.values()] == [float, float, int, bool, str]


def test_the_manuals_optimizer_trains_from_the_working_folder(tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "try-an-idea.md").read_text(encoding="utf-8")
    (tmp_path / "lion.py").write_text(
        re.search(r"cat > \S*lion.py <<'EOF'\n(.*?)^EOF", manual, re.DOTALL | re.MULTILINE)[1]
    )
    monkeypatch.chdir(tmp_path)
    no_tables = "model.ngrams=0", "model.value_embeddings=0", "train.steps=60"  # or they do the learning
    for name, lr in ("lion", 0.002), ("frozen", 0):
        assert train(name, *TINY, *no_tables, "optim.hidden.use=lion.Lion", f"optim.hidden.args.lr={lr}") == 0
    assert curve("lion")[-1] < curve("frozen")[-1] - 0.01
