"""What a kernel needs done to its operands before it can read them."""

import enum

from ._config import Config
from ._menu import FLOAT32, FLOATS
from ._problem import Problem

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
        copy = Copy.NONE if config.schedule == "gather" else Copy.ALIGN
        return copy, copy
    if config.kernel == "portable":
        return Copy.NONE, Copy.NONE

    def as_floats(aligned: bool, k_major: bool, any_major: bool) -> Copy:
        return Copy.NONE if aligned and (k_major or any_major) else Copy.FLOAT_ROWS

    def wgmmas_a(aligned: bool, k_major: bool) -> Copy:
        return as_floats(aligned, k_major, config.schedule != "pingpong")

    def wgmmas_b(aligned: bool, k_major: bool) -> Copy:
        return Copy.PIECES if problem.dtype == FLOAT32 else as_floats(aligned, k_major, False)

    if config.swap:
        a = wgmmas_b(problem.a_aligned, problem.a_k_major)
        return a, wgmmas_a(problem.b_aligned, problem.b_k_major)
    b = wgmmas_b(problem.b_aligned, problem.b_k_major)
    return wgmmas_a(problem.a_aligned, problem.a_k_major), b


def repacked_bytes(copy: Copy, k: int) -> int:
    """Of one row of a float32 operand."""
    return (k + -k % FLOAT_DEPTH) * {Copy.FLOAT_ROWS: 4, Copy.PIECES: 6}.get(copy, 0)
