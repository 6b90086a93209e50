import jax
import numpy as np
import pandas as pd
import pytest

from implicit_norms.data.datasets import load_dataset
from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.building.sources import read_data

pytestmark = pytest.mark.filterwarnings("ignore:kinds.csv")
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kinds = list("abcabcab")
    pd.DataFrame({"x": np.arange(8) / 2, "kind": kinds}).to_csv("kinds.csv", index=False)


def data(softmax=False, **given):
    return read_data({"train": 5, "standardize": False, **given}, {}, softmax)


def wine_classes(sample):
    inputs, labels = load_dataset("wine")
    return labels[np.abs(np.asarray(sample.inputs)[:, None] - inputs).sum(2).argmin(1)]


def test_a_pair_of_classes_keeps_their_rows_and_the_first_is_positive():
    sample = jax.jit(data(source="wine", classes=[2, 1]).draw)(KEY)
    labels = wine_classes(sample)
    assert np.bincount(labels).tolist() == [0, 71, 48]
    np.testing.assert_array_equal(sample.clean, np.where(labels == 2, 1, -1))
    sample = jax.jit(
        data(source="table", path="kinds.csv", target="kind", classes=["c", "a"]).draw
    )(KEY)
    found = dict(zip((2 * sample.inputs[:, 0]).tolist(), sample.clean.tolist(), strict=True))
    assert found == {0: -1, 2: 1, 3: -1, 5: 1, 6: -1}


def test_under_softmax_noise_moves_a_label_to_either_other_class():
    sample = jax.jit(data(True, source="wine", label_noise=0.5).draw_classes)(KEY)
    labels = wine_classes(sample)
    np.testing.assert_array_equal(sample.clean, np.eye(3)[labels])
    shares = np.bincount((np.argmax(sample.noisy, 1) - labels) % 3) / 178
    np.testing.assert_allclose(shares, [0.5, 0.25, 0.25], atol=4 * 0.5 / 178**0.5)


def test_a_tables_labels_become_classes_under_softmax():
    sample = jax.jit(data(True, source="table", path="kinds.csv", target="kind").draw_classes)(KEY)
    np.testing.assert_array_equal(sample.clean, np.eye(3)[np.int32(2 * sample.inputs[:, 0]) % 3])


@pytest.mark.parametrize(
    "softmax, given, message",
    [
        (False, {"classes": [1]}, "two or more"),
        (False, {"classes": [1, 3]}, r"two or more of \[0, 1, 2\]"),
        (False, {"classes": [1, 2], "positive_classes": [0]}, "some, but not all"),
        (False, {"classes": [1, 2], "train": 120}, "120 rows, but wine has 119"),
        (True, {"positive_classes": [0]}, "no effect under softmax"),
        (True, {"source": "table", "path": "kinds.csv", "target": "x"}, "softmax needs"),
        (
            False,
            {"source": "table", "path": "absent.csv", "target": 1},
            "data.path: absent.csv: no such file",
        ),
    ],
)
def test_mistakes(softmax, given, message):
    with pytest.raises(ConfigError, match=message):
        data(softmax, **({"source": "wine"} | given))


def test_a_config_fills_gaps_from_the_training_rows_alone():
    values = [np.nan, 1.0, np.nan, 4.0, 16.0, np.nan, 64.0, 256.0]
    pd.DataFrame({"a": values, "y": np.arange(8)}).to_csv("t.csv", index=False)
    with pytest.warns(UserWarning, match="3 missing"):
        source = data(source="table", path="t.csv", target="y")
    sample = source.draw(KEY)
    drawn = np.array(values)[np.asarray(sample.clean, int)]
    filled = np.nan_to_num(drawn, nan=np.nanmean(drawn[:5]))
    np.testing.assert_allclose(sample.inputs[:, 0], filled, 1e-6)
    centred = source.at(standardize=True).draw(KEY).clean
    np.testing.assert_allclose(centred, sample.clean - np.mean(sample.clean[:5]), atol=1e-6)
