"""The linear conditions that rival weights u must meet, for a classifier or for a regression.

A classifier's margins q are y f, or the true class's lead over each other class. With J their
Jacobian at the trained weights θ, the conditions are J u >= b:

- If scaling θ by c scales q by c^L, the model is homogeneous, and b = L min q.
- Otherwise b = J θ - (q - min q), which lets each margin fall to the smallest.
- A model with kinks, such as ReLU's, ends on them, where it has many Jacobians. So the conditions
  are repeated with the Jacobians at some points near θ.

Few of those rows matter. The solver sees a working set of examples at each point, which is revised
between its rounds. The upper bound is always checked against every row.

A regression's conditions are J u = J θ, for the Jacobian of its outputs.
"""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import epsilon, precise, working_dtype
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import ravel
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Params
from implicit_norms.geometry.jacobian_span import JacobianSpan, jacobian_span
from implicit_norms.geometry.norm import Norm
from implicit_norms.linalg.leaves import scaled
from implicit_norms.models.jacobian import batch_shaped
from implicit_norms.models.network import map_blocks
from implicit_norms.problems.base import Problem, Split
from implicit_norms.problems.model import ModelProblem
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.rows import treats_rows_apart
from implicit_norms.tracing.staging import all_equations, shapes_of, trace, type_of
from implicit_norms.tracing.tuning import tuned_for_cpu

# Pairs of points θ ± δ, and the deviation of δ as a fraction of each layer's root mean square.
_PAIRS, _DEVIATION = 8, 0.003
# A derivative that compares real numbers, or picks among them, may jump.
_CHOICES = {"gt", "ge", "lt", "le", "eq", "sign", "sort", "top_k", "select_and_gather_add"}
# The first working set has this many examples over all points. It doubles when it is this full.
_WORKING_EXAMPLES, _CROWDED = 1024, 0.8
_ROWS_FOR_EACH_EXAMPLE = 3
# The parts of the best weights so far that are tried, to mend new ones that miss some conditions.
_PARTS = (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)


class Rows(Node, abc.ABC):
    """A matrix J, known by its products."""

    @abc.abstractmethod
    def times(self, u: Params) -> jax.Array: ...

    @abc.abstractmethod
    def transposed(self, multipliers: jax.Array) -> Params: ...


class Round(NamedTuple):
    """What the solver works on next: the entries `chosen` of `rows`, whose result has `shape`."""

    rows: Rows
    shape: tuple[int, ...]
    chosen: np.ndarray
    targets: np.ndarray
    multipliers: np.ndarray


class Constraints(abc.ABC):
    """The conditions at `params`, and the solver's multipliers for them."""

    params: Params
    measure: str
    are_equations: bool

    @abc.abstractmethod
    def first_round(self) -> Round: ...

    @abc.abstractmethod
    def next_round(self, last: Round, u: Params, norm: Norm, length: float) -> tuple[Round, float]:
        """Also a proven upper bound on the share, from a u that nearly meets the conditions.

        `length` is the norm of `params`.
        """


@precise
def outputs_at(problem: Problem, params: Params) -> jax.Array:
    """The outputs on the training examples, in chunks if they are many."""
    size = len(problem.y)
    size = problem.chunks(size).size if isinstance(problem, ModelProblem) else size
    outputs = functools.partial(problem.outputs, params)
    in_chunks = Staged(lambda split: map_blocks(outputs, split, size), problem.training_split)
    return _call(in_chunks, problem.training_split)


@jit
def _call(function: Staged, *arguments: Params) -> Params:
    return function(*arguments)


length_in = jit(precise(lambda norm, w: norm.norm(w)))


