"""Input checks that raise on concrete values and stay silent, or are collected, under a trace."""

import contextlib
import contextvars
import dataclasses
import difflib
import functools
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np


class PrecisionWarning(UserWarning):
    """Rounding may dominate the result in the present floating-point type."""


@dataclasses.dataclass
class Collected:
    """The checks on traced values that were made while tracing one function."""

    trace: Any
    passed: list[Any] = dataclasses.field(default_factory=list)
    messages: list[tuple[str, bool]] = dataclasses.field(default_factory=list)
    finite: dict[int, Any] = dataclasses.field(default_factory=dict)  # arrays checked, by identity


_collector: contextvars.ContextVar[Collected | None] = contextvars.ContextVar(
    "collector", default=None
)


@contextlib.contextmanager
def collecting() -> Iterator[Collected]:
    """Gather traced checks, so that a compiled program can return them to be raised later."""
    collected = Collected(jax.extend.core.get_opaque_trace_state())
    token = _collector.set(collected)
    try:
        yield collected
    finally:
        _collector.reset(token)


def is_collecting() -> bool:
    collected = _collector.get()
    # A value from a nested trace (a user's own vmap, say) could not be returned.
    return collected is not None and collected.trace == jax.extend.core.get_opaque_trace_state()


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["passed"], meta_fields=["messages"]
)
@dataclasses.dataclass
class _Verdicts:
    passed: list[Any]
    messages: tuple[tuple[str, bool], ...]


def jit_with_checks(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, after which the checks made inside are repeated in the caller's trace."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> tuple[Any, _Verdicts]:
        with collecting() as collected:
            result = function(*args, **kwargs)
        return result, _Verdicts(collected.passed, tuple(collected.messages))

    jitted = jax.jit(checked, **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        result, verdicts = jitted(*args, **kwargs)
        for ok, (message, fatal) in zip(verdicts.passed, verdicts.messages, strict=True):
            require(ok, message, fatal=fatal)
        return result

    return call


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*values: Any) -> Any:
    """NumPy for concrete values, which keeps them concrete inside a trace, else jax.numpy."""
    return np if is_concrete(values) else jnp


def require(ok: Any, message: str, *, fatal: bool = True) -> None:
    """Raise ValueError (or warn) if `ok` is false; a traced `ok` is collected if possible."""
    if is_concrete(ok):
        if np.all(ok):
            return
        if fatal:
            raise ValueError(message)
        warnings.warn(message, PrecisionWarning, stacklevel=_levels_to_caller())
    elif is_collecting() and (collected := _collector.get()):
        collected.passed.append(jnp.all(ok) if jnp.ndim(ok) else ok)
        collected.messages.append((message, fatal))


def _levels_to_caller() -> int:
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    return level


@jax.jit  # as one cached call, it costs a sweep less to trace
def _all_finite(array: jax.Array) -> jax.Array:
    if array.ndim == 2 and array.dtype in (np.float32, np.float64):
        # A product is quicker than a test of each entry, and so small a factor cannot overflow.
        factors = jnp.full(array.shape[1], 2.0**-40, array.dtype)
        array = jnp.dot(array, factors, precision="highest")
    return jnp.all(jnp.isfinite(array))


def require_finite(tree: Any, name: str) -> None:
    if not (is_concrete(tree) or is_collecting()):
        return
    for leaf in jax.tree.leaves(tree):
        if not is_concrete(leaf):
            if (collected := _collector.get()) and id(leaf) not in collected.finite:
                collected.finite[id(leaf)] = leaf
                require(_all_finite(leaf), f"{name} has NaN or infinite values.")
        elif not (finite := np.isfinite(np.asarray(leaf))).all():
            first = np.argwhere(~finite)[0].tolist()
            raise ValueError(
                f"{name} has NaN or infinite values ({np.sum(~finite)} of them"
                + (f", the first at index {first}" if first else "")
                + "). Remove or impute them."
            )


def require_nonnegative(value: Any, name: str) -> None:
    shown = f", not {value}" if is_concrete(value) else ""
    require(namespace(value).asarray(value) >= 0, f"{name} must be zero or more{shown}.")


def require_count(value: Any, name: str, minimum: int = 0) -> int:
    """`value` as an int, for arguments that set shapes or loop lengths."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def require_choice(value: Any, choices: Iterable[str], name: str) -> None:
    options = list(choices)
    if value not in options:
        nearest = difflib.get_close_matches(str(value), options, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"Unknown {name} {value!r}.{hint} Choose from: {', '.join(options)}.")
