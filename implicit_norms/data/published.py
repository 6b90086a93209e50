"""Mushroom, MNIST and CIFAR-10: from their publishers' files in a folder, or from OpenML."""

import gzip
import http.client
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

from implicit_norms.data.tables.cells import Dialect
from implicit_norms.data.tables.reading import parse

Arrays = tuple[np.ndarray, np.ndarray]
_OPENML = {"mushroom": "mushroom", "mnist": "mnist_784", "cifar10": "CIFAR_10"}
_FILES = {
    "mushroom": "agaricus-lepiota.data",
    "mnist": "train-images-idx3-ubyte and train-labels-idx1-ubyte (gzipped or not), or "
    "mnist*.csv with the label first or last",
    "cifar10": "the binary version's data_batch_*.bin",
}


def _images(name: str, pixels: np.ndarray, labels: np.ndarray) -> Arrays:
    if not np.isin(labels := labels.astype(int), range(10)).all() or len(pixels) != len(labels):
        raise ValueError("each image needs one label, from 0 to 9")
    pixels = pixels.astype(np.uint8)
    if name == "mnist":
        return pixels.reshape(len(labels), 28, 28, 1), labels
    return pixels.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels


def _bytes(path: Path) -> np.ndarray:
    data = path.read_bytes()
    return np.frombuffer(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data, np.uint8)


def _labelled_pixels(path: Path) -> Arrays:
    named = not pd.read_csv(path, header=None, nrows=1, dtype=str).iloc[0].str.isdigit().all()
    rows = pd.read_csv(path, header=0 if named else None, dtype=np.int16).to_numpy()
    if rows.shape[1] != 785 or rows.min() < 0 or rows.max() > 255:
        raise ValueError("each row needs a label and 784 pixels from 0 to 255")
    # MNIST's corners are blank, so the label is at the end that is not.
    if rows[:, 0].any() == rows[:, -1].any():
        raise ValueError("the label could be in the first column or the last")
    return (rows[:, 1:], rows[:, 0]) if rows[:, 0].any() else (rows[:, :-1], rows[:, -1])


def _from_folder(name: str, folder: Path) -> Arrays:
    def files(pattern: str) -> list[Path]:
        return sorted(path for path in folder.glob(pattern) if path.is_file())

    if name == "mushroom" and (found := files("agaricus-lepiota.data*")):
        table = parse(found[0], 1, Dialect(header=False))
        return table.features, (table.targets == "p").astype(int)
    if name == "mnist":
        pairs = [
            (_bytes(images[0])[16:].reshape(-1, 784), _bytes(labels[0])[8:])
            for part in ("train", "t10k")
            if (images := files(f"{part}-images*")) and (labels := files(f"{part}-labels*"))
        ]
        if pairs:
            return _images(name, *map(np.concatenate, zip(*pairs, strict=True)))
        if found := files("mnist*.csv*"):
            return _images(name, *_labelled_pixels(found[0]))
    if name == "cifar10" and (
        found := files("*_batch*.bin") or files("cifar-10-batches-bin/*_batch*.bin")
    ):
        rows = np.concatenate([_bytes(path).reshape(-1, 3073) for path in found])
        return _images(name, rows[:, 1:], rows[:, 0])
    raise ValueError("no such file is there")


def _from_openml(name: str) -> Arrays:
    try:
        bunch = datasets.fetch_openml(_OPENML[name], version=1, as_frame=name == "mushroom")
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"Could not download {name} from OpenML ({error}). If you are offline, name a folder "
            f"that holds {_FILES[name]}."
        ) from error
    if name != "mushroom":
        return _images(name, np.asarray(bunch.data), np.asarray(bunch.target))
    inputs = pd.get_dummies(bunch.data.astype(object).fillna("?"))
    return inputs.to_numpy(float), np.asarray(bunch.target == "p", int)


def load(name: str, folder: str | None) -> Arrays:
    """Returns inputs and class numbers. For mushrooms, 1 is poisonous."""
    if folder is None:
        return _from_openml(name)
    try:
        return _from_folder(name, Path(folder).expanduser())
    except (ValueError, EOFError, OverflowError) as error:
        raise ValueError(f"{name} needs {_FILES[name]} in {folder}: {error}") from None
