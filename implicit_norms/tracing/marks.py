"""Calls that keep a name in a jaxpr, so that an analysis can take them for what they mean."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax
from jax.extend import core

from implicit_norms.core.compiler import jit
from implicit_norms.core.types import PyTree
from implicit_norms.tracing.staging import all_equations

PREFIX = "implicit_norms_"
_owners: contextvars.ContextVar[list[object] | None] = contextvars.ContextVar(
    "owners", default=None
)


def marked(name: str, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    def call(*args: PyTree) -> PyTree:
        return function(*args)

    call.__name__ = PREFIX + name
    return jit(call)


def opaque(
    name: str, function: Callable[..., PyTree], scope: str = "opaque"
) -> Callable[..., PyTree]:
    """A marked call that refuses derivatives: they would keep its name, and compute otherwise."""
    call = jax.custom_jvp(jax.named_call(marked(name, function), name=scope))

    @call.defjvp
    def refuse(primals: PyTree, tangents: PyTree) -> PyTree:
        raise NotImplementedError(f"Nothing is known of the derivative of {name}.")

    return call


@contextlib.contextmanager
def noting_owners() -> Iterator[list[object]]:
    """Inside, `owned_call` marks its calls, and lists their owners."""
    owners: list[object] = []
    token = _owners.set(owners)
    try:
        yield owners
    finally:
        _owners.reset(token)


def owned_call(
    name: str, owner: object, function: Callable[[PyTree], PyTree], tree: PyTree
) -> PyTree:
    """`function(tree)`, for a function that is all that `owner` says it is."""
    if (owners := _owners.get()) is None:
        return function(tree)
    owners.append(owner)
    return opaque(name, function, scope=f"owner_{id(owner)}_")(tree)


def all_owned_by(owner: object, name: str, jaxpr: core.Jaxpr) -> bool:
    """Not so if JAX served a call from its cache, which may have been made for another owner."""
    calls = [eqn for eqn in all_equations(jaxpr) if eqn.params.get("name") == PREFIX + name]
    return all(f"owner_{id(owner)}_" in str(eqn.source_info.name_stack) for eqn in calls)
