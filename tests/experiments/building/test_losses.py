import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import implicit_norms as inorm
from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.building.problem import problem_factory
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.sweeping import sweep_config
from implicit_norms.losses.named import LOSSES
from tests.experiments.configs import edited, with_network

SOFTMAX, SGD = ("seeds = 2", 'seeds = 1\nloss = "softmax"'), 'kind = "sgd"'


def problem_of(text):
    return jax.jit(problem_factory(parse_config(text, "name")))(jax.random.key(0))


@pytest.mark.slow
def test_linear_softmax_equals_the_loop():
    text = edited(*SOFTMAX, "steps = 20", 'steps = 20\nmetrics = ["test_loss", "test_accuracy"]')
    found = sweep_config(parse_config(text, "name")).sel(learning_rate=0.01, step=20).squeeze()
    problem = problem_of(text)
    X, Y, W = np.float64(problem.X), np.float64(problem.y), np.zeros((13, 3))
    for _ in range(20):
        W -= 0.01 * X.T @ (softmax(X @ W, 1) - Y) / 12
    logits, labels = np.float64(problem.test.X) @ W, np.argmax(problem.test.y, 1)
    loss = -log_softmax(logits, 1)[np.arange(len(labels)), labels].mean()
    np.testing.assert_allclose(found["test_loss"], loss, rtol=1e-5)
    np.testing.assert_allclose(found["test_accuracy"], np.mean(logits.argmax(1) == labels), 1e-6)


@pytest.mark.parametrize("kind", ["network", "empirical_ntk"])
def test_there_is_an_output_for_each_class(kind):
    chosen = ('"wine"', '"digits"\nclasses = [7, 1, 4, 9]')
    config = parse_config(with_network(kind, "hidden = [2]", *SOFTMAX, *chosen), "name")
    problem = jax.eval_shape(problem_factory(config), jax.random.key(0))
    assert jax.eval_shape(lambda p: p.predict(p.w0, p.X), problem).shape == (12, 4)


@pytest.mark.parametrize(
    "text, message",
    [
        (
            edited(*SOFTMAX, SGD, f'{SGD}\n[[optimizers]]\nkind = "solution"'),
            "needs the squared loss or one of two classes",
        ),
        (
            edited(*SOFTMAX, SGD, SGD + '\nproject = ["ball"]\nradius = "max_margin"'),
            "give a number",
        ),
        (
            with_network("empirical_ntk", "", *SOFTMAX).replace("[net", "offset = true\n[net"),
            "offset",
        ),
    ],
)
def test_what_has_no_meaning_under_softmax_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(text, "name")


def test_a_listed_loss_can_be_named_and_keeps_its_targets(monkeypatch):
    class Absolute(inorm.Loss):
        def value(self, predictions, targets):
            return jnp.abs(predictions - targets)

    monkeypatch.setitem(LOSSES, "absolute", Absolute())
    problem = problem_of(
        """
        data = { source = "points", inputs = [[1], [2]], targets = [3, -4], train = 2 }
        training = { steps = 1, loss = "absolute" }
        optimizers = [{ kind = "sgd", learning_rate = 1 }]"""
    )
    assert problem.train_loss(problem.w0) == 3.5
