import jax
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.solutions.profile import Profile, share_of_optimum
from tests.oracles import gaussian
from tests.solutions.norm_oracles import least_lp, least_schatten, pairwise_rows, schatten
from tests.solutions.test_general_margin import TALL, WIDE, binary, multiclass
from tests.solutions.test_least_norm import X, Y

EXPONENTS = {"l1": 1, "l1.5": 1.5, "l2": 2, "l3": 3, "linf": np.inf}
L1 = inorm.lp_norm(1)


@pytest.mark.slow
def test_an_interpolants_shares(x64):
    w = least_lp(X, Y, 1)
    profile = inorm.norm_profile(w, X, Y)
    assert list(profile) == list(EXPONENTS) and profile.winner == "l1"
    for name, p in EXPONENTS.items():
        expected = np.linalg.norm(least_lp(X, Y, p), p) / np.linalg.norm(w, p)
        assert abs(profile[name] - expected) < 1e-6 and profile[name] <= 1


def test_weights_that_do_not_fit_lose_their_share_and_a_start_is_measured_from(x64):
    w0 = gaussian(2, X.shape[1])
    w = w0 + least_lp(X, Y - X @ w0, 1)
    share = share_of_optimum(X, Y, L1, optax.huber_loss, w0=w0)
    shares = jax.jit(lambda share, ws: jax.vmap(share)(ws))(share, np.array([w0, (w0 + w) / 2, w]))
    assert shares[0] < 1e-9 and 0.3 < shares[1] <= 0.5 and 1 - 1e-7 < shares[2] <= 1
    with pytest.warns(UserWarning, match="misses the best fit"):
        inorm.norm_profile(w / 2, X, Y, norms=[L1])


def test_a_classifiers_shares_ignore_its_scale_and_are_negative_if_it_errs(x64):
    rows, y = binary(WIDE)
    Z, w = rows * y[:, None], np.linalg.pinv(rows) @ y
    expected = np.abs(least_lp(Z, np.ones(len(Z)), 1, margin=True)).sum() / np.abs(w).sum()
    profile = lambda w, rows: inorm.norm_profile(w, rows, y > 0, "logistic", {"mine": L1})
    np.testing.assert_allclose(profile(1e9 * w, rows)["mine"], expected, rtol=1e-6)
    np.testing.assert_allclose(profile(-w, rows)["mine"], -expected, rtol=1e-6)
    rows[0] = -y[0] * Z[1]
    with pytest.raises(ValueError, match="No linear model separates"):
        profile(w, rows)
    assert np.isnan(jax.jit(profile)(w, rows)["mine"])


@pytest.mark.slow
def test_a_matrix_has_its_own_norms_under_jit_too(x64):
    (rows, y), shape = multiclass(TALL), (TALL[1], 3)
    Z = pairwise_rows(rows, y)
    ones = np.ones(len(Z))
    W = least_lp(Z, ones, 3, margin=True).reshape(shape)
    profile = jax.jit(lambda y: inorm.norm_profile(W, rows, y, "softmax"))(y)
    assert list(profile) == ["nuclear", "frobenius", "spectral", "max_entry"]
    expected = [least_schatten(Z, ones, shape, p, True) / schatten(W, p) for p in (1, 2, np.inf)]
    expected.append(np.abs(least_lp(Z, ones, np.inf, margin=True)).max() / np.abs(W).max())
    np.testing.assert_allclose(list(profile.values()), expected, rtol=1e-3)


def test_a_winner_is_named_only_when_it_is_clear():
    assert Profile(a=0.96, b=0.99).winner == "b"
    for shares in (0.993, 0.997), (0.5, 0.8), (np.nan, 1.0):
        assert Profile(zip("ab", shares, strict=True)).winner is None


@pytest.mark.slow
def test_bad_requests_are_named():
    with pytest.raises(ValueError, match="Unknown loss 'hinge'"):
        inorm.norm_profile(X[0], X, Y, "hinge")
    with pytest.raises(ValueError, match="different names"):
        inorm.norm_profile(X[0], X, Y, norms=[L1, L1])
    with pytest.raises(ValueError, match="w has 2 columns"):
        inorm.norm_profile(X[:2].T, X, Y, norms={"l2": None})


@pytest.mark.slow
@pytest.mark.parametrize("loss, tree", [("logistic", True), ("logistic", False), ("squared", True)])
def test_a_flat_x_is_solved_in_the_shapes_of_the_weights(loss, tree):
    rows, y = gaussian(0, 3, 8), np.array([1.0, -1.0, 1.0])
    w = np.linalg.pinv(rows) @ y
    # Two 2 x 2 blocks, or one 4 x 2 matrix.
    places = [0, 1, 4, 5, 10, 11, 14, 15] if tree else np.arange(8)
    A, full = np.zeros((3, 16 if tree else 8)), np.zeros(16 if tree else 8)
    A[:, places], full[places] = rows * y[:, None], w
    best = least_schatten(A, np.ones(3), (4, -1), np.inf, loss == "logistic")
    shaped = list(w.reshape(2, 2, 2)) if tree else w.reshape(4, 2)
    norms, w0 = [inorm.schatten_norm(np.inf)], np.zeros(8)
    profile = jax.jit(lambda w: inorm.norm_profile(w, rows, y, loss, norms, w0=w0))(shaped)
    assert abs(profile["spectral"] - best / schatten(full.reshape(4, -1), np.inf)) < 1e-3


def test_a_networks_weights_are_told_what_to_call():
    layers = {"hidden": np.ones((X.shape[1], 3)), "out": np.ones(3)}
    with pytest.raises(ValueError, match=r"judges a linear model.*network_profile\("):
        inorm.norm_profile(layers, X, Y)
