"""Input checks that work on concrete and on traced values alike.

A check is written once, as `require(ok, message)`. What it does depends on `ok`:

- Concrete: it raises, or warns, at once.
- Traced inside `with_verdicts`: it is collected. The compiled program returns all such flags as
  `Verdicts`, and the caller raises afterwards. Sweeps and the solvers work this way.
- Traced anywhere else, as under a user's own `jit`: it does nothing. So the code after a check must
  also mark a bad result, usually with NaN.

Inside a trace, `jax.numpy` turns even a concrete array into a traced one, which would put off a
check that could raise now. `namespace` chooses NumPy for such values, and avoids that.
"""

import contextvars
import dataclasses
import difflib
import functools
import inspect
import numbers
import operator
import os
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.compiler import jit
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import ArrayLike, PyTree

# Steps are counted in int32, as Optax counts them.
LARGEST_COUNT = 2**31 - 1


class PrecisionWarning(UserWarning):
    """Warns that rounding may dominate a result. Standardising X, or float64, usually helps.

    It is given when a condition number nears 1/eps; when X lacks full rank, and its columns are in
    such different units that a small one is not reproduced to its own rounding; when a damping is
    so small that it amplifies rounding past 1%; and when a solver's duality gap stays large. Inside
    your own `jit`, nothing can warn.
    """


class Complaint(NamedTuple):
    """What a failed check says: an error, or else a warning of this category."""

    message: str
    category: type[Warning] | None


@dataclasses.dataclass
class Collected:
    """The checks on traced values that were made while tracing one function.

    Attributes:
        trace: the trace that they belong to, the only one whose values can be returned.
        passed, messages: a scalar flag for each check, and what to say if it is false.
    """

    trace: object
    passed: list[jax.Array] = dataclasses.field(default_factory=list)
    messages: list[Complaint] = dataclasses.field(default_factory=list)
    finite: dict[int, jax.Array] = dataclasses.field(default_factory=dict)  # checked, by identity


_collector: contextvars.ContextVar[Collected | None] = contextvars.ContextVar(
    "collector", default=None
)


def is_in_own_program() -> bool:
    """Whether the library itself is tracing the caller, as a sweep does, at any depth."""
    return _collector.get() is not None


def is_collecting() -> bool:
    """Whether a check on a traced value, made here, would reach the user."""
    collected = _collector.get()
    # A value from a nested trace (a user's own vmap, say) could not be returned.
    return collected is not None and collected.trace == jax.extend.core.get_opaque_trace_state()


@dataclasses.dataclass
class Verdicts(Node):
    """Collected checks, as a pytree that a compiled program can return."""

    _static = ("complaints",)
    passed: list[jax.Array]
    complaints: tuple[Complaint, ...]

    def repeat(self) -> None:
        """Make the checks again, in the caller's trace."""
        for ok, (message, category) in zip(self.passed, self.complaints, strict=True):
            require(ok, message, fatal=category is None, category=category or PrecisionWarning)


def with_verdicts(function: Callable[..., PyTree]) -> Callable[..., tuple[PyTree, Verdicts]]:
    """A function that also returns the checks that it made on traced values.

    It maps the same arguments to (result, `Verdicts`). Compile that, and call `repeat` outside.
    """

    @functools.wraps(function)
    def checked(*args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Verdicts]:
        collected = Collected(jax.extend.core.get_opaque_trace_state())
        token = _collector.set(collected)
        try:
            result = function(*args, **kwargs)
        finally:
            _collector.reset(token)
        return result, Verdicts(collected.passed, tuple(collected.messages))

    return checked


def jit_with_checks(function: Callable[..., PyTree], **options: PyTree) -> Callable[..., PyTree]:
    """`jax.jit`, after which the checks made inside are repeated in the caller's trace."""
    jitted = jit(with_verdicts(function), **options)

    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        result, verdicts = jitted(*args, **kwargs)
        verdicts.repeat()
        return result

    return call


def is_concrete(tree: PyTree) -> bool:
    """Whether every leaf has a value now, as against being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*values: PyTree) -> ModuleType:
    """NumPy for concrete values, which keeps them concrete inside a trace, else jax.numpy."""
    return np if is_concrete(values) else jnp


def require(
    ok: PyTree, message: str, *, fatal: bool = True, category: type[Warning] = PrecisionWarning
) -> None:
    """Raise ValueError (or warn) if `ok` is false; a traced `ok` is collected if possible.

    `ok` may be an array, which must be true everywhere. The message should be in the user's terms,
    and name a remedy. It is built before `ok` is known, so it cannot show a traced value.
    """
    if is_concrete(ok):
        if np.all(ok):
            return
        if fatal:
            raise ValueError(message)
        warnings.warn(message, category, stacklevel=_levels_to_caller())
    elif is_collecting() and (collected := _collector.get()):
        collected.passed.append(jnp.all(ok) if jnp.ndim(ok) else ok)
        collected.messages.append(Complaint(message, None if fatal else category))


def warn(message: str) -> None:
    """A UserWarning that points at the caller's own line."""
    require(False, message, fatal=False, category=UserWarning)


def _levels_to_caller() -> int:
    """The `stacklevel` of the first frame outside this package, where a warning should point."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    return level


@jit  # as one cached call, it costs a sweep less to trace
def _all_finite(array: jax.Array) -> jax.Array:
    if array.ndim == 2 and array.dtype in (np.float32, np.float64):
        # A product is quicker than a test of each entry, and so small a factor cannot overflow.
        factors = jnp.full(array.shape[1], 2.0**-40, array.dtype)
        array = jnp.dot(array, factors, precision="highest")
    return jnp.all(jnp.isfinite(array))


def require_finite(tree: PyTree, name: str) -> None:
    """Refuse NaN and infinity. A traced array costs one test, however often it is checked."""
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


def require_nonnegative(value: ArrayLike, name: str) -> None:
    ok = namespace(value).asarray(value) >= 0
    shown = f", not {value!s}" if is_concrete(ok) and not np.all(ok) else ""
    require(ok, f"{name} must be zero or more{shown}.")


def require_count(value: object, name: str, minimum: int = 0) -> int:
    """`value` as an int, for arguments that set shapes or loop lengths."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if int(value) > LARGEST_COUNT:
        raise ValueError(f"{name} must be at most {LARGEST_COUNT:,}, which is what int32 counts.")
    return int(value)


def require_choice(value: object, choices: Iterable[str], name: str) -> None:
    """Refuse an unknown name, and suggest the nearest."""
    options = list(choices)
    if value not in options:
        nearest = difflib.get_close_matches(str(value), options, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"Unknown {name} {value!r}.{hint} Choose from: {', '.join(options)}.")


def as_limit(value: int, name: str, minimum: int = 0) -> int:
    """A bound on a count. One that no loop can reach is as good as the largest that it can."""
    if isinstance(value, jax.Array):
        raise ValueError(
            f"{name} must be a Python int, not an array. With optax.inject_hyperparams, add "
            f'"{name}" to static_args.'
        )
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return require_count(min(value, LARGEST_COUNT) if whole else value, name, minimum)


def trees_equal(first: PyTree, second: PyTree) -> PyTree:
    """A bool where structure, identity or concrete values decide it, else a traced flag."""
    structure: PyTree
    (left, structure), (right, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    if structure != other or list(map(np.shape, left)) != list(map(np.shape, right)):
        return False
    pairs = zip(left, right, strict=True)
    flags = [namespace(a, b).array_equal(a, b) for a, b in pairs if a is not b]
    return functools.reduce(operator.and_, flags, True)
