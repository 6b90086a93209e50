"""Chunks, devices and hosts change nothing but rounding."""

import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import xarray

import implicit_norms as inorm
from implicit_norms.tracing import programs
from tests.oracles import descend, gaussian, mean_loss

ROOT = Path(__file__).parents[2]
X, Y = gaussian(0, 4, 60), gaussian(1, 4)


def fresh(key):
    return inorm.LinearProblem(jax.random.normal(key, X.shape), Y)


def run(problem=fresh, **options):
    optimizers = {
        "adagrad": lambda problem, rate: optax.adagrad(rate),
        # Exact only for seed 1, so the other hosts must learn that the route failed.
        "span": lambda problem, rate: inorm.projected(
            optax.adagrad(rate), inorm.data_span(fresh(jax.random.key(1)).X)
        ),
    }
    grid = {"rate": np.geomspace(1e-3, 0.1, 7)}
    return inorm.sweep(problem, optimizers, grid, steps=6, seeds=5, keep_params=True, **options)


@pytest.mark.slow
def test_a_small_budget_means_more_chunks_of_one_program(computed):
    whole = run()
    xarray.testing.assert_allclose(run(memory_budget=1), whole, rtol=1e-4, atol=1e-6)
    wide = {"rate": np.geomspace(1e-3, 0.1, 40)}
    computed.clear()
    before = set(programs._compiled)
    inorm.sweep(
        fresh, {"a": lambda problem, rate: optax.adagrad(rate)}, wide, steps=6, memory_budget=1
    )
    assert len(computed) >= 5
    assert len(set(programs._compiled) - before) <= 1


def test_a_hundred_thousand_runs():
    rates = np.linspace(0.001, 0.02, 100)
    result = inorm.sweep(
        fresh, {"gd": inorm.pgd}, {"learning_rate": rates}, steps=20, seeds=1000, record=2
    )
    assert result.ran.sum() == 100_000
    for seed, index in [(0, 0), (517, 41), (999, 99)]:
        rows = np.float64(fresh(jax.random.key(seed)).X)
        expected = mean_loss("squared", rows, Y, descend(rows, Y, rates[index], 10)[-1])
        assert result.train_loss[0, seed, index, 1] == pytest.approx(expected, rel=1e-3)


def test_results_that_cannot_fit_are_refused_at_once():
    grid = {"learning_rate": np.arange(1, 10_001) / 1e5}
    with pytest.raises(MemoryError, match="1,000,000,000 runs would take"):
        inorm.sweep(fresh, {"gd": inorm.pgd}, grid, steps=10**4, seeds=10**5, record=10**4)
    wide = inorm.LinearProblem(np.ones((1, 10**6)), [1.0])
    with pytest.raises(MemoryError, match="keep_params"):
        inorm.sweep(wide, {"gd": inorm.pgd}, grid, steps=1, seeds=1000, keep_params=True)


def test_a_missing_accelerator_is_an_error():
    absent = "gpu" if jax.default_backend() != "gpu" else "tpu"
    with pytest.raises(ValueError, match=f"no {absent.upper()} here"):
        run(devices=absent)


WORKER = """
import sys, jax
jax.config.update("jax_num_cpu_devices", int(sys.argv[2]))
if len(sys.argv) > 3:
    address = "127.0.0.1:" + sys.argv[3]
    jax.distributed.initialize(
        address, 2, int(sys.argv[4]), coordinator_bind_address=address, initialization_timeout=100
    )
from implicit_norms.sweeps import batch
from implicit_norms.sweeps.batch import Batch
from tests.sweeps.test_placement import fresh, inorm, run
used, original = set(), Batch.start
Batch.start = lambda *args: used.add(args[0].device) or original(*args)
for name, problem in (("fresh", fresh), ("fixed", fresh(jax.random.key(1)))):
    used.clear()
    counts = []
    result = run(problem, progress=lambda done, total: counts.append(done / total))
    inorm.save_results(result, sys.argv[1] + name)
    assert used == set(jax.local_devices())
    assert (counts[-1] < 1) == (jax.process_count() > 1)
batch.LONGEST_CALL_SECONDS = 0
inorm.save_results(run(prune=inorm.halving("train_loss", first_step=3)), sys.argv[1] + "pruned")
"""


@pytest.mark.parametrize("processes, devices", [(1, 3), (2, 1)])
@pytest.mark.slow
def test_several_devices_or_hosts_with_uneven_shares(processes, devices, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, f"{tmp_path}/{rank}", str(devices)]
            + ([str(port), str(rank)] if processes > 1 else []),
            cwd=ROOT,
            env={k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
            | {"JAX_PLATFORMS": "cpu"},
        )
        for rank in range(processes)
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
    pruned = run(prune=inorm.halving("train_loss", first_step=3))
    expected = {"fresh": run(), "fixed": run(fresh(jax.random.key(1))), "pruned": pruned}
    for name, rank in itertools.product(expected, range(processes)):
        result = inorm.load_results(f"{tmp_path}/{rank}{name}")
        xarray.testing.assert_allclose(result, expected[name], rtol=1e-4, atol=1e-6)


MEMORY = """
import resource, sys, jax.numpy as jnp, numpy as np, optax, implicit_norms as inorm
draw = lambda *shape: np.random.default_rng(0).standard_normal(shape, np.float32)
network = lambda w, x: jnp.tanh(x @ w[0]) @ w[1]
def sweep(n, d):
    X, y = jnp.asarray(draw(n, d)), np.sign(draw(n))
    problem = inorm.LinearProblem(X, y, "logistic")
    if sys.argv[1] == "network":
        problem = inorm.ModelProblem(network, [draw(d, 500), draw(500)], X, y)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    grid = {"learning_rate": np.geomspace(1e-5, 1e-3, 200)}
    inorm.sweep(problem, {"adam": optax.adam}, grid, steps=2, memory_budget=2e8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
sweep(5, 5)
shapes = {"wide": (10, 200_000), "tall": (400_000, 5), "network": (300, 300)}
print(1024 * sweep(*shapes[sys.argv[1]]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The unit of peak memory is Linux's.")
@pytest.mark.parametrize("kind", ["wide", "tall", "network"])
def test_the_memory_budget_holds(kind):
    added = subprocess.run([sys.executable, "-c", MEMORY, kind], check=True, capture_output=True)
    assert int(added.stdout) < 1.25 * 2e8
