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
from tests.oracles import definite, gaussian

ROOT = Path(__file__).parent.parent
LAYERS = [
    *("core", "tracing", "linalg", "losses", "models", "geometry", "solutions", "transforms"),
    *("ntk", "problems", "data", "theory", "routes", "training", "sweeps", "plots", "estimators"),
    *("reports", "diagnostics", "comparison", "experiments", "cli", "operators"),
]


def test_importing_is_light_and_changes_nothing():
    program = """
import sys, jax
before = dict(jax.config.values)
import implicit_norms
heavy = {"matplotlib", "pandas", "xarray", "sklearn", "neural_tangents"} & set(sys.modules)
assert not heavy, heavy
assert before == {name: jax.config.values[name] for name in before}
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_a_layer_imports_only_from_those_above_it():
    package = ROOT / "implicit_norms"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("implicit_norms."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(layer), path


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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_the_examples_run_and_the_links_resolve(page, tmp_path, monkeypatch):
    text, names = page.read_text(), {}
    for target in re.findall(r"\]\((?!http|#)([\w./-]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), names)
    for block in re.findall(r"^```toml\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert sweep_config(parse_config(block, page.stem, quick=True))["ran"].all()


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: implicit_norms\.(\w+)", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted([*inorm.__all__, "plots", "experiments"])
