import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_norms as inorm
from tests.oracles import assert_derivatives, definite, dense_power, gaussian, relative_error

D = 8
U, DIAGONAL, MATRIX = gaussian(0, D, 3), np.exp(gaussian(1, D)), definite(2, D)
WEIGHTS, Q = np.array([2.0, 0.5, -0.01]), np.linalg.qr(U)[0]
FORMS = {
    "scalar": (lambda: 2.5, 2.5 * np.eye(D)),
    "diagonal": (lambda: DIAGONAL, np.diag(DIAGONAL)),
    "dense": (lambda: MATRIX, MATRIX),
    "beside scalar": (lambda: inorm.LowRank(U, WEIGHTS, 0.7), 0.7 * np.eye(D) + U * WEIGHTS @ U.T),
    "beside diagonal": (
        lambda: inorm.LowRank(U, WEIGHTS, DIAGONAL),
        np.diag(DIAGONAL) + U * WEIGHTS @ U.T,
    ),
    "full rank beside diagonal": (
        lambda: inorm.LowRank(MATRIX, 1.0, DIAGONAL),
        np.diag(DIAGONAL) + MATRIX @ MATRIX,
    ),
    "subspace": (
        lambda: inorm.LowRank.from_subspace(Q, [1.0, 2.0, 3.0], 9.0),
        Q * [1, 2, 3] @ Q.T + 9 * (np.eye(D) - Q @ Q.T),
    ),
    "kronecker": (
        lambda: inorm.Kronecker(MATRIX[:4, :4], DIAGONAL[:2]),
        np.kron(MATRIX[:4, :4], np.diag(DIAGONAL[:2])),
    ),
    # A copy, since JAX may keep the float32 form of an array that an earlier trace closed over.
    "matrix-free": (lambda: inorm.MatrixFree(lambda v: MATRIX.copy() @ v, D), MATRIX),
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_acts_like_its_matrix(form, precision, request):
    if precision == "float64":
        request.getfixturevalue("x64")
    make, matrix = FORMS[form]
    v, W = gaussian(3, D), gaussian(4, D, 2)

    @jax.jit
    def results(P):
        tree = P.apply({"w": jnp.asarray(v[2:]).reshape(3, 2), "b": jnp.asarray(v[:2])})
        return [
            *(P.apply(v), P.apply(W), jnp.append(tree["b"], tree["w"]), P.solve(W)),
            *(P.sqrt().apply(v), P.power(-1.3).apply(v), P.norm(v), P.to_dense(D)),
        ]

    expected = [matrix @ v, matrix @ W, matrix @ v, np.linalg.solve(matrix, W)]
    expected += [dense_power(matrix, 0.5) @ v, dense_power(matrix, -1.3) @ v]
    expected += [np.sqrt(v @ np.linalg.solve(matrix, v)), matrix]
    for actual, reference in zip(results(inorm.as_preconditioner(make())), expected, strict=True):
        assert actual.dtype == precision
        assert relative_error(actual, reference) < (2e-5 if precision == "float32" else 1e-11)


@pytest.mark.slow
def test_the_root_beside_a_diagonal_holds_over_eight_decades(x64):
    base, factors, v = np.geomspace(1e-4, 1e4, 300), gaussian(0, 300, 4), gaussian(1, 300)
    expected = dense_power(np.diag(base) + factors @ factors.T, 0.5) @ v
    assert relative_error(inorm.LowRank(factors, 1.0, base).sqrt().apply(v), expected) < 1e-9


@pytest.mark.slow
def test_a_matrix_free_root_converges_early_or_says_that_it_did_not():
    matrix, v = definite(0, 200), gaussian(1, 200)
    P = inorm.MatrixFree(lambda v: matrix @ v, 200, max_iterations=30)
    assert relative_error(P.sqrt().apply(v), dense_power(matrix, 0.5) @ v) < 1e-5
    hard = inorm.MatrixFree(lambda v: np.geomspace(1e-4, 1, 200) * v, 200, max_iterations=5)
    with pytest.raises(ValueError, match="did not converge in 5"):
        hard.solve(v)
    assert np.isnan(jax.jit(lambda P: P.solve(v))(hard)).all()


def test_a_dense_inverse_does_not_depend_on_the_units():
    units, v = np.geomspace(1e-4, 1e4, D), gaussian(0, D)
    solved = inorm.Dense(MATRIX * np.outer(units, units)).solve(units * v)
    assert relative_error(solved * units, np.linalg.solve(MATRIX, v)) < 1e-5


def test_a_singular_preconditioner_has_a_pseudo_inverse():
    v = gaussian(0, D)
    assert relative_error(inorm.Dense(U @ U.T).solve(v), np.linalg.pinv(U @ U.T) @ v) < 1e-5


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: np.array([[1.0, 0.5], [0.0, 1.0]]), "not symmetric"),
        (lambda: np.array([[1.0, 2.0], [2.0, 1.0]]), "indefinite"),
        (lambda: np.array([[1e6, 0.0], [0.0, -1e-3]]), "indefinite"),
        (lambda: [1.0, -1.0], "negative diagonal"),
        (lambda: -1.0, "negative diagonal"),
        (lambda: [1.0, np.nan], "NaN"),
        (lambda: np.ones((2, 3)), "inorm.Diagonal"),
        (lambda: {"w": np.ones(2)}, "inorm.Diagonal"),
        (lambda: lambda v: v, "inorm.MatrixFree"),
        (lambda: inorm.LowRank(U, -1.0), "indefinite"),
        (lambda: inorm.LowRank(U, np.ones(2)), "weights must be"),
        (lambda: inorm.LowRank.from_subspace(U, np.ones(3), 1.0), "orthonormal"),
        (lambda: inorm.MatrixFree(lambda v: -v, D), "indefinite"),
        (lambda: inorm.MatrixFree(jnp.cumsum, D), "not symmetric"),
    ],
)
def test_a_bad_preconditioner_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        inorm.pgd(0.1, make())


