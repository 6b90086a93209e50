"""Which steps are recorded, and which examples each step sees.

Every draw is a function of the run's key and the step or epoch, and never of an earlier draw. So a
run is the same however it is cut into blocks, batched with others, or resumed.
"""

import numbers
from collections.abc import Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import require, require_choice, require_count
from implicit_norms.tracing.unbatching import drawing_like_a_loop

# Batches and models have streams of their own, since a problem function gets the seed's key itself.
_BATCH_STREAM = 0x62617463
_MODEL_STREAM = 0x64726F70
_AUGMENT_STREAM = 0x6175676D
_MOST_RECORDS = 10**7

# A number of intervals, or the steps themselves.
RecordLike: TypeAlias = int | Iterable[int]


def recorded_steps(steps: int, record: RecordLike, spacing: str) -> np.ndarray:
    """The sorted steps to record. They always include 0, halfway and the last."""
    require_count(steps, "steps")
    require_choice(spacing, ("linear", "log"), "spacing")
    if isinstance(record, numbers.Number):
        asked = min(int(record), steps) if isinstance(record, numbers.Integral) else record
        count = require_count(asked, "record")
        require(count <= _MOST_RECORDS, f"record must be at most {_MOST_RECORDS:,}.")
        if count == 0:
            chosen = np.zeros(0)
        elif spacing == "log":
            chosen = np.rint(np.geomspace(1, steps, count))
        else:
            chosen = np.rint(np.linspace(0, steps, count + 1))
    else:
        chosen = np.asarray(list(record))  # type: ignore[arg-type]
        if chosen.size and (chosen.dtype.kind not in "iu" or chosen.ndim != 1):
            raise ValueError(f"record must be a count or a list of whole steps, not {record!r}.")
        if chosen.size and (chosen.min() < 0 or chosen.max() > steps):
            raise ValueError(f"The steps in record must lie between 0 and steps={steps}.")
    return np.union1d(chosen, [0, steps // 2, steps]).astype(np.int32)


def check_batch_size(batch_size: int | None, examples: int) -> int | None:
    """The batch size, or None when every step sees every example."""
    if batch_size is None:
        return None
    if require_count(batch_size, "batch_size", 1) > examples:
        raise ValueError(f"batch_size is {batch_size}, but there are only {examples} examples.")
    return None if batch_size == examples else int(batch_size)


def _epoch_order(key: jax.Array, epoch: jax.Array, examples: int) -> jax.Array:
    stream = jax.random.fold_in(jax.random.fold_in(key, _BATCH_STREAM), epoch)
    return jax.random.permutation(stream, jnp.arange(examples, dtype=jnp.int32))


def epoch_orders(key: jax.Array, epochs: jax.Array, examples: int) -> jax.Array:
    return jax.vmap(drawing_like_a_loop(lambda epoch: _epoch_order(key, epoch, examples)))(epochs)


def step_key(key: jax.Array, step: jax.Array) -> jax.Array:
    """The key that a stateful model gets in a step."""
    return jax.random.fold_in(jax.random.fold_in(key, _MODEL_STREAM), step)


def augment_key(key: jax.Array, step: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, _AUGMENT_STREAM), step)


def batch_indices(key: jax.Array, examples: int, batch_size: int, steps: int) -> jax.Array:
    """Lists the mini-batches that `train` uses for a key. A sweep's is `jax.random.key(seed)`.

    Each epoch is a fresh shuffle cut into examples // batch_size whole batches.

    Returns:
        The indices of each step's training examples, shape (steps, batch_size).

    >>> import jax, implicit_norms as inorm
    >>> sorted(inorm.batch_indices(jax.random.key(0), 6, 2, steps=3).ravel().tolist())
    [0, 1, 2, 3, 4, 5]
    """
    require_count(steps, "steps")
    if check_batch_size(batch_size, examples) is None:
        return jnp.tile(jnp.arange(examples, dtype=jnp.int32), (steps, 1))
    batches = examples // batch_size
    epochs = jnp.arange(-(-steps // batches), dtype=jnp.int32)
    orders = epoch_orders(key, epochs, examples)
    return orders[:, : batches * batch_size].reshape(-1, batch_size)[:steps]
