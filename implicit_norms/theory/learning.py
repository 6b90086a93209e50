"""Learning a preconditioner by gradient descent on the risk of its solution.

The solution for P is E F⁺ y, where X = F Q' for an orthonormal Q, and E = P Q (Q'P Q)⁻¹. Only E
depends on P. So the rows are factorised once, and a step costs one Cholesky factorisation of side
min(n, d). The leave-one-out objective is the exception: it decomposes afresh in each step.

P is built from free parameters, a log diagonal and factors, so that any optimizer's step leaves it
positive definite. The whole search is one compiled loop, which remembers its best point.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from implicit_norms.core.arrays import as_float, precise, safe_power
from implicit_norms.core.checks import require, require_choice, require_count, require_nonnegative
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import Columns, as_targets, gathered, gathered_rows
from implicit_norms.core.pytrees import Extended
from implicit_norms.core.types import ArrayLike, Inputs, Params, PyTree, ScalarLike
from implicit_norms.geometry.bases import span_bases
from implicit_norms.geometry.low_rank import LowRank
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import Dense, Diagonal, PreconditionerLike
from implicit_norms.linalg.iterative import lanczos
from implicit_norms.solutions.least_squares import ridge_solution
from implicit_norms.theory.held_out import leave_one_out
from implicit_norms.theory.population import (
    Population,
    as_population,
    product_diagonal,
    pseudo_inverse,
)
from implicit_norms.transforms.base import Optimizer, Transformation, as_transformation

# P's diagonal stays within exp(±_LOG_RANGE), and a full P above _FLOOR I, so P stays definite.
_LOG_RANGE = 30.0
_FLOOR = 0.01
_LANCZOS_STEPS = 64

Entries = dict[str, Array]
Objective = Callable[[Array], Array]
_Score = Callable[[Entries], Array]
_Data = Population | tuple[Array, ...]
_Carry = tuple[Entries, PyTree, Entries, Array]


class _Fields(NamedTuple):
    preconditioner: Preconditioner
    history: Array


class Learned(Extended, _Fields):  # type: ignore[misc]
    """What `learn_preconditioner` returns. It unpacks as (preconditioner, history).

    Attributes:
        preconditioner: the best P among all the steps.
        history: the objective from step 0 to the last, shape (steps + 1,).
        held_out: for "leave_one_out", the held-out error at the same steps, and otherwise None.
    """

    held_out: Array | None = None


class _Rows(NamedTuple):
    """X = F Q'. The solution for P is E F⁺ y, with E = P Q (Q'P Q)⁻¹.

    Attributes:
        Q: an orthonormal basis of the rows, shape (d, m) for m = min(n, d).
        kept: which of its columns count.
        inverse: F⁺, shape (m, n).
    """

    Q: Array
    kept: Array
    inverse: Array


@precise
def learn_preconditioner(
    X: Inputs,
    optimizer: Optimizer,
    *,
    steps: int,
    form: str = "diagonal",
    rank: int | None = None,
    objective: str = "risk",
    covariance: PreconditionerLike = None,
    prior: PreconditionerLike = None,
    teacher: Params | None = None,
    noise_variance: ScalarLike | None = None,
    y: ArrayLike | None = None,
    validation: tuple[Inputs, ArrayLike] | None = None,
    key: Array | None = None,
    ridge: ScalarLike | None = None,
) -> Learned:
    """Learns a positive definite P for which `min_norm_solution(X, y, P)` generalizes well.

    The search starts at the identity, or for "low_rank" close to it. With A and B as in
    `excess_risk`:

    - "risk" is the exact tr(B'ΣB T) + σ² tr(A'ΣA);
    - "operator" and "frobenius" bound the first term by tr(T) |B'ΣB| in that norm, so they use
      only the length of the teacher. For d > 64 the operator norm is a Lanczos estimate;
    - "validation" is the mean squared loss |X_v A y - y_v|² / 2n_v, and needs no population;
    - "leave_one_out" is the risk of `leave_one_out`. Fitting P makes that optimistic, so the P
      returned is the one with the lowest mean squared error on `validation`. Without one, a random
      fifth of the rows is set aside for that.

    Args:
        X: the training rows, shape (n, d), or a pytree with a leading example axis.
        optimizer: any Optax optimizer, line searches included.
        steps: how many updates it makes.
        form: "diagonal", "low_rank" (a diagonal plus `rank` directions) or "full".
        covariance, prior, teacher, noise_variance: as in `excess_risk`.
        y, validation: for the last two, the training targets and the pair (X_v, y_v).
        key: draws the first low-rank directions and that fifth; a fixed draw by default.
        ridge: for "leave_one_out", learn P for `ridge_solution` at this value instead.

    Returns:
        A `Learned`, with the best `.preconditioner` of size d, and the objective's `.history` of
        shape (steps + 1,).

    Reference: Vaswani et al. (2020), Appendix E.1.3, for the first three objectives.

    >>> import optax
    >>> from implicit_norms import theory
    >>> learned = theory.learn_preconditioner(
    ...     [[1.0, 1.0]], optax.adam(0.1), steps=200,
    ...     covariance=[1.0, 9.0], prior=1.0, noise_variance=4.0)
    >>> round(float(learned.history[0]), 2), round(float(learned.history.min()), 2)
    (15.0, 10.73)
    """
    require_choice(form, ("diagonal", "low_rank", "full"), "form")
    require_choice(
        objective, ("risk", "operator", "frobenius", "validation", "leave_one_out"), "objective"
    )
    if ridge is not None and objective != "leave_one_out":
        raise ValueError('ridge goes with objective="leave_one_out".')
    steps = require_count(steps, "steps")
    if (form == "low_rank") != (rank is not None):
        raise ValueError('rank goes with form="low_rank": give both or neither.')
    rows, columns = gathered_rows(X)
    described = [value is not None for value in (covariance, noise_variance, prior, teacher)]
    data: _Data
    if objective == "leave_one_out":
        if y is None or any(described):
            raise ValueError('objective="leave_one_out" takes y, and no population.')
        if validation is None:
            rows, y, validation = _set_aside(rows, as_targets(gathered(y), len(rows)), key)
        penalty = as_float(0.0 if ridge is None else ridge, "ridge").reshape(())
        require_nonnegative(penalty, "ridge")
        data = (rows, *_validation_data(rows, columns, y, validation), penalty)
    elif objective == "validation":
        if y is None or validation is None or any(described):
            raise ValueError('objective="validation" takes y and validation, and no population.')
        data = _validation_data(rows, columns, y, validation)
    else:
        if covariance is None or noise_variance is None or y is not None or validation is not None:
            raise ValueError(
                f"objective={objective!r} takes covariance, noise_variance and a prior or teacher. "
                'For y and validation, pass objective="validation".'
            )
        data = as_population(columns, rows.dtype, covariance, prior, teacher, noise_variance)
    Q, _, kept = span_bases(rows)
    known = _Rows(Q, kept, pseudo_inverse(rows @ Q, kept))
    start = _initial(form, rank, key, rows)
    # Traced afresh, since the optimizer's schedules may read values that have changed.
    descend = functools.partial(_descend, as_transformation(optimizer), objective, steps)
    best, (history, held_out) = jit(descend)(known, data, start)
    require(jnp.isfinite(history[0]), "The objective is not finite at the start; rescale the data.")
    P = _preconditioner(best)._replace(columns=columns)
    learned = Learned(
        jax.tree.map(lambda x: jnp.where(jnp.isfinite(history[0]), x, jnp.nan), P), history
    )
    return learned._replace(held_out=held_out) if objective == "leave_one_out" else learned


def _set_aside(
    rows: Array, y: Array, key: Array | None
) -> tuple[Array, Array, tuple[Array, Array]]:
    """The rows and targets to learn from, and a random fifth as a validation pair."""
    if len(rows) < 5:
        raise ValueError("Setting a fifth of the rows aside needs 5 or more. Pass validation.")
    order = jax.random.permutation(jax.random.key(0) if key is None else key, len(rows))
    held, used = jnp.split(order, [len(rows) // 5])
    return rows[used], y[used], (rows[held], y[held])


def _validation_data(
    rows: Array, columns: Columns, y: ArrayLike, validation: tuple[Inputs, ArrayLike]
) -> tuple[Array, ...]:
    """The training targets, the validation rows and their targets, checked against each other."""
    inputs, given = gathered_rows(validation[0], "The validation X")
    given.require_same_leaves(columns, "The validation X", "X")
    targets = as_targets(gathered(y), len(rows))
    held_out = as_targets(gathered(validation[1]), len(inputs))
    if inputs.shape[1] != rows.shape[1] or held_out.shape[1:] != targets.shape[1:]:
        raise ValueError(
            f"The validation pair has shapes {inputs.shape} and {held_out.shape}, which do not "
            f"match X {rows.shape} and y {targets.shape}."
        )
    return tuple(array.astype(rows.dtype) for array in (targets, inputs, held_out))


def _initial(form: str, rank: int | None, key: Array | None, rows: Array) -> Entries:
    """The free parameters at the start: `log_diagonal` (d,), `factors` (d, rank or d), or both."""
    d, dtype = rows.shape[1], rows.dtype
    if form == "full":
        return {"factors": jnp.eye(d, dtype=dtype) * (1 - _FLOOR) ** 0.5}
    params = {"log_diagonal": jnp.zeros(d, dtype)}
    if form == "low_rank":
        # Zero factors would have a zero gradient.
        shape = (d, require_count(rank, "rank", 1))
        draw = jax.random.normal(jax.random.key(0) if key is None else key, shape, dtype)
        params["factors"] = draw * (0.1 / d**0.5)
    return params


def _base(params: Entries) -> Array:
    """The diagonal part of P, shape (d,)."""
    if "log_diagonal" not in params:
        return jnp.full(len(params["factors"]), _FLOOR, params["factors"].dtype)
    return jnp.exp(jnp.clip(params["log_diagonal"], -_LOG_RANGE, _LOG_RANGE))


def _preconditioner(params: Entries) -> Preconditioner:
    """P = diag(base) + factors factors', in its most compact form."""
    if "factors" not in params:
        return Diagonal(_base(params))
    factors = params["factors"]
    if "log_diagonal" in params:
        return LowRank(factors, base=_base(params))
    return Dense(factors @ factors.T + jnp.diag(_base(params)))


