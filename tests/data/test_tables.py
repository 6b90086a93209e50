import bz2
import gzip
import io
import lzma
import pickle

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from sklearn.datasets import dump_svmlight_file

from implicit_norms import read_table
from implicit_norms.data.tables import cells
from implicit_norms.data.tables.columns import Column
from implicit_norms.data.tables.reading import parse, parse_like

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLEAN = "dose,kind,Yield\n0.5,café,3.5\n1.25,tea,4\n-2,café,1.5\n1000.5,tea,6\n7,tea,2\n"
FEATURES = [[0.5, 1, 0], [1.25, 0, 1], [-2, 1, 0], [1000.5, 0, 1], [7, 0, 1]]
TARGETS = [3.5, 4, 1.5, 6, 2]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.read_csv(io.StringIO(CLEAN))
ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]


def written(method, **options):
    getattr(FRAME, method)(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def with_first_dose(dose):
    return workbook(data=[ROWS[0], [dose, *ROWS[1][1:]], *ROWS[2:]])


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
    "full-width digits": CLEAN.replace("1.25", "\uff11\uff0e\uff12\uff15"),
    "totals": CLEAN + "Total,,17\n",
    "pandas index": FRAME.to_csv(),
    "R index": FRAME.to_csv(index_label=False),
    "spaces": CLEAN.replace("Yield", " YIELD ").replace(",tea", ", tea "),
    "xlsx": written("to_excel", startrow=2, startcol=1),
    "xlsx with notes": workbook(notes=[["by", "me"], ["on", "Monday"]], data=ROWS),
    "xlsx with a number as text": with_first_dose("0,5"),
    "wide title": "Exported:,Monday\n" + CLEAN,
    "index twice": FRAME.reset_index(names="Unnamed: 0.1").to_csv(),
    "parquet": written("to_parquet"),
    "parquet with an index": FRAME.set_index("Yield").to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_equals_the_clean_one(read, form):
    table = read(FORMS[form])
    assert (table.features.tolist(), table.targets.tolist()) == (FEATURES, TARGETS)
    assert table.columns == ("dose", "kind=café", "kind=tea")


def test_without_a_header_no_row_is_lost(read):
    assert read(CLEAN.split("\n", 1)[1], -1).features.tolist() == FEATURES
    assert read("p,x,s\ne,x,y\np,b,s\ne,b,y\n", 1).targets.tolist() == list("pepe")


def test_wavelengths_are_not_taken_for_data(read, tmp_path):
    spectra = pd.DataFrame(np.random.default_rng(0).random((4, 8)), columns=range(900, 908))
    text = spectra.to_csv(index=False)
    with pytest.raises(ValueError, match="`header`"):
        read(text, None)
    np.testing.assert_array_equal(read(text, None, header=True).features, spectra)
    spectra.assign(octane=1.5).to_csv(tmp_path / "old", index=False)
    new = parse_like(tmp_path / "table", parse(tmp_path / "old", "octane").columns)
    np.testing.assert_array_equal(new.features, spectra)


def test_without_a_header_a_new_table_may_lack_the_target(tmp_path):
    for name, text in {"old": "1,2,3\n0,5,6\n", "bare": "7,8\n", "blank": ",7,8\n,7,8\n"}.items():
        (tmp_path / name).write_text(text)
    columns = parse(tmp_path / "old", 1).columns
    for name in ("bare", "blank"):
        assert parse_like(tmp_path / name, columns).features[0].tolist() == [7, 8]


def test_lists_in_parquet_become_columns(read):
    table = read(pd.DataFrame({"e": FEATURES, "yield": TARGETS}).to_parquet())
    assert (table.features.tolist(), table.columns) == (FEATURES, ("e1", "e2", "e3"))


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
    "name, values",
    [
        ("PatientID", [7, 3, 9, 4, 8]),
        ("Sample no.", [7, 3, 9, 4, 8]),
        ("n", range(5)),
        ("who", list("abcde")),
    ],
)
def test_identifiers_are_left_out_aloud(read, name, values):
    text = FRAME.assign(**{name: values}).to_csv(index=False)
    assert read(text).features.tolist() == FEATURES
    assert any(name in note for note in read(text).notes)
    assert read(text, categorical=[name]).features.shape == (5, 8)


