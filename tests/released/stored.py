"""What commit 73da61a stored in `commit_73da61a`, and the programs that made it.

With that commit's package first on the path, `python -m tests.released.stored` writes it again.
"""

import lzma
import pickle
import re
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax

import implicit_norms as inorm
from tests.transforms import released
from tests.transforms.released import START, P, X, advance, by_path

FOLDER = Path(__file__).parent / "commit_73da61a"
ROWS = np.cos(np.arange(6 * 40.0) ** 2).reshape(6, 40)
SIGNS = np.array([1.0, -1, -1, 1, 1, -1])
RATES = [0.01, 0.03]


def _scaled_rows(key):
    return inorm.LinearProblem(
        ROWS * jax.random.uniform(key, minval=1, maxval=2), SIGNS, "logistic"
    )


def _dropout_network(params, mean, x, key, training):
    hidden = jnp.tanh(x @ params["hidden"])
    if training:
        mean = 0.9 * mean + 0.1 * hidden.mean(0)
        hidden = hidden * jax.random.bernoulli(key, 0.75, hidden.shape) / 0.75
    return (hidden - mean) @ params["out"], mean


def _network():
    params = {"hidden": ROWS[:3].T / 4, "out": np.array([0.5, -0.5, 0.2])}
    return inorm.ModelProblem.stateful(_dropout_network, params, np.zeros(3), ROWS, SIGNS)


def heavy_ball(learning_rate):
    return optax.sgd(learning_rate, momentum=0.5)


SWEEPS = {
    "linear": lambda: {
        "problem": _scaled_rows,
        "optimizers": {"adam": optax.adam, "heavy ball": heavy_ball},
        "seeds": 2,
    },
    "network": lambda: {"problem": _network(), "optimizers": {"adam": optax.adam}, "batch_size": 2},
}


def sweep(name, steps, checkpoint=None, **changes):
    options = {"record": [0, 10, 20], "keep_params": True, "keep_state": bool(checkpoint)}
    options |= {"grid": {"learning_rate": RATES}, **SWEEPS[name](), **changes}
    return inorm.sweep(steps=steps, checkpoint=checkpoint, **options)


def estimators():
    from implicit_norms import estimators as e

    return {
        "least_norm": e.MinNormRegressor("l1"),
        "ridge": e.MinNormRegressor(ridge=[0.01, 1.0]),
        "max_margin": e.MaxMarginClassifier(),
        "regressor": e.OptaxRegressor(optax.adagrad, learning_rate=0.1, steps=20),
        "classifier": e.OptaxClassifier("adagrad", learning_rate=0.1, steps=20),
        "features": e.NTKFeatures(),
    }


def answers(estimator, rows):
    """The most exact output that the estimator has."""
    method = next(m for m in ("decision_function", "predict", "transform") if hasattr(estimator, m))
    return getattr(estimator, method)(rows)


TRANSFORMATIONS = released.FAMILIES | {
    "preconditioner": lambda: optax.chain(inorm.scale_by_preconditioner(P), optax.sgd(0.1)),
    "span": lambda: optax.chain(optax.adam(0.1), inorm.project_to_span(inorm.data_span(X))),
    "projected_pgd": lambda: inorm.projected_pgd(0.3, P, inorm.data_span(X)),
    "switch_to_adam": lambda: inorm.switch(optax.sgd(0.1), optax.adam(0.1), 3),
    "full_matrix_adagrad": lambda: inorm.full_matrix_adagrad(0.1, eps=0.01),
    "full_matrix_in_span": lambda: inorm.full_matrix_adagrad(
        0.1, eps=0.01, span=inorm.data_span(X)
    ),
    "steepest": lambda: inorm.steepest_descent(0.1, inorm.lp_norm(3), momentum=0.5),
    "mirror": lambda: inorm.mirror_descent(0.1, inorm.potentials.power(3)),
    "normalized_mirror": lambda: inorm.mirror_descent(
        0.1, inorm.potentials.power(3), normalize=True
    ),
}


def write_closures():
    """As an estimator stores its optimizer: the code by value, and what that calls by name."""
    built = {name: cloudpickle.dumps(build()) for name, build in TRANSFORMATIONS.items()}
    # Code objects name their files. Dots of the same length keep the pickle whole.
    folders = rb"(/[\w.-]+)+/(?=implicit_norms/|optax/|jax/|tests/)"
    content = re.sub(folders, lambda found: b"." * len(found[0]), pickle.dumps(built))
    (FOLDER / "optimizers_python_3_11.pickle.xz").write_bytes(lzma.compress(content))


def write():
    write_closures()
    for name in SWEEPS:
        sweep(name, 20, FOLDER / f"checkpoint_{name}")
    fitted = {name: estimator.fit(ROWS, SIGNS) for name, estimator in estimators().items()}
    stored = {name: (each, answers(each, ROWS + 0.1)) for name, each in fitted.items()}
    (FOLDER / "estimators.pickle").write_bytes(pickle.dumps(stored))
    runs = {}
    for name, build in TRANSFORMATIONS.items():
        optimizer = build()
        params, state = jax.device_get(advance(optimizer, START, optimizer.init(START)))
        later = jax.device_get(advance(optimizer, params, state)[0])
        runs[name] = {"params": params, "state": state, "paths": [*by_path(state)], "later": later}
    (FOLDER / "optimizer_states.pickle").write_bytes(pickle.dumps(runs))


if __name__ == "__main__":
    write()
