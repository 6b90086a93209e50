"""Figures of sweeps, risks and classifiers. Each function takes and returns matplotlib axes."""

from implicit_norms.plots.boundaries import decision_boundaries
from implicit_norms.plots.grid_sensitivity import heatmap, sensitivity
from implicit_norms.plots.predictions import predicted
from implicit_norms.plots.risk import bias_variance
from implicit_norms.plots.training_curves import curves

__all__ = ["bias_variance", "curves", "decision_boundaries", "heatmap", "predicted", "sensitivity"]
