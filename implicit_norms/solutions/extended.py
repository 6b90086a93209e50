"""Result tuples that keep their length as they gain fields."""

from collections.abc import Iterable
from typing import ClassVar, Self

import jax

from implicit_norms.core.types import PyTree


class Extended:
    """The first base of a `NamedTuple`'s subclass. `_replace` then also sets further attributes.

    Those that are set pass through jit and vmap with the tuple's own.
    """

    _fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _replace(self, **changes: PyTree) -> Self:
        result = type(self)(*(changes.pop(name, getattr(self, name)) for name in self._fields))
        vars(result).update(vars(self), **changes)
        return result

    def _flatten(self) -> tuple[list[tuple[object, PyTree]], tuple[str, ...]]:
        names = (*self._fields, *sorted(vars(self)))
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], names

    @classmethod
    def _unflatten(cls, names: tuple[str, ...], values: Iterable[PyTree]) -> Self:
        named = dict(zip(names, values, strict=True))
        return cls(*map(named.pop, cls._fields))._replace(**named)
