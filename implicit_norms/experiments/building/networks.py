"""Builds the neural-tangents network that a config's [network] table describes."""

import warnings
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from implicit_norms import ntk
from implicit_norms.core.types import Key, Params
from implicit_norms.experiments.schema.keys import (
    Keys,
)
from implicit_norms.experiments.schema.values import (
    Count,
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
    """The keys of [network]."""

    hidden: Listed[Count] = ()
    channels: Listed[Count] = ()
    kernel_size: Count = 3
    pooling: Annotated[str, choice(("none", "average"))] = "none"
    activation: Annotated[str, choice((*_CLOSED_FORM, *BY_QUADRATURE))] = "relu"
    weight_std: Positive = 1.0
    bias_std: NonNegative = 1.0

    def shaped(self, inputs: jax.Array) -> jax.Array:
        """Returns the inputs for this network: images stay images only for convolutions."""
        return inputs if self.channels else inputs.reshape(len(inputs), -1)


class StaxNetwork(NamedTuple):
    """A network, or one layer of it."""

    init: Callable[[Key, tuple[int, ...]], tuple[tuple[int, ...], Params]]
    apply: Callable[[Params, jax.Array], jax.Array]
    kernel: Callable[..., jax.Array]


def _activation(name: str) -> StaxNetwork:
    stax = ntk.stax
    if name in _CLOSED_FORM:
        return getattr(stax, _CLOSED_FORM[name])()
    function = BY_QUADRATURE[name]
    derivative = jnp.vectorize(jax.grad(function))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numerical Activation Layer")
        return stax.ElementwiseNumerical(function, _QUADRATURE_POINTS, df=derivative)


def build_layers(network: Architecture, outputs: int = 1) -> list[StaxNetwork]:
    """Returns convolutions, then dense layers, then the outputs, in the NTK parameterisation."""
    stax = ntk.stax
    scales = {"W_std": network.weight_std, "b_std": network.bias_std or None}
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
