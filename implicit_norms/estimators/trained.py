"""Linear models that any Optax optimizer trains.

`fit` builds a `LinearProblem` and calls `train`. The care goes into the intercept. As one more
weight it would count in the optimizer's norm, and so change the solution that the optimizer
chooses. The rows are therefore centred, which for the squared loss settles it. For any other loss
the intercept is a last row of the parameters with an optimizer of its own, out of the sight of the
user's: see `with_intercept`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

from implicit_norms.core.checks import require_choice
from implicit_norms.core.types import ArrayLike, PyTree, ScalarOrSchedule
from implicit_norms.estimators.base import (
    ClassWeight,
    LinearClassifier,
    LinearRegressor,
    PicklesFunctions,
    checked_weights,
)
from implicit_norms.geometry.sets import data_span
from implicit_norms.linalg.host import float64_on_cpu, mean_row, pad, shared_size
from implicit_norms.losses.base import Loss, LossLike, Objective
from implicit_norms.losses.named import LOSSES
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.training.single import train
from implicit_norms.transforms import conventions
from implicit_norms.transforms.base import Optimizer, Step, Transformation, as_transformation
from implicit_norms.transforms.projections import projected
from implicit_norms.transforms.shampoo import shampoo, soap

# A name, a function of the learning rate, or an optimizer that has its own.
OptimizerChoice: TypeAlias = str | Callable[[ScalarOrSchedule], Optimizer] | Optimizer
_OWN_OPTIMIZERS: dict[str, Callable[..., Transformation]] = {"shampoo": shampoo, "soap": soap}
_USUAL_RATE = 0.01
# Bounds on a loss's second derivative in the outputs. That of any other is taken to be 1.
_CURVATURES = {"logistic": 0.25, "softmax": 0.5, "squared_hinge": 2.0}


@dataclasses.dataclass(repr=False, eq=False)
class _Trained(PicklesFunctions):
    """What both estimators share. The constructor has the regressor's defaults."""

    optimizer: OptimizerChoice = "sgd"
    _: dataclasses.KW_ONLY
    learning_rate: ScalarOrSchedule | None = None
    steps: int = 1000
    batch_size: int | None = None
    loss: LossLike = "squared"
    project: bool = False
    fit_intercept: bool = True
    random_state: int | np.random.RandomState | None = None

    def _optimizer(self, curvature: Callable[[], float]) -> Optimizer:
        """The built optimizer. `curvature` is costly, and called only for SGD's default rate."""
        choice, rate = self.optimizer, self.learning_rate
        if hasattr(choice, "update"):
            if rate is not None:
                raise ValueError(
                    "This optimizer has its learning rate already. To set learning_rate, pass the "
                    "function that builds it, such as optax.adam."
                )
            return choice  # type: ignore[return-value]
        if rate is None and choice in ("lbfgs", optax.lbfgs):
            return optax.lbfgs()
        if isinstance(choice, str):
            factories = {**conventions.optax_factories(), **_OWN_OPTIMIZERS}
            require_choice(choice, factories, "optimizer")
            choice = factories[choice]
            # Prodigy and its like find their own step size, and take the rate as a factor on it.
            first, *_ = inspect.signature(choice).parameters.values()
            rate = first.default if rate is None and isinstance(first.default, float) else rate
        if not callable(choice):
            raise TypeError(
                f"optimizer must be a name, an Optax optimizer or a function of the learning rate "
                f"that builds one, not {choice!r}."
            )
        if rate is None:
            rate = 1 / curvature() if choice is optax.sgd else _USUAL_RATE
        if not callable(rate) and not rate > 0:
            raise ValueError(f"learning_rate must be positive, not {rate!r}.")
        # As an array, the rate is an input of the compiled program, and not a part of it.
        return choice(rate if callable(rate) else jnp.asarray(rate, float))

    def _train(
        self, X: np.ndarray, y: np.ndarray, weight: np.ndarray, loss: LossLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weights (d, k) and intercepts (k,)."""
        X, y, weight = X[weight > 0], y[weight > 0], weight[weight > 0]
        (n, d), centre, spanning = X.shape, np.zeros(X.shape[1]), X.astype(float)
        if self.fit_intercept:
            # A sign step would train on a column that varies only by rounding.
            varies = np.ptp(X, axis=0) > 2 * np.finfo(X.dtype).eps * np.abs(X[0])
            X = np.where(varies, spanning, spanning[0])
            # Centred rows sum to zero only up to rounding, which would pass for a direction.
            centre, spanning = mean_row(X, weight), X - X[0]
        X = X - centre
        bound = _CURVATURES.get(loss, 1.0) if isinstance(loss, str) else 1.0
        # On centred rows and targets, the squared loss's best intercept is always 0.
        free = self.fit_intercept and loss != "squared"
        batch = None if self.batch_size is None or self.batch_size >= n else self.batch_size

        def curvature() -> float:
            """The Hessian's largest eigenvalue or, for batches, a bound that allows for the longest
            row.
            """
            if batch is None:
                top = np.linalg.norm(np.sqrt(weight / weight.sum())[:, None] * X, 2) ** 2
            else:
                lengths = weight / weight.mean() * np.sum(X**2, axis=1)
                top = lengths.mean() + lengths.max() / batch
            return bound * float(top) or 1.0

        with float64_on_cpu():
            optimizer = self._optimizer(curvature)
            state = jax.eval_shape(optimizer.init, np.zeros((d, *y.shape[1:])))
            # Rows without weight let folds of similar sizes share a compiled program.
            size = n if batch or conventions.needs_each_example(state) else shared_size(n, 128)
            again = np.arange(size) % n
            span = data_span(pad(spanning, size, d)) if self.project else None
            optimizer = optimizer if span is None else projected(optimizer, span)
            if free:
                # On mini-batches the gradient's sign is noise, which would shrink Rprop's steps to
                # nothing.
                noisy = optax.sgd(min(0.1 * (batch or 1), 1) / bound)
                optimizer = with_intercept(optimizer, noisy if batch else sign_search(0.1))
            rows = np.column_stack([X, np.ones(n)]) if free else X
            problem = LinearProblem(rows[again], y[again], loss, sample_weight=pad(weight, size))
            seed = batch and check_random_state(self.random_state).randint(2**31 - 1)
            key = jax.random.key(seed or 0)
            scored = scored_with_intercept if free else None
            run = train(
                problem, optimizer, steps=self.steps, batch_size=batch, key=key, evaluate=scored
            )
            W = np.array(run.params).reshape(rows.shape[1], -1)
            if span is not None:  # a schedule-free optimizer averages points that it alone sees
                W[:d] = span.project(W[:d])
        if run.diverged or not np.isfinite(W).all():
            raise ValueError("Training diverged. Lower the learning rate, or standardise X.")
        self.loss_curve_ = np.column_stack([run.steps, run.metrics["train_loss"]])
        return W[:d], (W[d] if free else 0) - centre @ W[:d]


class OptaxRegressor(_Trained, LinearRegressor):
    """A linear model that an Optax optimizer trains from zero, by `inorm.train`.

    The optimizer sees centred rows. The intercept is fitted separately: exactly for the squared
    loss, and otherwise by Rprop, or by SGD if there are mini-batches. A schedule-free or lookahead
    optimizer gives the weights that Optax says to evaluate. A run that diverges is an error.

    Args:
        optimizer: a name in `optax` or `optax.contrib`, such as "adam"; "shampoo" or "soap"; a
            function of the learning rate, such as `optax.lion`; or a built optimizer. It sees the
            weights alone, of shape (d,) or (d, outputs).
        learning_rate: a number or a schedule. By default 0.01; for "sgd" the inverse of the largest
            curvature, for "lbfgs" its line search, and for "prodigy" and its like their own.
        steps, batch_size: as in `inorm.train`.
        loss: "squared", an `inorm.Loss`, or a function such as `optax.huber_loss`.
        project: whether to keep the weights in the span of the training rows.
        fit_intercept: whether to fit an intercept. The optimizer's norm and decay never touch it.
        random_state: for the mini-batches.

    Attributes:
        coef_, intercept_: of shapes (d,) and (), or (outputs, d) and (outputs,).
        loss_curve_: shape (recorded steps, 2). Each row is a step and the training loss there.

    >>> from implicit_norms.estimators import OptaxRegressor
    >>> model = OptaxRegressor("adam", project=True).fit([[0.0, 0.0], [1.0, 2.0]], [1.0, 6.0])
    >>> model.coef_.round(3).tolist()
    [1.0, 2.0]
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Trains on X of shape (n, d) and y of shape (n,) or (n, outputs), by the weighted mean.

        Returns:
            The estimator itself.
        """
        X, y = self._training_data(X, y)
        if isinstance(self.loss, str):
            require_choice(self.loss, ["squared"], "regression loss")
        weight = checked_weights(sample_weight, X)
        # Another loss need not be a function of the residual, so its targets stay as they are.
        level = (self.fit_intercept and self.loss == "squared") * mean_row(y, weight)
        W, intercept = self._train(X, y - level, weight, self.loss)
        self._keep(W, intercept + level, y)
        return self


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class OptaxClassifier(_Trained, LinearClassifier):
    """A linear classifier that an Optax optimizer trains from zero, by `inorm.train`.

    The other arguments are those of `OptaxRegressor`.

    Args:
        loss: "logistic", which is the softmax for three classes or more. Or "exponential",
            "squared_hinge", "squared", an `inorm.Loss` or a function: these get targets of ±1, for
            one class against the rest, unless the `Loss` asks for classes.
        class_weight: "balanced" or a dict, as in scikit-learn. It multiplies the sample weights.

    Attributes:
        coef_, intercept_: of shapes (1, d) and (1,), or (classes, d) and (classes,) for three
            classes or more.
        classes_: the labels, in order.
        loss_curve_: shape (recorded steps, 2). Each row is a step and the training loss there.

    >>> from implicit_norms.estimators import OptaxClassifier
    >>> model = OptaxClassifier("adam").fit([[3.0], [5.0], [9.0]], ["low", "high", "high"])
    >>> model.predict([[3.5], [4.5]]).tolist()
    ['low', 'high']
    """

    loss: LossLike = "logistic"
    class_weight: ClassWeight = None

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Trains on X of shape (n, d) and n labels y of any kind, by the weighted mean loss.

        Returns:
            The estimator itself.
        """
        X, labels, weight = self._training_data(X, y, sample_weight)
        many = len(self.classes_) > 2
        loss = "softmax" if self.loss == "logistic" and many else self.loss
        if isinstance(loss, str):
            require_choice(loss, LOSSES, "loss")
        kind = LOSSES[loss] if isinstance(loss, str) else loss
        targets, level = np.eye(len(self.classes_))[labels], np.zeros(())
        if not (by_class := isinstance(kind, Loss) and kind.targets == "classes"):
            targets = 2 * (targets if many else targets[:, 1]) - 1
            level = (self.fit_intercept and loss == "squared") * mean_row(targets, weight)
        W, intercept = self._train(X, targets - level, weight, loss)
        if by_class and not many:
            W, intercept = np.diff(W), np.diff(intercept)
        self.coef_, self.intercept_ = W.T, intercept + level
        return self

    @available_if(lambda self: self.loss in ("logistic", "softmax"))
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Returns probabilities of shape (n, classes), for the logistic and softmax losses."""
        scores = self.decision_function(X)
        return special.softmax(scores if scores.ndim == 2 else np.outer(scores, [0, 1]), axis=1)


class _OfWeights:
    """An objective with its intercept held fixed."""

    def __init__(self, objective: Objective, join: Callable[[jax.Array], jax.Array]) -> None:
        self._objective, self._join = objective, join
        self.has_exponential_tail = objective.has_exponential_tail

    def __call__(self, weights: jax.Array) -> jax.Array:
        return self._objective(self._join(weights))

    def log_value(self, weights: jax.Array) -> jax.Array:
        return self._objective.log_value(self._join(weights))


def _weights(params: PyTree) -> PyTree:
    """A pytree, since `optax.lookahead` carries two sets of parameters."""
    return jax.tree.map(lambda leaf: leaf[:-1], params)


def _for_weights(extra: dict[str, Any], intercept: jax.Array) -> dict[str, Any]:
    """The extra arguments of an update, with the intercept held fixed."""

    def join(weights: jax.Array) -> jax.Array:
        return jnp.concatenate([weights, intercept])

    restricted = {
        "grad": _weights,
        "value_fn": lambda objective: _OfWeights(objective, join),
        "obj_fn": lambda objective: _OfWeights(objective, join),
        "grad_fn": lambda grad_fn: lambda weights, step: grad_fn(join(weights), step)[:-1],
    }
    return extra | {name: restricted[name](extra[name]) for name in restricted if name in extra}


def with_intercept(optimizer: Optimizer, for_intercept: Optimizer) -> Transformation:
    """For parameters whose last row is the intercept, which no norm, decay or span then touches.

    `optimizer` gets the other rows, and a loss in which the intercept is held fixed.
    `for_intercept` gets the last row. The state is the pair of theirs.
    """
    inner, last = as_transformation(optimizer), as_transformation(for_intercept)

    def init(params: jax.Array) -> PyTree:
        return inner.init(params[:-1]), last.init(params[-1:])

    def update(updates: jax.Array, state: PyTree, params: PyTree, **extra: Any) -> Step:
        intercept = conventions.training_point(params)[-1:]
        slope, own = updates[-1:], updates[:-1]
        if conventions.needs_each_example(state[0]):
            slope, own = updates[:, -1:].mean(0), updates[:, :-1]
        step, first = inner.update(
            own, state[0], _weights(params), **_for_weights(extra, intercept)
        )
        shift, second = last.update(slope, state[1], intercept)
        return jax.tree.map(lambda part: jnp.concatenate([part, shift]), step), (first, second)

    return optax.GradientTransformationExtraArgs(init, update)


def scored_with_intercept(state: PyTree, params: PyTree) -> jax.Array:
    """The parameters to keep after `with_intercept`, such as a schedule-free average."""
    weights = conventions.evaluation_point(state[0], _weights(params))
    return jnp.concatenate([weights, conventions.training_point(params)[-1:]])


def sign_search(first_step: float) -> optax.GradientTransformation:
    """Steps against the gradient's sign, which grow while it holds and halve when it turns.

    This is Rprop. It follows the best intercept on any scale, even as the loss tends to zero, where
    the product of two gradients by which Optax's own tells a turn would underflow.
    """

    def init(params: jax.Array) -> PyTree:
        return jnp.full_like(params, first_step), jnp.zeros_like(params)

    def update(updates: jax.Array, state: PyTree, params: jax.Array | None = None) -> Step:
        (size, before), sign = state, jnp.sign(updates)
        size *= jnp.where(sign * before > 0, 1.2, jnp.where(sign * before < 0, 0.5, 1))
        size = jnp.maximum(size, 1e-12 * first_step)
        return -sign * size, (size, jnp.where(sign * before < 0, 0, sign))

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]
