"""The network of a config's [network] table, and powers of its Fisher matrix.

Networks are built from neural-tangents' `stax`, since one definition then gives the finite network,
its empirical NTK and its infinite-width kernel. `KernelFisher` stands here because it relies on how
`build_layers` arranges and scales the layers.
"""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms import ntk
from implicit_norms.core.arrays import precise
from implicit_norms.core.checks import is_concrete
from implicit_norms.core.types import Key, Params, ScalarLike
from implicit_norms.experiments.schema.keys import (
    Count,
    Keys,
    Listed,
    NonNegative,
    Positive,
    choice,
)

_CLOSED_FORM = {"relu": "Relu", "erf": "Erf", "gelu": "Gelu"}
# stax.Sigmoid_like is only an erf fitted to the sigmoid, so these go by quadrature.
BY_QUADRATURE: dict[str, Callable[[jax.Array], jax.Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}
_QUADRATURE_POINTS = 50


class Architecture(Keys):
    """Convolutions, then dense layers, then the outputs.

    Keys:
        hidden: the widths of the dense layers. One output follows, or for a trained network under
            softmax one for each class. NTK features are always those of one output.
        channels, kernel_size: the widths and the window of the convolutions; for images only.
        pooling: `average` pools over the whole image, and `none` flattens it.
        activation: `relu`, `erf`, `gelu`, `sigmoid` or `tanh`. The analytic NTK of the last two is
            by quadrature, and cannot be pooled.
        weight_std, bias_std: the scales of the start. `bias_std = 0` removes the biases.
        parameterization: with `ntk`, weights start as standard normals, and each layer multiplies
            them by `weight_std` / √inputs. With `standard` they start at that scale, as in Flax.
            Norms measure the stored weights.
    """

    hidden: Listed[Count] = ()
    channels: Listed[Count] = ()
    kernel_size: Count = 3
    pooling: Annotated[str, choice(("none", "average"))] = "none"
    activation: Annotated[str, choice((*_CLOSED_FORM, *BY_QUADRATURE))] = "relu"
    weight_std: Positive = 1.0
    bias_std: NonNegative = 1.0
    parameterization: Annotated[str, choice(("ntk", "standard"))] = "ntk"

    def shaped(self, inputs: jax.Array) -> jax.Array:
        """Returns the inputs for this network: images stay images only for convolutions."""
        return inputs if self.channels else inputs.reshape(len(inputs), -1)


class StaxNetwork(NamedTuple):
    """A network, or one layer of it, as the triple that `stax` returns.

    Attributes:
        init: (key, input shape) -> (output shape, parameters).
        apply: (parameters, inputs) -> outputs.
        kernel: the kernels of its infinitely wide limit.
    """

    init: Callable[[Key, tuple[int, ...]], tuple[tuple[int, ...], Params]]
    apply: Callable[[Params, jax.Array], jax.Array]
    kernel: Callable[..., jax.Array]


def _activation(name: str) -> StaxNetwork:
    """A layer whose kernel has a closed form, or else one whose kernel is found by quadrature."""
    stax = ntk.stax
    if name in _CLOSED_FORM:
        return getattr(stax, _CLOSED_FORM[name])()
    function = BY_QUADRATURE[name]
    derivative = jnp.vectorize(jax.grad(function))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numerical Activation Layer")
        return stax.ElementwiseNumerical(function, _QUADRATURE_POINTS, df=derivative)


def build_layers(network: Architecture, outputs: int = 1) -> list[StaxNetwork]:
    """Returns convolutions, then dense layers, then the outputs.

    In the NTK parameterisation the weights start as standard normals, and a layer multiplies them
    by weight_std / sqrt(its inputs). In the standard one they start at that scale. Without
    convolutions, dense layers and activations alternate, which `_kernel` relies on.
    """
    stax = ntk.stax
    scales = {
        "W_std": network.weight_std,
        "b_std": network.bias_std or None,
        "parameterization": network.parameterization,
    }
    window, activation = (network.kernel_size,) * 2, _activation(network.activation)
    layers: list[StaxNetwork] = []
    for channels in network.channels:
        layers += [stax.Conv(channels, window, padding="SAME", **scales), activation]
    if network.channels:
        layers.append(stax.GlobalAvgPool() if network.pooling == "average" else stax.Flatten())
    for width in network.hidden:
        layers += [stax.Dense(width, **scales), activation]
    return [StaxNetwork(*layer) for layer in (*layers, stax.Dense(outputs, **scales))]


def build_network(network: Architecture, outputs: int = 1) -> StaxNetwork:
    """Returns the layers of `build_layers` in series."""
    return StaxNetwork(*ntk.stax.serial(*build_layers(network, outputs)))


def build_resnet20() -> StaxNetwork:
    """Returns He et al.'s network for small images, with one output.

    It has no batch normalisation; a residual branch starts small instead.
    """
    stax = ntk.stax

    def convolution(
        channels: int, stride: int = 1, scale: float = 2**0.5, size: int = 3
    ) -> StaxNetwork:
        window, strides = (size, size), (stride, stride)
        return stax.Conv(channels, window, strides, "SAME", scale, 0.0, parameterization="standard")

    layers = [convolution(16)]
    for channels in (16, 32, 64):
        for block in range(3):
            stride = 2 if block == 0 and channels > 16 else 1
            branch = stax.serial(
                stax.Relu(),
                convolution(channels, stride),
                stax.Relu(),
                convolution(channels, 1, 0.5),
            )
            shortcut = convolution(channels, 2, 1.0, 1) if stride == 2 else stax.Identity()
            layers += [stax.FanOut(2), stax.parallel(branch, shortcut), stax.FanInSum()]
    head = [stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1, 1.0, 0.0, parameterization="standard")]
    return StaxNetwork(*stax.serial(*layers, *head))


