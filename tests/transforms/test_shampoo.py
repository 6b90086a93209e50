"""Shampoo and SOAP against NumPy in float64, closed forms and their symmetries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.estimators import OptaxRegressor
from implicit_norms.transforms import factors, shampoo
from tests.frameworks import framework
from tests.oracles import gaussian, optax_loop, projector, relative_error, with_spectrum

SCALINGS = {"shampoo": inorm.scale_by_shampoo, "soap": inorm.scale_by_soap}
both = pytest.mark.parametrize("name", SCALINGS)
B1, B2, EPS = 0.8, 0.9, 1e-3
DUE = (0, 1, 2, 4, 5, 10)  # in 12 steps with refresh=5


def running_means(terms, decay):
    total = 0
    for t, term in enumerate(terms, 1):
        total = decay * total + (1 - decay) * term
        yield total / (1 - decay**t)


def adam(gradients):
    pairs = zip(running_means(gradients, B1), running_means(gradients**2, B2), strict=True)
    return np.array([mean / (np.sqrt(square) + EPS) for mean, square in pairs])


def statistics(gradients):
    lefts = running_means([G @ G.T for G in gradients], B2)
    rights = running_means([G.T @ G for G in gradients], B2)
    return zip(running_means(gradients, B1), lefts, rights, strict=True)


def numpy_shampoo(gradients, graft=None, max_size=99):
    def root(S):
        values, vectors = np.linalg.eigh(S if len(S) <= max_size else np.diag(np.diag(S)))
        kept = values > 1e-12 * values[-1]
        return vectors[:, kept] / np.sqrt(np.sqrt(values[kept]) + EPS) @ vectors[:, kept].T

    for t, (M, L, R) in enumerate(statistics(gradients)):
        if t in DUE:
            left, right, trace = root(L), root(R), np.trace(L)
        step = left @ M @ right * np.sqrt(trace / np.trace(L))
        length = np.linalg.norm({None: step, "sgd": M, "adam": adam(gradients)[t]}[graft])
        yield step * length / np.linalg.norm(step)


def numpy_soap(gradients, max_size=99):
    """As published, with the momentum unrotated, but with one second moment in a null space."""

    def basis(S):
        if len(S) > max_size:
            return np.eye(len(S)), np.zeros(len(S), bool)
        values, vectors = np.linalg.eigh(S)
        return vectors, values < 1e-12 * values[-1]

    V = 0
    for t, (M, L, R) in enumerate(statistics(gradients)):
        if t in DUE:
            (A, null_rows), (B, null_columns) = basis(L), basis(R)
        V = B2 * V + (1 - B2) * (A.T @ gradients[t] @ B) ** 2
        for view, null in ((V, null_rows), (V.T, null_columns)):
            view[null] = view[null].sum(0) / max(null.sum(), 1)
        yield A @ (A.T @ M @ B / (np.sqrt(V / (1 - B2 ** (t + 1))) + EPS)) @ B.T


def directions(scaling, gradients):
    """The updates for a pytree of gradients, whose leading axis is the step."""
    gradients = jax.tree.map(jnp.asarray, gradients)
    state = scaling.init(jax.tree.map(lambda g: g[0], gradients))
    return jax.lax.scan(lambda state, g: scaling.update(g, state)[::-1], state, gradients)[1]


def polar(G, rank):
    U, _, Vt = np.linalg.svd(G)
    return U[:, :rank] @ Vt[:rank]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "name, options",
    [
        ("soap", {"max_size": 7}),
        ("shampoo", {"max_size": 7}),
        ("shampoo", {"graft": "adam"}),
        ("shampoo", {"graft": "sgd"}),
    ],
)
def test_each_step_equals_numpy(name, options, x64):
    """The tall matrix has a null space at first, and the wide one a side above `max_size`."""
    gradients = {"tall": gaussian(0, 12, 7, 2), "wide": gaussian(1, 12, 3, 8)}
    gradients |= {"vector": gaussian(2, 12, 3), "scalar": gaussian(3, 12)}
    found = directions(SCALINGS[name](b1=B1, b2=B2, eps=EPS, refresh=5, **options), gradients)
    for key, G in gradients.items():
        oracle = {"shampoo": numpy_shampoo, "soap": numpy_soap}[name]
        expected = list(oracle(G, **options)) if G.ndim == 3 else adam(G)
        assert relative_error(found[key], expected) < 1e-9, key


@both
def test_without_averaging_it_is_the_polar_factor_at_any_rank_and_scale_in_float32(name):
    """The error may be eps times the square of the condition number, as that of G G' is."""
    spectra = [[1], [1, 0.5, 0.1], np.linspace(1, 0.1, 12), np.geomspace(1, 0.01, 6)]
    cases = [(s, scale) for s in spectra for scale in (1, 1e-30, 0, 1e30)]
    matrices = [with_spectrum(2 * seed, 24, 12, s) for seed, (s, _) in enumerate(cases)]
    gradients = np.float32([G * scale for G, (_, scale) in zip(matrices, cases, strict=True)])
    found = directions(SCALINGS[name](b1=0, b2=0, eps=0, refresh=1), gradients)
    for step, G, (s, scale) in zip(found, matrices, cases, strict=True):
        if scale == 0:
            np.testing.assert_array_equal(step, 0)
        else:
            assert relative_error(step, polar(G, len(s))) < 2e-6 / s[-1] ** 2


