"""Which norm suits a table, by cross-validation, and the model that is kept.

  workflow           `compare`: from a table to a `Task`, with a note for each decision
  cross_validation   the outer folds, and which differences between methods are real
  methods            every method on one fold, each tuned within that fold's training rows
  fitted, saved      the winner as a linear map, and as model.json
  results            `Compared`: what is printed, and the folder that is written

Every method is linear in some features, and most are closed forms of one factorisation. That makes
nested cross-validation of a dozen methods quick, and lets one small file hold any winner. The work
is in NumPy on the CPU, since each fold has another shape, which JAX would compile anew.

A pickled `Compared` names the classes in `results`, `cross_validation`, `saved` and `fitted`, and
`data.tables.columns.Column`. They must stay in those modules.
"""

from implicit_norms.comparison.workflow import compare

__all__ = ["compare"]
