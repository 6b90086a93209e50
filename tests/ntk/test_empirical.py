import jax
import jax.numpy as jnp
import numpy as np
import pytest

from implicit_norms import ntk

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(3, 4)), "b": RNG.normal(size=4), "v": RNG.normal(size=(4, 2))}
X = RNG.normal(size=(7, 3))


def network(params, x, xp=jnp):
    return xp.tanh(x @ params["w"] + params["b"][None]) @ params["v"]


def differences(x, names=("b", "v", "w")):
    """The Jacobian by central differences in float64, with dictionary keys in sorted order."""
    columns = []
    for name in names:
        for step in 1e-6 * np.eye(PARAMS[name].size).reshape(-1, *PARAMS[name].shape):
            up, down = (network({**PARAMS, name: PARAMS[name] + s}, x, np) for s in (step, -step))
            columns.append((up - down).ravel() / 2e-6)
    return np.stack(columns, axis=1)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_features_and_kernel_match_finite_differences(batch_size):
    J = differences(X)
    features = ntk.empirical_features(network, PARAMS, X, batch_size=batch_size)
    np.testing.assert_allclose(features, J, atol=1e-5)
    kernel = ntk.empirical_kernel(network, PARAMS, X, batch_size=batch_size)
    np.testing.assert_allclose(kernel, J @ J.T, atol=1e-4)
    np.testing.assert_array_equal(kernel, kernel.T)
    cross = ntk.empirical_kernel(network, PARAMS, X, X[:4] + 1, batch_size=batch_size)
    np.testing.assert_allclose(cross, J @ differences(X[:4] + 1).T, atol=1e-4)


@pytest.mark.parametrize(
    "trainable", [{"w": True, "b": True, "v": False}, lambda p: {k: k != "v" for k in p}]
)
def test_frozen_leaves_have_no_columns(trainable):
    J = differences(X, ("b", "w"))
    features = ntk.empirical_features(network, PARAMS, X, trainable=trainable)
    np.testing.assert_allclose(features, J, atol=1e-5)
    kernel = ntk.empirical_kernel(network, PARAMS, X, trainable=trainable)
    np.testing.assert_allclose(kernel, J @ J.T, atol=1e-4)


def test_pytree_inputs_token_ids_and_leaves_that_are_not_floats():
    params = {"table": jnp.ones(3), "count": jnp.array(2), "activation": jnp.square, "none": None}
    x = (jnp.array([2, 0]), jnp.array([1.0, 3.0]))
    apply = lambda p, x: (p["activation"](p["table"][x[0]]) * x[1] * p["count"]).squeeze()
    J = np.array([[0, 0, 4], [12, 0, 0]])
    np.testing.assert_allclose(ntk.empirical_features(apply, params, x), J)
    np.testing.assert_allclose(ntk.empirical_kernel(apply, params, x), J @ J.T)


def test_dtypes(x64):
    np.testing.assert_allclose(
        ntk.empirical_features(network, PARAMS, X), differences(X), atol=1e-8
    )
    half = jax.tree.map(lambda a: jnp.asarray(a, jnp.bfloat16), PARAMS)
    assert ntk.empirical_features(network, half, X.astype(np.float32)).dtype == jnp.float32


def test_under_jit_vmap_and_grad():
    def trace(x):
        return jnp.trace(ntk.empirical_kernel(lambda w, x: x @ w, jnp.ones(3), x, batch_size=3))

    def squares(x):
        return jnp.sum(ntk.empirical_features(lambda w, x: x @ w, jnp.ones(3), x) ** 2)

    stacked = np.stack([X, 2 * X])
    for function in (trace, squares):
        gradients = jax.jit(jax.vmap(jax.grad(function)))(stacked)
        np.testing.assert_allclose(gradients, 2 * stacked, atol=1e-5)


@pytest.mark.parametrize("function", [ntk.empirical_features, ntk.empirical_kernel])
def test_every_product_asks_for_the_highest_precision(function):
    text = jax.jit(lambda p, x: function(network, p, x)).lower(PARAMS, X).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_the_kernel_never_holds_the_whole_jacobian():
    params, x = jnp.ones((100, 200)), jnp.ones((256, 100))
    apply = lambda w, x: jnp.tanh(x @ w).sum(axis=1)
    program = jax.jit(lambda w, x: ntk.empirical_kernel(apply, w, x, batch_size=8))
    used = program.lower(params, x).compile().memory_analysis().temp_size_in_bytes
    assert used < len(x) * params.nbytes / 4


def test_features_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match=r"1,000,000 x 10,000,000.*40,000.0 GB.*jacobian_span"):
        ntk.empirical_features(lambda w, x: x * w[0], jnp.zeros(10**7), jnp.zeros(10**6))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": X[:0]}, "one or more examples"),
        ({"x": X * np.nan}, "NaN"),
        ({"batch_size": 0}, "positive integer"),
        ({"trainable": False}, "no trainable leaf"),
        ({"trainable": {"w": True}}, "shaped like params"),
        ({"apply_fn": lambda p, x: network(p, x).T}, "leading example axis"),
        ({"apply_fn": lambda p, x: (network(p, x), p)}, "one array"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ntk.empirical_features(**{"apply_fn": network, "params": PARAMS, "x": X, **change})
