"""Classifiers in the plane."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from implicit_norms.core.types import ArrayLike
from implicit_norms.plots import style


def decision_boundaries(
    X: ArrayLike,
    y: ArrayLike,
    classifiers: Mapping[str, ArrayLike | Callable[..., ArrayLike]],
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draws two classes of points, and each classifier's boundary x'w + b = 0.

    The axes have equal scales, so that angles and margins are true. A classifier that is not
    finite is marked in the legend as diverged.

    Args:
      X: shape (n, 2).
      y: shape (n,), with two values.
      classifiers: by name, w of shape (2,), or (w₁, w₂, b), or a function from (m, 2) points to
        m scores, whose zero level is drawn.
      ax: where to draw; by default, a new pyplot figure.

    Returns:
      The matplotlib axes that it drew on.

    Example:
      >>> from implicit_norms import plots
      >>> ax = plots.decision_boundaries([[1, 1], [-1, 0]], [1, -1], {"gd": [1.0, 0.5]})
      >>> [text.get_text() for text in ax.get_legend().get_texts()]
      ['class -1', 'class 1', 'gd']
    """
    X, y = np.asarray(X, float), np.asarray(y)
    if y.ndim != 1 or X.shape != (len(y), 2) or len(np.unique(y)) != 2 or not np.isfinite(X).all():
        raise ValueError(
            f"X must be finite with shape (n, 2), and y hold n labels of two values; the shapes "
            f"are {X.shape} and {y.shape}, with {len(np.unique(y))} values."
        )
    room = 0.15 * (np.ptp(X, axis=0).max() or 1)
    low, high = X.min(0) - room, X.max(0) + room
    mesh = np.stack(np.meshgrid(*np.linspace(low, high, 200).T), -1)
    points, scores = mesh.reshape(-1, 2), {}
    for name, w in classifiers.items():
        if not callable(w) and np.shape(w) not in ((2,), (3,)):
            raise ValueError(f"{name!r} has shape {np.shape(w)}; give (w1, w2) or (w1, w2, b).")
        with np.errstate(invalid="ignore"):
            values = (
                w(points) if callable(w) else points @ np.asarray(w)[:2] + np.sum(np.asarray(w)[2:])
            )
        if np.size(values) != len(points):
            raise ValueError(f"{name!r} must return one score a point, not {np.shape(values)}.")
        scores[name] = np.asarray(values, float).reshape(mesh.shape[:2])

    ax = style.new_axes() if ax is None else ax
    handles, labels = [], []
    for value, marker, face in zip(np.unique(y), "os", ("white", "0.35"), strict=True):
        handles += ax.plot(*X[y == value].T, marker, mfc=face, mec="0.35", markersize=5)
        labels.append(f"class {value:g}" if y.dtype.kind == "f" else f"class {value}")
    for index, (name, score) in enumerate(scores.items()):
        look = style.line_style(index)
        handles.append(Line2D([], [], linewidth=1.8, **look))
        if not np.isfinite(score).all():
            labels.append(f"{name} (diverged)")
        elif not score.min() < 0 < score.max():
            labels.append(f"{name} (no boundary in view)")
        else:
            labels.append(str(name))
            dashes: Any = [(0, look["dashes"])] if look["dashes"] else "solid"
            line = {"colors": look["color"], "linestyles": dashes, "linewidths": 1.8}
            ax.contour(mesh[..., 0], mesh[..., 1], score, [0], **line)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    ax.set(xlabel="first feature", ylabel="second feature")
    return style.finish(ax, handles, labels, seeds=None)
