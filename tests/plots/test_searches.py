"""Trials are drawn against their columns, and a stopped run never passes for a finished one."""

import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import implicit_norms as inorm
from implicit_norms import plots

RATES, MOMENTA = [0.04, 0.01, 0.03, 0.02], [0.0, 0.0, 0.0, 0.1]


def search(**axes):
    rule = inorm.halving("train_loss", factor=2, first_step=5)
    problem = inorm.LinearProblem([[1.0]], [4.0])
    options = {"steps": 10, "metrics": ["train_loss", "norm"], "prune": rule}
    return inorm.sweep(problem, {"sgd": optax.sgd}, **axes, **options)


@pytest.fixture(scope="module")
def result():
    return search(trials={"learning_rate": RATES, "momentum": MOMENTA})


def legend(ax):
    return [" ".join(text.get_text().split()) for text in ax.get_legend().get_texts()]


def norm_after_ten_steps(rates):
    return 4 * (1 - (1 - np.array(rates)) ** 10)


def test_sensitivity_to_a_column_or_an_axis(result):
    for each in (result, search(grid={"learning_rate": RATES})):
        ax = plots.sensitivity(each, "norm", ax=Figure().subplots())
        finished, stopped = ax.lines
        np.testing.assert_array_equal(finished.get_xdata(), sorted(RATES))
        expected = [np.nan, np.nan, *norm_after_ten_steps([0.03, 0.04])]
        np.testing.assert_allclose(finished.get_ydata(), expected, rtol=1e-5)
        assert stopped.get_xdata().tolist() == [0.01, 0.02]
        assert legend(ax) == ["sgd", "stopped early"]


def test_a_heat_map_of_two_columns(result):
    ax = plots.heatmap(result, "norm", x="learning_rate", y="momentum", ax=Figure().subplots())
    colours = ax.collections[0].get_array().compressed()
    np.testing.assert_allclose(colours, norm_after_ten_steps([0.04, 0.03]), rtol=1e-5)
    assert ax.lines[0].get_xydata().tolist() == [[0.01, 0.0], [0.02, 0.1]]


def test_curves_show_the_winner_or_say_that_a_run_stopped(result):
    ax = plots.curves(result, "norm", by="norm", ax=Figure().subplots())
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(norm_after_ten_steps(0.03), rel=1e-5)
    ax = plots.curves(result.sel(trial=1), "norm", ax=Figure().subplots())
    assert legend(ax) == ["sgd (1 of 1 stopped early)"] and ax.lines[0].get_xdata()[-1] == 5
