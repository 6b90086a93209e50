"""Lets pickles from earlier releases find what has moved since. Skip it, unless you move a module.

A pickle names each class by the module that defined it. One of an estimator with a built optimizer
also names the functions that the optimizer calls. So each module that is gone, and that a pickle
can name, stays importable as another name for the module that took over its contents.

Three other places read old layouts, and each says so: `Node.__setstate__`, `Problem.__setstate__`
and `transforms/stored_fisher.py`.
"""

import importlib
import sys

# Each module, with its earlier names.
FORMER_NAMES = {
    "core.arrays": ["linalg.lanes"],
    "core.flatten": ["operators.flatten"],
    "geometry.low_rank": ["geometry.covariance"],
    "geometry.lp": ["geometry.schatten"],
    "geometry.norm": ["geometry.quadratic"],
    "geometry.preconditioners": ["geometry.matrix_free"],
    "linalg.iterative": ["linalg.krylov"],
    "linalg.rank": ["linalg.svd"],
    "linalg.secular": ["linalg.floats"],
    "losses.base": ["losses.own"],
    "losses.named": ["losses.margin", "losses.softmax", "losses.squared"],
    "models.jacobian": ["models.detached"],
    "models.network": ["operators", "operators.model"],
    "ntk.empirical": ["ntk.measures"],
    "problems.linear": ["problems.linearized"],
    "solutions.interpolants": ["solutions.status"],
    "solutions.least_squares": ["solutions.ridge"],
    "solutions.margins": ["solutions.quadratic_margin"],
    "transforms.preconditioned": ["transforms.line_search", "transforms.steepest"],
    "transforms.projections": ["transforms.constraints"],
    "diagnostics.diagnosis": ["diagnostics.shares"],
}

for _present, _names in FORMER_NAMES.items():
    for _name in _names:
        sys.modules[f"{__package__}.{_name}"] = importlib.import_module(f"{__package__}.{_present}")
