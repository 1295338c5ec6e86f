"""Softmax Muon against an explicit Hessian H = diag(P) − PPᵀ."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpt_speedrun.optim import Muon, SoftmaxMuon
from gpt_speedrun.optim.config import OptimError

EXACT = {"mix": 0.0, "damping": 0.0, "iterations": 16}


def problem(n, d, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(n, d, generator=generator).double(), torch.randn(n, generator=generator).double().softmax(0)


def direction(grad, p, **options):
    """D, read from one step with η = √d."""
    w = torch.zeros_like(grad)
    w.grad, optimizer = grad, SoftmaxMuon([w], grad.shape[1] ** 0.5, **options)
    optimizer.observe(p)
    optimizer.step()
    return -w


def hessian(p):
    return p.diag() - p.outer(p)


def inverse_root(matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * torch.where(values > 1e-12, values.rsqrt(), 0) @ vectors.T


@given(n=st.integers(12, 40), d=st.integers(1, 8), seed=st.integers(0, 99))
def test_the_identities_hold(n, d, seed):
    grad, p = problem(n, d, seed)
    step, h = direction(grad, p, **EXACT), hessian(p)
    u, _, vt = torch.linalg.svd(inverse_root(h) @ grad, full_matrices=False)
    torch.testing.assert_close(step, inverse_root(h) @ u @ vt, rtol=0, atol=1e-9)
    torch.testing.assert_close(step.T @ h @ step, torch.eye(d).double(), rtol=0, atol=1e-9)
    assert step.sum(0).abs().max() < 1e-10
    torch.testing.assert_close(direction(grad + 5 * grad[0], p, **EXACT), step, rtol=0, atol=1e-9)


def test_a_uniform_distribution_gives_muon_on_the_centred_gradient():
    grad, w = problem(30, 5)[0], torch.zeros(30, 5).double()
    w.grad = grad - grad.mean(0)
    Muon([w], 5**0.5, iterations=16).step()  # with its shape factor, √n times the polar factor
    torch.testing.assert_close(direction(grad, torch.ones(30), **EXACT), -w, rtol=0, atol=1e-9)


def test_several_steps_follow_the_formula():
    w = problem(20, 4)[0]
    optimizer = SoftmaxMuon([w], 0.1, weight_decay=0.3, damping=0.01, iterations=12)
    wanted, momentum, mean = w.clone(), 0, 0
    for t in range(1, 6):
        w.grad, seen = problem(20, 4, t)
        optimizer.observe(seen * t)
        optimizer.step()
        mean, momentum = 0.9 * mean + 0.1 * seen, 0.8 * momentum + 0.2 * w.grad
        p, x = 0.5 * mean / (1 - 0.9**t) + 0.5 / 20, 0.2 * w.grad + 0.8 * momentum
        b = torch.linalg.pinv(hessian(p), rtol=1e-12) @ x
        k = x.T @ b
        wanted = wanted * (1 - 0.03) - 0.1 / 2 * b @ inverse_root(k + 0.01 * k.trace() / 4 * torch.eye(4))
    torch.testing.assert_close(w, wanted, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("n", "d"), [(257, 16), (257, 128), (8192, 16), (2048, 128)])
def test_one_learning_rate_moves_predictions_equally_at_any_size(n, d):
    grad, p = problem(n, d)
    change = direction(grad, p, mix=0.0) / d**0.5 * 0.045
    hidden = torch.nn.functional.rms_norm(problem(64, d, 1)[0], (d,))
    divergence = (p * (p.log() - (p.log() + hidden @ change.T).log_softmax(1))).sum(1).mean()
    assert divergence == pytest.approx(0.045**2 / 2, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rank", [1, 3, 64])
@pytest.mark.parametrize("damping", [0.0, 1e-4])
def test_a_rank_deficient_gradient_stays_within_the_bound(dtype, rank, damping):
    grad, p = problem(512, rank)
    grad = grad * torch.logspace(0, -4, rank) @ problem(rank, 64, 1)[0]
    step = direction(grad.float(), p, mix=0.0, damping=damping, dtype=dtype).double()
    assert 0.9 < torch.linalg.eigvalsh(step.T @ hessian(p) @ step).max() < 1.2


def test_half_precision_keeps_directions_a_hundred_times_weaker_than_the_strongest():
    grad, p = problem(512, 32)
    grad = grad * torch.logspace(0, -2, 32) @ torch.linalg.qr(problem(32, 32, 1)[0]).Q
    exact = direction(grad, p)
    assert (direction(grad.float(), p, dtype=torch.bfloat16) - exact).norm() < 0.01 * exact.norm()


def test_padding_rows_neither_move_nor_change_the_others():
    grad, p = problem(24, 4)
    padded, plain = torch.ones(24, 4).double(), torch.ones(19, 4).double()
    for w in padded, plain:
        w.grad, optimizer = grad[: len(w)], SoftmaxMuon([w], weight_decay=0.1)
        optimizer.observe(p[:19])
        optimizer.step()
    assert (padded[19:] == 1).all()
    assert torch.equal(padded[:19], plain)


def test_counts_serve_as_a_distribution_and_zeros_are_ignored():
    grad, counts, w = problem(6, 2)[0], torch.tensor([9, 0, 3, 1, 0, 7]), torch.zeros(6, 2).double()
    w.grad, optimizer = grad, SoftmaxMuon([w], 2**0.5)
    for seen in counts, 0 * counts:
        optimizer.observe(seen)
    optimizer.step()
    torch.testing.assert_close(-w, direction(grad, counts.double() / 20))


def test_stepping_before_observing_is_an_error():
    w = torch.zeros(6, 2)
    w.grad = torch.ones(6, 2)
    with pytest.raises(OptimError, match="observe"):
        SoftmaxMuon([w]).step()


@pytest.mark.parametrize("shape", [(7,), (2, 3), (0,)])
def test_a_distribution_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(OptimError, match="1 to 6 probabilities"):
        SoftmaxMuon([torch.zeros(6, 2)]).observe(torch.ones(shape))


def test_power_tempers_the_distribution_before_the_mix():
    grad, p = problem(20, 4)
    torch.testing.assert_close(direction(grad, p, power=0.5), direction(grad, p.sqrt()))


@pytest.mark.parametrize("rank", [1, 128])
def test_a_well_damped_root_survives_half_precision(rank):
    grad, p = problem(512, rank)
    grad = grad * torch.logspace(0, -2, rank) @ problem(rank, 128, 1)[0]
    exact = direction(grad, p, damping=0.1)
    assert (direction(grad.float(), p, damping=0.1, dtype=torch.bfloat16) - exact).norm() < 0.1 * exact.norm()


def test_a_state_saved_without_power_loads():
    grad, p = problem(6, 2)
    w = torch.zeros(6, 2).double()
    w.grad, optimizer = grad, SoftmaxMuon([w], 2**0.5)
    optimizer.observe(p)
    saved = optimizer.state_dict()
    del saved["param_groups"][0]["power"]
    optimizer.load_state_dict(saved)
    optimizer.step()
    torch.testing.assert_close(-w, direction(grad, p))


@pytest.mark.parametrize("gathered", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_a_lazy_step_follows_the_formula_on_the_touched_rows_and_leaves_the_others(gathered):
    w = problem(30, 4)[0]
    optimizer = SoftmaxMuon([w], 0.1, weight_decay=0.3, damping=0.01, iterations=12, lazy=True, probability_beta=0)
    wanted, momentum = w.clone(), torch.zeros_like(w)
    for t in range(1, 6):
        grad, seen = problem(30, 4, t)
        rows = torch.randperm(30, generator=torch.Generator().manual_seed(t))[:12]
        w.grad = torch.zeros_like(w).index_copy(0, rows, grad[rows])
        optimizer.observe(seen)
        if gathered:
            optimizer.step()
        else:
            group, state = optimizer.param_groups[0], optimizer.state[w]
            optimizer._move(group, 30, state["probabilities"], w, w.grad, state["momentum"], state["probabilities"])

        momentum[rows] = 0.8 * momentum[rows] + 0.2 * grad[rows]
        x = 0.2 * grad[rows] + 0.8 * momentum[rows]
        x = x - x.mean(0)
        b = x / (0.5 * seen[rows] + 0.5 / 30)[:, None]
        k = x.T @ b
        wanted[rows] = 0.97 * wanted[rows] - 0.1 * b @ inverse_root(k + 0.01 * k.trace() / 4 * torch.eye(4)) / 2
        torch.testing.assert_close(w, wanted, rtol=0, atol=1e-8)


def test_a_lazy_step_with_no_gradient_moves_nothing():
    assert not direction(torch.zeros(9, 3), torch.ones(9), lazy=True).any()
