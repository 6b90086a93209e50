import os

import pytest
import xarray as xr

from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.output import SIGNATURE, RunFolder


def write(out, version, figures):
    with RunFolder(out).staged() as folder:
        attrs = {"generator": SIGNATURE, "figures": " ".join(figures), "version": version}
        xr.Dataset(attrs=attrs).to_netcdf(folder / "results.nc", engine="h5netcdf")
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


@pytest.mark.parametrize("failing", range(4))
def test_an_interruption_at_any_rename_leaves_the_old_result_whole(tmp_path, monkeypatch, failing):
    write(tmp_path, 1, ["a.png", "b.png"])
    before, replace, calls = contents(tmp_path), os.replace, iter(range(100))

    def unreliable(source, target):
        if next(calls) == failing:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", unreliable)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, 2, ["a.png", "c.png"])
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
