"""Margins in ℓp and Schatten norms, and among several classes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.solutions.solvers.rows import PairwiseRows
from tests.oracles import assert_derivatives, definite, dense_power, gaussian, relative_error
from tests.solutions.norm_oracles import least_lp, least_schatten, pairwise_rows, schatten

WIDE, TALL = (8, 15), (24, 4)
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def binary(shape, seed=0):
    X = gaussian(seed, *shape)
    return X, np.sign(X @ gaussian(seed + 1, shape[1]))


def multiclass(shape):
    X = gaussian(0, *shape)
    return X, np.argmax(X @ gaussian(1, shape[1], 3), axis=1)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "shape, p",
    [(WIDE, 1), (TALL, np.inf), (WIDE, 1.5), (TALL, 3)]
    + [slow(*case) for case in [(TALL, 1), (WIDE, np.inf), (TALL, 1.05), (WIDE, 10), (WIDE, 50)]],
)
def test_lp_margins_agree_with_scipy_and_inseparable_data_get_a_proof(shape, p, x64):
    norm = inorm.lp_norm(p)
    for seed in 0, 2, 4:
        X, y = binary(shape, seed)
        X = X * np.geomspace(1, 10.0**seed, len(X))[:, None]
        Z, found = X * y[:, None], inorm.max_margin_solution(X, y, norm=norm)
        expected = least_lp(Z, np.ones(len(Z)), p, margin=True)
        assert found.separable and found.converged and found.gap < 1e-8
        np.testing.assert_allclose(np.min(Z @ found.weights), 1, rtol=1e-9)
        np.testing.assert_allclose(1 / found.margin, np.linalg.norm(found.weights, p), rtol=1e-9)
        np.testing.assert_allclose(1 / found.margin, np.linalg.norm(expected, p), rtol=1e-6)
        # The duals certify it, with nothing taken on trust.
        q = np.inf if p == 1 else 1 / (1 - 1 / p)
        bound = np.linalg.norm(found.duals @ Z, q) / found.duals.sum()
        assert found.duals.min() >= 0 and bound < found.margin * (1 + 1e-8)
    X[0], y[0] = y[1] * X[1] + y[2] * X[2], -1
    found = inorm.max_margin_solution(X, y, norm=norm)
    assert found.converged and not found.separable and found.margin == 0
    assert np.isnan(found.weights).all() and found.duals.min() >= 0
    np.testing.assert_allclose(found.duals.sum(), 1)
    np.testing.assert_allclose(found.duals @ (X * y[:, None]), 0, atol=1e-9)


@pytest.mark.slow
def test_float32_lanes_that_are_good_inseparable_zero_and_nan():
    X, y = binary(WIDE)
    lanes = np.stack([X] * 4)
    lanes[1, 0], lanes[2, 0], lanes[3, 0, 0] = -y[0] * y[1] * X[1], 0, np.nan
    solve = lambda X: inorm.max_margin_solution(X, y, norm=inorm.lp_norm(np.inf))
    found = jax.jit(jax.vmap(solve))(lanes)
    assert found.separable.tolist() == [True, False, False, False]
    assert found.converged.tolist() == [True, True, True, False]
    best = 1 / np.abs(least_lp(X * y[:, None], np.ones(len(X)), np.inf, margin=True)).max()
    assert -2e-6 < 1 - found.margin[0] / best < found.gap[0] + 2e-6 < 1e-4


def test_pairwise_rows_act_as_the_matrix_that_they_stand_for(x64):
    X, C = gaussian(0, 5, 4), gaussian(1, 5, 2, 3)
    A, Z = PairwiseRows(X, C), np.einsum("ip,ica->icpa", X, C).reshape(10, 12)
    u, v = gaussian(2, 10), gaussian(3, 12)
    assert relative_error(A.times(v), Z @ v) + relative_error(A.transposed(u), u @ Z) < 1e-14
    assert relative_error(A.row_gram(v), (Z * v) @ Z.T) < 1e-14
    assert relative_error(A.column_gram(u), (Z.T * u) @ Z) < 1e-14


@pytest.mark.parametrize("shape, p", [(TALL, np.inf), slow(WIDE, 2), slow(WIDE, 1), slow(TALL, 3)])
def test_multiclass_margins_agree_with_scipy_on_the_pairwise_rows(shape, p, x64):
    X, y = multiclass(shape)
    Z, found = pairwise_rows(X, y), inorm.max_margin_solution(X, y, norm=inorm.lp_norm(p))
    expected = least_lp(Z, np.ones(len(Z)), p, margin=True)
    assert found.weights.shape == (shape[1], 3) and found.gap < 1e-8
    np.testing.assert_allclose(np.min(Z @ found.weights.ravel()), 1, rtol=1e-9)
    np.testing.assert_allclose(1 / found.margin, np.linalg.norm(expected, p), rtol=1e-6)
    if p == 2:
        rivals = np.asarray(found.duals)[np.eye(3)[y] == 0]
        assert relative_error(rivals @ Z, expected) < 1e-6
        P = definite(2, shape[1])
        root = np.kron(dense_power(P, 0.5), np.eye(3))
        expected = root @ least_lp(Z @ root, np.ones(len(Z)), 2, margin=True)
        assert relative_error(inorm.max_margin_solution(X, y, P).weights.ravel(), expected) < 1e-6
    renamed = inorm.max_margin_solution(X, 5 * y - 2, norm=inorm.lp_norm(p))
    np.testing.assert_array_equal(renamed.weights, found.weights)
    X[0], y[0] = X[1], (y[1] + 1) % 3
    found = inorm.max_margin_solution(X, np.eye(3)[y], norm=inorm.lp_norm(p))
    assert found.converged and not found.separable


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5, 4), TALL])
@pytest.mark.parametrize("p", [1, 3, np.inf])
def test_schatten_margins_agree_with_cutting_planes(shape, p, x64):
    X, y = multiclass(shape)
    found = inorm.max_margin_solution(X, y, norm=inorm.schatten_norm(p), classes=3)
    Z = pairwise_rows(X, y, 3)
    assert found.converged and found.gap <= 1e-4
    np.testing.assert_allclose(np.min(Z @ found.weights.ravel()), 1, rtol=1e-9)
    np.testing.assert_allclose(found.margin * schatten(found.weights, p), 1, rtol=1e-9)
    best = least_schatten(Z, np.ones(len(Z)), (shape[1], 3), p, margin=True)
    np.testing.assert_allclose(found.margin * best, 1, rtol=1e-3)


@pytest.mark.slow
def test_a_users_norm_with_a_euclidean_projection_has_a_margin(x64):
    class Box(inorm.Norm):
        euclidean_projection, smooth = True, False

        def __init__(self, widths):
            self.widths = widths

        def norm(self, w):
            return jnp.max(jnp.abs(w) / self.widths)

        def steepest_direction(self, g):
            return self.widths * jnp.sign(g)

        def project_to_ball(self, w, radius=1.0):
            return optax.projections.projection_box(w, -radius * self.widths, radius * self.widths)

    (X, y), widths = binary(WIDE), np.linspace(1, 2, WIDE[1])
    best = np.abs(least_lp(X * y[:, None] * widths, np.ones(len(X)), np.inf, margin=True)).max()
    found = inorm.max_margin_solution(X, y, norm=Box(widths))
    np.testing.assert_allclose(found.margin * best, 1, rtol=1e-3)
    # The margin is proportional to the widths.
    margin = lambda scale: inorm.max_margin_solution(X, y, norm=Box(scale * widths)).margin
    np.testing.assert_allclose(jax.grad(margin)(1.0) * best, 1, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape, p", [(WIDE, 1), (TALL, np.inf), (TALL, 1.5), (WIDE, 3)])
def test_derivatives_of_the_weights_the_margin_and_the_duals(shape, p, x64):
    X, y = binary(shape)

    def everything(X):
        found = inorm.max_margin_solution(X, y, norm=inorm.lp_norm(p))
        return jnp.concatenate([found.weights, found.margin[None], found.duals])

    assert_derivatives(everything, X, step=1e-4, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("p", [2, 3, np.inf])
def test_multiclass_derivatives(p, x64):
    X, y = multiclass(WIDE)

    def result(X):
        found = inorm.max_margin_solution(X, y, norm=inorm.schatten_norm(p))
        return found.margin[None] if p == np.inf else jnp.append(found.weights, found.margin)

    # A difference of two solves is only as good as their gaps, over the step.
    assert_derivatives(
        result, X, step=1e-2 if p == np.inf else 1e-3, tolerance=2e-2 if p > 2 else 1e-4
    )


def test_the_pairwise_rows_are_never_built():
    X, y = jax.ShapeDtypeStruct((200, 784), np.float32), jax.ShapeDtypeStruct((200,), np.int32)
    program = jax.make_jaxpr(lambda X, y: inorm.max_margin_solution(X, y, classes=10))(X, y)
    shapes = set(re.findall(r"f32\[([\d,]+)\]", str(program)))
    assert "1800,1800" in shapes
    assert max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) < 1800 * 7840 / 3


def test_bad_classes_are_named():
    X = gaussian(0, 3, 2)
    with pytest.raises(ValueError, match="class numbers from 0 to 2"):
        inorm.max_margin_solution(X, [0, 1, 3], classes=3)
    with pytest.raises(ValueError, match="mark one class"):
        inorm.max_margin_solution(X, np.ones((3, 3)))
