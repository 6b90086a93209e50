"""Expressions in whole vectors and scalars, which can be evaluated in any orthonormal basis."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp

from implicit_norms.core.types import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """An operation on other terms. `detail` is a name, a literal, a type or an equation."""

    operation: str
    arguments: tuple["Term", ...]
    detail: PyTree
    is_vector: bool


class Terms:
    """Makes each distinct term once, so that equal expressions are one object."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}

    def make(
        self,
        operation: str,
        *arguments: Term,
        detail: PyTree = None,
        key: Hashable = None,
        is_vector: bool = False,
    ) -> Term:
        """`key` stands for a `detail` that cannot be hashed."""
        identity = (operation, arguments, detail if key is None else key, is_vector)
        if identity not in self._made:
            self._made[identity] = Term(operation, arguments, detail, is_vector)
        return self._made[identity]


def reachable(roots: Iterable[Term]) -> list[Term]:
    """The roots and all that they are made from, arguments first."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for argument in term.arguments:
                visit(argument)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def inputs_of(roots: Iterable[Term]) -> set[Hashable]:
    return {term.detail for term in reachable(roots) if term.operation == "input"}


# Operations that are linear in their vectors, once their scalars are fixed.
LINEAR: dict[str, Callable[..., jax.Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": lambda x, factor: x * jnp.asarray(factor, x.dtype),
    "div": lambda x, divisor: x / jnp.asarray(divisor, x.dtype),
    "select": jax.lax.select_n,
}


def evaluate_terms(
    roots: Sequence[Term],
    inputs: Mapping[Hashable, jax.Array],
    like: jax.Array,
    functions: Mapping[str, Callable[[jax.Array], jax.Array]],
) -> list[jax.Array]:
    """The roots' values, for vectors shaped like `like`. `functions` serve marked calls."""
    values: dict[Term, PyTree] = {}
    for term in reachable(roots):
        arguments = [values[argument] for argument in term.arguments]
        match term.operation:
            case "input":
                value = inputs[term.detail]
            case "literal":
                value = term.detail
            case "zero":
                value = jnp.zeros_like(like)
            case "bind":
                value = term.detail.primitive.bind(*arguments, **term.detail.params)
            case "item":
                value = arguments[0][term.detail]
            case "cast":
                value = jnp.asarray(arguments[0], term.detail)
            case "inner":
                value = jnp.sum(arguments[0] * arguments[1])
            case "marked":
                value = functions[term.detail](*arguments)
            case _:
                value = LINEAR[term.operation](*arguments)
        values[term] = value
    return [values[root] for root in roots]
