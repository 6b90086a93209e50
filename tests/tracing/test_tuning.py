"""The oracle is the same function as JAX runs it, without the rewrite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import implicit_norms as inorm
from implicit_norms.tracing import programs
from implicit_norms.tracing.staging import all_equations, evaluate, trace
from implicit_norms.tracing.tuning import tuned_for_cpu
from tests.oracles import gaussian

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the rewrite is for a CPU")


def tuned(function):
    def call(*args):
        jaxpr, constants, shapes = trace(function, *args)
        outputs = evaluate(tuned_for_cpu(jaxpr), *constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call


def named(name, jaxpr):
    return [eqn for eqn in all_equations(jaxpr) if eqn.primitive.name == name]


def are_quick(jaxpr):
    """For each convolution, whether it is like NHWC, HWIO, NHWC, with no groups in the batch."""

    def is_quick(params):
        places = "XYZ"[: len(params["window_strides"])]
        names, shape = (f"N{places}C", f"{places}IO", f"N{places}C"), (1,) * (len(places) + 2)
        layout = jax.lax.conv_dimension_numbers(shape, shape, names)
        return params["dimension_numbers"] == layout and params["batch_group_count"] == 1

    return [is_quick(eqn.params) for eqn in named("conv_general_dilated", jaxpr)]


def assert_alike(found, expected, tolerance):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, 0, tolerance * max(1, np.max(np.abs(theirs))))


def step_of(layer):
    return jax.value_and_grad(lambda *args: jnp.sin(layer(*args)).sum(), (0, 1))


@st.composite
def convolutions(draw):
    """A convolution in any layout, and its operands. Dilated images make it a transposed one."""
    rank = draw(st.integers(1, 3))
    few = lambda low, high: [draw(st.integers(low, high)) for _ in range(rank)]
    groups, batch, inputs, outputs = (draw(st.integers(1, 3)) for _ in range(4))
    in_batch = draw(st.booleans())
    layout = jax.lax.ConvDimensionNumbers(
        *(tuple(draw(st.permutations(range(rank + 2)))) for _ in range(3))
    )
    options = {
        "window_strides": few(1, 2),
        "padding": list(zip(few(0, 2), few(-1, 2), strict=True)),
        "lhs_dilation": few(1, 2),
        "rhs_dilation": few(1, 2),
        "dimension_numbers": layout,
        "batch_group_count" if in_batch else "feature_group_count": groups,
    }
    leading = (batch * groups, inputs) if in_batch else (batch, inputs * groups)
    images = gaussian(0, *leading, *few(6, 7)).transpose(np.argsort(layout.lhs_spec))
    kernel = gaussian(1, outputs * groups, inputs, *few(1, 3)) / 4
    kernel = kernel.transpose(np.argsort(layout.rhs_spec))
    return lambda x, k: jax.lax.conv_general_dilated(x, k, **options), images, kernel


def check_convolution(layer, *operands):
    step, operands = step_of(layer), [np.float32(x) for x in operands]
    assert are_quick(trace(tuned(step), *operands).jaxpr) == [True] * 3
    # In float32, which is what the quick kernel takes. The last differentiates the rewritten layer.
    every = lambda *args: (step(*args), tuned(step)(*args), step_of(tuned(layer))(*args))
    expected, *found = jax.jit(every)(*operands)
    assert_alike(found, [expected] * 2, 1e-4)


@settings(max_examples=8)
@given(convolutions())
def test_some_convolutions_keep_their_values_and_gradients(case):
    check_convolution(*case)


@pytest.mark.slow
@settings(max_examples=30)
@given(convolutions())
def test_any_convolution_keeps_its_values_and_gradients(case):
    check_convolution(*case)


@pytest.mark.parametrize(
    "images, kernel, padding",
    [
        ((2, 3, 5, 8), (16, 3, 3, 3), "SAME"),
        ((2, 1, 9), (6, 1, 4), "VALID"),
        ((1, 2, 3, 4, 6), (2, 2, 1, 2, 5), [(0, 0), (1, 0), (3, -1)]),
    ],
)
def test_a_thin_first_layer_is_computed_in_pairs(images, kernel, padding):
    layer = lambda x, k: jax.lax.conv_general_dilated(x, k, (1,) * (x.ndim - 2), padding)
    operands = gaussian(0, *images), gaussian(1, *kernel) / 4
    (paired,) = named("conv_general_dilated", trace(tuned(layer), *operands).jaxpr)
    assert paired.params["window_strides"][-1] == 2
    check_convolution(layer, *operands)


def convolve(x, kernel):
    return jax.lax.conv(x, kernel, (1,) * (x.ndim - 2), "SAME")


def with_jvp(layer):
    wrapped = jax.custom_jvp(layer)
    wrapped.defjvp(lambda at, changes: jax.jvp(layer, at, changes))
    return wrapped


def with_vjp(layer):
    wrapped = jax.custom_vjp(layer)
    wrapped.defvjp(lambda *at: (layer(*at), at), lambda at, slope: jax.vjp(layer, *at)[1](slope))
    return wrapped


NESTED = {
    "jit": jax.jit(convolve),
    "custom_jvp": with_jvp(convolve),
    "custom_vjp": with_vjp(convolve),
    "remat": jax.checkpoint(convolve),
    "scan": lambda x, k: jax.lax.scan(lambda x, _: (convolve(x, k), None), x, length=2)[0],
    "cond": lambda x, k: jax.lax.cond(x.size > k.sum(), convolve, lambda x, k: x, x, k),
    "transposed": lambda x, k: jax.lax.conv_transpose(x.mT, k.T, (2,), "SAME"),
}


@pytest.mark.parametrize("name", NESTED)
def test_convolutions_are_found_at_any_depth(name, x64):
    operands = gaussian(0, 2, 3, 5), gaussian(1, 3, 3, 2)
    both = lambda *args: (NESTED[name](*args), step_of(NESTED[name])(*args))
    assert not all(are_quick(trace(both, *operands).jaxpr))
    assert all(are_quick(trace(tuned(both), *operands).jaxpr))
    assert_alike(jax.jit(tuned(both))(*operands), jax.jit(both)(*operands), 1e-12)


def test_what_the_rewrite_does_not_know_it_leaves_alone():
    layout = jax.lax.ConvDimensionNumbers(*[tuple(range(6))] * 3)
    four = lambda x: jax.lax.conv_general_dilated(x, x, (1,) * 4, "SAME", None, None, layout)
    jaxpr = trace(four, jnp.ones((2,) * 6)).jaxpr
    assert tuned_for_cpu(jaxpr).eqns == jaxpr.eqns
    jaxpr = trace(lambda x: x.sum((0, 1)), jnp.ones((32, 32, 2))).jaxpr
    assert tuned_for_cpu(jaxpr) is jaxpr


@pytest.mark.parametrize(
    "window, strides, padding, choice",
    [
        ((1, 1, 2, 2), (1, 1, 2, 2), "VALID", jax.lax.max),
        ((1, 3, 3, 1), (1, 3, 3, 1), "SAME", jax.lax.max),
        ((1, 1, 2, 3), (1, 1, 2, 3), ((0, 0), (0, 0), (1, 1), (2, 0)), jax.lax.min),
        ((1, 1, 3, 3), (1, 1, 2, 2), "SAME", jax.lax.max),
    ],
)
def test_pooling_sends_the_gradient_to_the_same_entry_of_a_tie(window, strides, padding, choice):
    def layer(x, kernel):
        never = -np.inf if choice is jax.lax.max else np.inf
        return jax.lax.reduce_window(convolve(x, kernel), never, choice, window, strides, padding)

    x, kernel = np.float32(gaussian(0, 2, 4, 7, 7).round()), np.eye(4, dtype=np.float32)
    step, operands = step_of(layer), (x, kernel[:, :, None, None])
    is_left = bool(named("select_and_scatter_add", trace(tuned(step), *operands).jaxpr))
    assert is_left == (window != strides)
    assert_alike(jax.jit(tuned(step))(*operands), jax.jit(step)(*operands), 1e-5)


@pytest.mark.parametrize("batch", [64, 66, 23])
def test_sums_for_each_channel(batch, x64):
    x, kernel = gaussian(0, batch, 3, 4, 5), np.eye(3)[:, :, None, None]
    sums = tuned(lambda x: convolve(x, kernel).sum((0, 1, 2)))
    assert not named("reduce_sum", trace(sums, x).jaxpr)
    np.testing.assert_allclose(sums(x), x.sum((0, 1, 2)), 1e-12)


@pytest.mark.parametrize("product", ["btd,bte->de", "dbt,bte->ed", "btd,tbe->de", "bdt,bte->de"])
def test_products_that_sum_over_sequences_and_tokens(product, x64):
    x, y = gaussian(0, 3, 3, 3), gaussian(1, 3, 3, 3)
    found = tuned(lambda x, y: jnp.einsum(product, x, y))(x, y)
    np.testing.assert_allclose(found, np.einsum(product, x, y), atol=1e-12)


def test_the_gradient_of_a_dense_layer_over_sequences_sums_over_one_axis():
    jaxpr = trace(tuned(step_of(jnp.matmul)), jnp.ones((2, 3, 4)), jnp.ones((4, 5))).jaxpr
    summed = [eqn.params["dimension_numbers"][0][0] for eqn in named("dot_general", jaxpr)]
    assert list(map(len, summed)) == [1, 1, 1]


def network(params, x):
    hidden = jnp.tanh(convolve(x, params[0]))
    hidden = jax.lax.reduce_window(hidden, -np.inf, jax.lax.max, (1, 1, 2), (1, 1, 2), "VALID")
    return convolve(hidden, params[1]).mean((1, 2))


X, Y, START = gaussian(0, 6, 2, 8), gaussian(1, 6), [gaussian(2, 3, 2, 3), gaussian(3, 1, 3, 3)]


def by_hand(rate):
    loss, params = lambda params: jnp.mean((network(params, X) - Y) ** 2) / 2, START
    for _ in range(2):
        params = jax.tree.map(lambda w, g: w - rate * g, params, jax.grad(loss)(params))
    return loss(params)


def by_train(rate):
    run = inorm.train(inorm.ModelProblem(network, START, X, Y), optax.sgd(rate), steps=2)
    return run.metrics["train_loss"][-1]


@on_cpu
@pytest.mark.mostly_slow
@pytest.mark.parametrize("transform", [jax.grad, jax.jit, jax.vmap, jax.jacfwd])
def test_train_under_a_transformation(transform, x64):
    rate = jnp.array([0.1, 0.2]) if transform is jax.vmap else 0.1
    assert_alike(jax.jit(transform(by_train))(rate), jax.jit(transform(by_hand))(rate), 1e-10)
    jaxpr = trace(transform(by_train), rate).jaxpr
    loops = [eqn.params["jaxpr"] for eqn in named("scan", jaxpr)]
    assert transform is jax.jacfwd or all(all(are_quick(loop)) for loop in loops)


@on_cpu
@pytest.mark.mostly_slow
@pytest.mark.parametrize("staged", [True, False])
def test_a_sweep_runs_quick_convolutions_one_run_at_a_time(staged, x64, tmp_path):
    rates, before = [0.1, 0.2], set(programs._compiled)
    problem, grid = inorm.ModelProblem(network, START, X, Y), {"learning_rate": rates}
    options = {"checkpoint": tmp_path, "keep_state": True} if staged else {}
    result = inorm.sweep(problem, {"gd": optax.sgd}, grid, steps=2, **options)
    expected = jax.jit(jax.vmap(by_hand))(np.array(rates))
    np.testing.assert_allclose(result.train_loss.isel(step=-1).squeeze(), expected, 1e-10)
    made = [p._jaxpr for key, p in programs._compiled.items() if key not in before]
    assert {quick for jaxpr in made for quick in are_quick(jaxpr)} == {True}
    found = [eqn for jaxpr in made for eqn in named("conv_general_dilated", jaxpr)]
    assert {eqn.params["feature_group_count"] for eqn in found} == {1}
