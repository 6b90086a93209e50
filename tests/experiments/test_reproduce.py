"""Cases, closed forms and equivalent preconditioners in configs, and the `reproduce` command."""

import csv

import jax
import numpy as np
import pytest
from click.testing import CliRunner

import implicit_norms as inorm
from implicit_norms.cli import main
from implicit_norms.experiments import ConfigError, figures, running
from implicit_norms.experiments.building.networks import build_resnet20
from implicit_norms.experiments.building.problem import problem_factory
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.sweeping import sweep_config

CASES = """
cases = [
  { name = "wide", data.inputs = [[1, 0], [2, 2]], grid.learning_rate = [0.1, 0.2] },
  { name = "narrow", data.inputs = [[1, 0], [1, 1]] },
  { name = "mushroom", data.source = "mushroom" },
]
data = { source = "points", targets = [1, 1], train = 2 }
training = { steps = 4, seeds = 2, metrics = ["norm"] }
grid = { learning_rate = [0.1] }
optimizers = [{ kind = "sgd" }]
quick = { cases = ["wide", "mushroom"], training.steps = 1 }

[[figures]]
kind = "curves"
metric = ["norm", "train_loss"]
each.learning_rate = [0.1, 0.2]

[[claims]]
claim = "=It moves <far>"
cases = ["wide", "narrow", "mushroom"]
values.length = 'norm("sgd", learning_rate=0.1)'
check = "length > 0.35"
"""


def descent(X, steps):
    X, w = np.array(X, float), np.zeros(2)
    for _ in range(steps):
        w -= 0.1 * X.T @ (X @ w - 1) / 2
    return np.linalg.norm(w)


@pytest.fixture
def bundled(tmp_path, monkeypatch):
    path = tmp_path / "tiny.toml"
    path.write_text(CASES)
    monkeypatch.setattr(running, "bundled_configs", lambda: {"tiny": path})
    return path


