"""What a jaxpr holds: its largest array, its work, and the operations in it."""

import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend import core

from implicit_norms.tracing.staging import is_jaxpr, opened, type_of

_FACTORISATIONS = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve"),
}
# Beside a matrix product of the same size, a factorisation is about this many times slower.
_FACTORISATION_FLOPS = 100
_ASSUMED_WHILE_ITERATIONS = 30


class Summary(NamedTuple):
    """`flops` counts products and factorisations, and `entries` what all other equations write."""

    largest_array: int = 0
    batched_factorisation: bool = False
    flops: float = 0
    entries: float = 0
    equations: float = 0


_summaries: weakref.WeakKeyDictionary[core.Jaxpr, Summary] = weakref.WeakKeyDictionary()


def inner_jaxprs(eqn: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(item):
                yield opened(item)[0]


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from all_equations(inner)


def is_batched_factorisation(eqn: core.JaxprEqn) -> bool:
    return (
        eqn.primitive.name in _FACTORISATIONS and math.prod(type_of(eqn.invars[0]).shape[:-2]) > 1
    )


def flops_of(eqn: core.JaxprEqn) -> float:
    name = eqn.primitive.name
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        depth = math.prod(type_of(eqn.invars[0]).shape[axis] for axis in contracted)
        return 2 * depth * type_of(eqn.outvars[0]).size
    if name == "conv_general_dilated":
        kernel = type_of(eqn.invars[1])
        channels = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return 2 * kernel.size / max(channels, 1) * type_of(eqn.outvars[0]).size
    if name in _FACTORISATIONS:
        matrix = type_of(eqn.invars[0])
        return _FACTORISATION_FLOPS * matrix.size * min(matrix.shape[-2:])
    return 0


def _of_equation(eqn: core.JaxprEqn) -> Summary:
    arrays = [type_of(var) for var in eqn.outvars if hasattr(type_of(var), "dtype")]
    largest = max((array.size * array.dtype.itemsize for array in arrays), default=0)
    parts = [summarise(inner) for inner in inner_jaxprs(eqn)]
    if not parts:
        entries = sum(array.size for array in arrays)
        return Summary(largest, is_batched_factorisation(eqn), flops_of(eqn), entries, 1)
    repeats = eqn.params.get("length") or 1
    if eqn.primitive.name == "while":
        repeats = _ASSUMED_WHILE_ITERATIONS
    inside = _combined(parts)
    work = (repeats * amount for amount in inside[2:])
    return Summary(max(largest, inside.largest_array), inside.batched_factorisation, *work)


def _combined(parts: list[Summary]) -> Summary:
    largest, batched, *work = zip(Summary(), *parts, strict=True)
    return Summary(max(largest), any(batched), *map(sum, work))


def summarise(jaxpr: core.Jaxpr) -> Summary:
    """An estimate, in which an equation of an unknown form counts for nothing."""
    if jaxpr not in _summaries:
        parts = []
        for eqn in jaxpr.eqns:
            try:
                parts.append(_of_equation(eqn))
            except (AttributeError, KeyError, TypeError, ValueError):
                continue
        _summaries[jaxpr] = _combined(parts)
    return _summaries[jaxpr]
