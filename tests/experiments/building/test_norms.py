"""Norms and potentials in configs, against closed forms on one equation."""

import numpy as np
import pytest

from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.figures import render_figures
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.report import summarize
from implicit_norms.experiments.sweeping import sweep_config

ROW = np.array([1.0, 2.0])


def config(optimizer, training='metrics = ["norm"]', steps=1, more=""):
    text = f"""
        data = {{ source = "points", inputs = [[1, 2]], targets = [5], train = 1 }}
        training = {{ steps = {steps}, seeds = 1, {training} }}
        optimizers = [{{ {optimizer} }}]
        {more}"""
    return parse_config(text, "name")


def final(*arguments, **keywords):
    return sweep_config(config(*arguments, **keywords)).isel(step=-1).squeeze()


STEEPEST = 'kind = "steepest_descent", learning_rate = 1, '
MIRROR = 'kind = "mirror_descent", learning_rate = 0.1, '


# The first gradient is -5 ROW from zero, and -2 ROW from ones.
@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "optimizer, start, weights",
    [
        (STEEPEST + 'norm = "l3"', 0, ROW**0.5 / np.linalg.norm(ROW**0.5, 3)),
        (STEEPEST + 'norm = "linf", project = ["ball"], radius = 0.5', 1, [1.5, 1.5]),
        (
            STEEPEST + 'norm = "linf", project = ["ball"], radius = 1, ball_norm = "l1"',
            0,
            [0.5] * 2,
        ),
        (STEEPEST + 'norm = "rms_to_rms"', 0, ROW / np.mean(ROW**2) ** 0.5),
        (MIRROR + 'potential = "power", p = 3', 0, (0.5 * ROW) ** 0.5),
        (MIRROR + 'potential = "hyperbolic", beta = 2', 0, 2 * np.sinh(0.5 * ROW)),
        (MIRROR + 'potential = "entropy"', 1, np.exp(0.2 * ROW)),
        (
            'kind = "diagonal_network", learning_rate = 0.1, initial_scale = 0.5',
            0,
            0.25 * ((1 + ROW) ** 2 - (1 - ROW) ** 2),
        ),
    ],
)
def test_the_first_step(optimizer, start, weights):
    found = final(optimizer, f'metrics = ["norm"], start = {start}')
    np.testing.assert_allclose(found["train_loss"], (ROW @ weights - 5) ** 2 / 2, rtol=1e-4)
    np.testing.assert_allclose(found["norm"], np.linalg.norm(weights), rtol=1e-4)


@pytest.mark.slow
def test_mirror_descent_ends_at_its_own_solution_from_its_own_start():
    training = 'metrics = ["solution_distance", "norm"], start = 1'
    found = final(MIRROR + 'potential = "entropy"', training, steps=200)
    t = (41**0.5 - 1) / 4  # w = (t, t²) with t + 2t² = 5
    np.testing.assert_allclose(found["norm"], np.hypot(t, t**2), rtol=1e-4)
    assert found["solution_distance"] < 1e-4


@pytest.mark.slow
def test_shares_of_the_optimum_and_their_figure():
    names = '["l1_optimality", "l1_5_optimality", "train_loss"]'
    checked = config(
        'kind = "sgd", learning_rate = [0.02, 0.2]',
        f'metrics = {names}, select_by = "l1_optimality"',
        more=f'figures = [{{ kind = "profile", metric = {names} }}]',
    )
    result = sweep_config(checked)
    found = result.sel(learning_rate=0.2, step=1).squeeze()
    # GD ends at ROW, and the least norm is 5 over the dual norm of ROW.
    for name, p, q in (("l1_optimality", 1, np.inf), ("l1_5_optimality", 1.5, 3)):
        share = 5 / np.linalg.norm(ROW, q) / np.linalg.norm(ROW, p)
        np.testing.assert_allclose(found[name], share, rtol=1e-3)
    assert summarize(checked, result).rows[0][:3] == ["sgd", "0.2", "0.833"]
    assert list(render_figures(checked, result)) == ["profile.png"]


@pytest.mark.parametrize(
    "optimizer, training, message",
    [
        (STEEPEST + 'norm = "l0.5"', "start = 0", r'norm: .*"l0.5"'),
        (STEEPEST + 'norm = "spectrl"', "start = 0", 'nearest is "spectral"'),
        (STEEPEST + 'norm = "l1"', 'metrics = ["l1.5_optimality"]', 'nearest is "l1_5_optimality"'),
        (STEEPEST + 'norm = "l1", ball_norm = "l2"', "start = 0", "ball_norm: has no effect"),
        (MIRROR + 'potential = "entropy"', "start = 0", "set training.start above 0"),
        (MIRROR + 'potential = "power", p = 1', "start = 0", "p: expected a number above 1"),
        (MIRROR + 'potential = "power", p = 2, beta = 1', "start = 0", "beta: has no effect"),
        (
            MIRROR + 'potential = "hyperbolic", beta = [1, 2]',
            'metrics = ["solution_angle"]',
            "needs one potential",
        ),
        ('kind = "solution", potential = "power", p = 2', 'loss = "logistic"', "squared loss"),
        ('kind = "solution", norm = "l1", potential = "entropy"', "start = 1", "keep one"),
    ],
)
def test_mistakes(optimizer, training, message):
    with pytest.raises(ConfigError, match=message):
        config(optimizer, training)
