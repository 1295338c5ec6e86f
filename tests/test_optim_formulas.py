"""Each optimizer against a slow float64 transcription of its update rule."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpt_speedrun.optim import SOAP, Muon, RowAdam, Shampoo
from gpt_speedrun.optim.newton_schulz import COEFFICIENTS, orthogonalize
from gpt_speedrun.optim.row_adam import sum_by_sorting, sum_in_place

# Tall and wide stack together, a 3-D parameter joins the square ones, and the last is long enough for Gram pairs.
SHAPES = [(12, 8), (8, 12), (8, 8), (2, 8, 8), (32, 96)]
# A factor's eigenvectors are only well defined at full rank, which one gradient gives only if it is square.
SQUARES = [(8, 8), (2, 8, 8), (5, 5)]


def gradients(shapes, steps):
    """Rows and columns differ in size, so that the factors have distinct eigenvalues."""
    rng = np.random.default_rng(0)
    scales = [np.outer(rng.uniform(0.3, 3, shape[-2]), rng.uniform(0.3, 3, shape[-1])) for shape in shapes]
    return [rng.normal(size=(steps, *shape)) * scale for shape, scale in zip(shapes, scales, strict=True)]


def assert_follows(make, formula, shapes, steps, dtype=torch.float64, tolerance=1e-8):
    grads = gradients(shapes, steps)
    starts = [np.random.default_rng(1).normal(size=shape) * 0.1 for shape in shapes]
    params = [torch.tensor(start, dtype=dtype) for start in starts]
    optimizer = make([{"params": params, "stacked": True}])
    for step in range(steps):
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor(grad[step], dtype=dtype)
        optimizer.step()
    for param, start, grad in zip(params, starts, grads, strict=True):
        shape = start.shape[-2:]
        for index, w in enumerate(start.reshape(-1, *shape)):
            wanted = formula(w, grad.reshape(steps, -1, *shape)[:, index])
            got = param.reshape(-1, *shape)[index].numpy()
            assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted - w)


def polar(x, coefficients="polar_express", iterations=5):
    """Newton-Schulz as a polynomial in the singular values."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    s = s / np.linalg.norm(s) / (1.02 if coefficients == "polar_express" else 1)
    table = COEFFICIENTS[coefficients]
    for a, b, c in (table + table[-1:] * iterations)[:iterations]:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


def eigenvectors(factor):
    return np.linalg.eigh(factor)[1][:, ::-1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "coefficients": "original"},
        {"coefficients": "track3", "iterations": 12},
        {"iterations": 8, "cautious": True},
        {"normuon": True},
    ],
    ids=str,
)
def test_muon(options):
    def formula(w, grads):
        (m, n), momentum, variance = w.shape, 0, 0
        for g in grads:
            momentum = 0.95 * momentum + 0.05 * g
            x = 0.05 * g + 0.95 * momentum if options.get("nesterov", True) else momentum
            u = polar(x, options.get("coefficients", "polar_express"), options.get("iterations", 5))
            if options.get("normuon"):
                variance = 0.9 * variance + 0.1 * np.mean(u**2, axis=1 if m >= n else 0, keepdims=True)
                u = u / np.sqrt(variance) * np.linalg.norm(u) / np.linalg.norm(u / np.sqrt(variance))
            decayed = u * w >= 0 if options.get("cautious") else 1
            w = w - 0.02 * 0.5 * w * decayed - 0.02 * max(1, m / n) ** 0.5 * u
        return w

    assert_follows(lambda params: Muon(params, lr=0.02, weight_decay=0.5, **options), formula, SHAPES, 6)


@pytest.mark.parametrize("shape", [(64, 64), (32, 128), (128, 32)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalizing_brings_singular_values_near_one_and_leaves_its_input(shape, dtype):
    u, _, vt = torch.linalg.svd(torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)), False)
    x = (u * torch.logspace(0, -1.5, min(shape)) @ vt).to(dtype)
    before = x.clone()
    values = torch.linalg.svdvals(orthogonalize(x, dtype=dtype).float())
    assert 0.8 < values.min() < values.max() < 1.2
    assert torch.equal(x, before)


def test_bf16_gram_iterations_do_not_diverge_when_one_row_dominates():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(200, 32, 96, generator=generator) * (3 * torch.randn(200, 32, 1, generator=generator)).exp()
    assert torch.linalg.matrix_norm(orthogonalize(x, dtype=torch.bfloat16).float(), 2).max() < 1.25


