"""Some releases of jaxlib miscompute sums on a CPU, depending on their shapes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_norms as inorm
from implicit_norms.core import compiler
from tests.oracles import gaussian

ROOT = Path(__file__).parents[2]
SHAPES = [(500, 64, 10), (50, 64, 10), (2000, 128, 3), (49, 640, 10), (300, 300, 300)]
SHAPES += [(4096, 16, 2), *map(tuple, np.random.default_rng(0).integers(2, 400, (6, 3)).tolist())]


def sums(xp, X, Y):
    ones, zeros = (fill((X.shape[1], Y.shape[1]), X.dtype) for fill in (xp.ones, xp.zeros))
    return ((X @ ones) ** 2).sum(), ((X @ zeros - Y) ** 2).sum(), ((X @ ones - Y) ** 2).sum(0)


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_under_a_users_own_jit(dtype, x64):
    for n, d, k in SHAPES:
        X, Y = gaussian(0, n, d), gaussian(1, n, k)
        found = jax.jit(sums, static_argnums=0)(jnp, X.astype(dtype), Y.astype(dtype))
        for ours, expected in zip(found, sums(np, X, Y), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-4)
        loss = lambda X, Y: inorm.LinearProblem(X, Y).train_loss(
            jnp.zeros((X.shape[1], Y.shape[1]), X.dtype)
        )
        found = jax.jit(loss)(X.astype(dtype), Y.astype(dtype))
        np.testing.assert_allclose(found, np.mean(Y**2) * k / 2, rtol=1e-4)


LIBRARY_CALLS = """
import numpy as np, optax, scipy.optimize
rng = np.random.default_rng(0)
X, labels = rng.normal(size=(50, 64)), np.arange(50) % 10
rows = np.array([np.outer(x, np.eye(10)[c] - np.eye(10)[o]).ravel()
                 for x, c in zip(X, labels) for o in range(10) if o != c])
# Least distance programming: the residual of one non-negative least squares gives the margin.
size = scipy.optimize.nnls(np.vstack([rows.T, np.ones(450)]), np.eye(641)[-1])[1]
with jax.enable_x64():
    margin = inorm.max_margin_solution(X, labels).margin
np.testing.assert_allclose(margin, size / np.sqrt(1 - size**2), rtol=1e-6)
X, Y = rng.normal(size=(500, 64)), rng.normal(size=(500, 10))
problem, first = inorm.LinearProblem(X, Y), np.mean(Y**2) * 5
zeros = lambda problem, w: ((problem.X @ jax.numpy.zeros((64, 10)) - problem.y) ** 2).mean() * 5
options = {"steps": 1, "metrics": {"zeros": zeros}, "route": "general"}
trained = inorm.train(problem, optax.adam(0.1), **options).metrics["zeros"]
swept = inorm.sweep(problem, {"adam": optax.adam(0.1)}, **options).zeros.squeeze()
np.testing.assert_allclose([trained, swept], first, rtol=1e-5)
"""
STARTS = {
    "in time": "import jax, implicit_norms as inorm",
    "late": "import jax; jax.numpy.ones(1); import implicit_norms as inorm",
    "flags replaced": "import jax, os, implicit_norms as inorm; os.environ['XLA_FLAGS'] = ''",
}


@pytest.mark.slow
@pytest.mark.parametrize("start", STARTS)
def test_the_library_is_right_however_jax_started_and_says_when_a_users_jit_is_not(start):
    unset = ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    program = f"{STARTS[start]}\nimport sys; print('imported', file=sys.stderr){LIBRARY_CALLS}"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    at_import, later = ("upgrade to jaxlib" in part for part in done.stderr.split("imported\n"))
    assert at_import == (compiler._IS_FAULTY and start == "late")
    assert later == (compiler._IS_FAULTY and start == "flags replaced")


def test_every_program_is_compiled_with_the_safe_options():
    # These three compile with `safe_options`, or only ever inside another program.
    exempt = {"core/compiler.py", "tracing/programs.py", "tracing/rewriting.py"}
    for path in (ROOT / "implicit_norms").rglob("*.py"):
        code = re.sub(r'""".*?"""', "", path.read_text(), flags=re.DOTALL)
        assert "jax.jit" not in code or "/".join(path.parts[-2:]) in exempt, path
