"""A comparison that commit 73da61a pickled, with its rows, its predictions and its printed text."""

import pickle
from pathlib import Path

import numpy as np


def test_a_pickled_comparison_prints_predicts_and_saves(tmp_path):
    stored = Path(__file__).with_name("released_comparison.pickle").read_bytes()
    compared, X, predicted, text = pickle.loads(stored)
    assert repr(compared) == text
    np.testing.assert_array_equal(compared.predict(X), predicted)
    compared.save(tmp_path)
    assert "error rate" in (tmp_path / "report.html").read_text(encoding="utf-8")
