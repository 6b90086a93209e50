"""What holds for the package as a whole."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.sweeping import sweep_config
from tests.frameworks import framework
from tests.oracles import definite, gaussian

ROOT = Path(__file__).parent.parent
LAYERS = [
    *("core", "tracing", "linalg", "losses", "models", "geometry", "solutions", "transforms"),
    *("ntk", "problems", "data", "theory", "routes", "training", "sweeps", "plots", "estimators"),
    *("reports", "diagnostics", "comparison", "experiments", "cli", "old_pickles"),
]


def test_importing_is_light_and_changes_nothing():
    program = """
import sys, jax
before = dict(jax.config.values)
import implicit_norms
heavy = {"matplotlib", "pandas", "xarray", "sklearn", "pydantic", "neural_tangents"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
assert before == {name: jax.config.values[name] for name in before}
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def imported_modules(source):
    """The dotted names under the package that a module imports, in any form."""
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in getattr(node, "names", ()) if isinstance(alias, ast.alias)]
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            names = [f"{node.module}.{name}" for name in names]
        yield from (name.split(".")[1:] for name in names if name.split(".")[0] == "implicit_norms")


def upward_imports(layer, source):
    """The package's top level stands on every layer, so no layer may import a name from it."""
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    return [name for name in imported_modules(source) if not name or name[0] not in allowed]


SOURCES = sorted(
    set((ROOT / "implicit_norms").rglob("*.py")) - {ROOT / "implicit_norms/__init__.py"}
)


def test_a_layer_imports_only_from_those_above_it():
    for path in SOURCES:
        layer = path.relative_to(ROOT / "implicit_norms").parts[0].removesuffix(".py")
        assert upward_imports(layer, path.read_text()) == [], path


@pytest.mark.parametrize(
    "line",
    [
        "from implicit_norms import theory",
        "from implicit_norms import sweep",
        "import implicit_norms as inorm",
        "import implicit_norms.sweeps.grid",
        "def f():\n    from implicit_norms.plots import style",
    ],
)
def test_the_layering_test_sees_every_form_of_import(line):
    assert upward_imports("geometry", line)


def test_no_module_imports_anothers_private_name():
    for path in SOURCES:
        assert not [n for n in imported_modules(path.read_text()) if n[-1].startswith("_")], path


def test_no_module_is_imported_by_a_name_that_only_pickles_need():
    former = {name for names in inorm.old_pickles.FORMER_NAMES.values() for name in names}
    for path in SOURCES:
        assert not {".".join(n[:2]) for n in imported_modules(path.read_text())} & former, path


@pytest.mark.slow
def test_heavy_modules_load_on_first_use():
    program = (
        "import implicit_norms as i; i.plots.curves, i.experiments.run; assert not hasattr(i, 'x')"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_the_highest_matmul_precision(platform):
    def program(X, y, P):
        span, covariance = inorm.data_span(X), inorm.inverse_covariance(X, damping=1.0)
        ball = inorm.norm_ball(1.0, P)
        first = inorm.projected(optax.adam(0.1), span, ball)
        optimizer = inorm.switch(first, inorm.projected_pgd(0.1, covariance, span), 2)
        run = inorm.train(inorm.LinearProblem(X, y), optimizer, steps=4, metrics="outside_span")
        return run, inorm.min_norm_solution(X, y, P), inorm.pgd_flow(X, y, 1.0)

    inputs = map(jnp.asarray, (gaussian(0, 3, 5), gaussian(1, 3), definite(2, 5)))
    text = jax.export.export(jax.jit(program), platforms=[platform])(*inputs).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 10
    assert [line for line in products if "HIGHEST" not in line] == []


PAGES = [pytest.param(ROOT / "README.md", id="README.md")] + [
    pytest.param(page, id=page.name, marks=pytest.mark.slow)
    for page in sorted(ROOT.glob("docs/*.md"))
    if page.name != "sweeps.md"  # tests/sweeps/test_recipes.py runs that one
]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_the_links_resolve(page, tmp_path, monkeypatch):
    text, names = page.read_text(), {}
    for target in re.findall(r"\]\((?!http|#)([\w./-]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        for name in re.findall(r"^(?:from|import) (flax|equinox)", block, re.MULTILINE):
            framework("flax.nnx" if name == "flax" else name)
        exec(compile(block, page.name, "exec"), names)
    for block in re.findall(r"^```toml\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert sweep_config(parse_config(block, page.stem, quick=True))["ran"].all()


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: implicit_norms\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(
        [*inorm.__all__, "comparison", "estimators", "plots", "experiments"]
    )
