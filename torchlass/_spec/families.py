"""The kernels that are built. The C++ tables, the binding and the planner all read this."""

from dataclasses import replace

from .dtypes import FLOAT32, FLOATS, TFLOAT32
from .family import OPERAND, OUTPUT, Family, Paths, Reduction
from .float8_families import FLOAT8_FAMILIES
from .packed_families import PACKED_FAMILIES
from .tilings import (
    ALL_MAJORS,
    DGRAD,
    FORWARD,
    WGRAD,
    HopperTiling,
    Majors,
    PortableTiling,
    Tiling,
    in_bfloat16,
)


def _hopper(schedule: str, rows: int, *widths: int, swap: bool = False) -> list[Tiling]:
    return [HopperTiling(schedule, rows, cols, swap) for cols in widths]


def _prefill(rows: int, *widths: int) -> list[Tiling]:
    """For some hundreds of tokens. They leave out the loops and sums of a weight's gradient."""
    return [
        HopperTiling("cooperative", rows, cols, swap=True, majors=(FORWARD, DGRAD))
        for cols in widths
    ]


def _deep(*widths: int) -> list[Tiling]:
    """For few rows when K may not be split. A step's barriers then set the pace, not its bytes."""
    return [HopperTiling("cooperative", 64, cols, swap=True, row_bytes=512) for cols in widths]


def _floats(rows: int, *widths: int, swap: bool = False) -> list[Tiling]:
    """Pieces need two sets of accumulators, so only TF32 has the widest tile."""
    return [
        HopperTiling("cooperative", rows, cols, swap, FLOATS if cols <= 192 else (TFLOAT32,))
        for cols in widths
    ]


def _fma(tile: tuple[int, int, int], warps: tuple[int, int, int], stages: int) -> PortableTiling:
    return PortableTiling("fma", tile, warps, stages, dtypes=FLOATS)


def _portable_large(*majors: Majors) -> PortableTiling:
    return PortableTiling("multistage", (128, 128, 32), (2, 2, 1), 4, majors)


def _portable_small(*majors: Majors) -> PortableTiling:
    return PortableTiling("multistage", (32, 32, 128), (1, 1, 4), 4, majors)