def soap_formula(w, grads, one_sided=False, max_side=99, refresh="power", factorized=False, orthogonalize=False):
    """The paper's form, with the first moment in the weight's own coordinates."""
    m, n = w.shape
    sides = [side for side in (0, 1) if w.shape[side] <= max_side]
    if one_sided:
        sides = [0 if m < n else 1]
    factors, bases = [np.zeros((m, m)), np.zeros((n, n))], [np.eye(m), np.eye(n)]
    momentum, variance = 0, np.zeros((m, n))
    for t, g in enumerate(grads):
        if t:
            momentum = 0.95 * momentum + 0.05 * g
            ahead = 0.05 * g + 0.95 * momentum
            first, second = (ahead, ahead) if orthogonalize else (momentum, g)
            variance = 0.95 * variance + 0.05 * (bases[0].T @ second @ bases[1]) ** 2
            estimate = np.outer(variance.sum(1), variance.sum(0)) / variance.sum() if factorized else variance
            u = bases[0] @ (bases[0].T @ first @ bases[1] / (np.sqrt(estimate) + 1e-8)) @ bases[1].T
            u = polar(u) * max(1, m / n) ** 0.5 if orthogonalize else u * (1 - 0.95**t) ** 0.5 / (1 - 0.95**t)
            w = (w - 0.003 * u) * (1 - 0.003 * 0.01)
        for side in sides:
            factors[side] = 0.95 * factors[side] + 0.05 * (g.T @ g if side else g @ g.T)
            if t == 0 or (t % 10 == 0 and refresh == "eigh"):
                bases[side] = eigenvectors(factors[side])
            elif t % 10 == 0:
                order = np.argsort(-np.diag(bases[side].T @ factors[side] @ bases[side]))
                variance = variance.take(order, axis=side)
                bases[side] = np.linalg.qr(factors[side] @ bases[side][:, order])[0]
    return w


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, SQUARES),
        ({"refresh": "eigh"}, SQUARES),
        ({"factorized": True}, SQUARES),
        ({"orthogonalize": True}, SQUARES),
        ({"one_sided": True}, SHAPES),
        ({"max_side": 8}, SHAPES),
        ({"one_sided": True, "factorized": True, "orthogonalize": True}, SHAPES),
    ],
    ids=str,
)
def test_soap_over_three_refreshes(options, shapes):
    assert_follows(lambda params: SOAP(params, **options), lambda w, g: soap_formula(w, g, **options), shapes, 36)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-3), (torch.bfloat16, 0.2)])
def test_soap_on_fp32_weights(dtype, tolerance):
    assert_follows(lambda params: SOAP(params, dtype=dtype), soap_formula, SQUARES, 36, torch.float32, tolerance)


def test_a_refresh_leaves_the_first_moment_as_it_was_in_the_weights_coordinates():
    (grads,), w, wanted = gradients([(12, 8)], 12), torch.zeros(12, 8), 0
    optimizer = SOAP([w], refresh_every=5)
    for t, g in enumerate(torch.tensor(grads).float()):
        w.grad, state = g, optimizer.state[w]
        before = state["left_basis"].clone() if t else None
        optimizer.step()
        if t:
            state, wanted = optimizer.state[w], 0.95 * wanted + 0.05 * g
            assert torch.equal(state["left_basis"], before) == bool(t % 5)
            assert (
                state["left_basis"] @ state["momentum"] @ state["right_basis"].T - wanted
            ).norm() < 1e-5 * wanted.norm()


def test_staggered_matrices_each_refresh_once_a_period_on_steps_of_their_own():
    params = [torch.zeros(4, 4) for _ in range(3)]
    optimizer, changes, last = SOAP(params, refresh_every=3, stagger=True), [], None
    for grads in torch.randn(7, 3, 4, 4, generator=torch.Generator().manual_seed(0)):
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
        bases = [optimizer.state[param]["left_basis"].clone() for param in params]
        if last:
            changes.append([index for index in range(3) if not torch.equal(bases[index], last[index])])
        last = bases
    assert changes == [[1], [2], [0]] * 2


@pytest.mark.parametrize("shape", [(6, 4), (5,), ()])
def test_after_its_first_call_soap_with_identity_sides_is_adam(shape):
    ours, theirs = torch.ones(shape).double(), torch.ones(shape).double()
    soap = SOAP([ours], 0.01, betas=(0.9, 0.99), eps=0, weight_decay=0, max_side=0)
    adam = torch.optim.Adam([theirs], 0.01, betas=(0.9, 0.99), eps=0)
    for t, grad in enumerate(torch.randn(25, *shape, generator=torch.Generator().manual_seed(0)).double()):
        ours.grad, theirs.grad = grad, grad
        soap.step()
        if t:
            adam.step()
        torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=0)


