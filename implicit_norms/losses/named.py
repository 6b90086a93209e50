"""The built-in losses by name, in problems and configs alike."""

from implicit_norms.losses.base import Loss
from implicit_norms.losses.margin import Exponential, Logistic, SquaredHinge
from implicit_norms.losses.softmax import Softmax
from implicit_norms.losses.squared import Squared

LOSSES: dict[str, Loss] = {
    "squared": Squared(),
    "logistic": Logistic(),
    "exponential": Exponential(),
    "squared_hinge": SquaredHinge(),
    "softmax": Softmax(),
}
