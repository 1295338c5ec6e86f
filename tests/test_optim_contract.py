"""The optimizers in other people's loops: what PyTorch holds its own to, and its distributed tools."""

import copy
import pickle
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from forking import CONTEXT
from test_optim_common import OURS, advance, every, give, ours, same, tensors, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler

from gpt_speedrun.optim import SOAP, AdamW, Muon, Shampoo, SoftmaxMuon
from gpt_speedrun.optim.config import OptimError


def named(pair):
    return {"model": pair[0], "optim": pair[1]}


def reference(make, steps=12, **settings):
    params = weights()
    advance(optimizer := make(params, **settings), range(steps))
    return params, optimizer


@every
@pytest.mark.parametrize("how", ["entry", "data", "dict"])
def test_state_may_be_replaced_between_steps(make, how):
    params = weights()
    optimizer = make(params)
    for step in range(12):
        advance(optimizer, [step])
        for param, state in list(optimizer.state.items()):
            if how == "dict":
                optimizer.state[param] = dict(state)
            for key in [key for key in state if torch.is_tensor(state[key]) and how != "dict"]:
                if how == "entry":
                    state[key] = state[key].clone()
                else:
                    state[key].data = state[key].clone()
    wanted, untouched = reference(make)
    assert same(params, wanted) and same(tensors(optimizer), tensors(untouched))
    assert [state.get("step") for state in optimizer.state.values()] in ([12] * 3, [None] * 3)


@pytest.mark.parametrize("kind", [Muon, SOAP, Shampoo])
def test_a_stack_is_something_that_the_caller_declares(kind):
    kernel = nn.Conv1d(32, 64, 3).weight
    with pytest.raises(OptimError, match="stacked=True if it is 64 independent matrices"):
        kind([kernel])
    assert kind([{"params": [kernel], "stacked": True}]).param_groups[0]["params"] == [kernel]


@every
def test_autocast_changes_nothing(make):
    with torch.autocast("cpu", torch.bfloat16):
        params, _ = reference(make)
    assert same(params, reference(make)[0])


@every
def test_a_learning_rate_may_be_a_tensor(make):
    assert same(reference(make, lr=torch.tensor(0.25))[0], reference(make, lr=0.25)[0])


@every
def test_complex_and_whole_numbers_are_refused(make):
    with pytest.raises(OptimError, match="complex64"):
        make([torch.zeros(4, 4, dtype=torch.complex64)])


@ours
def test_empty_and_transposed_parameters_and_named_ones(make):
    params = [weight.T.contiguous().T for weight in weights()]
    empty = [] if make is SoftmaxMuon else [torch.zeros(0, 4)]
    advance(make([(f"w{index}", param) for index, param in enumerate(params + empty)]), range(12))
    torch.testing.assert_close(params, reference(make)[0])


@every
def test_hooks_pickling_and_a_step_with_no_gradients(make):
    (params, optimizer), calls = reference(make, 3), []
    for name in ("step_pre", "step_post", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post"):
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    optimizer.zero_grad()
    optimizer.step()
    saved = optimizer.state_dict()
    before = copy.deepcopy(saved["param_groups"])
    optimizer.load_state_dict(saved)
    assert len(set(calls)) == len(calls) == 5 and saved["param_groups"] == before
    assert same(params, reference(make, 3)[0])
    advance(unpickled := pickle.loads(pickle.dumps(optimizer)), range(3, 12))
    assert same(unpickled.param_groups[0]["params"], reference(make)[0])


@pytest.mark.parametrize("kind", [Muon, SOAP, Shampoo, SoftmaxMuon, AdamW])
def test_a_scheduler_may_cycle_the_momentum_too(kind):
    ends = []
    for cycle in (False, True):
        optimizer = kind(params := weights())
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, 8, cycle_momentum=cycle, base_momentum=0.3)
        for step in range(7):
            advance(optimizer, [step])
            scheduler.step()
        ends.append(params)
    assert not same(*ends)


@pytest.mark.parametrize("name", ["muon", "soap", "softmax_muon"])
def test_a_gradient_scaler_skips_overflows_and_unscales_the_rest(name):
    scaled, plain = (OURS[name](weights()[:1]) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    for step, grad in enumerate([*weights()[:2], torch.full((6, 4), torch.inf), weights()[0] + 1]):
        give(scaled, scaled.param_groups[0]["params"][0], scaler.scale(grad))
        scaler.step(scaled)
        scaler.update()
        give(plain, plain.param_groups[0]["params"][0], grad)
        if step != 2:
            plain.step()
    assert same(scaled.param_groups[0]["params"], plain.param_groups[0]["params"])


@every
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_distributed_checkpoint_resumes_exactly(make, tmp_path):
    def built():
        model = nn.ParameterList(weights())
        return model, make(model.parameters())

    advance((first := built())[1], range(5))
    dcp.save(named(get_state_dict(*first)), checkpoint_id=tmp_path)
    loaded = named(get_state_dict(*(second := built())))
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    advance(second[1], range(5, 12))
    assert same(list(second[0]), reference(make)[0])


class Network:
    """One layer for each optimizer, with rows that two ranks cannot share evenly."""

    def __init__(self, wrap):
        torch.manual_seed(0)
        sides = [6, 9, 9, 7, 11]
        layers = [nn.Linear(*sides[i : i + 2], dtype=torch.float64) for i in range(4)]
        self.model = wrap(nn.Sequential(*(part for layer in layers for part in (nn.Tanh(), layer))))
        self.optimizers = [
            Muon([layers[0].weight], normuon=True, weight_decay=0.1, cautious=True),
            SOAP([layers[1].weight, layers[0].bias, layers[1].bias], refresh_every=2, stagger=True, eps=1e-6),
            Shampoo([layers[2].weight], refresh_every=2),
            AdamW([layers[2].bias, layers[3].bias]),
            SoftmaxMuon([layers[3].weight]),
        ]

    def train(self, steps, rank=0, size=1):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            x, y = torch.randn(64, 6, generator=generator).double(), torch.randint(11, (64,), generator=generator)
            logits = self.model(x[rank::size])
            nn.functional.cross_entropy(logits, y[rank::size]).backward()
            self.optimizers[-1].observe(logits.softmax(-1).sum(0))
            for optimizer in self.optimizers:
                optimizer.step()
            self.model.zero_grad()
        return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for p in self.model.parameters()]


def rank_main(rank, folder):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    results = {"ddp": Network(nn.parallel.DistributedDataParallel).train(range(8), rank, 2)}
    first, second = Network(fully_shard), Network(fully_shard)
    first.train(range(3), rank, 2)
    dcp.save(named(get_state_dict(first.model, first.optimizers)), checkpoint_id=folder / "saved")
    loaded = named(get_state_dict(second.model, second.optimizers))
    dcp.load(loaded, checkpoint_id=folder / "saved")
    set_state_dict(second.model, second.optimizers, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    results |= {"fsdp": first.train(range(3, 8), rank, 2), "resumed": second.train(range(3, 8), rank, 2)}
    results["rows"] = len(next(iter(first.optimizers[0].state.values()))["momentum"].to_local())
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_and_fsdp2_step_as_one_unsharded_model_does(tmp_path):
    processes = [CONTEXT.Process(target=rank_main, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    alone = Network(lambda model: model).train(range(8))
    for rank, process in enumerate(processes):
        process.join(120)
        results = torch.load(tmp_path / f"{rank}.pt")
        for way in ("ddp", "fsdp"):
            torch.testing.assert_close(results[way], alone, rtol=0, atol=1e-6)
        assert same(results["resumed"], results["fsdp"]) and results["rows"] == 5 - rank
