"""The bounds beside NNLS and HiGHS on explicit Jacobians, and at exact stationary points."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from matplotlib.figure import Figure
from scipy import optimize

import implicit_norms as inorm
from implicit_norms.diagnostics.networks import constraints
from tests.frameworks import framework

L1, L2, LINF = map(inorm.lp_norm, (1, 2, math.inf))
MODELS = {
    "tangent": lambda w, x: (x @ w[0]) ** 2 @ w[1],
    "sampled": lambda w, x: jax.nn.relu(x @ w[0]) @ w[1],
    "offset": lambda w, x: jnp.tanh(x @ w[0] + w[2]) @ w[1],
    "sampled offset": lambda w, x: jax.nn.relu(x @ w[0] + w[2]) @ w[1] + w[2][: w[1].shape[1]],
}


def fitted(measure, classes=2, examples=12, loss=None, **options):
    """A small network, and its weights after they have come to fit random labels."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(examples, 6)), np.arange(examples) % classes
    shapes = [(6, 12), (12, 1 if classes == 2 else classes)] + [(12,)] * ("offset" in measure)
    start = [jnp.asarray(0.3 * rng.normal(size=shape)) for shape in shapes]
    loss = loss or ("logistic" if classes == 2 else "softmax")
    problem = inorm.ModelProblem(MODELS[measure], start, x, y, loss, **options)
    return problem, inorm.train(problem, optax.adam(0.03), steps=400).params


def conditions(measure, problem, params, classes):
    """J and b of J u >= b, written out."""
    theta, restore = ravel_pytree(params)
    y = np.arange(len(problem.y)) % classes

    def margins(flat):
        f = MODELS[measure](restore(flat), problem.X)
        if classes == 2:
            return (2 * y - 1) * f[:, 0]
        return (f[np.arange(len(y)), y][:, None] - f)[y[:, None] != np.arange(classes)]

    points = constraints.nearby_points(params, 8 * ("sampled" in measure))
    J = np.asarray(jax.vmap(lambda w: jax.jacobian(margins)(ravel_pytree(w)[0]))(points))
    q = np.asarray(margins(theta))
    degree = 3 if measure == "tangent" else 2
    b = J @ theta - (q - q.min()) if "offset" in measure else np.full(J.shape[:2], degree * q.min())
    return J.reshape(-1, len(theta)), np.ravel(b), np.asarray(theta)


def least_length(J, b, p, equations=False):
    d = J.shape[1]
    if equations:
        J, b = np.vstack([J, -J]), np.concatenate([b, -b])
    if p == 2:  # Lawson and Hanson's least-distance programming
        E, f = np.vstack([J.T, b]), np.eye(d + 1)[d]
        residual = E @ optimize.nnls(E, f, maxiter=10**5)[0] - f
        return np.linalg.norm(residual[:d] / residual[d])
    caps = np.eye(d) if p == 1 else np.ones((d, 1))
    A = np.block([[-J, np.zeros((len(J), caps.shape[1]))], [np.eye(d), -caps], [-np.eye(d), -caps]])
    cost = np.r_[np.zeros(d), np.ones(caps.shape[1])]
    return optimize.linprog(cost, A, np.r_[-b, np.zeros(2 * d)], bounds=(None, None)).fun


def assert_brackets(profile, name, share, gap=0.03):
    assert profile[name] <= share * (1 + 1e-6) and share <= profile.upper[name] * (1 + 1e-6)
    assert profile[name] >= (1 - gap) * profile.upper[name]


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("measure", "classes"), [("sampled offset", 3), ("sampled", 2), ("tangent", 3), ("offset", 2)]
)
def test_the_bounds_bracket_the_share_of_the_explicit_jacobian(x64, measure, classes):
    problem, params = fitted(measure, classes)
    profile = inorm.network_profile(problem, params, [L1, L2, LINF])
    early = inorm.network_profile(problem, params, [L1, L2, LINF], steps=3)
    J, b, theta = conditions(measure, problem, params, classes)
    assert profile.measure == measure
    for norm in (L1, L2, LINF):
        share = least_length(J, b, norm.p) / np.linalg.norm(theta, norm.p)
        assert_brackets(profile, norm.name, share)
        assert_brackets(early, norm.name, share, gap=1)


@pytest.mark.slow
def test_a_working_set_that_starts_too_small_finds_the_same_share(x64, monkeypatch):
    monkeypatch.setattr(constraints, "_WORKING_EXAMPLES", 34)
    problem, params = fitted("sampled", 3, examples=45)
    J, b, theta = conditions("sampled", problem, params, 3)
    profile = inorm.network_profile(problem, params, [L2])
    assert_brackets(profile, "l2", least_length(J, b, 2) / np.linalg.norm(theta))


@pytest.mark.slow
def test_examples_that_interact_are_never_taken_apart(x64, monkeypatch):
    monkeypatch.setattr(constraints, "_WORKING_EXAMPLES", 4)
    monkeypatch.setitem(MODELS, "tangent", lambda w, x: ((x - x.mean(0)) @ w[0]) ** 2 @ w[1])
    problem, params = fitted("tangent")
    J, b, theta = conditions("tangent", problem, params, 2)
    profile = inorm.network_profile(problem, params, [L2])
    assert_brackets(profile, "l2", least_length(J, b, 2) / np.linalg.norm(theta))


