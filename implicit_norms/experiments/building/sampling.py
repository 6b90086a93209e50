"""What every source of examples has in common, and the sources that draw fresh rows.

A source gives all the rows of one seed in one `Sample`, and `problem` cuts that into splits, so
features are computed once for all of them. It has two moments. `resolve` runs when the config is
read, on plain values, and may open files and raise errors. `draw` runs inside the sweep's trace.

A seed must keep giving the same rows, or stored runs would no longer match new ones. So do not
change how a key is split, or the order of the draws.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from implicit_norms import theory
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import Key, PyTree
from implicit_norms.data import datasets
from implicit_norms.experiments.schema.keys import (
    AboveOne,
    AtLeastOne,
    Boolean,
    ConfigError,
    Count,
    Keys,
    NonNegative,
    Number,
    Positive,
    Text,
    Tunable,
    Whole,
    at_least,
    choice,
    fail,
)
from implicit_norms.problems import synthetic
from implicit_norms.problems.linear import LinearProblem

SPLITS = ("train", "validation", "unlabeled", "test")


class Sample(NamedTuple):
    """One draw of a source. Rows come in the order of `SPLITS`.

    Attributes:
        inputs: shape (rows, d), or (rows, height, width, channels) for images.
        clean: the targets of the test rows: shape (rows,), or (rows, classes) if they are one-hot.
        noisy: the same with label noise, for the training and validation rows.
        population: the arguments that a `LinearProblem` on the raw inputs needs for its risk.
        extras: what else preconditioners and predictions may ask of the source.
    """

    inputs: jax.Array
    clean: jax.Array
    noisy: jax.Array
    population: Mapping[str, PyTree] = {}
    extras: Mapping[str, PyTree] = {}


class MissingData(ConfigError):
    """A published data set is neither in its folder nor to be downloaded."""


class DataSource(Keys):
    """The examples. Each seed draws new ones, or a new split.

    A subclass adds its own keys, and draws the examples.

    Attributes:
        has_classes: the targets are -1 and +1.
        has_images: the inputs may go through convolutions.
        has_teacher: `draw` returns the true weights. The key `teacher` is another thing: a network
            that replaces the targets.

    Keys:
        source: one of those below.
        train, validation, unlabeled: the rows for training; for tuning; and without targets, for
            building preconditioners.
        test: rows whose targets are never noisy. A source with a fixed number of rows gives all the
            others by default.
        teacher: a network whose outputs replace the targets: one of those below.
    """

    has_classes: ClassVar[bool] = False
    has_images: ClassVar[bool] = False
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
        """The numbers of this seed's rows, among those that a finite source has."""
        return jax.random.permutation(key, available)[: self.rows]


def _require_room(rows: int, dimension: int) -> None:
    """Refuses a sample that cannot fit in memory, with the keys to change."""
    require_memory(
        4 * rows * dimension,
        f"{rows:,} rows of dimension {dimension:,}",
        "Lower data.dimension, or the numbers of rows.",
    )


class Gaussian(DataSource):
    """Independent Gaussian columns, with geometric variances. The targets are x'w, or their signs.

    Keys:
        dimension: the number of features.
        condition_number: of the covariance, whose eigenvalues have mean 1.
        noise: the standard deviation that is added to the targets.
        nonzeros: only this many leading entries of w are drawn, from N(0, 1 / nonzeros). By default
            all are.
    """

    has_teacher = True

    dimension: Count
    condition_number: AtLeastOne = 1.0
    noise: Tunable[NonNegative] = 0.0
    nonzeros: Count | None = None

    def resolve(self, softmax: bool) -> Self:
        if (self.nonzeros or 0) > self.dimension:
            fail("data.nonzeros", f"exceeds data.dimension, which is {self.dimension}")
        return self

    def draw(self, key: Key) -> Sample:
        """Test targets are x'w exactly, and the others have noise of deviation `noise`.

        The teacher's entries have variance 1 / their number, so the signal keeps its size as the
        dimension grows.
        """
        _require_room(self.rows, self.dimension)
        input_key, teacher_key, noise_key = jax.random.split(key, 3)
        variances = self.condition_number ** -jnp.linspace(0, 1, self.dimension)
        variances = variances / variances.mean()
        white = jax.random.normal(input_key, (self.rows, self.dimension))
        inputs = white * jnp.sqrt(variances)[None]
        used = self.nonzeros or self.dimension
        teacher = jax.random.normal(teacher_key, (used,)) / used**0.5
        teacher = jnp.pad(teacher, (0, self.dimension - used))
        clean = jnp.matmul(inputs, teacher, precision="highest")
        noisy = clean + self.noise * jax.random.normal(noise_key, clean.shape)
        known = {"teacher": teacher, "covariance": variances, "noise_variance": self.noise**2}
        return Sample(inputs, clean, noisy, known)


