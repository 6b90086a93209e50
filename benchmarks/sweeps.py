"""`inorm.sweep` beside two hand-written jitted Optax sweeps, in one run.

Float32, 10 seeds x 16 step sizes, warm, with data generation timed on both sides. Each side records
the training loss at the same 51 steps. Run it on an otherwise idle machine: about five minutes.
"""

import argparse
import dataclasses
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import implicit_norms as inorm

SEEDS, RECORDS = 10, 50


@dataclasses.dataclass(frozen=True)
class Workload:
    optimizer: str
    loss: str
    n: int
    d: int
    largest_rate: float
    projected: bool = False

    @property
    def name(self) -> str:
        projection = " projected every step" if self.projected else ""
        return f"{self.optimizer}{projection}, {self.loss}, {self.n} x {self.d}"

    @property
    def rates(self) -> np.ndarray:
        return self.largest_rate * np.geomspace(1e-3, 1, 16, dtype=np.float32)

    def data(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows_key, teacher_key = jax.random.split(key)
        X = jax.random.normal(rows_key, (self.n, self.d))
        scores = X @ jax.random.normal(teacher_key, (self.d,)) / self.d**0.5
        return X, scores if self.loss == "squared" else jnp.sign(scores)


WORKLOADS = [
    Workload("GD", "squared", 100, 2200, 0.03),
    Workload("GD", "logistic", 100, 2200, 0.1),
    Workload("Adagrad", "logistic", 300, 1000, 0.1, projected=True),
    Workload("Adagrad", "logistic", 300, 1000, 0.1),
]


def by_hand(workload: Workload, steps: int, map_seeds: bool) -> Callable[[], Any]:
    def one_seed(seed: jax.Array) -> jax.Array:
        X, y = workload.data(jax.random.key(seed))
        basis = jnp.linalg.qr(X.T)[0] if workload.projected else None

        def loss(w: jax.Array) -> jax.Array:
            if workload.loss == "squared":
                return jnp.mean((X @ w - y) ** 2) / 2
            return jnp.mean(jax.nn.softplus(-y * (X @ w)))

        def one_run(rate: jax.Array) -> jax.Array:
            optimizer = (optax.sgd if workload.optimizer == "GD" else optax.adagrad)(rate)

            def step(carry: Any, _: None) -> tuple[Any, None]:
                w, state = carry
                updates, state = optimizer.update(jax.grad(loss)(w), state)
                w = optax.apply_updates(w, updates)
                return (w if basis is None else basis @ (w @ basis), state), None

            def segment(carry: Any, _: None) -> tuple[Any, jax.Array]:
                carry, _ = jax.lax.scan(step, carry, None, steps // RECORDS)
                return carry, loss(carry[0])

            w = jnp.zeros(workload.d)
            return jnp.append(
                loss(w), jax.lax.scan(segment, (w, optimizer.init(w)), None, RECORDS)[1]
            )

        return jax.vmap(one_run)(jnp.asarray(workload.rates))

    seeds = jnp.arange(SEEDS)
    function = (lambda seeds: jax.lax.map(one_seed, seeds)) if map_seeds else jax.vmap(one_seed)
    compiled = jax.jit(function).lower(seeds).compile()
    return lambda: np.asarray(compiled(seeds))


def by_library(workload: Workload, steps: int) -> Any:
    def optimizer(problem: inorm.LinearProblem, rate: jax.Array) -> optax.GradientTransformation:
        plain = (inorm.pgd if workload.optimizer == "GD" else optax.adagrad)(rate)
        return inorm.projected(plain, inorm.data_span(problem.X)) if workload.projected else plain

    return inorm.sweep(
        lambda key: inorm.LinearProblem(*workload.data(key), loss=workload.loss),
        {"optimizer": optimizer},
        {"rate": workload.rates},
        steps=steps,
        seeds=SEEDS,
        record=RECORDS,
        progress=False,
    )


def timed(function: Callable[[], Any], seconds: float = 3.0) -> tuple[float, Any]:
    """The median time of as many calls as start within `seconds`, and the last result."""
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def row(workload: Workload, steps: int) -> str:
    by_library(workload, steps)
    ours, result = timed(lambda: by_library(workload, steps))
    vmapped, _ = timed(by_hand(workload, steps, map_seeds=False))
    mapped, expected = timed(by_hand(workload, steps, map_seeds=True))
    np.testing.assert_allclose(result.train_loss[0], expected, rtol=1e-3, atol=1e-6)
    cells = [f"{seconds:.3g} s" for seconds in (vmapped, mapped, ours)]
    ratio = f"{min(vmapped, mapped) / ours:.1f}x"
    return f"| {' | '.join([workload.name, result.route.item(), *cells, ratio])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help=f"a multiple of {RECORDS}")
    steps = parser.parse_args().steps
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print("| Workload | Route | vmap | lax.map | sweep | Speed-up |\n|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        print(row(workload, steps), flush=True)


if __name__ == "__main__":
    main()
