"""Which configs give a row the same bits, whatever the other rows are."""

from .._spec.config import Config
from .._spec.dtypes import FLOAT32, FLOATS
from .._spec.families import FAMILIES
from .._spec.problem import Device, Problem
from .._spec.tilings import PortableTiling
from .candidates import MIN_DEPTH_IN_PIECES, tiling_of


def is_invariant(config: Config, problem: Problem, device: Device) -> bool:
    """Whether it sums K in one pass, with the one instruction that is chosen without regard to m.

    The tile's size, the schedule, swapping and multicast leave each output's sum as it is.
    """
    tiling = tiling_of(config)
    if problem.k == 0:
        return True
    if config.split_k > 1 or (isinstance(tiling, PortableTiling) and tiling.warps[2] > 1):
        return False
    # Hopper's narrowest packed tiles use mma.sync, and take K in another order.
    if FAMILIES[problem.family].is_packed and config.kernel == "hopper" and config.tile[0] <= 16:
        return False
    if problem.dtype == FLOAT32 and (
        problem.k < MIN_DEPTH_IN_PIECES or not device.fast_tensor_cores
    ):
        return config.schedule == "fma"
    if device.is_hopper:
        return config.kernel == "hopper"
    return problem.dtype not in FLOATS or config.schedule == "gather"