class Generated(DataSource):
    """A generator of `problems.synthetic`. A subclass's own keys are its arguments.

    The one exception is `d`, which a config spells out as `dimension`. The generator knows only
    training and test rows, so it is asked for the validation and unlabeled ones as training rows.

    Keys:
        dimension: the number of features.
        noise: the standard deviation that is added to the targets.
        standardize: in a synthetic source, it makes the population unknown, and so rules out risks.
    """

    has_teacher = True
    generator: ClassVar[Callable[..., LinearProblem]]

    def _extras(self, population: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
        """What this source knows beyond its population: see `Sample.extras`."""
        return {}

    def draw(self, key: Key) -> Sample:
        own = {name: value for name, value in self if name not in DataSource.model_fields}
        standardize = own.pop("standardize")
        if "dimension" in own:
            own["d"] = own.pop("dimension")
        if (seed := own.pop("population_seed", None)) is not None:
            own["population_key"] = jax.random.key(seed)
        _require_room(self.rows, own.get("d", 2))
        problem = type(self).generator(key, n=self.rows - self.test, test=self.test, **own)
        inputs, targets = problem.X, problem.y
        if problem.test is not None:
            inputs = jnp.concatenate([inputs, problem.test.X])
            targets = jnp.concatenate([targets, problem.test.y])
        if standardize:
            inputs = datasets.standardize(inputs, inputs[: self.train])
        names = ("teacher", "covariance", "noise_variance")
        known = {name: getattr(problem, name) for name in names}
        return Sample(inputs, targets, targets, known, self._extras(known))


class IllConditioned(Generated):
    """`synthetic.ill_conditioned`.

    Keys:
        spread: the generator's own argument.
        population_seed: keeps one covariance and teacher for all seeds.
    """

    generator = synthetic.ill_conditioned

    dimension: Count = 800
    spread: Tunable[NonNegative] = 10.0
    noise: Tunable[NonNegative] = 0.0
    population_seed: Whole | None = None
    standardize: Boolean = False


class Aligned(Generated):
    """`synthetic.aligned`, whose teacher is drawn from a prior that follows the covariance.

    The prior goes into the sample's extras, for the preconditioner `prior` and for predicted risks.

    Keys:
        condition_number: of the covariance, whose eigenvalues have mean 1.
        spectrum: `two_point` or `power_law`.
        alignment, misspecification: the generator's own argument.
    """

    generator = synthetic.aligned

    dimension: Annotated[int, at_least(2)] = 600
    spectrum: Annotated[str, choice(("two_point", "power_law"))] = "two_point"
    condition_number: AtLeastOne = 20.0
    alignment: Tunable[Number] = 0.0
    noise: Tunable[NonNegative] = 0.0
    misspecification: Tunable[NonNegative] = 0.0
    standardize: Boolean = False

    def _extras(self, population: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
        return {"prior": population["covariance"].values ** self.alignment / self.dimension}


class Rkhs(Generated):
    """`synthetic.rkhs`: kernel regression in its eigenbasis.

    Its extras hold the damping that theory prescribes for this many rows, for `damping = "rkhs"`.

    Keys:
        smoothness, capacity: the generator's own argument.
    """

    generator = synthetic.rkhs

    dimension: Count = 512
    smoothness: Tunable[Positive] = 0.5
    capacity: Tunable[AboveOne] = 2.0
    noise: Tunable[NonNegative] = 0.5
    standardize: Boolean = False

    def _extras(self, population: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
        rule = theory.rkhs_schedule(self.train, smoothness=self.smoothness, capacity=self.capacity)
        return {"rkhs_damping": rule.damping}


class SeparableMixture(Generated):
    """`synthetic.separable_mixture`.

    Keys:
        separation, gap: the generator's own argument.
    """

    generator = synthetic.separable_mixture
    has_classes = True

    dimension: Count = 100
    separation: Tunable[NonNegative] = 2.0
    gap: Tunable[NonNegative] = 0.1
    standardize: Boolean = False


class RelativeMargin(Generated):
    """`synthetic.relative_margin`: two classes in the plane.

    Its `dimension` is no key, but figures of boundaries ask for it.
    """

    generator = synthetic.relative_margin
    has_classes = True
    dimension: ClassVar[int] = 2

    standardize: Boolean = False
