"""What a kernel needs done to its operands before it can read them."""

import enum

from .config import Config
from .dtypes import FLOAT32, FLOATS
from .problem import Problem

# A repacked row is padded to whole tiles of this depth.
FLOAT_DEPTH = 32


class Copy(enum.IntEnum):
    NONE = 0
    # 16-bit rows that start on 16 bytes, in the operand's own major.
    ALIGN = 1
    # K-major float32 rows, and the same as three bfloat16 pieces.
    FLOAT_ROWS = 2
    PIECES = 3


def copies(config: Config, problem: Problem) -> tuple[Copy, Copy]:
    """For A and for B."""
    if problem.dtype not in FLOATS:
        copy = Copy.NONE if config.schedule in ("gather", "thin") else Copy.ALIGN
        return copy, copy
    if config.kernel == "portable":
        return Copy.NONE, Copy.NONE

    def for_hopper(aligned: bool, k_major: bool, is_wgmmas_b: bool) -> Copy:
        if is_wgmmas_b and problem.dtype == FLOAT32:
            return Copy.PIECES
        # Only an operand that passes through registers may have either major.
        through_registers = not is_wgmmas_b and config.schedule != "pingpong"
        return Copy.NONE if aligned and (k_major or through_registers) else Copy.FLOAT_ROWS

    return (
        for_hopper(problem.a_aligned, problem.a_k_major, config.swap),
        for_hopper(problem.b_aligned, problem.b_k_major, not config.swap),
    )


def repacked_bytes(copy: Copy, k: int) -> int:
    """Of one row of a float32 operand."""
    return (k + -k % FLOAT_DEPTH) * {Copy.FLOAT_ROWS: 4, Copy.PIECES: 6}.get(copy, 0)
