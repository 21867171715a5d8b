"""The kernels of the fused loss."""

from dataclasses import replace

from .dense_families import DENSE_FAMILIES
from .family import OPERAND, OUTPUT, Family, Paths, Reduction
from .menus import GENERAL_LARGE, MEDIUM, WIDE
from .tilings import (
    DGRAD,
    WGRAD,
    in_bfloat16,
)

LOSS_FAMILIES = {
    # The logits' exponentials, their sum, and the largest logit.
    "exponentials": Family(
        "Exponentials",
        GENERAL_LARGE,
        header="exponentials",
        row_vectors=(OPERAND,),
        column_vectors=("float32", "int64_t"),
        outputs=(OUTPUT,),
        reductions=(Reduction(of_rows=True), Reduction(of_rows=True, combine="Max")),
        leading="rows",
        paths=Paths.VECTORS,
        cost=1.2,
    ),
    # That sum and maximum, and the sum of the logits that label smoothing needs.
    "smoothed_exponentials": Family(
        "SmoothedExponentials",
        tuple(MEDIUM),
        header="exponentials",
        row_vectors=(OPERAND, "float32"),
        column_vectors=("float32", "int64_t"),
        reductions=tuple(Reduction(True, combine) for combine in ("Sum", "Max", "Sum")),
        leading="rows",
        cost=2.5,
    ),
}
# The loss's backward, for the tokens that count.
_LEADING = replace(DENSE_FAMILIES["linear"], sums_operand=False, paths=Paths.BARE | Paths.SOURCES)
LOSS_FAMILIES |= {
    "leading_rows": replace(
        _LEADING,
        tilings=in_bfloat16(*WIDE, *GENERAL_LARGE),
        majors=(DGRAD,),
        leading="rows",
        paths=Paths(0),
    ),
    "leading_depth": replace(
        _LEADING,
        tilings=in_bfloat16(*WIDE, *GENERAL_LARGE),
        majors=(WGRAD,),
        has_float_output=False,
        leading="depth",
    ),
    "leading_depth_float": replace(
        DENSE_FAMILIES["float_linear"],
        tilings=in_bfloat16(*GENERAL_LARGE),
        majors=(WGRAD,),
        segments_k=1,
        leading="depth",
    ),
}
