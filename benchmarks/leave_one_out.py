"""Time `theory.leave_one_out` beside scikit-learn's RidgeCV, on 50 penalties in float64.

Both fit an intercept, and both must give the same errors. RidgeCV also forms the best weights,
which is one product with a vector. Times are medians, once compiled.
"""

import time

import jax
import numpy as np
from sklearn.linear_model import RidgeCV
from timing import timed

from implicit_norms import theory

SHAPES = ((1000, 5000), (5000, 500))
RIDGES = np.geomspace(1e-4, 1e2, 50)


def compare(n: int, d: int) -> str:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    y = X @ rng.normal(size=d) / d**0.5 + rng.normal(size=n)

    def ours() -> np.ndarray:
        return np.asarray(theory.leave_one_out(X, y, ridge=RIDGES, intercept=True).risk)

    def theirs() -> np.ndarray:
        return RidgeCV(n * RIDGES, store_cv_results=True).fit(X, y).cv_results_.mean(0)

    start = time.perf_counter()
    ours()
    first_call = time.perf_counter() - start
    (own, risk), (peer, expected) = timed(ours, 3), timed(theirs, 3)
    if not (error := np.max(np.abs(risk / expected - 1))) < 1e-8:
        raise SystemExit(f"The errors differ by {error:.0e} at {n} x {d}.")
    cells = f"{own * 1e3:.0f} ms | {peer * 1e3:.0f} ms | {peer / own:.1f}x"
    return f"| {n} x {d} | {cells} | {error:.0e} | {first_call:.1f} s |"


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print("| n x d | ours | RidgeCV | ratio | difference | our first call |")
    print("|---|---|---|---|---|---|")
    for n, d in SHAPES:
        print(compare(n, d), flush=True)


if __name__ == "__main__":
    main()
