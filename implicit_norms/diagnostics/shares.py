"""The `norm_profile` of a diagnosis."""

from collections.abc import Iterable, Mapping

import numpy as np

from implicit_norms.diagnostics.inputs import Case
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.preconditioners import NormLike
from implicit_norms.linalg.host import float64_on_cpu, on_cpu, pad, shared_size
from implicit_norms.solutions.profile import Profile, norm_profile


def shares(
    case: Case, basis: np.ndarray, norms: Mapping[str, NormLike] | Iterable[Norm] | None
) -> Profile:
    """For weights that fit. `basis` is an orthonormal one of the rows, centred for an intercept."""
    if isinstance(norms, list | Mapping) and not norms:
        return Profile()
    (W, intercept), (n, d) = case.model, case.X.shape
    # Padding lets diagnoses share their compiled solvers, but a user's norm may have a size.
    width = shared_size(d) if norms is None else d
    w, norms = pad(W, width, W.shape[1]), on_cpu(norms)
    w = w[:, 0] if W.shape[1] == 1 else w
    with float64_on_cpu():
        if not case.classify:
            rows = pad(basis.T, min(shared_size(basis.shape[1]), width), width)
            return norm_profile(w, rows, rows @ w, norms=norms)
        again = np.arange(shared_size(n)) % n
        labels = case.Y[again, 0] if W.shape[1] == 1 else case.Y[again].argmax(1)
        rows = pad(case.X[again], len(again), width)
        shift = intercept.reshape(w.shape[1:]) if case.has_intercept else None
        return norm_profile(w, rows, labels, "logistic", norms, intercept=shift)
