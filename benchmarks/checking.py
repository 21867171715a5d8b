"""No result is timed before it is checked."""

import torch
from torch import Tensor


def check_product(actual: Tensor, a: Tensor, b: Tensor) -> None:
    """Every element is within one rounding, plus fp32's accumulation error, of float64's."""
    # TF32 also rounds both operands.
    tf32 = a.dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest"
    a, b = a.double(), b.double()
    exact = a @ b
    limits = torch.finfo(actual.dtype)
    allowed = limits.eps / 2 * exact.abs().clamp_(min=limits.smallest_normal)
    allowed += (32 * 2**-23 + tf32 * 2**-10) * (a.abs_() @ b.abs_())
    if not ((actual - exact).abs_() <= allowed).all():
        raise AssertionError("torchlass gave a wrong result, so it was not timed")
