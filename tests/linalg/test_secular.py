import jax
import numpy as np
import pytest

from implicit_norms.linalg.secular import float_by_arithmetic, ordered_by_arithmetic, svd_with_row


def spectra(rng, n, eps):
    yield np.abs(rng.normal(size=n))
    yield 10 ** rng.uniform(-14, 0, n)
    yield rng.integers(0, 3, n) * 1.0
    yield 1 + eps * rng.integers(0, 9, n)
    yield np.zeros(n)


def rows(rng, n):
    yield rng.normal(size=n)
    yield rng.normal(size=n) * 10 ** rng.uniform(-14, 0, n)
    yield rng.normal(size=n) * (rng.random(n) < 0.2)
    yield np.zeros(n)


@pytest.mark.parametrize("n, dtype", [(1, np.float32), (30, np.float32), (30, np.float64)])
def test_it_is_the_svd_with_ties_zeros_and_any_scale(n, dtype, x64):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    for scale in np.geomspace(1e-6, 1e18, 9):
        for spectrum in spectra(rng, n, eps):
            for z in rows(rng, n):
                singular = np.sort(scale * spectrum)[::-1].astype(dtype)
                turned = rng.random() < 0.7
                Vt = np.linalg.qr(rng.normal(size=(n, n)))[0] if turned else np.eye(n)
                row = (scale * 10 ** rng.uniform(-4, 4) * z @ Vt).astype(dtype)
                matrix = np.vstack([singular[:, None] * Vt, row])
                found = svd_with_row(singular, Vt.astype(dtype), np.zeros((n, n), dtype), row)
                U, values, Wt, _ = map(np.float64, found)
                expected, rounding = np.linalg.svd(matrix)[1], (n + 4) * eps
                assert np.abs(values - expected).max() <= rounding * expected[0]
                assert np.abs(U * values @ Wt - matrix).max() <= rounding * expected[0]
                assert np.abs([U.T @ U - np.eye(n), Wt @ Wt.T - np.eye(n)]).max() <= rounding


def test_a_row_that_is_not_finite_shows():
    for bad in np.nan, np.inf:
        row = np.array([1, bad, 0])
        _, values, Vt, _ = svd_with_row(np.ones(3), np.eye(3), np.zeros((3, 3)), row)
        assert not np.isfinite(values).any() and not np.isfinite(Vt).any()


def test_float64_needs_no_bitcast_on_a_tpu(x64):
    arguments = np.ones(3), np.eye(3), np.zeros((3, 3)), np.ones(3)
    program = jax.jit(svd_with_row)
    export = lambda platform: jax.export.export(program, platforms=[platform])(*arguments)
    assert "bitcast" in export("cpu").mlir_module()
    assert "bitcast" not in export("tpu").mlir_module()


def test_arithmetic_finds_the_bits_of_a_float64(x64):
    powers = 2.0 ** np.arange(-1021, 1023)
    spread = 2 ** np.random.default_rng(0).uniform(-1021, 1023, 1000)
    x = np.concatenate([[0], powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), spread])
    np.testing.assert_array_equal(jax.jit(ordered_by_arithmetic)(x), x.view(np.int64))
    restored = jax.jit(float_by_arithmetic, static_argnums=1)(x.view(np.int64), np.float64)
    np.testing.assert_array_equal(restored, x)
