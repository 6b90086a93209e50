"""Linear algebra that stays accurate in float32, in any units, and under differentiation.

The plain calls of `jax.numpy.linalg` fall short in three ways that matter here. Data often has
repeated or dependent rows, so a rank must be decided. Features come in units that differ by many
decades, so a small value may be real. And the derivative of a factorisation is infinite where two
values are equal, as they are for the identity.

| Module | Gives |
|---|---|
| `rank` | the SVD, and the one rule for which of its directions are real |
| `eigen` | powers, solves and other functions of a matrix, with finite derivatives |
| `iterative` | conjugate gradients, Lanczos, and roots and minima in one variable |
| `secular` | the SVD of a matrix that gains a row, for the full-matrix optimizers |
| `leaves` | sums and lengths over a pytree, without concatenating it |
| `host` | float64 on the CPU, for tables of too many shapes to compile |

A matrix is called graded if its rows or columns differ much in size. The usual method runs first,
and a slower one only if the matrix turns out to be graded.
"""
