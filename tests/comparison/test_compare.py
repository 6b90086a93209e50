import base64
import io
import re
import types
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from scipy import sparse

from implicit_norms.cli import main
from implicit_norms.comparison import compare, results
from implicit_norms.comparison.cross_validation import Comparison
from implicit_norms.comparison.methods import BASELINE, MIN_NORM
from implicit_norms.comparison.workflow import _subsample

FIXTURE = Path(__file__).with_name("model_format_1.json")
QUICK = ("--folds", 3, "--repeats", 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def call(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == status, (result.output, result.exception)
    return result


def predictions(folder, table):
    return pd.read_csv(io.StringIO(call("predict", folder, table).stdout)).iloc[:, 1]


def points(rows, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 3)), columns=list("abc"))


@pytest.mark.slow
def test_regression_is_recovered_and_applied_by_name():
    points(40).eval("y = 2 * a - b + 7").to_csv("t.csv")
    (new := points(5, 1))[["c", "b", "a"]].rename(columns=str.upper).to_csv("new.csv", sep=";")
    options = (*QUICK, "--max-rows", 30, "--unlabeled", "new.csv")
    text = call("compare", "t.csv", "--target", "y", "--out", "out", *options).output
    assert "Regression" in text and "30 of the 40 rows" in text and "identifier" in text
    np.testing.assert_allclose(predictions("out", "new.csv"), 2 * new.a - new.b + 7, atol=1e-4)
    assert set(pd.read_csv("out/scores.csv").groupby("method").size()) == {3}
    new[["a", "c"]].to_csv("short.csv")
    assert "lacks the column(s) 'b'" in call("predict", "out", "short.csv", status=1).output

    call("compare", "t.csv", "--target", "y", "--out", "out", *options)
    Path("out/scores.csv").write_text("mine")
    assert "move it" in call("compare", "t.csv", "--target", "y", "--out", "out", status=1).output
    assert Path("out/scores.csv").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("features, classes", [("raw", 3), ("ntk", 2)])
def test_classes_are_recovered_and_names_stay_text(features, classes):
    names, target = np.array(["=1+1", "$^$", "<b>"]), "<i>$_$葱"
    for path, seed in (("t.csv", 0), ("new.csv", 1)):
        index = np.arange(30) % classes
        # As many columns as rows, so that both cases share one compiled solver.
        X = np.random.default_rng(seed).normal(size=(30, 30)) + 20 * np.eye(3)[index].repeat(10, 1)
        pd.DataFrame(X).add_prefix("x").assign(**{target: names[index]}).to_csv(path)
    call("compare", "t.csv", "--target", target, "--out", "out", "--features", features, *QUICK)
    assert list(predictions("out", "new.csv")) == [name.replace("=", "'=") for name in names[index]]
    page = Path("out/report.html").read_text("utf-8")
    assert "<i>" not in page and "&lt;i&gt;" in page and "relative margin</td>" in page
    figure = base64.b64decode(re.findall(r'base64,([^"]+)', page)[-1])
    assert {f"true {target}", *names[:classes]} <= set(ElementTree.fromstring(figure).itertext())


@pytest.mark.slow
def test_python_takes_frames_and_arrays_and_saves_what_the_command_reads():
    table, new = points(30).eval("y = 2 * a - b + 7"), points(5, 1)
    found = compare(table, "y", folds=3, repeats=1)
    np.testing.assert_allclose(found.predict(new[["c", "b", "a"]]), 2 * new.a - new.b + 7)
    assert found.best == "minimum norm" and "minimum l1 norm" in str(found)
    found.save("out")
    new.to_csv("new.csv")
    np.testing.assert_allclose(predictions("out", "new.csv"), found.predict("new.csv"))
    first = Path("out/model.json").read_bytes()
    found.save("out")
    assert not Path("out/earlier-1").exists()
    # A column that counts the rows is an identifier in a file, but a feature in an array.
    X = np.column_stack([np.arange(30), table.a, table.b])
    other = compare(sparse.csr_array(X), X @ [1, 2, 3], repeats=1)
    np.testing.assert_allclose(other.predict(X), X @ [1, 2, 3])
    with pytest.warns(UserWarning, match="another comparison, which is now in out.earlier-1"):
        other.save("out")
    assert Path("out/earlier-1/model.json").read_bytes() == first
    for target, message in ((np.ones(3), "each of 30 rows"), (table.y, "'y' too"), ("z", "'z'")):
        with pytest.raises(ValueError, match=message):
            compare(table, target)


def test_a_subsample_keeps_shares_and_rare_classes():
    classes = np.repeat([0, 1, 2], [600, 300, 5])
    rows = _subsample(2 * np.eye(3)[classes] - 1, True, 95, 5, 0)
    assert len(set(rows)) == 95 and np.bincount(classes[rows]).tolist() == [60, 30, 5]


def test_labelled_rows_are_no_unlabeled_rows():
    points(12).to_csv("t.csv")
    result = call("compare", "t.csv", "--target", "a", "--unlabeled", "t.csv", status=1)
    assert "also in the labelled table" in result.output


@pytest.mark.slow
def test_noise_is_not_sold_as_a_finding():
    points(30).assign(y=points(30, 1).a).to_csv("t.csv")
    assert "No method clearly beats" in call("compare", "t.csv", "--target", "y", *QUICK).output


@pytest.mark.parametrize(
    "y, message",
    [([1] * 12, "same in every row"), (list("aaaaaabbbbbc"), "class 'c', first in row 13")],
)
def test_targets_that_cannot_be_compared(y, message):
    points(12).assign(y=y).to_csv("t.csv")
    assert message in call("compare", "t.csv", "--target", "y", status=1).output
    assert not Path("results").exists()


def test_a_model_of_format_1_still_predicts():
    Path("t.csv").write_text("kind,a\np,3\nq,NA\nnew,1\n")
    assert list(predictions(FIXTURE, "t.csv")) == [16, 8, 10]
    for old, new, message in (('n": 1', 'n": 2', "format 2"), ("[4.0], ", "", "damaged")):
        Path("model.json").write_text(FIXTURE.read_text().replace(old, new))
        assert message in call("predict", ".", "t.csv", status=1).output


def test_a_released_kernel_model_with_quoted_names_predicts_what_it_did():
    Path("t.csv").write_text("a,'kind'\n0.5,'p'\n0.5,'q'\n-1,'q'\n")
    found = predictions(FIXTURE.with_name("model_ntk_format_1.json"), "t.csv")
    np.testing.assert_allclose(found, [3.45, 0.5185087, -0.9299554], atol=1e-6)


def test_the_figure_draws_both_ends_of_a_lopsided_interval():
    errors = {
        BASELINE: np.ones((1, 20)),
        MIN_NORM: np.zeros((1, 20)),
        "ridge": np.tile([[0, 1]], 10),
    }
    scores = {name: np.full(5, wrong.mean()) for name, wrong in errors.items()}
    result = Comparison(scores, {}, 5, MIN_NORM, None, None, errors, classify=True)
    mean, low, high = result.difference("ridge", MIN_NORM)
    assert abs(low + high - 2 * mean) > 0.01
    ax = Figure().subplots()
    results._differences(ax, result, types.SimpleNamespace(classes=["a", "b"]))
    (bar,) = ax.collections[0].get_segments()
    np.testing.assert_allclose(bar[:, 0], [low, high])
