import io

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

from implicit_norms import plots

NAMES, RATES, STEPS = [r"$\bad$", "_hidden"], [0.01, 0.1, 1.0], [0, 5, 10]
DIMS = ("optimizer", "seed", "learning_rate", "step")


@pytest.fixture
def result():
    """The middle rate trains best. One optimizer diverges at the last; the other skips it."""
    test = np.random.default_rng(0).uniform(1, 2, size=(2, 5, 3, 3))
    train = np.broadcast_to(np.array([2.0, 1.0, 3.0])[:, None], test.shape)
    diverged, ran = np.zeros((2, 5, 3), bool), np.ones((2, 5, 3), bool)
    diverged[0, :2, 2], test[0, :2, 2, 1:] = True, 1e30
    ran[1, :, 2], test[1, :, 2] = False, np.nan
    variables = {"test_loss": test, "train_loss": train, "diverged": diverged, "ran": ran}
    return xr.Dataset(
        {name: (DIMS[: values.ndim], values) for name, values in variables.items()},
        {"optimizer": NAMES, "seed": range(5), "learning_rate": RATES, "step": STEPS},
    )


def draw(function, result, **options):
    ax = Figure().subplots()
    assert function(result, "test_loss", ax=ax, **options) is ax
    ax.figure.savefig(io.BytesIO())  # a name read as a formula would fail here
    return ax, [text.get_text() for text in ax.get_legend().get_texts()]


def test_curves_show_the_median_and_quartiles_of_the_tuned_runs(result):
    ax, labels = draw(plots.curves, result)
    tuned = np.sort(result["test_loss"].values[:, :, 1], axis=1)
    for line, band, values in zip(ax.lines, ax.collections, tuned, strict=True):
        np.testing.assert_allclose(line.get_xydata(), np.column_stack([STEPS, values[2]]))
        assert set(band.get_paths()[0].vertices[:, 1]) == {*values[1], *values[3]}
    assert labels == [r"\$\bad\$", "_hidden"]
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_yscale()) == ("step", "test loss", "log")


def test_curves_count_diverged_runs_and_leave_them_out(result):
    ax, (label,) = draw(plots.curves, result.sel(optimizer=NAMES[0], learning_rate=1.0))
    assert label.endswith("(2 of 5 diverged)")
    expected = np.median(result["test_loss"].values[0, 2:, 2], axis=0)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), expected)


def test_sensitivity_marks_divergence_and_skips_cells_that_did_not_run(result):
    ax, labels = draw(plots.sensitivity, result.isel(learning_rate=[2, 0, 1]))
    first, crosses, second = ax.lines
    finals = result["test_loss"].values[..., -1]
    expected = [*np.median(finals[0, :, :2], axis=0), np.median(finals[0, 2:, 2])]
    np.testing.assert_allclose(first.get_xydata(), np.column_stack([RATES, expected]))
    assert list(crosses.get_xdata()) == [1.0] and list(second.get_xdata()) == RATES[:2]
    assert "diverged" in labels[-1] and ax.get_ylim()[1] < 3 and ax.get_xscale() == "log"


def test_a_value_at_which_every_run_diverged_stays_in_view(result):
    lost = result.assign(diverged=result["diverged"] | (result["learning_rate"] == RATES[-1]))
    assert draw(plots.sensitivity, lost)[0].get_xlim()[1] > RATES[-1]


def test_sensitivity_tunes_the_other_axes(result):
    both = xr.concat([result, result.assign(test_loss=2 * result["test_loss"])], "kind")
    ax, _ = draw(plots.sensitivity, both.assign_coords(kind=["a", "b"]), axis="kind")
    median = np.median(result["test_loss"].values[0, :, 1, -1])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [median, 2 * median])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "b"]


def test_unknown_names(result):
    with pytest.raises(ValueError, match="no curves of 'norm'.*test_loss"):
        plots.curves(result, "norm")
    with pytest.raises(ValueError, match="no grid axis 'rate'.*learning_rate"):
        plots.sensitivity(result, "test_loss", axis="rate")
