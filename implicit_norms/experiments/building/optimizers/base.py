"""What every [[optimizers]] table has, and what its optimizer is built from."""

import abc
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from pydantic import InstanceOf

from implicit_norms.core.checks import require
from implicit_norms.core.types import ScalarOrSchedule
from implicit_norms.experiments.building.networks import Architecture
from implicit_norms.experiments.building.norms import PotentialKeys, named_norm
from implicit_norms.experiments.building.schedules import Schedule
from implicit_norms.experiments.schema.keys import (
    Keys,
    Tunable,
)
from implicit_norms.experiments.schema.values import (
    Distinct,
    NonNegative,
    Positive,
    Text,
    Whole,
    choice,
)
from implicit_norms.geometry.jacobian_span import jacobian_span
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.preconditioners import Preconditioner
from implicit_norms.geometry.sets import Ball, Span, data_span
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.solutions.least_squares import min_norm_solution
from implicit_norms.solutions.max_margin import MaxMargin, max_margin_solution

Projections = Distinct[Annotated[str, choice(("span", "ball"))]]


class Parts(NamedTuple):
    """What an optimizer is built from, for one seed and one grid point."""

    problem: Problem
    preconditioner: Preconditioner | None
    sets: list[Span | Ball]
    network: Architecture | None = None

    def span(self) -> Span:
        problem = self.problem
        if isinstance(problem, LinearProblem):
            return data_span(problem.X)
        return jacobian_span(problem.predict, problem.w0, problem.X)


class OptimizerKeys(Keys):
    """One [[optimizers]] table. A subclass adds its own keys, and builds the transformation."""

    # Whether `build` applies `Parts.sets`, and `weight_decay`, itself.
    projects_itself: ClassVar[bool] = False
    decays_itself: ClassVar[bool] = False
    needs_linear_problem: ClassVar[bool] = False

    name: Text = ""
    kind: Text
    project: Projections = ()
    switch_at: Tunable[Whole | None] = None

    @abc.abstractmethod
    def build(self, parts: Parts) -> optax.GradientTransformation:
        """Returns the bare optimizer. It is traced, and so are the tunable keys."""

    def check(self, key: str) -> None:
        """Raises ConfigError if the keys do not go together."""


class Descent(OptimizerKeys):
    """An optimizer that follows the gradient."""

    weight_decay: Tunable[NonNegative | None] = None


class Rated(Descent):
    """An optimizer with a step size."""

    learning_rate: Tunable[Positive]
    schedule: InstanceOf[Schedule] | None = None

    @property
    def rate(self) -> ScalarOrSchedule:
        if self.schedule is None:
            return self.learning_rate
        factor = self.schedule.factor()
        return lambda count: self.learning_rate * jnp.asarray(factor(count))


def own_norm(keys: OptimizerKeys, preconditioner: Preconditioner | None = None) -> Norm | None:
    """Returns the norm that the table names, or else its preconditioner's. None is ℓ2."""
    return named_norm(getattr(keys, "norm", None) or "") or preconditioner


def max_margin(problem: LinearProblem, norm: Norm | None) -> MaxMargin:
    solution = problem.extras.get("max_margin")
    if solution is None or norm is not None:
        solution = max_margin_solution(problem.X, problem.y, norm=norm)
    require(
        solution.separable,
        "The maximum margin needs separable training data, and these are not. Use more features, "
        "or give radius as a number.",
    )
    return solution


def limit(
    problem: LinearProblem, keys: OptimizerKeys, preconditioner: Preconditioner | None
) -> jax.Array:
    """Returns the smallest least-squares solution, or maximum margin, in the table's geometry."""
    norm = own_norm(keys, preconditioner)
    if problem.loss == "squared":
        targets = problem.y if problem.offset is None else problem.y - problem.offset
        geometry = keys.psi() if isinstance(keys, PotentialKeys) else norm
        return min_norm_solution(problem.X, targets, norm=geometry, w0=problem.extras.get("start"))
    return max_margin(problem, norm).weights
