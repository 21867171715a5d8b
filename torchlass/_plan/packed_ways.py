"""Whether a packed weight goes to decoding's kernel, to a tile, or is first written out in 16 bits.

Sizes may be symbolic, so all here is arithmetic on integers. The constants are an H100's, and
`python -m benchmarks.packed_sweep` times each way beside the one that is chosen. For other cards
they are scaled by what is known of each.
"""

import functools
from typing import Any, NamedTuple

from .._spec.packed_families import PACKED_FAMILIES
from .._spec.problem import Device
from .device import describe_device, has_a_gpu
from .sm_rates import CLOCKS_PER_MICROSECOND, DECODING_CLOCKS, sm_rates

# Times are in femtoseconds. These are for one value of a weight, by its bits, on this many SMs.
_IN_FEW_ROWS, _IN_A_TILE, _SMS = {4: 210, 8: 380}, {4: 270, 8: 330}, 132
# Every block of decoding's kernel reads the whole input. This is for one of its values.
_INPUT = 78_000
# What such a block has in shared memory beside that input.
_RING_BYTES = 58 * 1024
# How much sooner that kernel starts, and what a pass takes that it could have folded in.
_HEAD_START, _PASS = 11 * 10**8, 30 * 10**8
# The bytes that move for one value of int4 when it is written out, and when it is read again.
_WRITTEN_OUT, _READ_AGAIN = 2.5, 2


class Limits(NamedTuple):
    """What the choice depends on, of one card."""

    sms: int
    # The time in which memory delivers a bit, which no kernel beats.
    bit_time: int
    # With more values than this, an SM has room for only one block, which takes a fifth longer.
    inputs_of_two_blocks: int
    # A weight is written out for no fewer rows than the first, and always from the second on.
    fewest_to_unpack: int
    most_to_unpack: int
    # The gated kernels' tiles have up to this many rows.
    gated_rows: int


def _tallest(family: str, kernel: str) -> int:
    return max(t.tile[0] for t in PACKED_FAMILIES[family].tilings if t.kernel == kernel)


HOPPER = Limits(_SMS, 0, 28 * 1024, 1024, 3072, _tallest("packed_gated", "hopper"))


@functools.cache
def limits_of(device: Device) -> Limits:
    if device.is_hopper:
        return HOPPER
    rates = sm_rates(device)
    # In clocks, for one value of the weight and one row.
    in_a_tile = 2 / rates.flops + DECODING_CLOCKS / _tallest("packed", "portable")
    saved = in_a_tile - 2 / rates.plain_flops
    # The plain GEMM is bound by its products, or else by reading the weight.
    rows = round(
        max(_WRITTEN_OUT / saved, (_WRITTEN_OUT + _READ_AGAIN) / in_a_tile) / rates.dram_bytes
    )
    return Limits(
        sms=device.sms,
        bit_time=round(1e9 / (8 * rates.dram_bytes * device.sms * CLOCKS_PER_MICROSECOND)),
        inputs_of_two_blocks=max((device.sm_shared_bytes // 2 - _RING_BYTES) // 2, 1),
        fewest_to_unpack=rows,
        most_to_unpack=rows,
        gated_rows=_tallest("packed_gated", "portable"),
    )


def limits_at(index: int) -> Limits:
    """The host reference, at index -1, takes Hopper's ways, as does a trace without a GPU."""
    return limits_of(describe_device(index)) if index >= 0 and has_a_gpu() else HOPPER


limits_at._dynamo_marked_constant = True  # type: ignore[attr-defined]


def few_rows_are_quicker(
    rows: int, outputs: int, depth: int, bits: int, passes: int, limits: Limits
) -> Any:
    """Decoding's kernel takes whole steps, of 8,192 bits of each of the weight's rows."""
    padded, reading = depth + -depth % (8192 // bits), limits.bit_time * bits * outputs * depth
    few = (_IN_FEW_ROWS[bits] * _SMS // limits.sms * outputs + _INPUT * rows) * padded
    few += few // 5 * min((rows * padded - 1) // limits.inputs_of_two_blocks, 1)
    tile = _IN_A_TILE[bits] * _SMS // limits.sms * outputs * depth
    return few <= max(tile, reading) + _HEAD_START + _PASS * passes


def rows_to_unpack(depth: int, limits: Limits) -> int:
    """From here on, writing the weight out costs less than decoding it for every tile.

    Hopper's plain kernels also hide their epilogue, which counts for more the shorter K is.
    """
    return min(limits.most_to_unpack, limits.fewest_to_unpack + 2 * depth // 3)
