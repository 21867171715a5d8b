"""The kernels that are built. The C++ tables, the binding and the planner all read this."""

from collections.abc import Iterable
from dataclasses import replace

from .dtypes import FLOATS, TFLOAT32
from .family import OPERAND, OUTPUT, Family, Paths, Reduction
from .float8_families import FLOAT8_FAMILIES
from .packed_families import PACKED_FAMILIES
from .tilings import ALL_MAJORS, DGRAD, FORWARD, WGRAD, HopperTiling, Majors, PortableTiling, Tiling


def _hopper(schedule: str, rows: int, *widths: int, swap: bool = False) -> list[Tiling]:
    return [HopperTiling(schedule, rows, cols, swap) for cols in widths]


def _deep(*widths: int) -> list[Tiling]:
    """For few rows when K may not be split. A step's barriers then set the pace, not its bytes."""
    return [HopperTiling("cooperative", 64, cols, swap=True, row_bytes=512) for cols in widths]


def _in_bfloat16(tilings: Iterable[Tiling]) -> tuple[Tiling, ...]:
    return tuple(replace(tiling, dtypes=("bfloat16",)) for tiling in tilings)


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
# TF32's short tiles need their stores hidden, and this takes only K-major operands to do it.
_TF32_PINGPONG = HopperTiling("pingpong", 128, 192, dtypes=(TFLOAT32,))
_DOT = PortableTiling("dot", (4, 8, 64), (1, 1, 16), 0, dtypes=FLOATS)
_PLAIN = (
    *_hopper("cooperative", 192, 96, 128, 192),
    *_hopper("cooperative", 128, 96, 224, 256),
    *_hopper("cooperative", 64, 64, 128, 192),
    *_hopper("pingpong", 128, 128, 160, 192),
    *_hopper("pingpong", 64, 128),
    *_hopper("streaming", 64, 16, 32, 64),
    *_hopper("cooperative", 192, 96, 144, 176, swap=True),
    *_hopper("cooperative", 128, 96, 112, 144, 160, 208, 224, 256, swap=True),
    *_hopper("cooperative", 64, 16, 96, 128, 160, swap=True),
    *_hopper("streaming", 64, 16, 32, 64, 80, swap=True),
    *_hopper("streaming", 128, 8, swap=True),
    *_deep(16, 32),
    *_in_bfloat16(_hopper("cooperative", 256, 112, 144, swap=True)),
    *_in_bfloat16(
        HopperTiling("cooperative", 64, c, s, row_bytes=256)
        for c, s in [(64, False), (128, False), (96, True), (32, True)]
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
# Only ping-pong can hide an epilogue that waits for its sources.
_GRADIENT = (*_hopper("pingpong", 128, 128, 192), *_hopper("cooperative", 64, 128))
_FUSED = (*_hopper("cooperative", 128, 256), *_GRADIENT)
# For an output as wide as the ranks of some adapters.
_NARROW = _hopper("streaming", 64, 64)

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
    # The input gradient of two layers that share their input.
    "pair": Family(
        "LinearCombination",
        (*_FUSED, _portable_large(DGRAD), *_FUSED_FLOAT),
        majors=(DGRAD,),
        row_vectors=(OPERAND,),
        sources=(OUTPUT,),
        outputs=(OUTPUT,),
        segments_k=2,
        has_float_output=True,
        paths=Paths.BARE,
    ),
    # Up to three layers that share their input, in one launch.
    "linears": Family(
        "LinearCombination",
        (
            *_FUSED,
            *_hopper("cooperative", 128, 160, swap=True),
            *_hopper("streaming", 64, 16, 64, swap=True),
        ),
        majors=(FORWARD, DGRAD),
        row_vectors=(OPERAND,),
        sources=(OUTPUT,),
        outputs=(OUTPUT,),
        segments_n=3,
        paths=Paths.BARE | Paths.VECTORS,
    ),
    # Their weights' gradients, where one alone has too few tiles.
    "weight_gradients": Family(
        "Biased",
        (*_hopper("cooperative", 128, 256), *_hopper("pingpong", 128, 128, 192), *_NARROW),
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
        (*_FUSED, *_hopper("streaming", 64, 16, swap=True), *_NARROW),
        majors=(FORWARD, DGRAD),
        row_vectors=(OPERAND,),
        sources=(OUTPUT,),
        outputs=(OUTPUT,),
        segments_k=4,
        paths=Paths.BARE | Paths.SOURCES,
    ),
    # Unlike the float32 outputs of "linear", its own go by TMA, as do its sources.
    "float_linear": Family(
        "LinearCombination",
        (*_hopper("pingpong", 128, 128, 192),),
        majors=ALL_MAJORS,
        row_vectors=(OPERAND,),
        sources=("float32",),
        outputs=("float32",),
        paths=Paths.BARE | Paths.SOURCES,
    ),
    "activation": Family(
        "BiasActivation",
        (
            *_FUSED,
            *_hopper("cooperative", 128, 96, 160, swap=True),
            *_hopper("streaming", 64, 16, 64, swap=True),
            *_deep(16),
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
        paths=Paths.VECTORS,
        cost=1.2,
    ),
    "activation_gradient": Family(
        "ActivationGradient",
        (*_GRADIENT, _portable_large(FORWARD, DGRAD), *_FUSED_FLOAT),
        majors=(FORWARD, DGRAD),
        sources=(OUTPUT,),
        outputs=(OUTPUT, OUTPUT),
        paths=Paths.ALL_SOURCES,
        cost=2.5,
    ),
    "gated": Family(
        "Gated",
        (
            *_FUSED,
            *_hopper("streaming", 128, 16, 32, 64, swap=True),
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
        paths=Paths.VECTORS,
        cost=1.2,
    ),
    "gated_gradient": Family(
        "GatedGradient",
        (*_GRADIENT, _portable_large(DGRAD), *_FUSED_FLOAT),
        majors=(DGRAD,),
        sources=(OUTPUT, OUTPUT),
        outputs=(OUTPUT, OUTPUT, OUTPUT),
        paths=Paths.ALL_SOURCES,
        cost=4,
    ),
    # The logits' exponentials, their sum, and the largest logit.
    "exponentials": Family(
        "Exponentials",
        (*_hopper("pingpong", 128, 192),),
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
        (*_hopper("pingpong", 128, 128),),
        header="exponentials",
        row_vectors=(OPERAND, "float32"),
        column_vectors=("float32", "int64_t"),
        reductions=tuple(Reduction(True, combine) for combine in ("Sum", "Max", "Sum")),
        leading="rows",
        cost=2.5,
    ),
}
_LARGE, _SMALL = _hopper("pingpong", 128, 192), _hopper("cooperative", 64, 128)
# The loss's backward, for the tokens that count.
_LEADING = replace(FAMILIES["linear"], sums_operand=False, paths=Paths.BARE | Paths.SOURCES)
FAMILIES |= {
    "leading_rows": replace(
        _LEADING, tilings=_in_bfloat16(_FUSED[:1]), majors=(DGRAD,), leading="rows", paths=Paths(0)
    ),
    "leading_depth": replace(
        _LEADING,
        tilings=_in_bfloat16([*_FUSED[:1], *_LARGE]),
        majors=(WGRAD,),
        has_float_output=False,
        leading="depth",
    ),
    "leading_depth_float": replace(
        FAMILIES["float_linear"], tilings=_in_bfloat16(_LARGE), majors=(WGRAD,), leading="depth"
    ),
}
# These have a low-rank adapter as a second segment along K.
FAMILIES |= {
    f"adapted_{name}": replace(
        FAMILIES[name],
        tilings=tuple(tilings),
        majors=(majors,),
        segments_k=2,
        has_float_output=False,
    )
    for name, majors, tilings in [
        ("linears", FORWARD, [*_FUSED[:1], *_LARGE, *_hopper("streaming", 64, 16, swap=True)]),
        ("float_linear", FORWARD, [*_LARGE, *_SMALL]),
        ("activation", FORWARD, [*_LARGE, *_SMALL]),
        ("gated", FORWARD, [*_FUSED[:1], *_LARGE, *_hopper("streaming", 128, 16, swap=True)]),
        ("activation_gradient", DGRAD, _LARGE),
        ("gated_gradient", DGRAD, _LARGE),
    ]
}
_GROUPED = Family(
    "Biased",
    (*_FUSED, *_hopper("streaming", 64, 16, 64, swap=True)),
    header="experts",
    majors=(FORWARD, DGRAD),
    row_vectors=(OPERAND,),
    outputs=(OUTPUT,),
    ragged="rows",
    paths=Paths.BARE | Paths.VECTORS,
)
_GROUPED_DEPTH = replace(
    _GROUPED, tilings=_FUSED, majors=(WGRAD,), ragged="depth", paths=Paths.BARE
)
_MEDIUM = tuple(_hopper("pingpong", 128, 128))
FAMILIES |= {
    "grouped": _GROUPED,
    "grouped_float": replace(_GROUPED, tilings=(*_MEDIUM, *_SMALL), outputs=("float32",)),
    "grouped_depth": _GROUPED_DEPTH,
    "grouped_depth_float": replace(_GROUPED_DEPTH, tilings=_MEDIUM, outputs=("float32",)),
    "grouped_gated_biased": replace(FAMILIES["gated"], tilings=_MEDIUM, ragged="rows"),
    "grouped_gated": replace(
        FAMILIES["gated"],
        functor="UnbiasedGated",
        header="experts",
        row_vectors=(),
        paths=Paths.BARE,
        tilings=(*_FUSED[:1], *_LARGE, *_SMALL),
        ragged="rows",
    ),
    # Its last result is the gradient of the row's routing weight.
    "grouped_gated_gradient": replace(
        FAMILIES["gated_gradient"],
        functor="RoutedGradient",
        tilings=(*_MEDIUM, *_SMALL),
        header="experts",
        column_vectors=("float32",),
        reductions=(Reduction(of_rows=True),),
        ragged="rows",
    ),
}
# These read an expert's rows from the tokens', by index.
FAMILIES |= {
    f"gathered_{name}": replace(FAMILIES[f"grouped_{name}"], tilings=tuple(tilings), gathers=True)
    for name, tilings in [
        ("gated", [*_LARGE, *_SMALL, *_hopper("streaming", 128, 16, 64, swap=True)]),
        ("gated_biased", [*_MEDIUM, *_hopper("streaming", 128, 16, swap=True)]),
    ]
}
FAMILIES |= FLOAT8_FAMILIES | PACKED_FAMILIES
BUILT_IN = tuple(FAMILIES)

# A user's Epilogue joins FAMILIES under this plus a digest of its code.
CUSTOM_PREFIX = "custom_"
# Its named inputs' gradients take many registers, so they get no large tile.
CUSTOM_GRADIENT_TILINGS = (
    *_hopper("pingpong", 128, 128),
    *_hopper("cooperative", 64, 128),
    *_hopper("streaming", 64, 16, swap=True),
    _portable_large(FORWARD, DGRAD),
    _portable_small(FORWARD),
    *_floats(128, 128),
    *_floats(128, 16, swap=True),
    *_PORTABLE_FLOAT,
)
