"""Natural gradient: descent preconditioned by a model's Fisher matrix.

The Fisher matrix is J'J / n, for the `Jacobian` J of the model's outputs weighted by the loss's
curvature. That is a covariance of J's rows, and there are two ways to apply its inverse:

- Exact: J is formed, and `inverse_covariance` factorises it. The state holds that preconditioner,
  and a step costs a few products with its basis.
- Iterative: the state holds only the parameters at which J is taken. Each step solves by Krylov
  iterations, with a forward and a reverse pass in each.

The choice depends on shapes alone, so it is made in `init`, and the state's type records it.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.checks import (
    as_limit,
    is_concrete,
    namespace,
    require,
    require_choice,
    require_finite,
    require_nonnegative,
)
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import gathered, ravel
from implicit_norms.core.memory import memory_limit, require_memory
from implicit_norms.core.types import Inputs, Params, PyTree, ScalarLike, ScalarOrSchedule
from implicit_norms.geometry.low_rank import inverse_covariance
from implicit_norms.linalg.iterative import krylov_power, warn_if_hidden
from implicit_norms.losses.base import Loss
from implicit_norms.models.jacobian import HESSIAN_ROOTS, Jacobian
from implicit_norms.models.modes import with_training_statistics
from implicit_norms.models.network import ApplyFn, Model, as_inputs, count_examples
from implicit_norms.transforms import base
from implicit_norms.transforms.base import Step, Transformation
from implicit_norms.transforms.stored_fisher import FisherPoint, FisherPower, as_stored

# The exact solver's peak memory, in copies of the Jacobian.
_EXACT_COPIES = 8
# Beyond this size, factorising the Jacobian takes longer than many iterative solves.
_LARGEST_AUTOMATIC_BYTES = 2**29


class _State(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    fisher: FisherPower | FisherPoint


class NaturalGradientState(_State):
    """`fisher` holds the preconditioner, or for the iterative solver the Jacobian's parameters."""

    __slots__ = ()

    def __new__(cls, count: jax.Array, fisher: PyTree) -> Self:
        return super().__new__(cls, count, as_stored(fisher))


@jit(static_argnums=(4, 5))
@precise
def _solve(
    J: Jacobian,
    gradient: jax.Array,
    damping: ScalarLike,
    exponent: ScalarLike | None,
    n: int,
    steps: int,
) -> tuple[jax.Array, jax.Array]:
    """(J'J / n + damping I) ** exponent times the gradient, as from `krylov_power`."""

    def product(vector: jax.Array) -> jax.Array:
        image = J.transposed(J.times(vector)) / n + jnp.asarray(damping, J.dtype) * vector
        return image.astype(vector.dtype)

    return krylov_power(product, gradient, exponent, steps, 3 * epsilon(gradient) ** 0.5)


