"""See, choose and predict the norm that an optimizer minimises."""

from implicit_norms.geometry.covariance import inverse_covariance
from implicit_norms.geometry.low_rank import LowRank
from implicit_norms.geometry.matrix_free import MatrixFree
from implicit_norms.geometry.preconditioners import (
    Dense,
    Diagonal,
    Preconditioner,
    as_preconditioner,
)
from implicit_norms.geometry.sets import Ball, Span, data_span, norm_ball
from implicit_norms.operators.checks import PrecisionWarning
from implicit_norms.solutions.least_squares import min_norm_solution, pgd_flow, pgd_iterate
