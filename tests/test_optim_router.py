"""The router, its config and schedules, and its sharding over real gloo ranks."""

import math
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from forking import CONTEXT
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gpt_speedrun.optim import Router, RowAdam
from gpt_speedrun.optim.collectives import Collectives
from gpt_speedrun.optim.config import OptimConfig, OptimError, ScheduleConfig
from gpt_speedrun.optim.schedule import lr_factor, momentum_at
from gpt_speedrun.optim.sharding import balance

VOCABULARY, STEPS = 29, 8
MATRICES = [(3, 8, 8), (8, 8), (16, 8), (8, 16), (8, 8), (12, 8), (5, 7)]
OTHERS = {"head": (40, 8), "embedding": (29, 8), "ngram": (64, 8), "vector": (8,)}  # a fifth rank has only padding
CASES = {
    "muon": {"embedding.use": "row_adam", "schedule.momentum_warmup": 0.5, "hidden.muon.normuon": True},
    "soap": {"hidden.use": "soap", "hidden.soap.refresh_every": 3, "hidden.soap.stagger": True, "head.use": "muon"},
    "shampoo": {"hidden.use": "shampoo", "hidden.shampoo.refresh_every": 3, "head.use": "soap", "ngram.use": "adamw"},
    "adamw": {"hidden.use": "adamw", "head.use": "adamw", "clip": 0.5, "vector.adamw.lr": 0.0},
    "two matrices": {},
    "soap_muon": {"hidden.use": "soap_muon", "hidden.soap_muon.gate": True, "hidden.soap_muon.row_floor": 0.4}
    | {"hidden.soap_muon.one_sided": True, "lookahead.scale": 0.5, "average.blend": 0.6, "average.start": 0.4},
}
WORLDS = {1: ["muon", "soap"], 2: ["muon", "soap", "shampoo", "adamw"], 3: ["soap", "two matrices"], 5: ["muon"]}
WORLDS[5] += ["soap_muon"]


def configured(changes):
    config = OptimConfig()
    for key, value in changes.items():
        *path, last = key.split(".")
        section = config
        for part in path:
            section = getattr(section, part)
        setattr(section, last, value)
    return config