@pytest.mark.slow
def test_a_regression_is_measured_from_zero_and_from_its_start(x64):
    problem, params = fitted("offset", loss="squared")
    profile = inorm.network_profile(problem, params, [L2, LINF])
    theta, restore = ravel_pytree(params)
    J = np.asarray(jax.jacobian(lambda w: MODELS["offset"](restore(w), problem.X)[:, 0])(theta))
    assert profile.measure == "regression" and "from the start" in str(profile)
    for each, w in ((profile, theta), (profile.from_start, theta - ravel_pytree(problem.w0)[0])):
        w = np.asarray(w)
        assert_brackets(each, "l2", np.linalg.norm(np.linalg.pinv(J) @ J @ w) / np.linalg.norm(w))
        assert_brackets(each, "linf", least_length(J, J @ w, math.inf, True) / np.abs(w).max())


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("degrees", "tangent"), [(30, 0.6325), (10, 0.2420)])
def test_a_stationary_point_on_a_kink_has_a_sampled_share_of_one(
    x64, monkeypatch, degrees, tangent
):
    c, s = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # Each unit is just off for the other example, as it is at the end of training.
    params = [jnp.array([[s, -1e-12], [-c - 1e-12, 1]]), jnp.array([[1.0], [-1.0]])]
    problem = inorm.ModelProblem(
        MODELS["sampled"], params, np.array([[1, 0], [c, s]]), [1, -1], "logistic"
    )
    assert inorm.network_profile(problem, params, [L2], gap=1e-5)["l2"] > 0.999
    monkeypatch.setattr(constraints, "_PAIRS", 0)
    assert inorm.network_profile(problem, params, [L2], gap=1e-5)["l2"] == pytest.approx(
        math.sqrt(2 * s**2 / (1 + s**2)), abs=1e-4
    )
    assert math.sqrt(2 * s**2 / (1 + s**2)) == pytest.approx(tangent, abs=1e-4)


@pytest.mark.slow
def test_a_stationary_point_of_a_tanh_network_with_biases_has_a_share_of_one(x64):
    problem, params = fitted("offset")
    theta, restore = ravel_pytree(params)
    slack = jax.jit(lambda w: problem.y * problem.predict(restore(w), problem.X) - 1)
    solution = optimize.minimize(
        lambda w: (w @ w / 2, w),
        theta,
        jac=True,
        method="SLSQP",
        constraints={"type": "ineq", "fun": slack, "jac": jax.jit(jax.jacobian(slack))},
        options={"maxiter": 2000, "ftol": 1e-13},
    )
    profile = inorm.network_profile(problem, restore(solution.x), gap=1e-5)
    assert profile["l2"] > 0.9999 and profile.winner == "l2"


@pytest.mark.slow
def test_a_linear_classifier_gets_the_shares_of_its_exact_solvers(x64):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12, 20)), np.arange(12) % 3
    problem = inorm.LinearProblem(X, y, "softmax")
    w = inorm.train(problem, optax.adam(0.1), steps=300).params
    norms = [inorm.schatten_norm(1), inorm.schatten_norm(math.inf), inorm.lp_norm(3)]
    profile = inorm.network_profile(problem, w, norms)
    for name, share in inorm.norm_profile(w, X, y, "softmax", norms).items():
        assert profile[name] - 1e-3 <= share <= profile.upper[name] + 1e-3
        assert profile.upper[name] - profile[name] < 0.02


@pytest.mark.slow
def test_balancing_undoes_a_trade_of_scale_between_layers():
    problem, params = fitted("sampled")
    first, second = (np.linalg.norm(leaf) for leaf in params)
    even = [params[0] * (second / first) ** 0.5, params[1] * (first / second) ** 0.5]
    expected = inorm.network_profile(problem, even, [L2])
    profile = inorm.network_profile(problem, [even[0] * 10, even[1] / 10], [L2], balance=True)
    assert profile["l2"] == pytest.approx(expected["l2"], rel=0.01)
    assert profile.unbalanced.upper["l2"] < 0.2 * expected["l2"]
    np.testing.assert_allclose(profile.layers["l2"], (first * second) ** 0.5 * np.r_[10, 0.1], 1e-5)
    assert "balanced" in str(profile)
    with pytest.raises(ValueError, match="Balancing would change"):
        inorm.network_profile(*fitted("sampled offset"), [L2], balance=True)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("loss", "words"), [("logistic", "misclassifies"), ("squared", "misses")])
def test_a_network_that_does_not_fit_gets_a_statement_and_no_share(loss, words):
    problem, _ = fitted("offset", loss=loss)
    profile = inorm.network_profile(problem, problem.w0, [L2])
    assert profile == {} and profile.winner is None and words in str(profile)
    with pytest.raises(KeyError, match=words):
        profile["l2"]


