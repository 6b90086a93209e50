"""This library's optimizers, and the textbook ones beside which they are studied."""

from typing import Annotated, ClassVar

import optax

from implicit_norms.core.types import ScalarOrSchedule
from implicit_norms.experiments.building.kernel_fisher import KernelFisher
from implicit_norms.experiments.building.norms import NormName
from implicit_norms.experiments.building.optimizers.base import (
    Descent,
    OptimizerKeys,
    Parts,
    Rated,
    limit,
)
from implicit_norms.experiments.building.optimizers.other_norms import (
    DiagonalNetwork,
    MirrorDescent,
    PotentialName,
    SteepestDescent,
)
from implicit_norms.experiments.building.optimizers.step_control import with_line_search
from implicit_norms.experiments.building.preconditioners import PRECONDITIONERS, as_linear, rows
from implicit_norms.experiments.schema.errors import fail
from implicit_norms.experiments.schema.keys import Keys, Tunable
from implicit_norms.experiments.schema.values import (
    BelowOne,
    Boolean,
    Count,
    NonNegative,
    Positive,
    choice,
)
from implicit_norms.geometry.sets import Span
from implicit_norms.transforms.accelerated import accelerated_pgd
from implicit_norms.transforms.natural_gradient import natural_gradient
from implicit_norms.transforms.preconditioned import armijo_pgd, normalized_pgd, pgd
from implicit_norms.transforms.projections import projected_pgd
from implicit_norms.transforms.second_order import full_matrix_adagrad, full_matrix_adam, newton

_Named = Annotated[str, choice(PRECONDITIONERS)]


class Sgd(Rated):
    momentum: Tunable[BelowOne | None] = None
    nesterov: Boolean = False

    def check(self, key: str) -> None:
        if self.nesterov and self.momentum is None:
            fail(f"{key}.nesterov", "has no effect unless momentum is set too")

    def build(self, parts: Parts) -> optax.GradientTransformation:
        return pgd(self.rate, parts.preconditioner, momentum=self.momentum, nesterov=self.nesterov)


class _Pgd(Sgd):
    preconditioner: _Named


class _ProjectedPgd(Rated):
    preconditioner: _Named

    def build(self, parts: Parts) -> optax.GradientTransformation:
        return projected_pgd(self.rate, parts.preconditioner, parts.span())


class _MayPrecondition(Rated):
    preconditioner: _Named | None = None


class _AcceleratedPgd(_MayPrecondition):
    projects_itself = True

    def build(self, parts: Parts) -> optax.GradientTransformation:
        return accelerated_pgd(self.rate, parts.preconditioner, *parts.sets)


class _NormalizedPgd(_MayPrecondition):
    def build(self, parts: Parts) -> optax.GradientTransformation:
        return normalized_pgd(self.rate, parts.preconditioner)


class _ArmijoPgd(_MayPrecondition):
    def build(self, parts: Parts) -> optax.GradientTransformation:
        return armijo_pgd(self.rate, parts.preconditioner)


class NaturalGradient(Rated):
    fisher: Annotated[str, choice(("training", "unlabeled"))]
    fisher_rows: Count | None = None
    refresh: Count | None = None
    damping: Tunable[Positive]
    power: Tunable[NonNegative] = 1.0
    by_kernel: Boolean = False
    line_search: Boolean = False

    def build(self, parts: Parts) -> optax.GradientTransformation:
        if self.line_search:
            return with_line_search(self._descent(parts, 1.0), self.rate)
        return self._descent(parts, self.rate)

    def _descent(self, parts: Parts, rate: ScalarOrSchedule) -> optax.GradientTransformation:
        problem = parts.problem
        inputs = rows(problem, self.fisher)[: self.fisher_rows]
        if self.by_kernel:
            assert parts.network is not None
            fisher = KernelFisher(parts.network, inputs, self.damping, self.power)
            return optax.chain(fisher.scaling(self.refresh), optax.scale_by_learning_rate(rate))
        return natural_gradient(
            rate,
            problem.predict,
            inputs,
            loss=str(problem.loss) if problem.loss in ("logistic", "softmax") else "squared",
            damping=self.damping,
            power=self.power,
            refresh=self.refresh,
        )


class _InSpanCoordinates(Keys):
    """These stay in the span anyway; saying so spares them a d x d matrix."""

    needs_linear_problem: ClassVar[bool] = True

    dense: Boolean = False

    def coordinates(self, parts: Parts) -> Span | None:
        return None if self.dense else parts.span()


class _Damped(Rated):
    damping: Tunable[Positive]


class _Newton(_InSpanCoordinates, _Damped):
    def build(self, parts: Parts) -> optax.GradientTransformation:
        return newton(self.rate, span=self.coordinates(parts), damping=self.damping)


class _Guarded(Rated):
    eps: Tunable[Positive] = 1e-8


class _FullMatrixAdagrad(_InSpanCoordinates, _Guarded):
    def build(self, parts: Parts) -> optax.GradientTransformation:
        return full_matrix_adagrad(self.rate, span=self.coordinates(parts), eps=self.eps)


class _Adagrad(Rated):
    def build(self, parts: Parts) -> optax.GradientTransformation:
        # The textbook Adagrad. Optax's default accumulator shrinks the first steps.
        return optax.adagrad(self.rate, 0.0, 1e-20)


class _Adam(Rated):
    b1: Tunable[BelowOne] = 0.9
    b2: Tunable[BelowOne] = 0.999
    eps: Tunable[Positive] = 1e-8

    def build(self, parts: Parts) -> optax.GradientTransformation:
        return optax.adam(self.rate, self.b1, self.b2, self.eps)


class _FullMatrixAdam(_InSpanCoordinates, _Adam):
    def build(self, parts: Parts) -> optax.GradientTransformation:
        return full_matrix_adam(
            self.rate, span=self.coordinates(parts), b1=self.b1, b2=self.b2, eps=self.eps
        )


class _Cocob(Descent):
    def build(self, parts: Parts) -> optax.GradientTransformation:
        return optax.contrib.cocob()


class Solution(OptimizerKeys):
    needs_linear_problem = True

    preconditioner: _Named | None = None
    norm: NormName | None = None
    potential: PotentialName | None = None

    def check(self, key: str) -> None:
        given = [name for name in ("preconditioner", "norm", "potential") if getattr(self, name)]
        if len(given) > 1:
            fail(f"{key}.{given[1]}", f"cannot go with {given[0]}; keep one of them")

    def build(self, parts: Parts) -> optax.GradientTransformation:
        weights = limit(as_linear(parts.problem), self, parts.preconditioner)
        return optax.stateless(lambda _, params: optax.tree.sub(weights, params))


KINDS: dict[str, type[OptimizerKeys]] = {
    "sgd": Sgd,
    "pgd": _Pgd,
    "projected_pgd": _ProjectedPgd,
    "accelerated_pgd": _AcceleratedPgd,
    "normalized_pgd": _NormalizedPgd,
    "armijo_pgd": _ArmijoPgd,
    "steepest_descent": SteepestDescent,
    "mirror_descent": MirrorDescent,
    "diagonal_network": DiagonalNetwork,
    "natural_gradient": NaturalGradient,
    "newton": _Newton,
    "full_matrix_adagrad": _FullMatrixAdagrad,
    "full_matrix_adam": _FullMatrixAdam,
    "adagrad": _Adagrad,
    "adam": _Adam,
    "cocob": _Cocob,
    "solution": Solution,
}
