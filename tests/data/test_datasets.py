import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from implicit_norms.data.datasets import load_dataset, standardize


@pytest.mark.parametrize(
    "name, shape, classes",
    [("wine", (178, 13), 3), ("digits", (1797, 8, 8, 1), 10), ("breast_cancer", (569, 30), 2)],
)
def test_shapes(name, shape, classes):
    inputs, labels = load_dataset(name)
    assert inputs.shape == shape and set(labels) == set(range(classes))


def test_tables_are_scaled_as_by_scikit_learn_from_the_reference_rows_alone():
    rows = np.column_stack([load_dataset("wine").inputs, np.r_[[0.1] * 50, [1.0] * 128]])
    expected = StandardScaler().fit(rows[:50]).transform(rows)
    np.testing.assert_allclose(standardize(rows, rows[:50]), expected, atol=1e-4)


def test_images_share_one_scale():
    images = load_dataset("digits").inputs
    expected = (images - images[:50].mean()) / images[:50].std()
    np.testing.assert_allclose(standardize(images, images[:50]), expected, atol=1e-4)
