"""The maximum margin in a norm that is not quadratic, and among three or more classes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import precise, safe_divide, safe_norm
from implicit_norms.core.checks import jit_with_checks
from implicit_norms.geometry.norm import Norm
from implicit_norms.solutions.least_norm import is_accurate, least_norm, warn_if_inaccurate
from implicit_norms.solutions.quadratic_margin import MaxMargin, warn_if_unproved
from implicit_norms.solutions.rows import DenseRows, PairwiseRows, Rows, System


def _unit_rows(rows: Array) -> tuple[Array, Array]:
    lengths = lax.stop_gradient(safe_norm(rows, axis=1))
    lengths = jnp.where(lengths == 0, 1, lengths)  # a zero row stays, and refutes every w
    return rows / lengths[:, None], lengths


@jit_with_checks
@precise
def binary_margin(rows: Array, signs: Array, norm: Norm) -> MaxMargin:
    unit, lengths = _unit_rows(rows)
    return _margin(DenseRows(unit * signs[:, None]), lengths, jnp.max(jnp.abs(unit), axis=0), norm)


@jit_with_checks
@precise
def multiclass_margin(rows: Array, one_hot: Array, norm: Norm) -> MaxMargin:
    """With (d, k) weights, and (n, k) duals that are 0 in each example's own class."""
    classes = one_hot.shape[1]
    shifts = jnp.arange(1, classes)[None, :]
    rivals = jax.nn.one_hot(
        (jnp.argmax(one_hot, 1)[:, None] + shifts) % classes, classes, dtype=rows.dtype
    )
    unit, lengths = _unit_rows(rows)
    A = PairwiseRows(unit, (one_hot[:, None, :] - rivals) / 2**0.5)
    sizes = jnp.repeat(jnp.max(jnp.abs(unit), axis=0), classes)
    found = _margin(A, jnp.repeat(lengths * 2**0.5, classes - 1), sizes, norm)
    duals = jnp.sum(found.duals.reshape(len(rows), -1, 1) * rivals, axis=1)
    return found._replace(weights=found.weights.reshape(-1, classes), duals=duals)


def _margin(A: Rows, lengths: Array, sizes: Array, norm: Norm) -> MaxMargin:
    """Row i of A is that of Z over `lengths[i]`, and `sizes` are the largest in its columns."""
    shortest = jnp.min(lengths)
    b = shortest / lengths
    found = least_norm(System(A, b, None), norm)
    solved, refuted = found.found, found.refuted
    accurate = solved & is_accurate(found.gap, norm)
    warn_if_inaccurate(accurate | refuted)
    warn_if_unproved(refuted, A.transposed(found.duals) / jnp.sum(found.duals), sizes)
    mixture, length = found.duals * b, found.value / shortest
    return MaxMargin(
        weights=jnp.where(solved, found.point / shortest, jnp.nan),
        margin=jnp.where(solved, safe_divide(1, length), jnp.where(refuted, 0, jnp.nan)),
        duals=jnp.where(solved, mixture * length * length, jnp.where(refuted, mixture, jnp.nan)),
        gap=jnp.where(solved, found.gap, jnp.nan),
        separable=solved,
        converged=accurate | refuted,
    )
