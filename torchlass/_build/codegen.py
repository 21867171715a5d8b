"""Turns the spec into CUDA sources."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._spec.dtypes import DTYPES, FLOAT32, HALVES, torch_dtype_name
from .._spec.families import BUILT_IN, FAMILIES
from .._spec.family import Family, Paths, resolve
from .._spec.packed_families import can_slice
from .._spec.staging import staging, subtile_cols
from .._spec.tilings import (
    FORWARD,
    WGRAD,
    HopperTiling,
    Majors,
    PortableTiling,
    Tiling,
    is_built_per_major,
    kernel_dtype,
    kernel_name,
)

_HEADERS = {
    "hopper": [
        "gemm/hopper",
        "mainloop/from_shared",
        "mainloop/through_registers",
        "scheduler/side_by_side",
    ],
    "portable": ["gemm/portable", "scheduler/side_by_side"],
    "reference": ["reference/gemm"],
}
# Only the files that name these need them.
_HEADERS_BY_NAME = {
    "::Ragged": "scheduler/grouped",
    "Leading": "scheduler/leading",
    "::GatheredStream": "tile/gathered_stream",
    "::Float8": "mainloop/promoting",
    "::BlockScaled": "mainloop/block_scaled",
    "::Unpacking": "mainloop/unpacking",
    "::PackedMultistage": "mainloop/packed_multistage",
    "::SliceableSegments": "scheduler/sliceable_segments",
}
# By the output's type: steps whose FP8 sums lose less than its own rounding does.
_PROMOTION_STEPS = {"bfloat16": 4, "float16": 2, FLOAT32: 1}
# Each file costs seconds of headers, but a long one leaves other cores idle.
MIN_KERNELS_PER_FILE, MAX_KERNELS_PER_FILE = 16, 40


class Kernel(NamedTuple):
    name: str
    # Defines a struct of that name.
    code: str
    # The functor's.
    header: str


def _template(name: str, arguments: Iterable[object]) -> str:
    return f"{name}<{', '.join(map(str, arguments))}>"


def _op(family: Family, dtype: str, float_output: bool) -> str:
    kinds = {
        "RowVector": family.row_vectors,
        "ColumnVector": family.column_vectors,
        "Source": family.sources,
    }
    loads = [
        f"{kind}<{resolve(element, dtype, float_output)}>"
        for kind, elements in kinds.items()
        for element in elements
    ]
    stores = [resolve(element, dtype, float_output) for element in family.outputs]
    reductions = [
        f"{'Row' if of_rows else 'Column'}Reduction<{combine}>"
        for of_rows, combine in family.reductions
    ]
    lists = [_template("List", items) for items in (loads, stores, reductions)]
    return _template("epilogue::Op", [family.functor, *lists, family.stacked])


def _ops(family: Family, dtype: str) -> dict[str, object]:
    has_float_op = family.has_float_output and dtype in HALVES
    return {
        "Op": _op(family, dtype, False),
        "FloatOp": _op(family, dtype, True) if has_float_op else "void",
    }


def _struct(name: str, members: dict[str, object]) -> str:
    """A member whose name starts with k is a constant, and any other a type."""
    lines = [f"struct {name} {{"]
    for member, value in members.items():
        literal = str(value).lower() if isinstance(value, bool) else value
        declaration = "static constexpr auto" if member.startswith("k") else "using"
        lines.append(f"  {declaration} {member} = {literal};")
    return "\n".join([*lines, "};"])


def _hopper_majors(family: Family, tiling: HopperTiling, dtype: str, is_wgmmas_b: bool) -> str:
    is_b = is_wgmmas_b != tiling.swap
    k_majors = family.k_majors(is_b) & {majors[is_b] for majors in tiling.majors}
    if dtype not in HALVES:
        # Whatever wgmma cannot read is copied to K-major rows.
        takes_any = not is_wgmmas_b and tiling.is_through_registers(dtype)
        k_majors = k_majors | {True} if takes_any else {True}
    if is_wgmmas_b and tiling.cols % 16:
        k_majors = {True}
    return "Majors::" + ("kEither" if len(k_majors) == 2 else "kK" if True in k_majors else "kMN")


def _mainloop(config: str, family: Family, tiling: HopperTiling, dtype: str) -> str:
    if tiling.is_through_registers(dtype):
        return f"mainloop::{'Splitting' if dtype == FLOAT32 else 'ThroughRegisters'}<{config}>"
    if family.is_packed:
        return f"mainloop::Unpacking<{config}>"
    loaders = ["tile::GatherLoader" if family.gathers else "tile::TmaLoader", "tile::TmaLoader"]
    if (rows := family.scale_rows) is not None:
        loaders = [f"tile::Float8<{scale_rows}>::Loader" for scale_rows in (min(rows, 1), rows)]
    by = _template("mainloop::Loaders", loaders[:: -1 if tiling.swap else 1])
    if family.promotes and not rows:
        steps = _PROMOTION_STEPS[resolve(family.outputs[0], dtype)]
        return f"mainloop::Promoting<{config}, {by}, {steps}>"
    return f"mainloop::{'BlockScaled' if rows else 'FromShared'}<{config}, {by}>"


def _element(family: Family, dtype: str) -> str:
    return dtype if family.scale_rows is None else "e4m3"


def _scheduler(family: Family, tiling: Tiling) -> str:
    if family.ragged:
        return f"Ragged{family.ragged.title()}"
    if family.segments_n > 1:
        name = "SliceableSegments" if can_slice(family, tiling) else "SideBySide"
        return f"{name}<{family.segments_n}>"
    if family.segments_m > 1:
        return f"SideBySide<{family.segments_m}, true>"
    if family.leading == "rows" and not family.can_slice:
        return "UnslicedLeadingRows"
    if family.leading:
        return f"Leading{family.leading.title()}"
    return "StreamK" if family.streams_k(tiling) else "Dense"


def _window(family: Family, tiling: Tiling) -> str:
    return f"GroupWindow<{int(tiling.swap)}>" if family.ragged == "rows" else "WholeOutput"


def _hopper(name: str, family: Family, tiling: HopperTiling, dtype: str) -> str:
    is_half, is_pingpong = dtype in HALVES, tiling.schedule == "pingpong"
    majors = [_hopper_majors(family, tiling, dtype, is_b) for is_b in (False, True)]
    # float32's main loop dwarfs its epilogue, so only the commonest one is unrolled.
    paths = family.paths if is_half else Paths.VECTORS * family.sums_operand
    if family.is_linear and (tiling.swap or tiling.schedule == "streaming"):
        # With few rows a residual is small, and the loop will do for it.
        paths &= ~Paths.SOURCES
    if tiling.majors == (WGRAD,):
        paths = Paths.VECTORS | Paths.SOURCES
    has_spare_registers = family.is_linear and is_half and family.operand_bytes(dtype) == 2
    members = {
        "ElementA": "uint8_t" if family.is_packed else _element(family, dtype),
        "ElementB": "bfloat16" if dtype == FLOAT32 else _element(family, dtype),
        "kMajorsA": majors[0],
        "kMajorsB": majors[1],
        "Tile": _template("Shape", (tiling.rows, tiling.cols, tiling.depth)),
        "kSwap": tiling.swap,
        "kConsumers": tiling.consumers,
        "kPingPong": is_pingpong,
        "kBlocksPerSm": tiling.blocks_per_sm,
        "kMaxStages": staging(family, tiling, dtype, 0, 0).stages,
        "kSegmentsK": family.most_segments_k(tiling, dtype),
        "kStacked": family.stacked,
        "kSumsOperand": family.sums_operand and is_half and "Majors::kK" not in majors,
        **_ops(family, dtype),
        "Window": _window(family, tiling),
        "kSubtileCols": subtile_cols(family, tiling, dtype),
        "kTransport": "Transport::kTma" if tiling.is_lean else "Transport::kEither",
        "kPaths": f"{int(paths)}u",
        # Ping-pong hides its stores already, and a larger tile has no registers to spare.
        "kDefersStores": has_spare_registers
        and not is_pingpong
        and tiling.rows == 128
        and tiling.consumers == 2,
    }
    mainloop = _mainloop(f"{name}_config", family, tiling, dtype)
    epilogue = f"Persistent<{name}_config, {mainloop}::OutputMap>"
    policies = (mainloop, f"scheduler::{_scheduler(family, tiling)}", epilogue)
    kernel = f"struct {name} : {_template('gemm::Hopper', policies)} {{}};"
    return "\n".join([_struct(f"{name}_config", members), kernel])


def _portable(name: str, family: Family, tiling: PortableTiling, dtype: str, majors: Majors) -> str:
    members = {
        "ElementA": kernel_dtype(tiling, dtype),
        "ElementB": kernel_dtype(tiling, dtype),
        "Tile": _template("Shape", tiling.tile),
        "Warps": _template("Shape", tiling.warps),
        "kStages": tiling.stages,
        "kSegmentsK": family.most_segments_k(tiling, dtype),
        **_ops(family, dtype),
        "kSubtileCols": subtile_cols(family, tiling, dtype),
    }
    for member, k_major in zip(("kMajorA", "kMajorB"), majors, strict=True):
        members[member] = "Major::kK" if k_major else "Major::kMN"
    if dtype in HALVES:
        members["kAligned"] = tiling.schedule != "gather"
    else:
        members["kTensorCores"] = tiling.schedule == "gather"
    if not tiling.stages:
        return _struct(name, members)
    config = f"{name}_config"
    mainloop = f"mainloop::FloatMultistage<{config}>"
    if family.is_packed:
        members["ElementB"] = "uint8_t"
        if can_slice(family, tiling):
            members["FloatOp"] = _op(family, dtype, True)
        limits = tiling.most_stages, tiling.most_blocks, _window(family, tiling)
        mainloop = _template("mainloop::PackedMultistage", (config, *limits))
    elif dtype in HALVES:
        stream = "tile::GatheredStream" if family.gathers else "tile::AlignedStream"
        most_stages = max(tiling.stages, tiling.most_stages)
        mainloop = f"mainloop::Multistage<{config}, {most_stages}, {stream}>"
    epilogue = f"OneTile<{config}, {mainloop}::Map, {_window(family, tiling)}>"
    policies = (mainloop, f"scheduler::{_scheduler(family, tiling)}", epilogue)
    kernel = f"struct {name} : {_template('gemm::Portable', policies)} {{}};"
    return "\n".join([_struct(config, members), kernel])


def kernels(label: str, target: str, dtype: str) -> list[Kernel]:
    """A family's "hopper", "portable" or "reference" kernels."""
    family, found = FAMILIES[label], []
    if target == "reference":
        name = f"reference_{label}_{torch_dtype_name(dtype)}"
        members = {"Element": _element(family, torch_dtype_name(dtype)), **_ops(family, dtype)}
        return [Kernel(name, _struct(name, members), family.header)]
    for tiling in family.tilings:
        if tiling.kernel != target or dtype not in tiling.dtypes:
            continue
        for majors in tiling.majors if is_built_per_major(tiling) else [FORWARD]:
            name = kernel_name(label, tiling, dtype, majors)
            if isinstance(tiling, HopperTiling):
                code = _hopper(name, family, tiling, dtype)
            else:
                code = _portable(name, family, tiling, dtype, majors)
            found.append(Kernel(name, code, family.header))
    return found


