"""Whether arithmetic on traced numbers gives what it would give on Python's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from implicit_norms.tracing.staging import Atom, called_jaxpr, opened, type_of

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
                self._compared(
                    number._replace(exact=number.exact.astype(number.traced.dtype)), True
                )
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
            exact, traced = (
                function(*(x.exact for x in numbers)),
                function(*(x[1] for x in numbers)),
            )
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
