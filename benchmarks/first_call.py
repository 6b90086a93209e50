"""The first call in a fresh process, with no compilation cache, beside hand-written code."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from peers import PEERS
from timing import in_new_process, timed
from workloads import WORKLOADS, by_library

import implicit_norms as inorm

_SGD = replace(WORKLOADS[0], seeds=1)
_SIZES, _FEATURES = list(range(10, 130, 10)), 60


def _sized_data() -> dict[int, Any]:
    return {n: replace(_SGD, n=n, d=_FEATURES).data(n)[:2] for n in _SIZES}


def _sizes_by_library() -> Callable[[], Any]:
    data = _sized_data()
    return lambda: inorm.sweep(
        lambda n: inorm.LinearProblem(*data[n]),
        {"gd": inorm.pgd},
        {"learning_rate": _SGD.rates, "n": _SIZES},
        static="n",
        steps=_SGD.steps,
    ).train_loss.transpose(..., "n", "learning_rate", "step")[0, 0]


def _sizes_by_hand() -> Callable[[], Any]:
    @jax.jit
    def losses(X: jax.Array, y: jax.Array, rates: jax.Array, steps: jax.Array) -> jax.Array:
        eigenvalues, vectors = jnp.linalg.eigh(X @ X.T / len(X))
        shrinking = (1 - rates[:, None, None] * eigenvalues) ** steps[:, None]
        return jnp.mean((shrinking * (y @ vectors)) ** 2, axis=-1) / 2

    data, steps = _sized_data(), np.linspace(0, _SGD.steps, _SGD.records + 1)
    return lambda: np.array([losses(*data[n], _SGD.rates, steps) for n in _SIZES])


def _first_call(row: str, side: str) -> tuple[float, np.ndarray]:
    """Imports are timed on neither side, except that of xarray in `library, importing`."""
    if side == "library":
        import xarray  # noqa: F401

    if row == "sizes":
        call = _sizes_by_hand() if side == "peer" else _sizes_by_library()
    elif side == "peer":
        call = PEERS["lax.map"](replace(_SGD, optimizer=row))
    else:
        sweep = by_library(replace(_SGD, optimizer=row))
        call = lambda: sweep().train_loss[0]  # noqa: E731
    seconds, losses = timed(call, 0)
    return seconds, np.asarray(losses)


def first_calls(repeats: int = 5) -> Iterator[dict[str, Any]]:
    names = {row: replace(_SGD, optimizer=row).name for row in ("optax.sgd", "optax.adam")}
    names["sizes"] = f"inorm.pgd over {len(_SIZES)} values of n, d = {_FEATURES}"
    sides = ("library", "library, importing", "peer")
    for row, name in names.items():
        runs = [[in_new_process(_first_call, row, side) for side in sides] for _ in range(repeats)]
        if row != "optax.adam":  # which amplifies rounding
            np.testing.assert_allclose(runs[0][0][1], runs[0][2][1], rtol=1e-2, atol=1e-3)
        ours, importing, peer = (statistics.median(run[i][0] for run in runs) for i in range(3))
        yield {
            "workload": name,
            **{"seconds": ours, "peer": peer, "speed-up": peer / ours},
            **{"importing xarray": importing, "speed-up with that": peer / importing},
        }
