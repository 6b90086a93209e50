"""Time `max_margin_solution` beside SciPy's nnls and scikit-learn's LinearSVC, in float64.

Every solver must come within 1e-6 of a reference whose optimality conditions are checked here.
LinearSVC gets the loosest tolerance that does so. Times are medians, without compilation.
"""

import time
import warnings
from collections.abc import Callable

import jax
import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC

from implicit_norms.solutions.max_margin import max_margin_solution

SHAPES = ((300, 1000), (500, 100), (2000, 5000))
ACCURACY = 1e-6
Solver = Callable[[np.ndarray, np.ndarray], np.ndarray]


def ours(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(max_margin_solution(X, y).weights)


def by_nnls(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    Z = X * y[:, None]
    n, d = Z.shape
    if n <= d:  # the square dual problem is much quicker than the least-distance form below
        lower = np.linalg.cholesky(Z @ Z.T)
        duals, _ = nnls(lower.T, solve_triangular(lower, np.ones(n), lower=True), maxiter=50 * n)
        return duals @ Z
    duals, _ = nnls(np.vstack([Z.T, np.ones(n)]), np.eye(d + 1)[-1], maxiter=50 * n)
    return duals @ Z / (1 - duals.sum())


def by_linear_svc(tolerance: float) -> Solver:
    def solve(X: np.ndarray, y: np.ndarray) -> np.ndarray:
        model = LinearSVC(
            C=1e8, loss="hinge", fit_intercept=False, tol=tolerance, max_iter=10**6, random_state=0
        )
        return model.fit(X, y).coef_[0]

    return solve


def certified(X: np.ndarray, y: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The exact solution on the support of `guess`, which must meet the optimality conditions."""
    Z = X * y[:, None]
    support = Z[Z @ guess < 1 + 1e-7]
    duals = np.linalg.solve(support @ support.T, np.ones(len(support)))
    if duals.min() < 0 or np.min(Z @ (duals @ support)) < 1 - 1e-9:
        raise SystemExit("The reference is not optimal.")
    return duals @ support


def timed(solver: Solver, X: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    seconds: list[float] = []
    while sum(seconds) < 3 and len(seconds) < 21:
        start = time.perf_counter()
        weights = solver(X, y)
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds)), weights


def compare(n: int, d: int) -> str:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    y = np.sign(X @ rng.normal(size=d))
    start = time.perf_counter()
    ours(X, y)
    first_call = time.perf_counter() - start
    results = [timed(ours, X, y), timed(by_nnls, X, y)]
    reference = certified(X, y, results[1][1])

    def error(weights: np.ndarray) -> float:
        return float(np.linalg.norm(weights - reference) / np.linalg.norm(reference))

    solvers = (by_linear_svc(10.0**-digits) for digits in range(4, 11))
    adequate = next((s for s in solvers if error(s(X, y)) <= ACCURACY), by_linear_svc(1e-11))
    results.append(timed(adequate, X, y))
    if not all(error(weights) <= ACCURACY for _, weights in results):
        raise SystemExit(f"Unequal accuracy at {n} x {d}: {[error(w) for _, w in results]}")
    cells = " | ".join(f"{seconds * 1e3:.1f} ms ({error(w):.0e})" for seconds, w in results)
    speedup = min(results[1][0], results[2][0]) / results[0][0]
    return f"| {n} x {d} | {cells} | {speedup:.1f}x | {first_call:.1f} s |"


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("| n x d | ours (error) | nnls | LinearSVC | against the faster | our first call |")
    print("|---|---|---|---|---|---|")
    for n, d in SHAPES:
        print(compare(n, d), flush=True)


if __name__ == "__main__":
    main()
