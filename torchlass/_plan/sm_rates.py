"""What one SM of a card does in a clock, for the choices that no sweep of it supports.

These are nominal rates of a usual card of each compute capability, and no card but Hopper has been
timed. From 10.0 on, mma.sync is taken to have an A100's rate.
"""

from typing import NamedTuple

from .._spec.problem import Device

CLOCKS_PER_MICROSECOND = 1800
# The portable kernel's instructions for one packed value, as far as its products do not hide them.
DECODING_CLOCKS = 1 / 48


class SmRates(NamedTuple):
    # By mma.sync, and by the quickest GEMM for plain weights.
    flops: int
    plain_flops: int
    # Its share of the memory's bandwidth.
    dram_bytes: float


_BY_CAPABILITY = {
    (8, 0): SmRates(2048, 2048, 11),
    (8, 6): SmRates(512, 512, 6),
    (8, 9): SmRates(512, 512, 3),
    (9, 0): SmRates(2560, 2560, 13),
    (10, 0): SmRates(2048, 8192, 30),
    (10, 3): SmRates(2048, 8192, 30),
    (11, 0): SmRates(2048, 8192, 8),
}
_ANY_OTHER = SmRates(512, 512, 4)


def sm_rates(device: Device) -> SmRates:
    return _BY_CAPABILITY.get(device.capability, _ANY_OTHER)
