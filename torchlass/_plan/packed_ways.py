"""Whether a packed weight goes to decoding's kernel, to a tile, or is first written out in 16 bits.

Sizes may be symbolic, so all here is arithmetic on integers. The constants are an H100's, and
`python -m benchmarks.packed_sweep` times each way beside the one that is chosen.
"""

from typing import Any

# Times are in femtoseconds. These are for one value of a weight, by its bits.
_IN_FEW_ROWS, _IN_A_TILE = {4: 210, 8: 380}, {4: 270, 8: 330}
# Every block of decoding's kernel reads the whole input. This is for one of its values.
_INPUT = 78_000
# With more values than this, an SM has room for only one block, which takes a fifth longer.
_INPUTS_OF_TWO_BLOCKS = 28 * 1024
# How much sooner that kernel starts, and what a pass takes that it could have folded in.
_HEAD_START, _PASS = 11 * 10**8, 30 * 10**8


def few_rows_are_quicker(rows: int, outputs: int, depth: int, bits: int, passes: int) -> Any:
    """Decoding's kernel takes whole steps, of 8,192 bits of each of the weight's rows."""
    padded = depth + -depth % (8192 // bits)
    few = (_IN_FEW_ROWS[bits] * outputs + _INPUT * rows) * padded
    few += few // 5 * min((rows * padded - 1) // _INPUTS_OF_TWO_BLOCKS, 1)
    return few <= _IN_A_TILE[bits] * outputs * depth + _HEAD_START + _PASS * passes


def rows_to_unpack(depth: int) -> int:
    """From here on, writing the weight out costs less than decoding it for every tile.

    The plain kernels also hide their epilogue, which counts for more the shorter K is.
    """
    return min(3072, 1024 + 2 * depth // 3)