class Classifier:
    """A problem's margins, with a row for each example. `counts` marks the conditions."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.has_classes = problem.criterion.targets == "classes" or problem.token_loss is not None
        y, examples = np.asarray(problem.y), len(problem.y)
        counts = np.ones(y.shape, bool)
        if problem.token_loss is not None:
            counts = np.asarray(problem.token_loss.counts(problem.y), bool)
            y = np.where(counts, y, 0)
        elif self.has_classes:
            y, counts = y.argmax(axis=-1), counts[..., 0]
        if self.has_classes:
            counts = counts[..., None] & (np.arange(problem.output_shape[-1]) != y[..., None])
        self.counts = counts.reshape(examples, -1) & counted_examples(problem)[:, None]
        self.split = Split(problem.X, jnp.asarray(y), problem.offset)

    def margins_of(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        if self.has_classes:
            return (jnp.take_along_axis(outputs, y[..., None], -1) - outputs).reshape(len(y), -1)
        return (y * outputs).reshape(len(y), -1)

    def __call__(self, params: Params, split: Split) -> jax.Array:
        return self.margins_of(self.problem.outputs(params, split), split.y)

    def at(self, params: Params) -> np.ndarray:
        return np.asarray(self.margins_of(outputs_at(self.problem, params), self.split.y), float)

    def degree(self, params: Params) -> float | None:
        """The L for which scaling the weights by c scales the margins by c^L, if there is one."""
        half, same, double = (
            self.at(scaled(jnp.asarray(c), params))[self.counts] for c in (0.5, 1.0, 2.0)
        )
        ratio, tolerance = double @ same / (same @ same), epsilon(working_dtype(params)) ** 0.5
        holds = all(
            np.max(np.abs(other - factor * same)) <= tolerance * np.max(np.abs(other))
            for other, factor in ((double, ratio), (half, 1 / ratio))
        )
        return float(np.log2(ratio)) if holds and ratio > 1 + tolerance else None

    def has_kinks(self, params: Params) -> bool:
        """True in doubt, since the Jacobians near θ of a smooth model all but agree."""
        derivative = trace(
            lambda w, split: jax.jvp(lambda w: self(w, split), (w,), (w,)), params, self.split
        )
        return any(
            eqn.primitive.name in _CHOICES
            and jnp.issubdtype(type_of(eqn.invars[0]).dtype, jnp.floating)
            for eqn in all_equations(derivative.jaxpr)
        )


def counted_examples(problem: Problem) -> np.ndarray:
    weight = problem.sample_weight
    return np.ones(len(problem.y), bool) if weight is None else np.asarray(weight) > 0


class _SampledRows(Rows):
    """The margins' Jacobian at each of the `points`, on the `examples` that are listed for it."""

    def __init__(self, classifier: Classifier, points: Params, examples: jax.Array) -> None:
        def margins_on(listed: jax.Array, split: Split) -> Callable[[Params], jax.Array]:
            rows = jax.tree.map(lambda array: array[listed], split)
            return functools.partial(classifier, split=rows)

        def push(points: Params, examples: jax.Array, split: Split, u: Params) -> jax.Array:
            def one(each: tuple[Params, jax.Array]) -> jax.Array:
                point, listed = each
                return jax.jvp(margins_on(listed, split), (point,), (u,))[1]

            return jax.lax.map(one, (points, examples))

        def pull(points: Params, examples: jax.Array, split: Split, weights: jax.Array) -> Params:
            def add(total: Params, each: tuple[Params, jax.Array, jax.Array]) -> Params:
                point, listed, weight = each
                (part,) = jax.vjp(margins_on(listed, split), point)[1](weight)
                return jax.tree.map(jnp.add, total, part), None

            zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), points)
            return jax.lax.scan(add, zeros, (points, examples, weights))[0]

        self.points, self.examples, self.split = points, examples, classifier.split
        given = points, examples, self.split
        self._push = Staged(precise(push), *given, jax.tree.map(lambda leaf: leaf[0], points))
        self._pull = Staged(precise(pull), *given, self._push.shapes)
        if jax.default_backend() == "cpu":
            self._push, self._pull = (f.rewritten(tuned_for_cpu) for f in (self._push, self._pull))

    def on(self, examples: np.ndarray) -> "_SampledRows":
        return self._replace(examples=jnp.asarray(examples, self.examples.dtype))

    def times(self, u: Params) -> jax.Array:
        return self._push(self.points, self.examples, self.split, u)

    def transposed(self, multipliers: jax.Array) -> Params:
        return self._pull(self.points, self.examples, self.split, multipliers)


