import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from tests.oracles import gaussian, optax_loop, relative_error


@pytest.mark.mostly_slow
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_any_optimizer_follows_the_loop_and_keeps_the_residual(outputs, x64):
    X, y, offset = gaussian(0, 40, 6), gaussian(1, 40, *outputs), gaussian(2, 40, *outputs)
    X[:, 3] = 0  # Adam would blow the least rounding in this column up to a full step
    weight = np.abs(gaussian(3, 40))
    penalty = lambda w: 0.01 * jnp.sum(w**4)
    problem = inorm.LinearProblem(X, y, offset=offset, sample_weight=weight, penalty=penalty)

    def objective(w):
        errors = ((X @ w + offset - y) ** 2 / 2).reshape(40, -1).sum(axis=1)
        return weight @ errors / weight.sum() + penalty(w)

    optimizers = {"adam": optax.adam(0.05, eps=1e-20), "lbfgs": optax.lbfgs()}
    result = inorm.sweep(problem, optimizers, steps=8, record=1, keep_params=True)
    assert set(result.route.values) == {"compressed"}
    for index, optimizer in enumerate(optimizers.values()):
        expected, _ = optax_loop(optimizer, objective, np.zeros((6, *outputs)), 8)
        assert relative_error(result.params[index, 0], expected.ravel()) < 1e-8
        assert result.train_loss[index, 0, -1] == pytest.approx(float(objective(expected)))


def test_it_is_refused_where_it_is_not_exact():
    X, y = gaussian(0, 40, 6), np.sign(gaussian(1, 40))
    for problem, options, cause in [
        (inorm.LinearProblem(X, y, "logistic"), {}, "not the squared loss"),
        (inorm.LinearProblem(X, y), {"batch_size": 4}, "mini-batches"),
        (inorm.LinearProblem(X[:5], y[:5]), {}, "no more examples"),
    ]:
        with pytest.raises(ValueError, match=f"compressed route: .*{cause}"):
            inorm.sweep(problem, {"adam": optax.adam(0.1)}, steps=3, route="compressed", **options)
