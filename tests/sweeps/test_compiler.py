from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.core import memory
from implicit_norms.sweeps import programs as compiler
from implicit_norms.tracing import programs
from implicit_norms.tracing.programs import Program


def test_an_option_that_the_compiler_does_not_know_is_left_out():
    x, device = np.arange(3, dtype=np.float32), jax.devices("cpu")[0]
    with ThreadPoolExecutor(1) as pool:
        program = Program(lambda x: 2 * x, (x,), device, pool, (("xla_no_such_option", 1),))
        np.testing.assert_array_equal(program(x), [0, 2, 4])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the options are for a CPU")
def test_large_float32_products_are_right_with_the_other_library(monkeypatch):
    chosen, options = [], compiler.compiler_options

    def recording(run):
        chosen.append(options(run))
        return chosen[-1]

    monkeypatch.setattr(compiler, "_ON_X86", True)
    monkeypatch.setattr(compiler, "_LEVELS", ())  # as for a long sweep
    monkeypatch.setattr(compiler, "compiler_options", recording)
    rng, rates = np.random.default_rng(0), np.array([1e-3, 3e-3])
    X, y = rng.normal(size=(200, 600)), rng.normal(size=200)
    grid, problem = {"learning_rate": rates}, inorm.LinearProblem(X, y)
    result = inorm.sweep(problem, {"adagrad": optax.adagrad}, grid, steps=40, record=1)

    w, squares = np.zeros((2, 600)), np.full((2, 600), 0.1)
    for _ in range(40):
        gradient = (w @ X.T - y) @ X / 200
        squares += gradient**2
        w -= rates[:, None] * gradient / np.sqrt(squares + 1e-7)
    expected = np.mean((w @ X.T - y) ** 2, axis=1) / 2
    np.testing.assert_allclose(result.train_loss.isel(step=-1).squeeze(), expected, rtol=1e-4)
    assert set(chosen) == {(compiler._PLAIN_PRODUCTS,)}


def test_a_sweeps_programs_are_dropped_with_jaxs_own(monkeypatch):
    inorm.sweep(inorm.LinearProblem([[1.0]], [1.0]), {"gd": optax.sgd(0.1)}, steps=1)
    assert programs._compiled
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # the other tests keep theirs
    monkeypatch.setattr(memory, "_PROGRAMS_A_LOOK", 0)
    monkeypatch.setattr(memory, "_MOST_PROGRAMS", -1)
    memory.make_room()
    assert not programs._compiled
