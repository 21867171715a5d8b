"""The kernels into which an RMSNorm is folded. They serve large problems only."""

from dataclasses import replace

from .family import OPERAND, OUTPUT, Family, Paths, Reduction
from .tilings import DGRAD, HopperTiling


def _pingpong(cols: int, swap: bool = False) -> tuple[HopperTiling]:
    """float16 is left out, since its rows could overflow before they are divided."""
    return (HopperTiling("pingpong", 128, cols, swap, ("bfloat16",)),)


_WEIGHTING = Family(
    "Weighting",
    _pingpong(128),
    header="folded_norm",
    row_vectors=(OPERAND,),
    sources=(OUTPUT,),
    outputs=(OUTPUT, OUTPUT),
    reductions=(Reduction(of_rows=True),),
    paths=Paths.SOURCES,
)
_WEIGHTING_GRADIENT = Family(
    "WeightingGradient",
    # Swapped, a thread holds many rows of a column, so the weight's gradient takes few shuffles.
    _pingpong(128, swap=True),
    header="folded_norm",
    majors=(DGRAD,),
    row_vectors=(OPERAND,),
    column_vectors=("float32",),
    sources=(OUTPUT, OUTPUT),
    outputs=(OUTPUT,),
    reductions=(Reduction(of_rows=False),),
    segments_k=2,
    paths=Paths.ALL_SOURCES,
    cost=1.2,
)
FOLDING_FAMILIES = {
    "weighting": _WEIGHTING,
    "weighting_float": replace(
        _WEIGHTING, row_vectors=("float32",), sources=("float32",), outputs=("float32", OUTPUT)
    ),
    "normed_gated": Family(
        "NormedGated",
        _pingpong(192),
        header="folded_norm",
        column_vectors=("float32",),
        outputs=(OUTPUT, OUTPUT, OUTPUT),
        stacked=2,
        paths=Paths.VECTORS,
        cost=1.2,
    ),
    "normed_gated_gradient": Family(
        "NormedGatedGradient",
        _pingpong(192),
        header="folded_norm",
        majors=(DGRAD,),
        column_vectors=("float32",),
        sources=(OUTPUT, OUTPUT),
        outputs=(OUTPUT, OUTPUT, OUTPUT),
        reductions=(Reduction(of_rows=True),),
        paths=Paths.ALL_SOURCES,
        cost=4,
    ),
    "weighting_gradient": _WEIGHTING_GRADIENT,
    "weighting_gradient_float": replace(
        _WEIGHTING_GRADIENT,
        functor="RoundingWeightingGradient",
        row_vectors=("float32",),
        sources=("float32", "float32"),
        outputs=("float32", OUTPUT),
    ),
}
