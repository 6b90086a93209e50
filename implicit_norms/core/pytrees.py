"""The one way to make a class a pytree, `Node`, and the one to extend a result tuple, `Extended`.

Norms, sets and problems are pytrees so that their arrays enter a compiled program as arguments. One
program then serves any values, a sweep can stack them over seeds, and `grad` reaches them.

Children are ordered by their names. Stored checkpoints depend on that order, and pickles on the
names, so an attribute of a released class cannot be renamed freely.
"""

import copy
from typing import ClassVar, Self

import jax

from implicit_norms.core.types import PyTree


class Node:
    """Attributes named in `_static` are structure, and must be hashable; the rest are children.

    Every subclass is registered with JAX. Unflattening skips `__init__`, so constructors may
    validate and factorise. A subclass that keeps its contents elsewhere, as a tuple or a dictionary
    does, overrides `_flatten` and `_unflatten`.
    """

    _static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[PyTree, PyTree]], PyTree]:
        names = tuple(sorted(name for name in vars(self) if name not in self._static))
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names]
        return children, (names, tuple(getattr(self, name) for name in self._static))

    @classmethod
    def _unflatten(cls, structure: PyTree, children: PyTree) -> Self:
        names, static = structure
        node = object.__new__(cls)
        vars(node).update(zip(names + cls._static, (*children, *static), strict=True))
        return node

    def __setstate__(self, state: dict[str, object]) -> None:
        # Pickles from release 0.1 name the columns privately.
        vars(self).update({"columns" if k == "_columns" else k: v for k, v in state.items()})

    def _replace(self, **changes: object) -> Self:
        """A shallow copy with these attributes changed, without the constructor's checks."""
        node = copy.copy(self)
        vars(node).update(changes)
        return node

    def __repr__(self) -> str:
        shapes = ", ".join(
            f"{name}={value.dtype}{list(value.shape)}"
            for name, value in vars(self).items()
            if isinstance(value, jax.Array) and not name.startswith("_")
        )
        return f"{type(self).__name__}({shapes})"


class Extended(Node):
    """The first base of a `NamedTuple`'s subclass. `_replace` then also sets further attributes.

    Programs unpack a released result, so its length can never change. A later field is an attribute
    beside the tuple's own. Those that are set pass through jit and vmap too.
    """

    _fields: ClassVar[tuple[str, ...]]

    def __repr__(self) -> str:
        return super(Node, self).__repr__()  # the tuple's

    def _replace(self, **changes: PyTree) -> Self:
        result = type(self)(*(changes.pop(name, getattr(self, name)) for name in self._fields))
        vars(result).update(vars(self), **changes)
        return result

    def _flatten(self) -> tuple[list[tuple[PyTree, PyTree]], PyTree]:
        names = (*self._fields, *sorted(vars(self)))
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], names

    @classmethod
    def _unflatten(cls, structure: PyTree, children: PyTree) -> Self:
        named = dict(zip(structure, children, strict=True))
        return cls(*map(named.pop, cls._fields))._replace(**named)
