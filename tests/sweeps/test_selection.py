import numpy as np
import optax
import pytest
import xarray
from matplotlib.figure import Figure

import implicit_norms as inorm
from implicit_norms.experiments.building import metrics
from tests.oracles import gaussian

X, Y = gaussian(0, 6, 10), gaussian(1, 6)


def scored(**metrics):
    """One optimizer, with each metric's final values over seeds and rates."""
    values = {name: np.asarray(scores, float)[None, :, :, None] for name, scores in metrics.items()}
    shape, dims = next(iter(values.values())).shape[:3], ("optimizer", "seed", "rate", "step")
    flags = {"diverged": (dims[:3], np.zeros(shape, bool)), "ran": (dims[:3], np.ones(shape, bool))}
    coords = {"optimizer": ["gd"], "seed": range(shape[1]), "rate": [1, 2, 4], "step": [9]}
    return xarray.Dataset({name: (dims, x) for name, x in values.items()} | flags, coords)


def test_any_metric_in_either_direction_for_each_seed_or_their_mean():
    scores = [[0.5, 0.9, 0.7], [0.9, 0.1, 0.8]]
    result = scored(test_accuracy=scores, gap=scores)
    chosen = lambda *a, **k: inorm.select_best(result, *a, **k).rate.values.ravel().tolist()
    assert chosen("test_accuracy") == chosen("gap", direction="max") == [2, 1]
    assert chosen("gap") == chosen("test_accuracy", direction="min") == [1, 2]
    assert chosen("test_accuracy", mean_over_seeds=True) == [4]
    result["diverged"][0, 1, 2] = True
    assert chosen("test_accuracy", mean_over_seeds=True) == [1]
    with pytest.raises(ValueError, match="Unknown direction"):
        chosen("gap", direction="down")


def test_a_best_value_on_the_edge_is_flagged_but_a_tie_or_a_zero_is_not():
    result = scored(gap=[[3, 1, 2], [3, 2, 1], [1, 2, 3], [1, 1, 1]])
    assert inorm.select_best(result, "gap").at_edge.values.tolist() == [[False, True, True, False]]
    from_zero = inorm.select_best(result.assign_coords(rate=[0, 2, 4]), "gap")
    assert from_zero.at_edge.values.tolist() == [[False, True, False, False]]
    result["ran"][..., 2] = False
    assert inorm.select_best(result, "gap").at_edge.values.tolist() == [[True, True, True, False]]


def sweep(name, rates, steps):
    problem = inorm.LinearProblem(X, Y)
    return inorm.sweep(problem, {name: optax.sgd}, {"learning_rate": rates}, steps=steps, record=2)


def test_joined_results_are_chosen_from_and_drawn():
    first, second = sweep("a", [0.01, 0.1, 9.0], 10), sweep("b", [0.03, 0.2], 24)
    joined = xarray.concat([first, second], "optimizer", join="outer")
    assert joined.ran.dtype != bool
    best = inorm.select_best(joined)
    assert best.learning_rate.values.ravel().tolist() == [0.1, 0.2]
    assert best.at_edge.values.ravel().tolist() == [False, True]
    lines = inorm.plots.curves(joined, "train_loss", ax=Figure().subplots()).lines
    assert [line.get_xdata().tolist() for line in lines] == [[0, 5, 10], [0, 12, 24]]
    drawn = inorm.plots.sensitivity(joined, "train_loss", ax=Figure().subplots()).lines[0]
    np.testing.assert_allclose(drawn.get_ydata()[:2], first.train_loss[0, 0, :2, 1:].mean("step"))


@pytest.fixture(scope="module")
def noisy():
    problem = lambda key, noise: inorm.LinearProblem(X, X[:, 0] + noise * Y)
    grid = {"learning_rate": [0.01, 0.1], "noise": [0.0, 3.0]}
    return inorm.sweep(problem, {"gd": inorm.pgd}, grid, steps=4)


