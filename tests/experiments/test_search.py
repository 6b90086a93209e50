"""Trials and pruning in a config, against gradient descent on (w - 1)² / 2."""

import numpy as np
import pytest
from scipy import stats

import implicit_norms as inorm
from implicit_norms import experiments
from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.claims.verdicts import judge
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.output import settings_key
from implicit_norms.experiments.report import summarize
from implicit_norms.experiments.sweeping import sweep_config

POINT = '{ source = "points", inputs = [[1]], targets = [1], train = 1 }'
GAUSSIAN = '{ source = "gaussian", dimension = 6, train = 3, test = 4 }'
RATES = np.array([0.02, 0.2, 0.01, 0.1])
COLUMN = f"learning_rate = {RATES.tolist()}"
PRUNE = ", prune = { factor = 2, first_step = 3 }"


def config(trials=COLUMN, training="", optimizers='{ kind = "sgd" }', more="", data=POINT):
    return f"""
        data = {data}
        training = {{ steps = 10, seeds = 2, record = [10]{training} }}
        optimizers = [{optimizers}]
        {more}
        [trials]
        {trials}"""


def test_a_trial_takes_one_entry_of_each_column():
    trials = "learning_rate = [0.1, 0.1, 0.2]\nweight_decay = [0, 1, 1]"
    result = sweep_config(parse_config(config(trials, ', metrics = ["norm"]'), "name"))
    rate, decay = result["learning_rate"], result["weight_decay"]
    assert rate.dims == decay.dims == ("trial",) and decay.values.tolist() == [0, 1, 1]
    expected = (1 - (1 - rate * (1 + decay)) ** 10) / (1 + decay)
    np.testing.assert_allclose(result["norm"].isel(optimizer=0, seed=0, step=-1), expected, 1e-5)


def test_sampled_trials_are_those_of_sample_trials():
    trials = """count = 8
        seed = 3
        learning_rate = { log_uniform = [0.001, 1] }
        momentum = { uniform = [0.5, 0.75] }
        weight_decay = [0, 0.5]"""
    spaces = {"learning_rate": stats.loguniform(0.001, 1), "momentum": stats.uniform(0.5, 0.25)}
    expected = inorm.sample_trials(8, seed=3, weight_decay=[0, 0.5], **spaces)
    text = config(trials, more="quick = { trials = { count = 2 } }")
    assert parse_config(text, "name").trials == expected.to_dict("list")
    assert parse_config(text, "name", quick=True).trials == expected[:2].to_dict("list")


def test_a_search_has_an_identity_of_its_own():
    texts = [config(), config().replace("[trials]", "[grid]"), config(training=PRUNE)]
    texts.append(config().replace("0.02", "0.03"))
    assert len({settings_key(parse_config(text, "name")) for text in texts}) == 4


def test_a_stopped_run_is_never_reported_as_finished(tmp_path):
    claims = """claims = [
      { claim = "best", values = { x = 'train_loss("sgd")' }, check = "max(x) < 0.01" },
      { claim = "end", values = { x = 'train_loss("sgd", trial=0)' }, check = "max(x) < 0.01" },
      { claim = "at", values = { x = 'train_loss("sgd", trial=0, step=3)' }, check = "x > 0.4" },
    ]"""
    text = config(training=PRUNE, optimizers='{ kind = "sgd" }, { kind = "cocob" }', more=claims)
    (tmp_path / "mine.toml").write_text(text)
    result = experiments.run(tmp_path / "mine.toml", tmp_path / "out")
    checked = parse_config(text, "mine")
    stopped = result["stopped_at"].sel(optimizer="sgd", seed=0)
    np.testing.assert_array_equal(stopped, [3, np.nan, 3, 6])
    table = summarize(checked, result)
    sgd, cocob = (dict(zip(table.header, row, strict=True)) for row in table.rows)
    assert (sgd["learning_rate"], sgd["stopped"], sgd["diverged"]) == ("0.2", "6/8", "0/8")
    assert sgd["train_loss"].startswith(f"{0.8**20 / 2:.3g}")
    assert (cocob["learning_rate"], cocob["stopped"]) == ("-", "0/2")
    best, end, rung = judge(checked, result)
    assert (best.verdict, end.verdict, rung.verdict) == ("holds", "inconclusive", "holds")
    assert "2 of 2 diverged or stopped" in end.measured
    assert (tmp_path / "out" / "train_loss-learning_rate.png").exists()


def test_predictions_follow_each_trial_as_far_as_it_ran():
    metrics = ', metrics = ["excess_risk", "exact_risk"]'
    result = sweep_config(parse_config(config(training=PRUNE + metrics, data=GAUSSIAN), "name"))
    assert result["excess_risk"].isnull().any()
    measured = result["excess_risk"]
    np.testing.assert_allclose(result["exact_risk"].transpose(*measured.dims), measured, 1e-3)


