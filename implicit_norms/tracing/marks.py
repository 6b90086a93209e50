"""Calls that keep a name in a jaxpr, so that an analysis can take them for what they mean."""

from collections.abc import Callable

import jax

from implicit_norms.core.types import PyTree

PREFIX = "implicit_norms_"


def marked(name: str, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    def call(*args: PyTree) -> PyTree:
        return function(*args)

    call.__name__ = PREFIX + name
    return jax.jit(call)
