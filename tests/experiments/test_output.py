import os

import pytest
import xarray as xr

from implicit_norms import save_results
from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.output import SIGNATURE, RunFolder


def write(out, version, figures, loss=1.0):
    with RunFolder(out).staged() as folder:
        attrs = {"generator": SIGNATURE, "figures": " ".join(figures), "version": version}
        save_results(xr.Dataset({"loss": loss}, attrs=attrs), folder / "results.nc")
        for name in ("report.html", *figures):
            (folder / name).write_text(f"{SIGNATURE} {version}")


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir()}


def test_a_new_result_replaces_the_old_one_and_keeps_the_users_files(tmp_path):
    write(tmp_path, 1, ["a.png", "b.png", "edited.png"])
    mine = {"notes.txt": b"mine", "copy.png": SIGNATURE.encode(), "edited.png": b"mine"}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    write(tmp_path, 2, ["a.png"])
    after = contents(tmp_path)
    assert set(after) == {"results.nc", "report.html", "a.png", *mine}
    assert after["a.png"].endswith(b"2") and mine.items() <= after.items()


def test_every_other_result_is_kept_whole_even_by_an_index(tmp_path):
    write(tmp_path, 1, ["a.png", "b.png"])
    first = contents(tmp_path)
    with pytest.warns(UserWarning, match="earlier-1"):
        write(tmp_path, 2, ["a.png"], loss=2.0)
    with pytest.warns(UserWarning, match="earlier-2"), RunFolder(tmp_path).staged() as folder:
        (folder / "report.html").write_text(SIGNATURE)
    assert contents(tmp_path / "earlier-1") == first
    assert set(contents(tmp_path / "earlier-2")) == {"results.nc", "report.html", "a.png"}
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "earlier-1", "earlier-2"}


@pytest.mark.parametrize("loss", [1.0, 2.0])
@pytest.mark.parametrize("failing", range(4))
def test_an_interruption_at_any_rename_leaves_the_old_result_whole(
    tmp_path, monkeypatch, failing, loss
):
    write(tmp_path, 1, ["a.png", "b.png"])
    before, replace, calls = contents(tmp_path), os.replace, iter(range(100))

    def unreliable(source, target):
        if next(calls) == failing:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", unreliable)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, 2, ["a.png", "c.png"], loss)
    assert contents(tmp_path) == before


def test_a_failure_while_writing_changes_nothing(tmp_path):
    write(tmp_path, 1, [])
    before = contents(tmp_path)
    with pytest.raises(OSError, match="full"), RunFolder(tmp_path).staged() as folder:
        (folder / "report.html").write_text("half")
        raise OSError("full")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["results.nc", "report.html"])
def test_a_users_file_under_one_of_our_names_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ConfigError, match=f"{name} exists and is not from an earlier run"):
        RunFolder(tmp_path).check([name])
    with pytest.raises(ConfigError, match="is a file"):
        RunFolder(tmp_path / name / "below").check([name])