@pytest.mark.slow
@both
def test_a_run_in_float32_ignores_scale_and_rounding_and_survives_jumps(name):
    run = jax.jit(lambda g: directions(SCALINGS[name](eps=0), {"matrix": g, "vector": g[:, 0]}))
    Q = np.linalg.qr(gaussian(0, 9, 3))[0]
    gradients = Q @ gaussian(1, 40, 3, 4)
    plain = run(gradients)
    assert relative_error(Q @ Q.T @ plain["matrix"], plain["matrix"]) < 1e-5
    for scale in (2.0**-100, 2.0**100):
        for key, steps in run(gradients * scale).items():
            assert relative_error(steps, plain[key]) < 1e-5
    scales = np.repeat([0, 1e-30, 1e30, 0, 1], [3, 10, 9, 9, 9])[:, None, None]
    for steps in run(gradients * scales).values():
        assert not steps[:3].any() and steps[4].any() and np.abs(steps).max() < 10
    assert np.isnan(run(gradients * np.nan)["matrix"]).all()


@pytest.mark.slow
@both
def test_it_turns_with_a_rotation_of_either_side(name, x64):
    gradients, run = gaussian(0, 25, 9, 2), jax.jit(lambda g: directions(SCALINGS[name](), g))
    left, right = np.linalg.qr(gaussian(1, 9, 9))[0], np.linalg.qr(gaussian(2, 2, 2))[0]
    for A, B in ((left, np.eye(2)), (np.eye(9), right)):
        assert relative_error(run(A @ gradients @ B), A @ run(gradients) @ B) < 1e-9


@pytest.mark.slow
def test_both_stay_in_the_data_span_and_adam_leaves_it(x64):
    """The span holds one exact fit, that of least Frobenius norm."""
    X, Y = gaussian(0, 10, 30), gaussian(1, 10, 4)
    loss, rate = inorm.LinearProblem(X, Y).train_loss, optax.linear_schedule(0.01, 0.0, 2000)
    end = lambda optimizer: optax_loop(optimizer, loss, np.zeros((30, 4)), 2000)[0]
    for make, intervals in ((inorm.shampoo, (1, 10)), (inorm.soap, (1, 10, 10**6))):
        run = jax.jit(lambda refresh, make=make: end(make(rate, refresh=refresh)))
        for W in map(run, intervals):
            assert relative_error(projector(X) @ W, W) < 1e-6
            assert relative_error(W, np.linalg.pinv(X) @ Y) < 1e-3
    W = end(optax.adam(rate))
    assert relative_error(projector(X) @ W, W) > 0.1


