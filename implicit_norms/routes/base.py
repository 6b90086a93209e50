"""The `Route` interface: whether a shortcut applies, what it costs, and how to run it."""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax

from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.routes.proving import Reduction, reduction_of
from implicit_norms.routes.views import Reading, View
from implicit_norms.tracing.staging import shapes_of, trace
from implicit_norms.transforms.base import Transformation
from implicit_norms.transforms.conventions import needs_each_example


class Speeds(NamedTuple):
    """Rough figures for a device. They affect which route is taken, and never a result."""

    product_flops: float
    entries: float
    operation_seconds: float
    decomposition_flops: float
    column_seconds: float

    def stepping(self, steps: int, flops: float) -> float:
        return steps * (flops / self.product_flops + 4 * self.operation_seconds)

    def decomposing(self, rows: int, columns: int) -> float:
        rank = min(rows, columns)
        flops = 4 * rows * columns * rank + 40 * rank**3
        return max(flops / self.decomposition_flops, rank * self.column_seconds)


CPU = Speeds(5e10, 3e9, 1e-7, 5e10, 0)
# Estimates, not measurements. It multiplies matrices far faster than it decomposes them.
ACCELERATOR = Speeds(1e13, 1e11, 1.25e-6, 2e11, 5e-5)


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One run, as far as the choice of route goes.

    Attributes:
        runs: how many runs one decomposition would serve.
        needs_state: something reads the optimizer's own state.
        differentiable: the caller may take derivatives, in anything.
        answer: what the data said to the last try of the same route.
    """

    problem: Problem
    optimizer: Transformation
    steps: int
    batch_size: int | None = None
    runs: int = 1
    speeds: Speeds = CPU
    needs_state: bool = False
    differentiable: bool = False
    answer: int = 0

    @functools.cached_property
    def reduction(self) -> Reduction | str:
        """How the optimizer acts in the span of the data, or why it does not stay there."""
        if obstacle := nonlinearity(self.problem):
            return obstacle
        if self.needs_state:
            return "a metric or `evaluate` reads the optimizer's state or the loss of its steps"
        found = reduction_of(self.linear_problem, self.optimizer)
        proof = None if isinstance(found, str) else found.proof
        if self.differentiable and proof is not None and not proof.keeps_derivatives:
            return "it branches, or sets derivatives of its own, and the proof covers only values"
        return found

    @functools.cached_property
    def needs_each_example(self) -> bool:
        return needs_each_example(trace(self.optimizer.init, shapes_of(self.problem.w0)).shapes)

    @property
    def linear_problem(self) -> LinearProblem:
        assert isinstance(self.problem, LinearProblem)
        return self.problem

    @property
    def least_squares_obstacle(self) -> str | None:
        if not self.problem.criterion.quadratic:
            return "the loss is not the squared loss"
        return None if self.batch_size is None else "the run uses mini-batches"

    def loop_seconds(self, rows: int, columns: int) -> float:
        """The time that the runs' steps would take on a matrix of this shape."""
        outputs = sum(w.size for w in jax.tree.leaves(self.problem.w0)) / self.problem.X.shape[1]
        return self.speeds.stepping(self.steps, 4 * self.runs * rows * columns * outputs)


def nonlinearity(problem: Problem) -> str | None:
    """Why nothing can be assumed about the problem, if that is so."""
    if not isinstance(problem, LinearProblem):
        return "the model is not linear"
    if problem.has_own_objective or problem.has_own_predictions:
        return "the problem overrides train_loss or predict"
    if any(leaf.dtype != problem.X.dtype for leaf in jax.tree.leaves(problem.w0)):
        return "the parameters are stored in a narrower type than the data, so each step rounds"
    return None


class Plan(NamedTuple):
    """What to run in place of the request.

    Attributes:
        problem, optimizer: what the loop steps.
        view: the way back to the user's problem.
        refusal: the data's answer, a `Refusal`, or None if the route is exact on any data.
        closed_form: the variables after any number of steps, if no loop is needed.
        anchor: numbers that tell one choice of coordinates from another.
        opt_state: the state of the user's own optimizer, or None if the route does not know it.
    """

    problem: Problem
    optimizer: Transformation
    view: View
    refusal: jax.Array | None = None
    closed_form: Callable[[jax.Array], jax.Array] | None = None
    anchor: jax.Array | None = None
    opt_state: Reading = operator.attrgetter("opt_state")


class Route(abc.ABC):
    """An exact way to what the plain loop would compute.

    Attributes:
        summary: why it is exact, in words that follow "because".
        premise: what only the data can confirm.
        basis: routes that name the same basis stand or fall together on the data.
    """

    name: str
    summary: str
    premise: str = ""
    basis: str | None = None

    @abc.abstractmethod
    def obstacle(self, request: Request) -> str | None:
        """Why it does not apply, as far as shapes and traces show, or None if it does."""

    @abc.abstractmethod
    def seconds(self, request: Request) -> float:
        """A rough time for all of the request's runs."""

    @abc.abstractmethod
    def plan(self, request: Request) -> Plan: ...
