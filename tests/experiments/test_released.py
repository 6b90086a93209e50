"""A config, and the result that release 0.1.0 wrote for it."""

import shutil
from pathlib import Path

import xarray as xr

import implicit_norms as inorm
from implicit_norms import experiments
from implicit_norms.experiments.loading import load_config
from implicit_norms.experiments.output import settings_key

CONFIG, RESULT = (Path(__file__).with_name(n) for n in ("released.toml", "released_results.nc"))


def test_its_checkpoint_keeps_its_name():
    assert settings_key(load_config(CONFIG)) == inorm.load_results(RESULT).attrs["settings_key"]


def test_it_gives_the_same_numbers_and_replaces_the_released_result(tmp_path):
    shutil.copy(RESULT, tmp_path / "results.nc")
    (config := tmp_path / "released.toml").write_text("figures = []\n" + CONFIG.read_text())
    found, released = experiments.run(config, tmp_path), inorm.load_results(RESULT)
    for name in ("train_loss", "test_loss", "diverged", "ran"):
        xr.testing.assert_allclose(
            found[name].reset_coords(drop=True), released[name].reset_coords(drop=True), rtol=1e-4
        )
