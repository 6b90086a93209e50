"""Whether a function treats a traced number as it does Python's own.

A test of the type, as in `x if isinstance(x, float) else 0`, raises nothing on a tracer, nor does
`str(x)`. So the function is traced with the number, and again with a stand-in that has the same
value but, like a tracer, is no Python number. The two programs must agree.
"""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend import core

from implicit_norms.core.types import GridValue, PyTree
from implicit_norms.tracing.digests import content_hash
from implicit_norms.tracing.staging import Atom, is_jaxpr, opened, trace

# A Python number adopts its partner's type, where the stand-in is converted.
_CONVERSIONS = ("convert_element_type", "copy", "copy_p", "device_put")


def _stand_in(value: GridValue, shown: list[object]) -> np.ndarray:
    """`shown` gets an entry whenever it, or a number made from it, is turned into text."""

    class StandIn(np.ndarray):
        def __format__(self, spec: str = "") -> str:
            shown.append(value)
            return format(self.item(), spec)

        __str__ = __repr__ = __format__

    return np.asarray(value).view(StandIn)


def _outline(jaxpr: core.Jaxpr, constants: Sequence[PyTree]) -> Iterator[str | PyTree]:
    """A program's operations and the fixed numbers that each takes, in order and without types."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], constants, strict=False))

    def numbers(atoms: Sequence[Atom]) -> list[PyTree]:
        return [x.val if isinstance(x, core.Literal) else known.get(x) for x in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _CONVERSIONS:
            known |= zip(eqn.outvars, numbers(eqn.invars), strict=True)
            continue
        yield from (eqn.primitive.name, *numbers(eqn.invars))
        for value in eqn.params.values():
            for inner in filter(is_jaxpr, value if isinstance(value, tuple) else [value]):
                yield from _outline(*opened(inner))
    yield from numbers(jaxpr.outvars)


def _agree(first: PyTree, second: PyTree) -> bool:
    if first is second or any(isinstance(x, str | None) for x in (first, second)):
        return first is second or (type(first) is type(second) and first == second)
    if jax.dtypes.issubdtype(jax.typeof(first).dtype, jax.dtypes.prng_key):
        return content_hash(first) == content_hash(second)
    first, second = (np.asarray(x).astype(complex) for x in (first, second))
    return first.shape == second.shape and np.allclose(first, second, 1e-3, 1e-37, equal_nan=True)


def type_tested_axes(
    function: Callable[..., PyTree], examples: PyTree, axes: Mapping[str, Sequence[GridValue]]
) -> list[str]:
    """The axes for which `function(values by name, examples)` needs Python's own numbers."""

    def outline(values: Mapping[str, PyTree]) -> list[PyTree]:
        jaxpr, constants, _ = trace(lambda given: function(values, given), examples)
        return list(_outline(jaxpr, constants))

    def differs(point: Mapping[str, GridValue], names: Sequence[str]) -> bool:
        shown: list[object] = []
        try:
            plain = outline(point)
            other = outline({**point, **{name: _stand_in(point[name], shown) for name in names}})
        except Exception:
            return bool(shown)  # it needs a JAX array, as a tracer is
        return bool(shown) or len(plain) != len(other) or not all(map(_agree, plain, other))

    for point in tried_points(axes):
        if differs(point, list(axes)):
            return [name for name in axes if len(axes) == 1 or differs(point, [name])] or list(axes)
    return []


def code_of(function: object, depth: int = 3) -> Hashable:
    """A function's code, with that of the functions that it names; None if it is no plain one."""
    if not inspect.isfunction(function):
        return None
    cells = []
    with contextlib.suppress(ValueError):  # a variable that is not yet set
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    named = map(function.__globals__.get, function.__code__.co_names)
    held = [*cells, *named, *(function.__defaults__ or ())] if depth else []
    return function.__code__, *(code_of(value, depth - 1) for value in held)


def tried_points(axes: Mapping[str, Sequence[PyTree]]) -> list[dict[str, GridValue]]:
    """The largest value of each type, since zero often means "off" on both sides of a test."""

    def largest(values: Sequence[PyTree], kind: type) -> GridValue:
        own: list[PyTree] = [value for value in values if isinstance(value, kind)] or list(values)
        return max(own, key=abs)

    points = [{name: largest(v, kind) for name, v in axes.items()} for kind in (float, int)]
    return list({repr(point): point for point in points if point}.values())
