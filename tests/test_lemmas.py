"""The checkable statements of Vaswani et al. (2020), and counter-examples to the wrong ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms import theory
from tests.solutions.margin_oracle import definite, degrees, distance, oracle

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

N, D = 6, 14
_rng = np.random.default_rng(0)
X, Y, W0 = _rng.normal(size=(N, D)), _rng.normal(size=N), _rng.normal(size=D)
LABELS, P = np.sign(Y), definite(1, D)
PROJECTOR = np.linalg.pinv(X) @ X


def lift(P):
    return P @ X.T @ np.linalg.inv(X @ P @ X.T)


def safe_rate(P):
    return N / np.linalg.eigvalsh(X @ P @ X.T)[-1]


def final(optimizer, steps, problem=None):
    problem = inorm.LinearProblem(X, Y) if problem is None else problem
    return np.asarray(inorm.train(problem, optimizer, steps=steps, record=1).params)


def path(optimizer, loss, w0, steps):
    """Every iterate from step 1, by a loop that takes no shortcut."""
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry, _):
        w, state = carry
        value, grad = jax.value_and_grad(loss)(w)
        updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=loss)
        return (w + updates, state), w + updates

    w0 = jnp.asarray(w0, float)
    return np.asarray(jax.lax.scan(step, (w0, optimizer.init(w0)), length=steps)[1])


def squared(w):
    return jnp.mean((X @ w - Y) ** 2) / 2


def exponential(Z):
    return lambda w: jnp.mean(jnp.exp(-Z @ w))


def squared_hinge(Z):
    return lambda w: jnp.mean(jnp.maximum(0, 1 - Z @ w) ** 2)


def margins(Z, iterates, P):
    lengths = np.sqrt(np.sum(iterates * np.linalg.solve(P, iterates.T).T, axis=1))
    return np.min(iterates @ Z.T, axis=1) / lengths


def test_lemma_1_pgd_with_the_equivalent_preconditioner_ends_at_adagrads_solution():
    w = final(optax.adagrad(0.5), 5000)
    assert distance(w, np.linalg.pinv(X) @ Y) > 0.1
    equivalent = inorm.equivalent_preconditioner(w, X, Y)
    rate = safe_rate(np.asarray(equivalent.to_dense()))
    assert distance(final(inorm.pgd(rate, equivalent), 5000), w) < 1e-8


def test_lemma_1_as_printed_is_conditioned_by_the_units_of_y():
    ours, printed = [], []
    for unit in (1e-3, 1e3):
        w = unit * lift(P) @ Y
        nu = X.T @ Y * np.linalg.norm(w) / np.linalg.norm(X.T @ Y)
        printed.append(
            np.linalg.cond(w @ w * np.eye(D) - np.outer(w, w) + np.outer(nu, nu) / (w @ nu))
        )
        ours.append(np.linalg.cond(inorm.equivalent_preconditioner(w, X, unit * Y).to_dense()))
    assert ours[0] == pytest.approx(ours[1]) and min(printed) > 1000 * ours[0]


def test_proposition_1_a_projection_moves_between_solutions_and_keeps_predictions():
    span = inorm.data_span(X, P)
    assert distance(span.project(lift(definite(2, D)) @ Y), lift(P) @ Y) < 1e-10
    assert distance(X @ span.project(W0), X @ W0) < 1e-10


def test_lemma_2_every_separator_has_the_largest_margin_in_some_norm():
    w = final(optax.adam(0.1), 200, inorm.LinearProblem(X, LABELS, "exponential"))
    assert degrees(w, oracle(X, LABELS)) > 5
    assert (
        degrees(w, oracle(X, LABELS, inorm.margin_preconditioner(w, X, LABELS).to_dense())) < 1e-6
    )


def test_lemma_2_fails_with_negative_weights_on_the_support_vectors():
    Z, w, ones = np.array([[1.0, 1.0], [1.0, -1.0]]), np.array([1.0, 0.0]), np.ones(2)
    nu = Z.T @ np.array([2.0, -1.0])
    printed = np.linalg.inv(np.eye(2) - np.outer(w, w) + np.outer(nu, nu))
    assert w @ nu == 1
    found = inorm.max_margin_solution(Z, ones, printed).weights
    assert degrees(found, w) == pytest.approx(15.9, abs=0.05)
    assert degrees(oracle(Z, ones, inorm.margin_preconditioner(w, Z, ones).to_dense()), w) < 1e-6


def test_lemma_3_bounds_the_rademacher_complexity():
    signs = 1 - 2 * (np.arange(2**N)[:, None] >> np.arange(N) & 1)
    sums = signs @ X
    exact = 2 * 1.5 / N * np.mean(np.sqrt(np.sum(sums @ P * sums, axis=1)))
    assert exact <= theory.rademacher_bound(X, 1.5, P) <= 1.1 * exact


def test_lemma_3_the_inverse_covariance_is_best_only_at_a_fixed_determinant():
    rows = X.T
    best = np.linalg.inv(rows.T @ rows)
    bound = theory.rademacher_bound(rows, 1.0, best)
    for seed in range(10):
        other = best + 0.01 * definite(seed, N)
        other *= (np.linalg.det(best) / np.linalg.det(other)) ** (1 / N)
        assert theory.rademacher_bound(rows, 1.0, other) > bound
    assert theory.rademacher_bound(rows, 1.0, best / 2) < bound


def test_lemma_3_with_more_features_than_rows_only_fits_the_labels():
    optimizer = inorm.pgd(0.5, inorm.inverse_covariance(X, pseudo=True))
    iterates = path(optimizer, exponential(X * LABELS[:, None]), np.zeros(D), 50)
    assert max(degrees(w, np.linalg.pinv(X) @ LABELS) for w in iterates) < 1e-8


def test_equation_2_holds_with_the_ball_in_the_inverse_norm_only():
    Z, metric = np.array([[1.0, 0.2], [0.3, 1.0]]), np.array([[9.0, 0.0], [0.0, 1.0]])
    w = inorm.max_margin_solution(Z, np.ones(2), metric).weights
    turns = np.linspace(0, np.pi, 100_000)
    directions = np.c_[np.cos(turns), np.sin(turns)]
    assert degrees(directions[np.argmax(margins(Z, directions, metric))], w) < 0.01
    assert degrees(directions[np.argmax(margins(Z, directions, np.linalg.inv(metric)))], w) > 10


@pytest.mark.parametrize("warm", [False, True])
def test_lemma_4_the_margin_of_pgd_rises_at_the_corrected_rate(warm):
    Z, metric = np.array([[1.0, 0.3], [1.0, -0.2], [1.1, 0.1]]), np.array([[2.0, 0.5], [0.5, 1.0]])
    w0, steps = np.array([0.5, 0.3]) * warm, np.arange(1, 20_001)
    rate = 1 / (np.max(np.sum(Z @ metric * Z, axis=1)) * np.mean(np.exp(-Z @ w0)))
    measured = margins(Z, path(inorm.pgd(rate, metric), exponential(Z), w0, len(steps)), metric)
    bound = np.asarray(theory.exponential_margin_rate(Z, np.ones(3), rate, steps, metric, w0=w0))
    assert np.all(measured >= bound) and bound[-1] > 0.7 * measured[-1]


def test_lemma_4_as_printed_fails_on_unbalanced_copies():
    Z, rate, k = np.array([[0.8, 0.6]] * 999 + [[0.8, -0.6]]), 0.99, 1000
    measured = margins(Z, path(inorm.pgd(rate), exponential(Z), np.zeros(2), k + 1), np.eye(2))[-1]
    printed = 0.8 - rate / np.log(rate * 0.8**2 * (k + 1))
    assert (round(measured, 3), round(printed, 3)) == (0.304, 0.647)
    assert theory.exponential_margin_rate(Z, np.ones(1000), rate, k + 1) <= measured


@pytest.mark.parametrize("method", [inorm.armijo_pgd, inorm.normalized_pgd])
def test_lemma_4_other_step_sizes_tend_to_the_same_direction(method):
    problem = inorm.LinearProblem(X, LABELS, "exponential")
    rate = 1e100 if method is inorm.armijo_pgd else 0.05
    assert degrees(oracle(X, LABELS), oracle(X, LABELS, P)) > 20
    assert degrees(final(method(rate, P), 2000, problem), oracle(X, LABELS, P)) < 2


def test_lemma_5_projected_pgd_is_pgd_with_the_projected_preconditioner():
    loss, start = exponential(X * LABELS[:, None]), np.zeros(D)
    iterates = path(inorm.projected_pgd(0.1, P, inorm.data_span(X)), loss, start, 100)
    assert (
        distance(iterates, path(inorm.pgd(0.1, PROJECTOR @ P @ PROJECTOR), loss, start, 100))
        < 1e-10
    )
    assert distance(iterates, path(inorm.pgd(0.1, P), loss, start, 100) @ PROJECTOR) < 1e-10


def test_projected_pgd_tends_to_the_projected_margin_and_only_a_switch_changes_that():
    Z, ones = np.array([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]), np.ones(2)
    metric = np.array([[1.0, 2.0, 1.0], [2.0, 6.0, 0.0], [1.0, 0.0, 5.0]])
    limit, euclidean = oracle(Z, ones, metric) * [1, 1, 0], oracle(Z, ones)
    assert degrees(limit, euclidean) > 10
    problem = inorm.LinearProblem(Z, ones, "exponential")
    first = inorm.projected(inorm.normalized_pgd(0.1, metric), inorm.data_span(Z))
    assert degrees(final(first, 3000, problem), limit) < 0.5
    switched = inorm.switch(first, inorm.normalized_pgd(0.1), 500)
    assert degrees(final(switched, 3000, problem), euclidean) < 0.5


@pytest.mark.parametrize("accelerated", [False, True])
def test_proposition_2_gd_in_a_ball_reaches_the_margin_at_the_stated_rate(accelerated):
    Z, best = X * LABELS[:, None], oracle(X, LABELS, P)
    radius, steps = np.sqrt(best @ np.linalg.solve(P, best)), np.arange(1, 3001)
    rate, ball = safe_rate(P) / 2, inorm.norm_ball(radius, P)
    optimizer = inorm.projected(inorm.pgd(rate, P), ball)
    if accelerated:
        optimizer = inorm.accelerated_pgd(rate, P, ball)
    measured = margins(Z, path(optimizer, squared_hinge(Z), np.zeros(D), len(steps)), P)
    bound = np.asarray(
        theory.squared_hinge_margin_rate(X, LABELS, steps, P, accelerated=accelerated)
    )
    assert np.all(measured >= bound) and bound[-1] * radius > (0.99 if accelerated else 0.8)


def test_scaling_onto_the_ball_stalls_adam_unless_the_normal_component_is_removed():
    z = np.array([[2.0, 1.0]])
    radius = 1 / np.linalg.norm(z)

    def rescale(updates, state, w):
        return optax.projections.projection_l2_ball(w + updates, radius) - w, state

    scaled = optax.chain(optax.adam(1e-3), optax.GradientTransformation(lambda _: (), rescale))
    projected = inorm.projected(optax.adam(1e-3), inorm.norm_ball(radius))
    stalled, reached = (
        path(o, squared_hinge(z), np.zeros(2), 20_000)[-1] for o in (scaled, projected)
    )
    assert degrees(stalled, z[0]) == pytest.approx(18.43, abs=0.01)
    assert degrees(reached, z[0]) < 3


def test_appendix_d_example_1_gd_on_the_squared_hinge_keeps_a_trace_of_its_start():
    problem = inorm.LinearProblem([[1.0, 0.0], [0.6, 0.8]], [1, 1], "squared_hinge", w0=[0.0, 2.0])
    np.testing.assert_allclose(final(inorm.pgd(0.5), 200, problem), [1, 2])  # the best is (1, 0.5)


def test_appendix_d_example_2_does_reach_the_maximum_margin():
    Z = np.array([[1.0, 0.0], [0.28, 0.96]])
    w = final(inorm.pgd(0.25), 500, inorm.LinearProblem(Z, [1, 1], "squared_hinge"))
    assert distance(w, oracle(Z, np.ones(2))) < 1e-10


def test_gd_from_zero_can_miss_the_maximum_margin_of_the_squared_hinge():
    Z = np.array([[1.0, 0.0], [2.0, 2.0]])  # with two rows, the mean loss is half the sum
    w = final(inorm.pgd(0.1), 500, inorm.LinearProblem(Z, [1, 1], "squared_hinge"))
    np.testing.assert_allclose(w, [1, 0.2])
    np.testing.assert_allclose(inorm.max_margin_solution(Z, [1, 1]).weights, [1, 0], atol=1e-12)


def test_lemma_6_gives_every_iterate_of_pgd():
    rate = safe_rate(P)
    iterates = path(inorm.pgd(rate, P), squared, W0, 30)
    remaining = np.linalg.matrix_power(np.eye(N) - rate * X @ P @ X.T / N, 30)
    assert distance(iterates[-1], W0 + lift(P) @ (np.eye(N) - remaining) @ (Y - X @ W0)) < 1e-10
    assert distance(inorm.pgd_iterate(X, Y, rate, np.arange(1, 31), P, w0=W0), iterates) < 1e-10


def test_lemma_6_holds_up_to_twice_the_printed_step_size_and_no_further():
    assert distance(final(inorm.pgd(1.98 * safe_rate(P), P), 5000), lift(P) @ Y) < 1e-10
    assert distance(final(inorm.pgd(2.02 * safe_rate(P), P), 5000), lift(P) @ Y) > 1e10


def test_lemma_7_the_solution_is_the_one_interpolant_in_the_transformed_span():
    w = final(inorm.pgd(safe_rate(P), P), 5000)
    assert distance(X @ w, Y) < 1e-10
    assert np.linalg.matrix_rank(np.c_[P @ X.T, w], tol=1e-9) == np.linalg.matrix_rank(X @ P @ X.T)


def test_lemma_8_the_solution_is_the_interpolant_nearest_the_start():
    w = final(inorm.pgd(safe_rate(P), P), 5000, inorm.LinearProblem(X, Y, w0=W0))
    conditions = np.block([[np.linalg.inv(P), X.T], [X, np.zeros((N, N))]])
    assert distance(w, np.linalg.solve(conditions, np.r_[np.linalg.solve(P, W0), Y])[:D]) < 1e-10


def assert_stays_in_the_span_and_ends_at_the_minimum_norm(optimizer):
    iterates = path(optimizer, squared, np.zeros(D), 500)
    assert distance(iterates @ PROJECTOR, iterates) < 1e-8
    assert distance(iterates[-1], np.linalg.pinv(X) @ Y) < 1e-8


def test_lemma_9_damped_newton_finds_the_minimum_norm():
    assert_stays_in_the_span_and_ends_at_the_minimum_norm(inorm.newton(1.0, damping=0.1))


def test_lemma_10_full_matrix_adagrad_finds_the_minimum_norm_and_diagonal_adagrad_does_not():
    assert_stays_in_the_span_and_ends_at_the_minimum_norm(inorm.full_matrix_adagrad(0.5, eps=1e-2))
    w = final(optax.adagrad(0.5), 5000)
    assert distance(X @ w, Y) < 1e-8 and distance(PROJECTOR @ w, w) > 0.1


@pytest.mark.parametrize(
    ("optimizer", "kept"),
    [
        (optax.adagrad(0.1), True),
        (optax.adamw(0.01, weight_decay=0.1), True),
        (optax.contrib.cocob(), False),
        (optax.lamb(0.05), False),
        (optax.chain(optax.add_decayed_weights(0.5), optax.adam(0.01)), False),
    ],
    ids=["adagrad", "adamw", "cocob", "lamb", "adam with l2"],
)
def test_projecting_every_step_keeps_the_predictions_of_some_optimizers_only(optimizer, kept):
    plain = path(optimizer, squared, np.zeros(D), 100)
    projected = path(inorm.projected(optimizer, inorm.data_span(X)), squared, np.zeros(D), 100)
    change = distance(projected @ X.T, plain @ X.T)
    assert change < 1e-8 if kept else change > 1e-3


def test_lemma_11_is_an_equality():
    covariance, rng = definite(3, D), np.random.default_rng(4)
    noisy = X @ W0[:, None] + 2 * rng.normal(size=(N, 20_000))
    errors = np.asarray(inorm.min_norm_solution(X, noisy, P)) - W0[:, None]
    risks = np.sum(errors * (covariance @ errors), axis=0)
    predicted = theory.excess_risk(X, P, covariance=covariance, teacher=W0, noise_variance=4.0)
    assert abs(risks.mean() - predicted.total) < 4 * risks.std() / np.sqrt(len(risks))


def test_lemma_12_the_covariance_helps_only_under_noise():
    covariance = definite(3, D)

    def gain(noise_variance):
        known = {"covariance": covariance, "prior": 1.0, "noise_variance": noise_variance}
        best = theory.optimal_preconditioner(X, **known)
        return theory.excess_risk(X, **known).total - theory.excess_risk(X, best, **known).total

    assert abs(gain(0.0)) < 1e-10 and gain(10.0) > 0.1


def test_lemma_12s_equation_43_is_indefinite():
    outside = np.linalg.svd(X)[2][N:]
    coupling = X.T @ np.random.default_rng(5).normal(size=(N, D - N)) @ outside
    with pytest.raises(ValueError, match="indefinite"):
        inorm.as_preconditioner(X.T @ X + coupling + coupling.T)
