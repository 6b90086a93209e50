"""How the commands have JAX compile.

A small experiment spends most of its time compiling, so programs are kept on disk between runs.
They are machine code that JAX loads without a check, so the folder must be the user's alone.
"""

import importlib.metadata
import os
import shutil
import stat
from pathlib import Path

import jax

from implicit_norms.core.checks import warn


def _make_private(folder: Path) -> None:
    """Whoever can write into the cache can run code as its user."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if os.name != "posix":  # Windows keeps a home folder private by other means
        return
    status = folder.stat()
    if status.st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):  # others may have left programs there
        shutil.rmtree(folder)
        folder.mkdir(0o700)
    folder.chmod(0o700)


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed or refused one.

    JAX by default keeps only programs that took a second to compile. An experiment has many that
    take less, so the threshold is lowered. A cache that cannot be made private is a warning, not an
    error.
    """
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(home, "implicit-norms", "jax")
    try:
        _make_private(cache.parent)
        _make_private(cache)
    except OSError as error:
        warn(f"Compiled programs are not kept, for want of a private folder: {error}.")
        return
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def compile_quickly() -> None:
    """Trades the speed of programs for that of compiling them. Call it before JAX first runs."""
    jax.config.update("jax_disable_most_optimizations", True)
    # This halves the time on a CPU. Later versions lack the flag, and an unknown flag is fatal.
    flag, flags = "--xla_cpu_use_fusion_emitters", os.environ.get("XLA_FLAGS", "")
    if importlib.metadata.version("jaxlib").startswith("0.10.") and flag not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {flag}=false".strip()