_times = jit(lambda rows, u: rows.times(u))


def nearby_points(params: Params, pairs: int) -> Params:
    """θ, and then θ + δ and θ - δ for each δ, along a new first axis."""
    rng = np.random.default_rng(0)

    def around(leaf: jax.Array) -> jax.Array:
        values = np.asarray(leaf)
        deviation = _DEVIATION * np.linalg.norm(values) / max(values.size, 1) ** 0.5
        moves = (deviation * rng.standard_normal((pairs, *values.shape))).astype(values.dtype)
        return jnp.asarray(np.concatenate([values[None], values + moves, values - moves]))

    return jax.tree.map(around, params)


class _Rival(NamedTuple):
    """Weights u, known by J u and by an upper bound on |u| / |θ|."""

    values: np.ndarray
    length: float


class Margins(Constraints):
    """J u >= b. Its arrays of all rows have shape (points, examples, margins)."""

    are_equations = False

    def __init__(self, classifier: Classifier, params: Params) -> None:
        self.params, self._classifier = params, classifier
        degree, is_sampled = classifier.degree(params), classifier.has_kinks(params)
        words = ["sampled"] * is_sampled + ["offset"] * (degree is None)
        self.measure = " ".join(words) or "tangent"
        self._points = nearby_points(params, _PAIRS * is_sampled)
        self._shape = (1 + 2 * _PAIRS * is_sampled, *classifier.counts.shape)
        self._counts = np.broadcast_to(classifier.counts, self._shape)
        self._rows = functools.cache(self._rows_of_width)
        self._first_width = self._narrowest()
        margins = classifier.at(params)
        least = margins[classifier.counts].min()
        self._own = self._times_all(params, self._first_width)
        if degree is None:
            self._targets = self._own - (margins - least)
        else:
            self._targets = np.full(self._shape, degree * least)

    def _narrowest(self) -> int:
        """The examples at each point: all of them, unless they provably do not interact."""
        points, examples, _ = self._shape
        width, split = _WORKING_EXAMPLES // points, self._classifier.split

        def shapes(rows: int) -> Params:
            return shapes_of(self.params), batch_shaped(split, rows)

        is_apart = width < examples and treats_rows_apart(self._classifier, shapes, width, examples)
        return width if is_apart else examples

    def _rows_of_width(self, width: int) -> _SampledRows:
        examples = jnp.zeros((self._shape[0], width), jnp.int32)
        return _SampledRows(self._classifier, self._points, examples)

    def _times_all(self, u: Params, width: int) -> np.ndarray:
        values, examples = np.empty(self._shape), self._shape[1]
        for start in [*range(0, examples - width, width), examples - width]:
            block = np.broadcast_to(np.arange(start, start + width), (len(values), width))
            values[:, start : start + width] = _times(self._rows(width).on(block), u)
        return values

    def _round(self, slack: np.ndarray, multipliers: np.ndarray, width: int) -> Round:
        """Keeps the rows that have a multiplier, and adds those with the least slack."""
        points, examples, _ = self._shape
        slack = np.where(self._counts, slack, np.inf)
        is_used, tightest = (multipliers > 0).any(axis=2), slack.min(axis=2)
        if is_used.sum() > _CROWDED * points * width:
            width = min(2 * width, examples)
        # An example's rows at different points are alike, so each first gets its tightest point.
        is_repeat = np.arange(points)[:, None] != tightest.argmin(axis=0)
        listed = np.sort(np.lexsort((tightest, is_repeat, ~is_used))[:, :width])
        slack, multipliers, targets = (
            np.take_along_axis(array, listed[..., None], axis=1).ravel()
            for array in (slack, multipliers, self._targets)
        )
        count = np.count_nonzero(multipliers) + _ROWS_FOR_EACH_EXAMPLE * listed.size
        chosen = np.lexsort((slack, multipliers == 0))[: min(count, np.isfinite(slack).sum())]
        shape = (*listed.shape, self._shape[2])
        rows = self._rows(width).on(listed)
        return Round(rows, shape, chosen, targets[chosen], multipliers[chosen])

    def first_round(self) -> Round:
        self._best = _Rival(self._own[self._counts], 1.0)
        first = self._round(self._own - self._targets, np.zeros(self._shape), self._first_width)
        return first._replace(
            multipliers=(first.targets > 0) / (1.0 + np.arange(len(first.chosen)))
        )

    def next_round(self, last: Round, u: Params, norm: Norm, length: float) -> tuple[Round, float]:
        assert isinstance(last.rows, _SampledRows)
        width, multipliers = last.shape[1], np.zeros(self._shape)
        point, place, margin = np.unravel_index(last.chosen, last.shape)
        multipliers[point, np.asarray(last.rows.examples)[point, place], margin] = last.multipliers
        values = self._times_all(u, width)
        rival = _Rival(values[self._counts], float(length_in(norm, u)) / length)
        self._best = _best_mixture(rival, self._best, self._targets[self._counts])
        return self._round(values - self._targets, multipliers, width), self._best.length


