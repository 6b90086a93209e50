"""The norms, potentials and preconditioners that a config can name.

A norm is only a name, such as `l1.5`. A potential or a preconditioner has keys of its own, so each
is a class that `assembly` mixes into its optimizer's table, where `damping` then stands beside
`learning_rate`. They are built inside the sweep, from each seed's own problem, and so may depend on
its rows and on a grid axis.
"""

import abc
import math
import re
from typing import Annotated, ClassVar

import jax
import optax

from implicit_norms import theory
from implicit_norms.core.types import PyTree
from implicit_norms.experiments.schema.keys import (
    AboveOne,
    Count,
    Keys,
    NonNegative,
    Positive,
    Share,
    Text,
    Tunable,
    Whole,
    choice,
    word_or,
)
from implicit_norms.geometry import potentials
from implicit_norms.geometry.layerwise import operator_norm
from implicit_norms.geometry.low_rank import inverse_covariance
from implicit_norms.geometry.lp import lp_norm, schatten_norm
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.potentials import Potential
from implicit_norms.geometry.preconditioners import Diagonal
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.solutions.equivalent import equivalent_preconditioner, margin_preconditioner

_ALIASES = {
    "nuclear": "schatten1",
    "frobenius": "schatten2",
    "spectral": "schatteninf",
    "max_entry": "linf",
}
_OPERATORS = {
    norm.name: norm
    for norm in (operator_norm(a, b) for a in ("rms", "l1") for b in ("rms", "linf"))  # type: ignore[arg-type]
}
USUAL_NORMS = ("l1", "l1.5", "l2", "l3", "linf", *_ALIASES, "schatten3", *_OPERATORS)
_NAME = re.compile(r"(l|schatten)(inf|[1-9][0-9]{0,5}(?:\.[0-9]+)?)")


def named_norm(name: str) -> Norm | None:
    """Returns the norm called `l<p>`, `schatten<p>` or by a usual name, if it is one."""
    if not (found := _NAME.fullmatch(_ALIASES.get(name, name))):
        return _OPERATORS.get(name)
    p = math.inf if found[2] == "inf" else float(found[2])
    return lp_norm(p) if found[1] == "l" else schatten_norm(p)


NormName = Annotated[str, choice(USUAL_NORMS, also=named_norm)]


class PotentialKeys(Keys):
    """The keys that a potential adds to its optimizer's table."""

    @abc.abstractmethod
    def psi(self) -> Potential:
        """Returns the potential, for one grid point."""


class _Power(PotentialKeys):
    """`potentials.power`.

    Keys:
        p: the exponent.
    """

    p: AboveOne

    def psi(self) -> Potential:
        return potentials.power(self.p)


class _Hyperbolic(PotentialKeys):
    """`potentials.hyperbolic`.

    Keys:
        beta: large for ℓ2, and small for ℓ1.
    """

    beta: Tunable[Positive]

    def psi(self) -> Potential:
        return potentials.hyperbolic(self.beta)


class _Entropy(PotentialKeys):
    """`potentials.entropy`. `training.start` must be above 0."""

    def psi(self) -> Potential:
        return potentials.entropy()


class InitialScale(PotentialKeys):
    """The hyperbolic one with β = 2 `initial_scale`², which gradient flow on u² - v² follows.

    Keys:
        initial_scale: where u and v start.
    """

    initial_scale: Tunable[Positive]

    def psi(self) -> Potential:
        return potentials.hyperbolic(2 * self.initial_scale**2)


POTENTIALS: dict[str, type[PotentialKeys]] = {
    "power": _Power,
    "hyperbolic": _Hyperbolic,
    "entropy": _Entropy,
    "diagonal_network": InitialScale,
}


def as_linear(problem: Problem) -> LinearProblem:
    """Returns the problem, which the checks of a config have shown to be linear."""
    assert isinstance(problem, LinearProblem)
    return problem


def rows(problem: Problem, name: str) -> jax.Array:
    """Returns the inputs of the split called `training` or `unlabeled`."""
    return getattr(problem, "X" if name == "training" else name)


