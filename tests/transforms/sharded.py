"""Run on four CPU devices by test_sharding.py. Each result must equal the unsharded one."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

import implicit_norms as inorm
from implicit_norms import theory
from tests.oracles import definite, gaussian

SPECS = {"a": PartitionSpec("x"), "b": PartitionSpec(None, "x"), "c": PartitionSpec()}
SHAPES = {"a": (4,), "b": (2, 4), "c": ()}
X, Y, MATRIX = np.float32(gaussian(0, 8, 13)), np.float32(gaussian(1, 8)), definite(2, 13)


def assert_close(found, expected):
    pair = jax.device_get((found, expected))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-4), *pair)


def tree(seed):
    return {name: np.float32(gaussian(seed, *shape)) for name, shape in SHAPES.items()}


def shard(tree):
    return jax.tree.map(jax.device_put, tree, SPECS)


def loss(params):
    return sum(jnp.sum((leaf - 1) ** 2 + leaf**4) for leaf in params.values())


def model(params, x):
    return jnp.tanh(x[:, :4] * params["a"]).sum(1) + x[:, 4] * params["b"].sum() + params["c"]


def scales(place):
    return inorm.Diagonal(place(jax.tree.map(np.exp, tree(3))))


LEAF_BY_LEAF = {
    "scalar": lambda place: inorm.pgd(0.1, 2.0, momentum=0.5),
    "diagonal": lambda place: inorm.pgd(0.1, scales(place)),
    "flat diagonal": lambda place: inorm.pgd(0.1, np.arange(1.0, 14)),
    "normalized": lambda place: inorm.normalized_pgd(0.1, scales(place)),
    "ball": lambda place: inorm.projected(
        optax.adam(0.1), inorm.norm_ball(0.5, scales(place), origin=place(tree(4)))
    ),
    "steepest": lambda place: inorm.steepest_descent(0.1, inorm.lp_norm(1), momentum=0.5),
    "mirror": lambda place: inorm.projected(
        inorm.mirror_descent(0.1, inorm.potentials.power(3)),
        inorm.norm_ball(1.0, norm=inorm.lp_norm(3)),
    ),
    "accelerated": lambda place: inorm.accelerated_pgd(0.01, None, inorm.norm_ball(1.0)),
    "armijo": lambda place: inorm.armijo_pgd(1.0, scales(place)),
    "switch": lambda place: inorm.switch_to_gd(optax.adam(0.1), 0.1, 1, project=inorm.norm_ball(1)),
}
WHOLE = {
    "dense": lambda place: inorm.pgd(0.1, MATRIX),
    "span": lambda place: inorm.projected(optax.adam(0.1), inorm.data_span(X), inorm.norm_ball(1)),
    "projected_pgd": lambda place: inorm.projected_pgd(0.1, scales(place), inorm.data_span(X)),
    "matrix-free": lambda place: inorm.pgd(
        0.1, inorm.MatrixFree(lambda v: optax.tree.scale(2.0, v), place(tree(0))).inverse()
    ),
    "jacobian": lambda place: inorm.projected(
        optax.sgd(0.1), inorm.jacobian_span(model, place(tree(5)), X[:3])
    ),
    "spectral": lambda place: inorm.projected(
        inorm.steepest_descent(0.1, inorm.schatten_norm(np.inf)),
        inorm.norm_ball(1.0, norm=inorm.lp_norm(1)),
    ),
    "newton": lambda place: inorm.newton(0.5, damping=1.0),
    "full matrix": lambda place: inorm.full_matrix_adam(0.1, eps=0.1, span=inorm.data_span(X)),
    "shampoo": lambda place: inorm.shampoo(0.1, graft="adam"),
    "soap": lambda place: inorm.soap(0.1, max_size=2),
    "natural": lambda place: inorm.natural_gradient(0.1, model, X, damping=1.0, refresh=1),
    "iterative": lambda place: inorm.natural_gradient(
        0.1, model, X, damping=1.0, solver="iterative"
    ),
}
CLOSED_FORMS = {
    "solution": lambda X, y: inorm.min_norm_solution(X, y, MATRIX),
    "iterate": lambda X, y: inorm.pgd_iterate(X, y, 0.1, [1, 5]),
    "flow": lambda X, y: inorm.pgd_flow(X, y, 1.0),
    "margin": lambda X, y: inorm.max_margin_solution(X, y > 0).weights,
    "l1": lambda X, y: inorm.min_norm_solution(X, y, norm=inorm.lp_norm(1)),
    "covariance": lambda X, y: inorm.inverse_covariance(X, damping=1.0).to_dense(),
    "span": lambda X, y: inorm.data_span(X).project(jnp.ones(13)),
    "risk": lambda X, y: theory.excess_risk(X, covariance=1.0, prior=1.0, noise_variance=1.0),
}


def two_steps(build, place):
    optimizer, params = build(place), place(tree(5))

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, value_fn=loss)
        return optax.apply_updates(params, updates), state, updates

    params, state, _ = step(params, optimizer.init(params))
    return step(params, state)[2], lambda: step.lower(params, state).compile().as_text()


def check_transformations(cases, mesh):
    for name, build in cases.items():
        print(name, flush=True)
        expected, _ = two_steps(build, lambda tree: tree)
        with jax.set_mesh(mesh):
            updates, program = two_steps(build, shard)
            for key, like in shard(tree(0)).items():
                assert updates[key].sharding.is_equivalent_to(like.sharding, like.ndim)
            moves = re.findall(r"all-gather|all-to-all|collective-permute", program())
        assert bool(moves) == (name not in LEAF_BY_LEAF)
        assert_close(updates, expected)


def check_closed_forms(mesh):
    for name, solve in CLOSED_FORMS.items():
        print(name, flush=True)
        with jax.set_mesh(mesh):
            rows = jax.device_put((X, Y), PartitionSpec("x"))
            results = [solve(*rows), jax.jit(solve)(*rows)]
        results.append(solve(*rows))
        for result in results:
            assert_close(result, solve(X, Y))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((4,), ("x",))
    if sys.argv[1] == "closed forms":
        check_closed_forms(mesh)
    else:
        check_transformations(LEAF_BY_LEAF if sys.argv[1] == "leaf by leaf" else WHOLE, mesh)
