"""`Kronecker` against the dense matrix, in NumPy, wherever a preconditioner goes."""

import jax
import numpy as np
import pytest
import scipy.optimize

import implicit_norms as inorm
from tests.oracles import definite, descend, gaussian, projector, relative_error

A, B, U = definite(0, 4), definite(1, 3), gaussian(2, 4, 2)
# Rows of 12 entries with one output, and rows of 4 entries with three.
ROWS, TARGETS, X, Y = gaussian(3, 5, 12), gaussian(4, 5), gaussian(5, 3, 4), gaussian(6, 3, 3)
SIDES = {
    "dense": (lambda: inorm.Kronecker(A, B), np.kron(A, B)),
    "with factors": (
        lambda: inorm.Kronecker(inorm.LowRank(U), [1.0, 2.0, 3.0]),
        np.kron(np.eye(4) + U @ U.T, np.diag([1.0, 2.0, 3.0])),
    ),
    "singular": (lambda: inorm.Kronecker(A, [1.0, 0.0, 3.0]), np.kron(A, np.diag([1.0, 0, 3]))),
}


def least_norm(rows, targets, P):
    return P @ rows.T @ np.linalg.pinv(rows @ P @ rows.T, 1e-10) @ targets


def test_it_multiplies_from_both_sides_and_never_forms_the_product():
    G = gaussian(7, 4, 3)
    assert relative_error(inorm.Kronecker(A, B).apply(G), A @ G @ B) < 1e-6
    side = jax.ShapeDtypeStruct((3000, 3000), np.float32)  # the product would take 300 TB
    program = jax.make_jaxpr(lambda a, b, g: inorm.Kronecker(a, b).solve(g))(side, side, side)
    assert max(v.aval.size for eqn in program.eqns for v in eqn.outvars) == side.size


def test_bad_sides_and_a_transposed_matrix_are_refused():
    with pytest.raises(ValueError, match="needs a size"):
        inorm.Kronecker(A, None)
    with pytest.raises(ValueError, match="indefinite"):
        inorm.Kronecker(-A, -B)
    with pytest.raises(ValueError, match=r"shape \(4, 3\), not \(3, 4\)"):
        inorm.Kronecker(A, B).apply(np.ones((3, 4)))
    with pytest.raises(ValueError, match="has size 12, but X has 4 columns"):
        inorm.min_norm_solution(X, Y, inorm.Kronecker(B, A))


@pytest.mark.slow
@pytest.mark.parametrize("name", SIDES)
def test_exact_solutions_spans_and_margins(name):
    build, P = SIDES[name]
    v, signs = gaussian(8, 12), np.sign(TARGETS)

    @jax.jit
    def results(ours):
        fit, span = inorm.min_norm_solution(ROWS, TARGETS, ours), inorm.data_span(ROWS, ours)
        return fit, span.project(v), inorm.max_margin_solution(ROWS, signs, ours).weights

    # The margin's dual, by non-negative least squares.
    Z = signs[:, None] * ROWS
    lower = np.linalg.cholesky(Z @ P @ Z.T)
    duals, _ = scipy.optimize.nnls(lower.T, np.linalg.solve(lower, np.ones(5)))
    expected = least_norm(ROWS, TARGETS, P), least_norm(ROWS, ROWS @ v, P), P @ Z.T @ duals
    for found, wanted in zip(results(build()), expected, strict=True):
        assert relative_error(found, wanted) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "singular"])
def test_closed_forms_couple_the_outputs(name):
    build, P = SIDES[name]
    start, rows = gaussian(9, 4, 3), np.kron(X, np.eye(3))
    W = start
    for _ in range(5):
        W = W - 0.1 * (P @ (X.T @ (X @ W - Y) / 3).ravel()).reshape(4, 3)
    limit = least_norm(rows, Y.ravel(), P).reshape(4, 3)
    found = jax.jit(
        lambda P: (inorm.pgd_iterate(X, Y, 0.1, 5, P, w0=start), inorm.min_norm_solution(X, Y, P))
    )(build())
    assert relative_error(found[0], W) < 1e-5 and relative_error(found[1], limit) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("loss, route", [("squared", "spectral"), ("logistic", "reduced")])
def test_a_sweep_takes_its_shortcuts(loss, route):
    problem = inorm.LinearProblem(ROWS, np.sign(TARGETS), loss)
    optimizers = {"pgd": inorm.pgd(0.05, inorm.Kronecker(A, B))}
    result = inorm.sweep(problem, optimizers, steps=20, keep_params=True)
    expected = descend(ROWS, np.sign(TARGETS), 0.05, 20, loss=loss, P=np.kron(A, B))[-1]
    assert result.route.item() == route
    assert relative_error(result.params.squeeze(), expected) < 1e-5


@pytest.mark.slow
def test_descent_on_several_outputs_ends_where_the_left_factor_alone_leads(x64):
    """So any fixed right factor, and K-FAC's from the training rows, stay in the data span."""
    rows, targets, population = gaussian(0, 10, 30), gaussian(1, 10, 3), definite(2, 30)
    lefts = {
        "identity": (np.eye(30), True),
        "training": (np.linalg.inv(rows.T @ rows / 10 + 0.1 * np.eye(30)), True),
        "population": (np.linalg.inv(population), False),
    }
    optimizers = {name: inorm.pgd(0.05, inorm.Kronecker(P, B)) for name, (P, _) in lefts.items()}
    problem = inorm.LinearProblem(rows, targets)
    result = inorm.sweep(problem, optimizers, steps=4000, keep_params=True)
    for name, (P, stays) in lefts.items():
        W = result.params.sel(optimizer=name).values.reshape(30, 3)
        assert relative_error(W, least_norm(rows, targets, P)) < 1e-9
        outside = relative_error(projector(rows) @ W, W)
        assert outside < 1e-12 if stays else outside > 0.1
