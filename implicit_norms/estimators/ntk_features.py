"""Features whose inner products are a neural tangent kernel.

This is `ntk.analytic_features` for a pipeline. It keeps NumPy arrays, which pickle, and computes
the kernel in blocks of one size, so that a new number of rows compiles nothing.
"""

import dataclasses
import functools
from typing import Self

import jax
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from implicit_norms import ntk
from implicit_norms.core.arrays import densify
from implicit_norms.core.checks import require, require_count
from implicit_norms.core.compiler import jit
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import ArrayLike
from implicit_norms.estimators.base import PicklesFunctions, TakesSparse
from implicit_norms.linalg.host import float64_on_cpu, inverse_root, pad
from implicit_norms.ntk.analytic import KernelFn

_BLOCK = 128
# Where two rows agree, the ReLU kernel's arc cosine keeps only half of float64's digits.
KERNEL_ROUNDING = float(np.finfo(float).eps) ** 0.5


@functools.cache
def _relu_kernel(depth: int) -> KernelFn:
    # Models that `compare` saved depend on this network: changing it needs a new format version.
    dense = functools.partial(ntk.stax.Dense, 1, 1.0, 1.0)
    hidden = [layer for _ in range(depth) for layer in (dense(), ntk.stax.Relu())]
    return jit(ntk.stax.serial(*hidden, dense())[2], static_argnums=2)


def kernel(
    rows: np.ndarray, anchors: np.ndarray, depth: int = 1, kernel_fn: KernelFn | None = None
) -> np.ndarray:
    """The NTK of `kernel_fn` or of a ReLU network, in square blocks that all share one program.

    For rows (m, d) and anchors (n, d) it has shape (m, n), in float64.
    """
    function = kernel_fn or _relu_kernel(depth)

    def blocks(matrix: np.ndarray) -> list[jax.Array]:
        parts = np.split(matrix, range(_BLOCK, len(matrix), _BLOCK))
        return [jax.device_put(pad(part, _BLOCK, matrix.shape[1])) for part in parts]

    with float64_on_cpu():
        others = blocks(anchors)
        grid = [[np.asarray(function(a, b, "ntk")) for b in others] for a in blocks(rows)]
    return np.block(grid)[: len(rows), : len(anchors)]


@dataclasses.dataclass(repr=False, eq=False)
class NTKFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, PicklesFunctions, TakesSparse):
    """Features on which a linear model behaves as an infinitely wide network.

    They are φ(x) = Θ(x, X) Θ(X, X)^(-1/2), for the network's neural tangent kernel (NTK) Θ.

    φ(x) φ(X)' = Θ(x, X), so a linear model on them is a kernel machine, as with
    `ntk.analytic_features`. The kernel expects standardised columns.

    Args:
        depth: the number of hidden ReLU layers. Weights and biases have unit standard deviations.
        kernel_fn: the kernel of another network, from `ntk.stax.serial`, in place of `depth`.
        n_components: use only this many random training rows as X, which approximates the kernel.
        random_state: chooses those rows.

    Attributes:
        components_: the rows X, one for each feature.
        normalization_: Θ(X, X)^(-1/2).

    Reference: Jacot et al. (2018), Neural Tangent Kernel: Convergence and Generalization in Neural
    Networks. `n_components` follows Williams and Seeger (2001), Using the Nystroem Method to Speed
    Up Kernel Machines.

    >>> from implicit_norms.estimators import NTKFeatures
    >>> features = NTKFeatures().fit_transform([[1.0], [-1.0]])
    >>> (features @ features.T).round(4).tolist()
    [[3.0, 1.3183], [1.3183, 3.0]]
    """

    depth: int = 1
    _: dataclasses.KW_ONLY
    kernel_fn: KernelFn | None = None
    n_components: int | None = None
    random_state: int | np.random.RandomState | None = None

    def _kernel(self, X: np.ndarray) -> np.ndarray:
        return kernel(X, self.components_, require_count(self.depth, "depth", 1), self.kernel_fn)

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Builds the feature map from X, of shape (n, d). y is ignored.

        Returns:
            The estimator itself.
        """
        rows = validate_data(self, densify(X), dtype=float, copy=True)
        if self.n_components is not None:
            count = require_count(self.n_components, "n_components", 1)
            order = check_random_state(self.random_state).permutation(len(rows))
            rows = rows[np.sort(order[:count])]
        self._n_features_out = n = len(rows)
        require_memory(32 * n**2, f"The root of a {n:,} x {n:,} kernel", "Set n_components.")
        self.components_ = rows
        self.normalization_, rank = inverse_root(self._kernel(rows), KERNEL_ROUNDING)
        require(
            self.kernel_fn is not None or rank >= len(np.unique(rows, axis=0)),
            "The kernel cannot tell all these rows apart, so the features cannot fit all targets. "
            "Standardise the columns, if they are not.",
            fatal=False,
        )
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Returns the features of m rows: shape (m, n), for the n rows of `components_`."""
        check_is_fitted(self, "normalization_")
        rows = validate_data(self, densify(X), reset=False, dtype=float)
        return self._kernel(rows) @ self.normalization_
