from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from implicit_norms.tracing.programs import Program
from implicit_norms.tracing.staging import evaluate, summarise, trace
from implicit_norms.tracing.unbatching import without_batched_factorisations


def definite(*shape):
    roots = np.random.default_rng(0).normal(size=(*shape, shape[-1]))
    return (roots @ roots.mT / shape[-1] + np.eye(shape[-1])).astype(np.float32)


def in_control_flow(A):
    invert = lambda A: jax.lax.cond(A.sum() > 0, jnp.linalg.inv, jnp.zeros_like, A)
    return jax.lax.fori_loop(0, 3, lambda _, A: invert(A), A)


@pytest.mark.parametrize(
    "function, oracle",
    [
        (jnp.linalg.cholesky, np.linalg.cholesky),
        (jnp.linalg.eigvalsh, np.linalg.eigvalsh),
        (jnp.linalg.pinv, np.linalg.inv),
        (lambda A: jnp.matmul(*jnp.linalg.qr(A)), lambda A: A),
        (in_control_flow, np.linalg.inv),
    ],
)
def test_the_values_stay_and_no_batch_is_left(function, oracle):
    A = definite(2, 3, 4)
    closed = trace(function, A)
    rewritten = without_batched_factorisations(closed.jaxpr)
    assert summarise(closed.jaxpr).batched_factorisation
    assert not summarise(rewritten).batched_factorisation
    (found,) = jax.jit(lambda A: evaluate(rewritten, *closed.constants, A))(A)
    np.testing.assert_allclose(found, oracle(np.float64(A)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.timeout(120, method="thread")
def test_independent_factorisations_in_one_program_finish():
    A, device = definite(8, 150), jax.devices("cpu")[0]
    factorise = lambda A: [jnp.linalg.cholesky(k * A) for k in range(1, 9)]
    with ThreadPoolExecutor(3) as pool:
        program = Program(factorise, (A,), device, pool)
        for found in pool.map(lambda _: program(A), range(30)):
            np.testing.assert_allclose(found[3], 2 * np.linalg.cholesky(np.float64(A)), atol=1e-5)
