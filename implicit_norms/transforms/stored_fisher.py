"""The Fisher matrix as plain tuples of arrays, which any checkpointing library can store.

This module only keeps stored states readable. Release 0.1 put a `LowRank` or a `Model` in the
optimizer's state, so checkpoints hold the names of their private attributes as key paths. These
tuples have the same paths.
"""

from typing import ClassVar, Self

import jax

from implicit_norms.core.flatten import Columns
from implicit_norms.core.types import Params, PyTree
from implicit_norms.geometry.low_rank import LowRank, from_parts
from implicit_norms.models.network import Model


class _Record(tuple):
    """A named tuple whose fields may start with an underscore, as those in stored key paths do."""

    _fields: ClassVar[tuple[str, ...]]

    def __new__(cls, *values: PyTree, **named: PyTree) -> Self:
        return super().__new__(cls, (*values, *(named[key] for key in cls._fields[len(values) :])))

    def __getnewargs__(self) -> tuple[PyTree, ...]:
        return tuple(self)

    def __getattr__(self, name: str) -> PyTree:
        if name not in self._fields:
            raise AttributeError(name)
        return self[self._fields.index(name)]

    def _asdict(self) -> dict[str, PyTree]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: PyTree) -> Self:
        return type(self)(**self._asdict() | changes)


class FisherPower(_Record):
    """The preconditioner itself, for the exact solver."""

    _fields = ("_basis", "_core", "_rest")

    @classmethod
    def of(cls, P: LowRank) -> Self:
        return cls(*P.spectrum[:3])

    def preconditioner(self) -> LowRank:
        basis, core, rest = self
        return from_parts(basis, core, rest, Columns(len(basis)))


class FisherPoint(_Record):
    """The parameters at which the iterative solver takes the Jacobian: frozen, then trainable."""

    _fields = ("_frozen", "leaves")

    @classmethod
    def of(cls, model: Model) -> Self:
        leaves, structure = jax.tree.flatten(model.parameters(model.leaves))
        trainable = model.select(jax.tree.unflatten(structure, range(len(leaves))))
        frozen = {index: leaf for index, leaf in enumerate(leaves) if index not in trainable}
        return cls(frozen, list(model.leaves))

    def parameters(self, like: Params) -> Params:
        """The stored leaves, in the structure of `like`."""
        frozen, trainable = self[0], iter(self[1])
        count = len(frozen) + len(self[1])
        leaves = [frozen[index] if index in frozen else next(trainable) for index in range(count)]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)


def as_stored(fisher: PyTree) -> PyTree:
    """Pickles from release 0.1 hold the objects themselves."""
    if isinstance(fisher, LowRank):
        return FisherPower.of(fisher)
    return FisherPoint.of(fisher) if isinstance(fisher, Model) else fisher