def _best_mixture(new: _Rival, old: _Rival, targets: np.ndarray) -> _Rival:
    """The shortest scaled mixture that meets the conditions, or else `old`, which meets them."""
    best, is_positive = old, targets > 0
    for part in _PARTS:
        mixed = (1 - part) * new.values + part * old.values
        reached = np.min(mixed[is_positive] / targets[is_positive], initial=np.inf)
        if reached > 0 and np.all(mixed[~is_positive] / reached >= targets[~is_positive]):
            length = float(((1 - part) * new.length + part * old.length) / reached)
            best = _Rival(mixed / reached, length) if length < best.length else best
    return best


class _WhitenedRows(Rows):
    """An orthonormal basis of the Jacobian's rows, on which the solver converges sooner."""

    def __init__(self, span: JacobianSpan, params: Params) -> None:
        self.span, self.params = span, params

    def times(self, u: Params) -> jax.Array:
        return self.span.coordinates(ravel(u)[0])

    def transposed(self, multipliers: jax.Array) -> Params:
        return ravel(self.params)[1](self.span.combination(multipliers))


@jit
def _nearest_solution(rows: _WhitenedRows, u: Params) -> Params:
    flat, restore = ravel(u)
    miss = ravel(rows.params)[0] - flat
    return restore(flat + rows.span.project_displacement(miss[:, None])[:, 0])


def span_at(problem: Problem, params: Params) -> JacobianSpan:
    counted = np.flatnonzero(counted_examples(problem))
    return jacobian_span(problem.predict, params, jax.tree.map(lambda a: a[counted], problem.X))


class Outputs(Constraints):
    """J u = J `params`, where J spans `span`."""

    measure, are_equations = "regression", True

    def __init__(self, span: JacobianSpan, params: Params) -> None:
        self.params, self._rows = params, _WhitenedRows(span, params)

    def first_round(self) -> Round:
        targets = np.asarray(_times(self._rows, self.params), float)
        return Round(self._rows, targets.shape, np.arange(len(targets)), targets, targets)

    def next_round(self, last: Round, u: Params, norm: Norm, length: float) -> tuple[Round, float]:
        if self._rows.span.lacks_directions:  # then no u is known to meet all the conditions
            return last, 1.0
        return last, float(length_in(norm, _nearest_solution(self._rows, u))) / length