class Job:
    """Gradients are small whole numbers of 64ths, so that they sum to the same bits however ranks share them."""

    def __init__(self, case, group=None, matrices=MATRICES, dtype=torch.float32):
        generator, matrices = torch.Generator().manual_seed(0), matrices[: 2 if case == "two matrices" else None]
        shapes = [(f"matrix{i}", shape, "hidden") for i, shape in enumerate(matrices)]
        shapes += [(role, shape, role) for role, shape in OTHERS.items()] + [("scalar", (), "vector")]
        self.roles = {
            name: (nn.Parameter(torch.randn(shape, generator=generator, dtype=dtype) / 8), role)
            for name, shape, role in shapes
        }
        self.config = configured(CASES[case])
        self.router = Router(self.roles, self.config, collectives=Collectives(group))
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def backward(self, step, micro):
        generator = torch.Generator().manual_seed(10 * step + micro)
        seen = torch.randint(9, (VOCABULARY,), generator=generator)
        for name, (param, _) in self.roles.items():
            if name == "matrix1" and (step == 3 or (step, micro) == (2, 1)):
                continue  # no gradient on one rank, and then on any
            if name in self.router.sparse:
                if step == 4:
                    continue
                ids = torch.randint(len(param) // (1 + step % 2), (1, 5 + 4 * micro), generator=generator)
                values = torch.randint(-64, 64, (ids.shape[1], 8), generator=generator).to(param.dtype) / 64
                grad = torch.sparse_coo_tensor(ids, values, param.shape, check_invariants=True)
            else:
                grad = torch.randint(-64, 64, param.shape, generator=generator).to(param.dtype) / 64
            param.grad = grad if param.grad is None else param.grad + grad
        return seen

    def run(self, steps):
        for step in steps:
            micros = range(self.rank, 3, self.size)  # a fourth or fifth rank has no work
            self.router.observe(sum((self.backward(step, micro) for micro in micros), torch.zeros(VOCABULARY)))
            sparse = {name: p.grad for name, (p, _) in self.roles.items() if name in self.router.sparse}
            self.router.fetch({name: torch.arange(0) if g is None else g._indices() for name, g in sparse.items()})
            self.router.step(step, STEPS)
        with self.router.whole_weights():
            return {name: param.detach().clone() for name, (param, _) in self.roles.items()}

    def load(self, weights, state):
        for name, (param, _) in self.roles.items():
            param.data.copy_(weights[name])
        self.router.load_state_dict(state)
        return self


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def halfway(case):
    job = Job(case)
    return job.run(range(5)), job.router.state_dict()


def rank_main(rank, folder):
    """Everything that the tests below ask of worlds of 1, 2, 3 and 5 ranks, in one launch."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 5, rank)
    results = {}
    for members in [4], [3, 4], [1, 2, 4], [0, 1, 2, 3, 4]:
        group = dist.new_group(members)
        if rank not in members:
            continue
        for case in WORLDS[len(members)]:
            job = Job(case, group)
            middle, state = job.run(range(5)), [job.router.state_dict()]
            dist.broadcast_object_list(state, group=group, group_src=0)
            results[len(members), case] = {
                "state": state[0],
                "straight": job.run(range(5, STEPS)),
                "resumed": Job(case, group).load(middle, state[0]).run(range(5, STEPS)),
                "from one rank": Job(case, group).load(*halfway(case)).run(range(5, STEPS)),
            }
        job = Job("soap", group, [(8, 8)] * 30)
        job.run(range(1))
        states = [
            state
            for route in job.router._routes
            if route.choice.role != "head"
            for state in route.optimizer.state.values()
        ]
        results[len(members), "bytes"] = sum(v.nbytes for s in states for v in s.values() if torch.is_tensor(v))

        job = Job("soap", group)
        with mock.patch("gpt_speedrun.optim.factors.cholesky_qr", side_effect=lambda x: x * torch.nan):
            job.run(range(4))
        results[len(members), "notices"] = job.router.notices(), job.router.notices()
    torch.save(results, Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


def launch(folder):
    processes = [CONTEXT.Process(target=rank_main, args=(rank, folder), daemon=True) for rank in range(5)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(180)
    assert [process.exitcode for process in processes] == [0] * 5
    return [torch.load(folder / f"{rank}.pt") for rank in range(5)]


def test_any_number_of_ranks_acts_as_one(tmp_path):
    ranks = launch(tmp_path)
    for case in WORLDS[1]:
        assert same(ranks[4][1, case]["straight"], Job(case).run(range(STEPS)))
    for size, cases in WORLDS.items():
        for case in cases:
            alone, state = Job(case).run(range(STEPS)), halfway(case)[1]
            first, *others = (results[size, case] for results in ranks if (size, case) in results)
            assert len(others) == size - 1
            assert all(same(other["straight"], first["straight"]) for other in others)
            assert same(first["resumed"], first["straight"])
            for weights in first["straight"], first["from one rank"]:
                torch.testing.assert_close(weights, alone, rtol=1e-6, atol=1e-6, msg=lambda m, c=case: f"{c}: {m}")
            torch.testing.assert_close(first["state"], state)

    for size in 1, 2, 3, 5:
        held = [results[size, "bytes"] for results in ranks if (size, "bytes") in results]
        assert sum(held) == pytest.approx(ranks[4][1, "bytes"], rel=0.01)
        assert max(held) < 1.1 * sum(held) / size
        for results in ranks:
            if (size, "notices") in results:
                (notice,), later = results[size, "notices"]
                assert notice.startswith("soap on hidden: 18 failed refreshes")
                assert later == []


@pytest.mark.parametrize("case", ["muon", "soap", "shampoo", "soap_muon"])
def test_compiled_steps_are_whole_graphs_that_no_schedule_compiles_again(case, monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend=backend))
    torch.compiler.reset()
    job = Job(case, matrices=[(3, 8, 8), (128, 32)])
    job.router.accelerate(True, lambda function: function)
    job.run(range(2))
    compiled = len(graphs)
    torch.testing.assert_close(job.run(range(2, STEPS)), Job(case, matrices=[(3, 8, 8), (128, 32)]).run(range(STEPS)))
    assert len(graphs) == compiled >= 3


@pytest.mark.parametrize("case", CASES)
def test_a_warm_up_leaves_no_trace(case):
    job = Job(case)
    start = job.run([])
    job.run([0] * job.router.warmup_steps)
    job.backward(0, 0)
    for name, (param, _) in job.roles.items():
        param.data.copy_(start[name])
    job.router.reset()
    assert same(job.run(range(STEPS)), Job(case).run(range(STEPS)))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("done", [0, 1, 5])
def test_state_survives_safetensors(case, done):
    job = Job(case)
    weights = job.run(range(done))
    state = safetensors.torch.load(safetensors.torch.save(job.router.state_dict()))
    assert {key.split("/")[0] for key in state} >= job.roles.keys() - {"vector", "scalar"}
    assert same(Job(case).load(weights, state).run(range(done, STEPS)), job.run(range(done, STEPS)))


@pytest.mark.parametrize("entry", [None, torch.zeros(8), torch.zeros(40, 8).half()])
def test_damaged_state_is_refused_before_any_is_loaded(entry):
    job, state = Job("muon"), halfway("muon")[1] | {"head/momentum": entry}
    before = job.router.state_dict()
    with pytest.raises(OptimError, match=r"softmax_muon does not fit .* head/momentum is "):
        job.router.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert same(job.router.state_dict(), before)


def test_clipping_schedule_and_freezing_match_plain_pytorch():
    job, twin = Job("adamw"), Job("adamw")
    moving = {name: pair for name, pair in twin.roles.items() if pair[1] != "vector"}
    groups = [{"params": [param], **twin.config.arguments(role)} for param, role in moving.values() if role != "ngram"]
    adam, peaks = torch.optim.AdamW(groups), [group["lr"] for group in groups]
    table = moving["ngram"][0]
    rows = RowAdam([table])
    for step in range(2):
        for each in job, twin:
            each.backward(step, 0)
        job.router.step(step, 2, lr_scale=0.5)
        table.grad = table.grad.to_dense()
        nn.utils.clip_grad_norm_([param for param, _ in moving.values()], 0.5)
        for group, peak in zip(adam.param_groups, peaks, strict=True):
            group["lr"] = peak * 0.5 * lr_factor(twin.config.schedule, step, 2)
        rows.param_groups[0]["lr"] = 0.6 * 0.5 * lr_factor(twin.config.schedule, step, 2)
        table.grad = table.grad.to_sparse(1)
        rows.step()
        adam.step()
        adam.zero_grad()
        table.grad = None
    torch.testing.assert_close(job.run([]), twin.run([]))
    assert all(param.grad is None for param, _ in job.roles.values())


def test_the_table_names_every_route():
    router = Job("adamw").router
    assert router.routes == dict.fromkeys(["hidden", "head", "embedding", "vector"], "adamw") | {"ngram": "row_adam"}
    rows = [line.split() for line in router.table().splitlines()]
    assert rows[1] == ["hidden", "adamw", "0.006", "7", "707"]
    assert rows[-1] == ["vector", "adamw", "frozen", "2", "9"]


def test_parameters_that_fit_no_optimizer_are_refused():
    matrix, other = nn.Parameter(torch.zeros(4, 4)), nn.Parameter(torch.zeros(4, 4))
    for parameters, message in [
        ({"w": (matrix, "gate")}, "w has the role 'gate'"),
        ({"w": (matrix[0], "hidden")}, r"w has shape \(4,\)"),
        ({"w": (matrix, "head"), "v": (matrix, "embedding")}, "v and w are one parameter"),
        ({"w": (matrix, "head"), "v": (other, "head")}, "only one"),
        ({"w": (nn.Parameter(torch.zeros(4, 3).T), "embedding")}, "must be contiguous"),
        ({}, "no parameters"),
    ]:
        with pytest.raises(OptimError, match=message):
            Router(parameters, OptimConfig())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden.use", "row_adam"),
        ("hidden.muon.lr", -1.0),
        ("hidden.muon.lr", math.nan),
        ("hidden.muon.momentum", 1.0),
        ("hidden.soap.refresh_every", 0),
        ("head.softmax_muon.mix", 1.5),
        ("ngram.row_adam.beta2", -0.1),
        ("schedule.warmup", 100.0),
        ("clip", math.inf),
        ("schedule.horizon", 0.0),
        ("average.start", 2400.0),
    ],
)
def test_a_value_out_of_range_is_named_by_its_full_key(key, value):
    with pytest.raises(OptimError, match=rf"^optim\.{key} is {value}, but must be .*(such as|one of) "):
        configured({key: value}).check()


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15 on")
def test_reading_the_config_does_not_import_torch():
    code = "import sys, gpt_speedrun.optim.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1]).returncode == 0


def test_the_schedules_of_track_3_and_nanogpt():
    track3 = ScheduleConfig(warmup=0, cooldown=0.7, floor=0)
    nanogpt = ScheduleConfig(warmup=0.05, cooldown=0.95, floor=0.1, shape="cosine")
    for t in range(2000):
        assert lr_factor(track3, t, 2000) == pytest.approx(min(1, (1 - t / 2000) / 0.7))
        cosine = 0.1 + 0.45 * (1 + math.cos(math.pi * (t - 100) / 1900))
        assert lr_factor(nanogpt, t, 2000) == pytest.approx((t + 1) / 100 if t < 100 else cosine)


def test_momentum_warms_up():
    schedule = ScheduleConfig(momentum_warmup=0.2)
    assert [momentum_at(schedule, 0.95, t, 100) for t in (0, 10, 20, 99)] == pytest.approx([0.85, 0.9, 0.95, 0.95])
    assert momentum_at(schedule, 0.8, 0, 100) == 0.8


FRACTION = st.floats(0, 1)


@given(FRACTION, FRACTION, FRACTION, st.sampled_from(["linear", "cosine"]), st.integers(1, 50))
def test_every_step_of_any_schedule_has_a_rate_up_to_the_peak(warmup, cooldown, floor, shape, steps):
    schedule = ScheduleConfig(warmup, cooldown, floor, shape)
    assert all(0 < lr_factor(schedule, step, steps) <= 1 for step in range(steps))


@given(st.lists(st.integers(1, 100), min_size=1, max_size=80), st.integers(1, 9))
def test_no_rank_gets_more_than_one_matrix_over_another(costs, ranks):
    owners = balance(costs, ranks)
    loads = [sum(cost for cost, owner in zip(costs, owners, strict=True) if owner == rank) for rank in range(ranks)]
    assert sum(loads) == sum(costs)
    assert max(loads) - min(loads) <= max(costs)
