"""Operator norms and metrics of layers, in the config of a network."""

import jax
import numpy as np
import pytest

from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.building.problem import problem_factory
from implicit_norms.experiments.claims.verdicts import check_claims
from implicit_norms.experiments.figures import render_figures
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.report import summarize
from implicit_norms.experiments.sweeping import sweep_config

NETWORK = 'features = { kind = "network" }\nnetwork = { hidden = [3] }\n'


def config(training, more=NETWORK):
    text = f"""
        data = {{ source = "points", inputs = [[1, 2], [2, -1]], targets = [5, 1], train = 2 }}
        training = {{ steps = 1, seeds = 1, {training} }}
        optimizers = [{{ kind = "steepest_descent", norm = "rms_to_rms", learning_rate = 0.5 }}]
        {more}"""
    check_claims(checked := parse_config(text, "name"))
    return checked


@pytest.mark.slow
def test_one_step_in_the_rms_norm():
    checked = config('metrics = ["spectral_by_layer", "stable_rank_by_layer", "l2_alignment"]')
    result = sweep_config(checked)
    problem = problem_factory(checked)(jax.random.key(0))
    w, g = map(jax.tree.leaves, (problem.w0, jax.grad(problem.train_loss)(problem.w0)))
    assert result["layer"].values.tolist() == ["layer 1", "layer 2"]
    found = result.squeeze()
    for W, G, value in zip(w[::2], g[::2], found["spectral_by_layer"].sel(step=1), strict=True):
        U, _, Vt = np.linalg.svd(np.float64(G), full_matrices=False)
        moved = W - 0.5 * (W.shape[1] / W.shape[0]) ** 0.5 * U @ Vt
        assert value == pytest.approx(np.linalg.norm(moved, 2), rel=1e-4)
    w, g = (np.concatenate([np.float64(leaf).ravel() for leaf in tree]) for tree in (w, g))
    cosine = -w @ g / np.linalg.norm(w) / np.linalg.norm(g)
    assert found["l2_alignment"].sel(step=0) == pytest.approx(cosine, abs=1e-5)
    assert summarize(checked, result).header[:3] == ["optimizer", "l2_alignment", "train_loss"]
    assert list(render_figures(checked, result))[:2] == ["layers.png", "layers-2.png"]


BY_LAYER = 'metrics = ["l1_5_by_layer"]'
CLAIM = """claims = [
  { claim = "t", values.a = "l1_5_by_layer('steepest_descent')", check = "a > 0" },
]"""
FIGURE = 'figures = [{{ kind = "{}", metric = "{}" }}]'


@pytest.mark.parametrize(
    "training, more, message",
    [
        (BY_LAYER, "", 'needs features.kind = "network"'),
        ('select_by = "l1_by_layer"', NETWORK, "select_by: .*for each layer"),
        (BY_LAYER, NETWORK + FIGURE.format("curves", "l1_5_by_layer"), 'use kind = "layers"'),
        (BY_LAYER, NETWORK + FIGURE.format("layers", "train_loss"), "has no layers"),
        (BY_LAYER, NETWORK + CLAIM, "a claim needs one"),
        ('metrics = ["rms_to_rms_alignmnt"]', NETWORK, 'nearest is "rms_to_rms_alignment"'),
    ],
)
def test_mistakes(training, more, message):
    with pytest.raises(ConfigError, match=message):
        config(training, more)
