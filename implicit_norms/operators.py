"""Where pickles from release 0.1 look for two classes that optimizer states and problems hold."""

import sys

from implicit_norms.core import flatten
from implicit_norms.models import network

sys.modules[f"{__name__}.flatten"] = flatten
sys.modules[f"{__name__}.model"] = network
