"""Looking at traced programs: what they compute, and what their outputs depend on."""

import functools
import hashlib
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

_digests: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_summaries: weakref.WeakKeyDictionary[Any, "Summary"] = weakref.WeakKeyDictionary()
_FACTORISATIONS = {
    "cholesky",
    "eig",
    "eigh",
    "geqp3",
    "geqrf",
    "hessenberg",
    "householder_product",
    "lu",
    "ormqr",
    "qr",
    "schur",
    "svd",
    "triangular_solve",
}


def digest(jaxpr: Any) -> str:
    """Equal for two jaxprs that compute the same thing from their constants and inputs."""
    if jaxpr in _digests:
        return _digests[jaxpr]
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> str:
        if isinstance(atom, core.Literal):
            return f"{_describe(atom.val)}:{_type_name(atom.aval)}"
        return f"{numbers.setdefault(atom, len(numbers))}:{_type_name(atom.aval)}"

    lines = [" ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
    for eqn in jaxpr.eqns:
        # Custom rules are fresh closures in every trace, and matter only to later transformations.
        has_rules = eqn.primitive.name.startswith("custom_")
        params = {
            key: _describe(value)
            for key, value in eqn.params.items()
            if not has_rules or _is_jaxpr(value) or key == "jaxprs"
        }
        if "callback" in eqn.params:  # two closures may print alike
            params["callback"] += str(id(eqn.params["callback"]))
        atoms = " ".join(map(name, [*eqn.invars, *eqn.outvars]))
        lines.append(f"{eqn.primitive.name} {params} {atoms}")
    lines.append(" ".join(map(name, jaxpr.outvars)))
    return _digests.setdefault(jaxpr, hashlib.sha256("\n".join(lines).encode()).hexdigest())


_type_name = functools.lru_cache(4096)(str)


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _describe(value: Any) -> str:
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, core.ClosedJaxpr):
        return digest(value.jaxpr) + _describe(value.consts)
    if isinstance(value, core.Jaxpr):
        return digest(value)
    if isinstance(value, tuple | list):
        return f"({','.join(map(_describe, value))})"
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return (
            f"{_type_name(array.dtype)}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        )
    if inspect.isfunction(value) and value.__closure__ is None and "<" not in value.__qualname__:
        return f"{value.__module__}.{value.__qualname__}"  # its address differs between processes
    return repr(value)


def content_hash(tree: Any) -> str:
    """A hash of the values of a pytree's leaves."""
    return hashlib.sha256(_describe(jax.tree.leaves(tree)).encode()).hexdigest()


class Summary(NamedTuple):
    """The bytes of a program's largest array, and whether it factorises a batch of matrices."""

    largest_array: int
    batched_factorisation: bool


def is_batched_factorisation(eqn: Any) -> bool:
    return eqn.primitive.name in _FACTORISATIONS and math.prod(eqn.invars[0].aval.shape[:-2]) > 1


def summarise(jaxpr: Any) -> Summary:
    if jaxpr not in _summaries:
        parts = [Summary(0, False)]
        for eqn in jaxpr.eqns:
            arrays = [var.aval for var in eqn.outvars if hasattr(var.aval, "dtype")]
            largest = max((array.size * array.dtype.itemsize for array in arrays), default=0)
            parts.append(Summary(largest, is_batched_factorisation(eqn)))
            parts += map(summarise, core.jaxprs_in_params(eqn.params))
        _summaries[jaxpr] = Summary(*map(max, zip(*parts, strict=True)))
    return _summaries[jaxpr]


def propagate(jaxpr: Any, marked_inputs: Sequence[bool]) -> list[bool]:
    """Which outputs the marked inputs may reach."""
    marked = {var for var, flag in zip(jaxpr.invars, marked_inputs, strict=True) if flag}

    def is_marked(atom: Any) -> bool:
        return not isinstance(atom, core.Literal) and atom in marked

    for eqn in jaxpr.eqns:
        inputs = [is_marked(atom) for atom in eqn.invars]
        if eqn.primitive.name == "jit":
            outputs = propagate(eqn.params["jaxpr"].jaxpr, inputs)
        else:
            outputs = [any(inputs)] * len(eqn.outvars)
        marked.update(var for var, flag in zip(eqn.outvars, outputs, strict=True) if flag)
    return [is_marked(atom) for atom in jaxpr.outvars]


def depends_on_first(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """For each output leaf, whether the values of `first` may reach it. True in doubt."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(first, *others)
    count = len(jax.tree.leaves(first))
    marked = [index < count for index in range(len(closed.jaxpr.invars))]
    return jax.tree.unflatten(jax.tree.structure(shapes), propagate(closed.jaxpr, marked))
