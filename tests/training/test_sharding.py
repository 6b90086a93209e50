import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_train_and_sweep_run_under_an_explicit_mesh():
    command = [sys.executable, "-m", "tests.training.sharded"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
