"""The sources whose rows are given, and the list of all sources.

Named data sets, a user's table and points in the config have a fixed number of rows, so a seed
draws a split of them. Means and scales then come from that seed's training rows alone, so that
nothing leaks from its test rows.

To add a source, subclass `sampling.DataSource` and list it in `SOURCES`.
"""

import warnings
from collections.abc import Collection
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from implicit_norms.core.types import Key
from implicit_norms.data import datasets
from implicit_norms.data.tables import read_table
from implicit_norms.data.tables.columns import as_label
from implicit_norms.experiments.building import sampling
from implicit_norms.experiments.building.sampling import DataSource, MissingData, Sample
from implicit_norms.experiments.building.teachers import TEACHERS
from implicit_norms.experiments.schema.keys import (
    BelowOne,
    Boolean,
    Distinct,
    Label,
    NonEmpty,
    Number,
    Several,
    Text,
    Toml,
    Tunable,
    Whole,
    choice,
    combined,
    fail,
    read_selector,
    require_among,
    show,
)


def _check_classes(
    keys: "NamedData | TableFile", present: Collection[object], softmax: bool
) -> None:
    """Checks `classes` and `positive_classes` against the labels that the data hold."""
    if keys.classes is not None and (
        len(keys.classes) < 2 or not set(map(_label, keys.classes)) <= set(map(str, present))
    ):
        fail("data.classes", f"list two or more of {show(list(present))}")
    if softmax and "positive_classes" in keys.model_fields_set:
        fail("data.positive_classes", 'has no effect under softmax; the nearest is "classes"')


def _label(given: str | int) -> str:
    """A class as the table's reader would spell it."""
    return as_label(str(given))


class NamedData(DataSource):
    """A table that comes with scikit-learn.

    Keys:
        classes: keeps only the rows of these classes: `[3, 8]` is one against another.
        positive_classes: those whose target is +1; by default the first. The others get -1. Not
            under softmax.
        standardize: scales each column, or each channel of an image, by the training rows' mean and
            standard deviation.
        label_noise: the chance that a training or validation label moves to another class. Not with
            a teacher.
    """

    has_classes = True

    classes: Several[Whole] | None = None
    positive_classes: Several[Whole] = (0,)
    standardize: Boolean = True
    label_noise: Tunable[BelowOne] = 0.0

    def _whole(self) -> datasets.Dataset:
        return datasets.load_dataset(self.source)

    def _chosen(self) -> datasets.Dataset:
        whole = self._whole()
        if self.classes is None:
            return whole
        kept = np.isin(whole.labels, self.classes)
        return datasets.Dataset(whole.inputs[kept], whole.labels[kept])

    def resolve(self, softmax: bool) -> Self:
        """Loads the data set, to check the classes and count the rows.

        A failure to load is `MissingData`, so that `loading` can set aside a case, and run the
        others.
        """
        try:
            present = np.unique(self._whole().labels).tolist()
        except (ValueError, OSError) as error:
            raise MissingData(f"data.folder: {error}") from None
        _check_classes(self, present, softmax)
        keys = self
        if self.classes and "positive_classes" not in self.model_fields_set:
            keys = self.at(positive_classes=self.classes[:1])
        if not softmax and not set(keys.positive_classes) < set(self.classes or present):
            known = f"{self.source} has the classes 0 to {max(present)}"
            known = f"data.classes is {show(self.classes)}" if self.classes else known
            fail("data.positive_classes", f"{known}; list some, but not all")
        return keys.with_test_rows(self.source, len(self._chosen().labels))

    def _examples(self, key: Key) -> tuple[jax.Array, jax.Array]:
        """This seed's inputs, scaled by its training rows, and their class numbers."""
        dataset = self._chosen()
        rows = self._shuffled(key, len(dataset.labels))
        inputs = jnp.asarray(dataset.inputs)[rows].astype(float)
        if self.standardize:
            inputs = datasets.standardize(inputs, inputs[: self.train])
        return inputs, jnp.asarray(dataset.labels)[rows]

    def draw(self, key: Key) -> Sample:
        order_key, noise_key = jax.random.split(key)
        inputs, labels = self._examples(order_key)
        positive = jnp.isin(labels, jnp.array(self.positive_classes))
        clean = jnp.where(positive, 1, -1).astype(inputs.dtype)
        flipped = jax.random.uniform(noise_key, labels.shape) < self.label_noise
        return Sample(inputs, clean, jnp.where(flipped, -clean, clean))

    def draw_classes(self, key: Key) -> Sample:
        """A noisy label moves to one of the other classes, each as likely as the next."""
        order_key, noise_key = jax.random.split(key)
        inputs, labels = self._examples(order_key)
        classes = np.array(self.classes or np.unique(self._whole().labels))
        clean = jnp.argmax(labels[:, None] == classes[None], axis=1)
        flipped = jax.random.uniform(noise_key, labels.shape) < self.label_noise
        shift = jax.random.randint(jax.random.fold_in(noise_key, 1), labels.shape, 1, len(classes))
        noisy = jnp.where(flipped, (clean + shift) % len(classes), clean)
        count = len(classes)
        return Sample(inputs, jax.nn.one_hot(clean, count), jax.nn.one_hot(noisy, count))


