"""A linear layer for PyTorch on handwritten tensor-core kernels."""

from . import _moved  # noqa: F401
from ._build.toolkit import get_include
from ._convert import convert, revert
from ._nn.linear import Linear
from ._ops.epilogue import Epilogue
from ._ops.linear import addmm, configs, linear, matmul
from ._ops.loss.function import linear_cross_entropy
from ._ops.mlp import gated_mlp, mlp
from ._plan.tuning import tune
from ._runtime import flops as _flops  # noqa: F401
from ._runtime.flags import flags, set_flags
from ._runtime.record import record
from ._spec.config import Config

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
    "linear_cross_entropy",
    "matmul",
    "mlp",
    "record",
    "revert",
    "set_flags",
    "tune",
]

# Pickles then name the public path, which outlives any move between private modules.
for _name in __all__:
    globals()[_name].__module__ = __name__
