"""Expressions and verdicts, on a result that is written by hand."""

import json

import numpy as np
import pytest
import xarray as xr

from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.claims import expressions, verdicts
from implicit_norms.experiments.claims.expressions import Scope
from implicit_norms.experiments.claims.verdicts import judge
from implicit_norms.experiments.loading import parse_config

CONFIG = """
data = { source = "gaussian", dimension = 3, train = 2, noise = [1, 2, 4] }
training = { steps = 2, seeds = 3 }
optimizers = [{ kind = "sgd", learning_rate = [0.1, 1] }, { kind = "adam", learning_rate = [1, 9] }]
"""
COORDS = {
    "optimizer": ["sgd", "adam"],
    "seed": [0, 1, 2],
    "noise": [1.0, 2.0, 4.0],
    "learning_rate": [0.1, 1.0, 9.0],
    "step": [0, 1, 2],
}
TEST = np.random.default_rng(0).uniform(1, 2, (2, 3, 3, 3, 3))


@pytest.fixture
def result():
    test = xr.DataArray(TEST, COORDS)
    ran = xr.ones_like(test.isel(step=0, drop=True), bool)
    ran[0, ..., 2] = ran[1, ..., 0] = False
    # Larger steps fit better, but Adam's largest diverges on one seed.
    diverged = xr.zeros_like(ran)
    diverged[1, 2, :, 2] = True
    train = (1 / test["learning_rate"]).broadcast_like(test)
    return xr.Dataset({"test_loss": test, "train_loss": train, "ran": ran, "diverged": diverged})


SGD = TEST[0, :, :, 1, -1]


@pytest.mark.parametrize(
    "expression, expected",
    [
        ('test_loss("sgd")', SGD),
        ('test_loss("adam", noise=2)', TEST[1, [0, 1, 2], 1, [2, 2, 1], -1]),
        ('test_loss("sgd", learning_rate=0.1, step=0, seed=1)', TEST[0, 1, :, 0, 0]),
        ('test_loss("sgd", learning_rate=all, noise=1, seed=0)', TEST[0, 0, 0, :2, -1]),
        ('median(test_loss("sgd"))', np.median(SGD, 0)),
        ('lower(test_loss("sgd"))', SGD.mean(0) - 2 * SGD.std(0, ddof=1) / 3**0.5),
        ('diff(max(test_loss("sgd")), noise)', np.diff(SGD.max(0))),
        ('argmin(test_loss("sgd"), noise)', 2.0 ** SGD.argmin(1)),
        ('slope(test_loss("sgd"), noise)', np.polyfit(np.log([1, 2, 4]), np.log(SGD.T), 1)[0]),
        ("sqrt(abs(-noise ** 2)) / 2 - 1", [-0.5, 0, 1]),
        ('mean(test_loss("adam", learning_rate=9, noise=1))', np.nan),
        ("0 < noise < 5 and noise >= 1", True),
        ("0 < noise < 4", False),
        ('max(test_loss("adam", learning_rate=9)) < 100', False),
    ],
)
def test_expressions_against_numpy(result, expression, expected):
    axes = dict.fromkeys(COORDS["optimizer"], ["learning_rate"])
    found = Scope(result, axes, ["learning_rate"], "train_loss", {}).evaluate(expression)
    np.testing.assert_allclose(found, expected)


def claim(check="a > 0", value='test_loss("sgd", noise=1)', more=""):
    return (
        f"{CONFIG}[[claims]]\nclaim = 'It is so'\nvalues.a = '{value}'\ncheck = '{check}'\n{more}"
    )


@pytest.mark.parametrize(
    "check, correction, verdict",
    [("a > 1", "a > 2", "holds"), ("a > 2", "a > 1", "corrected"), ("a > 2", "a > 3", "fails")],
)
def test_the_verdict_follows_from_the_result(result, check, correction, verdict):
    text = claim(check, more=f"corrected = {{ claim = 'less so', check = '{correction}' }}")
    (row,) = judge(parse_config(text, "name"), result)
    assert row.verdict == verdict and row.measured.startswith(f"a {np.median(SGD[:, 0]):.3g}")
    assert ("less so" in row.measured) == (verdict == "corrected")


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "check, verdict",
    [
        ("lower(a) > 0", "holds"),
        ("lower(a) > 1.9", "inconclusive"),
        ("mean(a) > 1.9", "inconclusive"),
        ("mean(a) > 2.1 and 1 > 0", "inconclusive"),
        ("median(a) > 3", "fails"),
        ("mean(a) > 2.1 and 1 < 0", "fails"),
        ("mean(a + 0.01) > mean(a)", "holds"),
        ("mean(a - mean(a)) > 1.5", "fails"),
        ("a > 1.5", "fails"),
    ],
)
def test_a_claim_that_the_seeds_leave_open_is_inconclusive(result, check, verdict):
    result = result.copy(deep=True)
    result["test_loss"][0, :, 0, 1, -1] = [1, 2, 3]
    assert judge(parse_config(claim(check), "name"), result)[0].verdict == verdict
    (quick,) = judge(parse_config(claim(check), "name", quick=True), result)
    assert quick.verdict == verdict.replace("fails", "inconclusive")


