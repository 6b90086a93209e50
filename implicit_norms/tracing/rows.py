"""Proving from its traces that a function treats the rows of a batch apart.

Only then may a large batch be computed in chunks. Trying numbers would prove nothing, since a model
may couple its rows only when some capacity overflows, or only once its last layer is not zero.

The function is traced for the chunk and for the whole batch. An axis whose length differs between
the two traces holds the rows. Each equation that touches such an axis must be one that is known to
leave the rows where they are, and all other equations and numbers must be the same in both traces.
"""

import math
from collections.abc import Callable

from jax.extend import core

from implicit_norms.core.checks import is_concrete
from implicit_norms.core.types import PyTree
from implicit_norms.tracing.digests import describe, describe_operation
from implicit_norms.tracing.staging import Atom, bodies_of, called_jaxpr, trace, type_of

# These mix no rows if their outputs have as many as their inputs, which is checked for all.
_HARMLESS = """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh broadcast_in_dim cbrt
    ceil clamp concatenate convert_element_type copy cos cosh digamma div dot_general dynamic_slice
    eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p
    logistic lt max min mul name ne neg not or pow reduce_and reduce_max reduce_min reduce_or
    reduce_precision reduce_prod reduce_sum rem round rsqrt select_n sign sin sinh slice split sqrt
    square squeeze stack stop_gradient sub tan tanh tile transpose unstack xor
""".split()  # noqa: SIM905


class _Mixes(Exception):
    """The rows may interact."""


def treats_rows_apart(
    function: Callable[..., PyTree], shapes: Callable[[int], PyTree], chunk: int, whole: int
) -> bool:
    """`shapes(rows)` gives the function's arguments. False in doubt."""
    try:
        small, large = (trace(function, *shapes(rows)) for rows in (chunk, whole))
        _same_values(small.constants, large.constants)
        proof = _Proof(chunk, whole)
        proof.compare(small.jaxpr, large.jaxpr)
        outputs = zip(small.jaxpr.outvars, large.jaxpr.outvars, strict=True)
        return all(proof.rows_of(*pair) == (0, chunk) for pair in outputs)
    except Exception:  # a model may also refuse the chunk's size
        return False


def _require(holds: bool) -> None:
    if not holds:
        raise _Mixes


def _same_values(first: list[PyTree], second: list[PyTree]) -> None:
    for a, b in zip(first, second, strict=True):
        _require(a is b or (is_concrete((a, b)) and describe(a) == describe(b)))


class _Proof:
    def __init__(self, chunk: int, whole: int) -> None:
        self._chunk, self._whole = chunk, whole

    def rows_of(self, small: Atom, large: Atom) -> tuple[int, int] | None:
        """The axis that holds the rows, and its length. A reshape may have merged more into it."""
        if isinstance(small, core.Literal):
            _require(isinstance(large, core.Literal) and describe(small.val) == describe(large.val))
            return None
        lengths = list(zip(type_of(small).shape, type_of(large).shape, strict=True))
        if not (axes := [axis for axis, (a, b) in enumerate(lengths) if a != b]):
            return None
        a, b = lengths[axes[0]]
        _require(len(axes) == 1 and a % self._chunk == 0 and a * self._whole == b * self._chunk)
        return axes[0], a

    def compare(self, small: core.Jaxpr, large: core.Jaxpr) -> None:
        if small is not large:
            list(map(self.rows_of, small.outvars, large.outvars))
            for pair in zip(small.eqns, large.eqns, strict=True):
                self._equation(*pair)

    def _equation(self, eqn: core.JaxprEqn, other: core.JaxprEqn) -> None:
        name = eqn.primitive.name
        _require(name == other.primitive.name and len(eqn.invars) == len(other.invars))
        inputs = list(map(self.rows_of, eqn.invars, other.invars))
        outputs = list(map(self.rows_of, eqn.outvars, other.outvars))
        if not any([*inputs, *outputs]):
            _require(describe_operation(eqn) == describe_operation(other))
        elif called_jaxpr(eqn) or name in ("scan", "while", "cond"):
            _require(eqn.params.get("length") == other.params.get("length"))
            for small, large in zip(bodies_of(eqn), bodies_of(other), strict=True):
                _same_values(small[1], large[1])
                self.compare(small[0], large[0])
        else:
            lengths = {rows[1] for rows in [*inputs, *outputs] if rows}
            _require(all(outputs) and (len(lengths) == 1 or name == "reshape"))
            _require(name in _HARMLESS or _leaves_rows_alone(eqn, inputs, outputs[0]))


def _leaves_rows_alone(eqn: core.JaxprEqn, inputs: list[PyTree], output: PyTree) -> bool:
    """For the operations that can act along the rows, or beside them."""
    name, params, axis = eqn.primitive.name, eqn.params, output[0]
    if name == "reshape":  # the rows stay the slowest index of their axis
        before = math.prod(type_of(eqn.invars[0]).shape[: inputs[0][0]])
        after = math.prod(type_of(eqn.outvars[0]).shape[:axis])
        return params["dimensions"] is None and before == after
    if name == "gather":
        numbers = params["dimension_numbers"]
        return inputs[0] is None or inputs[0][0] not in numbers.start_index_map
    if name == "conv_general_dilated":
        is_batch = axis == params["dimension_numbers"].out_spec[0]
        return is_batch and inputs[1] is None and params["batch_group_count"] == 1
    if name.startswith("reduce_window_"):
        return params["window_dimensions"][axis] == 1 and not any(params["padding"][axis])
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name.startswith("cum"):
        return axis != params["axis"]
    if name == "top_k":
        return axis != params.get("axis", type_of(eqn.invars[0]).ndim - 1)
    if name == "rev":
        return axis not in params["dimensions"]
    return name in ("iota", "sort") and axis != params["dimension"]
