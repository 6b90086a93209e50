"""Neural tangent kernels and their features, through neural-tangents.

`stax` is `neural_tangents.stax`. The package is loaded on first use, and from then on a plain
`import neural_tangents` works too.

Near its starting parameters a network is a linear model, whose features are its Jacobian. Those are
the empirical features, and their inner products the empirical kernel. For an infinitely wide
network the kernel has a formula, from which `analytic_features` makes finite features. With either,
all that the library says of linear models applies to the network.
"""

from types import ModuleType

from implicit_norms.ntk.analytic import analytic_features
from implicit_norms.ntk.empirical import (
    empirical_features,
    empirical_kernel,
    function_distance,
    misspecification,
    parameter_distance,
)
from implicit_norms.ntk.loader import load as _load

stax: ModuleType

__all__ = [
    "analytic_features",
    "empirical_features",
    "empirical_kernel",
    "function_distance",
    "misspecification",
    "parameter_distance",
    "stax",
]


def __getattr__(name: str) -> ModuleType:
    if name == "stax":
        return _load().stax
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
