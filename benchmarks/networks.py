"""Measurements on networks.

python benchmarks/networks.py span        time and peak memory of the matrix-free span
python benchmarks/networks.py projection  whether projecting helps a small nonlinear network
python benchmarks/networks.py width       the empirical kernel's distance from the analytic one
"""

import argparse
import os
import platform
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import implicit_norms as inorm
from implicit_norms.data.datasets import load_dataset, standardize


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - start


def mlp(*widths: int, activation: str = "Relu") -> Any:
    stax = inorm.ntk.stax
    hidden = [(stax.Dense(width, 1.4, 0.1), getattr(stax, activation)()) for width in widths]
    return stax.serial(*sum(hidden, ()), stax.Dense(1, 1.4, 0.1))


def span() -> None:
    init, apply, _ = mlp(700, 700)
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (1000, 784))
    params, moved = (init(key, x.shape)[1] for key in keys[1:])
    size = optax.tree.size(params)
    print(f"{size:,} parameters, {len(x):,} examples: a Jacobian of {4e-9 * size * len(x):.1f} GB")
    subspace, seconds = timed(lambda: inorm.jacobian_span(apply, params, x))
    print(f"build, with compilation  {seconds:8.2f} s   rank {subspace.rank}")
    timed(lambda: subspace.project(moved))
    seconds = min(timed(lambda: subspace.project(moved))[1] for _ in range(5))
    print(f"one projection           {seconds:8.2f} s   residual {subspace.residual(moved):.1e}")
    # Linux reports kilobytes, macOS bytes.
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"peak host memory         {peak / 1e9:8.2f} GB")
    if statistics := jax.devices()[0].memory_stats():
        print(f"peak device memory       {statistics['peak_bytes_in_use'] / 1e9:8.2f} GB")


def network_problem(name: str, positive: list[int]) -> Callable[[jax.Array], Any]:
    """50 training examples and up to 500 test ones, with a new split and network per seed."""
    inputs, labels = load_dataset(name)
    targets = np.where(np.isin(labels, positive), 1.0, -1.0)
    init, apply, _ = mlp(64)

    def make(key: jax.Array) -> Any:
        split_key, network_key = jax.random.split(key)
        rows = jax.random.permutation(split_key, len(inputs))[:550]
        x, y = jnp.asarray(inputs)[rows], jnp.asarray(targets)[rows]
        x = standardize(x, x[:50]).reshape(len(x), -1)
        params = init(network_key, x.shape)[1]
        return inorm.ModelProblem(apply, params, x[:50], y[:50], test=(x[50:], y[50:]))

    return make


def projected_adam(problem: Any, learning_rate: Any) -> Any:
    # At this size, a stored basis is quicker than jacobian_span and projects alike.
    features = inorm.ntk.empirical_features(problem.predict, problem.w0, problem.X)
    return inorm.projected(optax.adam(learning_rate), inorm.data_span(features, origin=problem.w0))


def projection() -> None:
    optimizers = {
        "plain": lambda problem, learning_rate: optax.adam(learning_rate),
        "projected": projected_adam,
    }
    print("Adam on a 64-unit ReLU network, 2000 steps, squared loss. Medians over 10 seeds.")
    print("data set       step size  test loss  projected  ratio  seeds helped  train  projected")
    for name, positive in {"wine": [0], "breast_cancer": [0], "digits": [1, 3, 5, 7, 9]}.items():
        grid = {"learning_rate": [0.001, 0.01, 0.1]}
        result = inorm.sweep(
            network_problem(name, positive), optimizers, grid=grid, steps=2000, seeds=10, record=[]
        ).isel(step=-1)
        for rate in grid["learning_rate"]:
            runs = result.sel(learning_rate=rate)
            test, train = runs["test_loss"].values, np.median(runs["train_loss"], axis=1)
            ratios = test[1] / test[0]
            print(
                f"{name:14} {rate:9} {np.median(test[0]):10.3f} {np.median(test[1]):10.3f} "
                f"{np.median(ratios):6.2f} {np.sum(ratios < 1):13} {train[0]:6.0e} {train[1]:10.0e}"
            )


def width() -> None:
    x = jax.random.normal(jax.random.key(0), (20, 10))
    limit = mlp(1)[2](x, None, "ntk")
    print("width  relative Frobenius error, mean of 20 one-hidden-layer ReLU networks")
    for units in (16, 256, 4096):
        init, apply, _ = mlp(units)
        networks = (init(key, x.shape)[1] for key in jax.random.split(jax.random.key(1), 20))
        errors = [np.linalg.norm(inorm.ntk.empirical_kernel(apply, p, x) - limit) for p in networks]
        print(f"{units:5}  {np.mean(errors) / np.linalg.norm(limit):.3f}")


def main() -> None:
    # The span comes first, so that the peak memory is its own.
    measurements = {"span": span, "projection": projection, "width": width}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="?", choices=measurements, help="by default, all three")
    only = parser.parse_args().only
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__}, {device}, {platform.machine()}, {os.cpu_count()} cores, float32")
    for name in [only] if only else measurements:
        print()
        measurements[name]()


if __name__ == "__main__":
    main()
