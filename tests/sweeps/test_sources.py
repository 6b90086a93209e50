"""Where problems come from."""

import jax
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.sweeps.placement import Placement
from tests.oracles import descend, gaussian, relative_error

Y = gaussian(1, 8)
OPTIMIZERS = {
    "gd": inorm.pgd(0.05),
    "falls back": lambda p: inorm.projected(optax.adam(0.1), inorm.data_span(p.X[:4])),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("source", ["global", "global and the key", "a generator"])
@pytest.mark.parametrize("together", [1, 3])
def test_a_function_that_draws_from_numpy_is_called_once_a_seed_in_order(
    source, together, monkeypatch
):
    monkeypatch.setattr(Placement, "instances_per_call", lambda *_: together)
    stream, drawn = np.random.default_rng(0) if source == "a generator" else np.random, []

    def problem(key):
        drawn.append(stream.normal(size=(8, 20)))
        return inorm.LinearProblem(
            drawn[-1], Y + (0 * jax.random.normal(key) if "key" in source else 0)
        )

    corner = {"corner": lambda problem, w: problem.X[0, 0]}
    result = inorm.sweep(problem, OPTIMIZERS, steps=5, seeds=5, keep_params=True, metrics=corner)
    assert len(drawn) == 5 and result.route.values.tolist() == ["spectral", "general"]
    np.testing.assert_allclose(result.corner[..., 0], [[X[0, 0] for X in drawn]] * 2, rtol=1e-6)
    assert relative_error(result.params[0, 4], descend(drawn[4], Y, 0.05, 5)[-1]) < 1e-5


def test_a_sequence_gives_each_seed_its_problem_whatever_its_shape():
    X, folds = gaussian(0, 8, 20), np.array_split(np.arange(8), 3)
    rest = [np.setdiff1d(np.arange(8), fold) for fold in folds]
    problems = [
        inorm.LinearProblem(X[rows], Y[rows], validation=(X[fold], Y[fold]))
        for rows, fold in zip(rest, folds, strict=True)
    ]
    result = inorm.sweep(problems, {"gd": inorm.pgd(0.05)}, steps=5)
    for seed, (rows, fold) in enumerate(zip(rest, folds, strict=True)):
        w = descend(X[rows], Y[rows], 0.05, 5)[-1]
        expected = np.mean((X[fold] @ w - Y[fold]) ** 2) / 2
        assert result.validation_loss[0, seed, -1] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="3 problems but 2 seeds"):
        inorm.sweep(problems, {"gd": inorm.pgd(0.05)}, steps=5, seeds=2)
    with pytest.raises(TypeError, match="Expected a problem"):
        inorm.sweep([problems[0], X], {"gd": inorm.pgd(0.05)}, steps=5)
