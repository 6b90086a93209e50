"""How the commands have JAX compile."""

import importlib.metadata
import os

import jax


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed one already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(home, "implicit-norms", "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def compile_quickly() -> None:
    """Trades the speed of programs for that of compiling them. Call it before JAX first runs."""
    jax.config.update("jax_disable_most_optimizations", True)
    # This halves the time on a CPU. Later versions lack the flag, and an unknown flag is fatal.
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
