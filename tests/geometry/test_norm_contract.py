"""What every `Norm` promises, a user's own included. Each has its value and dual in NumPy."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.geometry.layerwise import LargestOverLayers
from implicit_norms.geometry.lp import SchattenNorm
from tests.oracles import definite, gaussian, optax_loop, relative_error
from tests.solutions.norm_oracles import schatten
from tests.solutions.test_units import in_type

SHAPE, D, Y = (3, 2), 6, np.array([1, -1, 1, 1, -1])
SLOW = pytest.mark.slow
WIDTHS, MATRIX, FACTORS = np.linspace(0.5, 2, D), definite(0, D), gaussian(1, D, 2)


class ScaledBox(inorm.Norm):
    """With the least that a subclass must define."""

    def __init__(self, widths):
        self.widths = jnp.asarray(widths)

    def norm(self, w):
        return jnp.max(jnp.abs(w) / self.widths)

    def steepest_direction(self, g):
        return self.widths * jnp.sign(g)


class Box(ScaledBox):
    euclidean_projection = True

    def project_to_ball(self, w, radius=1.0):
        return jnp.clip(w, -radius * self.widths, radius * self.widths)


class Rounded(ScaledBox):
    """The ℓ4 norm of w / widths, which has no corners."""

    def norm(self, w):
        return jnp.sum((w / self.widths) ** 4) ** 0.25

    def steepest_direction(self, g):
        u = self.widths * jnp.cbrt(g * self.widths)
        return u / jnp.maximum(self.norm(u), 1e-30)


class Case(NamedTuple):
    build: Callable
    length: Callable
    dual: Callable


def lp(p, q, build=None, widths=1):
    return Case(
        (lambda: build(widths.reshape(SHAPE))) if build else lambda: inorm.lp_norm(p),
        lambda w: np.linalg.norm(w / widths, p),
        lambda g: np.linalg.norm(g * widths, q),
    )


def of_singular_values(p, q):
    of = lambda p: lambda w: schatten(w.reshape(SHAPE), p)
    return Case(lambda: inorm.schatten_norm(p), of(p), of(q))


def operator(inputs, outputs, scale, sizes):
    """The largest of `sizes` over the scale. SHAPE has three inputs and two outputs."""
    return Case(
        lambda: inorm.operator_norm(inputs, outputs),
        lambda w: np.max(sizes(w.reshape(SHAPE))) / scale,
        lambda g: np.sum(sizes(g.reshape(SHAPE))) * scale,
    )


def halved(case):
    """One layer with a scale of 2. Several layers are in test_layerwise.py."""
    build = lambda: inorm.layerwise_norm(case.build(), 2.0)
    return Case(build, lambda w: case.length(w) / 2, lambda g: 2 * case.dual(g))


def quadratic(build, P):
    return Case(build, lambda w: (w @ np.linalg.solve(P, w)) ** 0.5, lambda g: (g @ P @ g) ** 0.5)


CASES = {
    "l1": lp(1, np.inf),
    "l1.5": lp(1.5, 3),
    "l2": lp(2, 2),
    "l3": lp(3, 1.5),
    "linf": lp(np.inf, 1),
    "nuclear": of_singular_values(1, np.inf),
    "schatten3": of_singular_values(3, 1.5),
    "spectral": of_singular_values(np.inf, 1),
    "rms_to_rms": operator("rms", "rms", (2 / 3) ** 0.5, np.linalg.svdvals),
    "l1_to_rms": operator("l1", "rms", 2**0.5, lambda A: np.linalg.norm(A, axis=1)),
    "rms_to_linf": operator("rms", "linf", 3**-0.5, lambda A: np.linalg.norm(A, axis=0)),
    "l1_to_linf": operator("l1", "linf", 1, np.abs),
    "layerwise": halved(lp(1, np.inf)),
    "layerwise_rounded": halved(lp(4, 4 / 3, Rounded, WIDTHS)),
    "scalar": quadratic(lambda: inorm.as_preconditioner(3.0), 3 * np.eye(D)),
    "diagonal": quadratic(lambda: inorm.Diagonal(WIDTHS), np.diag(WIDTHS)),
    "dense": quadratic(lambda: inorm.Dense(MATRIX), MATRIX),
    "low_rank": quadratic(lambda: inorm.LowRank(FACTORS), np.eye(D) + FACTORS @ FACTORS.T),
    "kronecker": quadratic(
        lambda: inorm.Kronecker(MATRIX[:3, :3], MATRIX[4:, 4:]),
        np.kron(MATRIX[:3, :3], MATRIX[4:, 4:]),
    ),
    "matrix_free": quadratic(lambda: inorm.MatrixFree(lambda v: MATRIX @ v, D), MATRIX),
    "own_box": lp(np.inf, 1, Box, WIDTHS),
    "own_rounded": lp(4, 4 / 3, Rounded, WIDTHS),
}
# A case in float32 runs the solver in float64 too. No solver takes a norm without a projection.
IN_FLOAT32 = ("linf", "l3", "dense", "nuclear")
NOT_IN_FLOAT64 = (*IN_FLOAT32, "l2", "own_rounded", "layerwise_rounded", "l1_to_linf")
# In general position; with zeros and a low rank; with equal entries; with equal singular values.
POINTS = np.array([gaussian(2, D), [2, 0, -1, 0, 0, 0], [1, -1, 1, 1, -1, 1], [2, 0, 0, 2, 0, 0]])


def flat(array):
    return np.float64(array).ravel()


def test_every_norm_of_the_package_has_a_case():
    def leaves(cls):
        return {cls}.union(*map(leaves, cls.__subclasses__()))

    ours = {cls.__name__ for cls in leaves(inorm.Norm) if cls.__module__.startswith("implicit_")}
    # Bases, and the forms that another norm's methods or a solver make.
    derived = {"Norm", "Preconditioner", "KrylovPower", "_ScaledPower", "Flattened"}
    derived |= {"LargestOverLayers", "ProjectedByLayer", "LongestLine"}
    covered = {type(case.build()).__name__ for case in CASES.values()} | {"TracedLpNorm"}
    assert ours - derived <= covered


def test_a_traced_p_has_duality_and_a_steepest_direction_but_no_projection():
    @jax.jit
    def operations(p, w):
        norm = inorm.lp_norm(p)
        assert type(norm).__name__ == "TracedLpNorm"
        with pytest.raises(ValueError, match="number"):
            norm.project_to_ball(w)
        return norm.norm(w), norm.dual_norm(w), norm.steepest_direction(w)

    _, length, dual = CASES["l3"]
    assert not any(np.any(part) for part in operations(3.0, np.zeros(D)))
    for w in POINTS:
        value, dual_value, steepest = operations(3.0, w)
        np.testing.assert_allclose([value, dual_value], [length(w), dual(w)], rtol=1e-5)
        np.testing.assert_allclose([length(steepest), w @ steepest], [1, dual(w)], rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_duality_the_steepest_direction_and_the_projection(name):
    build, length, dual = CASES[name]

    @jax.jit
    def operations(norm, w, radius):
        w = w.reshape(SHAPE)
        moves = norm.steepest_direction(w), norm.project_to_ball(w, radius)
        return norm.norm(w), norm.dual_norm(w), *moves

    norm = build()
    assert not any(np.any(part) for part in operations(norm, np.zeros(D), 1.0))
    for w in POINTS:
        radius = length(w) / 3
        value, dual_value, steepest, nearest = map(flat, operations(norm, w, radius))
        np.testing.assert_allclose([*value, *dual_value], [length(w), dual(w)], rtol=1e-5)
        np.testing.assert_allclose([length(steepest), w @ steepest], [1, dual(w)], rtol=1e-5)
        np.testing.assert_allclose(length(nearest), radius, rtol=1e-5)
        if norm.euclidean_projection:  # no point of the ball lies further along w - nearest
            move = w - nearest
            np.testing.assert_allclose(move @ nearest, radius * dual(move), rtol=1e-4)
        else:  # the triangle inequality allows no nearer point
            np.testing.assert_allclose(length(w - nearest), length(w) - radius, rtol=1e-5)
        np.testing.assert_array_equal(flat(operations(norm, w, 4 * radius)[3]), np.float32(w))


@pytest.mark.parametrize(
    "name, dtype",
    [("l2", "float32"), *(pytest.param(name, "float32", marks=SLOW) for name in IN_FLOAT32)]
    + [pytest.param(name, "float64", marks=SLOW) for name in CASES if name not in NOT_IN_FLOAT64],
)
def test_a_certificate_holds_for_the_weights_that_are_returned(name, dtype):
    """Also on rows and on columns over ten decades. The duals bound the best margin."""
    build, length, dual = CASES[name]
    with in_type(dtype) as eps:
        norm, shaped = build(), lambda X: X
        if isinstance(norm, SchattenNorm | Box | LargestOverLayers):
            norm, shaped = OfLeaf(norm), lambda X: [X.reshape(-1, *SHAPE)]
        for seed in range(12):
            rng = np.random.default_rng(seed)
            X = rng.normal(size=(5, D))
            rows, columns = (rng.permutation(np.geomspace(1e-5, 1e5, size)) for size in X.shape)
            X = np.asarray([X, X * rows[:, None], X * columns][seed % 3], dtype)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", inorm.PrecisionWarning)
                found = inorm.max_margin_solution(shaped(X), Y, norm=norm)
            # Across so many decades of columns some solvers stop early, and must say so.
            assert bool(caught) == (not found.converged) and (found.converged or seed % 3 == 2)
            Z, (w,) = np.float64(X) * Y[:, None], map(flat, jax.tree.leaves(found.weights))
            margin, duals = np.min(Z @ w) / length(w), flat(found.duals)
            # The duals are rounded too, which shows where large columns cancel.
            pull, rounding = duals @ Z, 4 * eps * duals @ np.abs(Z)
            best = (dual(pull) - dual(rounding)) / duals.sum()
            assert np.all(duals >= 0)
            assert margin >= (1 - found.gap - 16 * eps) * max(best, found.margin), seed


class OfLeaf(inorm.Norm):
    """A norm of a list's only array, since X needs a pytree to give its rows a matrix's shape."""

    euclidean_projection = True

    def __init__(self, inner):
        self.inner = inner

    def norm(self, w):
        return self.inner.norm(w[0])

    def steepest_direction(self, g):
        return [self.inner.steepest_direction(g[0])]

    def project_to_ball(self, w, radius=1.0):
        return [self.inner.project_to_ball(w[0], radius)]


def test_the_gap_covers_rows_whose_bound_is_below_float32_rounding():
    rng = np.random.default_rng(118)
    X = np.float32(rng.normal(size=(10, 14)) * np.geomspace(1e-3, 1e3, 10)[:, None])
    solve = jax.jit(lambda y: inorm.max_margin_solution(X, y, norm=inorm.lp_norm(np.inf)))
    for y in np.sign(rng.normal(size=(20, 10))):
        found, Z = solve(y), np.float64(X) * y[:, None]
        w, duals = flat(found.weights), flat(found.duals)
        best = np.abs(duals @ Z).sum() / duals.sum()
        assert found.gap < 1e-4 and np.min(Z @ w) / np.abs(w).max() >= (1 - found.gap - 1e-6) * best


OPTIMIZERS = {
    "sgd": lambda: optax.sgd(0.1),
    "adam": lambda: optax.adam(optax.cosine_decay_schedule(0.02, 2000)),
    "preconditioned": lambda: inorm.pgd(0.1, MATRIX),
}


@pytest.mark.parametrize(
    "name, optimizer",
    [("own_box", "sgd"), ("own_rounded", "sgd"), ("l1", "adam"), ("linf", "preconditioned")]
    + [pytest.param(name, "adam", marks=pytest.mark.slow) for name in ("nuclear", "spectral")],
)
def test_projected_descent_ends_at_the_best_point_of_the_ball(name, optimizer):
    (build, length, dual), X, y = CASES[name], gaussian(3, 9, D), gaussian(4, 9)
    radius = length(np.linalg.lstsq(X, y)[0]) / 2
    loss = lambda w: jnp.mean((X @ w.ravel() - y) ** 2) / 2
    projected = inorm.projected(OPTIMIZERS[optimizer](), inorm.norm_ball(radius, norm=build()))
    w = flat(optax_loop(projected, loss, np.zeros(SHAPE), 2000)[0])
    g = X.T @ (X @ w - y) / len(y)
    # By convexity, no point of the ball has a loss lower by more than this.
    assert g @ w + radius * dual(g) < 1e-3 * loss(w) and length(w) < 1.0001 * radius


@pytest.mark.parametrize("p, optimizer", [(1, optax.sgd(0.1, 0.9)), (np.inf, optax.adam(0.1))])
def test_a_step_whose_projection_is_exact_is_only_projected(p, optimizer):
    loss = lambda w: jnp.mean((gaussian(3, 9, D) @ w - gaussian(4, 9)) ** 2) / 2
    project = getattr(optax.projections, f"projection_l{p:g}_ball")
    last_link = optax.stateless(lambda step, w: project(w + step, 0.2) - w)
    ours = inorm.projected(optimizer, inorm.norm_ball(0.2, norm=inorm.lp_norm(p)))
    ends = (
        optax_loop(o, loss, np.zeros(D), 12)[0] for o in (ours, optax.chain(optimizer, last_link))
    )
    assert relative_error(*ends) < 1e-5


def test_a_ball_with_corners_asks_for_a_euclidean_projection():
    def step(norm):
        optimizer, w = inorm.projected(optax.sgd(0.1), inorm.norm_ball(1, norm=norm)), jnp.ones(D)
        return optimizer.update(w, optimizer.init(w), w)[0]

    with pytest.raises(ValueError, match="has corners.*Euclidean"):
        jax.jit(functools.partial(step, ScaledBox(WIDTHS)))()
    assert np.isnan(jax.jit(step)(ScaledBox(WIDTHS))).all()
    assert np.isfinite(jax.jit(step)(Rounded(WIDTHS))).all()
