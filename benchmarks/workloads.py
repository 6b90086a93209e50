"""The benchmark's workloads, and each one as a call of `inorm.sweep`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import implicit_norms as inorm

FULL_MATRIX_EPS = 1e-4


@dataclasses.dataclass(frozen=True)
class Workload:
    optimizer: str
    loss: str
    n: int
    d: int
    largest_rate: float
    projected: bool = False
    ntk: bool = False
    batch_size: int | None = None
    seeds: int = 10
    grid: int = 16
    steps: int = 5000
    records: int = 50

    @property
    def name(self) -> str:
        parts = [self.optimizer + " projected" * self.projected, self.loss]
        parts += [f"{self.n} x {self.d}" + " NTK" * self.ntk]
        return ", ".join(parts + [f"batches of {self.batch_size}"] * bool(self.batch_size))

    @property
    def rates(self) -> np.ndarray:
        return self.largest_rate * np.geomspace(1, 1e-3, self.grid)

    @property
    def flops(self) -> float:
        """Of the plain loop's matrix products."""
        step = 4 * (self.batch_size or self.n) * self.d + 4 * self.n * self.d * self.projected
        step += {"PGD": 2, "Full-matrix Adagrad": 6}.get(self.optimizer, 0) * self.d**2
        return step * self.steps * self.seeds * self.grid

    def data(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows_key, teacher_key = jax.random.split(key)
        if self.ntk:
            X = _sigmoid_features(rows_key, self.n, width=self.d // 22)
        else:
            X = jax.random.normal(rows_key, (self.n, self.d))
        scores = X @ jax.random.normal(teacher_key, (self.d,)) / jnp.linalg.norm(X[0])
        return X, scores if self.loss == "squared" else jnp.sign(scores)

    def preconditioner(self) -> jax.Array | None:
        """A dense Toeplitz matrix, shared by all seeds."""
        if self.optimizer != "PGD":
            return None
        index = jnp.arange(self.d)
        return jax.jit(lambda i: 1 / (1.0 + (i[:, None] - i[None, :]) ** 2))(index)


def _sigmoid_features(key: jax.Array, n: int, width: int) -> jax.Array:
    """The Jacobian of a one-hidden-layer network on 20 inputs: 22 columns a hidden unit."""
    keys = jax.random.split(key, 3)
    x = jnp.hstack([jax.random.normal(keys[0], (n, 20)) / 20**0.5, jnp.ones((n, 1))])
    hidden = jax.nn.sigmoid(x @ jax.random.normal(keys[1], (21, width)))
    slopes = hidden * (1 - hidden) * jax.random.normal(keys[2], (width,))
    return jnp.hstack([(x[:, :, None] * slopes[:, None, :]).reshape(n, -1), hidden]) / width**0.5


WORKLOADS = [
    Workload("GD", "squared", 100, 2200, 0.03),
    Workload("GD", "logistic", 100, 2200, 0.1),
    Workload("GD", "squared", 100, 2200, 2.0, ntk=True),
    Workload("PGD", "logistic", 100, 2200, 0.1, steps=500),
    Workload("Full-matrix Adagrad", "squared", 100, 800, 0.1, seeds=2, grid=4, steps=100),
    Workload("Adagrad", "logistic", 300, 1000, 0.1, projected=True),
    Workload("Adagrad", "logistic", 300, 1000, 0.1),
    Workload("GD", "logistic", 100, 2200, 0.003, batch_size=5),
    Workload("Adagrad", "logistic", 100, 2200, 0.003, batch_size=5),
]


def by_library(workload: Workload) -> Callable[[], Any]:
    P = workload.preconditioner()
    make: Any = {
        "GD": inorm.pgd,
        "PGD": functools.partial(inorm.pgd, preconditioner=jax.jit(inorm.as_preconditioner)(P)),
        "Adagrad": optax.adagrad,
        "Full-matrix Adagrad": functools.partial(inorm.full_matrix_adagrad, eps=FULL_MATRIX_EPS),
    }[workload.optimizer]

    def optimizer(problem: inorm.LinearProblem, rate: jax.Array) -> optax.GradientTransformation:
        if workload.projected:
            return inorm.projected(make(rate), inorm.data_span(problem.X))
        return make(rate)

    return lambda: inorm.sweep(
        lambda key: inorm.LinearProblem(*workload.data(key), loss=workload.loss),
        {"optimizer": optimizer},
        {"rate": workload.rates},
        steps=workload.steps,
        seeds=workload.seeds,
        batch_size=workload.batch_size,
        record=workload.records,
        progress=False,
    )
