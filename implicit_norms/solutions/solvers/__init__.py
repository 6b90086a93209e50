"""The iterative solvers for a least norm under linear constraints.

They take scaled arrays, check nothing, and are written as `lax` loops over fixed shapes, so that
they run inside a user's `jit` or a sweep. That is why no outside solver is used.

| Module | Minimises | Method |
|---|---|---|
| `least_distance` | ℓ2, for margins | block pivoting, or else `active_set` |
| `linear_programs` | ℓ1 and ℓ∞ | interior points |
| `smooth_norms` | any other ℓp | Newton's |
| `splitting` | any norm that can project onto its ball | ADMM |
| `bregman` | a potential's divergence | Newton's, on the dual |

`least_norm` is the way in to the middle three: it runs the one that the norm names, and adds
derivatives. They share `rows`, which holds the constraints and solves their Newton systems, and
`certificates`, which bounds the optimum from both sides and decides when to stop.

Throughout, A is the matrix of constraints, b their bounds, w the unknowns and ν the duals.
"""