def reproduce(out, *options):
    done = CliRunner().invoke(main, ["reproduce", "--out", str(out), *options])
    if done.exit_code:
        return done.output
    with (out / "claims.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_reproduce_judges_each_case_and_resumes(bundled, tmp_path, monkeypatch):
    out = tmp_path / "out"
    rows = reproduce(out)
    wide, narrow = descent([[1, 0], [2, 2]], 4), descent([[1, 0], [1, 1]], 4)
    assert list(rows[0]) == ["experiment", "claim", "paper", "measured", "verdict"]
    assert [row["measured"] for row in rows[:2]] == [f"length {wide:.3g}", f"length {narrow:.3g}"]
    assert [row["verdict"] for row in rows] == ["holds", "holds", "skipped"]
    assert rows[0]["claim"] == "'=It moves <far> (wide)"
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;far&gt;" in page and 'href="tiny/report.html"' in page and "<img" in page
    result = inorm.load_results(out / "tiny" / "results.nc")
    assert result["ran"].sel(learning_rate=0.2).any(["optimizer", "seed"]).values.tolist() == [1, 0]

    with monkeypatch.context() as patch:
        patch.setattr(running, "sweep_config", lambda *_, **__: pytest.fail("it ran again"))
        bundled.write_text(CASES.replace("0.35", str((wide + narrow) / 2)))
        assert [row["verdict"] for row in reproduce(out)] == ["holds", "fails", "skipped"]
        patch.setattr(running, "source_code", lambda: "edited")
        assert running.finished(parse_config(CASES, "tiny"), out / "tiny", None) is None
    assert "holds a full-size result" in reproduce(out, "--quick")
    quick = reproduce(tmp_path / "quick", "--quick")
    assert [row["verdict"] for row in quick] == ["inconclusive", "skipped"]
    assert quick[0]["measured"] == f"length {descent([[1, 0], [2, 2]], 1):.3g}"


def test_reproduce_refuses_before_any_work(bundled, tmp_path):
    assert 'the nearest is "tiny"' in reproduce(tmp_path / "out", "--only", "tony")
    (tmp_path / "claims.csv").write_text("mine")
    assert "not from an earlier run" in reproduce(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["claims.csv", "tiny.toml"]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('name = "narrow"', 'name = "wide"', "is taken"),
        ('name = "narrow"', "name = 3", "all numbers or all text"),
        ('name = "narrow"', 'name = "narrow", training.steps = 2', "all cases share this key"),
        ('name = "narrow"', 'name = "narrow", optimizers.b1 = 0.5', "no optimizer sets this key"),
        ("[[1, 0], [1, 1]]", "[[1, 0], [1]]", 'rows of one length.*in the case "narrow"'),
        ('cases = ["wide", "mushroom"]', 'cases = ["wde"]', 'quick.cases: .* nearest is "wide"'),
        ("each.learning_rate = [0.1, 0.2]", "where.case = 'wde'", 'where.case: "wde" is not among'),
        ("each.learning_rate = [0.1, 0.2]", "each.learning_rate = [3]", "3.0 is not among"),
        ('name = "narrow"', 'name = "narrow", optimizers.kind = "adam"', "renames an optimizer"),
        ('kind = "sgd"', 'kind = "pgd", preconditioner = "population"', "synthetic data"),
    ],
)
def test_mistakes_in_cases(old, new, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(CASES.replace(old, new), "name")


@pytest.mark.slow
def test_closed_forms_and_their_risks_against_numpy():
    config = parse_config(
        """
        data = { source = "aligned", dimension = 8, train = 4, noise = 0.5, alignment = -1 }
        optimizers = [{ kind = "solution", preconditioner = "additive", alpha = [0.25, 1] }]
        [training]
        steps = 1
        seeds = 1
        compare = ["alpha"]
        metrics = ["excess_risk", "limit_bias", "limit_variance", "asymptotic_risk"]""",
        "name",
    )
    found = sweep_config(config).isel(step=-1).squeeze()
    problem = problem_factory(config)(jax.random.key(0))
    X, y, s = map(np.float64, (problem.X, problem.y, problem.covariance.values))
    lift = (X / (0.25 * s + 0.75)).T
    A = lift @ np.linalg.inv(X @ lift)
    expected = {
        "excess_risk": s @ (A @ y - problem.teacher) ** 2,
        "limit_bias": s @ (np.eye(8) - A @ X) ** 2 @ (1 / s / 8),
        "limit_variance": 0.25 * (s @ A**2).sum(),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(found[name].sel(alpha=0.25), value, rtol=1e-4)
    # Natural gradient at d = 2n: a bias of 1/2 and a variance of σ².
    np.testing.assert_allclose(found["asymptotic_risk"].sel(alpha=1), 0.75, rtol=1e-4)


@pytest.mark.slow
def test_an_equivalent_preconditioner_follows_each_seeds_own_solution():
    text = """
        data = { source = "gaussian", dimension = 6, train = 2, condition_number = 10 }
        training = { steps = 2000, seeds = [7, 3], metrics = ["norm", "outside_span"] }
        [[optimizers]]
        kind = "pgd"
        learning_rate = [0.01, 0.1]
        preconditioner = "equivalent"
        equivalent_to = "adagrad"
        [[optimizers]]
        kind = "adagrad"
        learning_rate = [1e-6, 0.5]"""
    result = sweep_config(parse_config(text, "name"))
    follower, leader = (
        inorm.select_best(result)
        .isel(step=-1)[["norm", "outside_span"]]
        .to_dataarray()
        .transpose("optimizer", ...)
    )
    assert leader.min() > 0.05
    np.testing.assert_allclose(follower, leader, rtol=1e-3)


def test_the_resnet_has_twenty_layers_and_two_shortcuts():
    shapes = jax.eval_shape(lambda: build_resnet20().init(jax.random.key(0), (1, 32, 32, 3))[1])
    weights = [leaf for leaf in jax.tree.leaves(shapes) if leaf.ndim == 4 and leaf.shape[2] > 1]
    assert sorted(leaf.shape[0] for leaf in weights) == [1] * 2 + [3] * 19
    assert 0.265e6 < sum(leaf.size for leaf in jax.tree.leaves(shapes)) < 0.275e6  # 0.27M


def test_a_run_that_overshoots_and_recovers_can_count_as_diverged():
    text = """
        data = { source = "points", inputs = [[1]], targets = [1], train = 1 }
        training = { steps = 50, seeds = 1, diverges_above = 10 }
        optimizers = [{ kind = "adagrad", learning_rate = [4, 4.2] }]"""
    # The first step is the learning rate, and multiplies the loss by (rate - 1)²: 9 and 10.24.
    result = sweep_config(parse_config(text, "name")).squeeze()
    assert result["diverged"].values.tolist() == [False, True]
    assert result["train_loss"].isel(step=-1).max() < 1e-6


@pytest.mark.slow
def test_boundaries_are_drawn_over_the_rows_that_were_trained_on(monkeypatch):
    text = """
        data = { source = "relative_margin", train = 5, test = 2 }
        training = { steps = 1, seeds = 1, float64 = true }
        optimizers = [{ kind = "sgd", learning_rate = 1 }]
        figures = [{ kind = "boundaries" }]"""
    config, drawn = parse_config(text, "name"), []
    monkeypatch.setattr(
        figures.plots, "decision_boundaries", lambda *given, ax: drawn.extend(given)
    )
    assert list(figures.render_figures(config, sweep_config(config))) == ["boundaries.png"]
    X, y, lines = drawn
    np.testing.assert_allclose(lines["sgd"], np.asarray(y) @ np.asarray(X) / 5)


def test_a_short_logarithmic_axis_is_labelled_by_its_values(monkeypatch):
    text = """
        data = { source = "points", inputs = [[1]], targets = [1], train = 1 }
        training = { steps = 1, seeds = 1 }
        optimizers = [{ kind = "sgd", learning_rate = [0.035, 0.14, 0.42] }]
        figures = [{ kind = "sensitivity", metric = "train_loss" }]"""
    config, drawn = parse_config(text, "name"), []
    monkeypatch.setattr(figures.Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    figures.render_figures(config, sweep_config(config))
    labels = drawn[0].axes[0].get_xticklabels(which="both")
    assert [label.get_text() for label in labels] == ["0.035", "0.14", "0.42"]
