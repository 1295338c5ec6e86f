"""CUDA graphs, as far as a CPU can show them: a replay may differ from its recording in nothing but tensors' values."""

import pytest
import torch
from forking import Run
from running import ONE_FILE, TINY, curve, summary
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpt_speedrun.harness import device, graphs, trials
from gpt_speedrun.optim import row_adam

RUN = [*TINY, ONE_FILE, "train.graphs=true", "optim.schedule.momentum_warmup=0.5", "train.steps=16"]
CASES = {
    "muon": ["optim.hidden.muon.weight_decay=0.1", "train.batch_ramp=[1,2]", "train.candidates=[64,64,0,0]"],
    "soap": [
        *("optim.hidden.use=soap", "optim.hidden.soap.refresh_every=3", "optim.clip=0.5"),
        *("train.windows=[4,8]", "train.steps=8"),
    ],
    "soap_muon": [
        *("optim.hidden.use=soap_muon", "optim.hidden.soap_muon.gate=true", "optim.hidden.soap_muon.pin_radius=true"),
        *("optim.lookahead.scale=0.3", "optim.average.blend=0.5", "model.layers=1"),
    ],
    "sharded": [
        "model.ngram_sharded=true",
        "model.pointer=8",
        "optim.ngram.row_adam.decay_idle=true",
        "model.layers=1",
        "train.steps=4",
        "train.batch_ramp=[1,2]",
    ],
    "record": [
        *("model.architecture=record", "model.layers=1", "model.record.paired=0", "model.record.tied_until=0.5"),
        *(f"optim.{role}.use=cautious_adam" for role in ("head", "embedding")),
        *("optim.head.cautious_adam.every=2", "train.ahead=0.5", "train.document_tokens=9", "train.steps=6"),
        "data.source=stdlib",  # which has many documents
    ],
    # Two passes a step. No sparse tables, whose gradients a GPU joins end to end but a CPU merges.
    "shampoo": ["optim.hidden.use=shampoo", "optim.head.use=adamw", "train.micro_tokens=96", "optim.ngram.use=adamw"],
}


def dense(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]
    return [part for t in tensors for part in ((t._indices(), t._values()) if t.is_sparse else (t,))]


class Tape(TorchDispatchMode):
    """What a graph would hold: each operation, its numbers and shapes, and the address of each tensor from outside."""

    def __init__(self):
        super().__init__()
        self.operations, self.made = [], {}

    def describe(self, value):
        if not torch.is_tensor(value):
            return repr(value)
        return [(t.shape, t.untyped_storage().data_ptr() in self.made or t.data_ptr()) for t in dense(value)]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.namespace == "profiler":
            return result
        assert operation.namespace == "aten" and "_local_scalar_dense" not in operation.name(), operation
        given = {t.untyped_storage().data_ptr() for t in dense((args, kwargs))}
        if "lift_fresh" in operation.name():  # a constant
            given, args = set(), [args[0].tolist()]
        self.operations.append((operation, [self.describe(leaf) for leaf in tree_leaves((args, kwargs))]))
        self.made |= {at: t for t in dense(result) if (at := t.untyped_storage().data_ptr()) not in given}
        return result


def taped(function, pool):
    with Tape() as recorded:
        outputs = function()

    def replay():
        with Tape() as again:
            results = function()
        for now, then in zip(again.operations, recorded.operations, strict=True):
            assert now == then, (now, then)
        for kept, new in zip(dense(outputs), dense(results), strict=True):
            kept.detach().copy_(new)

    return graphs.Graph(replay, outputs)


def as_on_a_gpu(trainer, rank):
    row_adam.sum_by_sorting = lambda ids, values: row_adam.sum_in_place(ids, values, 512)
    trials.nanoseconds = lambda run, _: 1 if run.args == (True,) else 2
    device.choose_graphs = lambda config, _: config.graphs
    graphs.record = taped


def watch_for_misses(trainer, rank):
    """On the clock, every captured function must find its graph."""
    as_on_a_gpu(trainer, rank)
    timed_loop = trainer.timed_loop

    def watched(parts, *arguments):
        parts.graphs.recording, graphs.record = True, None
        ended = timed_loop(parts, *arguments)
        assert parts.graphs.fault is None
        return ended

    trainer.timed_loop = watched


@pytest.mark.parametrize(("case", "ranks"), [(case, 2 if case in ("soap", "sharded") else 1) for case in CASES])
def test_a_captured_step_sees_no_new_address_shape_or_number(case, ranks, tmp_path):
    Run(tmp_path / "eager", *RUN, *CASES[case], "train.graphs=false", ranks=ranks, prepare=as_on_a_gpu).ends_with(0)
    Run(tmp_path / "graphs", *RUN, *CASES[case], ranks=ranks, prepare=watch_for_misses).ends_with(0)
    assert [summary(tmp_path / run)["engine"]["graphs"] for run in ("eager", "graphs")] == ["off", "on"]
    for key in ("train_loss", "val_loss"):
        assert curve(tmp_path / "graphs", key) == curve(tmp_path / "eager", key)


def fail_on_the_last_rank(trainer, rank):
    as_on_a_gpu(trainer, rank)
    if rank:
        graphs.record = lambda *_: 1 / 0


def replay_nothing(trainer, rank):
    as_on_a_gpu(trainer, rank)
    graphs.record = lambda function, pool: graphs.Graph(lambda: None, function())


@pytest.mark.parametrize(("fault", "reason"), [(fail_on_the_last_rank, "another rank"), (replay_nothing, "disagrees")])
def test_graphs_that_go_wrong_are_dropped_by_all_ranks(fault, reason, tmp_path):
    # Each has its own shape, since verdicts are remembered.
    settings = [*RUN, "model.layers=1", "train.steps=4", f"model.ngram_rows={len(reason)}"]
    Run(tmp_path / "eager", *settings, "train.graphs=false", ranks=2, prepare=as_on_a_gpu).ends_with(0)
    assert reason in Run(tmp_path / "run", *settings, ranks=2, prepare=fault).ends_with(0)
    assert summary(tmp_path / "run")["engine"]["graphs"] == "off"
    assert curve(tmp_path / "run") == curve(tmp_path / "eager")


def test_the_tape_notices_a_number_or_an_address_that_changes():
    state = {"lr": 1.0, "weight": torch.ones(2)}
    for key, value in ("lr", 0.5), ("weight", torch.ones(2)):
        graph = taped(lambda: state["weight"] * state["lr"], {})
        graph.replay()
        old, state[key] = state[key], value  # noqa: F841 (keeps the address taken)
        with pytest.raises(AssertionError):
            graph.replay()


def test_graphs_need_the_warm_up(tmp_path):
    assert "train.warm_up=true would work" in Run(tmp_path / "run", *RUN, "train.warm_up=false").ends_with(2)
