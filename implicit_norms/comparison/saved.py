"""The model that `compare` saves and `predict` applies: plain JSON, with a format version.

Unlike a pickle, such a file runs no code when it is opened, and outlives changes to these classes.
It holds the columns with their categories, the preprocessing, and the weights. For NTK features it
also holds the scaled training rows, against which the kernel is taken.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from implicit_norms.comparison.fitted import FittedModel, Preprocessing
from implicit_norms.data.tables.columns import Column, feature_names
from implicit_norms.diagnostics.families import class_numbers

MODEL, SIGNATURE, FORMAT_VERSION = "model.json", "implicit-norms compare", 1


class Saved(NamedTuple):
    """The winning method, with all that is needed to apply it to another file.

    Attributes:
        target: the name of the column that it predicts.
        classes: their labels as text, or none for regression. Of two, the second is positive.
        columns: how a table becomes the (n, d) matrix that `model` takes.
    """

    method: str
    target: str
    classes: list[str]
    columns: list[Column]
    model: FittedModel

    def predict(self, X: np.ndarray) -> list[float] | list[str]:
        """Returns a number or a class's label for each row of an encoded table."""
        outputs = self.model(X)
        if not self.classes:
            return outputs[:, 0].tolist()
        return [self.classes[index] for index in class_numbers(outputs)]


def dump(saved: Saved) -> str:
    """Returns the text of model.json. `generator` comes first, where `is_marked` looks for it."""
    model = saved.model
    arrays = {**model.inputs._asdict(), "weights": model.weights, "intercept": model.intercept}
    content = {
        "generator": SIGNATURE,
        "format_version": FORMAT_VERSION,
        "method": saved.method,
        "target": saved.target,
        "classes": saved.classes,
        "columns": [column._asdict() for column in saved.columns],
        **{name: None if array is None else array.tolist() for name, array in arrays.items()},
    }
    return json.dumps(content, allow_nan=False) + "\n"


def load(folder: Path) -> Saved:
    """Reads model.json, given its folder or the file itself."""
    path = folder if folder.is_file() else folder / MODEL
    if not path.is_file():
        raise ValueError(f"{folder} holds no {MODEL}. Name the --out folder of `compare`.")
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) == FORMAT_VERSION:
            return _restore(content)
    except (ValueError, KeyError, TypeError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Run `compare` again.") from None
    raise ValueError(
        f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade "
        "implicit-norms."
    )


def _restore(content: dict[str, Any]) -> Saved:
    """Gives each array the shape that the columns and classes imply, which exposes any damage."""
    columns = [Column(c["name"], c["levels"] and tuple(c["levels"])) for c in content["columns"]]
    d, classes = len(feature_names(columns)), content["classes"]
    k = len(classes) if len(classes) > 2 else 1

    def array(name: str, *shape: int) -> np.ndarray:
        return np.asarray_chkfinite(content[name], float).reshape(shape)

    anchors = None if content["anchors"] is None else array("anchors", -1, d)
    inputs = Preprocessing(array("mean", d), array("scale", d), anchors)
    weights = array("weights", d if anchors is None else len(anchors), k)
    model = FittedModel(inputs, weights, array("intercept", k))
    return Saved(content["method"], content["target"], classes, columns, model)
