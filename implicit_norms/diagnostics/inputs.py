"""A user's weights or fitted model, rows and labels, as checked float64 arrays.

Weights come from scikit-learn, PyTorch, pandas or JAX, each with its own layout and its own order
of classes. A wrong guess would give a confident diagnosis of another model. So names are matched
wherever there are any, and a fitted model's coefficients are checked against its own predictions.
"""

from typing import NamedTuple

import jax
import numpy as np

from implicit_norms.core.arrays import densify, is_sparse
from implicit_norms.core.checks import require_choice, require_finite
from implicit_norms.core.flatten import (
    Columns,
    Names,
    as_arrays,
    as_rows,
    as_targets,
    column_names,
    in_order_of,
    is_array_like,
    ravel,
)
from implicit_norms.core.layouts import LAYOUTS, matrix_views
from implicit_norms.core.types import ArrayLike, Inputs, Params, PyTree
from implicit_norms.diagnostics.families import Linear
from implicit_norms.losses.named import LOSSES
from implicit_norms.losses.targets import as_signs
from implicit_norms.models.network import count_entries
from implicit_norms.solutions.profile import refuse_networks


class Case(NamedTuple):
    """Class labels are ±1, in one column for two classes and else in one a class.

    `rounding` is the eps of the rows as they were given, and `eps` that of them or the weights.

    Attributes:
        model: the weights (d, k) and intercepts (k,) under diagnosis.
        X, Y: the training rows (n, d) and targets (n, k).
        validation: the same pair for the held-out rows, or None.
        tree: the weights as they were given, if they have shapes of their own and one output.
    """

    model: Linear
    has_intercept: bool
    loss: str
    X: np.ndarray
    Y: np.ndarray
    validation: tuple[np.ndarray, np.ndarray] | None
    unlabeled: np.ndarray | None
    rounding: float
    eps: float
    tree: Params = None

    @property
    def classify(self) -> bool:
        return self.loss != "squared"


def _plain(value: PyTree) -> PyTree:
    """Sparse matrices, frames of mixed types and arrays on any device, as NumPy arrays."""

    def leaf(array: PyTree) -> ArrayLike:
        if isinstance(array := densify(array), jax.Array):
            return np.asarray(array)
        if hasattr(array, "detach"):
            return array.detach().cpu().numpy()
        if hasattr(array, "columns") and all(dtype.kind in "biuf" for dtype in array.dtypes):
            return array.to_numpy(None if array.to_numpy().dtype != object else float)
        return array

    if isinstance(value, list) and is_array_like(value):
        return value
    return jax.tree.map(leaf, value, is_leaf=is_sparse)


def _matrix(X: Inputs, name: str, like: Columns, names: Names) -> np.ndarray:
    """Further rows, with the columns of the training X."""
    rows, columns = as_rows(_plain(in_order_of(names, X, name)), name)
    if columns.size != like.size:
        raise ValueError(f"{name} has {columns.size} columns, but X has {like.size}.")
    columns.require_same_leaves(like, name, "X")
    return np.asarray(rows, float)


def _columns(y: np.ndarray, rows: int, outputs: int, name: str) -> np.ndarray:
    targets = np.asarray(as_targets(y, rows, name), float).reshape(rows, -1)
    if targets.shape[1] != outputs:
        raise ValueError(f"{name} has {targets.shape[1]} outputs. Diagnose one output at a time.")
    return targets


def _signs(labels: list[np.ndarray]) -> list[np.ndarray]:
    """Each split's labels as ±1. Of two words the later is positive, as in scikit-learn."""
    if any(part.dtype.kind in "OSU" for part in labels):
        labels = [part.astype(str) for part in labels]
        names = np.unique(np.concatenate([part.ravel() for part in labels]))
        if len(names) != 2:
            raise ValueError(f"Classification needs two labels, not {names[:5].tolist()}.")
        labels = [part == names[1] for part in labels]
    return [np.asarray(as_signs(part, among=labels)) for part in labels]


