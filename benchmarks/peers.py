"""The sweeps that people write by hand. Each returns the training loss over seed, rate and record.

The first call of one compiles it.
"""

from collections.abc import Callable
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


def _one_seed(workload: Workload, rates: jax.Array, P: Any, inputs: Any) -> jax.Array:
    seed, (X, y, start) = inputs
    basis = jnp.linalg.qr(X.T)[0] if workload.projected else None
    batches = None
    if workload.batch_size:
        key = jax.random.key(seed)
        batches = inorm.batch_indices(key, workload.n, workload.batch_size, workload.steps)
        batches = batches.reshape(workload.records, -1, workload.batch_size)

    def loss(w: Any, X: jax.Array, y: jax.Array) -> jax.Array:
        if workload.is_network:
            return optax.softmax_cross_entropy_with_integer_labels(network(w, X), y).mean()
        if workload.loss == "squared":
            return jnp.mean((X @ w - y) ** 2) / 2
        return jnp.mean(jax.nn.softplus(-y * (X @ w)))

    def one_run(rate: jax.Array) -> jax.Array:
        dense = workload.optimizer == "inorm.full_matrix_adagrad"
        optimizer = _dense_adagrad(rate) if dense else workload.stock_optimizer(rate)

        def step(carry: Any, rows: Any) -> tuple[Any, None]:
            w, state = carry
            g = jax.grad(loss)(w, X, y) if rows is None else jax.grad(loss)(w, X[rows], y[rows])
            updates, state = optimizer.update(g if P is None else g @ P, state, w)
            w = optax.apply_updates(w, updates)
            return (w if basis is None else basis @ (w @ basis), state), None

        def segment(carry: Any, rows: Any) -> tuple[Any, jax.Array]:
            carry, _ = jax.lax.scan(step, carry, rows, workload.steps // workload.records)
            return carry, loss(carry[0], X, y)

        _, losses = jax.lax.scan(segment, (start, optimizer.init(start)), batches, workload.records)
        return jnp.append(loss(start, X, y), losses)

    return jax.vmap(one_run)(rates)


class Peer:
    """One jitted program, vmapped over step sizes, and by `over_seeds` over the seeds."""

    def __init__(self, workload: Workload, over_seeds: Callable[..., jax.Array]) -> None:
        def sweep(inputs: Any, rates: jax.Array, P: Any) -> jax.Array:
            return over_seeds(lambda one: _one_seed(workload, rates, P, one), inputs)

        data = jax.device_get([workload.data(seed) for seed in range(workload.seeds)])
        inputs = np.arange(workload.seeds), jax.tree.map(lambda *same: np.stack(same), *data)
        self._arguments = jax.device_put((inputs, workload.rates, workload.preconditioner()))
        self._sweep: Any = jax.jit(sweep)

    def compile(self) -> None:
        self._sweep = self._sweep.lower(*self._arguments).compile()

    def __call__(self) -> np.ndarray:
        return np.asarray(self._sweep(*self._arguments))


OVER_SEEDS = {"vmap": lambda function, inputs: jax.vmap(function)(inputs), "lax.map": jax.lax.map}
