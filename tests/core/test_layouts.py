"""Each framework's layers are read from their inputs to their outputs, as they were built."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_norms as inorm
from implicit_norms.core.layouts import leaf_labels, matrix_views
from tests.frameworks import framework
from tests.oracles import gaussian

KEY, RMS = jax.random.key(0), inorm.operator_norm("rms", "rms")
ATTENTION = {"key": (5, 6), "out": (6, 7), "query": (5, 6), "value": (5, 6)}


def sides(tree, layout="jax"):
    """The inputs and outputs of each matrix. A vector must have one input."""
    views = dict(zip(leaf_labels(tree), matrix_views(tree, layout), strict=True))
    assert all(view.inputs == 1 for view in views.values() if view.is_vector)
    return {name: (view.inputs, view.outputs) for name, view in views.items() if not view.is_vector}


def filled(shapes):
    return jax.tree.map(lambda leaf: gaussian(leaf.size, *leaf.shape), shapes)


def test_flax_linen():
    nn = framework("flax.linen")

    def of(layer, *shape, dtype=float):
        return sides(jax.eval_shape(layer.init, KEY, jnp.zeros(shape, dtype))["params"])

    boxed = nn.with_partitioning(nn.initializers.zeros, (None,) * 3)
    assert of(nn.Dense(3), 2) == {"kernel": (2, 3)}
    assert of(nn.Conv(5, (3, 2)), 1, 4, 4, 2) == {"kernel": (12, 5)}
    assert of(nn.ConvTranspose(5, (3, 2)), 1, 4, 4, 2) == {"kernel": (12, 5)}
    assert of(nn.Embed(11, 4), 2, dtype=int) == {"embedding": (11, 4)}
    assert of(nn.LayerNorm(feature_axes=(1, 2)), 1, 3, 4) == {}
    for options in ({}, {"kernel_init": boxed}):
        layer = nn.MultiHeadDotProductAttention(2, qkv_features=6, out_features=7, **options)
        assert of(layer, 3, 5) == {f"{name}/kernel": own for name, own in ATTENTION.items()}


def test_flax_nnx():
    nnx = framework("flax.nnx")

    def of(kind, *args, **options):
        module = nnx.eval_shape(lambda: kind(*args, **options, rngs=nnx.Rngs(0)))
        state = nnx.state(module, nnx.Param)
        assert sides(state) == sides(nnx.to_pure_dict(state))
        return sides(state)

    assert of(nnx.Linear, 2, 3) == {"kernel": (2, 3)}
    assert of(nnx.Conv, 2, 5, (3, 2)) == of(nnx.ConvTranspose, 2, 5, (3, 2)) == {"kernel": (12, 5)}
    assert of(nnx.Embed, 11, 4) == {"embedding": (11, 4)}
    assert of(nnx.BatchNorm, 4) == {}
    found = of(nnx.MultiHeadAttention, 2, 5, 6, 7)
    assert found == {f"{name}/kernel": own for name, own in ATTENTION.items()}


@pytest.mark.parametrize("layout", ["jax", "torch"])
def test_equinox_in_either_layout(layout):
    eqx = framework("equinox")

    def of(kind, *args, **options):
        return sides(eqx.filter_eval_shape(lambda: kind(*args, **options, key=KEY)), layout)

    assert of(eqx.nn.Linear, 2, 3) == {"weight": (2, 3)}
    for kind in (eqx.nn.Conv2d, eqx.nn.ConvTranspose2d):
        assert of(kind, 2, 5, (3, 2)) == {"weight": (12, 5)}
    assert of(eqx.nn.Embedding, 11, 4) == {"weight": (11, 4)}
    assert of(eqx.nn.GRUCell, 2, 3) == {"weight_ih": (2, 9), "weight_hh": (3, 9)}
    assert sides(eqx.nn.LayerNorm((3, 4)), layout) == {}
    found = of(eqx.nn.MultiheadAttention, 2, 5, output_size=7, qk_size=3, vo_size=3)
    assert sorted(found.values()) == sorted(ATTENTION.values())


def test_a_leaf_keeps_its_layout_in_every_norm():
    eqx = framework("equinox")
    conv = filled(jax.eval_shape(lambda: eqx.nn.Conv1d(2, 5, 3, use_bias=False, key=KEY)))
    query = gaussian(0, 5, 2, 3)
    # What the convolution does to each input of one window.
    window = np.reshape(jax.jit(jax.jacobian(conv))(jnp.zeros((2, 3))), (5, 6)).T
    for tree, layout, A in (
        (conv, "jax", window),
        (conv.weight, "torch", window),
        ({"query": {"kernel": query}}, "jax", query.reshape(5, 6)),
    ):
        spectral = inorm.schatten_norm(np.inf, layout=layout)
        rms = inorm.operator_norm("rms", "rms", layout=layout)
        norms = [spectral, inorm.layerwise_norm(spectral), rms, inorm.layerwise_norm(rms)]
        found = jax.jit(lambda norms, w: [norm.norm(w) for norm in norms])(norms, tree)
        wanted = np.linalg.norm(A, 2) * np.repeat([1, (A.shape[0] / A.shape[1]) ** 0.5], 2)
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_dictionary_names_the_layers_of_a_module():
    eqx = framework("equinox")
    model = eqx.nn.MLP(2, 2, 3, 1, key=KEY)
    assert list(inorm.layer_norms(model, "max_entry").index) == [
        f"layers/{index}/weight" for index in (0, 1)
    ]
    params = eqx.filter(model, eqx.is_array)
    box = inorm.lp_norm(np.inf)
    for norms in (box, jax.tree.map(lambda _: box, model)):
        step = jax.jit(inorm.layerwise_norm(norms, {"layers": [1, 3]}).steepest_direction)(params)
        assert [np.abs(leaf).max() for leaf in jax.tree.leaves(step)] == [1, 1, 3, 3]
