import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import implicit_norms as inorm
from implicit_norms.core.arrays import where_needed
from implicit_norms.geometry.bases import conditioned_bases
from tests.oracles import gaussian, relative_error, with_spectrum

pytestmark = pytest.mark.filterwarnings("error")
KINDS = ("repeated rows", "repeated columns", "product", "one-hot")


def of_rank(kind, seed, n, d, rank):
    """A matrix whose rank is known by construction, and that rank."""
    rng = np.random.default_rng(seed)
    if kind == "repeated rows":
        return rng.normal(size=(rank, d))[np.arange(n) % rank], rank
    if kind == "repeated columns":
        return rng.normal(size=(n, rank))[:, np.arange(d) % rank], rank
    if kind == "product":
        return rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d)), rank
    X = np.zeros((n, d))
    for block in range(rank):  # each block of two columns sums to 1
        X[np.arange(n), 2 * block + rng.permutation(np.arange(n) % 5 == 0)] = 1
    return X, np.linalg.matrix_rank(X[:, : 2 * rank])


@given(st.sampled_from(KINDS), st.integers(0, 10**6), st.integers(1, 40))
def test_the_rank_is_right(kind, seed, rank):
    for n, d in (150, 200), (3000, 80):
        X, expected = of_rank(kind, seed, n, d, rank)
        assert inorm.data_span(X).rank == expected


@pytest.mark.slow
@pytest.mark.accuracy
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n, d", [(2000, 2000), (500, 2000), (2000, 500)])
def test_the_rank_is_right_at_large_sizes(kind, n, d):
    for seed, rank in enumerate([1, 20, min(n, d) // 3]):
        X, expected = of_rank(kind, seed, n, d, rank)
        assert inorm.data_span(X).rank == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.parametrize(
    "order", [np.arange(1000) % 20, np.arange(1000) // 50], ids=["cycled", "runs"]
)
def test_twenty_rows_repeated_to_a_thousand(order, seed):
    rows, v = gaussian(seed, 20, 2000), gaussian(1, 2000)
    X = rows[order]
    w, status = inorm.min_norm_solution(X, X @ v, full_output=True)
    assert status.rank == 20
    assert relative_error(w, np.linalg.pinv(rows) @ rows @ v) < 1e-4


@pytest.mark.slow
def test_a_large_singular_matrix_has_its_pseudo_inverse():
    U = gaussian(0, 3, 3)[np.arange(900) % 3]
    P, v = U @ U.T, gaussian(1, 900)
    expected = np.linalg.pinv(U).T @ np.linalg.pinv(U) @ v
    assert relative_error(inorm.Dense(P).solve(v), expected) < 1e-3


def hard_to_see(case):
    X = gaussian(0, 150, 200)
    if case == "a huge column":
        X[:, 1] = 1e9 * (1 + 0.3 * X[:, 1])
        X[0] = X[1]  # at full rank, nothing is dropped
    elif case == "a common offset":
        X = 5e5 + X / 2
    else:  # as a pixel that is faintly lit, apart from its neighbour, in one image
        X = 100 * np.abs(X[:, :30]) @ np.abs(gaussian(1, 30, 200))
        X[:, 7] = 0
        X[:2, 7] = 1e-3
    return X


@pytest.mark.parametrize("case", ["a huge column", "a common offset", "a faint column"])
def test_a_dropped_direction_is_reported(case):
    X = hard_to_see(case)
    bases, condition = conditioned_bases(jnp.asarray(X), inorm.as_preconditioner(None))
    assert bases.kept.sum() < np.linalg.matrix_rank(X / np.linalg.norm(X, axis=0))
    assert condition * np.finfo(np.float32).eps > 1e-2
    with pytest.warns(inorm.PrecisionWarning, match="float64"):
        inorm.min_norm_solution(X, gaussian(2, 150))


def test_a_faint_direction_that_equal_units_barely_show():
    X = with_spectrum(0, 150, 200, np.ones(30))
    X[:, 7] = 1e-3 * (X[:, 8] + 1e-5 * gaussian(1, 150))
    with pytest.warns(inorm.PrecisionWarning):
        assert inorm.data_span(X).rank == 30


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "build",
    [
        lambda X: inorm.inverse_covariance(X, power=0.25, damping=1e-3),
        lambda X: inorm.LowRank(X.T, base=0.0),
        lambda X: inorm.jacobian_span(lambda w, x: x @ w, jnp.zeros(12), X),
    ],
    ids=["covariance", "low rank", "jacobian"],
)
def test_every_factorisation_reports_what_a_huge_column_hides(build):
    X = gaussian(0, 8, 12)
    X[:, 1] *= 1e9
    with pytest.warns(inorm.PrecisionWarning):
        build(X)


def test_a_jacobian_span_reports_a_direction_below_its_cut():
    span = lambda X: inorm.jacobian_span(lambda w, x: x @ w, jnp.zeros(12), X)
    assert span(with_spectrum(0, 8, 12, [1, 1, 0.5, 0.1])).rank == 4
    with pytest.warns(inorm.PrecisionWarning):
        assert span(with_spectrum(0, 8, 12, [1, 1, 1, 1e-5])).rank == 3


def test_only_the_lanes_that_need_costly_work_do_it():
    seen = []

    def costly(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x)
        return -x

    x = jnp.arange(4.0)
    result = jax.vmap(lambda x: where_needed(x == 2, costly, x, x))(x)
    assert result.tolist() == [0, 1, -2, 3] and seen == [2]
