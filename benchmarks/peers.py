"""The sweeps that people write by hand. Each returns the training loss over seed, rate and record.

`compile` makes one ready, or else its first call does.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import FULL_MATRIX_EPS, Workload, network

import implicit_norms as inorm


def _dense_adagrad(rate: jax.Array) -> optax.GradientTransformation:
    def update(g: jax.Array, outer: jax.Array, params: Any = None) -> tuple[jax.Array, jax.Array]:
        outer = outer + jnp.outer(g, g)
        values, vectors = jnp.linalg.eigh(outer)
        return -rate * vectors @ (g @ vectors / jnp.sqrt(jnp.abs(values) + FULL_MATRIX_EPS)), outer

    return optax.GradientTransformation(lambda w: jnp.zeros((w.size, w.size)), update)


def _loss(workload: Workload, w: Any, X: jax.Array, y: jax.Array) -> jax.Array:
    if workload.is_network:
        return optax.softmax_cross_entropy_with_integer_labels(network(w, X), y).mean()
    if workload.loss == "squared":
        return jnp.mean((X @ w - y) ** 2) / 2
    return jnp.mean(jax.nn.softplus(-y * (X @ w)))


def _optimizer(workload: Workload, rate: jax.Array) -> optax.GradientTransformation:
    dense = workload.optimizer == "inorm.full_matrix_adagrad"
    return _dense_adagrad(rate) if dense else workload.stock_optimizer(rate)


def _set_up(workload: Workload, seed: jax.Array, X: jax.Array) -> tuple[Any, Any]:
    """The basis to project onto, and the rows by record and step. Either may be None."""
    basis = jnp.linalg.qr(X.T)[0] if workload.projected else None
    if not workload.batch_size:
        return basis, None
    key = jax.random.key(seed)
    batches = inorm.batch_indices(key, workload.n, workload.batch_size, workload.steps)
    return basis, batches.reshape(workload.records, -1, workload.batch_size)


def _step(workload: Workload, data: Any, rate: jax.Array, carry: Any, rows: Any) -> Any:
    (X, y, P, basis), (w, state) = data, carry
    batch = (X, y) if rows is None else (X[rows], y[rows])
    g = jax.grad(_loss, 1)(workload, w, *batch)
    updates, state = _optimizer(workload, rate).update(g if P is None else g @ P, state, w)
    w = optax.apply_updates(w, updates)
    return w if basis is None else basis @ (w @ basis), state


def _one_seed(workload: Workload, rates: jax.Array, P: Any, inputs: Any) -> jax.Array:
    seed, (X, y, start) = inputs
    basis, batches = _set_up(workload, seed, X)

    def one_run(rate: jax.Array) -> jax.Array:
        def step(carry: Any, rows: Any) -> tuple[Any, None]:
            return _step(workload, (X, y, P, basis), rate, carry, rows), None

        def segment(carry: Any, rows: Any) -> tuple[Any, jax.Array]:
            carry, _ = jax.lax.scan(step, carry, rows, workload.steps // workload.records)
            return carry, _loss(workload, carry[0], X, y)

        first = start, _optimizer(workload, rate).init(start)
        _, losses = jax.lax.scan(segment, first, batches, workload.records)
        return jnp.append(_loss(workload, start, X, y), losses)

    return jax.vmap(one_run)(rates)


def _precision(workload: Workload) -> Any:
    """The library's: JAX's default for a network, and the highest for a linear model."""
    return (
        contextlib.nullcontext() if workload.is_network else jax.default_matmul_precision("highest")
    )


class Scan:
    """One jitted program, vmapped over step sizes, and by `over_seeds` over the seeds."""

    def __init__(self, workload: Workload, over_seeds: Callable[..., jax.Array]) -> None:
        def sweep(inputs: Any, rates: jax.Array, P: Any) -> jax.Array:
            with _precision(workload):
                return over_seeds(lambda one: _one_seed(workload, rates, P, one), inputs)

        data = jax.device_get([workload.data(seed) for seed in range(workload.seeds)])
        inputs = np.arange(workload.seeds), jax.tree.map(lambda *same: np.stack(same), *data)
        self._arguments = jax.device_put((inputs, workload.rates, workload.preconditioner()))
        self._sweep: Any = jax.jit(sweep)

    def compile(self) -> None:
        self._sweep = self._sweep.lower(*self._arguments).compile()

    def __call__(self) -> np.ndarray:
        return np.asarray(self._sweep(*self._arguments))


class PythonLoop:
    """Python loops over the seeds and steps. A step is jitted, and vmapped over step sizes."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._data = workload, list(map(workload.data, range(workload.seeds)))
        self._rates, self._P = jax.device_put(workload.rates), workload.preconditioner()
        self._start = jax.jit(
            jax.vmap(lambda r, w: (w, _optimizer(workload, r).init(w)), (0, None))
        )
        self._set_up = jax.jit(partial(_set_up, workload))
        self._step = jax.jit(jax.vmap(partial(_step, workload), (None, 0, 0, None)))
        self._loss = jax.jit(jax.vmap(partial(_loss, workload), (0, None, None)))

    def _one_seed(self, seed: int, records: int, steps: int) -> np.ndarray:
        X, y, start = self._data[seed]
        with _precision(self._workload):
            (basis, batches), carry = self._set_up(seed, X), self._start(self._rates, start)
            batches, losses = jax.device_get(batches), [self._loss(carry[0], X, y)]
            for record in range(records):
                for step in range(steps):
                    rows = None if batches is None else batches[record, step]
                    carry = self._step((X, y, self._P, basis), self._rates, carry, rows)
                losses.append(self._loss(carry[0], X, y))
        return np.stack(losses, axis=1)

    def compile(self) -> None:
        self._one_seed(0, 1, 1)

    def __call__(self) -> np.ndarray:
        seeds, records = self._workload.seeds, self._workload.records
        steps = self._workload.steps // records
        return np.stack([self._one_seed(seed, records, steps) for seed in range(seeds)])


PEERS: dict[str, Callable[[Workload], Scan | PythonLoop]] = {
    "vmap": partial(Scan, over_seeds=lambda function, inputs: jax.vmap(function)(inputs)),
    "lax.map": partial(Scan, over_seeds=jax.lax.map),
    "Python loop": PythonLoop,
}
