import jax
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.experiments.building.problem import problem_factory
from implicit_norms.experiments.loading import load_config
from implicit_norms.experiments.schema.keys import ConfigError
from implicit_norms.experiments.sweeping import sweep_config

CONFIG = """
data = { source = "gaussian", dimension = 200, train = 6 }
features = { kind = "network" }
network = { hidden = [8], bias_std = 0, parameterization = "standard" }
optimizers = [{ kind = "sgd", learning_rate = [1e-9, 0.1] }]
[training]
loss = "logistic"
steps = 100
seeds = [3]
metrics = ["l2_optimality", "l2_optimality_upper"]
"""


def loaded(folder, text):
    (folder / "net.toml").write_text(text)
    return load_config(folder / "net.toml")


@pytest.mark.slow
def test_a_network_gets_the_bounds_of_its_last_weights_if_they_fit(tmp_path):
    config = loaded(tmp_path, CONFIG)
    result = sweep_config(config).squeeze()
    problem = problem_factory(config)(jax.random.key(3))
    assert np.std(problem.w0[0][0]) == pytest.approx(200**-0.5, rel=0.1)
    params = inorm.train(problem, optax.sgd(0.1), steps=100).params
    profile = inorm.network_profile(problem, params, [inorm.lp_norm(2)])
    bounds = result[["l2_optimality", "l2_optimality_upper"]].to_dataarray()
    last = bounds.sel(learning_rate=0.1, step=100)
    np.testing.assert_allclose(last, [profile["l2"], profile.upper["l2"]], rtol=0.01)
    assert int(bounds.notnull().sum()) == 2
    assert [figure.kind for figure in config.figures][:2] == ["curves", "profile"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("steps = 100", 'steps = 100\nselect_by = "l2_optimality"', "after the runs"),
        ('"network" }', '"empirical_ntk" }', "share is exact"),
        (
            "optimizers",
            'figures = [{ kind = "curves", metric = "l2_optimality" }]\noptimizers',
            "end",
        ),
    ],
)
def test_what_needs_a_share_along_the_run_is_refused(tmp_path, old, new, words):
    with pytest.raises(ConfigError, match=words):
        loaded(tmp_path, CONFIG.replace(old, new))


def test_the_analytic_kernel_needs_the_ntk_parameterisation(tmp_path):
    text = CONFIG.replace('"network" }', '"analytic_ntk" }').partition("metrics")[0]
    with pytest.raises(ConfigError, match="network.parameterization"):
        loaded(tmp_path, text)
