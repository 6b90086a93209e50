"""Public data sets by name, and a scaler that does not leak.

Wine, digits and breast cancer come with scikit-learn. Mushroom, MNIST and CIFAR-10 are read from
their publishers' own files, so that they work offline, or else from OpenML.

A config asks for its data set in every check and every trace, so each is kept in memory. The
cache's key holds the sizes and times of the files, and the arrays are read-only, since all callers
share them.
"""

import functools
import http.client
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn import datasets

from implicit_norms.data.tables.cells import Dialect
from implicit_norms.data.tables.reading import parse
from implicit_norms.data.text import unpacked

_BUNDLED = ("wine", "digits", "breast_cancer")
_OPENML = {"mushroom": "mushroom", "mnist": "mnist_784", "cifar10": "CIFAR_10"}
_FILES = {
    "mushroom": "agaricus-lepiota.data",
    "mnist": "train-images-idx3-ubyte and train-labels-idx1-ubyte (gzipped or not), or "
    "mnist*.csv with the label first or last",
    "cifar10": "the binary version's data_batch_*.bin",
}
NAMES = (*_BUNDLED, *_FILES)


class Dataset(NamedTuple):
    """Inputs with a leading example axis, and class numbers from 0. Mushroom's 1 is poisonous."""

    inputs: np.ndarray
    labels: np.ndarray


def _images(name: str, pixels: np.ndarray, labels: np.ndarray) -> Dataset:
    """Checks rows of pixels, and shapes them as (n, height, width, channels)."""
    if not np.isin(labels := labels.astype(int), range(10)).all() or len(pixels) != len(labels):
        raise ValueError("each image needs one label, from 0 to 9")
    pixels = pixels.astype(np.uint8)
    if name == "mnist":
        return Dataset(pixels.reshape(len(labels), 28, 28, 1), labels)
    return Dataset(pixels.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels)


def _bytes(path: Path) -> np.ndarray:
    return np.frombuffer(unpacked(path.read_bytes()), np.uint8)


def _labelled_pixels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads MNIST from CSV, which circulates with the label at either end of the row."""
    named = not pd.read_csv(path, header=None, nrows=1, dtype=str).iloc[0].str.isdigit().all()
    rows = pd.read_csv(path, header=0 if named else None, dtype=np.int16).to_numpy()
    if rows.shape[1] != 785 or rows.min() < 0 or rows.max() > 255:
        raise ValueError("each row needs a label and 784 pixels from 0 to 255")
    # MNIST's corners are blank, so the label is at the end that is not.
    if rows[:, 0].any() == rows[:, -1].any():
        raise ValueError("the label could be in the first column or the last")
    return (rows[:, 1:], rows[:, 0]) if rows[:, 0].any() else (rows[:, :-1], rows[:, -1])


def _from_folder(name: str, folder: Path) -> Dataset:
    """IDX files start with a header of 16 or 8 bytes. A CIFAR row is a label and three planes."""

    def files(pattern: str) -> list[Path]:
        return sorted(path for path in folder.glob(pattern) if path.is_file())

    if name == "mushroom" and (found := files("agaricus-lepiota.data*")):
        table = parse(found[0], 1, Dialect(header=False))
        return Dataset(table.features, (table.targets == "p").astype(int))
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


def _from_openml(name: str) -> Dataset:
    """Downloads into scikit-learn's cache. Mushrooms are one-hot encoded, as from their file."""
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
    return Dataset(inputs.to_numpy(float), np.asarray(bunch.target == "p", int))


def load_dataset(name: str, folder: str | None = None) -> Dataset:
    """Returns a data set, read-only. Images are (rows, columns, channels).

    Mushroom, MNIST and CIFAR-10 come from their publishers' files in `folder`. Without one, they
    are downloaded from OpenML once, into scikit-learn's cache.
    """
    if name not in NAMES:
        raise ValueError(f"Unknown data set {name!r}; choose from {', '.join(NAMES)}.")
    return _load(name, folder, () if folder is None else _stamp(Path(folder).expanduser()))


def _stamp(folder: Path) -> tuple[tuple[Path, int, int], ...]:
    """What changes whenever the files in `folder` do."""
    files = [*folder.glob("*"), *folder.glob("cifar-10-batches-bin/*")]
    stats = {path.resolve(): path.stat() for path in sorted(files) if path.is_file()}
    return tuple((path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items())


@functools.lru_cache(len(NAMES))
def _load(name: str, folder: str | None, stamp: object) -> Dataset:
    """The cached part of `load_dataset`. `stamp` is only there to be part of the cache's key."""
    if name in _BUNDLED:
        bunch = getattr(datasets, f"load_{name}")()
        dataset = Dataset(bunch.images[..., None] if name == "digits" else bunch.data, bunch.target)
    elif folder is None:
        dataset = _from_openml(name)
    else:
        try:
            dataset = _from_folder(name, Path(folder).expanduser())
        except (ValueError, EOFError, OverflowError) as error:
            raise ValueError(f"{name} needs {_FILES[name]} in {folder}: {error}") from None
    for array in dataset:
        array.setflags(write=False)
    return dataset


def standardize(x: jax.Array, reference: jax.Array) -> jax.Array:
    """Returns (x - mean) / deviation, with both statistics taken from `reference` alone.

    A table gets one pair a column. Images get one pair a channel, which keeps their translation
    structure and does not blow up a pixel that is blank in nearly all of `reference`.
    A constant column is only centred.
    """
    axes = tuple(range(reference.ndim - 1))
    constant = jnp.ptp(reference, axes, keepdims=True) == 0
    deviation = jnp.where(constant, 1, reference.std(axes, keepdims=True))
    return (x - reference.mean(axes, keepdims=True)) / deviation