_PORTABLE_FLOAT = (
    PortableTiling("gather", (128, 128, 32), (2, 4, 1), 3, dtypes=FLOATS),
    _fma((128, 128, 32), (2, 4, 1), 3),
    _fma((32, 32, 128), (2, 1, 4), 3),
)
_FUSED_FLOAT = (*_floats(128, 128, 256), *_floats(128, 16, 128, swap=True), *_PORTABLE_FLOAT)
# Backward seldom has few rows.
_FLOAT_GRADIENT = (
    HopperTiling("cooperative", 128, 128, dtypes=(FLOAT32,)),
    *_floats(128, 256),
    *_floats(128, 128, swap=True),
    *_PORTABLE_FLOAT,
)
# TF32's short tiles need their stores hidden, and this takes only K-major operands to do it.
_TF32_PINGPONG = HopperTiling("pingpong", 128, 192, dtypes=(TFLOAT32,))
_DOT = PortableTiling("dot", (4, 8, 64), (1, 1, 16), 0, dtypes=FLOATS)
_PLAIN = (
    *_hopper("cooperative", 192, 96),
    *_hopper("cooperative", 128, 96, 256),
    *_hopper("cooperative", 64, 64),
    *_hopper("pingpong", 128, 128, 192),
    *_hopper("pingpong", 64, 128),
    *_hopper("streaming", 64, 16, 64),
    *_hopper("streaming", 64, 32, swap=True),
    *_prefill(128, 160),
    *_prefill(64, 96),
    *_deep(16),
    *in_bfloat16(
        *_hopper("cooperative", 192, 128, 192),
        *_hopper("cooperative", 128, 224),
        *_hopper("cooperative", 64, 128, 192),
        *_hopper("pingpong", 128, 160),
        *_hopper("streaming", 64, 32),
        *_hopper("streaming", 64, 16, 64, swap=True),
        *_prefill(256, 112),
        *_prefill(192, 144),
        *_prefill(128, 96, 112, 208, 224),
        *_prefill(64, 128, 160),
        *_deep(32),
        # Twice the depth halves the producer's steps, which set the pace of tiles this small.
        HopperTiling("cooperative", 64, 32, swap=True, row_bytes=256),
        HopperTiling("cooperative", 64, 64, row_bytes=256),
    ),
    _portable_large(*ALL_MAJORS),
    _portable_small(FORWARD, DGRAD),
    PortableTiling("gather", (64, 64, 32), (2, 2, 1), 2),
    PortableTiling("gather", (64, 64, 64), (4, 2, 1), 2),
    PortableTiling("thin", (8, 16, 256), (1, 1, 8), 0, (FORWARD,)),
    *_FUSED_FLOAT,
    *_floats(128, 96, 192),
    *_floats(128, 32, 64, 192, swap=True),
    *_floats(64, 64),
    _TF32_PINGPONG,
    PortableTiling("gather", (64, 32, 32), (4, 1, 1), 3, dtypes=(TFLOAT32,)),
    PortableTiling("gather", (64, 64, 16), (2, 2, 1), 4, dtypes=(TFLOAT32,)),
    _DOT,
    _fma((64, 64, 32), (4, 2, 1), 3),
    _fma((128, 64, 32), (4, 2, 1), 3),
    _fma((128, 32, 32), (4, 1, 1), 3),
    _fma((32, 64, 32), (2, 2, 1), 3),
    _fma((16, 16, 128), (1, 1, 8), 4),
)
_LARGE, _SMALL = _hopper("pingpong", 128, 192), _hopper("cooperative", 64, 128)
_MEDIUM, _WIDE = _hopper("pingpong", 128, 128), _hopper("cooperative", 128, 256)
# Only ping-pong can hide an epilogue that waits for its sources.
_GRADIENT = (*_LARGE, *_MEDIUM, *_SMALL)
_FUSED = (*_GRADIENT, *in_bfloat16(*_WIDE))
_FEW_ROWS = _hopper("streaming", 64, 16, swap=True)
_SOME_ROWS = _hopper("streaming", 64, 64, swap=True)
_FEW_GATED, _SOME_GATED = (_hopper("streaming", 128, cols, swap=True) for cols in (16, 64))
# For an output as wide as the ranks of some adapters.
_NARROW = _hopper("streaming", 64, 64)

