import inspect

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

from implicit_norms import plots
from implicit_norms.experiments.building.problem import problem_factory
from implicit_norms.experiments.building.sampling import DataSource, Generated
from implicit_norms.experiments.building.sources import SOURCES
from implicit_norms.experiments.figures import render_figures
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.schema.keys import ConfigError
from implicit_norms.experiments.sweeping import sweep_config

CONFIG = """
data = { source = "aligned", dimension = 12, train = 6, unlabeled = 30, noise = [0, 1] }
training = { steps = 30, seeds = 40, record = 5, metrics = ["population_risk"] }
optimizers = [
  { kind = "sgd", learning_rate = [0.01, 0.1] },
  { kind = "adam", learning_rate = 0.1 },
  { kind = "pgd", learning_rate = 0.1, preconditioner = "unlabeled", damping = 0.5 },
]
figures = [{ kind = "curves", metric = "population_risk", predicted = true }]
"""


@pytest.mark.slow
def test_predictions_match_the_sweep_and_are_drawn_over_it():
    config = parse_config(CONFIG, "predicted")
    swept = sweep_config(config)
    result = swept.rename(predicted="theory")
    assert result["theory"].sel(optimizer="adam").isnull().all()
    error = (result["population_risk"] - result["theory"]).sel(optimizer=["sgd", "pgd"])
    assert error.sel(learning_rate=0.1).notnull().all() and abs(error.sel(noise=0)).max() < 1e-4
    noisy = error.sel(noise=1, learning_rate=0.1, step=30)
    assert (abs(noisy.mean("seed")) < 4 * noisy.std("seed") / 40**0.5).all()

    clean = result.sel(noise=0, drop=True)
    ax = plots.curves(clean, "population_risk", ax=Figure().add_subplot())
    sgd, _, pgd, *marks = plots.predicted(clean, "theory", ax=ax).lines
    for line, mark in zip((sgd, pgd), marks, strict=True):
        np.testing.assert_allclose(mark.get_ydata(), line.get_ydata(), rtol=1e-3)
        assert mark.get_color() == line.get_color()
    plain = parse_config(CONFIG.replace("true", "false"), "predicted")
    few = swept.isel(seed=[0])
    assert render_figures(config, few) != render_figures(plain, few)


def test_a_prediction_that_cannot_be_made_is_refused():
    with pytest.raises(ConfigError, match="full batches"):
        parse_config(CONFIG.replace("steps = 30", "steps = 30, batch_size = 2"), "predicted")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", [n for n in SOURCES if issubclass(SOURCES[n], Generated)])
def test_every_synthetic_problem_is_a_source_with_the_same_defaults(name):
    generator = SOURCES[name]
    defaults = inspect.signature(generator.generator).parameters
    for key in generator.model_fields.keys() - {*DataSource.model_fields, "standardize"}:
        renamed = {"dimension": "d", "population_seed": "population_key"}
        assert generator.model_fields[key].default == defaults[renamed.get(key, key)].default
    text = f"""
        data = {{ source = "{name}", train = 5, validation = 2, test = 3 }}
        training = {{ steps = 1 }}
        optimizers = [{{ kind = "sgd", learning_rate = 0.1 }}]"""
    problem = jax.jit(problem_factory(parse_config(text, name)))(jax.random.key(0))
    assert [len(part.y) for part in (problem, problem.validation, problem.test)] == [5, 2, 3]
    if generator.has_classes:
        assert set(np.abs(problem.y).tolist()) == {1}
    else:
        np.testing.assert_allclose(problem.test.y, problem.test.X @ problem.teacher, atol=1e-3)