def natural_gradient(
    learning_rate: ScalarOrSchedule,
    apply_fn: ApplyFn,
    inputs: Inputs,
    *,
    damping: ScalarLike,
    power: ScalarLike = 1.0,
    loss: str | Loss = "squared",
    refresh: int | None = None,
    pseudo: bool = False,
    trainable: PyTree = None,
    solver: str = "auto",
    max_iterations: int = 300,
) -> Transformation:
    """Natural gradient descent for any network: the gradient is divided by the Fisher matrix.

    The step is θ <- θ - η (F + damping I) ** -power g, with F the mean of J'H J over `inputs`.

    J is the Jacobian of `apply_fn` on one input, and H the Hessian of the loss in the outputs.
    Unlabeled inputs estimate the population Fisher. The training inputs give the sample Fisher,
    which leads where GD does. No labels are used. For a linear model and the squared loss this is
    `pgd(η, inverse_covariance(inputs, power=power, damping=damping))`.

    Built from a stateful problem's `predict`, it uses the running statistics that training on its
    inputs would settle on. It refuses a function of your own that calls such a `predict` without a
    state. Inside `optax.partition` it sees only its own leaves, so `apply_fn` must fill in the
    others; to freeze them, pass `trainable`. `optax.inject_hyperparams` needs
    `static_args=("apply_fn", "inputs", "max_iterations", "refresh")`.

    Args:
        learning_rate: η, a scalar or a schedule.
        apply_fn, inputs, trainable: as in `ntk.empirical_features`. Frozen leaves do not move.
        damping: interpolates additively towards GD.
        power: interpolates geometrically: 0 is GD.
        loss: `squared` (H = I), `softmax` (diag(p) - pp') or `logistic` (p(1 - p)), or an
            `inorm.Loss` with a `hessian_root`.
        refresh: None keeps F at the initial parameters; k recomputes it every k steps.
        pseudo: with the exact solver and no damping, use the pseudo-inverse of a singular F.
        solver: `exact` factorises the (inputs * outputs, parameters) Jacobian. `iterative` never
            stores it, and runs conjugate gradients in each step, or Lanczos for other powers than
            1. `auto` is exact up to a Jacobian of 512 MB.
        max_iterations: the most products with F in an iterative solve. One that has not converged
            by then is an error, or gives NaN updates under a trace.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Amari (1998), Natural Gradient Works Efficiently in Learning; Amari et al. (2021),
    for the two Fisher matrices and the interpolations.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> unlabeled, w = jnp.array([[2.0, 0.0], [0.0, 4.0]]), jnp.zeros(2)
    >>> optimizer = inorm.natural_gradient(1.0, lambda w, x: x @ w, unlabeled, damping=0.0)
    >>> optimizer.update(jnp.ones(2), optimizer.init(w), w)[0].round(4).tolist()
    [-0.5, -0.125]
    """
    base.check_rate(learning_rate)
    require_finite(power, "power")
    require_finite(damping, "damping")
    require_nonnegative(damping, "damping")
    if not isinstance(loss, Loss):
        require_choice(loss, HESSIAN_ROOTS, "loss")
    require_choice(solver, ("auto", "exact", "iterative"), "solver")
    max_iterations = as_limit(max_iterations, "max_iterations", 1)
    refresh = None if refresh is None else as_limit(refresh, "refresh", 1)
    inputs = as_inputs(gathered(inputs), "inputs")
    n, inverse = count_examples(inputs, "inputs"), bool(is_concrete(power) and power == 1)

    def is_exact(J: Jacobian) -> bool:
        """Whether to factorise J. Either way it raises if that solver cannot work."""
        (rows, columns), itemsize = J.shape, J.dtype.itemsize
        size = rows * columns * itemsize
        fits = size <= min(_LARGEST_AUTOMATIC_BYTES, memory_limit() / (2 * _EXACT_COPIES))
        if solver == "exact" or (solver == "auto" and fits):
            require_memory(
                _EXACT_COPIES * size,
                f"Factorising the {rows:,} x {columns:,} Jacobian",
                'solver="iterative" works without storing it.',
            )
            return True
        require(
            namespace(damping).asarray(damping) > 0,
            f"The iterative solver, used for a {rows:,} x {columns:,} Jacobian, needs damping > 0.",
        )
        if not inverse:
            require_memory(
                2 * min(max_iterations, columns) * columns * itemsize,
                f"A Lanczos basis of {max_iterations} vectors",
                "Lower max_iterations, or use power=1, which stores no basis.",
            )
        return False

    def model_at(params: Params) -> Model:
        return Model(with_training_statistics(apply_fn, params, inputs), params, trainable)

    def fisher_at(params: Params) -> FisherPower | FisherPoint:
        model = model_at(gathered(params))
        J = Jacobian(model, inputs, None, loss)
        rows = J.shape[0]
        if loss == "softmax" and rows == n:
            raise ValueError('loss="softmax" needs two or more outputs; for one, use "logistic".')
        if not is_exact(J):
            return FisherPoint.of(model)
        # inverse_covariance averages over rows, but F sums over outputs.
        features = J.dense() * (rows / n) ** 0.5
        P = inverse_covariance(features, power=power, damping=damping, pseudo=pseudo)
        return FisherPower.of(P)

    def precondition(
        fisher: FisherPower | FisherPoint, gradient: jax.Array, like: Params
    ) -> jax.Array:
        if isinstance(fisher, FisherPower):
            return fisher.preconditioner().apply(gradient)
        J = Jacobian(model_at(fisher.parameters(like)), inputs, None, loss)
        exponent = None if inverse else -jnp.asarray(power, J.dtype)
        direction, hidden = _solve(J, gradient, damping, exponent, n, max_iterations)
        warn_if_hidden(hidden, "the damped Fisher matrix")
        require(
            ~jnp.isnan(direction),
            f"natural_gradient did not converge in {max_iterations} products with the Fisher "
            "matrix. Raise damping or max_iterations.",
        )
        return direction

    def init(params: Params) -> NaturalGradientState:
        count = jnp.zeros((), jnp.int32)
        if base.is_placeholder(params):  # no part of the state follows the parameters
            return NaturalGradientState(count, FisherPower(0, 0, 0) if solver == "exact" else 0)
        base.require_accepts_part(
            lambda part: apply_fn(part, inputs),
            params,
            "Inside optax.partition or optax.masked, natural_gradient sees only its own leaves, "
            "but apply_fn needs the others too. To freeze them, pass trainable= in place of the "
            "mask. To train them otherwise, give it an apply_fn that puts values in their place.",
        )
        return NaturalGradientState(count, fisher_at(params))

    def update(updates: Params, state: NaturalGradientState, params: Params, **extra: Any) -> Step:
        fisher = state.fisher
        if refresh is not None:
            base.require_params(params, "natural_gradient with refresh")
            due = (state.count > 0) & (state.count % refresh == 0)
            if is_concrete(due):  # an eager lax.cond would compile again in every step
                fisher = fisher_at(params) if due else fisher
            else:
                fisher = jax.lax.cond(due, lambda: fisher_at(params), lambda: state.fisher)
        # Gradients are laid out like the parameters, so the same mask splits them.
        layout = Model(apply_fn, optax.tree.zeros_like(updates), trainable)
        gradient, restore = ravel(layout.select(updates))
        rate = base.rate_at(learning_rate, state.count, gradient.dtype)
        direction = precondition(fisher, gradient, updates if params is None else params)
        step = layout.parameters(restore(-rate * direction))
        return step, NaturalGradientState(optax.safe_increment(state.count), fisher)

    return base.transformation(init, update)