def test_shampoo_at_power_one_half_is_adafactor_in_its_eigenbasis():
    """Claim 1 of the SOAP paper. Decays just under 1 make the running means exact averages, and two passes over the
    same gradients let factorized SOAP average its second moment in the bases that those gradients give."""
    grads = torch.tensor(gradients([(6, 4)], 10)[0])
    left, right = (grads @ grads.mT).mean(0), (grads.mT @ grads).mean(0)
    (l_values, l_vectors), (r_values, r_vectors) = torch.linalg.eigh(left), torch.linalg.eigh(right)
    roots = l_vectors * l_values**-0.5 @ l_vectors.T, r_vectors * r_values**-0.5 @ r_vectors.T
    wanted = roots[0] @ grads[-1] @ roots[1] * left.trace().sqrt()

    def last_step(optimizer, w):
        for grad in grads:
            w.zero_().grad = grad
            optimizer.step()
        return -w

    beta, w = 1 - 2.0**-45, torch.zeros(6, 4).double()
    soap = SOAP([w], 1.0, betas=(0, beta), eps=0, weight_decay=0, refresh_every=99, factorized=True)
    fresh = soap.initial_state(w, soap.param_groups[0])
    soap.state[w] = fresh | {"step": 1, "left_basis": l_vectors.contiguous(), "right_basis": r_vectors.contiguous()}
    torch.testing.assert_close(last_step(soap, w), wanted, rtol=1e-10, atol=0)

    step = last_step(Shampoo([w], 1.0, betas=(0, beta), damping=0, refresh_every=10), w)  # grafting sets its size
    torch.testing.assert_close(step / step.norm(), wanted / wanted.norm(), rtol=1e-10, atol=0)


@pytest.mark.parametrize("power", [0.25, 0.5])
def test_shampoo(power):
    def root(factor):
        values, vectors = np.linalg.eigh(factor)
        return vectors * (values + 1e-4 * values.max()) ** -power @ vectors.T

    def formula(w, grads):
        left = right = momentum = variance = 0
        for t, g in enumerate(grads, 1):
            left, right = 0.9 * left + 0.1 * g @ g.T, 0.9 * right + 0.1 * g.T @ g
            if t == 1 or t % 10 == 0:
                roots = root(left), root(right)
            momentum, variance = 0.95 * momentum + 0.05 * g, 0.95 * variance + 0.05 * g**2
            adam = momentum / (1 - 0.95**t) / (np.sqrt(variance / (1 - 0.95**t)) + 1e-8)
            direction = roots[0] @ momentum @ roots[1]
            w = w * (1 - 0.003 * 0.1) - 0.003 * direction * np.linalg.norm(adam) / np.linalg.norm(direction)
        return w

    assert_follows(lambda p: Shampoo(p, power=power, factor_beta=0.9, weight_decay=0.1), formula, SHAPES, 25)


IDS = st.lists(st.integers(0, 9), max_size=30)


@given(st.lists(IDS, min_size=1, max_size=4))
def test_row_adam(batches):
    rng, table = np.random.default_rng(0), torch.zeros(10, 3).double()
    optimizer, wanted, variance = RowAdam([table], 0.5), np.zeros((10, 3)), np.zeros(10)
    for ids in batches:
        values = rng.normal(size=(len(ids), 3))
        table.grad = torch.sparse_coo_tensor([ids], torch.tensor(values), table.shape, check_invariants=True)
        optimizer.step()
        for row in set(ids):
            g = values[np.equal(ids, row)].sum(0)
            variance[row] = 0.8 * variance[row] + 0.2 * np.mean(g**2)
            wanted[row] -= 0.5 * g / (np.sqrt(variance[row]) + 1e-10)
    np.testing.assert_allclose(table, wanted, atol=1e-12)
    np.testing.assert_allclose(optimizer.state[table]["variance"], variance, atol=1e-12)


@given(IDS)
def test_a_gpus_way_of_summing_rows_agrees_with_a_cpus(ids):
    ids = torch.tensor(ids, dtype=torch.int64)
    values = torch.randn(len(ids), 3, generator=torch.Generator().manual_seed(0)).double()
    dense = torch.zeros(10, 3).double().index_add_(0, ids, values)
    for named, sums, norms, whole in sum_by_sorting(ids, values), sum_in_place(ids, values, 10):
        torch.testing.assert_close(torch.zeros_like(dense).index_add_(0, named, sums), dense)
        torch.testing.assert_close(norms, dense.norm(dim=1)[named])
        torch.testing.assert_close(whole, dense.norm())


@pytest.mark.parametrize(("make", "kind", "first"), [(SOAP, "basis", 0), (Shampoo, "root", 1)])
def test_the_refresh_period_ramps_up_to_its_setting(make, kind, first):
    param, changes, last = torch.zeros(4, 4), [], torch.eye(4)
    optimizer = make([param], refresh_every=8, refresh_ramp=True)
    for step, grad in enumerate(torch.randn(82, 4, 4, generator=torch.Generator().manual_seed(0)), first):
        param.grad = grad
        optimizer.step()
        if not torch.equal(now := optimizer.state[param][f"left_{kind}"].clone(), last):
            changes.append(step)
        last = now
    assert changes == [*range(first, 8), *range(8, 16, 2), *range(16, 32, 4), *range(32, 81, 8)]
