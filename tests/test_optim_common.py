"""What every optimizer must do, used alone."""

import copy
import io
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from gpt_speedrun.optim import SOAP, AdamW, CautiousAdam, Muon, RowAdam, Shampoo, SOAPMuon, SoftmaxMuon
from gpt_speedrun.optim.config import OptimError
from gpt_speedrun.optim.factors import eigen, power_step

OURS = {
    "muon": Muon,
    "normuon": partial(Muon, normuon=True, cautious=True, dtype=torch.bfloat16),
    "soap": partial(SOAP, weight_decay=0),
    "soap, lean": partial(SOAP, weight_decay=0, one_sided=True, factorized=True, stagger=True, dtype=torch.bfloat16),
    "soap-muon": partial(SOAP, weight_decay=0, orthogonalize=True, refresh="eigh"),
    "soap_muon": partial(SOAPMuon, refresh="cholesky", gate=True, prescale="gram", outward=0.5, row_floor=0.4),
    "shampoo": Shampoo,
    "softmax_muon": SoftmaxMuon,
    "row_adam": RowAdam,
}
ALL = OURS | {"adamw": partial(AdamW, weight_decay=0), "cautious_adam": CautiousAdam}
every = pytest.mark.parametrize("make", ALL.values(), ids=ALL)
ours = pytest.mark.parametrize("make", OURS.values(), ids=OURS)


def weights(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in [(6, 4), (6, 4), (4, 6)]]


def give(optimizer, param, grad):
    param.grad = grad.to(param.dtype)
    if isinstance(optimizer, RowAdam):
        param.grad = param.grad.to_sparse(1)
    if isinstance(optimizer, SoftmaxMuon):
        optimizer.observe(torch.arange(4))


def advance(optimizer, steps, scale=1.0):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for group in optimizer.param_groups:
            for param in group["params"]:
                give(optimizer, param, scale * torch.randn(param.shape, generator=generator))
        optimizer.step()


def tensors(optimizer):
    return [value for state in optimizer.state.values() for _, value in sorted(state.items()) if torch.is_tensor(value)]


def same(first, second):
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(first, second, strict=True))


def finite(values):
    return all(value.isfinite().all() for value in values)


@every
def test_it_fits_a_target_through_a_closure_and_a_scheduler(make):
    w, target = weights()[0][:4].clone().requires_grad_(), weights()[1][:4]
    target = target - target.mean(0) + w.detach().mean(0)  # softmax Muon never moves the mean row
    optimizer = make([w], lr=0.2)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 100)

    def closure():
        loss = (w - target).square().sum()
        give(optimizer, w, torch.autograd.grad(loss, w)[0])
        return loss

    losses = []
    for _ in range(100):
        losses.append(optimizer.step(closure).item())
        scheduler.step()
    assert losses[-1] < 0.01 * losses[0]
    before = w.clone()
    optimizer.step(closure)  # the learning rate has reached 0
    assert torch.equal(w, before)


@every
def test_each_group_has_its_own_settings(make):
    params = weights()
    optimizer = make([{"params": params[:1], "lr": 0.0}], lr=0.1)
    optimizer.add_param_group({"params": params[1:]})
    advance(optimizer, range(3))
    assert [torch.equal(a, b) for a, b in zip(params, weights(), strict=True)] == [True, False, False]


@every
@pytest.mark.parametrize("done", [0, 1, 11])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saved_state_continues_bit_for_bit(make, done, dtype):
    params, file = weights(dtype), io.BytesIO()
    original = make(params)
    advance(original, range(done))
    torch.save(original.state_dict(), file)
    copies = [param.clone() for param in params]
    loaded = make(copies)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert same(tensors(original), tensors(loaded))
    for optimizer in original, loaded:
        advance(optimizer, range(done, done + 5))
    assert same(params, copies)


@ours
def test_loading_into_a_running_optimizer_and_copying_one_share_no_state(make):
    first, second = make(weights()), make(weights())
    advance(first, range(3))
    advance(second, range(7))
    second.load_state_dict(first.state_dict())
    third = copy.deepcopy(first)
    for optimizer in first, second, third:
        advance(optimizer, range(3, 6))
    assert same(tensors(first), tensors(second))
    assert same(tensors(first), tensors(third))


@every
def test_zero_gradients_move_nothing_and_do_no_harm(make):
    params = weights()
    optimizer = make(params)
    advance(optimizer, range(2), scale=0.0)
    assert same(params, weights())
    assert finite(tensors(optimizer))
    advance(optimizer, range(2))
    assert finite(params)
    assert not any(map(torch.equal, params, weights()))


@every
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e10])
def test_extreme_gradients_leave_everything_finite_across_three_refreshes(make, scale):
    params = weights()
    optimizer = make(params)
    advance(optimizer, range(32), scale)
    assert finite(params + tensors(optimizer))
    assert not getattr(optimizer, "failures", 0)


@every
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_gradient_raises_nothing(make, bad):
    params = weights()
    advance(make(params), range(12), bad)
    assert not finite(params)


