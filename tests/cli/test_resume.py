"""The command line's checkpoint, device flag and compilation cache."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import jax
import pytest
from click.testing import CliRunner

from implicit_norms import experiments
from implicit_norms.cli import main
from implicit_norms.experiments import running
from implicit_norms.experiments.building import predictions
from implicit_norms.experiments.loading import parse_config
from implicit_norms.sweeps.batch import Batch

CONFIG = """
data = { source = "gaussian", dimension = 8, train = 4 }
training = { steps = 10, seeds = 3 }
optimizers = [{ kind = "sgd", learning_rate = [0.01, 0.1] }]
figures = []
"""


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "small.toml"
    path.write_text(CONFIG)
    return path


def test_an_interrupted_run_resumes(config, tmp_path, monkeypatch):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        experiments.run(config, tmp_path / "out", progress=interrupt)
    monkeypatch.setattr(Batch, "start", lambda *_: pytest.fail("a chunk was recomputed"))
    assert experiments.run(config, tmp_path / "out").ran.all()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        ".checkpoint",
        "report.html",
        "results.nc",
    ]


def test_a_missing_device_fails_before_any_work(config, tmp_path):
    absent = "gpu" if jax.default_backend() != "gpu" else "tpu"
    arguments = ["run", str(config), "--out", str(tmp_path / "out"), "--device", absent]
    outcome = CliRunner().invoke(main, arguments)
    assert outcome.exit_code == 1 and f"no {absent.upper()} here" in outcome.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("float64", [True, False])
def test_float64_leaves_a_tpu_for_the_cpu_and_says_so(tmp_path, monkeypatch, recwarn, float64):
    tpu, cpu = (mock.Mock(platform="tpu"),), tuple(jax.devices("cpu"))
    monkeypatch.setattr(running, "choose_devices", lambda name: cpu if name == "cpu" else tpu)
    monkeypatch.setattr(running, "sweep_config", lambda *arguments: arguments[-1])
    monkeypatch.setattr(jax, "default_device", contextlib.nullcontext)
    text = CONFIG.replace("seeds = 3", f"float64 = {str(float64).lower()}")
    assert running.compute(parse_config(text, "mine"), tmp_path) == (cpu if float64 else tpu)
    assert any("mine runs on the CPU" in str(each.message) for each in recwarn) == float64


@pytest.mark.slow
def test_compiled_programs_are_kept_between_processes(config, tmp_path):
    command = [sys.executable, "-c", "from implicit_norms.cli import main; main()", "run", config]
    environment = {k: v for k, v in os.environ.items() if "COMPILATION_CACHE" not in k}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "XLA_FLAGS": ""}
    del environment["JAX_DISABLE_MOST_OPTIMIZATIONS"]
    subprocess.run([*command, "--out", tmp_path / "out"], check=True, env=environment)
    assert any((tmp_path / "implicit-norms" / "jax").iterdir())


def run_alone(prelude, *arguments):
    program = f"{prelude}; from implicit_norms.cli import main; main()"
    command = [sys.executable, "-c", program, "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("room", [12_000, 150_000])
def test_a_full_disk_is_one_line_and_the_run_goes_on_elsewhere(config, tmp_path, room):
    text = CONFIG.replace("[0.01, 0.1]", "{ from = 0.001, to = 0.1, count = 200 }")
    config.write_text(text.replace("figures = []", "" if room > 12_000 else "figures = []"))
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    # A cache that other tests share would be left with files that are cut short.
    limit += "; import jax; jax.config.update('jax_enable_compilation_cache', False)"
    done = run_alone(limit, config, "--out", tmp_path / "full")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Error: There is no room to write into")
    assert [path.name[:11] for path in (tmp_path / "full").iterdir()] == [".checkpoint"]
    assert experiments.run(config, (tmp_path / "full").rename(tmp_path / "roomy")).ran.all()


@pytest.mark.slow
def test_the_device_reaches_predicted_curves(config, tmp_path, monkeypatch):
    def risks(*arguments):
        used.append(jax.config.jax_default_device)
        return original(*arguments)

    used, original = [], predictions._risks
    monkeypatch.setattr(predictions, "_risks", risks)
    config.write_text(CONFIG.replace("seeds = 3", 'seeds = 1, metrics = ["exact_risk"]'))
    experiments.run(config, tmp_path / "out", device="cpu")
    assert set(used) == {jax.devices("cpu")[0]}
