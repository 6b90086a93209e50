import jax
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.experiments.building.assembly import optimizer_factory
from implicit_norms.experiments.building.optimizers import KINDS
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.sweeping import sweep_config
from tests.experiments.configs import edited, with_network

RNG = np.random.default_rng(0)
X, UNLABELED = RNG.normal(size=(3, 6)), RNG.normal(size=(9, 6))
PROBLEM = inorm.LinearProblem(X, [1, -1, 1], "squared_hinge", unlabeled=UNLABELED)
P = np.linalg.inv(UNLABELED.T @ UNLABELED / 9 + 0.5 * np.eye(6))
FROM_UNLABELED = 'preconditioner = "unlabeled"\ndamping = 0.5'
span = lambda: inorm.data_span(X)


def factored_descent(rate, scale):
    def update(gradient, factors, w):
        weights, pull_back = jax.vjp(lambda uv: uv[0] ** 2 - uv[1] ** 2, factors)
        factors = factors - rate * pull_back(gradient)[0]
        return factors[0] ** 2 - factors[1] ** 2 - weights, factors

    return optax.GradientTransformation(lambda w: jax.numpy.full((2, *w.shape), scale), update)


# The keys of each kind, beside the call that they stand for.
CASES = {
    "sgd": ("momentum = 0.5\nnesterov = true", lambda: optax.sgd(0.1, 0.5, True)),
    "pgd": (
        'preconditioner = "training"\ndamping = 1\npower = 2',
        lambda: inorm.pgd(0.1, np.linalg.matrix_power(X.T @ X / 3 + np.eye(6), -2)),
    ),
    "projected_pgd": (FROM_UNLABELED, lambda: inorm.projected_pgd(0.1, P, span())),
    "accelerated_pgd": (
        FROM_UNLABELED + '\nproject = ["ball"]\nradius = 0.2',
        lambda: inorm.accelerated_pgd(0.1, P, inorm.norm_ball(0.2, P)),
    ),
    "normalized_pgd": (FROM_UNLABELED, lambda: inorm.normalized_pgd(0.1, P)),
    "steepest_descent": (
        'norm = "schatten3"\nmomentum = 0.5',
        lambda: inorm.steepest_descent(0.1, inorm.schatten_norm(3), momentum=0.5),
    ),
    "mirror_descent": (
        'potential = "diagonal_network"\ninitial_scale = 2\nnormalize = true',
        lambda: inorm.mirror_descent(0.1, inorm.potentials.hyperbolic(8.0), normalize=True),
    ),
    "diagonal_network": ("initial_scale = 0.3", lambda: factored_descent(0.1, 0.3)),
    "armijo_pgd": ("", lambda: inorm.armijo_pgd(0.1)),
    "natural_gradient": ('fisher = "unlabeled"\ndamping = 0.5', lambda: inorm.pgd(0.1, P)),
    "newton": ("damping = 2", lambda: inorm.newton(0.1, damping=2.0)),
    "full_matrix_adagrad": ("eps = 0.1", lambda: inorm.full_matrix_adagrad(0.1, eps=0.1)),
    "full_matrix_adam": (
        "b1 = 0.5\nb2 = 0.6\neps = 0.1",
        lambda: inorm.full_matrix_adam(0.1, b1=0.5, b2=0.6, eps=0.1),
    ),
    "shampoo": (
        'graft = "sgd"\nb1 = 0.5\nrefresh = 3\nmax_size = 4',
        lambda: inorm.shampoo(0.1, graft="sgd", b1=0.5, refresh=3, max_size=4),
    ),
    "soap": ("b2 = 0.6\nweight_decay = 0.5", lambda: inorm.soap(0.1, b2=0.6, weight_decay=0.5)),
    "adagrad": (
        "switch_at = 2\nswitch_learning_rate = 0.01\nswitch_projects = true",
        lambda: inorm.switch_to_gd(optax.adagrad(0.1, 0.0, 1e-20), 0.01, 2, project=span()),
    ),
    "adam": (
        'b1 = 0.5\nproject = ["span", "ball"]\nradius = "max_margin"',
        lambda: inorm.projected(
            optax.adam(0.1, 0.5),
            span(),
            inorm.norm_ball(optax.tree.norm(inorm.max_margin_solution(X, PROBLEM.y).weights)),
        ),
    ),
    "cocob": ("", optax.contrib.cocob),
    "solution": (
        FROM_UNLABELED,
        lambda: optax.stateless(
            lambda _, w: inorm.max_margin_solution(X, PROBLEM.y, P).weights - w
        ),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_the_call_that_it_stands_for(kind):
    keys, expected = CASES[kind]
    rate = "" if kind in ("cocob", "solution") else "learning_rate = 0.1"
    text = edited(
        "[[figures]]", f'[[optimizers]]\nname = "it"\nkind = "{kind}"\n{rate}\n{keys}\n[[figures]]'
    )
    factory = optimizer_factory(parse_config(text, "name").optimizers["it"])
    end = lambda optimizer: inorm.train(PROBLEM, optimizer, steps=8, record=[]).params
    found, wanted = jax.jit(lambda: (end(factory(PROBLEM)), end(expected())))()
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.slow
def test_a_network_is_kept_in_a_span_and_a_ball_around_its_start():
    keys = 'kind = "adam"\nproject = ["span", "ball"]\nradius = 0.05'
    metrics = 'seeds = 1\nmetrics = ["test_loss", "parameter_distance", "function_distance"]'
    text = with_network("network", "hidden = [4]", 'kind = "sgd"', keys, "seeds = 2", metrics)
    result = sweep_config(parse_config(text, "name"))
    np.testing.assert_allclose(result["parameter_distance"].isel(step=-1), 0.05, rtol=1e-4)
    assert (result["function_distance"].isel(step=0) < 1e-6).all()
    assert (result["function_distance"].isel(step=-1) > 1e-3).all()


def test_a_schedule_free_optimizer_is_measured_at_its_evaluation_point():
    text = """
        data = { source = "points", inputs = [[1]], targets = [1], train = 1 }
        training = { steps = 3, seeds = 1, metrics = ["norm"] }
        optimizers = [{ kind = "schedule_free_sgd", learning_rate = 0.5, b1 = 0.5 }]"""
    fast, iterates = 0.0, []
    for _ in range(3):
        fast -= 0.5 * ((fast + np.mean(iterates or [0])) / 2 - 1)
        iterates.append(fast)
    found = sweep_config(parse_config(text, "name"))["norm"].isel(step=-1)
    np.testing.assert_allclose(found.item(), np.mean(iterates), rtol=1e-5)
