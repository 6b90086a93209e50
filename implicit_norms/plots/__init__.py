"""Figures of sweeps, risks and classifiers. Each function takes and returns matplotlib axes.

A figure of a sweep first tunes the axes that it does not show, with `select_best`, and then draws
the median over seeds. Runs that diverged or were stopped are left out of that, and marked. `style`
holds what the figures share. Importing this package loads matplotlib, so the top level does so only
on first use.

Lines take Okabe and Ito's colours, and also differ in their dashes; maps take viridis. A `$` in a
name is drawn as it is, not as the start of a formula.
"""

from implicit_norms.plots.boundaries import decision_boundaries
from implicit_norms.plots.grid_sensitivity import heatmap, sensitivity
from implicit_norms.plots.training_curves import bias_variance, curves, layers, predicted

__all__ = [
    "bias_variance",
    "curves",
    "decision_boundaries",
    "heatmap",
    "layers",
    "predicted",
    "sensitivity",
]
