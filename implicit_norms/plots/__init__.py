"""Figures of sweeps, risks and classifiers. Each function takes and returns matplotlib axes."""

from implicit_norms.plots._boundaries import decision_boundaries
from implicit_norms.plots._curves import curves
from implicit_norms.plots._heatmap import heatmap
from implicit_norms.plots._predicted import predicted
from implicit_norms.plots._risk import bias_variance
from implicit_norms.plots._sensitivity import sensitivity

__all__ = ["bias_variance", "curves", "decision_boundaries", "heatmap", "predicted", "sensitivity"]
