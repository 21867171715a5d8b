"""The kernels whose rows, or whose K, come in groups."""

from dataclasses import replace

from .dense_families import DENSE_FAMILIES
from .family import OPERAND, OUTPUT, Family, Paths, Reduction
from .menus import FEW_GATED, FEW_ROWS, GENERAL_LARGE, MEDIUM, SMALL, SOME_GATED, SOME_ROWS, WIDE
from .tilings import (
    DGRAD,
    FORWARD,
    WGRAD,
    in_bfloat16,
)

_GROUPED = Family(
    "Biased",
    (*GENERAL_LARGE, *SMALL, *FEW_ROWS, *in_bfloat16(*MEDIUM, *WIDE, *SOME_ROWS)),
    header="experts",
    majors=(FORWARD, DGRAD),
    row_vectors=(OPERAND,),
    outputs=(OUTPUT,),
    ragged="rows",
    paths=Paths.BARE | Paths.VECTORS,
)
_GROUPED_DEPTH = replace(
    _GROUPED,
    tilings=(*GENERAL_LARGE, *in_bfloat16(*SMALL, *MEDIUM, *WIDE)),
    majors=(WGRAD,),
    ragged="depth",
    paths=Paths.BARE,
)
_MEDIUM_OR_SMALL = (*MEDIUM, *in_bfloat16(*SMALL))
# A second segment along K is a low-rank adapter.
GROUPED_FAMILIES = {
    "grouped": replace(_GROUPED, segments_k=2),
    "grouped_float": replace(_GROUPED, tilings=_MEDIUM_OR_SMALL, outputs=("float32",)),
    # Its source is the gradient so far.
    "grouped_depth": replace(
        _GROUPED_DEPTH,
        functor="LinearCombination",
        sources=(OUTPUT,),
        paths=Paths.BARE | Paths.SOURCES,
    ),
    "grouped_depth_float": replace(_GROUPED_DEPTH, tilings=tuple(MEDIUM), outputs=("float32",)),
    "grouped_gated": replace(
        DENSE_FAMILIES["gated"],
        functor="UnbiasedGated",
        header="experts",
        row_vectors=(),
        paths=Paths.BARE,
        tilings=(*GENERAL_LARGE, *in_bfloat16(*WIDE, *SMALL)),
        ragged="rows",
    ),
    # Its last result is the gradient of the row's routing weight.
    "grouped_gated_gradient": replace(
        DENSE_FAMILIES["gated_gradient"],
        functor="RoutedGradient",
        tilings=_MEDIUM_OR_SMALL,
        header="experts",
        column_vectors=("float32",),
        reductions=(Reduction(of_rows=True),),
        ragged="rows",
    ),
}
# It reads an expert's rows from the tokens', by index.
GROUPED_FAMILIES["gathered_gated"] = replace(
    GROUPED_FAMILIES["grouped_gated"],
    tilings=(*GENERAL_LARGE, *FEW_GATED, *in_bfloat16(*SMALL, *SOME_GATED)),
    segments_k=1,
    gathers=True,
)
