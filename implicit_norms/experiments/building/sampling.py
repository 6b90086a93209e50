"""What every source of a config's examples has in common."""

import abc
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import jax

from implicit_norms.core.types import Key, PyTree
from implicit_norms.experiments.schema.errors import (
    ConfigError,
    fail,
)
from implicit_norms.experiments.schema.keys import (
    Keys,
)
from implicit_norms.experiments.schema.values import (
    Count,
    Text,
    Whole,
)

SPLITS = ("train", "validation", "unlabeled", "test")


class Sample(NamedTuple):
    """One draw of a source. Rows come in the order of `SPLITS`."""

    inputs: jax.Array
    # Training and validation rows use `noisy`; test rows use `clean`.
    clean: jax.Array
    noisy: jax.Array
    # What a linear problem on the raw inputs needs for its population risk.
    population: Mapping[str, PyTree] = {}
    # What else optimizers and predictions may ask of the source.
    extras: Mapping[str, PyTree] = {}


class MissingData(ConfigError):
    """A published data set is neither in its folder nor to be downloaded."""


class DataSource(Keys):
    """The keys of [data]. A subclass adds its own, and draws the examples."""

    has_classes: ClassVar[bool] = False
    has_images: ClassVar[bool] = False
    # Whether `draw` returns the true weights.
    has_teacher: ClassVar[bool] = False

    source: Text
    train: Count
    validation: Whole = 0
    unlabeled: Whole = 0
    test: Whole = 1000
    teacher: Text | None = None

    @property
    def sizes(self) -> dict[str, int]:
        return {split: getattr(self, split) for split in SPLITS}

    @property
    def rows(self) -> int:
        return sum(self.sizes.values())

    def resolve(self, softmax: bool) -> Self:
        """Returns the keys checked against the data, with those that depend on them filled in."""
        return self

    @abc.abstractmethod
    def draw(self, key: Key) -> Sample:
        """Returns fresh rows for a seed. It is traced, and so are the tunable keys."""

    def draw_classes(self, key: Key) -> Sample:
        """Returns what `draw` does, with one-hot targets: by default two classes, by sign."""
        sample = self.draw(key)
        clean, noisy = (jax.nn.one_hot(1 * (y > 0), 2) for y in (sample.clean, sample.noisy))
        return Sample(sample.inputs, clean, noisy)

    def with_test_rows(self, name: str, available: int) -> Self:
        """Returns the keys with `test` set: by default, to all the other rows."""
        given = "test" in self.model_fields_set
        counted = self if given else self.at(test=0)
        if counted.rows > available:
            fail(
                "data." + max(SPLITS, key=counted.sizes.__getitem__),
                f"{' + '.join(SPLITS)} is {counted.rows} rows, but {name} has {available}",
            )
        return self if given else self.at(test=available - counted.rows)

    def _shuffled(self, key: Key, available: int) -> jax.Array:
        return jax.random.permutation(key, available)[: self.rows]
