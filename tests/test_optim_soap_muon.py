"""SOAP-Muon, the rules that size a step by the weights, and the Cholesky refresh, each against its formula."""

import numpy as np
import pytest
import torch
from test_optim_formulas import SHAPES, SQUARES, assert_follows, eigenvectors, polar

from gpt_speedrun.optim import SOAP, AdamW, Muon, SOAPMuon
from gpt_speedrun.optim.factors import cholesky_qr, power_step
from gpt_speedrun.optim.soap_muon import gate_bounds, gated

norm = np.linalg.norm


def nu(x):
    return norm(x @ x.T) ** 0.5


def cos(a, b):
    return np.vdot(a, b) / norm(a) / norm(b)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "options",
    [
        {"outward": 0.5},
        {"row_floor": 3.0},  # reaches some rows of each matrix
        {"pin_radius": True},
        {"outward": 0.5, "row_floor": 3.0, "pin_radius": True, "cautious": True},
    ],
    ids=str,
)
def test_steps_sized_by_the_weights(options):
    def formula(w, grads):
        for g in grads:
            u = polar(g) * max(1, len(w) / len(w.T)) ** 0.5
            if (along := np.vdot(u, w) / np.vdot(w, w)) < 0:
                u = u - (1 - options.get("outward", 1)) * along * w
            u = np.stack(
                [a * max(1, options.get("row_floor", 0) * norm(b) / norm(a)) for a, b in zip(u, w, strict=True)]
            )
            new = w - 0.02 * u
            if options.get("pin_radius"):
                new *= (norm(w) - 0.02 * np.vdot(u, w) / norm(w)) / norm(new)
            w = new * (1 - 0.02 * 0.5 * (u * w > 0 if options.get("cautious") else 1))
        return w

    assert_follows(lambda params: Muon(params, lr=0.02, momentum=0, weight_decay=0.5, **options), formula, SHAPES, 6)


def test_a_pinned_matrix_that_starts_at_zero_grows():
    w = torch.zeros(8, 8)
    optimizer = Muon([w], outward=0.5, row_floor=0.4, pin_radius=True)
    for _ in range(3):
        w.grad = normal(8, 8)
        optimizer.step()
    assert w.norm() > 0.01


def gate_formula(x, s, g, least, most):
    gate = np.clip((cos(s, x) - 0.2) / 0.8, 0, 1) * np.clip(cos(s, g) / max(cos(x, g), 1e-8), 0, 1)
    return x + np.clip(gate, least, most) * (s * nu(x) / nu(s) - x)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, SQUARES),
        ({"gate": True, "gate_free": 0.0}, SQUARES),
        ({"gate": True, "refresh_every": 2, "factor_beta": 0.7}, SQUARES),
        ({"refresh": "cholesky", "eps": 0.05}, SQUARES),
        ({"max_side": 8}, [(12, 8), (8, 12)]),
        ({"restraint": 0.3}, SQUARES),
        ({"restraint": 0.3, "max_side": 8}, [(12, 8), (8, 12)]),
    ],
    ids=str,
)
def test_soap_muon(options, shapes):
    def formula(w, grads):
        sides = [side for side in (0, 1) if w.shape[side] <= options.get("max_side", 99)]
        factors, bases, momentum, variance = [0, 0], [np.eye(size) for size in w.shape], 0, np.zeros(w.shape)
        for t, g in enumerate(grads):
            momentum = 0.95 * momentum + 0.05 * g
            s = x = 0.05 * g + 0.95 * momentum
            if t:
                rotated = bases[0].T @ x @ bases[1]
                variance = 0.9 * variance + 0.1 * rotated**2
                s = bases[0] @ (rotated / np.maximum(variance**0.5, options.get("eps", 0))) @ bases[1].T
                if options.get("gate"):
                    s = gate_formula(x, s, g, *((0, 1) if "gate_free" in options else (0.45, 0.85)))
            u = s / nu(s)
            for _ in range(4):  # too few to converge, so that the start matters
                u = 2 * u - 1.5 * u @ u.T @ u + 0.5 * u @ u.T @ u @ u.T @ u
            if t and "restraint" in options:
                left, right = (np.diag((variance.mean(axis) / variance.mean() + 0.01) ** -0.3) for axis in (1, 0))
                held = bases[0] @ left @ bases[0].T @ u @ bases[1] @ right @ bases[1].T
                u = held * norm(u) / norm(held)
            w = w - 0.02 * max(1, len(w) / len(w.T)) ** 0.5 * u
            for side in sides:
                beta = options.get("factor_beta", 0.9)
                factors[side] = beta * factors[side] + (1 - beta) * (g.T @ g if side else g @ g.T)
                if t == 0:
                    bases[side] = eigenvectors(factors[side])
                elif t % options.get("refresh_every", 1) == 0:
                    order = np.argsort(-np.diag(bases[side].T @ factors[side] @ bases[side]))
                    bases[side] = np.linalg.qr(factors[side] @ bases[side][:, order])[0]
                    variance = variance.take(order, side)
        return w

    settings = {"coefficients": "track3", "iterations": 4, "prescale": "gram"} | options
    tolerance = 1e-3 if "refresh" in options else 1e-7  # Cholesky-QR shifts the factor by 1e-6 of its norm
    assert_follows(lambda params: SOAPMuon(params, **settings), formula, shapes, 6, tolerance=tolerance)


