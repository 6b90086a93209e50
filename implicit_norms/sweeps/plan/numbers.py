"""Whether a function makes of a traced number what it would make of Python's own.

It may not in two ways, neither of which raises:

- Its arithmetic is then in float32. `RoundingCheck` repeats it in both precisions.
- It may test the type, as in `x if isinstance(x, float) else 0`, or call `str(x)`. So
  `type_tested_axes` traces it with the number, and again with a stand-in that has the same value
  but, like a tracer, is no Python number. The two programs must agree.
"""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from implicit_norms.core.types import GridValue, PyTree
from implicit_norms.tracing.digests import content_hash
from implicit_norms.tracing.staging import Atom, bodies_of, called_jaxpr, opened, trace, type_of

_TOLERANCE = 1e-3
_SMOOTH: dict[str, Callable[..., np.ndarray]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "abs": np.abs, "pow": np.power, "square": np.square},
    **{"max": np.maximum, "min": np.minimum, "sqrt": np.sqrt, "exp": np.exp, "log": np.log},
    "rem": np.fmod,
}
_JUMPING: dict[str, Callable[..., np.ndarray]] = {
    **{"floor": np.floor, "ceil": np.ceil, "round": np.round, "sign": np.sign},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
}
_UNCHANGED = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "stop_gradient"}


class GridNumber(NamedTuple):
    """A scalar at every grid point: as Python computes it, and as the program does."""

    exact: np.ndarray
    traced: np.ndarray
    axes: frozenset[str]


Known: TypeAlias = GridNumber | None


class RoundingCheck:
    """Follows grid axes through programs. `spoiled` holds those that rounding changed."""

    def __init__(self) -> None:
        self.spoiled: set[str] = set()

    def grid(self, dimensions: Sequence[Mapping[str, Sequence[object]]]) -> dict[str, GridNumber]:
        """The axes as inputs. Those of one dimension vary together, and dimensions are crossed."""
        numbers, dtype = {}, jax.dtypes.canonicalize_dtype(float)
        for index, axes in enumerate(dimensions):
            for name, values in axes.items():
                exact = np.asarray(values, float).reshape(-1, *[1] * index)
                with np.errstate(all="ignore"):
                    number = GridNumber(exact, exact.astype(dtype), frozenset([name]))
                    numbers[name] = self._compared(number, exactly=False)
        return numbers

    def run(self, jaxpr: core.Jaxpr, inputs: Sequence[Known]) -> list[Known]:
        """The outputs that depend only on axes and literals. Anything unknown is passed over."""
        known = {var: x for var, x in zip(jaxpr.invars, inputs, strict=True) if x is not None}

        def read(atom: Atom) -> Known:
            if not isinstance(atom, core.Literal):
                return known.get(atom)
            if np.ndim(atom.val) or not jnp.issubdtype(type_of(atom).dtype, np.number):
                return None
            traced = np.asarray(atom.val, type_of(atom).dtype)
            return GridNumber(np.asarray(atom.val).real.astype(float), traced, frozenset())

        for eqn in jaxpr.eqns:
            if not any(isinstance(atom, core.Var) and atom in known for atom in eqn.invars):
                continue
            try:
                with np.errstate(all="ignore"):
                    outputs = self._equation(eqn, [read(atom) for atom in eqn.invars])
            except (AttributeError, KeyError, TypeError, ValueError):
                continue
            known |= {v: x for v, x in zip(eqn.outvars, outputs, strict=False) if x is not None}
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: core.JaxprEqn, inputs: list[Known]) -> list[Known]:
        name = eqn.primitive.name
        if body := called_jaxpr(eqn):
            return self.run(body[0], inputs)
        if name == "cond":
            for branch in eqn.params["branches"]:
                self.run(opened(branch)[0], inputs[1:])
        numbers = [number for number in inputs if number is not None]
        if len(numbers) < len(inputs):
            # Beside a step count or an index, the last bit decides a comparison.
            for number in numbers if name in _JUMPING else ():
                rounded = number.exact.astype(number.traced.dtype)
                self._compared(number._replace(exact=rounded), exactly=True)
            return []
        dtype = type_of(eqn.outvars[0]).dtype
        jumps = name in _JUMPING or not jnp.issubdtype(dtype, jnp.floating)
        if name in _UNCHANGED:
            exact, traced = numbers[0].exact, numbers[0].traced
            if jnp.issubdtype(dtype, np.integer):
                exact = np.trunc(exact)
            elif dtype.itemsize < 4:
                return []  # a Python number would be rounded to this type too
        elif name == "integer_pow":
            exact, traced = (x ** eqn.params["y"] for x in numbers[0][:2])
        elif name in _JUMPING or (name in _SMOOTH and not jumps):
            function = _JUMPING.get(name) or _SMOOTH[name]
            exact = function(*(x.exact for x in numbers))
            traced = function(*(x.traced for x in numbers))
        else:
            return []
        axes = frozenset().union(*(number.axes for number in numbers))
        return [self._compared(GridNumber(exact, np.asarray(traced).astype(dtype), axes), jumps)]

    def _compared(self, number: GridNumber, exactly: bool) -> GridNumber:
        exact, traced = np.asarray(number.exact, float), np.asarray(number.traced, float)
        # XLA flushes subnormal numbers to zero.
        if number.traced.dtype.kind == "f":
            traced = np.where(np.abs(traced) < np.finfo(number.traced.dtype).tiny, 0, traced)
        if not np.allclose(traced, exact, 0 if exactly else _TOLERANCE, 0, equal_nan=True):
            self.spoiled |= number.axes
        return number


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
        for body in bodies_of(eqn):
            yield from _outline(*body)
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
