"""Time the ℓ1 and ℓ∞ solvers beside the faster of HiGHS's two methods, in float64.

HiGHS gets its matrices ready made, formulations with one row an example, and no presolve, which
only costs time on dense rows. The optimal values must agree to 1e-6. Times leave out compilation.
"""

import functools
import math
import time

import jax
import numpy as np
import scipy.sparse
from scipy.optimize import linprog
from timing import timed

import implicit_norms as inorm

SHAPES = ((100, 2000), (300, 1000))
METHODS = ("highs-ds", "highs-ipm")
ACCURACY = 1e-6


def ours(X: np.ndarray, y: np.ndarray, p: float, margin: bool) -> float:
    norm = inorm.lp_norm(p)
    if margin:
        return 1 / float(inorm.max_margin_solution(X, y, norm=norm).margin)
    return float(inorm.min_norm_solution(X, y, norm=norm, full_output=True)[1].value)


def linear_program(X: np.ndarray, y: np.ndarray, p: float, margin: bool) -> dict[str, object]:
    """ℓ1 splits w into two signs. ℓ∞ maximises t with A u = t b in the unit box: no extra rows."""
    n, d = X.shape
    A, b = (X * y[:, None], np.ones(n)) if margin else (X, y)
    if p == 1:
        program: dict[str, object] = {"c": np.ones(2 * d), "bounds": (0, None)}
        A = np.hstack([A, -A])
    else:
        program = {"c": -np.eye(1, d + 1, d)[0], "bounds": [(-1, 1)] * d + [(0, None)]}
        A, b = np.column_stack([A, -b]), np.zeros(n)
    A = scipy.sparse.csc_array(A)
    return program | ({"A_ub": -A, "b_ub": -b} if margin else {"A_eq": A, "b_eq": b})


def highs(program: dict[str, object], method: str) -> float:
    value = linprog(**program, method=method, options={"presolve": False}).fun
    return value if value > 0 else -1 / value


def compare(n: int, d: int, p: float, margin: bool) -> str:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    y = X @ rng.normal(size=d)
    y = np.sign(y) if margin else y
    start = time.perf_counter()
    ours(X, y, p, margin)
    first_call = time.perf_counter() - start
    seconds, value = timed(functools.partial(ours, X, y, p, margin))
    program = linear_program(X, y, p, margin)
    peers = [(*timed(functools.partial(highs, program, method)), method) for method in METHODS]
    peer_seconds, expected, method = min(peers)
    if not abs(value - expected) <= ACCURACY * expected:
        raise SystemExit(f"The optima differ at {n} x {d}: {value} and {expected}.")
    problem = f"{'ℓ1' if p == 1 else 'ℓ∞'} {'margin' if margin else 'interpolant'}"
    times = f"{seconds * 1e3:.0f} ms | {peer_seconds * 1e3:.0f} ms ({method})"
    return (
        f"| {n} x {d} | {problem} | {times} | {peer_seconds / seconds:.1f}x | {first_call:.1f} s |"
    )


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print("| n x d | problem | ours | faster HiGHS method | speed-up | our first call |")
    print("|---|---|---|---|---|---|")
    for n, d in SHAPES:
        for margin in (False, True):
            for p in (1, math.inf):
                print(compare(n, d, p, margin), flush=True)


if __name__ == "__main__":
    main()
