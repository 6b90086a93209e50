"""Natural gradient by the kernel, its line search, and stopping at a training loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.building.networks import Architecture, KernelFisher, build_network
from implicit_norms.experiments.building.problem import problem_factory
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.sweeping import sweep_config

NETWORK = """
features.kind = "network"
network = { hidden = [3], activation = "erf" }
data = { source = "gaussian", dimension = 2, train = 4, unlabeled = 6, test = 3 }
training = { steps = 5, seeds = 1, metrics = ["test_loss"] }
[[optimizers]]
kind = "natural_gradient"
fisher = "unlabeled"
damping = 0.1
learning_rate = 0.1
refresh = 2
by_kernel = true
"""


@pytest.mark.parametrize("power, bias", [(1.0, 0.3), (0.5, 0.0)])
def test_powers_against_the_dense_matrix(power, bias):
    network = Architecture(hidden=[4, 3], activation="erf", weight_std=1.5, bias_std=bias)
    init, apply, _ = build_network(network)
    rng = np.random.default_rng(0)
    inputs = jnp.asarray(rng.normal(size=(7, 5))[[*range(7), 0]], jnp.float32)
    params = init(jax.random.key(0), inputs.shape)[1]
    flat, restore = ravel_pytree(params)
    J = np.float64(jax.jit(jax.jacrev(lambda w: apply(restore(w), inputs).ravel()))(flat))
    values, vectors = np.linalg.eigh(J.T @ J / 8 + 0.01 * np.eye(len(flat)))
    vector = rng.normal(size=len(flat)).astype(np.float32)
    fisher = KernelFisher(network, inputs, 0.01, power)
    found = jax.jit(lambda v: fisher.apply(fisher.factorise(params), restore(v)))(vector)
    expected = vectors * values**-power @ vectors.T @ vector
    assert np.linalg.norm(ravel_pytree(found)[0] - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.slow
def test_the_kernel_gives_the_steps_of_natural_gradient():
    by_kernel, by_jacobian = (
        sweep_config(parse_config(text, "name"))["test_loss"].values.ravel()
        for text in (NETWORK, NETWORK.replace("true", "false"))
    )
    assert abs(by_kernel[-1] / by_kernel[0] - 1) > 0.05
    np.testing.assert_allclose(by_kernel, by_jacobian, rtol=1e-4)


def test_a_line_search_takes_the_longest_halved_step_that_does_not_overshoot():
    text = """
        data = { source = "points", inputs = [[2]], targets = [1], train = 1 }
        training = { steps = 1, seeds = 1, metrics = ["norm"] }
        [[optimizers]]
        kind = "natural_gradient"
        fisher = "training"
        damping = 1
        learning_rate = [0.3, 16]
        line_search = true"""
    # The direction is 2 / (4 + 1), and a step of 1.25 would reach the minimum.
    found = sweep_config(parse_config(text, "name"))["norm"].isel(step=-1)
    np.testing.assert_allclose(found.values.ravel(), [0.3 * 0.4, 0.4], rtol=1e-5)


def test_a_run_stays_where_it_first_reaches_the_loss_or_counts_as_diverged():
    text = """
        data = { source = "points", inputs = [[1]], targets = [1], train = 1 }
        training = { steps = 20, seeds = 1, metrics = ["norm"], stop_at_loss = 0.01 }
        optimizers = [{ kind = "sgd", learning_rate = [0.01, 0.2, 0.5] }]"""
    # The loss is (1 - rate) ** (2 steps) / 2, which passes 0.01 after 195, 9 and 3 steps.
    result = sweep_config(parse_config(text, "name")).isel(step=-1).squeeze()
    np.testing.assert_allclose(result["norm"], [1 - 0.99**20, 1 - 0.8**9, 1 - 0.5**3], rtol=1e-5)
    assert result["diverged"].values.tolist() == [True, False, False]


@pytest.mark.slow
def test_a_damped_fisher_teacher_has_the_stated_prior():
    text = """
        features.kind = "network"
        network.bias_std = 0
        training.steps = 1
        optimizers = [{ kind = "sgd", learning_rate = 1 }]
        [data]
        source = "points"
        inputs = [[4, 0], [0, 2]]
        targets = [0, 0]
        train = 2
        teacher = "fisher"
        teacher_damping = 1
        teacher_distance = 0.5
        alignment = [-2, 0]"""
    make = problem_factory(parse_config(text, "name"))
    problems = [make(jax.random.key(0), alignment=r) for r in (-2.0, 0.0)]
    hard, plain = (p.y.ravel() - p.predict(p.w0, p.X).ravel() for p in problems)
    np.testing.assert_allclose(np.mean(hard**2), 0.5**2, rtol=1e-5)
    # F = diag(4, 1), so the same draw is divided by 5 and by 2.
    np.testing.assert_allclose(hard[0] / hard[1], 2 / 5 * plain[0] / plain[1], rtol=1e-4)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"network"', '"empirical_ntk"', "by_kernel: needs the squared loss"),
        ("steps = 5", 'steps = 5, loss = "logistic"', "by_kernel: needs the squared loss"),
        ("steps = 5", "steps = 5, stop_at_loss = 1, batch_size = 2", "needs full batches"),
    ],
)
def test_mistakes(old, new, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(NETWORK.replace(old, new), "name")
