import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("group", ["leaf by leaf", "whole", "closed forms"])
def test_explicit_sharding_on_four_devices(group):
    command = [sys.executable, "-m", "tests.transforms.sharded", group]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
