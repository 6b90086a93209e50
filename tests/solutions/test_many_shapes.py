"""A process may solve problems of any number of shapes."""

import subprocess
import sys
from pathlib import Path

import pytest

# As if Linux allowed only a thousand more maps. Each of these shapes keeps over a hundred.
PROGRAM = """
import numpy as np, implicit_norms as inorm
from implicit_norms.core import memory

maps = lambda: len(open("/proc/self/maps").readlines())
solve = lambda n: inorm.min_norm_solution(np.eye(n, 20), np.ones(n)).sum().round()
solve(1)
limit = maps() + 1000
memory._most_maps = lambda: limit
memory._ledger.cache_clear()
for n in range(2, 10):
    assert solve(n) == n
    print(maps() - limit)
    assert maps() < limit
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_compiled_programs_do_not_pile_up():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, cwd=Path(__file__).parents[2])
