"""Sources that draw fresh rows: Gaussians, and the generators of `problems.synthetic`."""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Self

import jax
import jax.numpy as jnp

from implicit_norms import theory
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import Key, PyTree
from implicit_norms.data import datasets
from implicit_norms.experiments.building.sampling import DataSource, Sample
from implicit_norms.experiments.schema.errors import fail
from implicit_norms.experiments.schema.keys import Tunable
from implicit_norms.experiments.schema.values import (
    AboveOne,
    AtLeastOne,
    Boolean,
    Count,
    NonNegative,
    Number,
    Positive,
    Whole,
    at_least,
    choice,
)
from implicit_norms.problems import synthetic
from implicit_norms.problems.linear import LinearProblem


def _require_room(rows: int, dimension: int) -> None:
    require_memory(
        4 * rows * dimension,
        f"{rows:,} rows of dimension {dimension:,}",
        "Lower data.dimension, or the numbers of rows.",
    )


class Gaussian(DataSource):
    """Independent columns, whose variances are geometrically spaced, with mean 1."""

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
        _require_room(self.rows, self.dimension)
        input_key, teacher_key, noise_key = jax.random.split(key, 3)
        variances = self.condition_number ** -jnp.linspace(0, 1, self.dimension)
        variances = variances / variances.mean()
        inputs = (
            jax.random.normal(input_key, (self.rows, self.dimension)) * jnp.sqrt(variances)[None]
        )
        used = self.nonzeros or self.dimension
        teacher = jax.random.normal(teacher_key, (used,)) / used**0.5
        teacher = jnp.pad(teacher, (0, self.dimension - used))
        clean = jnp.matmul(inputs, teacher, precision="highest")
        noisy = clean + self.noise * jax.random.normal(noise_key, clean.shape)
        known = {"teacher": teacher, "covariance": variances, "noise_variance": self.noise**2}
        return Sample(inputs, clean, noisy, known)


class Generated(DataSource):
    """A subclass's own keys are the arguments of its generator, with `d` spelt out."""

    has_teacher = True
    generator: ClassVar[Callable[..., LinearProblem]]

    def _extras(self, population: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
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
        known = {
            name: getattr(problem, name) for name in ("teacher", "covariance", "noise_variance")
        }
        return Sample(inputs, targets, targets, known, self._extras(known))


class IllConditioned(Generated):
    generator = synthetic.ill_conditioned

    dimension: Count = 800
    spread: Tunable[NonNegative] = 10.0
    noise: Tunable[NonNegative] = 0.0
    population_seed: Whole | None = None
    standardize: Boolean = False


class Aligned(Generated):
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
    generator = synthetic.separable_mixture
    has_classes = True

    dimension: Count = 100
    separation: Tunable[NonNegative] = 2.0
    gap: Tunable[NonNegative] = 0.1
    standardize: Boolean = False


class RelativeMargin(Generated):
    generator = synthetic.relative_margin
    has_classes = True
    dimension: ClassVar[int] = 2

    standardize: Boolean = False
