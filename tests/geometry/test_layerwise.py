"""Operator norms and layer-wise norms on several layers, and the table of layers."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import implicit_norms as inorm
from tests.geometry.test_norm_contract import Box, ScaledBox
from tests.oracles import gaussian

L1, L2, LINF = map(inorm.lp_norm, (1, 2, np.inf))
RMS = inorm.operator_norm("rms", "rms")
W = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
TREE = {"a": {"bias": gaussian(0, 3), "kernel": gaussian(1, 2, 3)}, "b": gaussian(2, 3, 2)}


def rms_to_rms(A):
    return np.linalg.norm(A, 2) * (A.shape[0] / A.shape[1]) ** 0.5


@pytest.mark.parametrize(
    "inputs, outputs, value, dual",
    [
        ("rms", "rms", 7.7776, 12.2962),
        ("l1", "rms", 4.3205, 23.2084),
        ("rms", "linf", 11.0454, 10.6394),
        ("l1", "linf", 6, 21),
    ],
)
def test_an_operator_norm_is_the_largest_gain(inputs, outputs, value, dual):
    # The circle of RMS 1 holds the worst input of each norm, once that is scaled.
    angles = np.linspace(0, np.pi, 2001)
    x = np.stack([np.cos(angles), np.sin(angles)])
    size = {"l1": lambda v: np.abs(v).sum(0), "rms": lambda v: np.mean(v**2, 0) ** 0.5}
    size["linf"] = lambda v: np.abs(v).max(0)
    assert np.max(size[outputs](W @ x) / size[inputs](x)) == pytest.approx(value, abs=1e-4)
    for layout, stored in (("torch", W), ("jax", W.T)):
        norm = inorm.operator_norm(inputs, outputs, layout=layout)
        found = jax.jit(lambda n, w: (n.norm(w), n.dual_norm(w), n.steepest_direction(w)))
        own, own_dual, direction = found(norm, stored)
        np.testing.assert_allclose([own, own_dual], [value, dual], atol=1e-4)
        np.testing.assert_allclose(np.sum(direction * stored), dual, atol=1e-4)


def test_a_vector_has_one_input_and_a_tree_its_largest_leaf():
    b = np.array([3.0, -4.0])
    for inputs in ("l1", "rms"):
        assert inorm.operator_norm(inputs, "rms").norm(b) == pytest.approx(12.5**0.5)
        assert inorm.operator_norm(inputs, "linf").norm(b) == 4
    tree = {"W": jnp.asarray(W, jnp.bfloat16), "b": b, "empty": np.zeros((0, 2)), "none": None}
    value, direction = jax.jit(lambda w: (RMS.norm(w), RMS.steepest_direction(w)))(tree)
    assert value == pytest.approx(rms_to_rms(W), rel=1e-5)
    assert direction["W"].dtype == jnp.bfloat16 and direction["empty"].shape == (0, 2)
    np.testing.assert_allclose(direction["b"], b / 12.5**0.5, rtol=1e-6)


def by_path(path, leaf):
    return LINF if path[0].key == "b" else RMS


@pytest.mark.parametrize(
    "norms, scales",
    [
        ({"a": RMS, "b": LINF}, {"a": {"bias": 0.5, "kernel": 2}, "b": 2}),
        (by_path, lambda path, leaf: 2 if leaf.ndim == 2 else 0.5),
    ],
)
def test_each_layer_has_its_own_norm_and_scale(norms, scales):
    @jax.jit
    def operations(n, w):
        return n.norm(w), n.dual_norm(w), n.steepest_direction(w), n.project_to_ball(w, 0.1)

    norm = pickle.loads(pickle.dumps(inorm.layerwise_norm(norms)))
    assert norm.euclidean_projection
    value, dual, direction, nearest = operations(inorm.layerwise_norm(norms, scales), TREE)
    b, A, B = jax.tree.leaves(TREE)
    (U, s, Vt), rms, gain = np.linalg.svd(A, full_matrices=False), np.mean(b**2) ** 0.5, 1.5**0.5
    assert value == pytest.approx(max(2 * rms, rms_to_rms(A) / 2, np.abs(B).max() / 2), rel=1e-5)
    assert dual == pytest.approx(1.5 * rms + 2 * gain * s.sum() + 2 * np.abs(B).sum(), rel=1e-5)
    wanted = [0.5 * b / rms, 2 * gain * U @ Vt, 2 * np.sign(B)]
    wanted += [0.05 * b / rms, U * np.minimum(s, 0.2 * gain) @ Vt, np.clip(B, -0.2, 0.2)]
    for found, own in zip(jax.tree.leaves((direction, nearest)), wanted, strict=True):
        np.testing.assert_allclose(found, own, atol=1e-5)


def test_a_scale_has_a_derivative_and_a_bad_traced_one_gives_nan():
    dual = lambda s: inorm.layerwise_norm(LINF, {"a": 1, "b": s}).dual_norm(TREE)
    value_and_slope = jax.jit(jax.value_and_grad(dual))
    assert value_and_slope(2.0)[1] == pytest.approx(np.abs(TREE["b"]).sum(), rel=1e-5)
    assert np.isnan(value_and_slope(-1.0)[0])


def test_masked_leaves_need_no_entry_and_may_have_one():
    for norms in ({"a": L1, "b": LINF}, {"b": LINF}):
        inner = inorm.steepest_descent(1.0, inorm.layerwise_norm(norms))
        optimizer = optax.masked(inner, {"a": False, "b": True})
        step, _ = jax.jit(optimizer.update)(TREE, optimizer.init(TREE), TREE)
        np.testing.assert_array_equal(step["b"], -np.sign(TREE["b"]))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: inorm.operator_norm("l2", "rms"), "inputs.*l2|l2.*inputs"),
        (lambda: inorm.schatten_norm(1, layout="flax"), "layout"),
        (lambda: inorm.layerwise_norm({"a": "l1"}), "needs an inorm.Norm for 'a'"),
        (lambda: inorm.layerwise_norm(None), "needs an inorm.Norm"),
        (lambda: inorm.layerwise_norm([inorm.layerwise_norm(L1)]), "cannot hold another"),
        (lambda: inorm.layerwise_norm(L1, {"b": 0}), "scale above 0 for 'b'"),
        (lambda: inorm.layerwise_norm(L1, np.ones(2)), "one finite scale"),
        (lambda: inorm.layerwise_norm({"a": {"bias": L1}, "b": L1}).norm(TREE), "leaf 'a/kernel'"),
        (
            lambda: inorm.layerwise_norm(L1, {"a": 1, "b": 1, "c": 1}).norm(TREE),
            "scales.*entry for 'c'",
        ),
        (lambda: inorm.layerwise_norm(lambda *_: None).norm(TREE), "Norm for 'a/bias'"),
        (lambda: inorm.layerwise_norm(inorm.Diagonal([1.0] * 3)).norm(TREE), "for 'a/kernel'"),
        (lambda: inorm.layer_norms(np.ones(3)), "only vectors"),
        (lambda: inorm.layer_norms(TREE, ["spectrl"]), "spectral"),
        (lambda: inorm.layer_norms(TREE, [L1, L1]), "different name"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_layer_without_a_projection_is_refused_by_balls_and_solvers():
    X, w = {"a": np.eye(2), "b": np.eye(2)}, {"a": jnp.ones(2), "b": jnp.ones(2)}
    assert inorm.layerwise_norm({"a": L2, "b": Box(np.ones(2))}).euclidean_projection
    norm = inorm.layerwise_norm({"a": L2, "b": ScaledBox(np.ones(2))})
    assert not norm.euclidean_projection
    with pytest.raises(ValueError, match="ScaledBox norm for 'b' has no Euclidean projection"):
        inorm.max_margin_solution(X, [1, -1], norm=norm)
    for each in (norm, inorm.layerwise_norm(lambda path, leaf: ScaledBox(np.ones(2)))):
        optimizer = inorm.projected(optax.sgd(0.1), inorm.norm_ball(1, norm=each))
        with pytest.raises(ValueError, match="Euclidean"):
            jax.eval_shape(optimizer.update, w, optimizer.init(w), w)


@pytest.mark.slow
def test_margins_profiles_and_diagnoses_agree_with_a_linear_program():
    X, y = {"a": gaussian(3, 6, 2), "b": gaussian(4, 6, 2, 2)}, np.array([1, -1, 1, 1, -1, -1])
    norm = inorm.layerwise_norm(
        {"a": L1, "b": inorm.operator_norm("l1", "linf")}, {"a": 2, "b": 0.5}
    )
    Z = y[:, None] * np.hstack([X["a"], X["b"].reshape(6, 4)])
    diamond = [[*signs, 0, 0, 0, 0, 0] for signs in itertools.product((1, -1), repeat=2)]
    best = -scipy.optimize.linprog(
        [0] * 6 + [-1],
        np.vstack([np.c_[-Z, np.ones(6)], diamond]),
        [0] * 6 + [2] * 4,
        bounds=[(None, None)] * 2 + [(-0.5, 0.5)] * 4 + [(None, None)],
    ).fun
    assert inorm.max_margin_solution(X, y, norm=norm).margin == pytest.approx(best, rel=1e-3)
    flat = np.linalg.solve(Z, np.ones(6))
    w = {"a": flat[:2], "b": flat[2:].reshape(2, 2)}
    share = 1 / max(np.abs(w["a"]).sum() / 2, np.abs(w["b"]).max() / 0.5) / best
    problem = inorm.LinearProblem(X, y, loss="logistic", w0=w)
    metrics = {"share": inorm.metrics.optimality(norm)}
    found = [
        inorm.norm_profile(w, X, y, "logistic", [norm])["layerwise"],
        inorm.diagnose(w, X, y, "logistic", norms=[norm]).profile["layerwise"],
        inorm.train(problem, inorm.pgd(0.1), steps=1, metrics=metrics).metrics["share"][0],
    ]
    np.testing.assert_allclose(found, share, rtol=1e-3)


def test_the_table_of_layers():
    table = inorm.layer_norms(TREE)
    assert table.index.name == "layer" and list(table.index) == ["a/kernel", "b"]
    assert list(table) == ["spectral", "frobenius", "nuclear", "max_entry", "stable_rank"]
    for row, A in zip(table.values, (TREE["a"]["kernel"], TREE["b"]), strict=True):
        s = np.linalg.svdvals(A)
        wanted = [s[0], (s @ s) ** 0.5, s.sum(), np.abs(A).max(), s @ s / s[0] ** 2]
        np.testing.assert_allclose(row, wanted, rtol=1e-5)
    turned = inorm.layer_norms(TREE, {"gain": RMS}, layout="torch")
    assert turned.loc["b", "gain"] == pytest.approx(rms_to_rms(TREE["b"].T), rel=1e-5)
    assert not inorm.layer_norms(np.zeros((2, 3))).values.any()
