"""The maximum margin in a norm that is not quadratic, and among three or more classes."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import precise, safe_divide, safe_norm
from implicit_norms.core.checks import jit_with_checks
from implicit_norms.geometry.norm import Norm
from implicit_norms.solutions.class_intercepts import Intercepts
from implicit_norms.solutions.least_norm import is_accurate, least_norm, warn_if_inaccurate
from implicit_norms.solutions.quadratic_margin import MaxMargin, warn_if_unproved
from implicit_norms.solutions.rows import DenseRows, PairwiseRows, Rows, System


def _unit_rows(rows: Array, intercept: bool) -> tuple[Array, Array, Array]:
    """The rows, less a centre and over their lengths; those lengths; and that centre."""
    centre = lax.stop_gradient(intercept * jnp.mean(rows, axis=0))
    rows = rows - centre[None, :] if intercept else rows
    lengths = lax.stop_gradient(safe_norm(rows, axis=1))
    if intercept:  # then a row at the centre is as easy to classify as any other
        lengths = jnp.maximum(lengths, jnp.median(lengths))
    lengths = jnp.where(lengths == 0, 1, lengths)  # a zero row stays, and refutes every w
    return rows / lengths[:, None], lengths, centre


@functools.partial(jit_with_checks, static_argnums=3)
@precise
def binary_margin(rows: Array, signs: Array, norm: Norm, intercept: bool = False) -> MaxMargin:
    unit, lengths, centre = _unit_rows(rows, intercept)
    own = (signs > 0).astype(jnp.int32)
    pairs = (own, 1 - own, 2) if intercept else None
    sizes = jnp.max(jnp.abs(unit), axis=0)
    found = _margin(DenseRows(unit * signs[:, None]), lengths, sizes, norm, pairs)
    if not intercept:
        return found
    return found._replace(intercept=jnp.diff(found.intercept)[0] - centre @ _solved(found))


@functools.partial(jit_with_checks, static_argnums=3)
@precise
def multiclass_margin(
    rows: Array, one_hot: Array, norm: Norm, intercept: bool = False
) -> MaxMargin:
    """With (d, k) weights, and (n, k) duals that are 0 in each example's own class."""
    classes, own = one_hot.shape[1], jnp.argmax(one_hot, 1)
    others = (own[:, None] + jnp.arange(1, classes)[None, :]) % classes
    rivals = jax.nn.one_hot(others, classes, dtype=rows.dtype)
    unit, lengths, centre = _unit_rows(rows, intercept)
    A = PairwiseRows(unit, (one_hot[:, None, :] - rivals) / 2**0.5)
    sizes = jnp.repeat(jnp.max(jnp.abs(unit), axis=0), classes)
    pairs = (jnp.repeat(own, classes - 1), others.ravel(), classes) if intercept else None
    found = _margin(A, jnp.repeat(lengths * 2**0.5, classes - 1), sizes, norm, pairs)
    duals = jnp.sum(found.duals.reshape(len(rows), -1, 1) * rivals, axis=1)
    found = found._replace(weights=found.weights.reshape(-1, classes), duals=duals)
    if not intercept:
        return found
    return found._replace(intercept=found.intercept - centre @ _solved(found))


def _solved(found: MaxMargin) -> Array:
    return jnp.where(found.separable, found.weights, 0)


def _margin(
    A: Rows, lengths: Array, sizes: Array, norm: Norm, pairs: tuple[Array, Array, int] | None
) -> MaxMargin:
    """Row i of A is that of Z over `lengths[i]`, and `sizes` are the largest in its columns.

    For intercepts, `pairs` has each row's own class, its rival, and the number of classes.
    """
    shortest = jnp.min(lengths)
    b = shortest / lengths
    if pairs is not None:
        A.intercepts = Intercepts(*pairs, b)
    found = least_norm(System(A, b, None), norm)
    solved, refuted = found.found, found.refuted
    accurate = solved & is_accurate(found.gap, norm)
    warn_if_inaccurate(accurate | refuted)
    warn_if_unproved(refuted, A.transposed(found.duals) / jnp.sum(found.duals), sizes)
    mixture, length = found.duals * b, found.value / shortest
    result = MaxMargin(
        weights=jnp.where(solved, found.point / shortest, jnp.nan),
        margin=jnp.where(solved, safe_divide(1, length), jnp.where(refuted, 0, jnp.nan)),
        duals=jnp.where(solved, mixture * length * length, jnp.where(refuted, mixture, jnp.nan)),
        gap=jnp.where(solved, found.gap, jnp.nan),
        separable=solved,
        converged=accurate | refuted,
    )
    if A.intercepts is None:
        return result
    intercepts = A.intercepts.best(A.times(found.point))
    return result._replace(intercept=jnp.where(solved, intercepts, jnp.nan))
