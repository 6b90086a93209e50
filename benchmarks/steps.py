"""The cost of each transformation in a user's own jitted step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from timing import timed

import implicit_norms as inorm

N, D = 100, 2200
OPTIMIZERS: dict[str, Any] = {
    "optax.sgd": lambda P, span: optax.sgd(0.01),
    "optax.adam": lambda P, span: optax.adam(0.01),
    "pgd": lambda P, span: inorm.pgd(0.01),
    "pgd, low-rank P": lambda P, span: inorm.pgd(0.01, P),
    "projected_pgd": lambda P, span: inorm.projected_pgd(0.01, P, span),
    "Adam in a span": lambda P, span: inorm.projected(optax.adam(0.01), span),
    "Adam in a ball": lambda P, span: inorm.projected(optax.adam(0.01), inorm.norm_ball(0.1)),
    "switch_to_gd, in Adam": lambda P, span: inorm.switch_to_gd(
        optax.adam(0.01), 0.01, 10**9, project=span
    ),
    "normalized_pgd": lambda P, span: inorm.normalized_pgd(1e-5),
    "armijo_pgd": lambda P, span: inorm.armijo_pgd(1.0),
    "accelerated_pgd": lambda P, span: inorm.accelerated_pgd(0.01, None, inorm.norm_ball(0.1)),
    "newton, in a span": lambda P, span: inorm.newton(0.01, damping=0.1, span=span),
    "full_matrix_adagrad, in a span": lambda P, span: inorm.full_matrix_adagrad(0.01, span=span),
    "full_matrix_adam, in a span": lambda P, span: inorm.full_matrix_adam(0.001, span=span),
}


def _seconds_a_step(make: Any, problem: inorm.LinearProblem, P: Any, span: inorm.Span) -> float:
    @jax.jit
    def step(w: jax.Array, state: Any, problem: Any, P: Any, span: Any) -> tuple[jax.Array, Any]:
        gradient = jax.grad(problem.train_loss)(w)
        updates, state = make(P, span).update(gradient, state, w, value_fn=problem.train_loss)
        return w + updates, state

    def hundred_steps() -> Any:
        carry = start
        for _ in range(100):
            carry = step(*carry, problem, P, span)
        return carry

    start = (problem.w0, make(P, span).init(problem.w0))
    hundred_steps()
    return timed(hundred_steps, 0.3)[0] / 100


def step_costs() -> list[dict[str, Any]]:
    X, unlabeled = jax.random.normal(jax.random.key(0), (2, N, D))
    problem = inorm.LinearProblem(X, jnp.sign(X[:, 0]), "logistic")
    P, span = inorm.inverse_covariance(unlabeled, damping=1.0), inorm.data_span(X)
    natural = inorm.natural_gradient(0.01, lambda w, x: x @ w, unlabeled, damping=1.0)
    optimizers = {**OPTIMIZERS, "natural_gradient": lambda P, span: natural}
    seconds = {name: _seconds_a_step(make, problem, P, span) for name, make in optimizers.items()}
    return [
        {"optimizer": name, "µs a step": 1e6 * value, "x optax.sgd": value / seconds["optax.sgd"]}
        for name, value in seconds.items()
    ]
