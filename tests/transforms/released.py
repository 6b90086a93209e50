"""One optimizer of each family, and the run whose states release 0.1 left in `released_states`.

With that release on the path, `write()` makes them again.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import implicit_norms as inorm

FOLDER = Path(__file__).parent / "released_states"
X = np.cos(np.arange(20, dtype=np.float32) ** 2).reshape(4, 5)
P = np.eye(5, dtype=np.float32) + 0.1
START = {"b": np.float32([0.1]), "w": np.float32([0.3, -0.2, 0.5, 0.1])}


def model(params, x):
    return jnp.tanh(x @ jnp.concatenate([params["b"], params["w"]]))


def loss(params):
    return jnp.mean((model(params, X) - 0.5) ** 2) / 2


def fisher(**options):
    return inorm.natural_gradient(0.3, model, X, damping=0.5, **options)


FAMILIES = {
    "pgd": lambda: inorm.pgd(optax.linear_schedule(0.3, 0.1, 4), P, momentum=0.5),
    "normalized": lambda: inorm.normalized_pgd(0.1, P),
    "armijo": lambda: inorm.armijo_pgd(8.0, P),
    "accelerated": lambda: inorm.accelerated_pgd(0.3, None, inorm.norm_ball(0.5)),
    "projected": lambda: inorm.projected(optax.adam(0.1), inorm.data_span(X)),
    "switch": lambda: inorm.switch_to_gd(optax.adam(0.1), 0.3, 2, project=inorm.data_span(X)),
    "newton": lambda: inorm.newton(0.5, damping=1.0),
    "full_matrix": lambda: inorm.full_matrix_adam(0.1, eps=0.01),
    "natural_exact": lambda: fisher(refresh=3),
    "natural_iterative": lambda: fisher(solver="iterative", trainable={"b": False, "w": True}),
}


def advance(optimizer, params, state):
    """Two steps."""

    def step(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), *carry[::-1], value_fn=loss)
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, state), length=2)[0]


def by_path(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def write():
    FOLDER.mkdir(exist_ok=True)
    for name, build in FAMILIES.items():
        optimizer = build()
        params, state = jax.device_get(advance(optimizer, START, optimizer.init(START)))
        run = {"params": params, "state": state, "later": advance(optimizer, params, state)[0]}
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(state))
        np.savez(FOLDER / f"{name}.npz", **by_path(run))
