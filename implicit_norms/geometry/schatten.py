"""The Schatten norms: ℓp norms of the singular values."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from implicit_norms.core.flatten import cast_like, gathered, sharded_like
from implicit_norms.core.types import Params, PyTree, ScalarLike, Updates
from implicit_norms.geometry.lp import LpNorm
from implicit_norms.geometry.norm import Norm, as_arrays
from implicit_norms.geometry.quadratic import Preconditioner
from implicit_norms.linalg.leaves import in_common_type
from implicit_norms.linalg.rank import gradient_floor
from implicit_norms.linalg.singular_maps import SingularMap, map_singular_values
from implicit_norms.linalg.svd import singular_values

_NAMES = {1: "nuclear", 2: "frobenius", math.inf: "spectral"}


def _matrices(tree: PyTree) -> list[Array]:
    leaves = gathered(jax.tree.leaves(in_common_type(tree)))
    return [leaf.reshape(-1, leaf.shape[-1] if leaf.ndim > 1 else 1) for leaf in leaves]


def _mapped(function: SingularMap, tree: PyTree, extra: ScalarLike) -> PyTree:
    (leaves, structure), matrices = jax.tree.flatten(tree), _matrices(tree)
    results = map_singular_values(function, matrices, jnp.asarray(extra, matrices[0].dtype))
    pairs = zip(results, leaves, strict=True)
    shaped = [sharded_like(result.reshape(jnp.shape(leaf)), leaf) for result, leaf in pairs]
    return cast_like(jax.tree.unflatten(structure, shaped), tree)


class SchattenNorm(Norm):
    """What `schatten_norm` returns."""

    euclidean_projection: ClassVar[bool] = True

    def __init__(self, p: float) -> None:
        self.of_values = LpNorm(p)

    def __repr__(self) -> str:
        return f"schatten_norm({self.p:g})"

    @property
    def p(self) -> float:
        return self.of_values.p

    @property
    def name(self) -> str:
        return _NAMES.get(self.p, f"schatten{self.p:g}")

    @property
    def smooth(self) -> bool:
        return self.of_values.smooth

    def quadratic_form(self) -> Preconditioner | None:
        return self.of_values.quadratic_form()

    def norm(self, w: Params) -> Array:
        return self.of_values.norm(list(map(singular_values, _matrices(as_arrays(w)))))

    def dual_norm(self, g: Updates) -> Array:
        return self.of_values.dual_norm(list(map(singular_values, _matrices(as_arrays(g)))))

    def steepest_direction(self, g: Updates) -> Updates:
        def direction(values: list[Array], _: Array) -> list[Array]:
            # The spectral norm would give a full step to a value that is only rounding.
            real = [jnp.where(s < gradient_floor(jnp.max(s)), 0, s) for s in values]
            return self.of_values.steepest_direction(real)

        return _mapped(direction, as_arrays(g), 0.0)

    def project_to_ball(self, w: Params, radius: ScalarLike = 1.0) -> Params:
        """The nearest point in the Frobenius distance."""
        w = as_arrays(w)
        inside = self.norm(w) <= radius  # such a point is not even rounded
        projected = _mapped(self.of_values.project_to_ball, w, radius)
        return jax.tree.map(lambda old, new: jnp.where(inside, old, new), w, projected)


def schatten_norm(p: float) -> Norm:
    """The ℓp norm of a matrix's singular values: nuclear for 1, Frobenius for 2, spectral for inf.

    For G = U diag(s) V', the steepest direction is U diag(u) V', with u that of s in ℓp. In the
    spectral norm it is U V' over the nonzero singular values, the step that Muon approximates.

    A pytree counts as the block-diagonal matrix of its leaves. A vector is one column, and a leaf
    with more axes keeps its last one for the columns.

    Returns:
        A `Norm`, to pass wherever there is an argument `norm`.

    >>> import math, implicit_norms as inorm
    >>> G = [[3.0, 0.0], [0.0, -4.0]]
    >>> [float(inorm.schatten_norm(p).norm(G)) for p in (1, 2, math.inf)]
    [7.0, 5.0, 4.0]
    >>> inorm.schatten_norm(math.inf).steepest_direction(G).diagonal().tolist()
    [1.0, -1.0]
    """
    return SchattenNorm(p)
