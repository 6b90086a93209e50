"""Run as a script: `train` and `sweep` under an explicit mesh of several CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

import implicit_norms as inorm
from tests.oracles import descend, gaussian, projector, relative_error

X, Y, SCALES = np.float32(gaussian(0, 8, 12)), np.float32(gaussian(1, 8)), np.linspace(1, 2, 12)
EXPECTED = descend(X, Y, 0.1, 9)[-1]


def by_rows(array):
    return jax.device_put(array, PartitionSpec("rows"))


def check(found, expected=EXPECTED):
    assert relative_error(found, expected) < 1e-4


def trained(problem, optimizer, **options):
    return inorm.train(problem, optimizer, steps=9, record=1, **options)


def check_training():
    problem = inorm.LinearProblem(by_rows(X), by_rows(Y), test=(by_rows(X), by_rows(Y)))
    run = trained(problem, optax.sgd(0.1), metrics=["test_loss", "outside_span"])
    check(run.params)
    check(run.metrics["test_loss"][-1], np.mean((X @ EXPECTED - Y) ** 2) / 2)
    check(jax.jit(lambda problem: trained(problem, optax.sgd(0.1)).params)(problem))
    check(trained(problem, optax.sgd(0.1), route="spectral").params)
    check(
        trained(problem, inorm.pgd(0.1, SCALES)).params,
        descend(X, Y, 0.1, 9, P=np.diag(SCALES))[-1],
    )
    in_span = inorm.projected(optax.adagrad(0.1), inorm.data_span(problem.X))
    expected = descend(X, Y, 0.1, 9, adagrad=True, project=projector(X).__matmul__)[-1]
    check(trained(problem, in_span).params, expected)
    key = jax.random.key(0)
    batches = np.asarray(inorm.batch_indices(key, 8, 2, 9))
    run = trained(problem, optax.sgd(0.1), batch_size=2, key=key)
    check(run.params, descend(X, Y, 0.1, 9, batches=batches)[-1])
    network = inorm.ModelProblem(lambda w, x: x @ w, jnp.zeros(12), by_rows(X), by_rows(Y))
    check(trained(network, optax.sgd(0.1)).params)
    start = by_rows(np.zeros(12, np.float32))
    run = trained(inorm.LinearProblem(X, Y, w0=start), optax.sgd(0.1))
    check(run.params)
    assert run.params.sharding == start.sharding

    rows = jnp.asarray(X)
    sources = [
        inorm.LinearProblem(X, Y),
        problem,
        [problem, problem],
        network,
        lambda key: inorm.LinearProblem(X + 0 * jax.random.normal(key), Y),
        lambda key: inorm.LinearProblem(problem.X + 0 * jax.random.normal(key), problem.y),
        lambda key: inorm.LinearProblem(rows + 0 * jax.random.normal(key), Y),
    ]
    for source in sources:
        optimizers = {"sgd": optax.sgd, "pgd": inorm.pgd(0.1, np.ones(12))}
        result = inorm.sweep(
            source, optimizers, {"learning_rate": [0.1, 0.2]}, steps=9, keep_params=True
        )
        check(result.params[0, 0, 0])
        check(result.params[1, 0, 0])
    result = inorm.sweep(problem, {"span": in_span}, steps=9, keep_params=True)
    check(result.params[0, 0], expected)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
        check_training()
