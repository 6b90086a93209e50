import codecs

import pytest

from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.loading import bundled_configs, load_config, parse_config
from tests.experiments.configs import SMALL, edited, with_network

SGD, RATES, SEEDS = 'kind = "sgd"', "[0.01, 100]", "seeds = 2"
GAUSSIAN = ('"wine"', '"gaussian"\ndimension = 3')

MISTAKES = [
    (edited("[training]", "[trainig]"), 'trainig: unknown key; the nearest is "training"'),
    (edited("train = ", "trian = "), 'data.trian: unknown key; the nearest is "train"'),
    (edited("source", "sorce"), 'data.sorce: unknown key; the nearest is "source"'),
    (edited('"wine"', '"Wines"'), 'data.source: "Wines" is not .* nearest is "wine"'),
    (edited('"sgd"', '"adgrad"'), r'optimizers\[1\].kind: .* nearest is "adagrad"'),
    (edited(SGD, 'kind = ["sgd"]'), r"optimizers\[1\].kind: .* not a valid choice"),
    (edited("learning_rate", "learning_rat"), 'grid.learning_rat: .* nearest is "learning_rate"'),
    (edited("steps = 20", 'steps = "20"'), 'training.steps: expected a whole number .* got "20"'),
    (edited("steps = 20", "steps = true"), "training.steps: expected a whole number"),
    (edited("steps = 20", "steps = 1e12"), "training.steps: expected at most"),
    (edited("steps = 20", ""), "training.steps: missing"),
    (edited(RATES, "[]"), "grid.learning_rate: the list is empty"),
    (edited(RATES, "0.1"), "grid.learning_rate: expected a list"),
    (edited(RATES, "[0.1, nan]"), "grid.learning_rate: expected a number above 0"),
    (edited(RATES, "[-1]"), "grid.learning_rate: expected a number above 0, got -1"),
    (edited(RATES, "[1, 1.0]"), "grid.learning_rate: 1.0 is listed twice"),
    (edited(RATES, "{ from = 1, to = 2, cuont = 3 }"), 'cuont: .* nearest is "count"'),
    (edited(RATES, RATES + "\nb1 = [0.5]"), "grid.b1: no table takes this axis"),
    (edited("learning_rate", "momentum"), r"learning_rate: missing; set it here or in \[grid\]"),
    (edited("[[optimizers]]", "[optimizers]"), "optimizers: .* double brackets"),
    (edited(SGD, f"{SGD}\n[[optimizers]]\n{SGD}"), r'optimizers\[2\].name: "sgd" is taken'),
    (edited(SGD, SGD + "\nradius = 1"), "radius: has no effect unless project"),
    (edited(SGD, SGD + '\nproject = ["ball"]'), "radius: missing"),
    (edited(SGD, SGD + '\nproject = "span"'), "project: expected a list"),
    (edited(SGD, SGD + "\nnesterov = true"), "nesterov: has no effect unless momentum"),
    (edited(SGD, SGD + "\nswitch_at = 20\nswitch_learning_rate = 1"), "switch_at: never comes"),
    (edited(SGD, 'kind = "pgd"\ndamping = 1'), "preconditioner: missing"),
    (
        edited(SGD, 'kind = "pgd"\npreconditioner = "unlabeled"\ndamping = 1', "d = 20", "d = 0"),
        "preconditioner: needs unlabeled rows",
    ),
    (edited("train = 12", "train = 170"), "data.train: .* 190 rows, but wine has 178"),
    (edited("train = 12", "train = 12\npositive_classes = [3]"), "classes 0 to 2"),
    (edited(SEEDS, "batch_size = 13"), "training.batch_size: exceeds data.train"),
    (edited(SEEDS, "record = [21]"), "training.record: lists a step beyond"),
    (edited(SEEDS, 'metrics = ["test_los"]'), 'training.metrics: .* nearest is "test_loss"'),
    (edited(SEEDS, 'metrics = ["norm"]'), r"figures\[1\].metric: .* not recorded"),
    (edited(SEEDS, 'select_by = "validation_loss"'), "select_by: .* needs validation rows"),
    (edited(SEEDS, 'metrics = ["test_loss", "population_risk"]'), "population_risk is known only"),
    (edited(*GAUSSIAN, SEEDS, 'metrics = ["test_loss", "margin"]'), "margin needs two classes"),
    (SMALL + "[network]\nhidden = [3]", "network: has no effect on raw features"),
    (SMALL + '[features]\nkind = "analytic_ntk"', "network: missing"),
    (with_network("empirical_ntk", "channels = [2]"), "channels: convolutions need images"),
    (with_network("network", "", SGD, 'kind = "newton"\ndamping = 1'), "needs a linear problem"),
    (edited("train = 12", 'train = 12\nteacher = "fisher"\nalignment = 0'), "needs a student"),
    (edited('"wine"', "wine"), "not valid TOML.*line 4.*source = wine"),
    (edited('"wine"', "\u201cwine\u201d"), "typographic quotes"),
    ("", "data: missing"),
    (edited(SEEDS, "seeds = 1e9"), "training.seeds: expected at most 1000000"),
    (edited(RATES, f"[{10**400}]"), "grid.learning_rate: this number is too large"),
    (edited("steps = 20", "steps = 0x" + "f" * 5000), "training.steps: this number is too large"),
    (edited("steps = 20", "steps = " + "9" * 5000), "a number is too large"),
    (edited(RATES, "[" * 3000 + "]" * 3000), "nested too deeply"),
    (edited("title", "title" + ".a" * 100), "title.a.* nested too deeply"),
    # Python 3.15's own parser refuses this one, and names no key.
    (edited("title", "title" + ".a" * 3000), "is nested too deeply"),
]


@pytest.mark.parametrize("text, message", MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_gets_one_line_that_names_the_key(text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        parse_config(text, "name")
    assert "\n" not in str(caught.value)


def test_axes_are_shared_own_or_fixed():
    text = edited(RATES, "{ from = 0.01, to = 1, count = 3 }\nmomentum = [0, 0.5]") + (
        '[[optimizers]]\nkind = "adam"\nlearning_rate = [3]\n'
        '[[optimizers]]\nkind = "adagrad"\nlearning_rate = 7\n'
        '[[optimizers]]\nkind = "cocob"\n'
    )
    assert parse_config(text, "name").grid == {
        "learning_rate": {"sgd": [0.01, 0.1, 1.0], "adam": [3.0]},
        "momentum": [0.0, 0.5],
    }


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode("utf-32"),
        lambda text: text.encode("cp1252"),
        lambda text: text.encode("utf-16-le"),
    ],
)
def test_encodings_and_line_endings(tmp_path, encode):
    text = edited("Small", "Côtes du Rhône")
    (tmp_path / "a.toml").write_bytes(encode(text))
    assert load_config(tmp_path / "a.toml") == parse_config(text, "a")


def test_a_file_that_is_no_text_is_refused(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\0\0")
    with pytest.raises(ConfigError, match="a.toml: .*save the file as UTF-8"):
        load_config(tmp_path / "a.toml")


def test_missing_files_and_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(SMALL)
    (tmp_path / "wine-ntk").mkdir()
    assert load_config("wine-ntk").data.test == 78
    for name, message in [
        ("wine_ntk", 'nearest is "wine-ntk"'),
        ("mien.toml", 'nearest is "mine.toml"'),
        (".", "is a folder"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_config(name)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", bundled_configs())
def test_bundled_configs_are_valid_and_titled(name):
    assert load_config(name, quick=True).title == load_config(name).title != name
