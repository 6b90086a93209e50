from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

from implicit_norms import plots


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_heat_map_holds_medians_of_the_runs_that_finished(ax):
    loss = np.random.default_rng(0).uniform(1, 2, (1, 3, 2, 4, 2))
    diverged = np.zeros(loss.shape[:-1], bool)
    diverged[0, 0, 1, 2] = True
    dims = ("optimizer", "seed", "noise", "rate")
    result = xr.Dataset(
        {"train_loss": ((*dims, "step"), loss), "diverged": (dims, diverged)},
        {"optimizer": ["gd"], "noise": ["$a$", "$^"], "rate": [1, 2, 3, 4], "step": [0, 9]},
    ).assign(ran=lambda result: xr.ones_like(result.diverged))
    plots.heatmap(result, "train_loss", x="rate", y="noise", by="test_loss", ax=ax)
    expected = np.nanmedian(np.where(diverged, np.nan, loss[..., -1])[0], 0)
    np.testing.assert_allclose(ax.images[0].get_array(), expected)
    assert ax.lines[0].get_xydata().tolist() == [[2, 1]]
    assert ax.get_yticklabels()[0].get_text() == r"\$a\$"
    with pytest.raises(ValueError, match="grid axes"):
        plots.heatmap(result, "train_loss", x="rate", y="rate", ax=ax)


def test_bias_and_variance_add_up_and_divergence_is_marked(ax):
    risk = SimpleNamespace(bias=np.array([1.0, 3.0, np.inf]), variance=np.array([2.0, 0.5, 1.0]))
    total, _, _, crosses = plots.bias_variance([2, 1, 3], risk, ax=ax).lines
    np.testing.assert_allclose(total.get_ydata(), [3.5, 3.0, np.nan])
    assert list(crosses.get_xdata()) == [3] and ax.get_xlim()[1] > 3


def test_boundaries_lie_where_the_score_is_zero(ax):
    classifiers = {"line": [1, 2, 0.5], "ring": lambda x: np.sum(x**2, 1) - 1, "lost": [np.nan, 1]}
    plots.decision_boundaries([[2, 2], [-2, -2]], ["a", "b"], classifiers, ax=ax)
    line, ring = (contour.get_paths()[0].vertices for contour in ax.collections)
    np.testing.assert_allclose(line @ [1, 2], -0.5, atol=1e-9)
    np.testing.assert_allclose(np.linalg.norm(ring, axis=1), 1, atol=1e-3)
    assert ax.get_legend().get_texts()[-1].get_text() == "lost (diverged)"
