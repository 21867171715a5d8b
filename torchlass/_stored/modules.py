"""Keeps the module names that older pickles hold."""

import sys

from .._build import toolkit
from .._hub.compressed_tensors import layers
from .._ops import linear, mlp
from .._plan import tuning
from .._runtime import flags, record

_MODULES = {
    "_convert.compressed": layers,
    "_flags": flags,
    "_functional": linear,
    "_mlp": mlp,
    "_record": record,
    "_toolkit": toolkit,
    "_tuning": tuning,
}
sys.modules.update({f"torchlass.{name}": module for name, module in _MODULES.items()})
