"""Predict how a preconditioner will generalize, and choose or learn the best one.

On the squared loss, PGD's weights are linear in the targets. So its test error splits into a bias,
from the part of the true weights that it misses, and a variance, from the noise that it fits. Both
have formulas, and which applies depends on what is known:

| Known | Function |
|---|---|
| the rows, and the population | `excess_risk`, which is exact |
| the population, and the number of rows | `asymptotic_risk` |
| only the rows and their targets | `leave_one_out` |

The population is the covariance Σ of the rows, the true weights or a prior T on them, and the
variance of the noise. The risks are differentiable, which `learn_preconditioner` relies on. For
classifiers there are bounds on the error and on the margin.

Everything works under `jit`, `vmap` and `grad`, where bad input gives NaN and leaves the other
entries of a `vmap` right. Derivatives stay finite at repeated eigenvalues. Risk curves,
leave-one-out, the asymptotic risk of matrices that do not commute, and the `best_` functions have
only first derivatives. Numbers of steps have none.
"""

from implicit_norms.theory.asymptotic import asymptotic_risk
from implicit_norms.theory.bounds import (
    exponential_margin_rate,
    margin_bound,
    rademacher_bound,
    squared_hinge_margin_rate,
    vc_bound,
)
from implicit_norms.theory.choosing import (
    best_interpolation,
    bias_optimal_preconditioner,
    interpolated_preconditioner,
    optimal_preconditioner,
    transition_exponent,
    variance_optimal_preconditioner,
)
from implicit_norms.theory.exact import best_stopping_time, excess_risk
from implicit_norms.theory.held_out import leave_one_out
from implicit_norms.theory.learning import Learned, learn_preconditioner
from implicit_norms.theory.population import Optimum, Risk
from implicit_norms.theory.rkhs import RKHSSchedule, rkhs_regression, rkhs_schedule

__all__ = [
    "Learned",
    "Optimum",
    "RKHSSchedule",
    "Risk",
    "asymptotic_risk",
    "best_interpolation",
    "best_stopping_time",
    "bias_optimal_preconditioner",
    "excess_risk",
    "exponential_margin_rate",
    "interpolated_preconditioner",
    "learn_preconditioner",
    "leave_one_out",
    "margin_bound",
    "optimal_preconditioner",
    "rademacher_bound",
    "rkhs_regression",
    "rkhs_schedule",
    "squared_hinge_margin_rate",
    "transition_exponent",
    "variance_optimal_preconditioner",
    "vc_bound",
]
