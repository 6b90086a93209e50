"""A user's own `Norm` and `Preconditioner`, written with public names alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

import implicit_norms as inorm
from implicit_norms import theory
from tests.oracles import dense_power, descend, gaussian, optax_loop, projector, relative_error

D = 6
X, Y, V = gaussian(0, 3, D), gaussian(1, 3), gaussian(2, D)
MATRIX = scipy.linalg.circulant([3.0, -1, 0, 0, 0, -1])


class Smoothing(inorm.Preconditioner):
    static_fields = ("shifts",)

    def __init__(self, size, centre):
        super().__init__(size)
        self.centre, self.shifts = jnp.asarray(centre), (1, -1)

    def matmul(self, matrix):
        return self.centre * matrix - sum(jnp.roll(matrix, s, axis=0) for s in self.shifts)


class Weighted(inorm.Norm):
    """The ℓ4 norm of w / widths."""

    static_fields = ("label",)

    def __init__(self, widths):
        self.widths, self.label = jnp.asarray(widths), "not an array"

    def norm(self, w):
        return jnp.sum((w / self.widths) ** 4) ** 0.25

    def steepest_direction(self, g):
        u = self.widths * jnp.cbrt(g * self.widths)
        return u / self.norm(u)


@pytest.mark.slow
def test_a_preconditioner_needs_only_its_product():
    P, inverse = Smoothing(D, 3.0), np.linalg.inv(MATRIX)
    assert isinstance(P, inorm.Norm)
    assert relative_error(jax.jit(lambda P: P.solve(V))(P), inverse @ V) < 1e-5
    assert relative_error(P.sqrt().apply(V), dense_power(MATRIX, 0.5) @ V) < 1e-5
    assert relative_error(P.norm(V), np.sqrt(V @ inverse @ V)) < 1e-5
    assert relative_error(P.dual_norm(V), np.sqrt(V @ MATRIX @ V)) < 1e-5
    assert relative_error(P.steepest_direction(V), MATRIX @ V / np.sqrt(V @ MATRIX @ V)) < 1e-5
    assert relative_error(P.project_to_ball(V, 0.1), 0.1 * V / np.sqrt(V @ inverse @ V)) < 1e-5
    assert relative_error(inorm.data_span(X, P).project(V), projector(X, MATRIX) @ V) < 1e-5


def test_a_users_preconditioner_trains_solves_and_has_a_risk():
    P = Smoothing(D, 3.0)
    trained = inorm.train(inorm.LinearProblem(X, Y), inorm.pgd(0.02, P), steps=9).params
    assert relative_error(trained, descend(X, Y, 0.02, 9, P=MATRIX)[-1]) < 1e-5
    A = MATRIX @ X.T @ np.linalg.inv(X @ MATRIX @ X.T)
    assert relative_error(inorm.min_norm_solution(X, Y, P), A @ Y) < 1e-5
    risk = theory.excess_risk(X, P, covariance=1.0, prior=1.0, noise_variance=1.0)
    assert relative_error(risk.variance, np.sum(A**2)) < 1e-5


def test_a_norm_needs_only_its_value_and_its_steepest_direction():
    widths = np.linspace(0.5, 2, D)
    norm = Weighted(widths)
    dual = jax.jit(lambda norm: norm.dual_norm(V))(norm)
    assert relative_error(dual, np.linalg.norm(V * widths, 4 / 3)) < 1e-5
    ball = inorm.norm_ball(0.5, norm=norm)
    assert ball.preconditioner is None and ball.norm is norm
    assert relative_error(ball.project(V), 0.5 * V / np.linalg.norm(V / widths, 4)) < 1e-5
    # Over the ball, a linear loss is least at minus the steepest direction, where descent stays.
    optimizer, best = inorm.projected(optax.sgd(0.1), ball), -0.5 * norm.steepest_direction(V)
    w, _ = optax_loop(optimizer, lambda w: jnp.vdot(w, V), best, 5)
    assert relative_error(w, best) < 1e-5
    with pytest.raises(ValueError, match="would leave the span"):
        inorm.projected(optax.sgd(0.1), inorm.data_span(X), ball)
    with pytest.raises(TypeError, match="not quadratic"):
        inorm.pgd(0.1, norm)
    with pytest.raises(ValueError, match="not both"):
        inorm.norm_ball(1.0, widths, norm=norm)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_derivatives_of_a_solve_keep_their_scale(scale):
    P, expected = inorm.MatrixFree(lambda v: MATRIX @ v, D), np.linalg.solve(MATRIX, V)
    reverse = jax.grad(lambda b: scale * P.solve(b) @ V)(jnp.ones(D))
    forward = jax.jvp(P.solve, (jnp.ones(D),), (jnp.asarray(scale * V),))[1]
    assert relative_error(np.array([reverse, forward]) / scale, [expected, expected]) < 1e-5