def _lifted(params: Entries, known: _Rows) -> Array:
    """E, the oblique lift of the rows' orthonormal basis."""
    image = _base(params)[:, None] * known.Q
    if "factors" in params:
        image += params["factors"] @ (params["factors"].T @ known.Q)
    gram = known.Q.T @ image + jnp.diag((~known.kept).astype(image.dtype))
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(gram), True), image.T).T


@precise
def _descend(
    optimizer: Transformation, name: str, steps: int, known: _Rows, data: _Data, start: Entries
) -> tuple[Entries, tuple[Array, Array]]:
    """The best parameters, and the histories of the objective and of what judged them."""
    loss, judge = _objectives(name, known, data)

    def step(carry: _Carry, _: None) -> tuple[_Carry, tuple[Array, Array]]:
        params, state, best, lowest = carry
        value, grad = jax.value_and_grad(loss)(params)
        score = value if judge is None else judge(params)
        better = score < lowest
        best = optax.tree.where(better, params, best)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        lowest = jnp.where(better, score, lowest)
        return (optax.apply_updates(params, updates), state, best, lowest), (value, score)

    carry = (start, optimizer.init(start), start, jnp.asarray(jnp.inf, known.Q.dtype))
    (_, _, best, _), history = lax.scan(step, carry, length=steps + 1)
    return best, history


