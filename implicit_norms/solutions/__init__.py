"""Where optimizers end up, computed without running them.

Each answer is the least of some norm under linear constraints: X w = y for regression, and margins
of at least 1 for classification. The norm decides how it is found:

| Norm | Regression | Classification |
|---|---|---|
| quadratic | a closed form, in `least_squares` | `solvers.least_distance`, for two classes |
| any other | `solvers.least_norm` | `solvers.least_norm` |
| a potential | `solvers.bregman` | none |

The public functions, in `least_squares` and `max_margin`, check and flatten their arguments.
`interpolants` and `margins` put the problem in the form that a solver takes, and the answer back in
the user's terms. `profile` scores given weights against these optima, and `equivalent` goes the
other way: from weights to a norm in which they are optimal.

All of it runs under `jit`, `vmap` and `grad`. Derivatives come from the conditions that hold at the
optimum, never from a solver's iterations.
"""
