"""A pruned search beside a hand-written vmapped sweep of every trial. Run it on an idle machine."""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import loguniform, uniform
from sklearn.datasets import load_digits
from timing import in_new_process, timed
from workloads import WORKLOADS, network

import implicit_norms as inorm

MLP, STEPS, RECORDS = WORKLOADS[4], 2700, 27
SPACES = {
    "learning_rate": loguniform(1e-4, 1e-1),
    "weight_decay": loguniform(1e-4, 1),
    "b1": uniform(0.5, 0.49),
}
TRIALS = inorm.sample_trials(81, **SPACES)


def _data() -> tuple[Any, ...]:
    x, y = (array[MLP.n :] for array in load_digits(return_X_y=True))
    return *MLP.data(0), jax.device_put((x / 16, y))


def by_library() -> Callable[[], int]:
    x, y, start, validation = _data()

    def search() -> int:
        result = inorm.sweep(
            inorm.ModelProblem(network, start, x, y, "softmax", validation),
            {"adamw": optax.adamw},
            trials=TRIALS,
            prune=inorm.halving("validation_loss"),
            steps=STEPS,
            record=RECORDS,
            batch_size=MLP.batch_size,
            metrics=["validation_loss"],
            progress=False,
        )
        return inorm.select_best(result, "validation_loss").trial.item()

    return search


def by_hand(over_trials: Callable[..., jax.Array]) -> Callable[[], np.ndarray]:
    """Returns each trial's last validation loss."""

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network(params, x), y).mean()

    @jax.jit
    def sweep(x: jax.Array, y: jax.Array, start: Any, validation: Any, trials: Any) -> jax.Array:
        batches = inorm.batch_indices(jax.random.key(0), MLP.n, MLP.batch_size, STEPS)

        def one_trial(trial: dict[str, jax.Array]) -> jax.Array:
            optimizer = optax.adamw(**trial)

            def step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
                params, state = carry
                gradient = jax.grad(loss)(params, x[rows], y[rows])
                updates, state = optimizer.update(gradient, state, params)
                return (optax.apply_updates(params, updates), state), None

            def segment(carry: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
                carry, _ = jax.lax.scan(step, carry, rows)
                return carry, loss(carry[0], *validation)

            first = (start, optimizer.init(start))
            return jax.lax.scan(segment, first, batches.reshape(RECORDS, -1, MLP.batch_size))[1]

        return over_trials(one_trial, trials)

    arguments = (*_data(), {name: jnp.asarray(column) for name, column in TRIALS.items()})
    return lambda: np.asarray(sweep(*arguments))[:, -1]


SIDES: dict[str, Callable[[], Callable[[], Any]]] = {
    "library": by_library,
    "vmap": lambda: by_hand(lambda function, trials: jax.vmap(function)(trials)),
    "lax.map": lambda: by_hand(jax.lax.map),
}


def measure(side: str) -> tuple[float, float, Any]:
    import xarray  # noqa: F401  (imports are timed on neither side)

    call = SIDES[side]()
    return timed(call, 0)[0], *timed(call, 3)


def main() -> None:
    (first, warm, winner), *peers = (in_new_process(measure, side) for side in SIDES)
    row: dict[str, Any] = {"warm": warm, "first": first}
    for name, (peer_first, peer_warm, _) in zip(list(SIDES)[1:], peers, strict=True):
        row |= {f"{name} warm": peer_warm, f"{name} first": peer_first}
    losses = peers[0][2]
    row["warm speed-up"] = min(peer[1] for peer in peers) / warm
    row["first speed-up"] = min(peer[0] for peer in peers) / first
    row["winner's rank"] = 1 + int(np.sum(losses < losses[winner]))
    row["winner's loss"], row["best loss"] = float(losses[winner]), float(np.nanmin(losses))
    print(json.dumps(row, indent=1))


if __name__ == "__main__":
    main()