def _objectives(name: str, known: _Rows, data: _Data) -> tuple[_Score, _Score | None]:
    """What is minimised and, if that cannot be trusted to, what chooses among the steps."""
    if isinstance(data, Population):
        objective = _risk(known, data, name)
        return lambda params: objective(_lifted(params, known)), None
    if name == "validation":
        objective = _validation(known, *data)
        return lambda params: objective(_lifted(params, known)), None
    rows, y, inputs, targets, ridge = data

    def estimate(params: Entries) -> Array:
        return leave_one_out(rows, y, _preconditioner(params), ridge=ridge).risk

    def held_out(params: Entries) -> Array:
        weights = ridge_solution(rows, y, ridge, _preconditioner(params))
        return jnp.sum((inputs @ weights - targets) ** 2) / len(inputs)

    return estimate, held_out


def _validation(known: _Rows, y: Array, inputs: Array, targets: Array) -> Objective:
    """The mean squared loss on held-out inputs and targets, as a function of E."""
    coordinates = known.inverse @ y
    return lambda E: jnp.sum((inputs @ (E @ coordinates) - targets) ** 2) / (2 * len(inputs))


def _risk(known: _Rows, population: Population, name: str) -> Objective:
    """The risk, or its bound in the norm that `name` gives, as a function of E."""
    Q, covariance = known.Q, population.covariance
    d, dtype = len(Q), Q.dtype
    noise = population.noise_variance * known.inverse @ known.inverse.T
    expected, length = population.times_prior(Q), jnp.sum(population.prior_diagonal(d))
    initial, signal = jnp.sum(population.signal(d)), Q.T @ expected
    weighted_rows = covariance.matmul(Q)
    squares = jnp.sum(product_diagonal(covariance, covariance, d, dtype))

    def objective(E: Array) -> Array:
        weighted = covariance.matmul(E)
        metric = E.T @ weighted
        if name == "risk":
            bias = initial - 2 * jnp.vdot(expected, weighted) + jnp.vdot(metric, signal)
            return bias + jnp.vdot(metric, noise)
        # B'ΣB = Σ - Q C' - C Q'.
        C = weighted - Q @ metric / 2
        if name == "frobenius":
            inner = Q.T @ C
            change = 2 * jnp.vdot(C, C) + 2 * jnp.vdot(inner, inner.T)
            norm = safe_power(squares - 4 * jnp.vdot(weighted_rows, C) + change, 0.5)
        else:
            top = _top_eigenvector(*lax.stop_gradient((covariance, Q, C)))
            norm = top @ _bias_product(covariance, Q, C, top)
        return length * norm + jnp.vdot(metric, noise)

    return objective


def _bias_product(covariance: Preconditioner, Q: Array, C: Array, v: Array) -> Array:
    """B'ΣB v, without forming that d x d matrix."""
    return covariance.matmul(v[:, None])[:, 0] - Q @ (v @ C) - C @ (v @ Q)


def _top_eigenvector(covariance: Preconditioner, Q: Array, C: Array) -> Array:
    """Of B'ΣB: exact if the Lanczos steps span every direction, and an estimate otherwise."""
    start = jax.random.normal(jax.random.key(0), Q.shape[:1], Q.dtype)
    product = functools.partial(_bias_product, covariance, Q, C)
    basis, images = lanczos(product, start, min(len(Q), _LANCZOS_STEPS))
    return jnp.linalg.eigh(basis @ images.T)[1][:, -1] @ basis
