"""The size of each weight matrix of a network, in several norms.

`measured_layers` is plain JAX, so a metric calls it at every recorded step. `layer_norms` puts the
same numbers in a table. The measures that have a name share one factorisation of each matrix.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from implicit_norms.core.arrays import safe_divide, safe_norm
from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.flatten import as_arrays, gathered
from implicit_norms.core.layouts import Layout, leaf_labels, matrix_views
from implicit_norms.core.types import Params
from implicit_norms.geometry.layerwise import in_layout, layers_in
from implicit_norms.geometry.norm import Norm
from implicit_norms.linalg.leaves import in_common_type
from implicit_norms.linalg.rank import singular_values
from implicit_norms.models.network import settings_of, without_settings

if TYPE_CHECKING:
    import pandas

Measure: TypeAlias = str | Norm
MeasuresLike: TypeAlias = Measure | Iterable[Measure] | Mapping[str, Measure] | None

# Functions of a matrix, and of a function that gives its singular values.
MEASURES: dict[str, Callable[[Array, Callable[[], Array]], Array]] = {
    "spectral": lambda W, values: jnp.max(values()),
    "frobenius": lambda W, values: safe_norm(W),
    "nuclear": lambda W, values: jnp.sum(values()),
    "max_entry": lambda W, values: jnp.max(jnp.abs(W)),
    "stable_rank": lambda W, values: safe_divide(safe_norm(W), jnp.max(values())) ** 2,
}


def named_measures(norms: MeasuresLike) -> dict[str, Measure]:
    """The argument `norms`, checked and by name."""
    if isinstance(norms, Mapping):
        pairs = list(norms.items())
    else:
        given = MEASURES if norms is None else norms
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        pairs = [(each.name if isinstance(each, Norm) else each, each) for each in listed]
    for _, measure in pairs:
        if isinstance(measure, str):
            require_choice(measure, MEASURES, "norm")
        elif not isinstance(measure, Norm):
            raise TypeError(f"norms takes inorm.Norms, and {list(MEASURES)}, not {measure!r}.")
    require(
        len(dict(pairs)) == len(pairs) > 0,
        "norms needs at least one norm, and a different name for each. To name them yourself, "
        "pass a dictionary.",
    )
    return {str(name): measure for name, measure in pairs}


def measured_layers(
    params: Params, measures: Iterable[Measure], layout: str
) -> tuple[tuple[str, ...], Array]:
    """The label of each matrix, and the values, of shape (matrices, measures)."""
    # Under the default layout, a norm keeps its own.
    columns = [
        layers_in(each if layout == "jax" else in_layout(each, layout), params)
        if isinstance(each, Norm)
        else each
        for each in measures
    ]
    leaves, rows = jax.tree.leaves(params), {}
    views = matrix_views(params, layout)
    for index, label in enumerate(leaf_labels(params)):
        if views[index].is_vector or not np.size(leaves[index]):
            continue
        leaf = in_common_type(leaves[index])
        matrix = views[index].matrix(gathered(leaf))
        values = functools.cache(functools.partial(singular_values, matrix))
        rows[label] = [
            MEASURES[each](matrix, values) if isinstance(each, str) else each[index].length(leaf)
            for each in columns
        ]
    require(
        bool(rows),
        "layer_norms measures weight matrices, and these parameters hold only vectors. For the "
        "norm of a vector w, call inorm.lp_norm(p).norm(w).",
    )
    return tuple(rows), jnp.array(list(rows.values()))


def layer_norms(
    params: Params, norms: MeasuresLike = None, *, layout: Layout = "jax"
) -> "pandas.DataFrame":
    """A table of the norms of each weight matrix. Biases, scales and other vectors are left out.

    For singular values s, `spectral` is max(s), `frobenius` is sqrt(Σ s²), `nuclear` is Σ s and
    `stable_rank` is Σ s² / max(s)², or 0 for zeros. `max_entry` is the largest absolute entry.

    Args:
        params: a pytree of arrays, whose leaves are read as in `operator_norm`.
        norms: some of those names or `Norm`s, as one, a list or a dictionary that names them. By
            default all five.
        layout: `jax` for leaves shaped (..., inputs, outputs), or `torch` for (outputs, inputs,
            ...). `torch` holds for the Schatten and operator norms in `norms` too.

    Returns:
        A `DataFrame` with a column for each norm. Its index, `layer`, holds each matrix's path.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> params = {"dense": {"kernel": jnp.diag(jnp.array([3.0, -4.0])), "bias": jnp.ones(2)}}
    >>> inorm.layer_norms(params).loc["dense/kernel"].round(4).tolist()
    [4.0, 5.0, 7.0, 4.0, 1.5625]
    """
    import pandas

    measures = named_measures(norms)
    params = as_arrays(without_settings(params, settings_of(params)), "params")
    labels, values = measured_layers(params, measures.values(), layout)
    return pandas.DataFrame(np.array(values), pandas.Index(labels, name="layer"), list(measures))
