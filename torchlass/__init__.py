"""A linear layer for PyTorch on handwritten tensor-core kernels."""

from . import _flops  # noqa: F401
from ._config import Config
from ._convert import convert, revert
from ._epilogue import Epilogue
from ._flags import flags, set_flags
from ._functional import addmm, configs, linear, matmul
from ._mlp import gated_mlp, mlp
from ._modules import Linear
from ._record import record
from ._toolkit import get_include
from ._tuning import tune

__all__ = [
    "Config",
    "Epilogue",
    "Linear",
    "addmm",
    "configs",
    "convert",
    "flags",
    "gated_mlp",
    "get_include",
    "linear",
    "matmul",
    "mlp",
    "record",
    "revert",
    "set_flags",
    "tune",
]

# Pickles then name the public path, which outlives any move between private modules.
Config.__module__ = Epilogue.__module__ = Linear.__module__ = convert.__module__ = __name__
