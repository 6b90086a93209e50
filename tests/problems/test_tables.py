import gzip
import io

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from implicit_norms import read_table
from implicit_norms.problems.tables import _files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLEAN = "dose,kind,Yield\n0.5,café,3.5\n1.25,tea,4\n-2,café,1.5\n1000.5,tea,6\n7,tea,2\n"
FEATURES = [[0.5, 1, 0], [1.25, 0, 1], [-2, 1, 0], [1000.5, 0, 1], [7, 0, 1]]
TARGETS = [3.5, 4, 1.5, 6, 2]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.read_csv(io.StringIO(CLEAN))


def written(method, **options):
    getattr(FRAME, method)(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, target="yield", **options):
        (path := tmp_path / "table").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read_table(path, target, **options)

    return read


FORMS = {
    "clean": CLEAN,
    "tabs, gzipped": gzip.compress(CLEAN.replace(",", "\t").encode()),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1000", "1.000"),
    "quoted thousands": CLEAN.replace("1000.5", '"1,000.5"'),
    "sep line": "sep=;\r\n" + EUROPEAN.replace("\n", "\r\n"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "titles": "Trial 7\nyield,,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "totals": CLEAN + "Total,,17\n",
    "pandas index": FRAME.to_csv(),
    "R index": FRAME.to_csv(index_label=False),
    "spaces": CLEAN.replace("Yield", " YIELD ").replace(",tea", ", tea "),
    "xlsx": written("to_excel", startrow=2, startcol=1),
    "parquet": written("to_parquet"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_equals_the_clean_one(read, form):
    table = read(FORMS[form])
    assert (table.features.tolist(), table.targets.tolist()) == (FEATURES, TARGETS)
    assert table.columns == ("dose", "kind=café", "kind=tea")


def test_without_a_header_no_row_is_lost(read):
    assert read(CLEAN.split("\n", 1)[1], -1).features.tolist() == FEATURES
    assert read("p,x,s\ne,x,y\np,b,s\ne,b,y\n", 1).targets.tolist() == list("pepe")


def test_arrays_and_svmlight(read):
    np.savez(arrays := io.BytesIO(), X=FEATURES, y=TARGETS)
    dump_svmlight_file(FEATURES, TARGETS, sparse := io.BytesIO(), zero_based=False)
    for table in (read(arrays.getvalue(), "y"), read(sparse.getvalue(), "label")):
        assert (table.features.tolist(), table.targets.tolist()) == (FEATURES, TARGETS)


def test_missing_values_follow_the_policy_and_are_reported(read):
    text = "a,b,yield\n1,x,1\n?,x,2\n5,NA,3\n9,x,\n"
    with pytest.warns(UserWarning, match="Dropped 1 row.*2 missing value"):
        assert read(text).features.tolist() == [[1, 0, 1], [3, 0, 1], [5, 1, 0]]
    assert np.isnan(read(text, missing="keep").features[1, 0])
    assert read(text, missing="drop").targets.tolist() == [1]
    with pytest.raises(ValueError, match="row 5"):
        read(text, missing="error")


@pytest.mark.parametrize(
    "name, values", [("PatientID", [7, 3, 9, 4, 8]), ("n", range(5)), ("who", list("abcde"))]
)
def test_identifiers_are_left_out_aloud(read, name, values):
    text = FRAME.assign(**{name: values}).to_csv(index=False)
    assert read(text).features.tolist() == FEATURES
    assert any(name in note for note in read(text).notes)
    assert read(text, categorical=[name]).features.shape == (5, 8)


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("-2", "low"), "row 4, column 'dose': 'low'"),
        (CLEAN.replace("-2", "inf"), "row 4, column 'dose'"),
        (CLEAN.replace(",6", ",high"), "row 5, column 'Yield'"),
        ("a,yield\n5%,1\n5%,2\n7%,3\n", "row 2, column 'a'"),
        ("a;yield\n1,234;1\n2,500;2\n", "`decimal`"),
        (CLEAN + "1,tea\n", "row 7 has 2"),
        (CLEAN.replace("Yield", "yeild"), "nearest names are \\['yeild'"),
        (CLEAN.replace("kind", "dose"), "two columns"),
        ("1,low,3\n4,5,6\n7,8,9\n", "`header`"),
        ("", "empty"),
        ("a,yield\n", "no rows"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged"),
    ],
)
def test_errors_name_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(_files, "MAX_BYTES", 1000)
    for content in (CLEAN * 100, gzip.compress(CLEAN.encode() * 100)):
        with pytest.raises(ValueError, match="past the limit"):
            read(content)
