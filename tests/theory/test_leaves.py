"""Operators and rows that came as pytrees must have the same leaves."""

import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms import theory

ROWS, Y = {"b": np.eye(2), "w": np.eye(2)}, np.ones(2)
RIGHT, WRONG = (inorm.Diagonal({name: np.ones(2), "w": np.ones(2)}) for name in "bx")
KNOWN = {"covariance": RIGHT, "prior": RIGHT, "noise_variance": 1.0}
CALLS = {
    "max margin": lambda: inorm.max_margin_solution(ROWS, Y, WRONG),
    "risk": lambda: theory.excess_risk(ROWS, WRONG, **KNOWN),
    "stopping": lambda: theory.best_stopping_time(ROWS, WRONG, **KNOWN),
    "covariance": lambda: theory.excess_risk(ROWS, **{**KNOWN, "covariance": WRONG}),
    "prior": lambda: theory.optimal_preconditioner(ROWS, **{**KNOWN, "prior": WRONG}),
    "asymptotic": lambda: theory.asymptotic_risk(2, WRONG, **KNOWN),
    "teacher": lambda: theory.asymptotic_risk(
        2, None, covariance=RIGHT, teacher={"x": Y, "w": Y}, noise_variance=1.0
    ),
    "rademacher": lambda: theory.rademacher_bound(ROWS, 1.0, WRONG),
    "margin bound": lambda: theory.margin_bound(np.ones(4), ROWS, Y, 1.0, WRONG),
    "margin rate": lambda: theory.squared_hinge_margin_rate(ROWS, Y, 1, WRONG),
    "validation": lambda: theory.learn_preconditioner(
        ROWS,
        optax.sgd(0.1),
        steps=1,
        objective="validation",
        y=Y,
        validation=({"x": np.eye(2), "w": np.eye(2)}, Y),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_leaves_are_refused(name):
    with pytest.raises(ValueError, match="leaves"):
        CALLS[name]()


def test_matching_leaves_are_accepted():
    risk = theory.asymptotic_risk(
        2, RIGHT, covariance=RIGHT, teacher={"b": Y, "w": Y}, noise_variance=1.0
    )
    assert (risk.bias, risk.variance) == pytest.approx((2, 1), rel=1e-5)
