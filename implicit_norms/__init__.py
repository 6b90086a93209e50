"""See, choose and predict the norm that an optimizer minimises.

In these docstrings X has n rows (examples) and d columns (features), w is the weights, w0 their
starting value, g the gradient and η the step size. P is a preconditioner, and PGD is preconditioned
gradient descent, w <- w - η P g. A prime transposes, and ⁺ is the pseudo-inverse. "Under a trace"
means inside jit, vmap or another JAX transformation, where a bad value cannot raise an error.

Two papers are cited by their authors alone: Vaswani et al. (2020), To Each Optimizer a Norm, To
Each Norm its Generalization; and the slides of Amari et al. (2021), When Does Preconditioning Help
or Hurt Generalization?
"""

import importlib
from types import ModuleType

from implicit_norms import ntk, old_pickles, theory  # noqa: F401  (old_pickles acts on import)
from implicit_norms.core.checks import PrecisionWarning
from implicit_norms.data.tables import read_table
from implicit_norms.diagnostics.diagnosis import diagnose
from implicit_norms.diagnostics.networks.profile import network_profile
from implicit_norms.geometry import potentials
from implicit_norms.geometry.jacobian_span import jacobian_span
from implicit_norms.geometry.kronecker import Kronecker
from implicit_norms.geometry.layer_table import layer_norms
from implicit_norms.geometry.layerwise import layerwise_norm, operator_norm
from implicit_norms.geometry.low_rank import LowRank, inverse_covariance
from implicit_norms.geometry.lp import lp_norm, schatten_norm
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.preconditioners import (
    Dense,
    Diagonal,
    MatrixFree,
    as_preconditioner,
)
from implicit_norms.geometry.sets import Ball, Span, data_span, norm_ball
from implicit_norms.losses.base import Loss
from implicit_norms.problems import synthetic, teachers
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.problems.model import ModelProblem
from implicit_norms.solutions.equivalent import equivalent_preconditioner, margin_preconditioner
from implicit_norms.solutions.least_squares import (
    min_norm_solution,
    pgd_flow,
    pgd_iterate,
    ridge_solution,
)
from implicit_norms.solutions.max_margin import max_margin_solution
from implicit_norms.solutions.profile import norm_profile
from implicit_norms.sweeps.search import halving, sample_trials
from implicit_norms.sweeps.selection import restore, select_best
from implicit_norms.sweeps.store.files import load_results, save_results
from implicit_norms.sweeps.sweep import sweep
from implicit_norms.training import metrics
from implicit_norms.training.schedule import batch_indices
from implicit_norms.training.single import train
from implicit_norms.transforms.accelerated import accelerated_pgd
from implicit_norms.transforms.mirror import mirror_descent
from implicit_norms.transforms.natural_gradient import natural_gradient
from implicit_norms.transforms.preconditioned import (
    armijo_pgd,
    normalized_pgd,
    pgd,
    scale_by_preconditioner,
    steepest_descent,
)
from implicit_norms.transforms.projections import project_to_span, projected, projected_pgd
from implicit_norms.transforms.second_order import full_matrix_adagrad, full_matrix_adam, newton
from implicit_norms.transforms.shampoo import scale_by_shampoo, scale_by_soap, shampoo, soap
from implicit_norms.transforms.switching import switch, switch_to_gd

__all__ = [
    "Ball",
    "Dense",
    "Diagonal",
    "Kronecker",
    "LinearProblem",
    "Loss",
    "LowRank",
    "MatrixFree",
    "ModelProblem",
    "Norm",
    "PrecisionWarning",
    "Preconditioner",
    "Span",
    "accelerated_pgd",
    "armijo_pgd",
    "as_preconditioner",
    "batch_indices",
    "data_span",
    "diagnose",
    "equivalent_preconditioner",
    "full_matrix_adagrad",
    "full_matrix_adam",
    "halving",
    "inverse_covariance",
    "jacobian_span",
    "layer_norms",
    "layerwise_norm",
    "load_results",
    "lp_norm",
    "margin_preconditioner",
    "max_margin_solution",
    "metrics",
    "min_norm_solution",
    "mirror_descent",
    "natural_gradient",
    "network_profile",
    "newton",
    "norm_ball",
    "norm_profile",
    "normalized_pgd",
    "ntk",
    "operator_norm",
    "pgd",
    "pgd_flow",
    "pgd_iterate",
    "potentials",
    "project_to_span",
    "projected",
    "projected_pgd",
    "read_table",
    "restore",
    "ridge_solution",
    "sample_trials",
    "save_results",
    "scale_by_preconditioner",
    "scale_by_shampoo",
    "scale_by_soap",
    "schatten_norm",
    "select_best",
    "shampoo",
    "soap",
    "steepest_descent",
    "sweep",
    "switch",
    "switch_to_gd",
    "synthetic",
    "teachers",
    "theory",
    "train",
]

# These bring in matplotlib, pandas or scikit-learn, so they are loaded on first use.
_LAZY_MODULES = ("comparison", "estimators", "experiments", "plots")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