@pytest.mark.slow
def test_soap_ends_ten_times_below_adam_on_a_rotated_quadratic_in_float32():
    A = with_spectrum(0, 20, 20, np.geomspace(1, 0.01, 20))
    B, target = with_spectrum(2, 12, 12, np.geomspace(1, 0.1, 12)), gaussian(4, 20, 12)
    loss = lambda W: jnp.sum((A @ (W - target) @ B) ** 2)

    def tuned(make):
        start = np.zeros((20, 12))
        end = lambda rate: optax_loop(make(optax.linear_schedule(rate, 0, 300)), loss, start, 300)
        losses = jax.vmap(lambda rate: loss(end(rate)[0]))(np.geomspace(0.003, 3, 8))
        assert 0 < losses.argmin() < 7
        return losses.min()

    assert tuned(inorm.soap) < tuned(optax.adam) / 10


@pytest.mark.mostly_slow
@pytest.mark.parametrize("layout", ["jax", "torch"])
def test_convolutions_and_attention_are_read_as_matrices(layout):
    G, scaling = gaussian(0, 1, 12, 4), inorm.scale_by_soap(layout=layout)
    stored = lambda M: {
        "conv": M.reshape(1, 2, 2, 3, 4) if layout == "jax" else M.mT.reshape(1, 4, 3, 2, 2),
        "query": {"kernel": M.reshape(1, 12, 2, 2), "bias": M[:, 0].reshape(1, 2, 2)},
    }
    expected = stored(polar(G[0], 4)[None])
    expected["query"]["bias"] = np.sign(stored(G)["query"]["bias"])
    errors = jax.tree.map(relative_error, directions(scaling, stored(G)), expected)
    assert max(jax.tree.leaves(errors)) < 1e-5


@pytest.mark.slow
@both
def test_a_schedule_and_masked_decay_equal_adamw_where_all_is_diagonal(name):
    options = {"b1": B1, "b2": B2, "weight_decay": 0.3, "mask": lambda _: [True, False, True]}
    rate, params = optax.linear_schedule(0.1, 0.0, 9), [gaussian(0, 3, 4), gaussian(1, 4), 2.0]
    loss = lambda params: sum(jnp.sum(jnp.sin(leaf)) for leaf in params)
    ours = getattr(inorm, name)(rate, max_size=2, **options)
    ends = (optax_loop(o, loss, params, 6)[0] for o in (ours, optax.adamw(rate, **options)))
    assert max(map(relative_error, *ends)) < 1e-6


@both
def test_the_state_is_float32_under_bfloat16_and_a_long_side_stores_no_square(name):
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((1025, 2), (3,), (0, 2))]
    optimizer = getattr(inorm, name)(0.1)
    state = jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p))[1], params)
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(state)} == {"int32", "float32"}
    assert max(leaf.size for leaf in jax.tree.leaves(state)) == 1025 * 2


@pytest.mark.slow
def test_orbax_restores_the_states(tmp_path):
    checkpointer = framework("orbax.checkpoint").StandardCheckpointer()
    optimizer = optax.chain(inorm.scale_by_shampoo(), inorm.soap(0.1, max_size=2))
    loss = lambda params: jnp.sum(jnp.sin(params["w"] + params["b"]))
    _, state = optax_loop(optimizer, loss, {"w": gaussian(0, 3, 2), "b": gaussian(1, 2)}, 2)
    checkpointer.save(tmp_path / "state", state)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(tmp_path / "state", optax.tree.zeros_like(state))
    jax.tree.map(np.testing.assert_array_equal, restored, state)