class NamedImages(NamedData):
    """Images that come with scikit-learn."""

    has_images = True


class PublishedData(NamedData):
    """A table that is read from `folder`, or else downloaded.

    Keys:
        folder: where the files are; by default that of `--data`.
    """

    folder: Text | None = None

    def _whole(self) -> datasets.Dataset:
        return datasets.load_dataset(self.source, self.folder)


class PublishedImages(PublishedData):
    """Images that are read from `folder`, or else downloaded."""

    has_images = True


class TableFile(DataSource):
    """Your own file, read by `read_table`. Its target is numbers or classes.

    Keys:
        path: the file. A relative path starts at the working directory.
        target: a column's name or number.
        classes: in a table of yours, keeps only the rows with these labels.
        positive_classes: in a table of yours, the labels whose target is +1: by default the first
            of `classes`, or else the later of two. Without either key, a target with three or more
            different numbers means regression.
        standardize: in a table of yours, it also centres a regression's target.
        missing: `mean`, of the training rows; `drop` or `error`.
        categorical, numeric, ignore, decimal, encoding, sheet, separator, header, transpose: as in
            `read_table`.
    """

    path: Text
    target: Label
    classes: Several[Label] | None = None
    positive_classes: Several[Label] | None = None
    standardize: Boolean = True
    missing: Annotated[str, choice(("mean", "drop", "error"))] = "mean"
    categorical: Distinct[Label] = ()
    numeric: Distinct[Label] = ()
    ignore: Distinct[Label] = ()
    decimal: Text | None = None
    encoding: Text | None = None
    sheet: Text | None = None
    separator: Annotated[str, Field(strict=True, min_length=1)] | None = None
    header: Boolean | None = None
    transpose: Boolean = False

    def _read(self, softmax: bool) -> tuple[np.ndarray, np.ndarray]:
        """The (n, d) features, with NaN for gaps; and numbers, ±1 or, for softmax, one-hot rows.

        The target is taken for classes if it is text, has two values, or a key asks for classes.
        The file is read anew each time, so that a later run in the same process sees an edited
        file.
        """
        names = ("categorical", "numeric", "ignore", "decimal", "encoding", "sheet", "separator")
        options = {name: getattr(self, name) for name in (*names, "header", "transpose")}
        # Means come later, from each seed's training rows.
        missing = "keep" if self.missing == "mean" else self.missing
        try:
            table = read_table(self.path, self.target, missing=missing, **options)
        except (ValueError, OSError) as error:
            fail("data.path", str(error))
        values, index = np.unique(np.asarray(table.targets), return_inverse=True)
        worded = values.dtype.kind == "U"
        if not (worded or softmax or self.positive_classes or self.classes or len(values) == 2):
            return table.features, values[index]
        present = [str(value) if worded else f"{value:.15g}" for value in values]
        _check_classes(self, present, softmax)
        classes = list(map(_label, self.classes or present))
        kept = np.isin(labels := np.array(present)[index], classes)
        features, labels = table.features[kept], labels[kept]
        if softmax:
            measured = len(classes) > 2 and not worded and not self.classes and np.any(values % 1)
            if len(classes) < 2 or measured:
                fail("data.target", f"softmax needs two or more classes, not {show(classes)}")
            return features, 1.0 * (labels[:, None] == np.array(classes))
        usual = classes[:1] if self.classes else classes[1:] if len(classes) == 2 else []
        positive = list(map(_label, self.positive_classes or usual))
        if not positive or not set(positive) < set(classes):
            fail("data.positive_classes", f"list some, but not all, of {show(classes)}")
        return features, np.where(np.isin(labels, positive), 1.0, -1.0)

    def resolve(self, softmax: bool) -> Self:
        return self.with_test_rows(self.path, len(self._read(softmax)[1]))

    def draw(self, key: Key, softmax: bool = False) -> Sample:
        """Shuffles the rows, and fills in and scales the columns by the training rows.

        A column with no value in those rows is filled with 0.
        """
        with warnings.catch_warnings():
            # `resolve` has given the table's notes already.
            warnings.simplefilter("ignore", UserWarning)
            features, targets = self._read(softmax)
        rows, train = self._shuffled(key, len(targets)), slice(self.train)
        inputs, y = jnp.asarray(features)[rows], jnp.asarray(targets)[rows]
        means = jnp.nan_to_num(jnp.nanmean(inputs[train], 0, keepdims=True))
        inputs = jnp.where(jnp.isnan(inputs), means, inputs)
        if self.standardize:
            inputs = datasets.standardize(inputs, inputs[train])
            if not softmax and set(targets) != {-1, 1}:  # centred columns cannot fit a mean
                y -= y[train].mean()
        return Sample(inputs, y, y)

    def draw_classes(self, key: Key) -> Sample:
        return self.draw(key, softmax=True)