# A second segment along K is a low-rank adapter.
FAMILIES = {
    "linear": Family(
        "LinearCombination",
        _PLAIN,
        majors=ALL_MAJORS,
        row_vectors=(OPERAND,),
        sources=(OUTPUT,),
        outputs=(OUTPUT,),
        has_float_output=True,
        sums_operand=True,
        paths=Paths.BARE | Paths.VECTORS | Paths.SOURCES,
    ),
    # Up to three layers that share their input, in one launch.
    "linears": Family(
        "LinearCombination",
        (*_FUSED, *_FEW_ROWS, *_SOME_ROWS, *in_bfloat16(*_prefill(128, 160))),
        majors=(FORWARD, DGRAD),
        row_vectors=(OPERAND,),
        sources=(OUTPUT,),
        outputs=(OUTPUT,),
        segments_k=2,
        segments_n=3,
        paths=Paths.BARE | Paths.VECTORS,
    ),
    # Their weights' gradients, where one alone has too few tiles.
    "weight_gradients": Family(
        "Biased",
        (*_LARGE, *_NARROW, *in_bfloat16(*_MEDIUM, *_WIDE)),
        header="experts",
        majors=(WGRAD,),
        row_vectors=(OPERAND,),
        outputs=(OUTPUT,),
        segments_m=3,
        has_float_output=True,
        paths=Paths.BARE,
    ),
    # Their input's gradient, with that of their adapters. Also one adapted layer, either way.
    "products": Family(
        "LinearCombination",
        (*_FUSED, *_NARROW, *in_bfloat16(*_FEW_ROWS), _portable_large(DGRAD), *_FLOAT_GRADIENT),
        majors=(FORWARD, DGRAD),
        row_vectors=(OPERAND,),
        sources=(OUTPUT,),
        outputs=(OUTPUT,),
        has_float_output=True,
        segments_k=4,
        general_segments_k=2,
        paths=Paths.BARE | Paths.SOURCES,
    ),
    # Unlike the float32 outputs of "linear", its own go by TMA, as do its sources.
    "float_linear": Family(
        "LinearCombination",
        _GRADIENT,
        majors=ALL_MAJORS,
        row_vectors=(OPERAND,),
        sources=("float32",),
        outputs=("float32",),
        segments_k=2,
        paths=Paths.BARE | Paths.SOURCES,
    ),
    "activation": Family(
        "BiasActivation",
        (
            *_FUSED,
            *_FEW_ROWS,
            *_SOME_ROWS,
            *in_bfloat16(*_prefill(128, 96, 160), *_deep(16)),
            _portable_large(FORWARD, DGRAD),
            _portable_small(FORWARD),
            *_FUSED_FLOAT,
            _TF32_PINGPONG,
            _DOT,
        ),
        majors=(FORWARD, DGRAD),
        row_vectors=(OPERAND,),
        sources=(OUTPUT,),
        outputs=(OUTPUT, OUTPUT),
        has_float_output=True,
        segments_k=2,
        paths=Paths.VECTORS,
        cost=1.2,
    ),
    "activation_gradient": Family(
        "ActivationGradient",
        (*_GRADIENT, _portable_large(FORWARD, DGRAD), *_FLOAT_GRADIENT),
        majors=(FORWARD, DGRAD),
        sources=(OUTPUT,),
        outputs=(OUTPUT, OUTPUT),
        segments_k=2,
        paths=Paths.ALL_SOURCES,
        cost=2.5,
    ),
    "gated": Family(
        "Gated",
        (
            *_GRADIENT,
            *_FEW_GATED,
            *in_bfloat16(*_hopper("streaming", 128, 32, swap=True), *_SOME_GATED),
            _portable_large(FORWARD),
            _portable_small(FORWARD),
            *_floats(128, 128, 256),
            *_floats(256, 16, 64, swap=True),
            *_PORTABLE_FLOAT,
            _DOT,
        ),
        row_vectors=(OPERAND, OPERAND),
        outputs=(OUTPUT, OUTPUT, OUTPUT),
        stacked=2,
        segments_k=2,
        paths=Paths.VECTORS,
        cost=1.2,
    ),
    "gated_gradient": Family(
        "GatedGradient",
        (*_GRADIENT, _portable_large(DGRAD), *_FLOAT_GRADIENT),
        majors=(DGRAD,),
        sources=(OUTPUT, OUTPUT),
        outputs=(OUTPUT, OUTPUT, OUTPUT),
        segments_k=2,
        paths=Paths.ALL_SOURCES,
        cost=4,
    ),
    # The logits' exponentials, their sum, and the largest logit.
    "exponentials": Family(
        "Exponentials",
        tuple(_LARGE),
        header="exponentials",
        row_vectors=(OPERAND,),
        column_vectors=("float32", "int64_t"),
        outputs=(OUTPUT,),
        reductions=(Reduction(of_rows=True), Reduction(of_rows=True, combine="Max")),
        leading="rows",
        paths=Paths.VECTORS,
        cost=1.2,
    ),
    # Those two, and the sum of the logits that label smoothing needs.
    "smoothed_exponentials": Family(
        "SmoothedExponentials",
        tuple(_MEDIUM),
        header="exponentials",
        row_vectors=(OPERAND, "float32"),
        column_vectors=("float32", "int64_t"),
        reductions=tuple(Reduction(True, combine) for combine in ("Sum", "Max", "Sum")),
        leading="rows",
        cost=2.5,
    ),
}
# The loss's backward, for the tokens that count.
_LEADING = replace(FAMILIES["linear"], sums_operand=False, paths=Paths.BARE | Paths.SOURCES)
FAMILIES |= {
    "leading_rows": replace(
        _LEADING, tilings=in_bfloat16(*_WIDE), majors=(DGRAD,), leading="rows", paths=Paths(0)
    ),
    "leading_depth": replace(
        _LEADING,
        tilings=in_bfloat16(*_WIDE, *_LARGE),
        majors=(WGRAD,),
        has_float_output=False,
        leading="depth",
    ),
    "leading_depth_float": replace(
        FAMILIES["float_linear"],
        tilings=in_bfloat16(*_LARGE),
        majors=(WGRAD,),
        segments_k=1,
        leading="depth",
    ),
}
_GROUPED = Family(
    "Biased",
    (*_LARGE, *_SMALL, *_FEW_ROWS, *in_bfloat16(*_MEDIUM, *_WIDE, *_SOME_ROWS)),
    header="experts",
    majors=(FORWARD, DGRAD),
    row_vectors=(OPERAND,),
    outputs=(OUTPUT,),
    ragged="rows",
    paths=Paths.BARE | Paths.VECTORS,
)
_GROUPED_DEPTH = replace(
    _GROUPED,
    tilings=(*_LARGE, *in_bfloat16(*_SMALL, *_MEDIUM, *_WIDE)),
    majors=(WGRAD,),
    ragged="depth",
    paths=Paths.BARE,
)
_MEDIUM_OR_SMALL = (*_MEDIUM, *in_bfloat16(*_SMALL))
FAMILIES |= {
    "grouped": _GROUPED,
    "grouped_float": replace(_GROUPED, tilings=_MEDIUM_OR_SMALL, outputs=("float32",)),
    # Its source is the gradient so far.
    "grouped_depth": replace(
        _GROUPED_DEPTH,
        functor="LinearCombination",
        sources=(OUTPUT,),
        paths=Paths.BARE | Paths.SOURCES,
    ),
    "grouped_depth_float": replace(_GROUPED_DEPTH, tilings=tuple(_MEDIUM), outputs=("float32",)),
    "grouped_gated": replace(
        FAMILIES["gated"],
        functor="UnbiasedGated",
        header="experts",
        row_vectors=(),
        paths=Paths.BARE,
        tilings=(*_LARGE, *in_bfloat16(*_WIDE, *_SMALL)),
        segments_k=1,
        ragged="rows",
    ),
    # Its last result is the gradient of the row's routing weight.
    "grouped_gated_gradient": replace(
        FAMILIES["gated_gradient"],
        functor="RoutedGradient",
        tilings=_MEDIUM_OR_SMALL,
        header="experts",
        column_vectors=("float32",),
        reductions=(Reduction(of_rows=True),),
        segments_k=1,
        ragged="rows",
    ),
}
# It reads an expert's rows from the tokens', by index.
FAMILIES["gathered_gated"] = replace(
    FAMILIES["grouped_gated"],
    tilings=(*_LARGE, *_FEW_GATED, *in_bfloat16(*_SMALL, *_SOME_GATED)),
    gathers=True,
)
FAMILIES |= FLOAT8_FAMILIES | PACKED_FAMILIES
BUILT_IN = tuple(FAMILIES)

# A user's Epilogue joins FAMILIES under this plus a digest of its code.
CUSTOM_PREFIX = "custom_"
# Its named inputs' gradients take many registers, so they get no large tile.
CUSTOM_GRADIENT_TILINGS = (
    *_MEDIUM,
    *_SMALL,
    *_FEW_ROWS,
    _portable_large(FORWARD, DGRAD),
    _portable_small(FORWARD),
    *_floats(128, 128),
    *_floats(128, 16, swap=True),
    *_PORTABLE_FLOAT,
)
