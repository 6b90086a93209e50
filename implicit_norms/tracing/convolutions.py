"""Convolutions in the form that a CPU runs quickly inside a loop.

XLA's quick kernel takes one layout: channels last, and a kernel that ends in its input and output
channels. XLA transposes other convolutions to fit, but not inside a loop or a branch, where they
then take 10 to 20 times as long (https://github.com/jax-ml/jax/issues/12868). No gradient of a
convolution has that layout, so the rewrite must see a step that is differentiated already.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.lax import ConvDimensionNumbers as Layout

from implicit_norms.tracing.rewriting import replaced_by
from implicit_norms.tracing.staging import all_equations, type_of

_MOST_SPATIAL_DIMENSIONS = 3
# The channels and widths for which `_in_pairs` was quicker with both jaxlib 0.10 and 0.12.
_THIN_INPUTS, _THIN_OUTPUTS, _THIN_WINDOWS = 7, 16, range(3, 6)


def is_convolution(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "conv_general_dilated"


def has_convolutions(jaxpr: core.Jaxpr) -> bool:
    return any(map(is_convolution, all_equations(jaxpr)))


def _swapped(axes: Sequence[int]) -> tuple[int, ...]:
    return (axes[1], axes[0], *axes[2:])


def _layouts(rank: int) -> tuple[Layout, Layout, Layout]:
    """The quick one, and those whose gradients in the images and in the kernel have it."""
    images, kernel = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    return (
        Layout(images, kernel, images),
        Layout(images, _swapped(kernel), images),
        Layout(_swapped(images), _swapped(images), _swapped(kernel)),
    )


def _convolve(
    eqn: core.JaxprEqn, layout: Layout, images: jax.Array, kernel: jax.Array
) -> jax.Array:
    """What the equation computes, by way of another layout."""
    given, params = eqn.params["dimension_numbers"], {**eqn.params, "dimension_numbers": layout}
    images = images.transpose(given.lhs_spec)
    if (groups := params["batch_group_count"]) > 1:
        # The gradient of a grouped kernel. The quick kernel knows only groups of channels.
        images = images.reshape(groups, -1, *images.shape[1:]).swapaxes(0, 1)
        images = images.reshape(len(images), -1, *images.shape[3:])
        params |= {"batch_group_count": 1, "feature_group_count": groups}
    images = jnp.moveaxis(images, range(images.ndim), layout.lhs_spec)
    kernel = jnp.moveaxis(kernel, given.rhs_spec, layout.rhs_spec)
    if layout == _layouts(images.ndim)[0] and _is_thin(eqn):
        outputs = _in_pairs(eqn.primitive, images, kernel, params)
    else:
        outputs = eqn.primitive.bind(images, kernel, **params)
    return jnp.moveaxis(outputs, layout.out_spec, given.out_spec)


def _is_thin(eqn: core.JaxprEqn) -> bool:
    """Whether it is a plain first layer, with so few channels that gathering its windows takes
    longer than multiplying them.
    """
    params, layout = eqn.params, eqn.params["dimension_numbers"]
    outputs, inputs, *window = (type_of(eqn.invars[1]).shape[axis] for axis in layout.rhs_spec)
    steps = [params[name][-1] for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
    return (
        {*steps, params["feature_group_count"], params["batch_group_count"]} == {1}
        and 0 < inputs <= _THIN_INPUTS
        and 0 < outputs <= _THIN_OUTPUTS
        and window[-1] in _THIN_WINDOWS
        and type_of(eqn.outvars[0]).shape[layout.out_spec[-1]] % 2 == 0
    )


def _in_pairs(
    primitive: core.Primitive, images: jax.Array, kernel: jax.Array, params: Mapping[str, Any]
) -> jax.Array:
    """In the quick layout. One wider window gives two neighbouring outputs, as more channels."""
    margins = [[(0, 0)] * (kernel.ndim - 3) + [(i, 1 - i), (0, 0), (0, 0)] for i in (0, 1)]
    both = jnp.concatenate([jnp.pad(kernel, margin) for margin in margins], axis=-1)
    strides = (*params["window_strides"][:-1], 2)
    pairs = primitive.bind(images, both, **{**params, "window_strides": strides})
    return pairs.reshape(*pairs.shape[:-2], 2 * pairs.shape[-2], kernel.shape[-1])


def quick_convolution(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
    """Also quick under a later `grad`. No layout suits both that and forward mode."""
    if not is_convolution(eqn):
        return None
    rank = type_of(eqn.invars[0]).ndim
    if not 1 <= rank - 2 <= _MOST_SPATIAL_DIMENSIONS:
        return None
    quick, for_images, for_kernel = (functools.partial(_convolve, eqn, x) for x in _layouts(rank))

    @jax.custom_jvp
    def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return quick(images, kernel)

    def derivative(at: Sequence[jax.Array], changes: Sequence[jax.Array]) -> Sequence[jax.Array]:
        terms = []
        if not isinstance(changes[0], SymbolicZero):
            terms.append(for_images(changes[0], at[1]))
        if not isinstance(changes[1], SymbolicZero):
            terms.append(for_kernel(at[0], changes[1]))
        outputs = convolve(*at)
        return outputs, functools.reduce(jnp.add, terms or [jnp.zeros_like(outputs)])

    convolve.defjvp(derivative, symbolic_zeros=True)  # type: ignore[arg-type]
    return replaced_by(lambda *operands: convolve(*operands), eqn)
