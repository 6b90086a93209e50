"""One contract that every transformation meets."""

import io
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from tests.frameworks import framework
from tests.oracles import assert_derivatives, definite, gaussian, optax_loop

chex = framework("chex")

X, Y, MATRIX, STEPS = gaussian(0, 4, 7), gaussian(1, 4), definite(2, 7), 4
FACTORIES = {
    "scale_by_preconditioner": lambda rate, P, span: optax.chain(
        inorm.scale_by_preconditioner(P), optax.sgd(rate)
    ),
    "pgd": lambda rate, P, span: inorm.pgd(rate, P, momentum=0.5, nesterov=True),
    "project_to_span": lambda rate, P, span: optax.chain(
        inorm.pgd(rate, P), inorm.project_to_span(span)
    ),
    "projected": lambda rate, P, span: inorm.projected(
        optax.adagrad(rate), span, inorm.norm_ball(0.4)
    ),
    "projected_pgd": lambda rate, P, span: inorm.projected_pgd(rate, P, span),
    "switch": lambda rate, P, span: inorm.switch(optax.adagrad(rate), optax.sgd(rate, 0.5), 1),
    "switch_to_gd": lambda rate, P, span: inorm.switch_to_gd(
        optax.adagrad(rate), rate, 2, preconditioner=P, project=span
    ),
    "accelerated_pgd": lambda rate, P, span: inorm.accelerated_pgd(
        rate, None, span, inorm.norm_ball(0.4)
    ),
    "armijo_pgd": lambda rate, P, span: inorm.armijo_pgd(rate, P),
    "normalized_pgd": lambda rate, P, span: inorm.normalized_pgd(rate, P),
    "steepest_descent": lambda rate, P, span: inorm.steepest_descent(
        rate, inorm.lp_norm(3), momentum=0.5
    ),
    "mirror_descent": lambda rate, P, span: inorm.mirror_descent(
        rate, inorm.potentials.hyperbolic(1.0)
    ),
    "newton": lambda rate, P, span: inorm.newton(rate, damping=0.5, span=span),
    "full_matrix_adagrad": lambda rate, P, span: inorm.full_matrix_adagrad(rate, eps=0.1),
    "full_matrix_adam": lambda rate, P, span: inorm.full_matrix_adam(rate, eps=0.1, span=span),
    "natural_gradient": lambda rate, P, span: inorm.natural_gradient(
        rate, lambda w, x: x.astype(flat(w).dtype) @ flat(w), X, damping=0.5
    ),
    "shampoo": lambda rate, P, span: inorm.shampoo(rate, eps=0.1, graft="adam", weight_decay=0.1),
    "soap": lambda rate, P, span: inorm.soap(rate, eps=1.0, refresh=3),
}
# These read the shapes of the leaves, so a flat vector is another problem to them.
BY_MATRIX = ("shampoo", "soap")
pytestmark = pytest.mark.parametrize("name", FACTORIES)


def flat(params):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])


def loss(params, weight=1.0):
    w = flat(params).astype(jnp.promote_types(flat(params).dtype, jnp.float32))
    return weight * jnp.mean((X.astype(w.dtype) @ w - Y.astype(w.dtype)) ** 2) / 2


def start(dtype=np.float32):
    w = jnp.asarray(0.3 * gaussian(3, 7), dtype)
    return {"a": (w[0], None), "b": {"c": w[1:].reshape(3, 2)}}


def build(name, rate=0.2):
    return FACTORIES[name](rate, inorm.Dense(MATRIX), inorm.data_span(X))


def step(optimizer, params, state):
    value, grad = jax.value_and_grad(loss)(params, 1.0)
    updates, state = optimizer.update(
        grad, state, params, value=value, grad=grad, value_fn=loss, weight=1.0, unused=3
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    return optax.apply_updates(params, updates), state


def run(optimizer, params, steps=STEPS):
    return optax_loop(optimizer, loss, params, steps)[0]


_references = {}


def reference(name):
    """The scanned float32 run, on a flat vector if it may be, which every other way must match."""
    if name not in _references:
        with jax.enable_x64(False):
            params = start() if name in BY_MATRIX else flat(start())
            _references[name] = np.asarray(flat(run(build(name), params)))
        assert loss(_references[name]) < loss(flat(start()))
    return _references[name]


def assert_matches(params, name, tolerance=2e-5):
    np.testing.assert_allclose(flat(params).astype(np.float32), reference(name), atol=tolerance)


@pytest.mark.slow
def test_without_jit_and_with_extra_arguments(name):
    optimizer, params = build(name), start()
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = step(optimizer, params, state)
    assert_matches(params, name)


@pytest.mark.mostly_slow
def test_one_trace_with_donation_and_a_state_restored_midway(name):
    optimizer, params = build(name), start()
    state = optimizer.init(params)
    chex.clear_trace_counter()
    counted = chex.assert_max_traces(lambda *carry: step(optimizer, *carry), 1)
    jitted = jax.jit(counted, donate_argnums=(0, 1))
    for index in range(STEPS):
        params, state = jitted(params, state)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, optimizer.init(start()))
        if index == 1:
            np.savez(file := io.BytesIO(), *jax.tree.leaves(state))
            saved = np.load(io.BytesIO(file.getvalue())).values()
            structure = jax.tree.structure(build(name).init(start()))
            state = structure.unflatten(map(jnp.asarray, saved))
    assert_matches(params, name)


