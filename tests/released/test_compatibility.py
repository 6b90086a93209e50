"""Programs written against a release keep working, and what they stored keeps opening.

Stored optimizer states, configs, models, results and checkpoints have their fixtures beside the
tests of the code that reads them.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import implicit_norms as inorm
from tests.oracles import descend, gaussian, relative_error
from tests.released.interface import interface

HERE = Path(__file__).parent
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def keeps_working(name, released, present):
    if present is None:
        return False
    if name.endswith("as a tuple"):
        return released == present
    if name.startswith(("command", "metric names")):
        return set(released) <= set(present)
    now = {parameter[0]: parameter for parameter in present}
    places = [[p[0] for p in side if p[1] in POSITIONAL] for side in (released, present)]
    # A parameter may gain a default, and a new one must have one.
    same = all(
        p[0] in now and now[p[0]][1] == p[1] and p[2] in (None, now[p[0]][2]) for p in released
    )
    added = [p for p in present if p[0] not in [old[0] for old in released]]
    optional = all(p[2] is not None or p[1].startswith("VAR") for p in added)
    return same and places[1][: len(places[0])] == places[0] and (optional or not released)


@pytest.mark.parametrize("release", ["interface_0_1.json", "commit_73da61a/interface.json"])
def test_every_released_name_argument_flag_and_tuple_is_still_there(release):
    released, present = json.loads((HERE / release).read_text()), interface()
    if release == "interface_0_1.json":
        # This default became None, so that a fitted classifier can bring its own loss.
        next(p for p in present["diagnose"] if p[0] == "loss")[2] = repr(
            inorm.diagnose([1.0], [[1.0]], [1.0]).loss
        )
    released = {k: v for k, v in released.items() if not k.endswith(".detached")}  # in no manual
    broken = [k for k, value in released.items() if not keeps_working(k, value, present.get(k))]
    assert broken == []


A, B = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    "present",
    [
        None,
        [A],
        [B, A],
        [A, ["b", B[1], "2"]],
        [A, ["b", "KEYWORD_ONLY", "1"]],
        [A, B, ["c", *A[1:]]],
    ],
)
def test_that_check_sees_a_break(present):
    assert keeps_working("f", [A, B], [A, B]) and not keeps_working("f", [A, B], present)


def test_a_pickled_problem_preconditioner_and_run_open():
    problem, P, run = pickle.loads((HERE / "objects_0_1.pickle").read_bytes())
    X, y = gaussian(0, 3, 4), np.sign(gaussian(1, 3))
    expected = descend(X, y, 0.1, 5, loss="logistic", P=np.diag([1.0, 2, 3, 4]))[-1]
    assert problem.loss == "logistic" and run.state is None
    assert relative_error(run.params, expected) < 1e-5
    result = inorm.sweep(problem, {"pgd": inorm.pgd(0.1, P)}, steps=5, keep_params=True)
    assert relative_error(result.params[0, 0], expected) < 1e-5


def test_whatever_a_released_pickle_names_is_found():
    """These are the names in cloudpickles of that commit's optimizers, norms, problems and results.

    The pickles themselves hold bytecode, which only one version of Python reads.
    """
    listed = json.loads((HERE / "commit_73da61a/pickled_names.json").read_text())
    for module, names in listed.items():
        for name in names:
            assert pickle.loads(f"c{module}\n{name}\n.".encode()) is not None
