"""Adam and Adagrad on the squared loss, for all outputs and step sizes at once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from implicit_norms.core.arrays import precise
from implicit_norms.core.compiler import jit
from implicit_norms.linalg.host import float64_on_cpu, pad

ADAPTIVE_STEPS = 300
# Each optimizer's direction, and its step sizes in units of 1 / sqrt(d).
ADAPTIVE = {
    "Adam": (optax.scale_by_adam(), np.geomspace(1e-4, 1e-1, 4)),
    "Adagrad": (optax.scale_by_rss(0.0, 1e-20), np.geomspace(1e-3, 1, 4)),
}


@jit(static_argnums=0)
@precise
def _descend(name: str, X: jax.Array, Y: jax.Array, rates: jax.Array) -> jax.Array:
    """Least squares from zero, for one output and step size a row. Zero rows of X do nothing."""
    direction, (n, d) = ADAPTIVE[name][0], X.shape
    gram, pull = X.T @ X if d <= n else None, Y @ X

    def step(_: int, carry: tuple[jax.Array, optax.OptState]) -> tuple[jax.Array, optax.OptState]:
        W, state = carry
        gradient = (W @ X.T - Y) @ X if gram is None else W @ gram - pull
        update, state = direction.update(gradient, state)
        return W - rates[:, None] * jnp.asarray(update), state

    start = jnp.zeros_like(pull)
    return jax.lax.fori_loop(0, ADAPTIVE_STEPS, step, (start, direction.init(start)))[0]


def adaptive_weights(name: str, X: np.ndarray, Y: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Shape (step sizes, d, k). X is padded to `shape`, so that all folds share one program."""
    rates, d, k = ADAPTIVE[name][1], X.shape[1], Y.shape[1]
    x_size, y_size = (np.sqrt(np.mean(array**2)) or 1.0 for array in (X, Y))
    arrays = (
        pad(X / x_size, *shape),
        np.tile(pad(Y / y_size, shape[0], k).T, (len(rates), 1)),
        np.repeat(rates, k) / np.sqrt(d),
    )
    with float64_on_cpu():
        W = np.asarray(_descend(name, *(array.astype(np.float32) for array in arrays)), float)
    return W[:, :d].reshape(len(rates), k, d).transpose(0, 2, 1) * y_size / x_size
