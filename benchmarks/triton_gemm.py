"""A GEMM in Triton, held to mma.sync: the portable kernels' peer."""

import os
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# Triton reads this when it compiles. Without it, a Hopper GPU gets wgmma.
os.environ["DISABLE_MMA_V3"] = "1"


class TritonTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


TRITON_TILES = (
    TritonTile(128, 256, 64, 8, 3),
    TritonTile(256, 128, 64, 8, 3),
    TritonTile(128, 128, 64, 4, 3),
    TritonTile(128, 128, 32, 4, 4),
    TritonTile(64, 128, 64, 4, 4),
    TritonTile(64, 64, 128, 4, 3),
    TritonTile(16, 64, 128, 4, 5),
)


@triton.jit
def _kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    # Tiles go in bands of eight rows, to share L2.
    per_band = 8 * tl.cdiv(n, TILE_N)
    first, in_band = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, TILE_M) - first, 8)
    rows = (first + in_band % height) * TILE_M + tl.arange(0, TILE_M)
    cols = in_band // height * TILE_N + tl.arange(0, TILE_N)
    # Rows past an edge wrap round, so that no load needs a mask.
    a = x + (rows % m * k)[:, None] + tl.arange(0, TILE_K)[None, :]
    b = weight + (cols % n * k)[None, :] + tl.arange(0, TILE_K)[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in range(k // TILE_K):
        sums = tl.dot(tl.load(a), tl.load(b), sums)
        a += TILE_K
        b += TILE_K
    is_inside = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(out + (rows * n)[:, None] + cols[None, :], sums.to(out.dtype.element_ty), is_inside)


def triton_linear(x: Tensor, weight: Tensor, tile: TritonTile) -> Tensor:
    """For contiguous operands whose depth is a whole number of tiles."""
    (m, k), n = x.shape, weight.size(0)
    assert x.is_contiguous() and weight.is_contiguous() and k % tile.k == 0
    out, grid = x.new_empty(m, n), (triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n),)
    built = _kernel[grid](
        x, weight, out, m, n, k, *tile[:3], num_warps=tile.warps, num_stages=tile.stages
    )
    assert "wgmma" not in built.asm["ptx"]
    return out
