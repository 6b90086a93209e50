"""Student-teacher problems. A teacher is a function from inputs to their true targets."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import as_float, epsilon, precise, safe_divide, safe_norm
from implicit_norms.core.checks import (
    is_concrete,
    namespace,
    require,
    require_count,
    require_finite,
    require_nonnegative,
)
from implicit_norms.core.flatten import ravel
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import Inputs, Params, ScalarLike
from implicit_norms.linalg.eigen import map_singular_values
from implicit_norms.models.jacobian import Jacobian
from implicit_norms.models.network import ApplyFn, Model, as_inputs
from implicit_norms.problems.base import Problem
from implicit_norms.problems.model import ModelProblem
from implicit_norms.problems.stepping import Progress, first_progress, take_step
from implicit_norms.transforms.base import as_transformation
from implicit_norms.transforms.conventions import evaluation_point

__all__ = ["along_fisher", "student_problem", "trained"]

Teacher = Callable[[Inputs], jax.Array]


def student_problem(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: Params,
    teacher: Teacher,
    x: Inputs,
    *,
    noise: ScalarLike = 0.0,
    validation: Inputs | None = None,
    test: Inputs | None = None,
    unlabeled: Inputs | None = None,
) -> ModelProblem:
    """Makes the problem of training a network (the student) on a teacher's noisy outputs.

    The student starts at `params`, and the targets are y = teacher(x) + noise * N(0, 1).

    `validation`, `test` and `unlabeled` are inputs. Validation targets are as noisy as the
    training ones. Test targets are clean, so the test loss is half the excess risk.

    Returns:
        A `ModelProblem` under the squared loss.

    >>> import jax, jax.numpy as jnp, implicit_norms as inorm
    >>> problem = inorm.teachers.student_problem(
    ...     jax.random.key(0), lambda w, x: x @ w, jnp.zeros(2), lambda x: x[:, 0],
    ...     jnp.eye(2), noise=0.1, test=3 * jnp.eye(2),
    ... )
    >>> problem.test.y.tolist()
    [3.0, 0.0]
    """
    require_finite(noise, "noise")
    require_nonnegative(noise, "noise")

    def label(inputs: Inputs, key: jax.Array, scale: ScalarLike) -> Inputs:
        if inputs is None:
            return None
        y = as_float(teacher(as_inputs(inputs)), "The teacher's outputs")
        return inputs, y + jnp.asarray(scale, y.dtype) * jax.random.normal(key, y.shape, y.dtype)

    train_key, validation_key = jax.random.split(key)
    return ModelProblem(
        apply_fn,
        params,
        x,
        label(x, train_key, noise)[1],
        validation=label(validation, validation_key, noise),
        test=label(test, key, 0.0),
        unlabeled=unlabeled,
    )


@precise
def along_fisher(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: Params,
    x: Inputs,
    *,
    alignment: ScalarLike,
    distance: ScalarLike = 1.0,
    floor: float = 1e-4,
) -> Teacher:
    """Makes a teacher that is easy or hard for the student, by moving the student's own weights.

    The teacher is the student's network at θ0 + Δ, with Δ drawn along the eigenvectors of its
    Fisher matrix F.

    Δ's variance along an eigenvector with eigenvalue λ > 0 is proportional to λ ** alignment.
    So -1 puts the teacher in the small eigendirections, which favours natural gradient, and 0 is
    isotropic, which favours GD. Δ is scaled so that sqrt(Δ'FΔ) = `distance`. Small eigenvalues
    make that a long step, so keep `distance` small if the network is to stay nearly linear.

    Args:
        apply_fn, params: the student, and its start θ0.
        x: the inputs that define F = J'J / n, usually unlabeled ones.
        floor: directions with λ below this share of the largest are left out.

    Returns:
        The teacher, a function from a batch of inputs to the network's outputs.

    Reference: Amari et al. (2021), slide "Well-specified Bias (continued)".

    >>> import jax, jax.numpy as jnp, implicit_norms as inorm
    >>> x = jnp.array([[1.0, 0.0], [0.0, 0.1]])
    >>> teacher = inorm.teachers.along_fisher(
    ...     jax.random.key(0), lambda w, x: x @ w, jnp.zeros(2), x, alignment=-1.0
    ... )
    >>> round(float(jnp.mean(teacher(x) ** 2)), 4)
    1.0
    """
    require_finite(alignment, "alignment")
    require_nonnegative(distance, "distance")
    require(0 <= floor < 1, f"floor must be at least 0 and below 1, not {floor}.")
    model, x = Model(apply_fn, params), as_inputs(x)
    J = Jacobian(model, x, None)
    rows, columns = J.shape
    require_memory(
        4 * rows * columns * J.dtype.itemsize,
        f"Factorising the {rows:,} x {columns:,} Jacobian",
        "Define the Fisher matrix by fewer inputs.",
    )

    def roots_of_gains(values: list[jax.Array], alignment: jax.Array) -> list[jax.Array]:
        relative = safe_divide(values[0], jax.lax.stop_gradient(jnp.max(values[0])))
        kept = relative > max(floor**0.5, 8 * epsilon(relative))
        # Relative to the largest, since the powers themselves can overflow.
        logarithms = alignment / 2 * jnp.log(jnp.where(kept, relative, 1))
        top = jax.lax.stop_gradient(jnp.max(logarithms, where=kept, initial=0))
        return [jnp.where(kept, jnp.exp(logarithms - top), 0)]

    features = J.dense()
    (root,) = map_singular_values(
        roots_of_gains, [features], jnp.asarray(alignment, features.dtype)
    )
    start, restore = ravel(model.leaves)
    # Noise is drawn in parameter space, so the result does not depend on the SVD's choice of signs.
    move = (root @ jax.random.normal(key, start.shape, start.dtype)) @ root
    length = safe_norm(features @ move) / len(jax.tree.leaves(x)[0]) ** 0.5
    step = safe_divide(jnp.asarray(distance, start.dtype), length) * move
    return functools.partial(apply_fn, model.parameters(restore(start + step)))


def trained(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    steps: ScalarLike,
    *,
    batch_size: int | None = None,
    key: jax.Array | None = None,
) -> Teacher:
    """Makes a teacher by training the model of `problem` for `steps` steps; 0 leaves it random.

    A teacher that has trained for longer is further from what a small student can express.
    `steps` may be traced, so a grid axis can take one teacher at several stages. With a
    `batch_size`, each step draws that many examples from `key`, with replacement.

    Returns:
        The teacher, a function from a batch of inputs to the trained model's outputs.

    Reference: Amari et al. (2021), slide "Misspecification ≈ Label Noise".

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0]], [4.0])
    >>> [inorm.teachers.trained(problem, inorm.pgd(0.5), k)(problem.X).item() for k in (0, 1, 2)]
    [0.0, 2.0, 3.0]
    """
    count = namespace(steps).asarray(steps)
    require((count >= 0) & (count % 1 == 0), "steps must be a whole number of at least 0.")
    require(count < 2.0**31, "steps must be below 2**31, which is what int32 counts.")
    method = as_transformation(optimizer)

    if batch_size is not None:
        require_count(batch_size, "batch_size", 1)
        require(key is not None, "batch_size needs a key to draw the batches from.")
        require(not problem.has_own_objective, "An overridden train_loss needs full batches.")

    def step(index: jax.Array, progress: Progress) -> Progress:
        batch, step_key = problem.full_batch, jax.random.fold_in(stream, index)
        if batch_size is not None:
            rows = jax.random.choice(step_key, len(problem.y), (batch_size,))
            batch = problem.rows_of(batch, rows)
        if problem.augment_fn is not None:
            batch = problem.augmented(batch, jax.random.fold_in(step_key, 2))
        return take_step(problem, method, progress, batch, jax.random.fold_in(step_key, 1))

    stream = jax.random.key(0) if key is None else key
    start = first_progress(problem, method, jax.random.key(0))
    # Reverse mode needs a loop of known length.
    length = int(count) if is_concrete(count) else count.astype(jnp.int32)
    end = jax.lax.fori_loop(0, length, step, start)
    params = evaluation_point(end.opt_state, end.variables)
    return functools.partial(problem.with_state(end.state).predict, params)
