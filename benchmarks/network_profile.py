"""The width of `network_profile`'s bounds, its time and its memory, on 1000 digits."""

import argparse
import functools
import math
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from timing import in_new_process, machine, peak_gigabytes, publish

import implicit_norms as inorm

NORMS = [inorm.lp_norm(2), inorm.lp_norm(math.inf), inorm.schatten_norm(math.inf)]
# The hidden width, and Adam's steps.
SIZES = {"small": (300, 1000), "large": (965, 300)}


def network(layers: list[jax.Array], x: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer)
    return x @ layers[-1]


def problem_of(width: int) -> inorm.ModelProblem:
    x, y = (array[:1000] for array in load_digits(return_X_y=True))
    rng, sides = np.random.default_rng(0), pairwise((64, width, width, 10))
    start = [(rng.normal(size=side) * (2 / side[0]) ** 0.5).astype("float32") for side in sides]
    return inorm.ModelProblem(network, start, x / 16, y, "softmax")


def trained(width: int, steps: int) -> list[np.ndarray]:
    return jax.device_get(inorm.train(problem_of(width), optax.adam(1e-3), steps=steps).params)


def measured(width: int, params: list[np.ndarray], index: int, **options: float) -> dict[str, Any]:
    problem, norm, start = problem_of(width), NORMS[index], time.perf_counter()
    profile = inorm.network_profile(problem, params, [norm], **options)
    lower, upper = profile[norm.name], profile.upper[norm.name]
    return {
        "parameters": f"{optax.tree.size(params):,}",
        "norm": norm.name,
        "measure": profile.measure,
        "lower": lower,
        "upper": upper,
        "gap": 1 - lower / upper,
        "seconds": time.perf_counter() - start,
        "peak GB": peak_gigabytes(),
    }


def rows(sizes: list[str], gap: float | None) -> Iterator[dict[str, Any]]:
    measure = measured if gap is None else functools.partial(measured, gap=gap)
    for width, steps in map(SIZES.__getitem__, sizes):
        params = in_new_process(trained, width, steps)
        for index in range(len(NORMS)):
            yield in_new_process(measure, width, params, index)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--gap", type=float, help="stop at this gap, in place of the default")
    options, report = parser.parse_args(), {"machine": in_new_process(machine)}
    publish("profiles", rows(options.sizes, options.gap), report, Path("results/profiles.json"))
