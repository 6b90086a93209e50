"""Independent references, in NumPy float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def gaussian(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def with_spectrum(seed, n, d, singular_values):
    rank = len(singular_values)
    U, V = np.linalg.qr(gaussian(seed, n, rank))[0], np.linalg.qr(gaussian(seed + 1, d, rank))[0]
    return (U * singular_values) @ V.T


def definite(seed, d):
    A = gaussian(seed, d, d)
    return A @ A.T / d + 0.5 * np.eye(d)


def dense_power(P, exponent):
    values, vectors = np.linalg.eigh(P)
    return (vectors * values**exponent) @ vectors.T


def projector(X, P=None):
    P = np.eye(X.shape[1]) if P is None else P
    root = dense_power(P, 0.5)
    return root @ np.linalg.pinv(X @ root, rcond=1e-12) @ X


def sigmoid_features(x, width, seed=0):
    """The Jacobian of a one-hidden-layer sigmoid network, written out by hand."""
    W, v = gaussian(seed, x.shape[1], width), gaussian(seed + 1, width)
    hidden = 1 / (1 + np.exp(-x @ W / x.shape[1] ** 0.5))
    inner = x[:, :, None] * (hidden * (1 - hidden) * v)[:, None, :] / x.shape[1] ** 0.5
    return np.hstack([inner.reshape(len(x), -1), hidden]) / width**0.5


LOSSES = {
    "squared": (lambda f, y: (f - y) ** 2 / 2, lambda f, y: f - y),
    "logistic": (lambda f, y: np.logaddexp(0, -y * f), lambda f, y: -y / (1 + np.exp(y * f))),
    "exponential": (lambda f, y: np.exp(-y * f), lambda f, y: -y * np.exp(-y * f)),
    "squared_hinge": (
        lambda f, y: np.maximum(0, 1 - y * f) ** 2,
        lambda f, y: -2 * y * np.maximum(0, 1 - y * f),
    ),
}


def mean_loss(loss, X, y, w):
    return LOSSES[loss][0](X @ w, y).sum() / len(y)


def gradient(loss, X, y, w):
    return X.T @ LOSSES[loss][1](X @ w, y) / len(y)


def descend(X, y, rate, steps, *, loss="squared", P=None, w0=None, momentum=0, nesterov=False,
            adagrad=False, project=lambda w: w, batches=None):  # fmt: skip
    """Every iterate of projected heavy-ball PGD, or of Optax's default Adagrad."""
    w = np.zeros(X.shape[1:] + y.shape[1:], X.dtype) if w0 is None else w0
    velocity, squares, path = 0, 0.1, [w]
    with np.errstate(all="ignore"):
        for step in range(steps):
            rows = slice(None) if batches is None else batches[step]
            g = gradient(loss, X[rows], y[rows], w)
            if adagrad:
                squares = squares + g**2
                g = g / np.sqrt(squares + 1e-7)
            g = g if P is None else P @ g
            velocity = momentum * velocity + g
            w = project(w - rate * (g + momentum * velocity if nesterov else velocity))
            path.append(w)
    return np.array(path)


def optax_loop(optimizer, loss, params, steps):
    """A user's own jitted loop. Returns the final parameters and state."""

    def step(carry, _):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grad, "value_fn": loss}
        updates, state = optax.with_extra_args_support(optimizer).update(
            grad, state, params, **extra
        )
        return (optax.apply_updates(params, updates), state), None

    params = jax.tree.map(jnp.asarray, params)
    return jax.lax.scan(step, (params, optimizer.init(params)), None, steps)[0]


def assert_derivatives(function, *args, step=1e-6, tolerance=1e-5):
    """Forward and reverse derivatives along a random direction equal central differences."""
    args = tuple(jnp.asarray(arg, jnp.float64) for arg in args)
    directions = tuple(jnp.asarray(gaussian(90 + i, *a.shape)) for i, a in enumerate(args))

    @jax.jit
    def derivatives(*args):
        value, forward = jax.jvp(function, args, directions)
        cotangent = jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape)
        pulled = jax.vjp(function, *args)[1](cotangent)
        return value, forward, cotangent, sum(map(jnp.vdot, pulled, directions))

    def moved(sign):
        return derivatives(*(a + sign * step * v for a, v in zip(args, directions, strict=True)))[0]

    _, forward, cotangent, reverse = derivatives(*args)
    expected = (moved(1) - moved(-1)) / (2 * step)
    assert relative_error(forward, expected) < tolerance
    scale = np.linalg.norm(expected) * np.linalg.norm(cotangent)
    assert abs(reverse - np.vdot(cotangent, expected)) < tolerance * scale
