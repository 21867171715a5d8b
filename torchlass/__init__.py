"""A linear layer for PyTorch on handwritten tensor-core kernels."""

from ._config import Config
from ._flags import flags, set_flags
from ._functional import addmm, configs, linear, matmul
from ._modules import Linear
from ._record import record
from ._tuning import tune

__all__ = [
    "Config",
    "Linear",
    "addmm",
    "configs",
    "flags",
    "linear",
    "matmul",
    "record",
    "set_flags",
    "tune",
]

# Pickles then name the public path, which outlives any move between private modules.
Config.__module__ = Linear.__module__ = __name__