@pytest.mark.slow
@both
def test_a_sweep_equals_the_plain_loop(name, x64):
    X, make = gaussian(0, 5, 12), getattr(inorm, name)
    problem = inorm.LinearProblem(X, gaussian(1, 5, 3))
    optimizers = {
        "plain": lambda rate: make(rate),
        "projected": lambda rate: inorm.projected(make(rate, max_size=3), inorm.data_span(X)),
    }
    factories = {key: lambda problem, rate, f=f: f(rate) for key, f in optimizers.items()}
    result = inorm.sweep(problem, factories, {"rate": [0.01, 0.03]}, steps=15, keep_params=True)
    for key, build in optimizers.items():
        expected, _ = optax_loop(build(0.03), problem.train_loss, np.zeros((12, 3)), 15)
        found = result.params.sel(optimizer=key, rate=0.03).values.reshape(12, 3)
        assert relative_error(found, expected) < 1e-8


@pytest.fixture
def factorisations(monkeypatch):
    """The side of each matrix that is factorised, as that happens."""
    sides = []

    def on_host(matrix):
        sides.append(len(matrix))
        return tuple(np.linalg.eigh(matrix))

    def eigh(matrix):
        return jax.pure_callback(on_host, (matrix[0], matrix), matrix, vmap_method="sequential")

    monkeypatch.setattr(factors, "_eigh", eigh)
    for name in ("_basis", "_inverse_root"):  # past their caches, which must not keep the callback
        monkeypatch.setattr(shampoo, name, getattr(shampoo, name).__wrapped__)
    return sides


@pytest.mark.slow
@both
def test_a_vmapped_sweep_factorises_only_at_refreshes(name, factorisations, computed):
    x, start = gaussian(0, 8, 3), gaussian(1, 3, 2)
    problem = inorm.ModelProblem(lambda w, x: jnp.tanh(x @ w), start, x, gaussian(2, 8, 2))
    optimizers = {name: lambda problem, rate: getattr(inorm, name)(rate)}
    inorm.sweep(problem, optimizers, {"rate": np.geomspace(0.01, 0.1, 8)}, steps=40, record=1)
    assert max(computed) > 1
    due = {"shampoo": (0, 1, 2, 4, 8, 10, 20, 30), "soap": (0, 1, 2, 4, 8, 16, 30)}
    assert factorisations.count(3) == 8 * len(due[name])


@pytest.mark.slow
def test_lanes_that_refresh_at_different_steps_keep_their_own(factorisations):
    gradients = gaussian(0, 2, 12, 3, 2)
    run = lambda refresh, g: directions(inorm.scale_by_soap(refresh=refresh), g)
    lanes = jax.block_until_ready(jax.vmap(run)(jnp.array([4, 6]), gradients))
    assert factorisations.count(3) == 2 * len((0, 1, 2, 4, 6, 8))
    assert relative_error(lanes[1], run(6, gradients[1])) < 1e-5


@pytest.mark.slow
def test_an_estimator_takes_the_name():
    X, Y = gaussian(0, 6, 10), gaussian(1, 6, 3)
    options = {"learning_rate": optax.linear_schedule(0.02, 0.0, 500), "fit_intercept": False}
    fitted = OptaxRegressor("soap", steps=500, **options).fit(X, Y)
    assert relative_error(fitted.coef_.T, np.linalg.pinv(X) @ Y) < 1e-3


@pytest.mark.parametrize(
    "options, message",
    [
        ({"b1": 1.0}, "b1 must be at least 0 and below 1"),
        ({"b2": np.nan}, "b2 must be"),
        ({"eps": -1.0}, "eps must be zero or more"),
        ({"refresh": 0}, "refresh must be a whole number"),
        ({"refresh": 2.5}, "refresh must be a whole number"),
        ({"max_size": -1}, "max_size must be a whole number"),
        ({"layout": "flax"}, "Unknown layout"),
        ({"graft": "adamw"}, "Did you mean 'adam'"),
        ({"weight_decay": -0.1}, "weight_decay must be zero or more"),
        ({"weight_decay": 0.1}, "needs the parameters"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        optimizer = inorm.shampoo(0.1, **options)
        optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2)))
