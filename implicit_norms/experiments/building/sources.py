"""The data sources that a config can name. To add one, subclass `Source` and list it below."""

import abc
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.memory import require_memory
from implicit_norms.data import datasets
from implicit_norms.data.tables import read_table
from implicit_norms.experiments.building.synthetic import GENERATORS, Generator
from implicit_norms.experiments.schema.keys import (
    ConfigError,
    Field,
    Settings,
    boolean,
    choice,
    fail,
    integer,
    number,
    several,
    show,
    text,
)

SPLITS = ("train", "validation", "unlabeled", "test")


class Sample(NamedTuple):
    """One draw of a source. Rows come in the order of `SPLITS`."""

    inputs: jax.Array
    # Training and validation rows use `noisy`; test rows use `clean`.
    clean: jax.Array
    noisy: jax.Array
    # What a linear problem on the raw inputs needs for its population risk.
    population: Mapping[str, Any] = {}
    # What else optimizers and predictions may ask of the source.
    extras: Mapping[str, Any] = {}


class MissingData(ConfigError):
    """A published data set is neither in its folder nor to be downloaded."""


class Source(abc.ABC):
    """Draws examples. `fields` are the keys it adds to [data]."""

    fields: Mapping[str, Field]
    has_classes = False
    has_images = False
    has_teacher = False

    def resolve(self, data: Settings) -> Settings:
        """Checks `data` as a whole, and returns it with the number of test rows filled in."""
        return {**data, "test": 1000 if data["test"] is None else data["test"]}

    @abc.abstractmethod
    def draw(self, key: jax.Array, data: Settings) -> Sample:
        """Returns fresh rows for a seed. It is traced, and so are the tunable values in `data`."""


def _with_test_rows(data: Settings, name: str, available: int) -> Settings:
    used = sum(data[split] or 0 for split in SPLITS)
    if used > available:
        fail(
            "data." + max(SPLITS, key=lambda split: data[split] or 0),
            f"{' + '.join(SPLITS)} is {used} rows, but {name} has {available}",
        )
    return {**data, "test": available - used if data["test"] is None else data["test"]}


def _shuffled(key: jax.Array, data: Settings, available: int) -> jax.Array:
    return jax.random.permutation(key, available)[: sum(data[split] for split in SPLITS)]


class _Table(Source):
    fields = {
        "positive_classes": Field(several(integer(0)), (0,)),
        "standardize": Field(boolean, True),
        "label_noise": Field(number(least=0, below=1), 0.0, tunable=True),
    }
    has_classes = True

    def __init__(self, name: str, has_images: bool = False, published: bool = False) -> None:
        self.name, self.has_images = name, has_images
        if published:
            self.fields = {**self.fields, "folder": Field(text, None)}

    def resolve(self, data: Settings) -> Settings:
        try:
            labels = datasets.load_dataset(self.name, data.get("folder")).labels
        except (ValueError, OSError) as error:
            raise MissingData(f"data.folder: {error}") from None
        if not set(data["positive_classes"]) < set(labels.tolist()):
            fail(
                "data.positive_classes",
                f"{self.name} has the classes 0 to {labels.max()}; list some, but not all",
            )
        return _with_test_rows(data, self.name, len(labels))

    def draw(self, key: jax.Array, data: Settings) -> Sample:
        dataset = datasets.load_dataset(self.name, data.get("folder"))
        order_key, noise_key = jax.random.split(key)
        rows = _shuffled(order_key, data, len(dataset.labels))
        inputs = jnp.asarray(dataset.inputs)[rows].astype(float)
        if data["standardize"]:
            inputs = datasets.standardize(inputs, inputs[: data["train"]])
        positive = jnp.isin(jnp.asarray(dataset.labels)[rows], jnp.array(data["positive_classes"]))
        clean = jnp.where(positive, 1, -1).astype(inputs.dtype)
        flipped = jax.random.uniform(noise_key, rows.shape) < data["label_noise"]
        return Sample(inputs, clean, jnp.where(flipped, -clean, clean))


def _name(value: Any, key: str) -> str | int:
    return value if type(value) is int else text(value, key)


