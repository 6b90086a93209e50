"""A change of ours to what a run traces to must not be taken for a user's change.

`format_3` is a checkpoint of many kinds of run. If it is refused, raise `TRACE_REVISION`, keep the
folder, and write another beside it with `python -m tests.released.test_traces FOLDER`.
"""

import shutil
import sys
from pathlib import Path

import pytest
import xarray

import implicit_norms as inorm
from tests.released import stored
from tests.transforms.released import X

FOLDERS = sorted(Path(__file__).parent.glob("format_3*"))
NAMES = ["preconditioner", "span", "switch_to_adam", "steepest", "mirror", "armijo"]


def sweeps(steps, folder=None):
    problem = inorm.LinearProblem(X, [1, -1, 1, 1], "logistic")
    optimizers = {name: stored.TRANSFORMATIONS[name]() for name in NAMES}
    linear = {"problem": problem, "optimizers": optimizers, "grid": {}, "seeds": 1}
    linear |= {"metrics": ["train_loss", "train_accuracy", "margin"], "route": "general"}
    for name, changes in (("linear", linear), ("network", {})):
        yield stored.sweep(name, steps, folder and Path(folder) / name, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_checkpoint_of_this_format_goes_on(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for longer, fresh in zip(sweeps(40, copy), sweeps(40), strict=True):
        xarray.testing.assert_allclose(longer, fresh, rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    list(sweeps(20, sys.argv[1]))
