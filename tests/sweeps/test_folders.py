"""A checkpoint keeps what is not its own, survives damage, and knows its runs after an upgrade."""

import os

import numpy as np
import optax
import pytest
import xarray

import implicit_norms as inorm
from implicit_norms.sweeps.plan.traces import TracedRun
from implicit_norms.sweeps.store import checkpoint as store
from tests.oracles import gaussian


def run(folder, eps=1e-8, scale=1.0, steps=20, rates=(0.01, 0.1), data=0, **options):
    problem = inorm.LinearProblem(gaussian(data, 6, 10), scale * gaussian(1, 6))
    adam = {"adam": lambda learning_rate: optax.adam(learning_rate, eps=eps)}
    options = {"record": 2, "keep_params": True, "checkpoint": folder, **options}
    return inorm.sweep(problem, adam, {"learning_rate": rates}, steps=steps, **options)


@pytest.mark.parametrize("content", ['{"lr": 0.1}', "notes", ""])
def test_someone_elses_settings_file_is_left_alone(content, tmp_path):
    (tmp_path / "sweep.json").write_text(content)
    with pytest.raises(ValueError, match="sweep.json, which it did not write"):
        run(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_a_cut_settings_file_is_written_again(tmp_path, computed):
    first = run(tmp_path)
    os.truncate(tmp_path / "sweep.json", 40)
    computed.clear()
    with pytest.raises(ValueError, match="computes something else"):
        run(tmp_path, eps=1e-7)
    xarray.testing.assert_identical(run(tmp_path), first)
    assert not computed and (tmp_path / "sweep.json").stat().st_size > 40


def test_a_cut_result_is_named_and_then_rebuilt(tmp_path, computed):
    first = run(tmp_path)
    os.truncate(tmp_path / "results.nc", 100)
    with pytest.raises(ValueError, match="results.nc.*delete that one file"):
        run(tmp_path)
    (tmp_path / "results.nc").unlink()
    computed.clear()
    run(tmp_path)
    xarray.testing.assert_identical(inorm.load_results(tmp_path / "results.nc"), first)
    assert not computed


def test_a_result_whose_runs_are_gone_is_kept_beside_the_new_one(tmp_path):
    first = run(tmp_path)
    for path in tmp_path.glob("*.npz"):
        path.unlink()
    xarray.testing.assert_equal(run(tmp_path, scale=2.0), run(None, scale=2.0))
    (kept,) = tmp_path.glob("results-*.nc")
    xarray.testing.assert_identical(inorm.load_results(kept), first)


@pytest.mark.parametrize("then, now", [((), "learning_rate"), ("learning_rate", ())])
def test_a_static_axis_hides_no_change(then, now, tmp_path, computed):
    first = run(tmp_path, static=then)
    with pytest.raises(ValueError, match="computes something else"):
        run(tmp_path, eps=1e-7, static=now)
    computed.clear()
    xarray.testing.assert_equal(run(tmp_path, static=now), first)
    assert not computed


@pytest.fixture
def upgrade(monkeypatch):
    """Software that traces every run differently, and rounds differently."""

    def apply():
        fingerprint = TracedRun.fingerprint
        monkeypatch.setattr(store, "TRACE_REVISION", "a later release")
        monkeypatch.setattr(TracedRun, "fingerprint", lambda run: "new " + fingerprint(run))

    return apply


def test_after_a_release_that_traces_the_same_nothing_is_recomputed(tmp_path, stepped, monkeypatch):
    run(tmp_path, keep_state=True)
    monkeypatch.setattr(store, "TRACE_REVISION", "a later release")
    stepped.clear()
    longer = run(tmp_path, keep_state=True, steps=40)
    assert sum(stepped) == 2 * 20
    xarray.testing.assert_allclose(longer, run(None, steps=40), atol=1e-6)


def test_after_any_upgrade_one_batch_vouches_for_the_other_states(tmp_path, stepped, upgrade):
    options = {"keep_state": True, "seeds": 3, "batch_size": 2}
    run(tmp_path, **options)
    upgrade()
    with pytest.raises(ValueError, match="does not reproduce it"):
        run(tmp_path, eps=1e-3, steps=40, **options)
    stepped.clear()
    longer = run(tmp_path, steps=40, **options)
    assert sum(stepped) == 2 * (20 + 3 * 20)
    xarray.testing.assert_allclose(longer, run(None, steps=40, seeds=3, batch_size=2), atol=1e-6)


def test_a_long_adam_run_is_not_refused_for_its_rounding(tmp_path, upgrade):
    options = {"steps": 3000, "record": 30, "rates": (0.03, 0.3)}
    first = run(tmp_path, **options)
    upgrade()
    last_bit = 1 + 2.0**-23
    drifted = run(None, scale=last_bit, **options)
    assert not np.allclose(drifted.params, first.params, rtol=1e-3)
    xarray.testing.assert_equal(run(tmp_path, scale=last_bit, **options), first)
    with pytest.raises(ValueError, match="does not reproduce it"):
        run(tmp_path, scale=1.01, **options)


@pytest.mark.slow
def test_rounding_is_told_from_a_change_on_nearly_all_data(tmp_path, upgrade):
    """When Adam begins to amplify rounding is chance, so a refusal is rare but possible."""

    def is_refused(data, scale):
        try:
            run(tmp_path / str(data), data=data, scale=scale, **options)
        except ValueError as error:
            assert "does not reproduce it" in str(error)
            return True
        return False

    options, data_sets = {"steps": 3000, "record": 30, "rates": (0.03, 0.3)}, range(2, 82)
    for data in data_sets:
        run(tmp_path / str(data), data=data, **options)
    upgrade()
    assert all(is_refused(data, 1.001) for data in data_sets)
    assert sum(is_refused(data, 1 + 2.0**-23) for data in data_sets) <= 3