class _File(Source):
    _options = {
        **dict.fromkeys(
            ("categorical", "numeric", "ignore"), Field(several(_name, empty=True), ())
        ),
        **dict.fromkeys(("decimal", "encoding", "sheet"), Field(text, None)),
        "separator": Field(
            lambda value, key: value if value in (" ", "\t") else text(value, key), None
        ),
        "header": Field(boolean, None),
    }
    fields = {
        "path": Field(text),
        "target": Field(_name),
        "positive_classes": Field(several(_name), None),
        "standardize": Field(boolean, True),
        "missing": Field(choice(("mean", "drop", "error")), "mean"),
        **_options,
    }

    def _read(self, data: Settings) -> tuple[np.ndarray, np.ndarray]:
        options = {name: data[name] for name in self._options}
        # Means come later, from each seed's training rows.
        missing = "keep" if data["missing"] == "mean" else data["missing"]
        try:
            table = read_table(data["path"], data["target"], missing=missing, **options)
        except (ValueError, OSError) as error:
            fail("data.path", str(error))
        targets, positive = np.asarray(table.targets), data["positive_classes"]
        worded = targets.dtype.kind == "U"
        if positive is None and not worded and len(set(targets)) != 2:
            return table.features, targets
        labels = np.array([value if worded else f"{value:.15g}" for value in targets])
        classes = sorted(set(labels.tolist()))
        if positive is None and len(classes) == 2:
            positive = [labels[np.argsort(targets)[-1]]]
        if positive is None or not set(map(str, positive)) < set(classes):
            fail("data.positive_classes", f"list some, but not all, of {show(classes)}")
        return table.features, np.where(np.isin(labels, list(map(str, positive))), 1.0, -1.0)

    def resolve(self, data: Settings) -> Settings:
        return _with_test_rows(data, data["path"], len(self._read(data)[1]))

    def draw(self, key: jax.Array, data: Settings) -> Sample:
        with warnings.catch_warnings():
            # `resolve` has given the table's notes already.
            warnings.simplefilter("ignore", UserWarning)
            features, targets = self._read(data)
        rows, train = _shuffled(key, data, len(targets)), slice(data["train"])
        inputs, y = jnp.asarray(features)[rows], jnp.asarray(targets)[rows]
        means = jnp.nan_to_num(jnp.nanmean(inputs[train], 0, keepdims=True))
        inputs = jnp.where(jnp.isnan(inputs), means, inputs)
        if data["standardize"]:
            inputs = datasets.standardize(inputs, inputs[train])
            if set(targets) != {-1, 1}:  # centred columns cannot fit a mean
                y -= y[train].mean()
        return Sample(inputs, y, y)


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
    has_teacher = True

    def draw(self, key: jax.Array, data: Settings) -> Sample:
        input_key, teacher_key, noise_key = jax.random.split(key, 3)
        inputs, variances = _gaussian_inputs(input_key, data)
        teacher = jax.random.normal(teacher_key, variances.shape) / data["dimension"] ** 0.5
        clean = jnp.matmul(inputs, teacher, precision="highest")
        noisy = clean + data["noise"] * jax.random.normal(noise_key, clean.shape)
        known = {"teacher": teacher, "covariance": variances, "noise_variance": data["noise"] ** 2}
        return Sample(inputs, clean, noisy, known)


class _Synthetic(Source):
    has_teacher = True

    def __init__(self, generator: Generator) -> None:
        self.generator, self.has_classes = generator, generator.has_classes
        self.fields = {**generator.fields, "standardize": Field(boolean, False)}

    def draw(self, key: jax.Array, data: Settings) -> Sample:
        inputs, targets, population = self.generator.draw(key, data)
        extras = self.generator.extras(population, data)
        if data["standardize"]:
            inputs = datasets.standardize(inputs, inputs[: data["train"]])
        return Sample(inputs, targets, targets, population, extras)


class _Points(Source):
    """A few rows written in the config itself, taken in their order."""

    fields = {
        "inputs": Field(several(several(number(), distinct=False), distinct=False)),
        "targets": Field(several(number(), distinct=False)),
    }

    def resolve(self, data: Settings) -> Settings:
        if len(set(map(len, data["inputs"]))) > 1 or len(data["inputs"]) != len(data["targets"]):
            fail("data.inputs", "expected rows of one length, one for each of data.targets")
        sized = _with_test_rows(data, "data.inputs", len(data["targets"]))
        return {**sized, "dimension": len(data["inputs"][0])}

    def draw(self, key: jax.Array, data: Settings) -> Sample:
        targets = jnp.array(data["targets"])
        return Sample(jnp.array(data["inputs"]), targets, targets)


SOURCES: dict[str, Source] = {
    "wine": _Table("wine"),
    "digits": _Table("digits", has_images=True),
    "breast_cancer": _Table("breast_cancer"),
    "mushroom": _Table("mushroom", published=True),
    "mnist": _Table("mnist", has_images=True, published=True),
    "cifar10": _Table("cifar10", has_images=True, published=True),
    "table": _File(),
    "points": _Points(),
    "gaussian": _Gaussian(),
    **{name: _Synthetic(generator) for name, generator in GENERATORS.items()},
}
