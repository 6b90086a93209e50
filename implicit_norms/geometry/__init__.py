"""Norms, and the sets and potentials that go with them.

An optimizer chooses a norm. Preconditioned descent, w <- w - η P g, is steepest descent in the norm
sqrt(w'P⁻¹w), and ends at the solution that is least in it. Sign descent does the like for ℓ∞. So
one object, a `Norm`, describes the step, the exact solution and the ball, and every later layer
takes that same object.

| Module | Holds |
|---|---|
| `norm` | the interfaces: `Norm`, and `Preconditioner` for a quadratic one. Start here |
| `preconditioners` | the scalar, diagonal, dense and matrix-free forms, and `as_norm` |
| `low_rank` | the form that scales to a large d, and `inverse_covariance` |
| `kronecker` | the product of two forms, one for each side of a matrix |
| `lp` | the ℓp norms of entries and of singular values |
| `layerwise` | operator norms, and any other that is the largest over a network's layers |
| `layer_table` | `layer_norms`, the size of each layer |
| `potentials` | what mirror descent has in place of a norm |
| `bases` | a basis of span(P X'), in which PGD is plain gradient descent |
| `sets`, `jacobian_span` | spans and balls, which parameters are projected onto |

All are pytrees, and act on a vector, a (d, k) matrix or a pytree of parameters.
"""
