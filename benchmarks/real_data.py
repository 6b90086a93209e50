"""The solvers' largest duality gaps on real data, in float64 and float32.

The folder holds mushroom and MNIST as `reproduce --data` takes them, and two tables with a header
and the target first: gasoline.csv.gz from the R package pls, and riboflavin.csv.gz from hdi.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from timing import publish

import implicit_norms as inorm
from implicit_norms.data.datasets import load_dataset

Row = dict[str, Any]
NORMS = [inorm.lp_norm(p) for p in (1, 1.5, 3, math.inf)]
MATRIX_NORMS = [inorm.lp_norm(2), inorm.lp_norm(math.inf), *map(inorm.schatten_norm, (1, math.inf))]


def mnist(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    images, labels = load_dataset("mnist", str(folder))
    chosen = np.random.default_rng(0).permutation(len(labels))[:200]
    return images[chosen].reshape(200, -1) / 255, labels[chosen]


def largest_gaps(X: np.ndarray, y: np.ndarray, *, margin: bool) -> Row:
    def gap(norm: inorm.Norm) -> float:
        if margin:
            return float(inorm.max_margin_solution(X, y, norm=norm).gap)
        return float(inorm.min_norm_solution(X, y, norm=norm, full_output=True)[1].gap)

    row: Row = {"size": "{} x {}".format(*X.shape), "problem": "margin" if margin else "exact fit"}
    for name in ("float64", "float32"):
        with jax.enable_x64(name == "float64"):
            row[name] = float(np.max([gap(norm) for norm in NORMS]))
    return row


def one_output(folder: Path) -> Iterator[Row]:
    for name in ("gasoline", "riboflavin"):
        table = pd.read_csv(folder / f"{name}.csv.gz").to_numpy()
        X, y = table[:, 1:], table[:, 0]
        yield {"data": name, **largest_gaps(X, y, margin=False)}
        yield {"data": name, **largest_gaps(X, y > np.median(y), margin=True)}
    X, y = mnist(folder)
    yield {"data": "MNIST", **largest_gaps(X, y < 5, margin=True)}
    yield {"data": "mushroom", **largest_gaps(*load_dataset("mushroom", str(folder)), margin=True)}
    X, y = load_dataset("breast_cancer")
    X = np.column_stack([(X - X.mean(0)) / X.std(0), np.ones(len(X))])
    yield {"data": "breast cancer", **largest_gaps(X, y, margin=True)}


def ten_classes(folder: Path) -> Iterator[Row]:
    images, labels = load_dataset("digits")
    digits = images.reshape(len(labels), -1), labels
    for name, (X, y) in {"MNIST": mnist(folder), "digits": digits}.items():
        with jax.enable_x64(True):
            gaps = {
                n.name: float(inorm.max_margin_solution(X, y, norm=n).gap) for n in MATRIX_NORMS
            }
        yield {"data": name, **gaps}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, report = parser.parse_args().folder, {}
    for table in (one_output, ten_classes):
        publish(table.__name__, table(folder), report, Path("results/gaps.json"))
