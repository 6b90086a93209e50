"""Derivatives of a converged run, from its end point alone.

At a minimum w of the objective, the gradient g(w, θ) is 0 for any θ that the objective closes over.
So w moves by dw = -H⁻¹ dg, where H is the Hessian and dg is the change of g with w held fixed.
Conjugate gradients solve that from products with H, and nothing of the run is stored.

The formula gives a number at any point, but the right one only at a strict minimum that training
has reached. Where many weights fit, the optimizer chooses among them, and the objective does not
show how. So both conditions are checked. If one fails, that raises, or under `jit` gives NaN.
"""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from implicit_norms.core.arrays import epsilon, precise, safe_norm
from implicit_norms.core.checks import require
from implicit_norms.core.flatten import cast_like, ravel
from implicit_norms.core.types import Params, PyTree
from implicit_norms.linalg.iterative import Product, conjugate_gradients
from implicit_norms.problems.base import Problem
from implicit_norms.routes.premises import keeping_rules, traced_floats
from implicit_norms.tracing.functions import Staged
from implicit_norms.transforms import conventions
from implicit_norms.transforms.base import Transformation

# The most products with H in one solve: for each parameter, and in all.
_PRODUCTS_EACH, _MOST_PRODUCTS = 20, 5000
_REMEDY = "or use differentiate='unrolled', which is right for any run."


@precise
def at_minimum(problem: Problem, optimizer: Transformation, params: Params) -> Params:
    """`params`, which must have no derivatives, with those of the objective's minimum."""
    point, restore = ravel(params, problem.dtype)
    iterations = min(_PRODUCTS_EACH * point.size, _MOST_PRODUCTS)
    gradient = Staged(jax.grad(lambda w: problem.train_loss(restore(w))), point)

    is_strict, distance = _examined(stop_gradient(gradient), point, iterations)
    is_near = distance <= (1e-3 if point.dtype == jnp.float32 else 1e-4) * safe_norm(point)
    require(
        is_strict,
        "An implicit derivative needs a strict minimum, but the Hessian where training ended is "
        f"singular, indefinite or too ill-conditioned for {point.dtype}. Many weights may fit, or "
        f"the run may be far from a minimum. Add a penalty such as 1e-3 * w @ w, {_REMEDY}",
    )
    require(
        is_near,
        "An implicit derivative needs a run that has converged, but a Newton step would still move "
        "the parameters. Train for longer, and state any weight decay as the problem's penalty=, "
        + _REMEDY,
    )

    def solve(hessian: Product, vector: jax.Array) -> jax.Array:
        return conjugate_gradients(hessian, vector, iterations, epsilon(point) ** 0.5 * 3)

    root = keeping_rules(
        lambda: jax.lax.custom_root(gradient, point, lambda _, w: w, solve), distance
    )
    # Products, so that derivatives are NaN too. Only a strict minimum forgets the start.
    is_sound, start = is_strict & is_near, ravel(problem.w0, problem.dtype)[0]
    root *= jnp.where(is_sound, 1, jnp.nan)
    root += jnp.where(is_sound, 0, jnp.nan) * (start - stop_gradient(start))
    for setting in _traced_settings(optimizer, params):
        root += keeping_rules(functools.partial(_refusing_derivatives, setting), setting)
    return cast_like(restore(root), params)


def _examined(gradient: Staged, point: jax.Array, iterations: int) -> tuple[jax.Array, jax.Array]:
    """Whether H is positive definite, and the length of the Newton step.

    A random vector has a part of about 1 along each eigenvector. Conjugate gradients cannot remove
    the part along a flat one, and remove that along a concave one only by a concave step.
    """
    slope, hessian = jax.linearize(gradient, point)

    def convex_only(vector: jax.Array) -> jax.Array:
        image = hessian(vector)
        return jnp.where(vector @ image < 0, jnp.nan, image)

    probe, eps = jax.random.normal(jax.random.key(0), point.shape, point.dtype), epsilon(point)
    solved = conjugate_gradients(convex_only, probe, iterations, eps**0.3 / point.size**0.5)
    step = conjugate_gradients(hessian, slope, iterations, eps**0.3)
    return jnp.all(jnp.isfinite(solved)), safe_norm(step)


def _traced_settings(optimizer: Transformation, params: Params) -> list[jax.Array]:
    """The traced values that the optimizer closes over, apart from any objective."""

    objective: PyTree = functools.partial(optax.tree.norm, squared=True)

    def first_update(params: Params) -> PyTree:
        state = optimizer.init(params)
        extra = conventions.extra_arguments(state, objective(params), params, objective)
        require(
            not conventions.needs_each_example(state),
            f"DP-SGD does not converge to the objective's minimum. Change the optimizer, {_REMEDY}",
        )
        return optimizer.update(params, state, conventions.carried(state, params), **extra)

    return traced_floats(Staged(first_update, params))


@jax.custom_jvp
def _refusing_derivatives(setting: jax.Array) -> jax.Array:
    """Zero. The formula's derivative is 0 in any setting, which is wrong for a weight decay."""
    return jnp.zeros((), jnp.float32)


@_refusing_derivatives.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> NoReturn:
    raise ValueError(
        "An implicit derivative knows only the objective, but the optimizer depends on what is "
        "being differentiated. State a weight decay as the problem's penalty=, pass a step size or "
        f"a preconditioner through jax.lax.stop_gradient, {_REMEDY}"
    )
