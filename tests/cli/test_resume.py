"""The command line's checkpoint, device flag and compilation cache."""

import os
import subprocess
import sys

import jax
import pytest
from click.testing import CliRunner

from implicit_norms import experiments
from implicit_norms.cli import main
from implicit_norms.sweeps.jobs import Job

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


def test_an_interrupted_run_resumes_and_then_drops_its_checkpoint(config, tmp_path, monkeypatch):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        experiments.run(config, tmp_path / "out", progress=interrupt)
    monkeypatch.setattr(Job, "__call__", lambda *_: pytest.fail("a chunk was recomputed"))
    assert experiments.run(config, tmp_path / "out").ran.all()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "report.html",
        "results.nc",
    ]


def test_a_missing_device_fails_before_any_work(config, tmp_path):
    absent = "gpu" if jax.default_backend() != "gpu" else "tpu"
    arguments = ["run", str(config), "--out", str(tmp_path / "out"), "--device", absent]
    outcome = CliRunner().invoke(main, arguments)
    assert outcome.exit_code == 1 and f"no {absent.upper()} here" in outcome.output
    assert not (tmp_path / "out").exists()


def test_compiled_programs_are_kept_between_processes(config, tmp_path):
    command = [sys.executable, "-c", "from implicit_norms.cli import main; main()", "run", config]
    environment = {k: v for k, v in os.environ.items() if "COMPILATION_CACHE" not in k}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "XLA_FLAGS": ""}
    del environment["JAX_DISABLE_MOST_OPTIMIZATIONS"]
    subprocess.run([*command, "--out", tmp_path / "out"], check=True, env=environment)
    assert any((tmp_path / "implicit-norms" / "jax").iterdir())