@pytest.mark.slow
def test_examples_of_weight_zero_and_ignored_labels_are_no_conditions(x64):
    problem, params = fitted("tangent", 3)
    expected = inorm.network_profile(problem, params, [L2], gap=1e-5)["l2"]
    x, y = np.asarray(problem.X), np.arange(12) % 3
    x, y = np.vstack([x, x[:2]]), np.r_[y, 2, 2]
    counts = np.arange(14) < 12
    model = MODELS["tangent"]
    weighted = inorm.ModelProblem(model, params, x, y, "softmax", sample_weight=counts * 1.0)
    labels = np.where(counts, y, -100).reshape(7, 2)
    tokens = inorm.ModelProblem(
        model, params, x.reshape(7, 2, 6), labels, "softmax", ignore_label=-100
    )
    for same in (weighted, tokens):
        found = inorm.network_profile(same, params, [L2], gap=1e-5)["l2"]
        assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_convolutional_model_with_running_statistics_needs_its_state():
    nn = framework("flax.linen")

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = nn.relu(nn.BatchNorm(not training, momentum=0.5)(nn.Conv(4, (2, 2))(x)))
            return nn.Dense(3)(x.reshape(len(x), -1))

    def apply_fn(params, state, x, key, training):
        return Network().apply({"params": params, **state}, x, training, mutable=["batch_stats"])

    x, y = np.random.default_rng(0).normal(size=(9, 3, 3, 2)), np.arange(9) % 3
    state = Network().init(jax.random.key(0), x, False)
    problem = inorm.ModelProblem.stateful(apply_fn, state.pop("params"), state, x, y, "softmax")
    run = inorm.train(problem, optax.adam(0.03), steps=100)
    with pytest.raises(ValueError, match="running statistics"):
        inorm.network_profile(problem, run.params, [L2])
    profile = inorm.network_profile(problem, run.params, [L2], state=run.state)
    fixed = lambda w, x: apply_fn(w, run.state, x, None, False)[0]
    same = inorm.network_profile(
        inorm.ModelProblem(fixed, run.params, x, y, "softmax"), run.params, [L2]
    )
    assert profile["l2"] == pytest.approx(same["l2"], rel=0.01)
    assert profile["l2"] > 0.97 * profile.upper["l2"]


def test_a_profile_prints_plots_and_pickles_and_names_a_winner_only_if_the_bounds_separate():
    problem, params = fitted("offset")
    seen = []
    profile = inorm.network_profile(
        problem, params, [L2, LINF], steps=200, progress=lambda *at: seen.append(at)
    )
    assert seen == sorted(seen) and seen[-1] == (400, 400)
    assert "stationary" in str(profile) and "offset measure" in str(profile)
    bars = profile.plot(Figure().subplots()).collections[0].get_segments()
    np.testing.assert_allclose(
        [bar[:, 0] for bar in bars], [[profile[n], profile.upper[n]] for n in profile]
    )
    assert str(pickle.loads(pickle.dumps(profile))) == str(profile)
    profile.update(l2=0.8, linf=0.5)
    profile.upper.update(l2=0.9, linf=0.79)
    assert profile.winner == "l2"
    profile.upper["linf"] = 0.81
    assert profile.winner is None and "too close" in str(profile)


def test_bad_input_names_its_cause():
    start = [jnp.ones((2, 3)), jnp.ones((3, 2))]
    x, y, model = np.eye(2), np.arange(2), MODELS["sampled"]
    problem = inorm.ModelProblem(model, start, x, y, "softmax")
    own = inorm.ModelProblem(model, start, x, y, optax.softmax_cross_entropy_with_integer_labels)
    for words, call in {
        "laid out like": lambda: inorm.network_profile(problem, start[:1]),
        "NaN": lambda: inorm.network_profile(problem, [start[0] * np.nan, start[1]]),
        "under jit": lambda: jax.jit(lambda w: inorm.network_profile(problem, w))(start),
        "gap must": lambda: inorm.network_profile(problem, start, gap=-1),
        "name its loss": lambda: inorm.network_profile(own, start, [L2]),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    for linear_only in (inorm.norm_profile, inorm.diagnose):
        with pytest.raises(ValueError, match="network_profile"):
            linear_only(start, x, y)
    for linear_only in (inorm.diagnose, inorm.norm_profile):
        with pytest.raises(ValueError, match=r"not \(2, 3, 3, 1\).*network_profile"):
            linear_only(start, np.ones((2, 3, 3, 1)), y)


def test_layers_have_the_labels_that_layer_norms_gives_them():
    params = {"dense": {"bias": jnp.ones(1), "kernel": jnp.ones((2, 1))}}
    model = lambda w, x: x @ w["dense"]["kernel"] + w["dense"]["bias"]
    problem = inorm.ModelProblem(model, params, np.eye(2), [1, -1], "logistic")
    layers = inorm.network_profile(problem, params, [L2]).layers
    assert list(layers.index) == ["dense/bias", *inorm.layer_norms(params).index]
    assert layers.loc["dense/kernel", "l2"] == pytest.approx(2**0.5)
