"""The data sources that a config can name. To add one, subclass `Source` and list it below."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from implicit_norms.experiments._fields import (
    Field,
    Settings,
    boolean,
    fail,
    integer,
    number,
    several,
)
from implicit_norms.experiments._synthetic import GENERATORS, Generator
from implicit_norms.operators.memory import require_memory
from implicit_norms.problems import datasets

SPLITS = ("train", "validation", "unlabeled", "test")


class Sample(NamedTuple):
    """One draw of a source. Rows come in the order of `SPLITS`."""

    inputs: jax.Array
    # Training and validation rows use `noisy`; test rows use `clean`.
    clean: jax.Array
    noisy: jax.Array
    # What a linear problem on the raw inputs needs for its population risk.
    population: Mapping[str, Any] = {}


class Source(abc.ABC):
    """Draws examples. `fields` are the keys it adds to [data]."""

    fields: Mapping[str, Field]
    has_classes = False
    has_images = False
    has_population = False

    def resolve(self, data: Settings) -> Settings:
        """Checks `data` as a whole, and returns it with the number of test rows filled in."""
        return {**data, "test": 1000 if data["test"] is None else data["test"]}

    @abc.abstractmethod
    def draw(self, key: jax.Array, data: Settings) -> Sample:
        """Returns fresh rows for a seed. It is traced, and so are the tunable values in `data`."""


class _Table(Source):
    fields = {
        "positive_classes": Field(several(integer(0)), (0,)),
        "standardize": Field(boolean, True),
        "label_noise": Field(number(least=0, below=1), 0.0, tunable=True),
    }
    has_classes = True

    def __init__(self, name: str, has_images: bool = False) -> None:
        self.name, self.has_images = name, has_images

    def resolve(self, data: Settings) -> Settings:
        labels = datasets.load_dataset(self.name).labels
        if not set(data["positive_classes"]) < set(labels.tolist()):
            fail(
                "data.positive_classes",
                f"{self.name} has the classes 0 to {labels.max()}; list some, but not all",
            )
        used = sum(data[split] or 0 for split in SPLITS)
        if used > len(labels):
            fail(
                "data." + max(SPLITS, key=lambda split: data[split] or 0),
                f"{' + '.join(SPLITS)} is {used} rows, but {self.name} has {len(labels)}",
            )
        return {**data, "test": len(labels) - used if data["test"] is None else data["test"]}

    def draw(self, key: jax.Array, data: Settings) -> Sample:
        dataset = datasets.load_dataset(self.name)
        order_key, noise_key = jax.random.split(key)
        total = sum(data[split] for split in SPLITS)
        rows = jax.random.permutation(order_key, len(dataset.labels))[:total]
        inputs = jnp.asarray(dataset.inputs)[rows]
        if data["standardize"]:
            inputs = datasets.standardize(inputs, inputs[: data["train"]])
        positive = jnp.isin(jnp.asarray(dataset.labels)[rows], jnp.array(data["positive_classes"]))
        clean = jnp.where(positive, 1, -1).astype(inputs.dtype)
        flipped = jax.random.uniform(noise_key, (total,)) < data["label_noise"]
        return Sample(inputs, clean, jnp.where(flipped, -clean, clean))


_GAUSSIAN_FIELDS = {
    "dimension": Field(integer(1)),
    "condition_number": Field(number(least=1), 1.0),
    "noise": Field(number(least=0), 0.0, tunable=True),
}


def _gaussian_inputs(key: jax.Array, data: Settings) -> tuple[jax.Array, jax.Array]:
    """Returns independent columns, and their variances: geometrically spaced, with mean 1."""
    shape = (sum(data[split] for split in SPLITS), data["dimension"])
    require_memory(
        4 * shape[0] * shape[1],
        f"{shape[0]:,} rows of dimension {shape[1]:,}",
        "Lower data.dimension, or the numbers of rows.",
    )
    variances = data["condition_number"] ** -jnp.linspace(0, 1, data["dimension"])
    variances = variances / variances.mean()
    return jax.random.normal(key, shape) * jnp.sqrt(variances)[None], variances


class _Gaussian(Source):
    fields = _GAUSSIAN_FIELDS
    has_population = True

    def draw(self, key: jax.Array, data: Settings) -> Sample:
        input_key, teacher_key, noise_key = jax.random.split(key, 3)
        inputs, variances = _gaussian_inputs(input_key, data)
        teacher = jax.random.normal(teacher_key, variances.shape) / data["dimension"] ** 0.5
        clean = jnp.matmul(inputs, teacher, precision="highest")
        noisy = clean + data["noise"] * jax.random.normal(noise_key, clean.shape)
        known = {"teacher": teacher, "covariance": variances, "noise_variance": data["noise"] ** 2}
        return Sample(inputs, clean, noisy, known)


class _Synthetic(Source):
    def __init__(self, generator: Generator) -> None:
        self.generator, self.fields = generator, generator.fields
        self.has_classes, self.has_population = generator.has_classes, not generator.has_classes

    def draw(self, key: jax.Array, data: Settings) -> Sample:
        inputs, targets, population = self.generator.draw(key, data)
        return Sample(inputs, targets, targets, population)


SOURCES: dict[str, Source] = {
    "wine": _Table("wine"),
    "digits": _Table("digits", has_images=True),
    "breast_cancer": _Table("breast_cancer"),
    "gaussian": _Gaussian(),
    **{name: _Synthetic(generator) for name, generator in GENERATORS.items()},
}
