"""Metrics with labels, in runs, sweeps, files and figures; and the alignment."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from matplotlib.figure import Figure

import implicit_norms as inorm
from tests.oracles import gaussian

X, Y = gaussian(0, 5, 2), gaussian(1, 5, 2)


def chain(depth):
    """A linear network. `z` comes first in it, but last among the leaves."""
    start = {name: {"kernel": gaussian(ord(name), 2, 2) / 2} for name in "zab"[:depth]}

    def apply(params, x):
        for name in "zab"[:depth]:
            x = x @ params[name]["kernel"]
        return x

    return inorm.ModelProblem(apply, start, X, Y)


def corners(problem, params):
    return jax.tree.map(lambda W: W[0], params)


METRICS = {"sizes": inorm.metrics.layer_norms(["frobenius", "spectral"]), "corner": corners}


def axes():
    return Figure().add_subplot()


def test_a_run_gives_dictionaries_by_label_and_draws_them():
    metrics = METRICS | {"l1": inorm.metrics.layer_norms(inorm.lp_norm(1))}
    metrics["pair"] = lambda problem, params: (1.0, 2.0)
    run = inorm.train(chain(2), optax.sgd(0.1), steps=3, metrics=metrics)
    assert list(run.metrics["sizes"]) == ["frobenius", "spectral"]
    assert run.metrics["pair"].shape == (4, 2)
    for name in "az":
        W, label = np.float64(run.params[name]["kernel"]), f"{name}/kernel"
        found = [run.metrics["sizes"]["spectral"][label][-1], run.metrics["l1"][label][-1]]
        np.testing.assert_allclose(found, [np.linalg.norm(W, 2), np.abs(W).sum()], rtol=1e-5)
        np.testing.assert_array_equal(run.metrics["corner"][label][-1], W[0])
    ax = inorm.plots.layers(run, "sizes", "spectral", ax=axes())
    np.testing.assert_allclose(ax.lines[1].get_ydata(), run.metrics["sizes"]["spectral"][label])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a/kernel", "z/kernel"]
    for metric, message in (("corner", "array over"), ("pair", "no layers"), ("size", "sizes")):
        with pytest.raises(ValueError, match=message):
            inorm.plots.layers(run, metric, ax=axes())


@pytest.mark.mostly_slow
@pytest.mark.parametrize("differentiate", ["unrolled", "implicit"])
def test_a_pytree_has_derivatives(differentiate):
    def final(y):
        metrics = {"m": lambda problem, w: {"twice": 2 * w[0], "square": w[0] ** 2}}
        options = {"steps": 1, "metrics": metrics, "differentiate": differentiate}
        run = inorm.train(inorm.LinearProblem([[1.0]], y), inorm.pgd(1.0), **options)
        return run.metrics["m"]["square"][-1]

    assert jax.jit(jax.grad(final))(jnp.array([3.0])) == pytest.approx(6)


@pytest.mark.slow
def test_a_sweep_aligns_the_labels_of_different_networks_and_keeps_them(tmp_path):
    def sweep(steps, **options):
        grid = {"depth": [1, 2], "learning_rate": [0.01, 0.1]}
        options |= {"steps": steps, "record": list(range(steps)), "static": ["depth"]}
        problems, metrics = lambda key, depth: chain(depth), ["train_loss", METRICS]
        return inorm.sweep(problems, {"gd": inorm.pgd}, grid, metrics=metrics, **options)

    pieces = []
    result = sweep(4, on_record=pieces.append)
    assert result["sizes"].dims[-3:] == ("step", "measure", "layer") == pieces[0]["sizes"].dims[-3:]
    assert result["corner"].dims[-2:] == ("corner_leaf", "corner_dim_0")
    for depth in (1, 2):
        run = result.sel(depth=depth, learning_rate=0.1).squeeze()
        for name, layer in inorm.train(chain(depth), inorm.pgd(0.1), steps=4).params.items():
            own = run.sel(step=4, layer=f"{name}/kernel", corner_leaf=f"{name}/kernel")
            wanted = [np.linalg.norm(np.float64(layer["kernel"]), p) for p in ("fro", 2)]
            np.testing.assert_allclose(own["sizes"], wanted, rtol=1e-5)
            np.testing.assert_allclose(own["corner"], layer["kernel"][0], rtol=1e-5)
    assert result["sizes"].sel(depth=1, layer="a/kernel").isnull().all()
    inorm.save_results(result, tmp_path / "result.nc")
    xr.testing.assert_equal(inorm.load_results(tmp_path / "result.nc"), result)
    sweep(2, checkpoint=tmp_path / "runs", keep_state=True)
    for _ in ("goes on", "reads"):
        again = sweep(4, checkpoint=tmp_path / "runs", keep_state=True)
        xr.testing.assert_allclose(again[list(METRICS)], result[list(METRICS)])
    ax = inorm.plots.layers(result, "sizes", ax=axes())
    best = inorm.select_best(result)["sizes"].sel(depth=1, measure="frobenius", layer="z/kernel")
    assert len(ax.lines) == 3
    np.testing.assert_allclose(ax.lines[0].get_ydata(), best.squeeze())


@pytest.mark.parametrize(
    "metrics, options, message",
    [
        ({"m": lambda p, w: {"a": 1.0, "b": jnp.ones(2)}}, {}, r"'a' has \(\) and 'b' has \(2,\)"),
        ({"m": lambda p, w: {"a": "word"}}, {}, "must return a real"),
        ({"m": lambda p, w: {}}, {}, "must return a real"),
        ({"m": lambda p, w: {"a/b": 1, "a": {"b": 1}}}, {}, "Several leaves"),
        ({"layer": METRICS["sizes"]}, {}, "cannot be named 'layer'"),
        ({"m": corners}, {"prune": inorm.halving("m", direction="min")}, "one number a run"),
    ],
)
def test_mistakes(metrics, options, message):
    with pytest.raises(ValueError, match=message):
        grid = {"learning_rate": [0.1]}
        inorm.sweep(chain(1), {"gd": inorm.pgd}, grid, steps=9, metrics=metrics, **options)


@pytest.mark.parametrize("loss, size", [("squared", 1), ("logistic", 1), ("logistic", 1000)])
def test_the_alignment_even_where_the_gradient_underflows(loss, size):
    w = np.array([1.0, -0.5])
    y, w = np.sign(X @ w), size * w / np.abs(X @ w).min()
    metrics = {str(p): inorm.metrics.alignment(inorm.lp_norm(p)) for p in (2, np.inf)}
    problem = inorm.LinearProblem(X, y, loss=loss, w0=w)
    run = inorm.train(problem, inorm.pgd(0.1), steps=1, metrics=metrics)
    logs = -np.logaddexp(0, y * (X @ w))
    descent = X.T @ (y - X @ w if loss == "squared" else y * np.exp(logs - logs.max()))
    for p, q in ((2, 2), (np.inf, 1)):
        wanted = w @ descent / np.linalg.norm(w, p) / np.linalg.norm(descent, q)
        assert run.metrics[str(p)][0] == pytest.approx(wanted, abs=1e-5)
