"""What the training loop needs from a problem."""

import abc
import types
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax

from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import PyTree
from implicit_norms.losses.base import LOSSES, Loss


class Split(NamedTuple):
    """Inputs, targets, and an optional offset that is added to the predictions."""

    X: Any
    y: jax.Array
    offset: jax.Array | None = None


class Problem(Node, abc.ABC):
    """Data, a loss and a starting point. A pytree, so it passes through jit, vmap and grad."""

    _static: ClassVar[Any] = ("loss",)
    loss: str
    X: Any
    y: jax.Array
    w0: Any
    offset: jax.Array | None = None
    validation: Split | None = None
    test: Split | None = None
    # Whatever else the maker of a problem hands to optimizer factories and metrics.
    extras: Mapping[str, PyTree] = types.MappingProxyType({})

    @abc.abstractmethod
    def predict(self, params: Any, X: Any) -> jax.Array:
        """The model's outputs on X, shaped like its targets, without any offset."""

    @property
    def _loss(self) -> Loss:
        return LOSSES[self.loss]

    @property
    def training_split(self) -> Split:
        return Split(self.X, self.y, self.offset)

    def _outputs(self, params: Any, split: Split) -> jax.Array:
        outputs = self.predict(params, split.X)
        return outputs if split.offset is None else outputs + split.offset

    def train_loss(self, params: Any) -> jax.Array:
        """The mean loss on the training examples, for use in your own loop."""
        return self._loss.value(self._outputs(params, self.training_split), self.y)