def test_what_may_be_an_identifier_is_never_kept_silently(read):
    order = np.random.default_rng(0).permutation(12)
    frame = pd.DataFrame({"X": order, "mrn": order**2, "index": 1.3 + order / 99, "yield": 0.5})
    table = read(frame.to_csv(index=False))
    assert table.columns == ("mrn", "index")
    assert [note[:12] for note in table.notes] == ["Left out 'X'", "Kept 'mrn', "]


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
        (with_first_dose("#DIV/0!"), "row 2, column 'dose': '#DIV/0!'"),
        (workbook(a=ROWS, b=ROWS), "`sheet`"),
        ('yield,a\n1,x\n2,"y\n3,x\n', "row 3 opens a quote"),
        ("a;yield\n1,5;0.5\n1,5;1.5\n2,5;2.5\n2,5;3.5\n2;4.5\n", "row 2, column 'a'"),
        (written("to_parquet")[:-20], "damaged"),
        (pd.DataFrame({"e": [[1], [1, 2]]}).to_parquet(), "row 2, column 'e'"),
        ("a,yield\n", "no rows"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_errors_name_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(cells, "MAX_BYTES", 1000)
    for content in (CLEAN * 100, gzip.compress(CLEAN.encode() * 100)):
        with pytest.raises(ValueError, match="past the limit"):
            read(content)


def saved(save, *arguments):
    save(buffer := io.BytesIO(), *arguments)
    return buffer.getvalue()


ARFF = """% Trial 7
@RELATION trial
@attribute dose real
@attribute kind {1,2}
@attribute 'Yield' numeric
@data
""" + CLEAN.split("\n", 1)[1].replace("café", "1").replace("tea", "2")
SVMLIGHT = b"# note\n" * 30 + saved(lambda file: dump_svmlight_file(FEATURES, TARGETS, file))
NAMED = FRAME.set_axis(list("vwxyz")).T
MORE_FORMS = {
    "bzip2": (bz2.compress(CLEAN.encode()), "yield", {}),
    "xz": (lzma.compress(CLEAN.encode()), "yield", {}),
    "arff": (ARFF, "yield", {}),
    "svmlight under comments": (SVMLIGHT, "label", {}),
    "npy": (saved(np.save, np.column_stack([FEATURES, TARGETS])), -1, {}),
    "npy records": (saved(np.save, FRAME.to_records(False, {"kind": "U4"})), "yield", {}),
    "samples in columns": (NAMED.to_csv(), "yield", {"transpose": True}),
    "unnamed samples in columns": (NAMED.to_csv(header=False), "yield", {"transpose": True}),
    "xlsx in columns": (saved(NAMED.to_excel), "yield", {"transpose": True}),
    "npy in columns": (saved(np.save, np.c_[FEATURES, TARGETS].T), -1, {"transpose": True}),
}


@pytest.mark.parametrize("form", MORE_FORMS)
def test_other_formats_and_layouts(read, form):
    content, target, options = MORE_FORMS[form]
    table = read(content, target, **options)
    assert (table.features.tolist(), table.targets.tolist()) == (FEATURES, TARGETS)


@pytest.mark.parametrize(
    "content, message",
    [
        (saved(scipy.io.savemat, {"X": FEATURES}), "MATLAB"),
        (pickle.dumps(FEATURES, 4), "pickle"),
        (
            '!Series_title\t"A"\n!series_matrix_table_begin\nID\ta\nx\t1\n!series_matrix_table_end\n',
            "GEO",
        ),
        (ARFF.replace("{1,2}", "relational"), "ARFF"),
        (ARFF + "1,3,2\n", "line 1.: '3' is not of 'kind'"),
        (ARFF + "x,1,2\n", "'x' is not of 'dose'"),
        (ARFF + "{0 1, 2 3}\n", "ARFF"),
        (saved(np.save, np.array([{}])), "array of numbers"),
        (bz2.compress(CLEAN.encode())[:-12], "damaged"),
        ("kind,yield\nЃа,1\nЃб,22\n".encode("cp1251"), "`encoding`"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_is_refused_by_name(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_numbers_aligned_with_spaces_before_a_tab(read):
    text = "".join(f'{18.5 + i}   {i % 3 + 4}   {307.5 - i}\t"make {i % 4}"\n' for i in range(40))
    table = read(text, 1)
    assert table.targets.tolist() == [18.5 + i for i in range(40)]
    assert table.features[1].tolist() == [5, 306.5, 0, 1, 0, 0]
    named = read("mpg cylinders size\tname\n" + text.replace('"', ""), "mpg")
    np.testing.assert_array_equal(named.features, table.features)
    assert "`separator`" in " ".join(read(text, 1, separator="tab").notes)


def test_numbered_names_between_flags_are_not_taken_for_data(read):
    rows = [f"g{i}" + f",{i * 7 - 214},{'AP'[i % 2]}" * 4 for i in range(12)]
    with pytest.raises(ValueError, match="names or data"):
        read("\n".join(["Gene name,1,flag,2,flag,8,flag,5,flag", *rows]), None)
    assert len(read("\n".join(rows), None).features) == 12


def test_sample_codes_with_a_few_repeats_get_a_note(read):
    codes = np.random.default_rng(0).integers(10**6, 2 * 10**6, 40)
    codes[[5, 17, 30]] = codes[[4, 2, 29]]
    table = read("".join(f"{code},{i % 7},{i % 2}\n" for i, code in enumerate(codes)), -1)
    assert any("Kept 'column 1'" in note and "`ignore`" in note for note in table.notes)


def test_single_quotes_are_removed_and_older_levels_still_match(read, tmp_path):
    table = read("'kind','yield'\n'1.0','no'\n'it's','yes'\n'it's','no'\n'b','no'\n")
    assert table.targets.tolist() == ["no", "yes", "no", "no"]
    assert table.columns == ("kind=1", "kind=b", "kind=it's")
    older = [Column("'kind'", ("'1.0'", "'b'", "'it's'"))]
    np.testing.assert_array_equal(parse_like(tmp_path / "table", older).features, table.features)


@pytest.mark.parametrize("typed", ["Tea", "tea."])
def test_labels_that_nearly_agree_get_a_note(read, typed):
    assert "kept apart" in read(CLEAN.replace("tea", typed, 1)).notes[0]


def test_arff_with_any_spaces_and_quotes(read):
    text = """@relation r
@attribute k {a,b, c}
@attribute "the place" {'x, y', "it's", Zürich }
@attribute y numeric
@data
a,Zürich,1
c, 'x, y' ,2 % a note
b\t'it\\'s'\t3
?,"it's",4
"""
    table = read(text, "y")
    places = ["the place=Zürich", "the place=it's", "the place=x, y"]
    assert table.columns == ("k=?", "k=a", "k=b", "k=c", *places)
    assert table.features[:, :4].argmax(1).tolist() == [1, 3, 2, 0]
    assert table.features[:, 4:].argmax(1).tolist() == [0, 2, 1, 1]
    assert table.targets.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("form", ["arff", "csv", "parquet"])
@pytest.mark.parametrize("levels", [["1.1", "1.10", "2"], ["007", "7", "1" * 17, "1" * 16 + "2"]])
def test_categories_that_look_like_the_same_number_stay_apart(read, form, levels):
    frame = pd.DataFrame({"k": pd.Categorical(levels), "y": np.arange(len(levels)) + 0.5})
    head = f"@relation r\n@attribute k {{{','.join(levels)}}}\n@attribute y real\n@data\n"
    content, options = {
        "arff": (head + frame.to_csv(header=False, index=False), {}),
        "csv": (frame.to_csv(index=False), {"categorical": ["k"], "header": True}),
        "parquet": (frame.to_parquet(), {}),
    }[form]
    table = read(content, "y", **options)
    assert [table.columns[row.argmax()] for row in table.features] == [f"k={k}" for k in levels]
    # A later table that holds only one of them is matched to that one.
    columns = [Column("k", tuple(levels))]
    assert parse_like(frame[1:2], columns).features.argmax() == 1


def test_a_declared_category_is_never_a_gap(read):
    text = "@relation r\n@attribute x real\n@attribute y {NA,EU}\n@data\n1,NA\n2,EU\n3,?\n"
    assert read(text, "y").targets.tolist() == ["NA", "EU"]


def test_a_category_may_begin_with_a_hash_or_a_plus(read):
    header = "@relation r\n@attribute k {#f00,red}\n@attribute yield real\n@data\n"
    assert len(read(header + "#f00,1\nred,2\n#f00,3\nred,4\n").targets) == 4
    signs = read("x,yield\n1,+1\n2,-1\n3,1\n4,-1\n", categorical=["yield"]).targets
    assert len(set(np.ravel(signs))) == 2 and np.array_equal(signs[0], signs[2])
