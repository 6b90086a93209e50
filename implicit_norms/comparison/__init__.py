"""Which norm suits a table, by cross-validation, and the model that is kept."""

from implicit_norms.comparison.workflow import compare

__all__ = ["compare"]
