"""A free intercept for each class, which the solvers for margins need not carry along.

Given the weights, the best intercepts have a closed form. In the dual they ask only that each class
is pushed as much as it pushes, which Newton's steps preserve.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import safe_divide
from implicit_norms.core.pytrees import Node


class Intercepts(Node):
    """Constraint m gains `bounds[m]` times the intercept of class `own[m]` less that of its rival.

    Every ordered pair of different classes has a constraint.
    """

    _static = ("classes",)

    def __init__(self, own: Array, rival: Array, classes: int, bounds: Array) -> None:
        self.own, self.rival, self.classes, self.bounds = own, rival, classes, bounds

    @property
    def _contrasts(self) -> Array:
        own, rival = jax.nn.one_hot(jnp.stack([self.own, self.rival]), self.classes)
        return self.bounds[:, None] * (own - rival).astype(self.bounds.dtype)

    @property
    def columns(self) -> Array:
        """Independent columns, since adding one number to all intercepts changes nothing."""
        return self._contrasts[:, 1:]

    @property
    def _pairs(self) -> Array:
        return self.own * self.classes + self.rival

    def best(self, image: Array) -> Array:
        """The intercepts, of sum zero, that most raise the least entry of `image` over `bounds`.

        That least entry becomes the least mean of the classes' leads round a cycle, by Karp's
        algorithm, and the shortest paths that it finds are the intercepts.
        """
        k = self.classes
        leads = jnp.full(k * k, jnp.inf, image.dtype).at[self._pairs].min(image / self.bounds)

        def extend(paths: Array, _: None) -> tuple[Array, Array]:
            return jnp.min(paths[:, None] + leads.reshape(k, k), axis=0), paths

        longest, paths = lax.scan(extend, jnp.zeros(k, image.dtype), length=k)
        steps = jnp.arange(k, dtype=image.dtype)[:, None]
        least_mean = jnp.min(jnp.max((longest[None, :] - paths) / (k - steps), axis=0))
        intercepts = jnp.min(paths - steps * least_mean, axis=0)
        return intercepts - jnp.mean(intercepts)

    def raised(self, image: Array) -> Array:
        """`image`, with the best intercepts."""
        return image + self._contrasts @ self.best(image)

    def balanced(self, duals: Array) -> Array:
        """The duals, raised until they are orthogonal to the `columns`."""
        net = duals @ self._contrasts
        short, spare = jnp.maximum(-net, 0), jnp.maximum(net, 0)
        flow = short[self.own] * safe_divide(spare, jnp.sum(spare))[self.rival]
        counts = jnp.zeros(self.classes**2, duals.dtype).at[self._pairs].add(1)
        return duals + flow / (counts[self._pairs] * self.bounds)