@ours
def test_gradients_are_left_as_they_were(make):
    params = weights()[:1]
    optimizer = make(params)
    for _ in range(3):
        give(optimizer, params[0], weights()[1])
        optimizer.step()
        assert torch.equal(params[0].grad.to_dense(), weights()[1])


@ours
def test_a_parameter_without_a_gradient_sits_the_step_out(make):
    together, apart = weights()[:2], weights()[:2]
    optimizers = [make(together), make(apart[:1]), make(apart[1:])]
    for step in range(6):
        for index, pair in enumerate(zip(together, apart, strict=True)):
            grad = torch.randn(6, 4, generator=torch.Generator().manual_seed(2 * step + index))
            for optimizer, param in zip([optimizers[0], optimizers[1 + index]], pair, strict=True):
                optimizer.param_groups[0].update(stagger=False, dtype=None, max_side=4)
                give(optimizer, param, grad)
                if (step, index) in [(0, 0), (3, 1)]:
                    param.grad = None
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, apart, rtol=0, atol=1e-4)


@ours
def test_bad_settings_and_shapes_are_refused(make):
    with pytest.raises(OptimError, match="lr is -1"):
        make(weights(), lr=-1)
    with pytest.raises(OptimError, match=r"shape \(2, 2, 3, 3\): give that one to AdamW"):
        make([torch.zeros(2, 2, 3, 3)])


@ours
def test_the_wrong_kind_of_gradient_is_refused(make):
    (w,) = params = weights()[:1]
    optimizer = make(params)
    give(optimizer, w, w.clone())
    w.grad = w.grad.to_dense() if w.grad.is_sparse else w.grad.to_sparse(1)
    with pytest.raises(OptimError, match="sparse"):
        optimizer.step()


@pytest.mark.parametrize("nesterov", [False, True])
def test_orthogonalizing_does_not_overwrite_the_momentum_of_bf16_weights(nesterov):
    w = torch.zeros(6, 4, dtype=torch.bfloat16)
    w.grad, optimizer = torch.full_like(w, 2.0), Muon([w], momentum=0.75, nesterov=nesterov, dtype=torch.bfloat16)
    optimizer.step()
    assert (optimizer.state[w]["momentum"] == 0.5).all()


def test_the_basis_of_a_degenerate_factor_is_orthogonal():
    vector = torch.randn(256, generator=torch.Generator().manual_seed(0))
    factors = torch.stack([torch.zeros(256, 256), vector.outer(vector), (vector * (vector > 2)).diag()])
    first = eigen(factors)[1]
    for basis in first, power_step(factors, first)[0], power_step(factors, torch.eye(256).repeat(3, 1, 1))[0]:
        assert (basis.mT @ basis - torch.eye(256)).abs().max() < 1e-4


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize(
    ("name", "solver", "key"),
    [
        ("soap", "householder_product", "left_basis"),
        ("soap-muon", "eigh", "left_basis"),
        ("shampoo", "eigh", "left_root"),
    ],
)
def test_when_a_solver_fails_the_last_result_stays_in_use(name, solver, key, raises, monkeypatch):
    def broken(matrix, *_):
        if raises:
            raise torch.linalg.LinAlgError("did not converge")
        nans = torch.full_like(matrix, torch.nan)
        return (nans[:, 0], nans) if solver == "eigh" else nans

    params, twins = weights(), weights()
    optimizer, unrefreshed = OURS[name](params), OURS[name](twins, refresh_every=99)
    advance(optimizer, range(5))
    advance(unrefreshed, range(15))
    monkeypatch.setattr(torch.linalg, solver, broken)
    advance(optimizer, range(5, 15))
    assert optimizer.failures == 6  # three matrices, two sides
    assert torch.equal(optimizer.state[params[0]][key], unrefreshed.state[twins[0]][key])
    torch.testing.assert_close(params, twins)


MANUAL = (Path(__file__).parents[1] / "docs" / "optimizers.md").read_text(encoding="utf-8")


def test_the_manuals_example_trains_a_plain_module():
    names = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], names)
    assert names["loss"] < 0.1  # from ln 64 = 4.2


@pytest.mark.parametrize(
    ("row", "make"),
    [
        ("AdamW", AdamW),
        ("Muon", Muon),
        ("Muon, `normuon`", partial(Muon, normuon=True)),
        ("SOAP", SOAP),
        ("SOAP, `one_sided`", partial(SOAP, one_sided=True)),
        ("SOAP, `one_sided` and `factorized`", partial(SOAP, one_sided=True, factorized=True)),
        ("SOAP-Muon", SOAPMuon),
        ("Shampoo", Shampoo),
        ("Softmax Muon", SoftmaxMuon),
        ("RowAdam", RowAdam),
    ],
)
def test_state_takes_the_bytes_that_the_manual_says(row, make):
    optimizer = make([torch.zeros(512, 128)])
    advance(optimizer, range(1))
    held = sum(value.untyped_storage().nbytes() for value in tensors(optimizer) if value.ndim)
    assert re.search(rf"^\| {row} \|[^|]+\| {held:,} \|$", MANUAL, re.MULTILINE)
