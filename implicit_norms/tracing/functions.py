"""A user's function as a pytree: live, or detached from the values that it closes over.

A live function is called afresh in every trace, and is told from others by its identity. A detached
one is a snapshot: its arrays are leaves, and it equals any other that computes the same. So it is
safe in a cache, can leave the trace that made it, and can be stacked over seeds.
"""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from implicit_norms.core.checks import is_concrete
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import PyTree
from implicit_norms.tracing.digests import content_hash, digest
from implicit_norms.tracing.staging import Atom, all_equations, evaluate, shapes_of, trace, type_of


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A jaxpr without arrays, compared by what it computes."""

    identity: str
    outputs: PyTree = dataclasses.field(hash=False)
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)


class Staged(Node):
    """A function traced for one set of shapes."""

    _static = ("recipe",)

    def __init__(self, function: Callable[..., PyTree], *examples: PyTree) -> None:
        jaxpr, self.constants, shapes = trace(function, *shapes_of(examples))
        self.recipe = Recipe(digest(jaxpr), jax.tree.structure(shapes), jaxpr)

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = evaluate(self.recipe.jaxpr, *self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.recipe.outputs, outputs)

    @property
    def shapes(self) -> PyTree:
        """Those of its outputs."""
        kinds = map(type_of, self.recipe.jaxpr.outvars)
        shapes = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in kinds]
        return jax.tree.unflatten(self.recipe.outputs, shapes)

    def zeros(self) -> PyTree:
        """Zeros in place of its outputs."""
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self.shapes)

    def rewritten(self, rewrite: Callable[[core.Jaxpr], core.Jaxpr]) -> Self:
        """With another jaxpr for the same values. It keeps its identity."""
        jaxpr = rewrite(self.recipe.jaxpr)
        return self._replace(recipe=dataclasses.replace(self.recipe, jaxpr=jaxpr))

    def with_numbers_as_leaves(self) -> Self:
        """Python numbers become leaves too, so functions that differ only in them are equal."""
        jaxpr, numbers, variables = self.recipe.jaxpr, [], []

        def lifted(atom: Atom) -> Atom:
            if not isinstance(atom, core.Literal):
                return atom
            numbers.append(np.asarray(atom.val, type_of(atom).dtype))
            variables.append(core.Var(type_of(atom)))
            return variables[-1]

        eqns = [eqn.replace(invars=list(map(lifted, eqn.invars))) for eqn in jaxpr.eqns]
        outvars = list(map(lifted, jaxpr.outvars))
        jaxpr = jaxpr.replace(invars=[*variables, *jaxpr.invars], eqns=eqns, outvars=outvars)
        recipe = Recipe(digest(jaxpr), self.recipe.outputs, jaxpr)
        return self._replace(recipe=recipe, constants=[*numbers, *self.constants])

    def with_derivative_identity(self, *examples: PyTree) -> Self:
        """Also unequal to a function with the same values but other custom derivatives."""
        names = {eqn.primitive.name for eqn in all_equations(self.recipe.jaxpr)}
        if not names & {"custom_jvp_call", "custom_vjp_call"}:
            return self

        def derivative(constants: list[jax.Array], *args: PyTree) -> PyTree:
            def total(args: PyTree) -> jax.Array:
                outputs = jax.tree.leaves(self._replace(constants=constants)(*args))
                floats = [x for x in outputs if jnp.issubdtype(x.dtype, jnp.floating)]
                return sum(map(jnp.sum, floats), jnp.zeros(()))

            gradient = jax.tree.leaves(jax.grad(total, allow_int=True)(args))
            return [leaf for leaf in gradient if leaf.dtype != jax.dtypes.float0]

        jaxpr, constants, _ = trace(derivative, *shapes_of((self.constants, *examples)))
        rules = digest(jaxpr) + content_hash([x for x in constants if is_concrete(x)])
        identity = self.recipe.identity + rules
        return self._replace(recipe=dataclasses.replace(self.recipe, identity=identity))


def _signature(args: PyTree) -> Hashable:
    return tuple((leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(shapes_of(args)))


class UserFunction(Node, abc.ABC):
    @abc.abstractmethod
    def __call__(self, *args: PyTree) -> PyTree: ...

    def accepts(self, *args: PyTree) -> bool:
        return True

    def detached(self, examples: Iterable[Sequence[PyTree]]) -> "Detached":
        """A snapshot for arguments shaped like any of `examples`."""
        return Detached(self, examples)


@dataclasses.dataclass(frozen=True, eq=False)
class _Reference:
    """Any object, compared by identity, as a pytree's structure has to be."""

    target: PyTree

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reference) and self.target is other.target

    def __hash__(self) -> int:
        return id(self.target)


class Live(UserFunction):
    _static = ("_reference",)

    def __init__(self, function: object) -> None:
        self._reference = _Reference(function)

    @property
    def function(self) -> PyTree:
        return self._reference.target

    def __call__(self, *args: PyTree) -> PyTree:
        return self.function(*args)


class Detached(UserFunction):
    _static = ("_signatures",)

    def __init__(
        self, function: Callable[..., PyTree], examples: Iterable[Sequence[PyTree]]
    ) -> None:
        distinct = {_signature(args): args for args in examples}
        self._signatures = tuple(distinct)
        self._versions = [
            Staged(function, *args).with_numbers_as_leaves().with_derivative_identity(*args)
            for args in distinct.values()
        ]

    def accepts(self, *args: PyTree) -> bool:
        return _signature(args) in self._signatures

    def __call__(self, *args: PyTree) -> PyTree:
        if not self.accepts(*args):
            raise ValueError(
                f"A function that was made inside the problem function got the shapes "
                f"{_signature(args)}, but it was traced for {self._signatures}. Define it outside."
            )
        return self._versions[self._signatures.index(_signature(args))](*args)
