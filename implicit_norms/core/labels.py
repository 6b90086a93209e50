"""Two-valued labels as -1 and +1."""

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import as_float
from implicit_norms.core.checks import is_concrete, namespace, require
from implicit_norms.core.types import ArrayLike, PyTree


def as_signs(y: ArrayLike, name: str = "y", *, among: PyTree = None) -> jax.Array:
    """-1 for the smaller label and +1 for the larger; NaN under a trace if there are more.

    `among` holds the labels of every split, since one split may lack a class.
    """
    y = as_float(y, name)
    xp = namespace(y, among)
    values = xp.asarray(y)
    parts = [xp.ravel(xp.asarray(part)) for part in jax.tree.leaves((y, among))]
    pool = xp.concatenate(parts)
    low, high = pool.min(), pool.max()
    # Each split may follow either convention. Beside -1 alone, 0 is the larger label instead.
    conventional = (low != -1) | (high != 0)
    for part in parts:
        conventional &= xp.all((part == 0) | (part == 1)) | xp.all(xp.abs(part) == 1)
    ok = conventional | ((low < high) & xp.all((pool == low) | (pool == high)))
    found = ""
    if is_concrete(ok) and not ok:
        distinct = np.unique(pool)
        found = f", but there are {len(distinct)}: {distinct[:5].tolist()}"
    require(
        ok,
        f"Classification needs two-valued labels in {name}, such as -1/+1 or 0/1{found}. "
        "Encode one class against the rest, or use the squared loss.",
    )
    positive = xp.where(conventional, values > 0, values == high)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(xp.where(ok, xp.where(positive, 1.0, -1.0), np.nan), y.dtype)