def source_file(target: str, chosen: Sequence[Kernel], functor: str = "") -> str:
    """A source file that compiles and registers these kernels. `functor` defines a user's."""
    by_name = {kernel.name: kernel.code for kernel in chosen}
    factory = "reference::host" if target == "reference" else f"gemm::{target}"
    functors = dict.fromkeys(f"epilogue/{kernel.header}" for kernel in chosen)
    headers = [*functors, "launch/registry", *_HEADERS[target]]
    headers += [
        header
        for name, header in _HEADERS_BY_NAME.items()
        if any(name in code for code in by_name.values())
    ]
    lines = [
        "// Generated from torchlass/_spec/families.py.",
        *(f'#include "torchlass/{header}.h"' for header in headers),
        "namespace torchlass::menu {",
        "using namespace epilogue;",
        functor,
        *by_name.values(),
        "static const gemm::Kernel kernels[] = {",
        *(f'    {factory}_kernel<{name}>("{name}"),' for name in by_name),
        "};",
        "static const gemm::Registration registration(kernels);",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _divide(stem: str, group: list[Kernel], words: Sequence[str]) -> dict[str, list[Kernel]]:
    """While there are too many for a file, those with the next word in their name get their own."""
    if len(group) <= MAX_KERNELS_PER_FILE or not words:
        return {stem: group} if group else {}
    word, *others = words
    named = [kernel for kernel in group if f"_{word}" in kernel.name]
    rest = [kernel for kernel in group if kernel not in named]
    return _divide(f"{stem}_{word}", named, others) | _divide(stem, rest, others)


def source_files(target: str) -> Iterator[tuple[str, str]]:
    """The name and text of each. Families whose names begin alike share them, as do small ones."""
    groups: defaultdict[str, dict[str, Kernel]] = defaultdict(dict)
    for label in BUILT_IN:
        stem = target if target == "reference" else f"{target}_{label.partition('_')[0]}"
        for dtype in DTYPES:
            groups[stem] |= {kernel.name: kernel for kernel in kernels(label, target, dtype)}
    for stem in [stem for stem, group in groups.items() if len(group) < MIN_KERNELS_PER_FILE]:
        groups[f"{target}_others"] |= groups.pop(stem)
    words = [*HALVES, "swap"] if target == "hopper" else []
    for stem, group in groups.items():
        for name, chosen in _divide(stem, list(group.values()), words).items():
            yield name, source_file(target, chosen)