class Factors(NamedTuple):
    """The point at which F is taken, and a Cholesky factor or weighted eigenvectors."""

    params: Params
    matrix: jax.Array
    weights: jax.Array | None


class _State(NamedTuple):
    step: jax.Array
    factors: Factors


def _kernel(network: Architecture, params: Params, inputs: jax.Array) -> jax.Array:
    """J J', of shape (m, m), for a network with one output.

    A zero shift is added to each dense layer's outputs. The gradient in it holds each example's own
    slope there, which a gradient in the weights would sum over the examples.
    """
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
    """(F + damping I) ** -power, for the squared loss of a dense network with one output.

    With m inputs, F = J'J / m has the nonzero eigenvalues of the m x m matrix J J' / m. Each
    example's gradient in a dense layer is an outer product, so that matrix costs m² times the
    layers' widths, where factorising J, as `natural_gradient` does for any model, costs m² times
    the parameters.
    """

    network: Architecture
    inputs: jax.Array
    damping: ScalarLike
    power: ScalarLike

    @precise
    def factorise(self, params: Params) -> Factors:
        """Returns what `apply` needs of the Fisher matrix at `params`.

        For a plain inverse a Cholesky factor will do. Any other power, or one that is traced, takes
        the eigendecomposition.
        """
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
    def apply(self, factors: Factors, vector: Params) -> Params:
        """Returns (F + damping I) ** -power times a vector shaped like the parameters.

        That is damping ** -power times (v - J' M J v / m), for an m x m matrix M that `factors`
        holds. J is never formed: J v is a forward derivative, and the product with J' its
        transpose.
        """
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

        def update(updates: Params, state: _State, params: Params = None) -> tuple[Params, _State]:
            factors = state.factors
            if refresh is not None:
                due = (state.step > 0) & (state.step % refresh == 0)
                factors = jax.lax.cond(due, lambda: self.factorise(params), lambda: state.factors)
            return self.apply(factors, updates), _State(optax.safe_increment(state.step), factors)

        return optax.GradientTransformation(init, update)