def _against_the_rest(
    labels: list[np.ndarray], classes: np.ndarray | None, count: int
) -> list[np.ndarray]:
    """±1 in a column for each class. Without `classes`, they are the labels in order."""
    labels = [part.argmax(1) if part.shape[1:] == (count,) else part.ravel() for part in labels]
    if classes is None:
        classes = np.unique(np.concatenate(labels))
        if np.all(np.isin(classes, np.arange(count))):
            classes = np.arange(count)
    if len(classes) != count:
        raise ValueError(f"w has {count} outputs, but the labels name {len(classes)} classes.")
    for part in labels:
        if unknown := part[~np.isin(part, classes)].tolist():
            raise ValueError(
                f"The label {unknown[0]!r} is none of the model's: {classes.tolist()}."
            )
    return [np.where(part[:, None] == classes, 1.0, -1.0) for part in labels]


def _of_estimator(model: PyTree, rows: np.ndarray) -> tuple[np.ndarray, ArrayLike | None]:
    """The weights, with a column for each output, and the intercept if it has one."""
    kind = type(model).__name__
    if not hasattr(model, "coef_"):
        raise ValueError(
            f"This {kind} has no coef_. Pass a fitted linear model: of a pipeline, its last step "
            "and the transformed X; of a search, its best_estimator_."
        )
    if hasattr(model, "dual_coef_") and len(getattr(model, "classes_", ())) > 2:
        raise ValueError(f"{kind} fits each pair of classes apart. Diagnose one pair at a time.")
    W = np.transpose(_plain(model.coef_))
    if len(W) != rows.shape[1]:
        raise ValueError(f"This {kind} has {len(W)} weights, but X has {rows.shape[1]} columns.")
    intercept = model.intercept_ if getattr(model, "fit_intercept", True) else None
    own = _own_outputs(model, rows)
    if own is None:
        return W, intercept
    # Its attributes need not be what it predicts by: PLS centres the rows, and a GLM has a link.
    matrix = W.reshape(len(W), -1)
    eps = max(np.finfo(np.result_type(each, np.float32)).eps for each in (W, rows))
    slack = 1e-6 * np.ptp(own) + 100 * eps * np.max(np.abs(rows) @ np.abs(matrix) + np.abs(own))
    if own.shape[1] == matrix.shape[1]:
        shifts = own - rows @ matrix
        for shift in (intercept, shifts.mean(0)):
            if np.all(np.abs(shifts - np.ravel(0 if shift is None else shift)) <= slack):
                return W, shift
    raise ValueError(
        f"The outputs of this {kind} are not X @ coef_ plus a constant, so it is no linear model "
        "of y. If it has a link function, diagnose its coef_ and intercept_ on the link of y."
    )


def _own_outputs(model: PyTree, rows: np.ndarray) -> np.ndarray | None:
    """A classifier's scores or a regressor's predictions, a column each, if it offers them."""
    import pandas as pd

    method = getattr(model, "decision_function" if hasattr(model, "classes_") else "predict", None)
    if method is None:
        return None
    names = getattr(model, "feature_names_in_", None)
    outputs = method(rows if names is None else pd.DataFrame(rows, columns=names))
    return np.asarray(outputs, float).reshape(len(rows), -1)


def _require_linear(w: Params, columns: Columns) -> None:
    """Refuse what looks like a network's parameters, and say how to diagnose one."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(w) if hasattr(leaf, "shape")]
    if len(shapes) > 1 and not columns.leaves and count_entries(w) != columns.size:
        raise ValueError(
            f"diagnose takes a linear model, with a weight for each of the {columns.size} columns "
            f"of X, but w has arrays of shapes {shapes[:6]}. For one dense layer, pass its kernel "
            "as w and its bias as intercept=. For the norm that a network chose, call "
            "inorm.network_profile(problem, params). Or diagnose its linearisation: X is "
            "inorm.ntk.empirical_features(apply_fn, start, inputs), w is the trained parameters "
            "less start, and a regression's y is the targets less the outputs at start."
        )


def _inputs_first(w: Params, columns: Columns, layout: str) -> Params:
    """A single matrix as (d, k). Its shape decides unless it is square, and then its layout."""
    matrices = [w] if is_array_like(w) else [] if columns.leaves else jax.tree.leaves(w)
    if len(matrices) != 1 or np.ndim(matrices[0]) != 2:
        return w
    matrix = np.asarray(matrices[0])
    (view,), (rows, width) = matrix_views(matrix if is_array_like(w) else w, layout), matrix.shape
    # scikit-learn and PyTorch keep one output a row.
    is_turned = view.outputs_first or (is_array_like(w) and rows != width)
    return matrix.T if is_turned and width == columns.size else w


def _model(w: Params, intercept: ArrayLike | None, columns: Columns) -> tuple[Linear, np.dtype]:
    """The weights (d, k) and intercepts (k,) in float64, and the type that the weights came in."""
    _require_linear(w, columns)
    given = np.asarray(columns.matrix(w, "X")[0])
    require_finite(given, "w")
    shift = np.ravel(0.0 if intercept is None else _plain(intercept)).astype(float)
    require_finite(shift, "intercept")
    if isinstance(intercept, bool) or len(shift) not in (1, given.shape[1]):
        raise ValueError("intercept must be the model's own: a number, or one for each output.")
    return Linear(given.astype(float), np.broadcast_to(shift, given.shape[1:])), given.dtype


def _as_tree(w: Params, columns: Columns, weights: np.ndarray) -> Params:
    """w, if it is one output's weights with shapes of their own, in the order of the columns."""
    if is_array_like(w) and np.ndim(w) == 1:
        return None
    tree = columns.covered(as_arrays(w))
    is_whole = np.array_equal(ravel(tree)[0][:, None], weights)
    return jax.tree.map(np.asarray, tree) if is_whole else None


