"""What can be checked about a GPU or TPU without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.routes.base import ACCELERATOR, CPU, Request
from implicit_norms.routes.choice import ROUTES, Attempt, choose_route
from implicit_norms.routes.eigenbasis import Refusal
from implicit_norms.tracing import programs
from implicit_norms.training.loop import Blocks, run_whole
from implicit_norms.training.metrics import resolve
from implicit_norms.training.trajectory import Outputs, trajectory_of
from tests.oracles import gaussian

RETRIES = (Refusal.NEEDS_TRIANGLE, Refusal.NEEDS_ROWS)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "route, answer", [*((r, Refusal.NONE) for r in ROUTES), *(("reduced", a) for a in RETRIES)]
)
def test_each_route_lowers_for_cuda_and_tpu_without_float64_or_the_host(route, answer):
    def one_run(key, rate):
        shape = (9, 4) if route == "compressed" else (4, 60)
        problem = inorm.LinearProblem(jax.random.normal(key, shape), np.ones(shape[0]))
        optimizer = inorm.projected(optax.sgd(rate, 0.5), inorm.data_span(problem.X))
        plan = ROUTES[route].plan(Request(problem, optimizer, 10, answer=answer))
        trajectory = trajectory_of(plan, Outputs(resolve(None, problem), True, None, {}), None, key)
        return jax.tree.leaves(run_whole(trajectory, Blocks.of((0, 5, 10), shape[0], None, 10)))

    def chunk(seeds, rates):
        keys = jax.vmap(jax.random.key)(seeds)
        return jax.vmap(jax.vmap(one_run, (None, 0)), (0, None))(keys, rates)

    for platform in ("cuda", "tpu"):
        export = jax.export.export(jax.jit(chunk), platforms=[platform])
        text = export(np.arange(2), np.float32([0.1, 0.2])).mlir_module()
        assert "dot_general" in text and "f64>" not in text and "callback" not in text


def test_an_accelerator_decomposes_only_for_long_runs():
    problem = inorm.LinearProblem(gaussian(0, 100, 2200), gaussian(1, 100))

    def route(steps, speeds):
        request = Request(problem, inorm.pgd(0.1), steps, runs=16, speeds=speeds)
        return choose_route(request, Attempt(("spectral", "general")), 0, "It").route.name

    assert [route(100, CPU), route(100, ACCELERATOR), route(5000, ACCELERATOR)] == [
        *("spectral", "general", "spectral")
    ]


PROBLEM = inorm.LinearProblem(gaussian(0, 12, 20), np.sign(gaussian(1, 12)), "logistic")


def loops(text):
    return [line for line in text.splitlines() if re.search(r" while\(", line)]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("options", [{}, {"steps": 1234}, {"spacing": "log"}, {"batch_size": 4}])
def test_every_loop_of_a_sweep_has_a_known_trip_count(options):
    options = {"steps": 1000, **options}
    inorm.sweep(PROBLEM, {"adam": optax.adam}, {"learning_rate": [0.1, 0.2]}, **options)
    text = next(reversed(programs._compiled.values())).executable.as_text()
    assert len(loops(text)) >= 2 and all("known_trip_count" in line for line in loops(text))
    # Only a block that ends between two recorded steps has something to skip.
    assert len(re.findall(r" conditional\(", text)) == ("spacing" in options)


def test_train_has_no_conditional_in_its_steps():
    run = jax.jit(lambda rate: inorm.train(PROBLEM, optax.adam(rate), steps=1000).params)
    text = run.lower(0.1).compile().as_text()
    assert len(loops(text)) == 2 and all("known_trip_count" in line for line in loops(text))
    assert " conditional(" not in text


@pytest.mark.parametrize("chosen", [None, "bfloat16"])
def test_only_the_loops_own_products_follow_the_users_precision(chosen):
    def run(X):
        optimizer = inorm.projected(optax.adam(0.1), inorm.data_span(X))
        return inorm.train(inorm.LinearProblem(X, PROBLEM.y), optimizer, steps=8).params

    with jax.default_matmul_precision(chosen):
        export = jax.export.export(jax.jit(run), platforms=["cuda"])
        text = export(jnp.asarray(PROBLEM.X)).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 2
    assert sum("HIGHEST" not in line for line in products) == (2 if chosen else 0)
