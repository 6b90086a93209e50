"""Families of linear estimators on one set of rows, in float64 on the host.

Folds differ in shape, and these are one SVD each, so NumPy spares a compilation a fold. Each
family returns weights of shape (settings, d, outputs).
"""

import functools

import jax
import numpy as np

from implicit_norms.diagnostics.rank import factorise
from implicit_norms.solutions.max_margin import max_margin_solution

# Penalties and dampings are multiples of the mean eigenvalue, so that units do not matter.
PENALTIES = np.geomspace(1e3, 1e-6, 28)
STEPS = np.unique(np.geomspace(1, 1e6, 31).round())
NORMS = tuple((power, damping) for power in (0.5, 1.0) for damping in (1.0, 0.01))
_MARGIN_DAMPING = 0.01


def pad(array: np.ndarray, *shape: int) -> np.ndarray:
    """Appends zeros, so that folds of different sizes share one compiled program."""
    return np.pad(array, [(0, want - have) for want, have in zip(shape, array.shape, strict=True)])


class Families:
    """For rows X (n, d) and targets Y (n, k). `eps` is the relative rounding of X's entries."""

    def __init__(
        self, X: np.ndarray, Y: np.ndarray, unlabeled: np.ndarray | None, eps: float = 0.0
    ) -> None:
        self.X, self.Y, self._unlabeled, self._eps = X, Y, unlabeled, eps
        self._U, self._s, self._V, self.lost = factorise(X, eps)
        self.rank = len(self._s)

    @functools.cached_property
    def _covariance(self) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvalues over their mean, and eigenvectors, which span the training rows too."""
        s, V = self._s, self._V
        if self._unlabeled is not None:
            _, s, V, _ = factorise(np.vstack([self.X, self._unlabeled]), self._eps)
        return s**2 * len(s) / max(np.sum(s**2), np.finfo(float).tiny), V

    def _whitened(self, power: float, damping: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The SVD of X P^½, with the right vectors mapped back to weights."""
        values, V = self._covariance
        root = (values + damping) ** (-power / 2)
        if self._unlabeled is None:
            return self._U, self._s * root, V * root
        U, s, R, _ = factorise(self._U * self._s @ (self._V.T @ V) * root)
        return U, s, (V * root) @ R

    @functools.cached_property
    def _norms(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return [self._whitened(*norm) for norm in NORMS]

    def _filtered(self, U: np.ndarray, gains: np.ndarray, V: np.ndarray) -> np.ndarray:
        coordinates = gains[:, :, None] * (U.T @ self.Y)
        return np.tensordot(V, coordinates, (1, 1)).transpose(1, 0, 2)

    def _descent(self, U: np.ndarray, s: np.ndarray, V: np.ndarray) -> np.ndarray:
        # The step size is half the inverse of the largest curvature.
        decay = np.log1p(-0.5 * (s / s.max(initial=0)) ** 2)
        return self._filtered(U, -np.expm1(STEPS[:, None] * decay) / s, V)

    def min_norm(self) -> np.ndarray:
        return self._filtered(self._U, 1 / self._s[None], self._V)

    def penalties(self) -> np.ndarray:
        """The values of α in |Xw - y|² + α|w|² that `ridge` tries."""
        return PENALTIES * np.sum(self._s**2) / max(self.rank, 1)

    def ridge(self) -> np.ndarray:
        return self._filtered(self._U, self._s / (self._s**2 + self.penalties()[:, None]), self._V)

    def early_stopping(self) -> np.ndarray:
        return self._descent(self._U, self._s, self._V)

    def covariance_norm(self) -> np.ndarray:
        return np.concatenate([self._filtered(U, 1 / s[None], V) for U, s, V in self._norms])

    def covariance_stopping(self) -> np.ndarray:
        return np.concatenate([self._descent(*factors) for factors in self._norms])

    def project(self, W: np.ndarray) -> np.ndarray:
        return self._V @ (self._V.T @ W)

    def margin(
        self,
        signs: np.ndarray,
        shape: tuple[int, ...],
        *,
        relative: bool = False,
        intercept: bool = False,
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Maximum-margin weights (d, k) and intercepts (k,), or None if a class is inseparable.

        `shape` bounds that of X in every fold, so that all folds share one compiled solver.
        """
        U, s, V = self._whitened(1.0, _MARGIN_DAMPING) if relative else (self._U, self._s, self._V)
        if not len(s):
            return None
        # The constant column is as long as a typical row, which leaves the intercept nearly free.
        size = np.sqrt(np.sum(s**2) / len(U))
        A = np.column_stack([np.full(len(U), float(intercept)), U * s / size])
        # Repeated rows and zero columns change no margin.
        again = np.arange(shape[0]) % len(A)
        A = pad(A[again], shape[0], 1 + min(shape))
        solutions = []
        with jax.enable_x64(True):
            for column in signs[again].T:
                solution = max_margin_solution(A, column)
                if not solution.separable:
                    return None
                solutions.append(np.asarray(solution.weights))
        W = np.stack(solutions, 1)
        return V @ W[1 : 1 + len(s)] / size, W[0]


def class_numbers(outputs: np.ndarray) -> np.ndarray:
    """The class that outputs (..., k) stand for. A single output decides between two."""
    return outputs.argmax(-1) if outputs.shape[-1] > 1 else 1 * (outputs[..., 0] > 0)


def errors(outputs: np.ndarray, Y: np.ndarray, classify: bool) -> np.ndarray:
    """Each example's squared error, or whether it is misclassified; outputs are (..., n, k)."""
    if not classify:
        return np.sum((outputs - Y) ** 2, -1)
    return 1.0 * (class_numbers(outputs) != class_numbers(Y))


def choose(outputs: np.ndarray, Y: np.ndarray, classify: bool) -> int:
    """The setting with the fewest held-out errors; the squared error breaks ties."""
    return int(np.lexsort([errors(outputs, Y, kind).mean(-1) for kind in (False, classify)])[0])
