"""What a researcher adds to the model works as it would in any PyTorch module."""

import signal
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from forking import Run
from running import TINY, curve
from test_model_gpt import EVERYTHING, GPT2, VOCAB, build, text
from test_train_resume import assert_identical, signal_at
from torch import nn

from gpt_speedrun.harness.checkpoint import read_latest
from gpt_speedrun.model import layers
from gpt_speedrun.model.evaluate import predicted_counts
from gpt_speedrun.model.generate import generate
from gpt_speedrun.model.gpt import GPT
from gpt_speedrun.model.kernels.choice import Kernels


class GatedMLP(layers.MLP):
    """With one of each thing that people add."""

    def __init__(self, config):
        super().__init__(config)
        width = config.width
        self.gate, self.norm = nn.Linear(width, config.mlp_width), nn.LayerNorm(width)
        self.gain, self.matrix = nn.Parameter(torch.ones(1, 1, width)), nn.Parameter(torch.randn(width, width) / width)
        self.position, self.dropout = nn.Embedding(64, width), nn.Dropout(0.2)
        self.register_buffer("signs", torch.randn(width).sign())

    def forward(self, x, kernels):
        x = self.norm(x) @ self.matrix * self.signs + self.position(torch.arange(x.size(1)))
        x = self.down(self.dropout(F.silu(self.gate(x))) * self.up(x, kernels.linear), kernels.linear)
        return F.dropout(x * self.gain, 0.1, training=self.training)


class Projected(GPT):
    """With matrices outside the blocks."""

    def __init__(self, config, *rest):
        super().__init__(config, *rest)
        self.projection, self.shift = nn.Linear(config.width, config.width), nn.Parameter(torch.ones(64, config.width))

    def finish(self, x, *rest):
        return super().finish(self.projection(x) + self.shift[: x.size(1)], *rest)


@pytest.fixture
def gated(monkeypatch):
    monkeypatch.setattr(layers, "MLP", GatedMLP)


def test_additions_start_as_written_at_the_same_addresses(gated):
    torch.manual_seed(3)
    wanted, model = Projected(EVERYTHING, VOCAB, 64).state_dict(), Projected(EVERYTHING, VOCAB, 64)
    addresses, random = [t.fill_(7).data_ptr() for t in model.state_dict().values()], torch.get_rng_state()
    model.initialise(3)
    torch.testing.assert_close(model.state_dict(), wanted, rtol=0, atol=0)
    assert (model.blocks[0].mlp.gain == 1).all() and 0 < model.projection.weight.abs().max() <= 32**-0.5
    assert addresses == [t.data_ptr() for t in model.state_dict().values()]
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("config", [EVERYTHING, GPT2], ids=["speedrun", "gpt2"])
def test_the_first_values_are_the_recipes(config):
    model, gpt2 = GPT(replace(config, width=64), 500, 64), not config.zero_init
    model.initialise(0)
    reads, writes = (0.02, 0.02 / 6**0.5) if gpt2 else ((0.33 / 64) ** 0.5, 0)
    stds = {"qkv": reads, "up": reads, "out": writes, "down": writes, "head": 0.02 * gpt2}
    stds |= {"token": 1, "position": 0.02, "values": 0.1, "ngrams": 0}
    values = {"gain": 1, "skip_mix": 1, "ngram_mix": 0.1, "mix": 0.1, "value_mix": 0.5, "shortcut": [1, 0]}
    for name, p in model.requires_grad_(False).named_parameters():
        if p.ndim > 1:
            (std,) = (stds[part] for part in name.split(".") if part in stds)
            assert p.square().mean().sqrt() == pytest.approx(std, rel=0.05), name
        else:
            assert (p == torch.tensor(values.get(name.split(".")[-1], 0))).all(), name


def test_additions_get_roles(gated, monkeypatch):
    monkeypatch.setattr(Projected, "ROLES", GPT.ROLES | {"shift": "embedding"})
    roles = {name.removeprefix("blocks.0.mlp."): its for name, (_, its) in Projected(GPT2, VOCAB, 64).roles().items()}
    wanted = dict.fromkeys(["gate.weight", "matrix", "projection.weight"], "hidden")
    wanted |= dict.fromkeys(["gate.bias", "norm.weight", "gain", "head.bias"], "vector")
    wanted |= dict.fromkeys(["position.weight", "shift"], "embedding")
    assert wanted.items() <= roles.items()


