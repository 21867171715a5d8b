"""What the choice of a config depends on: the problem and the device."""

from typing import NamedTuple

from .dtypes import DTYPES
from .tilings import Majors


class Problem(NamedTuple):
    """`[batch, m, k]` times `[batch, k, n]`. The binding fills these fields, in this order."""

    dtype_index: int
    batch: int
    m: int
    n: int
    k: int
    a_k_major: bool = True
    b_k_major: bool = True
    a_aligned: bool = True
    b_aligned: bool = True
    # Whether TMA can address the outputs and the sources.
    out_aligned: bool = True
    float_output: bool = False
    family: str = "linear"
    # Whether all batches share the operand.
    a_broadcast: bool = False
    b_broadcast: bool = False
    activation: str = ""
    # Full tensors that are read, and written.
    sources: int = 0
    outputs: int = 0
    # The parts of n that further segments have. Each segment starts a new tile.
    second_n: int = 0
    third_n: int = 0
    # The products that are added up. `k` is the sum of their depths.
    segments: int = 1

    @property
    def widths(self) -> list[int]:
        """Of its segments along N."""
        further = [width for width in (self.second_n, self.third_n) if width]
        return [self.n - sum(further), *further]

    @property
    def dtype(self) -> str:
        return DTYPES[self.dtype_index]

    @property
    def majors(self) -> Majors:
        return self.a_k_major, self.b_k_major


class Device(NamedTuple):
    name: str
    is_hopper: bool
    sms: int
    # Clusters of each size from 1 up that fit at once, with one and with two blocks per SM. It
    # depends on how the chip's SMs are grouped.
    resident_clusters: tuple[tuple[int, ...], tuple[int, ...]]
    # Whether six bfloat16 products are quicker than one FMA, as they are not on consumer cards.
    fast_tensor_cores: bool = True
    # What an SM's tensor cores do in a clock, as a share of an H100's.
    tensor_core_rate: float = 1
    sm_shared_bytes: int = 228 * 1024
    capability: tuple[int, int] = (9, 0)
