import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import xarray

import implicit_norms as inorm
from implicit_norms.sweeps.store import checkpoint as store
from tests.oracles import descend, gaussian, relative_error

ROOT = Path(__file__).parents[2]


def run(checkpoint=None, *, shift=0.0, at=3, scales=1.0, **changes):
    def problem(key):
        seed = int(jax.random.key_data(key)[1])
        return inorm.LinearProblem(gaussian(seed, 4, 6), gaussian(9, 4) + shift * (seed == 2))

    optimizers = {
        "pgd": lambda problem, rate: inorm.pgd(rate, scales * np.ones(6)),
        "switch": lambda problem, rate: inorm.switch_to_gd(optax.adagrad(rate), rate, at),
    }
    arguments = {"grid": {"rate": [0.1, 0.2]}, "steps": 8, "seeds": 3, "keep_params": True}
    return inorm.sweep(problem, optimizers, checkpoint=checkpoint, **{**arguments, **changes})


@pytest.mark.slow
def test_a_killed_process_resumes_to_an_identical_result(tmp_path, computed):
    program = f"""
import os, signal
from tests.sweeps.test_checkpoints import store, run
save, saved = store.Checkpoint.observe, []
def save_then_die(*args):
    save(*args)
    saved.append(1)
    if len(saved) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
store.Checkpoint.observe = save_then_die
run({str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -signal.SIGKILL
    finished = len(list(tmp_path.glob("*.npz")))
    assert 2 <= finished < 6
    resumed = run(tmp_path)
    assert len(computed) == 6 - finished
    xarray.testing.assert_identical(resumed, run())
    xarray.testing.assert_identical(inorm.load_results(tmp_path / "results.nc"), resumed)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_ctrl_c_or_a_full_disk_leaves_only_whole_chunks(failure, tmp_path, monkeypatch):
    savez, calls = np.savez, []

    def failing(file, **arrays):
        calls.append(1)
        if len(calls) > 2:
            file.write(b"PK half a file")
            raise failure
        savez(file, **arrays)

    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(np, "savez", failing)
        run(tmp_path)
    assert all("diverged" in np.load(path) for path in tmp_path.glob("*.npz"))
    xarray.testing.assert_identical(run(tmp_path), run())


def test_a_truncated_chunk_is_recomputed(tmp_path, computed):
    first = run(tmp_path)
    path = next(tmp_path.glob("*.npz"))
    os.truncate(path, path.stat().st_size // 2)
    computed.clear()
    xarray.testing.assert_identical(run(tmp_path), first)
    assert len(computed) == 1


def test_another_sweep_is_refused_by_name_and_changes_nothing(tmp_path):
    run(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for change, reason in [
        ({"shift": 1e-3}, r"the data differ \(seed 2\)"),
        ({"at": 4}, "the optimizer 'switch'"),
        ({"scales": 2.0}, "the optimizer 'pgd'"),
        ({"steps": 9}, "'steps' differs"),
        ({"record": 2}, "'record' differs"),
        ({"metrics": ["norm"]}, "'metrics' differs"),
    ]:
        with pytest.raises(ValueError, match=reason):
            run(tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_other_data_are_refused_whatever_the_chunks_and_a_failed_call_claims_nothing(tmp_path):
    def call(scale, **options):
        problem = inorm.LinearProblem(gaussian(0, 4, 6), scale * gaussian(1, 4))
        grid = {"learning_rate": np.linspace(0.01, 0.1, 64)}
        return inorm.sweep(
            problem, {"adam": optax.adam}, grid, steps=2, checkpoint=tmp_path, **options
        )

    with pytest.raises(ValueError, match="need test data"):
        call(3, metrics="test_loss")
    call(1)
    with pytest.raises(ValueError, match="the data differ"):
        call(2, memory_budget=1)


def test_two_runs_share_a_folder(tmp_path, computed):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, [tmp_path, tmp_path])
    computed.clear()
    for result in (second, run(tmp_path)):
        xarray.testing.assert_identical(result, first)
    assert not computed


def test_a_route_that_fell_back_resumes_too(tmp_path, computed):
    problem = inorm.LinearProblem(gaussian(0, 4, 6), gaussian(1, 4))
    optimizers = {"adam": inorm.projected(optax.adam(0.1), inorm.data_span(gaussian(2, 3, 6)))}
    first = inorm.sweep(problem, optimizers, steps=5, checkpoint=tmp_path)
    computed.clear()
    xarray.testing.assert_identical(
        inorm.sweep(problem, optimizers, steps=5, checkpoint=tmp_path), first
    )
    assert first.route.item() == "general" and not computed


def test_a_folder_of_format_1_resumes_under_other_software(tmp_path, computed, monkeypatch):
    monkeypatch.setattr(store, "TRACE_REVISION", "a later release")
    folder = shutil.copytree(Path(__file__).with_name("checkpoint_format_1"), tmp_path / "old")
    assert json.loads((folder / "sweep.json").read_text())["format_version"] == 1
    result = run(folder)
    assert len(computed) < 6  # about one chunk a job, to compare
    expected = descend(gaussian(2, 4, 6), gaussian(9, 4), 0.2, 8)[-1]
    assert relative_error(result.params.sel(optimizer="pgd", seed=2, rate=0.2), expected) < 1e-5
    monkeypatch.setattr(store, "TRACE_REVISION", "another release")
    with pytest.raises(ValueError, match="'switch' does not reproduce it"):
        run(folder, at=6)
    with pytest.raises(ValueError, match=r"on these data \(seed 2\)"):
        run(folder, shift=1.0)
