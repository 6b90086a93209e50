"""Tracing a function to a jaxpr, and reading it: what its outputs depend on, and what it costs.

JAX 0.10 wraps a jaxpr and its constants in a ClosedJaxpr, and 0.12 keeps both in the Jaxpr. Only
this file knows the difference.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, cast

import jax
from jax.extend import core

from implicit_norms.core.memory import collector_paused
from implicit_norms.core.types import PyTree

Atom: TypeAlias = core.Var | core.Literal
# Primitives that do no more than call their one jaxpr on their inputs.
_CALLS = {
    *("jit", "closed_call", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}


class Traced(NamedTuple):
    """A jaxpr that holds no arrays: `constants`, then the arguments' leaves, are its inputs."""

    jaxpr: core.Jaxpr
    constants: list[jax.Array]
    shapes: PyTree


def type_of(atom: Atom) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, atom.aval)


def is_jaxpr(value: object) -> bool:
    return isinstance(value, (core.Jaxpr, core.ClosedJaxpr))


def opened(value: core.Jaxpr | core.ClosedJaxpr) -> tuple[core.Jaxpr, list[jax.Array]]:
    """A jaxpr and the values of its constants."""
    jaxpr = value if isinstance(value, core.Jaxpr) else value.jaxpr
    return jaxpr, list(getattr(value, "consts", ()))


def with_equations(
    value: core.Jaxpr | core.ClosedJaxpr, eqns: Sequence[core.JaxprEqn]
) -> core.Jaxpr | core.ClosedJaxpr:
    jaxpr, constants = opened(value)
    changed = jaxpr.replace(eqns=eqns)
    return changed if value is jaxpr else core.ClosedJaxpr(changed, constants)


def trace(function: Callable[..., PyTree], *examples: PyTree) -> Traced:
    """Trace anew, whatever JAX has cached for `function`, so that no changed global is missed."""
    leaves, structure = jax.tree.flatten(examples)
    structures = []

    # JAX's caches would keep a structure alive, and with it any function and closure that it holds.
    def flat(*inputs: jax.Array) -> list[jax.Array]:
        outputs, returned = jax.tree.flatten(function(*jax.tree.unflatten(structure, inputs)))
        structures.append(returned)
        return outputs

    with collector_paused():
        closed, flat_shapes = jax.make_jaxpr(flat, return_shape=True)(*leaves)
    shapes = jax.tree.unflatten(structures[0], flat_shapes)
    jaxpr, constants = opened(closed)
    if constants:
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return Traced(jaxpr, constants, shapes)


def evaluate(jaxpr: core.Jaxpr, *inputs: jax.Array) -> list[jax.Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *inputs)


def shapes_of(tree: PyTree) -> PyTree:
    def shape(leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        kind = jax.typeof(leaf)
        split = kind.sharding if any(kind.sharding.spec) else None
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, weak_type=kind.weak_type, sharding=split
        )

    return jax.tree.map(shape, tree)


def called_jaxpr(eqn: core.JaxprEqn) -> tuple[core.Jaxpr, list[jax.Array]] | None:
    """The body of a plain call, or None for any other equation."""
    if eqn.primitive.name not in _CALLS:
        return None
    bodies = [opened(value) for value in eqn.params.values() if is_jaxpr(value)]
    fits = len(bodies) == 1 and len(bodies[0][0].invars) == len(eqn.invars)
    return bodies[0] if fits else None


def propagate(jaxpr: core.Jaxpr, marked_inputs: Sequence[bool]) -> list[bool]:
    """Which outputs the marked inputs may reach. True in doubt."""
    marked = {var for var, flag in zip(jaxpr.invars, marked_inputs, strict=True) if flag}

    def is_marked(atom: Atom) -> bool:
        return not isinstance(atom, core.Literal) and atom in marked

    for eqn in jaxpr.eqns:
        inputs = [is_marked(atom) for atom in eqn.invars]
        if not any(inputs):
            continue
        outputs = [True] * len(eqn.outvars)
        if eqn.primitive.name == "jit" and (body := called_jaxpr(eqn)):
            outputs = propagate(body[0], inputs)
        elif eqn.primitive.name == "cond" and not inputs[0]:
            branches = [propagate(opened(b)[0], inputs[1:]) for b in eqn.params["branches"]]
            outputs = list(map(any, zip(*branches, strict=True)))
        marked.update(var for var, flag in zip(eqn.outvars, outputs, strict=True) if flag)
    return [is_marked(atom) for atom in jaxpr.outvars]


def depends_on_first(function: Callable[..., PyTree], first: PyTree, *others: PyTree) -> PyTree:
    """For each output leaf, whether the values of `first` may reach it. True in doubt."""
    jaxpr, constants, shapes = trace(function, first, *others)
    start, count = len(constants), len(jax.tree.leaves(first))
    marked = [start <= index < start + count for index in range(len(jaxpr.invars))]
    return jax.tree.unflatten(jax.tree.structure(shapes), propagate(jaxpr, marked))


_FACTORISATIONS = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve"),
}
# Beside a matrix product of the same size, a factorisation is about this many times slower.
_FACTORISATION_FLOPS = 100
_ASSUMED_WHILE_ITERATIONS = 30


class Summary(NamedTuple):
    """`flops` counts products and factorisations, and `entries` what all other equations write.

    `heaviest` has the flops of the heaviest product, and how often it uses an entry of its larger
    operand: once, if the other is a vector.
    """

    largest_array: int = 0
    batched_factorisation: bool = False
    heaviest: tuple[float, float] = (0, 1)
    flops: float = 0
    entries: float = 0
    equations: float = 0


_summaries: weakref.WeakKeyDictionary[core.Jaxpr, Summary] = weakref.WeakKeyDictionary()


def bodies_of(eqn: core.JaxprEqn) -> list[tuple[core.Jaxpr, list[jax.Array]]]:
    """The jaxprs that an equation holds, such as a loop's body or its branches, each `opened`."""
    values = [x for v in eqn.params.values() for x in (v if isinstance(v, tuple) else (v,))]
    return [opened(value) for value in values if is_jaxpr(value)]


def inner_jaxprs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    return [jaxpr for jaxpr, _ in bodies_of(eqn)]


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
        flops = flops_of(eqn)
        uses = flops / (2 * max(type_of(atom).size for atom in eqn.invars)) if flops else 1
        return Summary(largest, is_batched_factorisation(eqn), (flops, uses), flops, entries, 1)
    repeats = eqn.params.get("length") or 1
    if eqn.primitive.name == "while":
        repeats = _ASSUMED_WHILE_ITERATIONS
    inside = _combined(parts)
    work = (repeats * amount for amount in inside[3:])
    largest = max(largest, inside.largest_array)
    return Summary(largest, inside.batched_factorisation, inside.heaviest, *work)


def _combined(parts: list[Summary]) -> Summary:
    largest, batched, heaviest, *work = zip(Summary(), *parts, strict=True)
    return Summary(max(largest), any(batched), max(heaviest), *map(sum, work))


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
