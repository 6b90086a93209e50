import importlib.metadata
import os
import stat

import jax
import pytest

from implicit_norms.cli.compilation import compile_quickly, keep_compiled_programs


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """Stands in for JAX's settings, which would outlive the test."""
    values = {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    monkeypatch.setattr(type(jax.config), "values", values)
    monkeypatch.setattr(jax.config, "update", values.__setitem__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return values


@pytest.mark.parametrize("mode, trusted", [(None, False), (0o755, True), (0o775, False)])
def test_the_cache_is_private_and_holds_nothing_that_others_could_write(
    settings, tmp_path, mode, trusted
):
    cache = tmp_path / "implicit-norms" / "jax"
    if mode:
        cache.mkdir(0o700, parents=True)
        (cache / "program").touch()
        cache.parent.chmod(0o755)
        cache.chmod(mode)
    keep_compiled_programs()
    assert settings["jax_compilation_cache_dir"] == str(cache)
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (cache, cache.parent)} == {0o700}
    assert (cache / "program").exists() == trusted


def test_another_users_folder_is_not_used(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="another user"):
        keep_compiled_programs()
    assert settings["jax_compilation_cache_dir"] is None


def test_compiling_quickly_adds_to_the_flags(settings, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.10.2")
    compile_quickly()
    assert os.environ["XLA_FLAGS"] == "--mine --xla_cpu_use_fusion_emitters=false"
