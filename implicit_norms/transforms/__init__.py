"""Optax gradient transformations, each of which descends in a norm or keeps to a set.

They are plain Optax optimizers, with `init` and `update`, so they chain and wrap with Optax's own
and run in any loop. Each is a factory that checks its arguments, defines those two functions, and
passes them to `base.transformation`.

| Module | Holds |
|---|---|
| `base` | what they share, and how one describes itself to a sweep. Start here |
| `preconditioned` | descent in a fixed norm: plain, normalised, steepest, with a line search |
| `accelerated`, `mirror` | Nesterov's acceleration, and mirror descent |
| `second_order` | Newton's method, and full-matrix Adagrad and Adam |
| `natural_gradient` | descent preconditioned by a network's Fisher matrix |
| `shampoo`, `factors` | Shampoo and SOAP, and the Kronecker factors that both keep |
| `projections`, `switching` | wrappers for any optimizer |
| `conventions` | what some of Optax's own optimizers need of a training loop |
| `stored_fisher` | the layout of one stored state; skip it |

A state is a named tuple of arrays, whose class and field names are in users' checkpoints.
Hyperparameters may be traced, which lets a sweep run a whole grid as one program.
"""
