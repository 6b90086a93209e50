"""What a trace proves an optimizer to be, against the plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from optax import contrib

import implicit_norms as inorm
from implicit_norms.routes.proving import equivariance
from implicit_norms.transforms.base import as_transformation
from tests.oracles import definite, descend, gaussian, optax_loop, relative_error

N, D = 5, 9
X, P = gaussian(0, N, D), definite(4, D)


def problem_of(layout, loss="squared", **options):
    y, w0 = np.sign(gaussian(1, N)), gaussian(2, D)
    if layout == "matrix":
        y, w0 = np.sign(gaussian(1, N, 2)), gaussian(2, D, 2)
    if layout == "pytree":
        w0 = {"a": w0[:6].reshape(2, 3), "b": w0[6], "c": w0[7:]}
    return inorm.LinearProblem(X, y, loss, w0=w0, test=(X[::-1] + 1, y), **options)


def before_sgd(*links):
    return optax.chain(*links, optax.sgd(0.05))


def entrywise(function):
    return optax.stateless(lambda updates, params: jax.tree.map(function, updates))


LINEAR = {
    "sgd": optax.sgd(0.05),
    "nesterov": optax.sgd(0.05, 0.9, nesterov=True),
    "decay": optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.05, 0.9)),
    "two traces": before_sgd(optax.trace(0.5), optax.trace(0.3), optax.add_decayed_weights(0.1)),
    "inject": optax.inject_hyperparams(optax.sgd)(0.05, momentum=0.5),
    "our pgd in a chain": optax.chain(optax.add_decayed_weights(0.1), inorm.pgd(0.02, 2.0)),
}
EQUIVARIANT = {
    "schedule": optax.sgd(optax.warmup_cosine_decay_schedule(0.0, 0.1, 3, 12), 0.9),
    "injected schedule": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 9)),
    "global clip": before_sgd(optax.clip_by_global_norm(1.5)),
    "normalize": before_sgd(optax.normalize_by_update_norm()),
    "multi steps": optax.MultiSteps(optax.sgd(0.05, 0.9), 3),
    "ema": before_sgd(optax.ema(0.9)),
    "polyak": optax.polyak_sgd(),
    "optimistic": optax.optimistic_gradient_descent(0.02),
    "dog": contrib.dog(),
    "dowg": contrib.dowg(),
    "momo": contrib.momo(),
    "our switch": inorm.switch_to_gd(optax.sgd(0.05, 0.9), 0.02, 4),
    "our normalized": optax.chain(optax.add_decayed_weights(0.1), inorm.normalized_pgd(0.1)),
    "our ball": inorm.projected(optax.sgd(0.05, 0.9), inorm.norm_ball(2.0)),
    "our accelerated": optax.chain(inorm.accelerated_pgd(0.05)),
}
# These take a norm of each leaf, which is the whole norm only if there is one leaf.
BY_LEAF = {"novograd": optax.novograd(0.05), "rms": before_sgd(optax.clip_by_block_rms(0.3))}
IMPOSTORS = {
    "adam": optax.adam(0.05),
    "adagrad": optax.adagrad(0.05),
    "a clip that never binds": before_sgd(optax.clip(1e6)),
    "sign": optax.sign_sgd(0.05),
    "noise": optax.noisy_sgd(0.05, key=0),
    "a rounded momentum": optax.sgd(0.05, 0.9, accumulator_dtype=jnp.bfloat16),
    "a shift": before_sgd(entrywise(lambda g: g + 1e-3)),
    "centring": before_sgd(entrywise(lambda g: g - jnp.mean(g))),
    "a reversal": before_sgd(entrywise(lambda g: jnp.flip(g))),
    "a norm of each row": before_sgd(
        entrywise(lambda g: g / (1 + jnp.sum(jnp.atleast_2d(g.T) ** 2, 0)).reshape(-1)[0])
    ),
    "a largest entry": before_sgd(entrywise(lambda g: g / (1 + jnp.max(jnp.abs(g))))),
    "a scale for each entry": before_sgd(
        entrywise(lambda g: g * jnp.linspace(1, 2, g.size).reshape(g.shape))
    ),
    "a state of ones": before_sgd(
        optax.trace(0.5)._replace(init=lambda w: optax.TraceState(optax.tree.ones_like(w)))
    ),
}


def verdict(optimizer, layout):
    proof = equivariance.prove(as_transformation(optimizer), problem_of(layout).w0, None, True)
    return "general" if isinstance(proof, str) else "spectral" if proof.is_linear else "reduced"


@pytest.mark.parametrize("layout", ["flat", "matrix", "pytree"])
def test_each_optimizer_is_proved_to_be_what_it_is(layout):
    groups = {"spectral": LINEAR, "reduced": EQUIVARIANT, "general": IMPOSTORS}
    for route, group in groups.items():
        assert {name: verdict(o, layout) for name, o in group.items()} == dict.fromkeys(
            group, route
        )
    for optimizer in BY_LEAF.values():
        assert verdict(optimizer, layout) == ("general" if layout == "pytree" else "reduced")


def test_leaves_that_are_treated_differently_are_refused():
    masked = optax.add_decayed_weights(0.1, mask={"a": True, "b": False, "c": True})
    rates = optax.partition(
        {"x": optax.sgd(0.1), "y": optax.sgd(0.2)}, {"a": "x", "b": "y", "c": "x"}
    )
    frozen = optax.masked(optax.set_to_zero(), {"a": False, "b": True, "c": False})

    def by_partial_norm(weights):
        def update(g, _):
            squares = sum(weight * jnp.sum(g[name] ** 2) for name, weight in weights)
            return optax.tree.scale(1 / (1 + squares), g)

        return optax.stateless(update)

    partial = [[("a", 1), ("b", 1)], [("a", 1), ("b", 2), ("c", 1)], [(n, 1) for n in "aabc"]]
    for optimizer in (masked, rates, frozen, *map(by_partial_norm, partial)):
        assert verdict(optimizer, "pytree") == "general"
    assert verdict(by_partial_norm([(name, 3) for name in "cab"]), "pytree") == "reduced"


def assert_follows_the_loop(problem, optimizers, steps=12):
    result = inorm.sweep(problem, optimizers, steps=steps, record=1, keep_params=True)
    for name, optimizer in optimizers.items():
        expected, _ = optax_loop(
            as_transformation(optimizer), problem.train_loss, problem.w0, steps
        )
        run = result.sel(optimizer=name, seed=0, step=steps)
        if isinstance(optimizer, optax.MultiSteps):  # the loop's accumulator is float32
            assert relative_error(run.params, ravel_pytree(expected)[0]) < 1e-6
            continue
        assert relative_error(run.params, ravel_pytree(expected)[0]) < 1e-8, name
        assert run.train_loss == pytest.approx(float(problem.train_loss(expected)), rel=1e-7), name
        if problem.loss == "squared":
            errors = problem.predict(expected, problem.test.X) - problem.test.y
            assert run.test_loss == pytest.approx(float(jnp.sum(errors**2)) / (2 * N), rel=1e-7)
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout, loss",
    [
        ("matrix", "squared"),
        ("pytree", "squared"),
        ("flat", "logistic"),
    ],
)
def test_proved_optimizers_follow_the_loop_from_any_start(layout, loss, x64):
    result = assert_follows_the_loop(problem_of(layout, loss), LINEAR | EQUIVARIANT | BY_LEAF)
    fastest = "spectral" if loss == "squared" else "reduced"
    assert set(result.route.sel(optimizer=list(LINEAR)).values) == {fastest}
    assert set(result.route.sel(optimizer=list(EQUIVARIANT)).values) == {"reduced"}


SAFE_LINKS = [
    lambda u: optax.trace(u),
    lambda u: optax.ema(u),
    lambda u: optax.add_decayed_weights(u / 5),
    lambda u: optax.clip_by_global_norm(3 * u),
    lambda u: optax.normalize_by_update_norm(u),
    lambda u: optax.scale_by_schedule(optax.cosine_decay_schedule(u, 20)),
    lambda u: optax.scale_by_optimistic_gradient(1.0, u),
    lambda u: optax.apply_every(2),
    lambda u: inorm.scale_by_preconditioner(u),
]
IMPOSTOR_LINKS = [
    lambda u: optax.clip(u),
    lambda u: optax.scale_by_rms(u),
    lambda u: entrywise(lambda g: g + u * g**2 / 10),
    lambda u: optax.keep_params_nonnegative(),
    lambda u: optax.scale_by_param_block_norm(),
]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 9))]
)
def test_random_chains_follow_the_loop(seed, x64):
    rng, chains, honest = np.random.default_rng(seed), {}, []
    for index in range(4):
        makers = list(rng.choice(SAFE_LINKS, rng.integers(1, 4)))
        if index % 2:
            makers.insert(rng.integers(len(makers) + 1), rng.choice(IMPOSTOR_LINKS))
        else:
            honest.append(str(index))
        chains[str(index)] = before_sgd(*(make(float(rng.uniform(0.3, 0.9))) for make in makers))
    problem = problem_of(["pytree", "matrix", "flat"][seed % 3], ["squared", "logistic"][seed % 2])
    result = assert_follows_the_loop(problem, chains)
    assert "general" not in result.route.sel(optimizer=honest).values


@pytest.mark.slow
def test_our_wrappers_around_a_stock_optimizer(x64):
    span, problem = inorm.data_span(X), problem_of("flat")
    optimizers = {
        "span": inorm.projected(optax.sgd(0.05, 0.9), span),
        "decay in a span that w0 is outside": inorm.projected(LINEAR["decay"], span),
    }
    assert assert_follows_the_loop(problem, optimizers).route.values.tolist() == [
        *("spectral", "general")
    ]
    from_zero = problem._replace(w0=jnp.zeros(D))
    result = assert_follows_the_loop(from_zero, {"decay": optimizers.popitem()[1]})
    assert result.route.item() == "spectral"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["matrix", "pytree"])
def test_chains_around_a_preconditioner(layout, x64):
    scale, other = inorm.scale_by_preconditioner(P), inorm.scale_by_preconditioner(P @ P)
    cached = jax.jit(other.update)
    jitted = other._replace(update=lambda updates, state, params, **extra: cached(updates, state))
    cases = {
        "spectral": [before_sgd(optax.trace(0.5), scale, optax.trace(0.3))],
        "reduced": [
            optax.chain(optax.ema(0.5), inorm.pgd(0.05, P)),
            inorm.switch(inorm.pgd(0.05, dense := inorm.Dense(P)), inorm.pgd(0.01, dense), 3),
        ],
        "general": [
            before_sgd(optax.clip_by_global_norm(0.5), scale),
            before_sgd(scale, optax.clip_by_global_norm(0.5)),
            before_sgd(scale, optax.add_decayed_weights(0.1)),
            before_sgd(scale, scale, optax.scale(0.1)),
            inorm.switch(before_sgd(scale), optax.sgd(0.05), 3),
            inorm.switch(before_sgd(scale), before_sgd(jitted, optax.scale(0.1)), 3),
            inorm.switch(before_sgd(scale), before_sgd(jitted, optax.scale(0.1)), 4),
        ],
    }
    optimizers = {f"{r} {i}": o for r, group in cases.items() for i, o in enumerate(group)}
    result = assert_follows_the_loop(problem_of(layout), optimizers, steps=6)
    assert result.route.values.tolist() == [name.split()[0] for name in optimizers]


def test_the_result_says_why_and_what_blocked_a_faster_route():
    optimizers = {name: (LINEAR | EQUIVARIANT | IMPOSTORS)[name] for name in ("schedule", "sign")}
    schedule, sign = inorm.sweep(problem_of("flat"), optimizers, steps=3).route_reason.values
    assert "Reduced, because" in schedule and "Not spectral: its steps are not one" in schedule
    assert "Not spectral or reduced" in sign and "`sign`" in sign


def test_an_analysis_that_fails_leaves_the_general_route(monkeypatch):
    def unknown(*arguments):
        raise KeyError("a parameter that this JAX names differently")

    monkeypatch.setattr(equivariance, "proof_of", unknown)
    result = inorm.sweep(problem_of("flat"), {"sgd": optax.sgd(0.05)}, steps=3)
    assert (
        result.route.item() == "general" and "could not be analysed" in result.route_reason.item()
    )


def test_an_optimizer_that_prints_still_sees_the_real_gradient():
    seen = []
    spy = optax.stateless(lambda g, _: (jax.debug.callback(seen.append, g), g)[1])
    inorm.sweep(problem_of("flat"), {"spy": before_sgd(spy)}, steps=2)
    jax.effects_barrier()
    assert {g.shape for g in seen} == {(D,)}


def with_a_gradient_penalty(objective, w):
    return jax.grad(lambda w: objective(w) + 0.1 * jnp.sum(jax.grad(objective)(w) ** 2))(w)


def looking_ahead(objective, w):
    return jax.grad(lambda w: objective(w - 0.05 * jax.grad(objective)(w)))(w)


def by_vjp(objective, w):
    gradient, pull_back = jax.vjp(jax.grad(objective), w)
    return gradient + 0.1 * pull_back(gradient)[0]


def by_linearize(objective, w):
    gradient, product = jax.linearize(jax.grad(objective), w)
    return gradient + 0.1 * product(gradient)


@pytest.mark.parametrize(
    "direction, polynomial",
    [
        (with_a_gradient_penalty, [0.2]),
        (looking_ahead, [-0.1, 0.0025]),
        (by_vjp, [0.1]),
        (by_linearize, [0.1]),
    ],
)
def test_a_second_derivative_of_the_loss_is_not_taken_for_its_gradient(direction, polynomial):
    def update(grads, state, params, *, value_fn, **extra):
        return -0.01 * direction(value_fn, params), state

    X, y = gaussian(0, 20, 100), gaussian(1, 20)
    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
    result = inorm.sweep(inorm.LinearProblem(X, y), {"own": optimizer}, steps=50, keep_params=True)
    H = X.T @ X / 20
    P = np.eye(100) + sum(c * np.linalg.matrix_power(H, k + 1) for k, c in enumerate(polynomial))
    assert relative_error(result.params.squeeze(), descend(X, y, 0.01, 50, P=P)[-1]) < 1e-4


def test_an_injected_preconditioner():
    X, y, diagonal = gaussian(0, 8, 20), gaussian(1, 8), np.linspace(1, 2, 20)
    optimizer = optax.inject_hyperparams(inorm.pgd)(0.01, jnp.asarray(diagonal))
    result = inorm.sweep(inorm.LinearProblem(X, y), {"pgd": optimizer}, steps=50, keep_params=True)
    expected = descend(X, y, 0.01, 50, P=np.diag(diagonal))[-1]
    assert relative_error(result.params.squeeze(), expected) < 1e-4
