"""The model that `compare` saves and `predict` applies: plain JSON, with a format version."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from implicit_norms.data.tables.columns import Column, feature_names
from implicit_norms.diagnostics._estimators import class_numbers
from implicit_norms.diagnostics._model import Inputs, Model

MODEL, SIGNATURE, FORMAT_VERSION = "model.json", "implicit-norms compare", 1
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")


class Saved(NamedTuple):
    """`classes` is empty for regression. Of two, the second has positive outputs."""

    method: str
    target: str
    classes: list[str]
    columns: list[Column]
    model: Model

    def predict(self, X: np.ndarray) -> list[Any]:
        outputs = self.model(X)
        if not self.classes:
            return outputs[:, 0].tolist()
        return [self.classes[index] for index in class_numbers(outputs)]


def dump(saved: Saved) -> str:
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
    path = folder if folder.is_file() else folder / MODEL
    if not path.is_file():
        raise ValueError(f"{folder} holds no {MODEL}. Name the --out folder of `compare`.")
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) == FORMAT_VERSION:
            return _restore(content)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Run `compare` again.") from None
    raise ValueError(
        f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade "
        "implicit-norms."
    )


def _restore(content: dict[str, Any]) -> Saved:
    columns = [Column(c["name"], c["levels"] and tuple(c["levels"])) for c in content["columns"]]
    d, classes = len(feature_names(columns)), content["classes"]
    k = len(classes) if len(classes) > 2 else 1

    def array(name: str, *shape: int) -> np.ndarray:
        return np.asarray_chkfinite(content[name], float).reshape(shape)

    anchors = None if content["anchors"] is None else array("anchors", -1, d)
    inputs = Inputs(array("mean", d), array("scale", d), anchors)
    weights = array("weights", d if anchors is None else len(anchors), k)
    model = Model(inputs, weights, array("intercept", k))
    return Saved(content["method"], content["target"], classes, columns, model)


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@"))
        return f"'{cell}" if risky and not _NUMBER.fullmatch(cell) else cell

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return buffer.getvalue()
