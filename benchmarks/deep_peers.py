"""Three ways to train a network by hand. Each returns the validation loss by rate and record."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from deep_workloads import IGNORED, Workload

import implicit_norms as inorm


def _loss(workload: Workload, params: Any, state: Any, split: Any, training: bool) -> Any:
    x, y = split
    if state is None:
        logits = workload.apply(params, x)
    else:
        logits, state = workload.apply(params, state, x, None, training)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(y, 0))
    return losses.mean(where=y != IGNORED), state


def _step(workload: Workload, split: Any, rate: jax.Array, carry: Any, rows: jax.Array) -> Any:
    (params, state, moments), batch = carry, [part[rows] for part in split]
    gradient, state = jax.grad(_loss, 1, has_aux=True)(workload, params, state, batch, True)
    updates, moments = optax.adam(rate).update(gradient, moments)
    return optax.apply_updates(params, updates), state, moments


def _score(workload: Workload, split: Any, carry: Any) -> jax.Array:
    return _loss(workload, *carry[:2], split, False)[0]


def _arguments(workload: Workload) -> tuple[Any, Any, Any, jax.Array]:
    """The first carry, both splits, and the rows of each step in each half of the run."""
    start, state, training, validation = workload.data()
    sizes = workload.examples, workload.batch_size, workload.steps
    batches = inorm.batch_indices(jax.random.key(0), *sizes).reshape(2, -1, workload.batch_size)
    return (start, state, optax.adam(1.0).init(start)), training, validation, batches


class PythonLoop:
    """One run after another, with a jitted call for each step."""

    def __init__(self, workload: Workload) -> None:
        *self._arguments, batches = _arguments(workload)
        self._batches, self._rates = (
            np.asarray(batches),
            jax.device_put(list(workload.learning_rates)),
        )
        self._step = jax.jit(functools.partial(_step, workload))
        self._score = jax.jit(functools.partial(_score, workload))

    def _run(self, rate: jax.Array, batches: np.ndarray) -> list[jax.Array]:
        carry, training, validation = self._arguments
        losses = [self._score(validation, carry)]
        for half in batches:
            for rows in half:
                carry = self._step(training, rate, carry, rows)
            losses.append(self._score(validation, carry))
        return losses

    def compile(self) -> None:
        jax.block_until_ready(self._run(self._rates[0], self._batches[:1, :1]))

    def __call__(self) -> np.ndarray:
        return np.array([self._run(rate, self._batches) for rate in self._rates])


class Scan:
    """One jitted program, which goes over the step sizes by `over_rates`."""

    def __init__(self, workload: Workload, over_rates: Callable[..., jax.Array]) -> None:
        def run(first: Any, training: Any, validation: Any, batches: Any, rate: Any) -> jax.Array:
            def step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
                return _step(workload, training, rate, carry, rows), None

            def half(carry: Any, batches: jax.Array) -> tuple[Any, jax.Array]:
                carry, _ = jax.lax.scan(step, carry, batches)
                return carry, _score(workload, validation, carry)

            _, losses = jax.lax.scan(half, first, batches)
            return jnp.append(_score(workload, validation, first), losses)

        def sweep(rates: jax.Array, *arguments: Any) -> jax.Array:
            return over_rates(functools.partial(run, *arguments), rates)

        self._arguments = jax.device_put(workload.learning_rates), *_arguments(workload)
        self._sweep: Any = jax.jit(sweep)

    def compile(self) -> None:
        self._sweep = self._sweep.lower(*self._arguments).compile()

    def __call__(self) -> np.ndarray:
        return np.asarray(self._sweep(*self._arguments))


PEERS: dict[str, Callable[[Workload], PythonLoop | Scan]] = {
    "Python loop": PythonLoop,
    "vmap": functools.partial(Scan, over_rates=lambda function, rates: jax.vmap(function)(rates)),
    "lax.map": functools.partial(Scan, over_rates=jax.lax.map),
}
