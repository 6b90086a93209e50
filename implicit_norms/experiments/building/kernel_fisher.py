"""Powers of a dense network's damped Fisher matrix, from the kernel of its inputs.

With m inputs, F = J'J / m has the nonzero eigenvalues of the m x m matrix J J' / m. Each example's
gradient in a dense layer is an outer product, so that matrix costs m² times the layers' widths,
where factorising J, as `natural_gradient` does for any model, costs m² times the parameters.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import precise
from implicit_norms.core.checks import is_concrete
from implicit_norms.core.types import Params, ScalarLike, Updates
from implicit_norms.experiments.building.networks import Architecture, build_layers, build_network


class Factors(NamedTuple):
    """The point at which F is taken, and a Cholesky factor or weighted eigenvectors."""

    params: Params
    matrix: jax.Array
    weights: jax.Array | None


class _State(NamedTuple):
    step: jax.Array
    factors: Factors


def _kernel(network: Architecture, params: Params, inputs: jax.Array) -> jax.Array:
    """J J', for a network with one output."""
    layers = build_layers(network)

    def output(shifts: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        x, seen = inputs, []
        for index, (layer, own) in enumerate(zip(layers, params, strict=True)):
            if index % 2:  # an activation
                x = layer.apply(own, x)
            else:
                seen.append(x)
                x = layer.apply(own, x) + shifts[index // 2]
        return x.sum(), seen

    shifts = [jnp.zeros((len(inputs), width), inputs.dtype) for width in (*network.hidden, 1)]
    slopes, seen = jax.grad(output, has_aux=True)(shifts)
    terms = (
        (slope @ slope.T) * (x @ x.T * (network.weight_std**2 / x.shape[1]) + network.bias_std**2)
        for slope, x in zip(slopes, seen, strict=True)
    )
    return jnp.asarray(sum(terms))


@dataclasses.dataclass(frozen=True)
class KernelFisher:
    """(F + damping I) ** -power, for the squared loss of a dense network with one output."""

    network: Architecture
    inputs: jax.Array
    damping: ScalarLike
    power: ScalarLike

    @precise
    def factorise(self, params: Params) -> Factors:
        """Returns what `apply` needs of the Fisher matrix at `params`."""
        gram = _kernel(self.network, params, self.inputs) / len(self.inputs)
        if is_concrete(self.power) and self.power == 1:
            damped = gram + self.damping * jnp.eye(len(gram), dtype=gram.dtype)
            return Factors(params, jnp.linalg.cholesky(damped), None)
        values, vectors = jnp.linalg.eigh(gram)
        # The weights have a limit at 0, which rounding may overshoot.
        relative = jnp.maximum(values / self.damping, 1e-6)
        weights = -jnp.expm1(-self.power * jnp.log1p(relative)) / (relative * self.damping)
        return Factors(params, vectors, weights)

    @precise
    def apply(self, factors: Factors, vector: Updates) -> Updates:
        """Returns (F + damping I) ** -power times a vector shaped like the parameters."""
        apply = build_network(self.network).apply
        _, push = jax.linearize(lambda params: apply(params, self.inputs).ravel(), factors.params)
        image = push(vector) / len(self.inputs)
        if factors.weights is None:
            solved = jax.scipy.linalg.cho_solve((factors.matrix, True), image)
        else:
            solved = factors.matrix @ (factors.weights * (image @ factors.matrix))
        (shrinkage,) = jax.linear_transpose(push, factors.params)(solved)
        return optax.tree.scale(self.damping**-self.power, optax.tree.sub(vector, shrinkage))

    def scaling(self, refresh: int | None) -> optax.GradientTransformation:
        """Returns the transformation that applies it, taken anew every `refresh` steps."""

        def init(params: Params) -> _State:
            return _State(jnp.zeros((), jnp.int32), self.factorise(params))

        def update(
            updates: Updates, state: _State, params: Params = None
        ) -> tuple[Updates, _State]:
            factors = state.factors
            if refresh is not None:
                due = (state.step > 0) & (state.step % refresh == 0)
                factors = jax.lax.cond(due, lambda: self.factorise(params), lambda: state.factors)
            return self.apply(factors, updates), _State(optax.safe_increment(state.step), factors)

        return optax.GradientTransformation(init, update)