def population(problem: LinearProblem, *, averaged: bool = True) -> dict[str, PyTree]:
    """Returns the keywords of `theory`. `averaged` takes the source's prior, if it has one.

    A risk is then the mean over all teachers that the prior may draw, and not that of this seed's
    own.
    """
    prior = problem.extras.get("prior") if averaged else None
    target = {"teacher": problem.teacher} if prior is None else {"prior": prior}
    return {"covariance": problem.covariance, "noise_variance": problem.noise_variance, **target}


class PreconditionerKeys(Keys):
    """The keys that a preconditioner adds to its optimizer's table."""

    @abc.abstractmethod
    def matrix(self, problem: LinearProblem) -> Preconditioner:
        """Returns P, for one seed and one grid point."""


class _OfTraining(PreconditionerKeys):
    """(X'X / n + damping I) ** -power, for the n training rows X.

    Keys:
        damping, power: as in `inverse_covariance`.
    """

    split: ClassVar[str] = "training"

    damping: Tunable[NonNegative]
    power: Tunable[NonNegative] = 1.0

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return inverse_covariance(rows(problem, self.split), power=self.power, damping=self.damping)


class _OfUnlabeled(_OfTraining):
    """The same, for the unlabeled rows."""

    split = "unlabeled"


class FromPopulation(PreconditionerKeys):
    """One that needs the covariance or the teacher, which only raw synthetic data provide."""


class _Population(FromPopulation):
    """(Σ + damping I) ** -power, for the true covariance Σ.

    Keys:
        power: as in `inverse_covariance`.
        damping: for `population` it may be `"rkhs"`, the rule of `theory.rkhs_schedule`.
    """

    damping: Tunable[Annotated[float | str, word_or("rkhs", NonNegative)]] = 0.0
    power: Tunable[NonNegative] = 1.0

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        damping = problem.extras["rkhs_damping"] if isinstance(self.damping, str) else self.damping
        # Every source with a population has independent columns.
        return Diagonal((population(problem)["covariance"].values + damping) ** -self.power)


class _Additive(FromPopulation):
    """(αΣ + (1 - α) I)⁻¹.

    Keys:
        alpha: 0 is gradient descent, and 1 natural gradient.
    """

    path: ClassVar[str] = "additive"

    alpha: Tunable[Share]

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        covariance = population(problem)["covariance"]
        return theory.interpolated_preconditioner(covariance, self.alpha, kind=self.path)


class _Geometric(_Additive):
    """Σ ** -α."""

    path = "geometric"


class _Prior(FromPopulation):
    """The prior of `aligned` data, which has the least bias on average."""

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return theory.bias_optimal_preconditioner(problem.extras["prior"])


class _Optimal(FromPopulation):
    """The one with the least risk on this seed's training rows."""

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return theory.optimal_preconditioner(problem.X, **population(problem))


class _Learned(FromPopulation):
    """One that Adam fits to this seed's rows, before the run itself starts.

    Keys:
        objective, form: as in `theory.learn_preconditioner`: `risk`, `operator` or `frobenius`;
            `diagonal` or `full`.
        learner_steps, learner_rate: of Adam.
    """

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
    """diag(v²) for a Gaussian v that all seeds share, as a control.

    Keys:
        draw: the seed of v.
    """

    draw: Whole = 0

    def matrix(self, problem: LinearProblem) -> Preconditioner:
        return Diagonal(jax.random.normal(jax.random.key(self.draw), problem.X.shape[1:]) ** 2)


class Equivalent(PreconditionerKeys):
    """The preconditioner under which another optimizer's final weights are the optimum.

    Those weights must be trained first, so `sweeping` runs this optimizer in a later sweep, whose
    problems carry them.

    Keys:
        equivalent_to: the other optimizer's name. Its tuned run counts.
    """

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
    """Returns the preconditioner that an optimizer's table names, or None."""
    if isinstance(optimizer, PreconditionerKeys):
        return optimizer.matrix(as_linear(problem))
    return None
