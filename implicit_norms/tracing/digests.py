"""Hashes that are equal for programs, or arrays, that are equal.

A jaxpr is written out with its variables numbered in order, so names and addresses do not count.
Compiled programs are found by these hashes, and stored checkpoints hold them. So a change to the
text that is hashed needs a higher `TRACE_REVISION`.
"""

import functools
import hashlib
import inspect
import weakref

import jax
import numpy as np
from jax.extend import core

from implicit_norms.core.types import PyTree
from implicit_norms.tracing.staging import Atom, is_jaxpr, opened

_digests: weakref.WeakKeyDictionary[core.Jaxpr, str] = weakref.WeakKeyDictionary()
_type_name = functools.lru_cache(4096)(str)


def digest(jaxpr: core.Jaxpr) -> str:
    """Equal for two jaxprs that compute the same values from their constants and inputs."""
    if jaxpr in _digests:
        return _digests[jaxpr]
    numbers: dict[core.Var, int] = {}

    def name(atom: Atom) -> str:
        if isinstance(atom, core.Literal):
            return f"{describe(atom.val)}:{_type_name(atom.aval)}"
        return f"{numbers.setdefault(atom, len(numbers))}:{_type_name(atom.aval)}"

    lines = [" ".join(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
    for eqn in jaxpr.eqns:
        atoms = " ".join(map(name, [*eqn.invars, *eqn.outvars]))
        lines.append(f"{describe_operation(eqn)} {atoms}")
    lines.append(" ".join(map(name, jaxpr.outvars)))
    return _digests.setdefault(jaxpr, hashlib.sha256("\n".join(lines).encode()).hexdigest())


def describe_operation(eqn: core.JaxprEqn) -> str:
    # Custom rules are fresh closures in every trace, and matter only to later transformations.
    has_rules = eqn.primitive.name.startswith("custom_")
    params = {
        key: describe(value)
        for key, value in eqn.params.items()
        if not has_rules or is_jaxpr(value) or key == "jaxprs"
    }
    if "callback" in eqn.params:  # two closures may print alike
        params["callback"] += str(id(eqn.params["callback"]))
    if eqn.primitive.name.startswith("random_") and not jax.threefry_partitionable.value:
        params["partitionable"] = "False"  # the same key then gives other numbers
    return f"{eqn.primitive.name} {params}"


def describe(value: object) -> str:
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr, constants = opened(value)
        return digest(jaxpr) + describe(constants)
    if isinstance(value, tuple | list):
        return f"({','.join(map(describe, value))})"
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        content = hashlib.sha256(array.ravel().view(np.uint8).data).hexdigest()
        return f"{_type_name(array.dtype)}{array.shape}{content}"
    if inspect.isfunction(value) and value.__closure__ is None and "<" not in value.__qualname__:
        return f"{value.__module__}.{value.__qualname__}"  # its address differs between processes
    return repr(value)


def content_hash(tree: PyTree) -> str:
    """A hash of the values of a pytree's leaves."""
    return hashlib.sha256(describe(jax.tree.leaves(tree)).encode()).hexdigest()
