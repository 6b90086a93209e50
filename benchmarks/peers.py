"""The sweeps that people write by hand. Each returns the training loss over seed, rate and record.

Building one compiles it, so that calling it is warm.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from workloads import FULL_MATRIX_EPS, Workload

import implicit_norms as inorm

Peer = Callable[[], np.ndarray]


def _dense_adagrad(rate: jax.Array) -> optax.GradientTransformation:
    def update(g: jax.Array, outer: jax.Array, params: Any = None) -> tuple[jax.Array, jax.Array]:
        outer = outer + jnp.outer(g, g)
        values, vectors = jnp.linalg.eigh(outer)
        return -rate * vectors @ (g @ vectors / jnp.sqrt(jnp.abs(values) + FULL_MATRIX_EPS)), outer

    return optax.GradientTransformation(lambda w: jnp.zeros((w.size, w.size)), update)


def _seed_data(workload: Workload, seed: jax.Array) -> tuple[Any, ...]:
    key = jax.random.key(seed)
    X, y = workload.data(key)
    basis = jnp.linalg.qr(X.T)[0] if workload.projected else None
    batches = None
    if workload.batch_size:
        batches = inorm.batch_indices(key, workload.n, workload.batch_size, workload.steps)
        batches = batches.reshape(workload.records, -1, workload.batch_size)
    return X, y, basis, batches


def _one_run(workload: Workload, data: Any, P: Any, rate: jax.Array) -> jax.Array:
    X, y, basis, batches = data
    by_name: Any = {"Adagrad": optax.adagrad, "Full-matrix Adagrad": _dense_adagrad}
    optimizer = by_name.get(workload.optimizer, optax.sgd)(rate)

    def loss(w: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
        if workload.loss == "squared":
            return jnp.mean((X @ w - y) ** 2) / 2
        return jnp.mean(jax.nn.softplus(-y * (X @ w)))

    def step(carry: Any, rows: Any) -> tuple[Any, None]:
        w, state = carry
        g = jax.grad(loss)(w, X, y) if rows is None else jax.grad(loss)(w, X[rows], y[rows])
        updates, state = optimizer.update(g if P is None else g @ P, state)
        w = optax.apply_updates(w, updates)
        return (w if basis is None else basis @ (w @ basis), state), None

    def segment(carry: Any, rows: Any) -> tuple[Any, jax.Array]:
        carry, _ = jax.lax.scan(step, carry, rows, workload.steps // workload.records)
        return carry, loss(carry[0], X, y)

    w = jnp.zeros(workload.d)
    _, losses = jax.lax.scan(segment, (w, optimizer.init(w)), batches, workload.records)
    return jnp.append(loss(w, X, y), losses)


def _jitted(workload: Workload, over_seeds: Any) -> Peer:
    def sweep(seeds: jax.Array, rates: jax.Array, P: Any) -> jax.Array:
        def one_seed(seed: jax.Array) -> jax.Array:
            data = _seed_data(workload, seed)
            return jax.vmap(lambda rate: _one_run(workload, data, P, rate))(rates)

        return over_seeds(one_seed, seeds)

    arguments = jnp.arange(workload.seeds), jnp.asarray(workload.rates), workload.preconditioner()
    compiled = jax.jit(sweep).lower(*arguments).compile()
    return lambda: np.asarray(compiled(*arguments))


def vmapped(workload: Workload) -> Peer:
    """One program, vmapped over seeds and step sizes."""
    return _jitted(workload, lambda function, seeds: jax.vmap(function)(seeds))


def mapped(workload: Workload) -> Peer:
    """One program: `lax.map` over seeds, vmapped over step sizes."""
    return _jitted(workload, jax.lax.map)


def python_loop(workload: Workload) -> Peer:
    """A Python loop over one jitted run."""
    P, rates = workload.preconditioner(), list(jnp.asarray(workload.rates))
    make = jax.jit(lambda seed: _seed_data(workload, seed))
    run = jax.jit(lambda *inputs: _one_run(workload, *inputs)).lower(make(0), P, rates[0]).compile()
    return lambda: np.array(
        [[run(data, P, rate) for rate in rates] for data in map(make, range(workload.seeds))]
    )


def batched_numpy(workload: Workload) -> Peer:
    """NumPy, a seed at a time, with the step sizes batched into matrix products."""
    make = jax.jit(lambda seed: _seed_data(workload, seed))
    dtype, P = make(0)[0].dtype, workload.preconditioner()
    rates, P = workload.rates.astype(dtype)[:, None], None if P is None else np.asarray(P)
    squared, interval = workload.loss == "squared", workload.steps // workload.records

    def one_seed(seed: int) -> np.ndarray:
        X, y, basis, batches = jax.device_get(make(seed))
        W, memory = np.zeros((workload.grid, workload.d), dtype), 0.0

        def loss() -> np.ndarray:
            f = W @ X.T
            return np.mean((f - y) ** 2 / 2 if squared else np.logaddexp(0, -y * f), axis=1)

        losses = [loss()]
        for record in range(workload.records):
            for step in range(interval):
                rows = slice(None) if batches is None else batches[record, step]
                A, b = X[rows], y[rows]
                f = W @ A.T
                G = (f - b if squared else -b * scipy.special.expit(-b * f)) / len(b) @ A
                if workload.optimizer == "Adagrad":
                    memory = memory + G * G
                    G /= np.sqrt(memory + (0.1 + 1e-7))
                elif workload.optimizer == "Full-matrix Adagrad":
                    memory = memory + G[:, :, None] * G[:, None, :]
                    values, V = np.linalg.eigh(memory)
                    scaled = (G[:, None] @ V)[:, 0] / np.sqrt(np.abs(values) + FULL_MATRIX_EPS)
                    G = (V @ scaled[..., None])[..., 0]
                W -= rates * (G if P is None else G @ P)
                W = W if basis is None else W @ basis @ basis.T
            losses.append(loss())
        return np.stack(losses, axis=1)

    return lambda: np.array([one_seed(seed) for seed in range(workload.seeds)])


PEERS = {"vmap": vmapped, "lax.map": mapped, "Python loop": python_loop, "NumPy": batched_numpy}