@pytest.mark.slow
def test_optimizers_and_cases_that_are_swept_apart_share_the_trials(tmp_path):
    text = config(
        COLUMN + "\nb1 = [0, 0.5, 0.5, 0.9]",
        PRUNE + ', metrics = ["solution_distance", "l2_optimality"]',
        '{ kind = "solution" }, { kind = "sgd" }, { kind = "adam", eps = [0.1, 1] }',
        """cases = [{ name = "few" }, { name = "more", data = { train = 4 } }]
        figures = [
          { kind = "sensitivity", metric = "train_loss", axis = "b1" },
          { kind = "sensitivity", metric = "train_loss", axis = "case" },
          { kind = "curves", metric = "train_loss", each = { eps = [0.1, 1] } },
          { kind = "profile", metric = "l2_optimality" },
        ]""",
        GAUSSIAN,
    )
    (tmp_path / "mine.toml").write_text(text)
    result = experiments.run(tmp_path / "mine.toml", tmp_path / "out")
    assert result["b1"].dims == ("trial",) and result["b1"].values.tolist() == [0, 0.5, 0.5, 0.9]
    finished = result["stopped_at"].isnull().sum(["trial", "eps"]).isel(seed=0)
    assert finished.transpose("case", "optimizer").values.tolist() == [[8, 2, 2]] * 2


@pytest.mark.slow
def test_more_trials_in_the_same_folder_equal_a_fresh_search(tmp_path):
    for count in (4, 8):
        trials = f"count = {count}\nlearning_rate = {{ log_uniform = [0.01, 0.5] }}"
        (tmp_path / "mine.toml").write_text(text := config(trials, more="figures = []"))
        grown = experiments.run(tmp_path / "mine.toml", tmp_path / "out")
    fresh = sweep_config(parse_config(text, "mine"))
    np.testing.assert_allclose(grown["train_loss"], fresh["train_loss"], 1e-5)
    assert len(list((tmp_path / "out" / ".checkpoint").iterdir())) == 1
    assert not (tmp_path / "out" / "earlier-1").exists()


SAMPLED = "count = 4\nlearning_rate = "
MISTAKES = [
    (config("learning_rat = [1]"), 'trials.learning_rat: .* nearest is "learning_rate"'),
    (config(COLUMN + "\nnoise = [1]"), "trials.noise: no optimizer can tune"),
    (config(COLUMN + "\nmomentum = [0]"), "trials: the columns differ in length"),
    (config(COLUMN + "\nb1 = [0, 0, 0, 0]"), "trials.b1: no table takes"),
    (config("learning_rate = [1, -1]"), "trials.learning_rate: expected a number above 0, got -1"),
    (config("learning_rate = 1"), "trials.learning_rate: expected a list of values"),
    (config("learning_rate = []"), "trials.learning_rate: expected a list of values"),
    (config("count = 4"), "trials: has no column"),
    (config("count = 0\n" + COLUMN), "trials.count: expected a whole number of at least 1"),
    (config("seed = 1\n" + COLUMN), "trials.count: missing"),
    (config("learning_rate = { uniform = [1, 2] }"), "trials.count: missing"),
    (config(SAMPLED + "{ uniform = [2, 1] }"), r"expected .* \[low, high\]"),
    (config(SAMPLED + "{ loguniform = [1, 2] }"), 'loguniform: .* nearest is "log_uniform"'),
    (config(SAMPLED + "{ log_uniform = [0, 2] }"), "log_uniform: expected a number above 0"),
    (config(SAMPLED + '["a"]'), "trials.learning_rate: expected a number"),
    (config(more="grid = { learning_rate = [1] }"), "grid.learning_rate: is a column"),
    (config(optimizers='{ kind = "sgd", learning_rate = [1] }'), r"\[1\].learning_rate: is a col"),
    (config(training=', compare = ["learning_rate"]'), "training.compare: .* not a valid"),
    (config(more="cases = [{ name = 1, trials = { count = 2 } }]"), "all cases share one search"),
    (config(training=", prune = true"), "training.prune: expected a table"),
    (config(training=", prune = { factr = 2 }"), 'prune.factr: .* nearest is "factor"'),
    (config(training=", prune = { factor = 1 }"), "prune.factor: expected a number at least 2"),
    (config(training=", prune = { first_step = 10 }"), "prune.first_step: must be below"),
    (config(training=', prune = { by = "validation_loss" }'), "prune.by: .* validation rows"),
    (config(training=', prune = { by = "exact_risk" }', data=GAUSSIAN), "prune.by: is predicted"),
    (
        config(training=PRUNE + ', compare = ["momentum"]', more="grid = { momentum = [0, 0.5] }"),
        "training.prune: would stop",
    ),
    (config("", PRUNE, '{ kind = "cocob" }').replace("[trials]", ""), "nothing to choose between"),
    (
        config(
            more='figures = [{ kind = "curves", metric = "train_loss", where.learning_rate = 0.1 }]'
        ),
        "where.learning_rate: is a column",
    ),
]


@pytest.mark.parametrize("text, message", MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_refused_when_the_config_is_read(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(text, "name")