def test_the_problems_own_axes_are_recorded_and_not_tuned_silently(noisy, tmp_path, recwarn):
    inorm.save_results(noisy, tmp_path / "results.nc")
    stored = inorm.load_results(tmp_path / "results.nc")
    assert (stored.noise.owner, stored.learning_rate.owner) == ("problem", "optimizer")
    assert "noise" in inorm.select_best(stored, over="learning_rate").dims and not recwarn
    assert inorm.select_best(stored).sizes["noise"] == 2
    assert inorm.select_best(stored, over=["learning_rate", "noise"]).noise.item() == 0
    with pytest.raises(ValueError, match=r"pass over=\['noise'\]"):
        inorm.select_best(stored.isel(learning_rate=0))


@pytest.mark.parametrize("plot", ["curves", "sensitivity"])
def test_plots_draw_each_value_of_a_problems_axis(plot, noisy):
    ax = getattr(inorm.plots, plot)(noisy, "train_loss", ax=Figure().subplots())
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["gd, noise=0", "gd, noise=3"]
    ends = [line.get_ydata()[-1] for line in ax.lines]
    steps = [4] if plot == "curves" else [2, 4]
    np.testing.assert_allclose(ends, noisy.train_loss[0, 0, 1].sel(step=steps).mean("step"))


def test_a_prediction_without_steps_is_a_level_line(noisy):
    result = noisy.assign(limit=("noise", [0.25, 2.0]))
    ax = inorm.plots.curves(result, "train_loss", ax=Figure().subplots())
    lines = inorm.plots.predicted(result, "limit", ax=ax).lines[2:]
    assert [set(line.get_ydata()) for line in lines] == [{0.25}, {2.0}]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "names, best",
    [
        (["r2", "f1", "auc", "acc", "val_acc", "Accuracy", "score", "val/acc@5", "testAUC"], 4),
        (["f1_macro", "roc_auc_score", "l1_5_optimality", "log_likelihood", "margin"], 4),
        (["rmse", "brier_score", "error_rate", "margin_loss", "accuracy_gap", "loss_val"], 1),
        ([name for name in metrics.NAMES if not name.endswith(("accuracy", "margin"))], 1),
    ],
)
def test_the_usual_names_have_their_own_direction(names, best):
    for name in names:
        assert inorm.select_best(scored(**{name: [[0.1, 0.5, 0.9]]}), name).rate.item() == best, (
            name
        )


@pytest.mark.parametrize("name", ["quality", "neg_mean_squared_error", "anomaly_score", "acc_drop"])
def test_any_other_name_asks_for_its_direction_also_in_plots(name):
    result = scored(**{name: [[0.1, 0.5, 0.9]]})
    with pytest.raises(ValueError, match='direction="max"'):
        inorm.select_best(result, name)
    with pytest.raises(ValueError, match='direction="max"'):
        inorm.plots.curves(result, name, by=name, ax=Figure().subplots())
    ax = inorm.plots.curves(result, name, by=name, direction="max", ax=Figure().subplots())
    assert ax.lines[0].get_ydata().tolist() == [0.9]


def test_plots_of_the_metric_that_tunes_show_the_winner_of_select_best():
    # The first rate ends lowest, and the second is far ahead at halfway.
    steps = [scored(train_loss=[row]) for row in ([9, 9, 9], [8, 2, 5], [0.1, 1, 3])]
    result = xarray.concat(steps, "step", data_vars="minimal").assign_coords(step=[0, 5, 10])
    assert inorm.select_best(result).rate.item() == 2
    ax = inorm.plots.sensitivity(result, "train_loss", axis="rate", ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [4.05, 1.5, 4])
    assert "halfway" in ax.get_ylabel()
    ax = inorm.plots.heatmap(result, "train_loss", x="rate", y="optimizer", ax=Figure().subplots())
    np.testing.assert_allclose(ax.images[0].get_array(), [[4.05, 1.5, 4]])