@pytest.mark.mostly_slow
def test_vmap_over_step_sizes_with_strict_promotion(name):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lanes = jax.vmap(lambda rate: flat(run(build(name, rate), start())))(jnp.array([0.05, 0.2]))
    assert_matches(lanes[1], name)
    assert np.abs(lanes[0] - lanes[1]).max() > 1e-3


@pytest.mark.slow
def test_float64_and_derivatives_in_the_step_size(name, x64):
    final = run(build(name, jnp.float64(0.2)), start(np.float32))
    chex.assert_type(jax.tree.leaves(final), np.float32)
    assert_matches(final, name)
    assert_derivatives(lambda rate: flat(run(build(name, rate), start(np.float64))), 0.2)


@pytest.mark.mostly_slow
def test_bfloat16_with_a_schedule(name):
    final = run(build(name, optax.constant_schedule(0.2)), start(jnp.bfloat16))
    chex.assert_type(jax.tree.leaves(final), jnp.bfloat16)
    assert_matches(final, name, tolerance=0.02)


@pytest.mark.mostly_slow
def test_inside_inject_hyperparams_apply_if_finite_and_multi_steps(name):
    P, span = inorm.Dense(MATRIX), inorm.data_span(X)
    injected = optax.inject_hyperparams(lambda rate, P, span: FACTORIES[name](rate, P, span))
    optimizer = optax.MultiSteps(optax.apply_if_finite(injected(0.2, P, span), 3), 2)
    optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    final, state = optax_loop(optimizer, loss, start(), 2 * STEPS)
    assert list(state.inner_opt_state.inner_state.hyperparams) == ["rate"]
    assert_matches(final, name)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("wrapper", ["masked", "partition"])
def test_on_part_of_the_parameters(name, wrapper):
    if wrapper == "masked":
        optimizer = optax.masked(build(name), {"model": True, "other": False})
    else:
        parts = {"ours": build(name), "frozen": optax.set_to_zero()}
        optimizer = optax.partition(parts, {"model": "ours", "other": "frozen"})
    params = {"model": start(), "other": jnp.ones(2)}
    final, _ = optax_loop(optimizer, lambda params: loss(params["model"]), params, STEPS)
    assert_matches(final["model"], name)
    np.testing.assert_array_equal(final["other"], 1)


def test_map_params_reaches_the_copies_of_the_parameters_and_nothing_else(name):
    optimizer, params = build(name), start()
    state = optimizer.init(params)
    marked = optax.tree.map_params(
        optimizer, lambda _: "copy", state, transform_non_params=lambda _: "other"
    )
    is_copy = lambda node: jax.tree.structure(node) == jax.tree.structure(params)
    copies = sum(map(is_copy, jax.tree.leaves(state, is_leaf=is_copy)))
    assert jax.tree.leaves(marked).count("copy") == 2 * copies
    chex.assert_trees_all_equal(optax.tree.map_params(optimizer, jnp.copy, state), state)


@pytest.mark.mostly_slow
def test_a_state_survives_flax_serialization(name):
    optimizer = build(name)
    advance = jax.jit(lambda *carry: step(optimizer, *carry))
    params, state = advance(start(), optimizer.init(start()))
    stored = framework("flax.serialization").to_bytes(state)
    state = framework("flax.serialization").from_bytes(optax.tree.zeros_like(state), stored)
    for _ in range(STEPS - 1):
        params, state = advance(params, state)
    assert_matches(params, name)


def test_complex_leaves_are_refused(name):
    optimizer, params = build(name), start()
    rotated = jax.tree.map(lambda leaf: leaf * (1 + 2j), params)
    with pytest.raises(ValueError, match="real, not complex"):
        optimizer.init(rotated)
    with pytest.raises(ValueError, match="real, not complex"):
        optimizer.update(rotated, optimizer.init(params), params, value_fn=loss)


def injected_factory(name):
    """The optimizer of FACTORIES, from `inject_hyperparams` on the library's own function."""
    P, span = inorm.Dense(MATRIX), inorm.data_span(X)
    static = ("apply_fn", "max_iterations") if name == "natural_gradient" else ()
    with mock.patch.object(inorm, name, optax.inject_hyperparams(getattr(inorm, name), static)):
        return FACTORIES[name](0.2, P, span)


@pytest.mark.mostly_slow
def test_inject_hyperparams_on_the_factory_itself(name):
    assert_matches(run(injected_factory(name), start()), name)


@pytest.mark.mostly_slow
def test_it_lowers_for_cuda_and_tpu(name):
    def two_steps(rate, P, rows):
        return run(FACTORIES[name](rate, P, inorm.data_span(rows)), start(), 2)

    for platform in ("cuda", "tpu"):
        export = jax.export.export(jax.jit(two_steps), platforms=[platform])
        text = export(0.2, np.float32(MATRIX), np.float32(X)).mlir_module()
        assert "gesvdj" not in text
        assert "f64>" not in text and "callback" not in text
