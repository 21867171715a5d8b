"""A linear layer for PyTorch on handwritten tensor-core kernels."""

from . import _stored  # noqa: F401
from ._build.toolkit import get_include
from ._convert import convert, explain, revert
from ._hub.quantizing import quantize
from ._nn.linear import Linear
from ._ops.block.linears import linears
from ._ops.block.norm import norm
from ._ops.block.rope import rope
from ._ops.epilogue import Epilogue
from ._ops.experts.grouped import grouped_mm
from ._ops.experts.layer import moe
from ._ops.linear import addmm, configs, linear, matmul
from ._ops.loss.function import linear_cross_entropy
from ._ops.mlp import gated_mlp, mlp
from ._ops.scaled_mm import scaled_mm
from ._plan import planner as _planner  # noqa: F401
from ._plan.tuning import tune
from ._runtime import flops as _flops  # noqa: F401
from ._runtime import inductor as _inductor  # noqa: F401
from ._runtime import partitioning as _partitioning  # noqa: F401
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
    "explain",
    "flags",
    "gated_mlp",
    "get_include",
    "grouped_mm",
    "linear",
    "linear_cross_entropy",
    "linears",
    "matmul",
    "mlp",
    "moe",
    "norm",
    "quantize",
    "record",
    "revert",
    "rope",
    "scaled_mm",
    "set_flags",
    "tune",
]

# Pickles then name the public path, which outlives any move between private modules.
for _name in __all__:
    globals()[_name].__module__ = __name__