def test_additions_run_in_bf16(gated):
    model, exact, ids = Projected(GPT2, VOCAB, 64, torch.bfloat16), Projected(GPT2, VOCAB, 64), text()
    exact.load_weights(model.state_dict())
    dtypes = set()
    for module in model.blocks[0], model.blocks[1].mlp.gate, model.blocks[1].mlp.up, model.projection:
        module.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    for each in model, exact:
        each.eval()(ids, ids).backward()
    assert dtypes == {torch.bfloat16}
    for (name, got), wanted in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert got.ndim < 2 or torch.cosine_similarity(got.grad.flatten(), wanted.grad.flatten(), 0) > 0.99, name


@pytest.mark.parametrize("fp8", [False, True])
def test_no_kernel_stands_in_for_an_edited_mlp(gated, fp8):
    model, ids = build(EVERYTHING).eval(), text()
    wanted = model(ids, ids)
    model.kernels = Kernels(relu2_mlp=pytest.fail, linear=partial(F.linear) if fp8 else F.linear)
    assert model(ids, ids) == wanted
    wanted.backward()
    assert all(p.grad.any() for p in model.blocks.parameters())


def test_dropout_is_on_in_training_alone(gated):
    model, ids = build(EVERYTHING), text()
    random, sampled = torch.get_rng_state(), list(islice(generate(model, [1]), 2))
    loss, counts = model.score(ids, ids), predicted_counts(model, ids, 0)
    assert torch.equal(random, torch.get_rng_state()) and model(ids, ids) != model(ids, ids)
    assert model.eval()(ids, ids) == loss and sampled == list(islice(generate(model, [1]), 2))
    assert torch.equal(counts, predicted_counts(model, ids, 0)) and not model.blocks[0].mlp.training


def test_only_the_named_tables_get_sparse_gradients_when_compiled_too(gated):
    model, ids = build(replace(EVERYTHING, layers=1, value_embeddings=1)), text()
    model.use_sparse_gradients(names := {"ngrams.1", "token", "blocks.0.mlp.position.weight"})
    model.blocks[0].mlp.compile(backend="aot_eager")
    model(ids, ids).backward()
    assert {name for name, p in model.named_parameters() if p.grad.is_sparse} == names


def edit(train_gpt, rank, then=None):
    layers.MLP, train_gpt.GPT = GatedMLP, Projected
    if then:
        then(train_gpt, rank)


def test_an_edited_model_resumes_exactly_and_the_warm_up_leaves_no_trace(tmp_path):
    settings = [*TINY, "train.steps=6", "optim.embedding.use=row_adam"]
    Run(tmp_path / "cold", *settings, "train.warm_up=false", ranks=2, prepare=edit).ends_with(0)
    stopping = partial(edit, then=signal_at(3, signal.SIGINT))
    Run(tmp_path / "run", *settings, ranks=2, prepare=stopping).ends_with(130)
    assert read_latest(tmp_path / "run", print).step == 3
    Run(tmp_path / "run", *settings, ranks=2, prepare=edit).ends_with(0)
    assert_identical(tmp_path / "run", tmp_path / "cold")
    assert curve(tmp_path / "run", "val_loss")[-1] < curve(tmp_path / "run", "val_loss")[0] - 0.1


def show_draws(train_gpt, rank):
    passes = train_gpt.passes

    def drawing(*arguments):
        print(f"\ndraw {torch.randint(2**62, ()).item()}\n", end="", flush=True)
        return passes(*arguments)

    train_gpt.passes = drawing


def test_each_seed_step_and_rank_has_dropout_of_its_own(tmp_path):
    settings, output = [*TINY, "train.steps=2", "train.warm_up=false"], ""
    for seed in 1, 2:
        output += Run(tmp_path / str(seed), *settings, f"seed={seed}", ranks=seed, prepare=show_draws).ends_with(0)
    assert len({line for line in output.splitlines() if line.startswith("draw ")}) == 2 + 4
