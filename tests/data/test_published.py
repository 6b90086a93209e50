import functools
import gzip
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest

from implicit_norms.data import datasets
from implicit_norms.data.datasets import load_dataset as load

LABELS = np.array([3, 9], np.uint8)
MUSHROOMS = [[1, 0, 0, 1], [0, 1, 1, 0]], [1, 0]


@pytest.fixture(autouse=True)
def _nothing_cached(monkeypatch):
    monkeypatch.setattr(datasets, "_load", functools.cache(datasets._load.__wrapped__))


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)


def test_the_publishers_files_are_read_from_a_folder(tmp_path):
    digits, photos = pixels(28, 28, 1), pixels(32, 32, 3)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(bytes(16) + digits.tobytes())
    )
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(bytes(8) + LABELS.tobytes())
    planes = np.column_stack([LABELS, *(photos[..., c].reshape(2, -1) for c in range(3))])
    (tmp_path / "data_batch_1.bin").write_bytes(planes.tobytes())
    (tmp_path / "agaricus-lepiota.data").write_text("p,b,s\ne,x,?\n")
    expected = {"mnist": (digits, LABELS), "cifar10": (photos, LABELS), "mushroom": MUSHROOMS}
    for name, arrays in expected.items():
        np.testing.assert_equal(tuple(load(name, str(tmp_path))), arrays)
    with pytest.raises(ValueError, match="data_batch"):
        load("cifar10", str(tmp_path / "elsewhere"))


@pytest.mark.parametrize("place, header", [(0, True), (784, False)])
def test_mnist_as_csv_has_its_label_at_either_end(tmp_path, place, header):
    digits = np.pad(pixels(26, 26, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    frame = pd.DataFrame(digits.reshape(2, -1))
    frame.insert(place, "label", LABELS)
    frame.to_csv(tmp_path / "mnist_train.csv", header=header, index=False)
    np.testing.assert_equal(tuple(load("mnist", str(tmp_path))), (digits, LABELS))


def test_without_a_folder_they_come_from_openml(monkeypatch):
    frame = pd.DataFrame({"a": ["b", "x"], "b": ["s", None]}, dtype="category")
    bunches = {
        "mnist_784": SimpleNamespace(data=pixels(784) * 1.0, target=np.array(["3", "9"], object)),
        "mushroom": SimpleNamespace(data=frame, target=pd.Series(["p", "e"], dtype="category")),
    }
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda name, **_: bunches[name])
    np.testing.assert_equal(tuple(load("mnist")), (pixels(28, 28, 1), LABELS))
    np.testing.assert_equal(tuple(load("mushroom")), MUSHROOMS)


def test_being_offline_names_the_alternative(monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr("sklearn.datasets.fetch_openml", offline)
    with pytest.raises(OSError, match="offline, name a folder"):
        load("cifar10")


def test_a_changed_file_or_working_directory_is_read_afresh(tmp_path, monkeypatch):
    for place, labels in (("a", "pe"), ("b", "ep"), ("b", "eep")):
        (tmp_path / place).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / place)
        (tmp_path / place / "agaricus-lepiota.data").write_text("".join(f"{c},b\n" for c in labels))
        assert load("mushroom", ".").labels.tolist() == [int(c == "p") for c in labels]