@pytest.mark.parametrize("scale", [1.0, 1e-12])
@pytest.mark.parametrize("bounds", [(0.0, 1.0), (0.45, 0.85)])
def test_the_gate_from_shut_to_open_at_any_scale(bounds, scale):
    x = normal(40, 6, 9)
    s, g = (x * torch.linspace(-1, 6, 40)[:, None, None] + normal(40, 6, 9, seed=seed) for seed in (1, 2))
    wanted = [gate_formula(*(t.numpy() for t in each), *bounds) for each in zip(x, s, g.roll(3, 0), strict=True)]
    got = gated(x * scale, s, g.roll(3, 0) * scale, *map(torch.tensor, bounds))
    np.testing.assert_allclose(got / scale, np.stack(wanted), atol=1e-4)


def test_the_gates_bounds_fade():
    bounds = [gate_bounds({"progress": at, "gate_fade": 0.5, "gate_free": 0.7}) for at in (0, 0.5, 0.65, 0.7, 1)]
    np.testing.assert_allclose(bounds, [(0.45, 0.85), (0.45, 0.85), (0.1125, 0.85), (0, 1), (0, 1)])


def test_the_long_side_keeps_its_own_interval():
    w, refreshed = torch.zeros(12, 4), {"left_basis": [], "right_basis": []}
    optimizer = SOAPMuon([w], refresh_every=2, refresh_long_every=3)
    state = optimizer.state_of(w, optimizer.param_groups[0])
    for step in range(7):
        w.grad, before = normal(12, 4, seed=step), {key: state[key].clone() for key in refreshed}
        optimizer.step()
        for key, steps in refreshed.items():
            steps += [step] * (not torch.equal(state[key], before[key]))
    assert refreshed == {"left_basis": [0, 3, 6], "right_basis": [0, 2, 4, 6]}


@pytest.mark.parametrize("exact", [False, True])
def test_exact_keeps_the_factors_out_of_bf16(exact):
    w = torch.zeros(8, 8)
    w.grad, optimizer = normal(8, 8), SOAPMuon([w], exact=exact, dtype=torch.bfloat16)
    optimizer.step()
    assert torch.allclose(optimizer.state[w]["left_factor"], 0.1 * w.grad @ w.grad.T, atol=1e-6) == exact


def test_adam_without_bias_correction():
    def formula(w, grads):
        first = second = 0
        for g in grads:
            first, second = 0.8 * first + 0.2 * g, 0.997 * second + 0.003 * g**2
            w = w - 0.01 * first / (second**0.5 + 1e-3)
        return w

    def make(params):
        return AdamW(params, 0.01, (0.8, 0.997), 1e-3, 0, bias_correction=False)

    assert_follows(make, formula, SQUARES, 5, tolerance=1e-6)


def test_the_cholesky_refresh_is_householders_at_full_rank():
    grads, basis = normal(3, 64, 256) * torch.logspace(0, -1, 64)[:, None], torch.linalg.qr(normal(3, 64, 64))[0]
    (ours, order), (wanted, wanted_order) = (power_step(grads @ grads.mT, basis, how) for how in ("cholesky", "power"))
    assert torch.equal(order, wanted_order)
    torch.testing.assert_close(ours * (ours * wanted).sum(1, keepdim=True).sign(), wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [SOAP, SOAPMuon])
@pytest.mark.parametrize("rank", [0, 1, 5])
def test_the_cholesky_refresh_finds_low_rank_gradients_after_zero_ones(rank, make, dtype):
    w, columns = torch.zeros(160, 24), normal(160, rank)
    optimizer = make([w], refresh="cholesky", refresh_every=1, dtype=dtype)
    for step in range(6):
        w.grad = columns @ normal(rank, 24, seed=step) * 1e-9 * (step > 1)
        optimizer.step()
        basis = optimizer.state[w]["left_basis"]
        assert (basis.T @ basis - torch.eye(160)).abs().max() < 1e-3
    assert optimizer.failures == 0 and w.isfinite().all()
    assert (basis[:, rank:].T @ columns).norm() <= 0.01 * columns.norm()


def test_cholesky_qr_is_right_or_nan_even_where_the_solver_sees_nothing_wrong():
    left, right = torch.linalg.qr(normal(2, 32, 32).double())[0]
    x = torch.stack([left * torch.logspace(0, -power, 32).double() @ right for power in np.linspace(1, 12, 45)])
    q = cholesky_qr(x)
    failed = q.isnan().all((1, 2))
    assert (q.mT @ q - torch.eye(32))[~failed].abs().max() < 0.02
    assert not failed[:20].any()  # up to a condition number of 1e6
    assert (failed & (torch.linalg.cholesky_ex(x.mT @ x).info == 0)).any()
