"""FP8 products, against a formula that rounds by searching a list of each format's values."""

from dataclasses import replace

import pytest
import torch
from stand_ins import fp8_on_cpu
from test_model_gpt import EVERYTHING, GPT2, build, text

from gpt_speedrun.model.kernels import fp8
from gpt_speedrun.model.kernels.choice import Kernels

E4M3, E5M2 = (3, -6, 448), (2, -14, 57344)  # bits of mantissa, least exponent, largest value


@pytest.fixture(autouse=True)
def emulation(monkeypatch):
    fp8_on_cpu(monkeypatch)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rounded(x, bits, least, largest):
    values = {m * 2.0 ** (e - bits) for e in range(least, 16) for m in range(2 ** (bits + 1))}
    values, x = torch.tensor([v for v in values if v <= largest], dtype=torch.float64), x.detach().double()
    scale = x.abs().max() / largest
    return x.sign() * scale * values[(x.abs()[..., None] / scale - values).abs().argmin(-1)]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("time", "size"), [(16, 1.0), (7, 1e-7)])
def test_a_linear_layer_rounds_each_operand_once(time, size, compiled):
    x, weight, bias = (t.requires_grad_() for t in (normal(2, time, 32), normal(48, 32), normal(48)))
    linear = torch.compile(fp8.linear, backend="aot_eager", fullgraph=True, dynamic=False) if compiled else fp8.linear
    out, grad = linear(x, weight, bias), size * normal(2, time, 48)
    out.backward(grad)
    a, w, g = rounded(x, *E4M3), rounded(weight, *E4M3), rounded(grad, *E5M2)
    wanted = a @ w.T + bias, g @ w, torch.einsum("rto,rti->oi", g, a), grad.sum((0, 1))
    for got, expected in zip((out, x.grad, weight.grad, bias.grad), wanted, strict=True):
        assert (got - expected).abs().max() <= 1e-5 * expected.abs().max()


def test_every_product_is_one_that_a_card_accepts(monkeypatch):
    calls, scaled_mm = [], torch.nn.functional.scaled_mm

    def checked(a, b, a_scale, a_recipe, b_scale, b_recipe, **options):
        assert a.is_contiguous() and b.T.is_contiguous() and b.size(0) % 16 == b.size(1) % 16 == 0
        assert a_scale.dtype == b_scale.dtype == torch.float32
        calls.append((a.dtype, b.dtype, options["use_fast_accum"]))
        return scaled_mm(a, b, a_scale, a_recipe, b_scale, b_recipe, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", checked)
    x, weight = normal(7, 32).bfloat16().requires_grad_(), torch.zeros(16, 32).bfloat16().requires_grad_()
    out = fp8.linear(x, weight, None)
    out.sum().backward()
    assert not out.any() and not x.grad.any() and weight.grad.all()  # a layer that starts at zero still learns
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    assert calls == [(e4m3, e4m3, True), (e5m2, e4m3, False), (e5m2, e4m3, False)]


@pytest.mark.parametrize("config", [EVERYTHING, GPT2], ids=["speedrun", "gpt2"])
def test_fp8_blocks_change_training_a_little_and_nothing_else(config):
    plain, fast = (build(replace(config, layers=2), dtype=torch.bfloat16) for _ in range(2))
    fast.kernels, ids = Kernels(linear=fp8.linear), text()
    assert torch.equal(fast.logits(ids), plain.logits(ids)) and fast.score(ids, ids) == plain.score(ids, ids)
    wanted, got = plain(ids, ids), fast(ids, ids)
    assert got != wanted and got.item() == pytest.approx(wanted.item(), rel=0.02)
    (got + wanted).backward()
    for a, b in zip(fast.parameters(), plain.parameters(), strict=True):
        assert a.ndim < 2 or torch.cosine_similarity(a.grad.flatten(), b.grad.flatten(), 0) > 0.9


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
def test_fp8_logits_are_close_at_any_scale(scale):
    x, weight = normal(5, 64).bfloat16(), scale * normal(48, 64)
    wanted = x.double() @ weight.double().T
    error = (fp8.fp8_projection(weight.bfloat16())(x) - wanted).norm() / wanted.norm()
    assert 0.01 < error < 0.05  # three bits of mantissa on each side


def test_fp8_takes_a_zero_head_and_leaves_an_odd_shape_alone():
    x = normal(5, 32).bfloat16()
    assert not fp8.fp8_projection(torch.zeros(16, 32).bfloat16())(x).any()
    assert torch.equal(fp8.fp8_projection(x)(x), x @ x.T)
