import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from implicit_norms.geometry.jacobian_span import jacobian_span
from tests.ntk.test_empirical import PARAMS, X, differences, network

RNG = np.random.default_rng(1)
MOVED = {name: value + RNG.normal(size=value.shape) for name, value in PARAMS.items()}


def linear(w, x):
    return x @ w


def flat(tree, names="bvw"):
    return np.concatenate([np.ravel(tree[name]) for name in names])


def projection(J, v):
    basis = scipy.linalg.orth(J.T, rcond=1e-8)
    return basis @ (basis.T @ v)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def with_condition(condition, n=60, d=200):
    U, _, Vt = np.linalg.svd(np.random.default_rng(2).normal(size=(n, d)), full_matrices=False)
    return ((U * np.geomspace(1, 1 / condition, n)) @ Vt).astype(np.float32).astype(float)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("batch_size", [None, 3])
def test_projects_the_displacement_of_a_network(batch_size):
    span = jacobian_span(network, PARAMS, X, batch_size=batch_size)
    result = jax.jit(lambda span, w: span.project(w))(span, MOVED)
    expected = projection(differences(X), flat(MOVED) - flat(PARAMS))
    assert error(flat(result) - flat(PARAMS), expected) < 1e-4
    assert span.rank == 14 and span.residual(MOVED) < 1e-5


def test_frozen_leaves_stay():
    span = jacobian_span(network, PARAMS, X[:3], trainable={"w": True, "b": True, "v": False})
    result = span.project(jax.tree.map(jnp.asarray, MOVED))
    expected = projection(differences(X[:3], "bw"), flat(MOVED, "bw") - flat(PARAMS, "bw"))
    assert error(flat(result, "bw") - flat(PARAMS, "bw"), expected) < 1e-4
    np.testing.assert_array_equal(result["v"], np.float32(MOVED["v"]))


@pytest.mark.parametrize("kind", ["duplicates", "rank 10", "ten decades", "zero row"])
def test_finds_the_true_rank(kind):
    rng = np.random.default_rng(3)
    base, v = rng.normal(size=(10, 80)), rng.normal(size=80)
    rows = {
        "duplicates": np.tile(base, (4, 1)),
        "rank 10": rng.normal(size=(40, 10)) @ base,
        "ten decades": np.tile(base, (4, 1)) * np.geomspace(1e-5, 1e5, 40)[:, None],
        "zero row": np.vstack([base, np.zeros((30, 80))]),
    }[kind]
    span = jacobian_span(linear, jnp.zeros(80), rows)
    assert span.rank == 10 and error(span.project(v), projection(base, v)) < 1e-4


@pytest.mark.slow
def test_stays_accurate_where_the_float32_kernel_is_singular():
    rows, v = with_condition(1e4), RNG.normal(size=200)
    span = jacobian_span(linear, jnp.zeros(200), rows)
    # No method that multiplies by J in float32 can promise less than eps times the condition.
    assert span.rank == 60 and error(span.project(v), projection(rows, v)) < 1.2e-7 * 1e4


@pytest.mark.slow
def test_refinement_lowers_the_reported_residual():
    rows, v = with_condition(30), RNG.normal(size=200)
    rough, fine = (jacobian_span(linear, jnp.zeros(200), rows, refinements=k) for k in (0, 2))
    true = error(rows @ np.asarray(rough.project(v), float), rows @ v)
    np.testing.assert_allclose(rough.residual(v), true, rtol=0.2)
    assert fine.residual(v) < rough.residual(v) / 2


@pytest.mark.slow
def test_derivatives_match_finite_differences(x64):
    rows, (v, u) = X[:2], RNG.normal(size=(2, 3))
    direction = RNG.normal(size=rows.shape)
    gradient = jax.grad(lambda x: u @ jacobian_span(linear, jnp.zeros(3), x).project(v))(rows)
    up, down = (u @ projection(rows + step * direction, v) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(np.vdot(gradient, direction), (up - down) / 2e-6, rtol=1e-6)


def test_never_holds_the_jacobian():
    w, x = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1000, 1000), (1000, 1000)])
    apply = lambda w, x: jnp.tanh(x @ w).sum(axis=1)
    program = jax.jit(lambda w, x: jacobian_span(apply, w, x).project(2 * w)).lower(w, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e9  # the Jacobian takes 4e9


def test_survives_donation_of_the_parameters():
    w = jnp.ones(3)
    span = jacobian_span(linear, w, X[:1])
    w.delete()
    np.testing.assert_allclose(span.project(jnp.ones(3)), 1)


def test_bad_requests():
    with pytest.raises(MemoryError, match="1,000,000 x 1,000,000 kernel"):
        jacobian_span(linear, jnp.zeros(1), jnp.ones((10**6, 1)))
    with pytest.raises(ValueError, match="Jacobian has NaN"):
        jacobian_span(lambda w, x: x @ jnp.sqrt(w), jnp.zeros(3), X)
