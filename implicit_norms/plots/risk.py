"""The two parts of a risk, against any quantity."""

import numpy as np
from matplotlib.axes import Axes

from implicit_norms.core.types import ArrayLike
from implicit_norms.plots import style
from implicit_norms.theory import Risk


def bias_variance(
    x: ArrayLike, risk: Risk, *, xlabel: str = "time", ax: Axes | None = None
) -> Axes:
    """Draws total = bias + variance, and both parts, against `x`.

    A cross at the top marks each value of `x` at which the risk is not finite.

    Args:
      x: shape (m,): times, powers, noise levels or the like.
      risk: from `theory.excess_risk` or `theory.asymptotic_risk`: anything with `.bias` and
        `.variance` of shape (m,). For (seeds, m), medians are drawn in interquartile bands.
      xlabel: what `x` is.
      ax: where to draw; by default, a new pyplot figure.

    Returns:
      The matplotlib axes that it drew on.

    Example:
      >>> import numpy as np
      >>> from implicit_norms import plots, theory
      >>> known = dict(teacher=np.ones(2), covariance=1.0, noise_variance=0.5)
      >>> steps = np.arange(11)
      >>> risk = theory.excess_risk(np.eye(2), learning_rate=0.5, steps=steps, **known)
      >>> [line.get_label() for line in plots.bias_variance(steps, risk, xlabel="step").lines]
      ['total', 'bias', 'variance']
    """
    x = np.asarray(x, float)
    bias, variance = np.broadcast_arrays(*np.atleast_2d(risk.bias, risk.variance))
    if x.ndim != 1 or not len(x) or bias.shape[1:] != x.shape:
        raise ValueError(
            f"x has shape {x.shape} and the risk {bias.shape}: give one risk for each x."
        )
    order = np.argsort(x)
    x, parts = x[order], {"total": bias + variance, "bias": bias, "variance": variance}
    ax = style.new_axes() if ax is None else ax
    handles = [
        style.draw_band(ax, x, values[:, order], style.line_style(index) | {"label": name})
        for index, (name, values) in enumerate(parts.items())
    ]
    if len(lost := x[~np.isfinite(parts["total"]).all(0)[order]]):
        place = ax.get_xaxis_transform()
        handles += ax.plot(lost, np.full(len(lost), 0.97), "kx", transform=place, label="diverged")
    if x[0] > 0 and x[-1] >= 30 * x[0]:
        ax.set_xscale("log")
    ax.set(xlabel=style.literal(xlabel), ylabel="excess risk")
    style.finish(ax, handles, [str(line.get_label()) for line in handles], len(bias))
    if len(bias) == 1 and (legend := ax.get_legend()):
        legend.set_title("")
    return ax