def test_a_concrete_preconditioner_is_checked_inside_jit_too():
    with pytest.raises(ValueError, match="indefinite"):
        jax.jit(lambda rate: inorm.pgd(rate, -MATRIX).init(jnp.zeros(D)))(0.1)


def test_a_wrong_size_is_named():
    with pytest.raises(ValueError, match="8 columns, but the parameters have 5"):
        inorm.pgd(0.1, MATRIX).init(jnp.zeros(5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda A: inorm.Dense(A @ A.T + jnp.eye(D)),
        lambda A: inorm.LowRank(A),
        lambda A: inorm.LowRank(A, 1.0, 1 + A[:, 0] ** 2),
        lambda A: inorm.MatrixFree(lambda v: v + A @ (A.T @ v), D),
        lambda A: inorm.inverse_covariance(A.T, damping=0.3, power=0.7),
    ],
    ids=["dense", "beside scalar", "beside diagonal", "matrix-free", "covariance"],
)
def test_derivatives_hold_at_repeated_eigenvalues(make, x64):
    v = gaussian(5, D)
    assert_derivatives(lambda A: jnp.append(make(A).sqrt().apply(v), make(A).solve(v)), Q)


def test_derivatives_hold_at_dependent_factors(x64):
    assert_derivatives(lambda A: inorm.LowRank(A, WEIGHTS).solve(np.ones(D)), U[:, [0, 0, 1]])


def test_a_norm_has_derivative_zero_at_zero():
    assert not jax.grad(inorm.Dense(MATRIX).norm)(jnp.zeros(D)).any()


def test_a_second_derivative_of_a_root_is_refused_not_wrong():
    with pytest.raises(NotImplementedError, match="no second"):
        jax.hessian(lambda t: inorm.Dense(t * MATRIX).sqrt().apply(np.ones(D))[0])(1.0)


def test_roots_have_no_hidden_ridge():
    root = inorm.Dense(np.diag([1.0, 1e-8])).power(-0.5)
    np.testing.assert_allclose(root.apply([1.0, 1.0]), [1, 10_000], rtol=1e-6)


@pytest.mark.parametrize("exponent", [-0.5, 0.5])
def test_a_dense_power_keeps_features_in_small_units(exponent):
    units = np.where(np.arange(40) % 4 == 3, 1e4, 1)  # LAPACK changes its method above 25 rows
    matrix, v = definite(2, 40) * np.outer(units, units), gaussian(0, 40) * (units == 1)
    powered = inorm.Dense(matrix).power(exponent).apply(v)
    assert relative_error(powered, dense_power(matrix, exponent) @ v) < 1e-5


def test_a_singular_matrix_keeps_features_in_small_units():
    factors = U * np.where(np.arange(D) == 3, 1e4, 1)[:, None]
    root, inverse = np.linalg.pinv(factors), inorm.Dense(factors @ factors.T).inverse()
    assert relative_error(inverse.to_dense(), root.T @ root) < 1e-5


@pytest.mark.parametrize("weights, base", [(1.0, 1.0), (WEIGHTS, 0.7), (WEIGHTS, DIAGONAL)])
def test_a_long_factor_does_not_hide_the_short_ones(weights, base):
    factors, v = U * [1, 1e4, 1], gaussian(0, D)
    solved = np.linalg.solve(base * np.eye(D) + factors * weights @ factors.T, v)
    P = inorm.LowRank(factors, weights, base)
    assert relative_error(P.solve(v), solved) < 1e-5
    assert P.norm(v) == pytest.approx(np.sqrt(v @ solved), rel=1e-5)


def test_a_dense_core_keeps_its_small_eigenvalues():
    core, v = MATRIX[:3, :3] * np.outer([1, 1e4, 1], [1, 1e4, 1]), gaussian(0, D)
    expected = Q @ np.linalg.solve(core, v @ Q) + (v - Q @ (v @ Q)) / 2
    assert relative_error(inorm.LowRank.from_subspace(Q, core, 2.0).solve(v), expected) < 1e-5


@pytest.mark.parametrize(
    "weights, base", [([-1.0, -1, -1], 1.0), ([5.0, -1, 0], 1.0), ([2.0, 0, 3], 0.0)]
)
def test_a_singular_low_rank_does_not_invert_its_rounding(weights, base):
    factors, v = Q if base else U, gaussian(0, D)
    inverse = np.linalg.pinv(base * np.eye(D) + factors * weights @ factors.T, rcond=1e-10)
    assert relative_error(inorm.LowRank(factors, weights, base).solve(v), inverse @ v) < 1e-5


def test_eigenvalues_beyond_the_precision_are_warned_of():
    units = np.geomspace(1, 1e7, D)
    for make in (
        lambda: inorm.Dense(MATRIX * np.outer(units, units)).power(-0.5),
        lambda: inorm.LowRank(U * [1, 1e7, 1]),
        lambda: inorm.MatrixFree(lambda v: units**2 * v, D).power(-0.5).apply(np.ones(D)),
    ):
        with pytest.warns(inorm.PrecisionWarning, match="eigenvalues.*float64"):
            make()