class Points(DataSource):
    """A few rows written in the config itself, taken in their order.

    Keys:
        inputs, targets: a list of rows, and a number for each.
    """

    inputs: NonEmpty[NonEmpty[Number]]
    targets: NonEmpty[Number]

    @property
    def dimension(self) -> int:
        return len(self.inputs[0])

    def resolve(self, softmax: bool) -> Self:
        if len(set(map(len, self.inputs))) > 1 or len(self.inputs) != len(self.targets):
            fail("data.inputs", "expected rows of one length, one for each of data.targets")
        if softmax and len(set(self.targets)) < 2:
            fail("data.targets", "softmax needs two or more classes")
        return self.with_test_rows("data.inputs", len(self.targets))

    def draw(self, key: Key) -> Sample:
        targets = jnp.array(self.targets)
        return Sample(jnp.array(self.inputs), targets, targets)

    def draw_classes(self, key: Key) -> Sample:
        classes, index = np.unique(self.targets, return_inverse=True)
        targets = jax.nn.one_hot(index, len(classes))
        return Sample(jnp.array(self.inputs), targets, targets)


SOURCES: dict[str, type[DataSource]] = {
    "wine": NamedData,
    "digits": NamedImages,
    "breast_cancer": NamedData,
    "mushroom": PublishedData,
    "mnist": PublishedImages,
    "cifar10": PublishedImages,
    "table": TableFile,
    "points": Points,
    "gaussian": sampling.Gaussian,
    "ill_conditioned": sampling.IllConditioned,
    "aligned": sampling.Aligned,
    "rkhs": sampling.Rkhs,
    "separable_mixture": sampling.SeparableMixture,
    "relative_margin": sampling.RelativeMargin,
}


def data_axes() -> list[str]:
    """Returns the keys of [data] that some source or teacher can tune."""
    return [name for keys in (*SOURCES.values(), *TEACHERS.values()) for name in keys.tunable()]


def read_data(given: Toml, grid: Toml, softmax: bool) -> DataSource:
    """Returns the checked [data] table, with the keys of its teacher if it has one.

    A teacher replaces the labels, so a shared axis `label_noise` passes such a table by.
    """
    keys = SOURCES[read_selector(given, "data", "source", SOURCES, DataSource.model_fields)]
    if "teacher" in given:
        keys = combined(keys, TEACHERS[require_among(given["teacher"], TEACHERS, "data.teacher")])
        if softmax:
            fail("data.teacher", 'has one output, and softmax needs several; use "logistic"')
        if "label_noise" in given:
            fail("data.label_noise", 'has no effect under a teacher; the nearest is "noise"')
        grid = {axis: values for axis, values in grid.items() if axis != "label_noise"}
    return keys.read(given, "data", grid).resolve(softmax)
