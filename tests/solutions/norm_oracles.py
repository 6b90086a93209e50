"""Least norms by SciPy in float64, on rows that are written out."""

import numpy as np
from scipy.optimize import linprog, minimize


def pairwise_rows(X, classes, count=3):
    one_hot = np.eye(count)
    pairs = zip(X, one_hot[classes], strict=True)
    return np.array([np.kron(x, own - e) for x, own in pairs for e in one_hot if e @ own == 0])


def by_highs(A, b, p, margin):
    """min Σ τ subject to -τ <= w <= τ, and A w = b or A w >= b."""
    (n, d), bounds = A.shape, np.eye(A.shape[1]) if p == 1 else np.ones((A.shape[1], 1))
    box = np.block([[np.eye(d), -bounds], [-np.eye(d), -bounds]])
    rows, zeros = np.hstack([A, np.zeros((n, bounds.shape[1]))]), np.zeros(2 * d)
    given = {"A_ub": box, "b_ub": zeros, "A_eq": rows, "b_eq": b}
    if margin:
        given = {"A_ub": np.vstack([box, -rows]), "b_ub": np.append(zeros, -b)}
    cost = np.append(np.zeros(d), np.ones(bounds.shape[1]))
    return linprog(cost, **given, bounds=(None, None)).x[:d]


def by_slsqp(objective, A, b, margin, start):
    kind = "ineq" if margin else "eq"
    constraint = {"type": kind, "fun": lambda w: A @ w - b, "jac": lambda w: A}
    options = {"ftol": 1e-15, "maxiter": 2000}
    return minimize(
        objective, start, jac="3-point", method="SLSQP", constraints=constraint, options=options
    ).x


def least_lp(A, b, p, margin=False):
    if p in (1, np.inf):
        return by_highs(A, b, p, margin)
    if p < 1.2 and not margin:  # so near ℓ1, only the dual is smooth enough for SLSQP
        q, Q = p / (p - 1), np.linalg.pinv(A)
        U, c = np.linalg.qr(A.T)[0], Q @ b
        pull = U @ by_slsqp(
            lambda v: np.linalg.norm(U @ v, q), (c @ U)[None], [1], False, c @ U / (c @ c)
        )
        w = np.sign(pull) * np.abs(pull / np.linalg.norm(pull, q)) ** (q - 1)
        return w / np.linalg.norm(pull, q)
    return by_slsqp(lambda w: np.linalg.norm(w, p), A, b, margin, by_highs(A, b, np.inf, margin))


def schatten(W, p):
    return np.linalg.norm(np.linalg.svd(W, compute_uv=False), p)


def least_schatten(A, b, shape, p, margin):
    """The least norm itself, since the weights need not be unique."""
    start = least_lp(A, b, 2, margin)
    if p not in (1, np.inf):
        return schatten(
            by_slsqp(lambda w: schatten(w.reshape(shape), p), A, b, margin, start).reshape(shape), p
        )
    # Cutting planes: every u v' bounds the spectral norm from below, and every U V' the nuclear.
    cuts, w, rows = [], start, np.column_stack([A, np.zeros(len(A))])
    for _ in range(2000):
        U, _, Vt = np.linalg.svd(w.reshape(shape), full_matrices=False)
        cuts.append(np.append(U @ Vt if p == 1 else np.outer(U[:, 0], Vt[0]), -1))
        given = {"A_ub": cuts, "b_ub": np.zeros(len(cuts)), "A_eq": rows, "b_eq": b}
        if margin:
            given = {"A_ub": np.vstack([cuts, -rows]), "b_ub": np.append(np.zeros(len(cuts)), -b)}
        limit = schatten(start.reshape(shape), p)
        *entries, bound = linprog(np.eye(len(w) + 1)[-1], **given, bounds=(-limit, limit)).x
        w = np.array(entries)
        if schatten(w.reshape(shape), p) < (1 + 1e-4) * bound:
            return bound
    raise AssertionError("The cutting planes did not converge.")
