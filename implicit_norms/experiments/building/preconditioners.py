"""The preconditioners that a config can name: their keys, and how each is built."""

import abc
from typing import Annotated, ClassVar

import jax
import optax

from implicit_norms import theory
from implicit_norms.core.types import PyTree
from implicit_norms.experiments.schema.keys import (
    Keys,
    Tunable,
)
from implicit_norms.experiments.schema.values import (
    Count,
    NonNegative,
    Positive,
    Share,
    Text,
    Whole,
    by_type,
    choice,
)
from implicit_norms.geometry.low_rank import inverse_covariance
from implicit_norms.geometry.preconditioners import Diagonal, Preconditioner
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.solutions.equivalent import equivalent_preconditioner, margin_preconditioner


def as_linear(problem: Problem) -> LinearProblem:
    """Returns the problem, which the checks of a config have shown to be linear."""
    assert isinstance(problem, LinearProblem)
    return problem


def rows(problem: Problem, name: str) -> jax.Array:
    return getattr(problem, "X" if name == "training" else name)


def population(problem: LinearProblem, *, averaged: bool = True) -> dict[str, PyTree]:
    """Returns the keywords of `theory`. `averaged` takes the source's prior, if it has one."""
    prior = problem.extras.get("prior") if averaged else None
    target = {"teacher": problem.teacher} if prior is None else {"prior": prior}
    return {"covariance": problem.covariance, "noise_variance": problem.noise_variance, **target}


class PreconditionerKeys(Keys):
    """The keys that a preconditioner adds to its optimizer's table."""

    needs_population: ClassVar[bool] = False

    @abc.abstractmethod
    def matrix(self, problem: LinearProblem) -> Preconditioner:
        """Returns P, for one seed and one grid point."""


class _OfTraining(PreconditionerKeys):
    split: ClassVar[str] = "training"

    damping: Tunable[NonNegative]
    power: Tunable[NonNegative] = 1.0

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return inverse_covariance(rows(problem, self.split), power=self.power, damping=self.damping)


class _OfUnlabeled(_OfTraining):
    split = "unlabeled"


class _FromPopulation(PreconditionerKeys):
    needs_population = True


class _Population(_FromPopulation):
    damping: Tunable[
        Annotated[float | str, by_type(str, Annotated[str, choice(("rkhs",))], NonNegative)]
    ] = 0.0
    power: Tunable[NonNegative] = 1.0

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        damping = problem.extras["rkhs_damping"] if isinstance(self.damping, str) else self.damping
        # Every source with a population has independent columns.
        return Diagonal((population(problem)["covariance"].values + damping) ** -self.power)


class _Additive(_FromPopulation):
    path: ClassVar[str] = "additive"

    alpha: Tunable[Share]

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return theory.interpolated_preconditioner(
            population(problem)["covariance"], self.alpha, kind=self.path
        )


class _Geometric(_Additive):
    path = "geometric"


class _Prior(_FromPopulation):
    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return theory.bias_optimal_preconditioner(problem.extras["prior"])


class _Optimal(_FromPopulation):
    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return theory.optimal_preconditioner(problem.X, **population(problem))


class _Learned(_FromPopulation):
    objective: Annotated[str, choice(("risk", "operator", "frobenius"))] = "risk"
    form: Annotated[str, choice(("diagonal", "full"))] = "diagonal"
    learner_steps: Count = 200
    learner_rate: Positive = 0.1

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return theory.learn_preconditioner(
            problem.X,
            optax.adam(self.learner_rate),
            steps=self.learner_steps,
            form=self.form,
            objective=self.objective,
            **population(problem),
        ).preconditioner


class _Random(PreconditionerKeys):
    draw: Whole = 0

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return Diagonal(jax.random.normal(jax.random.key(self.draw), problem.X.shape[1:]) ** 2)


class Equivalent(PreconditionerKeys):
    equivalent_to: Text

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        w = problem.extras["weights"]
        if problem.loss == "squared":
            # Its own predictions, since an optimizer fits y only approximately.
            return equivalent_preconditioner(w, problem.X, problem.predict(w, problem.X))
        return margin_preconditioner(w, problem.X, problem.y)


PRECONDITIONERS: dict[str, type[PreconditionerKeys]] = {
    "training": _OfTraining,
    "unlabeled": _OfUnlabeled,
    "population": _Population,
    "additive": _Additive,
    "geometric": _Geometric,
    "prior": _Prior,
    "optimal": _Optimal,
    "learned": _Learned,
    "random": _Random,
    "equivalent": Equivalent,
}


def build_preconditioner(problem: Problem, optimizer: Keys) -> Preconditioner | None:
    if isinstance(optimizer, PreconditionerKeys):
        return optimizer.matrix(as_linear(problem))
    return None
