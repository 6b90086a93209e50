import base64
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from click.testing import CliRunner

import implicit_norms as inorm
from implicit_norms.cli import main
from implicit_norms.experiments import sweeping
from implicit_norms.experiments.building.problem import problem_factory
from implicit_norms.experiments.loading import parse_config
from tests.experiments.configs import SMALL, edited, with_network

NAME = r"<script>$\frac$ & é"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def run(folder, text, *options):
    (folder / "small.toml").write_text(text, encoding="utf-8")
    arguments = ["run", str(folder / "small.toml"), *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.slow
def test_run_from_config_to_report_and_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = edited('"Small"', f"'{NAME}'", '"sgd"', f"'sgd'\nname = '{NAME}'")
    done, out = run(tmp_path, text), tmp_path / "results" / "small"
    assert done.exit_code == 0 and "4/4" in done.stderr

    result = inorm.load_results(out / "results.nc")
    assert result.attrs["config"] == text
    finals = []
    for seed in (0, 1):
        problem = problem_factory(parse_config(text, ""))(jax.random.key(seed))
        X, y, w = np.float64(problem.X), np.float64(problem.y), np.zeros(13)
        for _ in range(20):
            w -= 0.01 * X.T @ (X @ w - y) / 12
        finals.append(np.mean((problem.test.X @ w - problem.test.y) ** 2) / 2)
    found = result["test_loss"].sel(optimizer=NAME, learning_rate=0.01, step=20)
    np.testing.assert_allclose(found, finals, rtol=1e-4)
    row = next(line for line in done.stdout.splitlines() if "spectral" in line)
    assert f"{np.median(finals):.3g} [" in row and " 0.01 " in row and " 2/4 " in row

    page = Page((out / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert NAME in page.texts and text in page.texts
    assert f"{NAME}: {result['route_reason'].item()}" in page.texts
    for shown in (" ".join(page.texts), " ".join(done.stdout.split())):
        assert f"on the edge of the grid for {NAME} (2 of 2 seeds)" in shown
    (source,) = [attrs["src"] for _, attrs in page.tags if "src" in attrs]
    png = (out / "test_loss-learning_rate.png").read_bytes()
    assert base64.b64decode(source.removeprefix("data:image/png;base64,")) == png

    (out / "notes.txt").write_text("mine")
    other = run(tmp_path, edited('"sensitivity"', '"curves"'), "--out", str(out))
    assert other.exit_code == 0 and f"now in {out / 'earlier-1'}" in other.stderr
    assert (out / "earlier-1" / "test_loss-learning_rate.png").read_bytes() == png
    names = {path.name for path in out.iterdir()} - {"earlier-1"}
    assert names == {"results.nc", "report.html", "test_loss-step.png", "notes.txt", ".checkpoint"}


@pytest.mark.slow
def test_a_data_axis_is_reported_and_never_tuned_even_if_every_run_diverges(tmp_path):
    text = edited("train = 12", "train = 12\nlabel_noise = [0, 0.4]", "0.01, 100", "100, 1000")
    text += '[[figures]]\nkind = "curves"\nmetric = "test_loss"\n'
    done = run(tmp_path, text, "--out", str(tmp_path))
    rows = [line.split()[2:] for line in done.stdout.splitlines() if line.startswith("label_noise")]
    assert rows == [[noise, "sgd", "-", "-", "-", "4/4", "spectral"] for noise in ("0", "0.4")]


@pytest.mark.parametrize(
    "text, out, message",
    [(edited("steps", "stpes"), "out", "training.stpes"), (SMALL, "small.toml", "is a file")],
)
def test_a_mistake_is_one_line_before_any_work(tmp_path, monkeypatch, text, out, message):
    monkeypatch.setattr(sweeping, "sweep", lambda *_, **__: pytest.fail("the sweep started"))
    done = run(tmp_path, text, "--out", str(tmp_path / out))
    assert done.exit_code == 1 and message in done.stderr and done.stderr.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["small.toml"]


@pytest.mark.parametrize(
    "text",
    [
        edited('"wine"', '"gaussian"\ndimension = 2e9\ntest = 1e6'),
        edited('"wine"', '"aligned"\ndimension = 2e9\ntest = 2e9'),
        with_network("network", "hidden = [1e7, 1e7]"),
    ],
)
def test_a_config_that_cannot_fit_is_refused_with_its_size(tmp_path, text):
    done = run(tmp_path, text, "--out", str(tmp_path / "out"))
    assert done.exit_code == 1 and " GB" in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_maximum_margin_radius_of_inseparable_data_is_an_error(tmp_path):
    ball = '"sgd"\nproject = ["ball"]\nradius = "max_margin"'
    text = edited("train = 12", "train = 150\nlabel_noise = 0.5", '"sgd"', ball)
    done = run(tmp_path, text, "--out", str(tmp_path / "out"))
    assert done.exit_code == 1 and "needs separable training data" in done.stderr


def test_list():
    lines = CliRunner().invoke(main, ["list"]).stdout.splitlines()
    assert any(line.startswith("wine-ntk ") and "UCI wine" in line for line in lines)
