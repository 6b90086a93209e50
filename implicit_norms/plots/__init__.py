"""Figures from the result of a sweep. Each function takes and returns matplotlib axes."""

from implicit_norms.plots._curves import curves
from implicit_norms.plots._predicted import predicted
from implicit_norms.plots._sensitivity import sensitivity

__all__ = ["curves", "predicted", "sensitivity"]
