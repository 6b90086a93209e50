"""What it costs to switch off the part of XLA that miscomputes sums. Run it on an idle machine.

Only jaxlib 0.10.2 to 0.12.0 have that part. On other releases the two columns are the same program.
"""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from timing import in_new_process, machine, publish, timed
from workloads import WORKLOADS, by_library

from implicit_norms.core import compiler


def work() -> dict[str, Callable[[], Any]]:
    shapes = (2000, 2000), (32, 16, 32, 32), (32, 16, 3, 3)
    matrix, images, kernel = (jax.random.normal(jax.random.key(0), shape) for shape in shapes)
    squares = jax.jit(lambda x, axis: (x * x).sum(axis), static_argnums=1)
    gradient = jax.jit(jax.grad(lambda w, x: jnp.tanh(jax.lax.conv(x, w, (1, 1), "SAME")).sum()))
    return {
        "a sweep of the MLP": by_library(replace(WORKLOADS[4], seeds=4, steps=1000)),
        "a sweep of a linear model": by_library(WORKLOADS[2]),
        "sums of squares by column": lambda: squares(matrix, 0),
        "sums of squares by row": lambda: squares(matrix, 1),
        "a convolution's gradient": lambda: gradient(kernel, images),
    }


def milliseconds(*, faulty: bool) -> dict[str, float]:
    if faulty:
        # JAX has not started yet, so this undoes what importing the library did.
        os.environ["XLA_FLAGS"] = ""
        compiler._IS_FAULTY = False  # noqa: SLF001
    calls = work()
    for call in calls.values():
        timed(call, 0)
    return {name: 1000 * timed(call, 3)[0] for name, call in calls.items()}


def rows() -> Iterator[dict[str, Any]]:
    faulty, safe = (
        in_new_process(functools.partial(milliseconds, faulty=f)) for f in (True, False)
    )
    for name in faulty:
        yield {"work": name, "ms with the faulty part": faulty[name], "ms without it": safe[name]}


if __name__ == "__main__":
    publish("flag", rows(), {"machine": in_new_process(machine)}, Path("results/flag.json"))