def _targets(
    labels: list[np.ndarray], classify: bool, outputs: int, classes: np.ndarray | None
) -> list[np.ndarray]:
    """Each split's targets. Classes become ±1, in one column if there are two."""
    if not classify:
        if outputs != 1:
            raise ValueError(
                f"w has {outputs} outputs. Diagnose one output at a time or, if they are classes, "
                'pass loss="softmax".'
            )
        return labels
    if outputs == 1 and classes is None:
        return _signs(labels)
    signs = _against_the_rest(labels, classes, max(outputs, 2))
    return signs if outputs > 2 else [part[:, 1:] for part in signs]


def read_case(
    w: Params,
    X: Inputs,
    y: ArrayLike,
    loss: str | None,
    validation: tuple[Inputs, ArrayLike] | None,
    unlabeled: Inputs | None,
    intercept: ArrayLike | None,
    layout: str = "jax",
) -> Case:
    """The arguments of `diagnose`, checked against each other.

    Call it with float64 on: rounding the rows would lose the small directions of their span.
    """
    refuse_networks(w, X, "diagnose")
    classes, names = None, tuple(getattr(w, "feature_names_in_", ())) or column_names(X)
    rows, columns = as_rows(_plain(in_order_of(names, X, "X")))
    is_series = hasattr(w, "loc") and w.ndim == 1
    if names and is_series and set(w.index) == set(names) and w.index.is_unique:
        w = w.loc[list(names)]
    require_choice(layout, LAYOUTS, "layout")
    if hasattr(w, "fit"):
        if intercept is not None:
            raise ValueError("A fitted model brings its own intercept, so leave that argument out.")
        classes, layout = getattr(w, "classes_", None), "jax"
        w, intercept = _of_estimator(w, np.asarray(rows))
    if loss is None:
        loss = "squared" if classes is None else "logistic"
    require_choice(loss, LOSSES, "loss")
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) == 2
    ):
        raise ValueError("validation must be a pair (X, y).")
    w = _inputs_first(_plain(w), columns, layout)
    model, dtype = _model(w, intercept, columns)
    labels = [np.asarray(_plain(part)) for part in ([y, validation[1]] if validation else [y])]
    labels = _targets(labels, loss != "squared", model.weights.shape[1], classes)
    if model.weights.shape[1] == 2:  # only the difference of two scores decides
        model = Linear(np.diff(model.weights), np.diff(model.intercept))
    outputs, held = model.weights.shape[1], None
    if validation:
        others = _matrix(validation[0], "the validation X", columns, names)
        held = others, _columns(labels[1], len(others), outputs, "the validation y")
        if min(len(others), len(rows)) < 2:
            raise ValueError("Scores need two training rows and two validation rows, or more.")
    rounding = float(np.finfo(rows.dtype).eps)
    return Case(
        model,
        intercept is not None,
        loss,
        np.asarray(rows, float),
        _columns(labels[0], len(rows), outputs, "y"),
        held,
        None if unlabeled is None else _matrix(unlabeled, "unlabeled", columns, names),
        rounding,
        max(rounding, float(np.finfo(dtype).eps)),
        _as_tree(w, columns, model.weights),
    )
