"""Small array helpers: conversion, precision, safe arithmetic, and branches under `vmap`.

Results keep the type of the input, so float32 must work. Two things would quietly spoil it. An
accelerator multiplies matrices with fewer digits unless told otherwise, hence `precise`. And
squares overflow long before the values do, hence `safe_norm`.

The `safe_` functions mask their argument as well as their result. One `where` is not enough: its
derivative multiplies the unused branch by zero, and zero times infinity is NaN.

A lane is one entry of a `vmap`'s axis. If a condition differs between lanes, `lax.cond` runs both
branches in all of them. `any_lane` and `where_needed` keep a rare, costly branch rare.
"""

import contextvars
import functools
import math
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.memory import make_room, require_memory
from implicit_norms.core.types import ArrayLike, PyTree, ScalarLike

_P = ParamSpec("_P")
_R = TypeVar("_R")


def promoting_as_usual(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Promote types in JAX's standard way, which Optax's optimizers need too."""

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return wrapped


def precise(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run at the highest matmul precision; GPUs and TPUs default to less."""

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return promoting_as_usual(wrapped)


# Checkpoints know a run by its trace, in which release 0.1 gave networks the highest precision. A
# CPU computes the same either way, so there a sweep with a checkpoint still traces them so.
PRECISE_NETWORKS = contextvars.ContextVar("precise_networks", default=False)


def in_network_precision(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """JAX's own matmul precision, as in a user's loop, so that a GPU uses TF32."""
    highest, usual = precise_by_default(function), promoting_as_usual(function)

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (highest if PRECISE_NETWORKS.get() else usual)(*args, **kwargs)

    return wrapped


def precise_by_default(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`precise`, unless the caller has chosen a `jax.default_matmul_precision`."""
    highest = precise(function)

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        chosen = jax.default_matmul_precision.value is not None
        return (function if chosen else highest)(*args, **kwargs)

    return wrapped


def working_dtype(*trees: PyTree) -> np.dtype:
    """The float type to compute in: the inputs' own, and at least float32.

    Integers do not count, and a Python number adopts the type of the arrays beside it.
    """
    leaves = jax.tree.leaves(trees)
    kinds = {(getattr(x, "dtype", None), getattr(x, "weak_type", False)) for x in leaves}
    if kinds == {(np.dtype(np.float32), False)}:
        return np.dtype(np.float32)  # the usual case, for which JAX's promotion is slow
    leaves = [leaf for leaf in leaves if jnp.issubdtype(jnp.result_type(leaf), np.floating)]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(np.float32, jnp.result_type(float, *leaves))


def is_sparse(value: object) -> bool:
    """Whether it is a sparse matrix of SciPy or of JAX. Neither package is imported to find out."""
    # Whoever holds a sparse matrix has imported its package.
    of_scipy, of_jax = map(sys.modules.get, ("scipy.sparse", "jax.experimental.sparse"))
    is_of_jax = isinstance(value, getattr(of_jax, "JAXSparse", ()))
    return is_of_jax or bool(of_scipy and of_scipy.issparse(value))


def densify(value: PyTree) -> PyTree:
    """A sparse matrix of SciPy or JAX as a dense one, and anything else as it is."""
    if not is_sparse(value):
        return value
    require_memory(
        math.prod(value.shape) * max(value.dtype.itemsize, 4),
        f"As a dense array, the sparse matrix of shape {value.shape}",
        "Keep fewer columns, for example with TruncatedSVD.",
    )
    return value.toarray() if hasattr(value, "toarray") else value.todense()


def as_float(value: ArrayLike, name: str) -> jax.Array:
    """A real array of at least float32. Concrete input stays concrete inside a trace.

    Every array argument enters the library here. Integers and half precision are widened, a sparse
    matrix is made dense, and `name` is what an error calls the value.
    """
    make_room()
    value = densify(value)
    if not isinstance(value, jax.Array):
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        if traced:
            value = jnp.asarray(value)
        elif not isinstance(value, int | float):
            value = np.asarray(value)
            if value.dtype.kind in "OSUMm":
                raise ValueError(f"{name} must be an array of numbers, not of {value.dtype}.")
    if jnp.iscomplexobj(value):
        raise ValueError(f"{name} must be real, not complex.")
    if isinstance(value, jax.Array) and value.dtype in (np.float32, np.float64):
        return value
    with jax.ensure_compile_time_eval():
        if isinstance(value, int | float):
            return jax.device_put(float(value))  # weakly typed: it adopts its partner's precision
        if isinstance(value, np.ndarray):  # converted on the host, which compiles nothing
            return jax.device_put(np.array(value, working_dtype(value)))
        return jnp.array(value, dtype=working_dtype(value))


def epsilon(value: PyTree) -> float:
    """The spacing of floats near 1, in the type of an array or in a given type."""
    return float(jnp.finfo(jnp.result_type(value)).eps)


def safe_power(x: jax.Array, exponent: ScalarLike) -> jax.Array:
    """x ** exponent where x > 0, and 0 elsewhere, with finite derivatives."""
    positive = ~(x <= 0)  # NaN stays NaN
    return jnp.where(positive, jnp.where(positive, x, 1) ** exponent, 0)


def safe_divide(numerator: ScalarLike, denominator: jax.Array) -> jax.Array:
    """The quotient, and 0 where the denominator is 0, with finite derivatives."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


def safe_norm(x: jax.Array, axis: int | None = None) -> jax.Array:
    """The Euclidean norm, free of overflow and underflow, with derivative 0 at 0."""
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(x), axis=axis, keepdims=True, initial=0))
    scale = jnp.where(largest > 0, largest, 1)
    return jnp.squeeze(scale, axis) * safe_power(jnp.sum((x / scale) ** 2, axis=axis), 0.5)


@jax.custom_batching.custom_vmap
def any_lane(flag: jax.Array) -> jax.Array:
    """Whether `flag` is set in any vmap lane. `lax.cond` on it stays a real branch under vmap."""
    return flag


@any_lane.def_vmap
def _any_lane_batched(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(jnp.any(flag)), False


_Result = TypeVar("_Result")


def where_needed(
    needed: jax.Array, function: Callable[..., _Result], otherwise: _Result, *arrays: PyTree
) -> _Result:
    """`function(*arrays)` if `needed`, else `otherwise`. It has no derivatives.

    Under `vmap`, the lanes that need it run one after another, and the others not at all.
    `function` must close over no traced value.

    Args:
        needed: a boolean scalar.
        otherwise: the cheap result, which has the structure, shapes and types of the costly one.
    """

    @jax.custom_batching.sequential_vmap
    def one_lane(needed: jax.Array, otherwise: _Result, arrays: tuple[PyTree, ...]) -> _Result:
        return jax.lax.cond(needed, lambda: function(*arrays), lambda: otherwise)

    otherwise, arrays = jax.lax.stop_gradient((otherwise, arrays))
    return jax.lax.cond(
        any_lane(needed), lambda: one_lane(needed, otherwise, arrays), lambda: otherwise
    )
