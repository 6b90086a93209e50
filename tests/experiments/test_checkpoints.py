"""A config that is run again into the same folder."""

import re

import numpy as np
import pytest
import xarray as xr

from implicit_norms import experiments, load_results
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.output import settings_key
from implicit_norms.experiments.sweeping import sweep_config

CONFIG = """
data = { source = "gaussian", dimension = 8, train = 4, test = 4 }
training = { steps = 10, seeds = 2, record = [0, 5, 10] }
grid = { learning_rate = [0.01, 0.1] }
optimizers = [{ kind = "adam", b1 = 0.9 }]
figures = []
"""


@pytest.fixture
def run(tmp_path):
    def run(text, **options):
        (tmp_path / "mine.toml").write_text(text)
        return experiments.run(tmp_path / "mine.toml", tmp_path / "out", **options)

    return run


def assert_as_one_run(found, text):
    expected = sweep_config(parse_config(text, "mine"))
    xr.testing.assert_allclose(found["test_loss"], expected["test_loss"], rtol=1e-5)


def interrupt(done, total):
    if done == total:
        raise KeyboardInterrupt


@pytest.mark.slow
def test_more_seeds_values_and_optimizers_compute_only_the_new_runs(run, computed, tmp_path):
    text = CONFIG
    run(text)
    for old, new, runs in [
        ("seeds = 2", "seeds = 3", 2),
        ("[0.01, 0.1]", "[0.01, 0.03, 0.1]", 3),
        ('[{ kind = "adam"', '[{ kind = "sgd" }, { kind = "adam"', 9),
        ("steps = 10", "steps = 12", 18),  # without kept states, but the old steps are recorded
    ]:
        computed.clear()
        found = run(text := text.replace(old, new))
        assert sum(computed) == runs and not (tmp_path / "out" / "earlier-1").exists()
    assert_as_one_run(found, text)


@pytest.mark.slow
def test_more_steps_go_on_from_kept_states(run, stepped):
    text = CONFIG.replace("seeds = 2", "seeds = 1, keep_state = true")
    run(text)
    stepped.clear()
    found = run(text := text.replace("steps = 10", "steps = 20").replace("10]", "10, 20]"))
    assert sum(stepped) == 2 * 10
    assert_as_one_run(found, text)


@pytest.mark.parametrize(
    "old, new",
    [
        ("test = 4", "test = 4, noise = 1"),
        pytest.param("b1 = 0.9", "b1 = 0.5", marks=pytest.mark.slow),
    ],
)
def test_any_other_edit_keeps_the_earlier_result_and_its_runs(run, tmp_path, computed, old, new):
    first, kept = run(CONFIG), tmp_path / "out" / "earlier-1"
    with pytest.warns(UserWarning, match=re.escape(str(kept))):
        assert_as_one_run(run(CONFIG.replace(old, new)), CONFIG.replace(old, new))
    xr.testing.assert_identical(load_results(kept / "results.nc"), first)
    computed.clear()
    (tmp_path / "first.toml").write_text(CONFIG)
    experiments.run(tmp_path / "first.toml", kept)
    assert not computed


@pytest.mark.slow
def test_a_schedule_that_stretches_with_the_steps_starts_again(run):
    text = CONFIG.replace("b1 = 0.9", 'schedule = "cosine"')
    run(text := text.replace("seeds = 2", "seeds = 1, keep_state = true"))
    text = text.replace("steps = 10", "steps = 20").replace("10]", "10, 20]")
    assert_as_one_run(run(text), text)


@pytest.mark.slow
def test_an_interrupted_run_outlives_another_config(run, computed):
    with pytest.raises(KeyboardInterrupt):
        run(CONFIG, progress=interrupt)
    run(CONFIG.replace("b1 = 0.9", "b1 = 0.5"))
    computed.clear()
    assert run(CONFIG)["ran"].all() and not computed


def test_a_checkpoint_under_its_released_name_resumes(run, tmp_path, computed):
    with pytest.raises(KeyboardInterrupt):
        run(CONFIG, progress=interrupt)
    released = tmp_path / "out" / f".checkpoint-{settings_key(parse_config(CONFIG, ''))}"
    (released / "case-0").mkdir(parents=True)
    (folder,) = (tmp_path / "out" / ".checkpoint").iterdir()
    folder.rename(released / "case-0" / "stage-0")
    computed.clear()
    assert np.isfinite(run(CONFIG)["test_loss"]).all()
    assert not computed and not released.exists()
