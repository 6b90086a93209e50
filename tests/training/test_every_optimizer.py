"""Everything in `optax` and `optax.contrib` that transforms gradients, against a plain loop."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from optax import contrib

import implicit_norms as inorm
from tests.oracles import gaussian

STEPS, RATE = 5, 0.05
X, Y = {"W": gaussian(0, 5, 3, 2), "b": gaussian(1, 5, 2)}, gaussian(2, 5)
START = {"W": gaussian(3, 3, 2) / 4, "b": gaussian(4, 2) / 4}


def is_factory(value):
    """Whether its signature or its docstring says that it returns a transformation."""
    try:
        returns = str(inspect.signature(value).return_annotation)
    except (TypeError, ValueError):
        return False
    returns += (value.__doc__ or "").partition("Returns:")[2].partition("\n\n")[0]
    return "GradientTransformation" in returns and not inspect.isclass(value)


FOUND = {
    name: getattr(module, name)
    for module in (optax, contrib)
    for name in dir(module)
    if not name.startswith("_") and is_factory(getattr(module, name))
}
FOUND["MultiSteps"] = optax.MultiSteps
FOUND["monitor"] = optax.monitor

INNER, MASK = optax.sgd(RATE, momentum=0.5), {"W": True, "b": False}
# A value for every argument that has no default.
ARGUMENTS = {
    **dict.fromkeys(["opt", "inner", "optimizer", "fast_optimizer", "base_optimizer", "tx"], INNER),
    **dict.fromkeys(["clipping", "max_delta", "threshold", "max_norm", "l2_norm_clip"], 0.3),
    **dict.fromkeys(["eta", "gamma", "decay", "slow_step_size", "noise_multiplier"], 0.5),
    **dict.fromkeys(["every_k_schedule", "sync_period", "max_consecutive_errors"], 2),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps"], 10),
    **dict.fromkeys(["mask", "freeze_mask"], MASK),
    "learning_rate": RATE,
    "step_size": -RATE,
    "step_size_fn": lambda count: -RATE / (1 + count),
    "should_transform_fn": lambda step: step % 2 == 0,
    "adv_optimizer": optax.chain(contrib.normalize(), optax.sgd(0.1)),
    "transforms": {"matrix": INNER, "vector": optax.adam(RATE)},
    "param_labels": {"W": "matrix", "b": "vector"},
    "measure": optax.tree.norm,
    "measure_name": "length",
}
after_sgd = lambda name, **arguments: lambda: optax.chain(INNER, FOUND[name](10, **arguments))
BUILT = {
    "chain": lambda: optax.chain(optax.clip(0.3), INNER),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(0.3)), ("sgd", INNER)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(RATE),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(optax.adam)(RATE),
    "stateless": lambda: optax.stateless(lambda g, w: optax.tree.scale(-RATE, g)),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(lambda g, w: -RATE * g),
    "scale_by_backtracking_linesearch": after_sgd("scale_by_backtracking_linesearch"),
    "scale_by_zoom_linesearch": after_sgd("scale_by_zoom_linesearch"),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(RATE), RATE),
    "scale_by_muon": lambda: optax.masked(
        contrib.scale_by_muon(
            weight_dimension_numbers=lambda tree: jax.tree.map(
                lambda _: contrib.MuonDimensionNumbers(), tree
            )
        ),
        MASK,
    ),
    "monitor": lambda: optax.monitor({"length": optax.tree.norm}),
    "opaque sam": lambda: contrib.sam(INNER, ARGUMENTS["adv_optimizer"], opaque_mode=True),
    "clipped sam": lambda: optax.chain(optax.clip(0.3), build("sam")),
    "clipped lookahead": lambda: optax.chain(optax.clip(0.3), build("lookahead")),
}
# Those that cannot train anything, each with the reason that its error gives.
REFUSED = {"measure_with_ema": "only measure something"}
# Those whose loop is not the usual one.
UNUSUAL = ["sam", "opaque sam", "lookahead", "sophia", "dpsgd", "schedule_free_sgd"]


def required(name):
    parameters = inspect.signature(FOUND[name]).parameters
    names = [n for n, p in parameters.items() if p.default is p.empty or n == "learning_rate"]
    return {n: ARGUMENTS[n] for n in names} | ({"key": 0} if "key" in parameters else {})


def build(name):
    return BUILT[name]() if name in BUILT else FOUND[name](**required(name))


def each_loss(params):
    return (jnp.einsum("nij,ij->n", X["W"], params["W"]) + X["b"] @ params["b"] - Y) ** 2 / 2


def loss(params):
    return each_loss(params).mean()


def plain_loop(name):
    optimizer, params = build(name), jax.tree.map(jnp.asarray, START)
    if "lookahead" in name:
        params = optax.LookaheadParams.init_synced(params)

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(params.fast if "lookahead" in name else params)
        extra = {"value": value, "grad": grad, "value_fn": loss}
        if name in ("dpsgd", "differentially_private_aggregate"):
            grad = jax.jacrev(each_loss)(params)
        elif name.endswith("sam"):
            extra = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
        elif name in ("sophia", "hutchinson_estimator_diag_hessian"):
            extra = {"obj_fn": loss}
        if not isinstance(optimizer, optax.GradientTransformationExtraArgs):
            extra = {}
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    if name.startswith("schedule_free"):
        params = contrib.schedule_free_eval_params(state, params)
    return ravel_pytree(params.slow if "lookahead" in name else params)[0]


def test_the_walk_finds_optimizers_and_wrappers():
    assert (
        len(FOUND) > 110
        and {"adam", "partition", "lookahead", "sam", "dog", "nadam", "scale_by_factored_rms"}
        <= FOUND.keys()
    )


@pytest.mark.parametrize(
    "name",
    [
        n if n in UNUSUAL else pytest.param(n, marks=pytest.mark.slow)
        for n in FOUND | BUILT
        if n not in REFUSED
    ],
)
def test_train_and_sweep_equal_the_plain_loop(name, x64):
    problem, expected = inorm.LinearProblem(X, Y, w0=START), plain_loop(name)
    assert np.isfinite(expected).all()
    options = {"steps": STEPS, "record": 0, "metrics": ["train_loss"]}
    run = inorm.train(problem, build(name), **options)
    np.testing.assert_allclose(ravel_pytree(run.params)[0], expected, rtol=1e-6, atol=1e-9)
    optimizer, grid = build(name), {}
    if name not in BUILT and list(required(name)) == ["learning_rate"]:
        optimizer, grid = (
            lambda learning_rate: FOUND[name](learning_rate),
            {"learning_rate": [RATE]},
        )
    result = inorm.sweep(problem, {name: optimizer}, grid, keep_params=True, **options)
    np.testing.assert_allclose(result.params.squeeze(), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_train_says_why(name, x64):
    with pytest.raises(ValueError, match=REFUSED[name]):
        inorm.train(inorm.LinearProblem(X, Y, w0=START), build(name), steps=1)


def test_gradients_of_each_example_are_those_of_the_real_rows():
    X, y = gaussian(0, 40, 3), gaussian(1, 40)
    private = {"private": contrib.dpsgd(0.1, 0.2, 0.0, 0)}
    result = inorm.sweep(inorm.LinearProblem(X, y), private, steps=2000, keep_params=True)
    w = np.zeros(3)
    for _ in range(2000):
        each = (X @ w - y)[:, None] * X
        w -= 0.1 * np.mean(each / np.maximum(np.linalg.norm(each, axis=1)[:, None] / 0.2, 1), 0)
    np.testing.assert_allclose(result.params.squeeze(), w, atol=1e-4)


def test_an_update_of_another_shape_is_not_broadcast():
    averaging = optax.stateless_with_tree_map(lambda g, w: -g.mean(0))
    with pytest.raises(
        ValueError, match=r"update of shape \(\) for params, which has shape \(3,\)"
    ):
        inorm.train(inorm.LinearProblem(gaussian(0, 5, 3), Y), averaging, steps=1)


@pytest.mark.parametrize("evaluate", [None, "schedule_free"])
def test_each_schedule_free_part_of_a_partition_is_scored_at_its_average(evaluate, x64):
    parts = {"matrix": contrib.schedule_free_sgd(RATE), "vector": INNER}
    optimizer, params = optax.partition(parts, ARGUMENTS["param_labels"]), START
    state, step = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(STEPS):
        updates, state = step(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
    average = (params["W"] - 0.1 * optax.tree.get(state, "z")["W"]) / 0.9
    problem = inorm.LinearProblem(X, Y, w0=START)
    run = inorm.train(problem, optimizer, steps=STEPS, evaluate=evaluate)
    np.testing.assert_allclose(run.params["W"], average, atol=1e-6)
    np.testing.assert_allclose(run.params["b"], params["b"], atol=1e-6)


def test_a_switch_scores_the_average_only_while_its_optimizer_trains(x64):
    problem, free = inorm.LinearProblem(X, Y, w0=START), build("schedule_free_sgd")
    final = lambda optimizer, **options: ravel_pytree(
        inorm.train(problem, optimizer, steps=STEPS, record=0, **options).params
    )[0]
    for optimizer in (inorm.switch(free, INNER, 100), inorm.switch(INNER, free, 0)):
        np.testing.assert_allclose(final(optimizer), plain_loop("schedule_free_sgd"), rtol=1e-6)
    switched = inorm.switch(free, INNER, 2)
    np.testing.assert_allclose(final(switched), final(switched, evaluate=lambda state, w: w))
