"""The benchmark's workloads, their data, and each one as a call of `inorm.sweep`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import implicit_norms as inorm

FULL_MATRIX_EPS = 1e-4
HIDDEN_UNITS = 64


@dataclasses.dataclass(frozen=True)
class Workload:
    optimizer: str
    loss: str
    n: int
    d: int
    largest_rate: float
    projected: bool = False
    features: str = "Gaussian"
    batch_size: int | None = None
    seeds: int = 10
    grid: int = 16
    steps: int = 5000
    records: int = 50

    @property
    def name(self) -> str:
        parts = [f"{self.optimizer} projected" if self.projected else self.optimizer, self.loss]
        parts.append(f"{self.n} x {self.d}")
        parts += [] if self.features == "Gaussian" else [self.features]
        return ", ".join(parts + ([f"batches of {self.batch_size}"] if self.batch_size else []))

    @property
    def is_network(self) -> bool:
        return self.features == "MLP on digits"

    @property
    def rates(self) -> np.ndarray:
        return self.largest_rate * np.geomspace(1, 1e-3, self.grid)

    def data(self, seed: int) -> tuple[jax.Array, jax.Array, Any]:
        """X, y and the start, on the device. Both sides get them ready made."""
        rng = np.random.default_rng(seed)
        if self.is_network:
            x, y = (array[: self.n] for array in load_digits(return_X_y=True))
            shapes = [(self.d, HIDDEN_UNITS), (HIDDEN_UNITS, 10)]
            layers = [(rng.normal(size=s) / s[0] ** 0.5, np.zeros(s[1])) for s in shapes]
            return jax.device_put((x / 16, y, layers))
        if self.features == "NTK":
            X = _sigmoid_features(rng, self.n, width=self.d // 22)
        else:
            X = rng.normal(size=(self.n, self.d))
        scores = X @ rng.normal(size=self.d) / np.linalg.norm(X[0])
        scores += rng.normal(size=self.n) / 10 if self.n > self.d else 0
        return jax.device_put((X, scores if self.loss == "squared" else np.sign(scores), 0 * X[0]))

    def preconditioner(self) -> jax.Array | None:
        """A dense Toeplitz matrix, shared by all seeds."""
        if self.optimizer != "inorm.pgd with a dense P":
            return None
        index = np.arange(self.d)
        return jax.device_put(1 / (1.0 + (index[:, None] - index[None, :]) ** 2))

    def stock_optimizer(self, rate: jax.Array) -> optax.GradientTransformation:
        """Optax's own form of it, less any preconditioner or projection."""
        if self.optimizer == "recipe":
            schedule = optax.cosine_decay_schedule(rate, self.steps)
            links = optax.clip_by_global_norm(1.0), optax.add_decayed_weights(1e-3)
            return optax.chain(*links, optax.sgd(schedule, momentum=0.9))
        stock = {"optax.adam": optax.adam, "optax.adagrad": optax.adagrad}
        return stock.get(self.optimizer, optax.sgd)(rate)


def network(layers: Any, x: jax.Array) -> jax.Array:
    (inner, inner_bias), (outer, outer_bias) = layers
    return jnp.tanh(x @ inner + inner_bias) @ outer + outer_bias


def _sigmoid_features(rng: np.random.Generator, n: int, width: int) -> np.ndarray:
    """The Jacobian of a one-hidden-layer network on 20 inputs: 22 columns a hidden unit."""
    x = np.hstack([rng.normal(size=(n, 20)) / 20**0.5, np.ones((n, 1))])
    hidden = 1 / (1 + np.exp(-x @ rng.normal(size=(21, width))))
    slopes = hidden * (1 - hidden) * rng.normal(size=width)
    return np.hstack([(x[:, :, None] * slopes[:, None, :]).reshape(n, -1), hidden]) / width**0.5


WORKLOADS = [
    Workload("optax.sgd", "squared", 100, 2200, 0.03),
    Workload("recipe", "squared", 100, 2200, 0.03),
    Workload("recipe", "logistic", 100, 2200, 0.1),
    Workload("optax.adam", "squared", 10_000, 100, 0.01, seeds=2, steps=2000),
    Workload("optax.adam", "softmax", 1500, 64, 0.01, features="MLP on digits", batch_size=32),
    Workload("inorm.pgd", "squared", 100, 2200, 0.03),
    Workload("inorm.pgd", "logistic", 100, 2200, 0.1),
    Workload("inorm.pgd", "squared", 100, 2200, 2.0, features="NTK"),
    Workload("inorm.pgd with a dense P", "logistic", 100, 2200, 0.1, steps=500),
    Workload("inorm.full_matrix_adagrad", "squared", 100, 800, 0.1, seeds=2, grid=4, steps=100),
    Workload("optax.adagrad", "logistic", 300, 1000, 0.1, projected=True),
    Workload("optax.adagrad", "logistic", 300, 1000, 0.1),
    Workload("inorm.pgd", "logistic", 100, 2200, 0.003, batch_size=5),
    Workload("optax.adagrad", "logistic", 100, 2200, 0.003, batch_size=5),
]


def by_library(workload: Workload) -> Callable[[], Any]:
    """The call that is timed makes the problems from the ready arrays, as a user's would."""
    data, P = [workload.data(seed) for seed in range(workload.seeds)], workload.preconditioner()
    make: Any = {
        "inorm.pgd": inorm.pgd,
        "inorm.pgd with a dense P": functools.partial(
            inorm.pgd, preconditioner=None if P is None else inorm.Dense(P)
        ),
        "inorm.full_matrix_adagrad": functools.partial(
            inorm.full_matrix_adagrad, eps=FULL_MATRIX_EPS
        ),
    }.get(workload.optimizer, workload.stock_optimizer)

    def optimizer(problem: inorm.LinearProblem, rate: jax.Array) -> optax.GradientTransformation:
        if workload.projected:
            return inorm.projected(make(rate), inorm.data_span(problem.X))
        return make(rate)

    def problem(X: jax.Array, y: jax.Array, start: Any) -> Any:
        if workload.is_network:
            return inorm.ModelProblem(network, start, X, y, workload.loss)
        return inorm.LinearProblem(X, y, workload.loss)

    return lambda: inorm.sweep(
        [problem(*one) for one in data] if workload.seeds > 1 else problem(*data[0]),
        {"optimizer": optimizer},
        {"rate": workload.rates},
        steps=workload.steps,
        batch_size=workload.batch_size,
        record=workload.records,
        progress=False,
    )
