import jax
import numpy as np
import pytest

from implicit_norms.operators.random_bits import with_fused_draws

SHAPE = (3, 21_847)


def both_ways(function, *args):
    """JAX's own result, the rewritten program's, and how many of JAX's draws that has left."""
    closed = jax.make_jaxpr(function)(*args)
    fused = with_fused_draws(closed.jaxpr)
    (ours,) = jax.jit(lambda *x: jax.core.eval_jaxpr(fused, closed.consts, *x))(*args)
    return function(*args), ours, str(fused).count("random_bits")


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_the_bits_are_jaxs_for_a_batch_of_keys(dtype, x64):
    keys = jax.random.wrap_key_data(np.array([[0, 0], [2**32 - 1, 2**32 - 2], [7, 1]], np.uint32))
    theirs, ours, left = both_ways(jax.vmap(lambda key: jax.random.bits(key, SHAPE, dtype)), keys)
    assert left == 0 and ours.dtype == dtype
    np.testing.assert_array_equal(ours, theirs)


def test_only_large_draws_are_rewritten_however_deep_in_jit():
    def data(key):
        return jax.jit(jax.random.uniform, static_argnums=1)(key, SHAPE) + jax.random.bits(key)

    theirs, ours, left = both_ways(jax.jit(data), jax.random.key(0))
    assert left == 1
    np.testing.assert_array_equal(ours, theirs)
    theirs, ours, left = both_ways(
        lambda key: jax.random.uniform(key, SHAPE), jax.random.PRNGKey(3)
    )
    assert left == 0
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("impl, partitionable", [("threefry2x32", False), ("rbg", True)])
def test_other_streams_are_left_alone(impl, partitionable):
    with jax.threefry_partitionable(partitionable):
        key = jax.random.key(0, impl=impl)
        theirs, ours, left = both_ways(lambda key: jax.random.bits(key, SHAPE), key)
    assert left == 1
    np.testing.assert_array_equal(ours, theirs)