def test_a_diverged_run_is_counted_and_refutes_nothing(result):
    value = 'test_loss("adam", learning_rate=9, noise=1)'
    text = claim(value=value, more="corrected = { claim = 'less so', check = '1 > 0' }")
    (row,) = judge(parse_config(text, "name"), result)
    assert (row.measured, row.verdict) == ("a nan [1 of 3 diverged]", "inconclusive")


def judged(result, seeds, text):
    """The row for `text`, where SGD's test loss at each noise has these values for the seeds."""
    result = result.copy(deep=True)
    result["test_loss"][0, :, :, 1, -1] = np.transpose(seeds)
    return judge(parse_config(text, "name"), result)[0]


def test_open_questions_do_not_add_up_to_a_refutation(result):
    # Each mean is above 2.1 in 10 of the 27 resamples, but their sum is always 6.
    seeds, value = [[1, 2, 3], [2, 3, 1], [3, 1, 2]], 'mean(test_loss("sgd"))'
    assert judged(result, seeds, claim("a > 2.1", value)).verdict == "inconclusive"
    seeds[2] = [1, 1.5, 2]
    assert judged(result, seeds, claim("a > 2.1", value)).verdict == "fails"


@pytest.mark.parametrize(
    "check, more, verdict",
    [
        ("mean(a) < 0.5", "fails_if = 'mean(a) > 0.7'", "fails"),
        ("mean(a) < 0.5", "fails_if = 'mean(a) > 1.9'", "inconclusive"),
        ("mean(a) < 1.9", "fails_if = 'mean(a) > 0.7'", "inconclusive"),
        ("mean(a) < 4", "fails_if = 'mean(a) > 0.7'", "holds"),
        ("mean(a) < 0.5", "corrected = { claim = 'x', check = 'mean(a) > 0.7' }", "corrected"),
        ("mean(a) < 0.5", "corrected = { claim = 'x', check = 'mean(a) > 1.9' }", "fails"),
    ],
)
def test_a_refutation_and_a_correction_need_the_seeds_support_too(result, check, more, verdict):
    assert judged(result, [[1, 2, 3]] * 3, claim(check, more=more)).verdict == verdict


def test_a_statistic_is_reported_with_its_interval(result):
    # Three equal draws have a chance of 1/27, which is more than a tail's 2.5%.
    seeds, text = [[1, 2, 6], [4, 4, 4], [7, 8, 9]], claim(value='mean(test_loss("sgd"))')
    assert judged(result, seeds, text).measured == "a 3 [1, 6], 4, 8 [7, 9] (by noise)"


def test_an_interval_over_few_seeds_holds_the_true_mean_nearly_as_often_as_it_should(result):
    # Over eight seeds, the plain bootstrap's holds it 88% of the time.
    samples = xr.DataArray(np.random.default_rng(0).normal(size=(8, 2000)), dims=("seed", "noise"))
    resampled = expressions._resampled(samples, np.mean, 1000)
    intervals = verdicts._intervals(samples.mean("seed"), resampled, verdicts._tail(8))
    low, high = np.transpose([json.loads(text) for text in intervals])
    assert 0.925 < np.mean((low < 0) & (high > 0)) < 0.975


@pytest.mark.parametrize(
    "text, message",
    [
        (claim("a"), r"claims\[1\].check: must be a comparison"),
        (claim("a > b"), 'b is unknown; the nearest is "'),
        (claim("-(a > 0)"), "check: "),
        (claim(value='test_loss("sgd", learning_rate=9)'), "no learning_rate is 9"),
        (claim(value='test_loss("adam", learning_rate=1)').replace("[1, 9]", "9"), "has no axis"),
        (claim(f"a > {10**400}"), "check: .*too large"),
        (claim("a >"), "is not an expression"),
        (claim("a and a > 0"), "joins comparisons"),
        (claim("a.values > 0"), "not allowed"),
        (claim('open("file") > 0'), "open is no recorded metric or function"),
        (claim("median(median(a)) > 0"), "median is taken along seed"),
        (claim("-" * 3000 + "a > 0"), "claims"),
        (claim(value='test_los("sgd")'), 'values.a: .* nearest is "test_loss"'),
        (claim(value='test_loss("sdg")'), 'no optimizer is "sdg"; the nearest is "sgd"'),
        (claim(value='test_loss("sgd", noise=3)'), "no noise is 3"),
        (claim(value='test_loss("sgd", nose=1)'), 'nearest is "noise"'),
        (claim(value='test_loss("sgd", step=7)'), "no step is 7"),
        (claim(value="test_loss(1)"), r'write test_loss\("optimizer"'),
        (claim(more="fails_if = 'a'"), "fails_if: must be a comparison"),
        (claim(more="cases = [1]"), "1 is no case"),
        (claim(more="corrected = { claim = 'x', check = 'b > 0' }"), "corrected.check: b is"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_mistaken_claim_is_one_line_before_any_work(text, message):
    with pytest.raises(ConfigError, match=message) as error:
        parse_config(text, "name")
    assert "\n" not in str(error.value)
