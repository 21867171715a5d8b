"""Turns the menu into CUDA sources."""

from ._menu import (
    ALL_MAJORS,
    Family,
    HopperTiling,
    Majors,
    Tiling,
    is_built_per_major,
    kernel_dtype,
    kernel_name,
)


def _shape(*sizes: int) -> str:
    return f"Shape<{', '.join(map(str, sizes))}>"


def _config_struct(name: str, family: Family, tiling: Tiling, dtype: str, majors: Majors) -> str:
    types = {"Element": kernel_dtype(tiling, dtype), "OutputOp": family.functor}
    values: dict[str, object] = {"kProducts": family.products}
    if isinstance(tiling, HopperTiling):
        types["Tile"] = _shape(tiling.rows, tiling.cols, tiling.depth)
        values |= {
            "kStages": tiling.stages(family, dtype),
            "kConsumers": tiling.consumers,
            "kBlocksPerSm": tiling.blocks_per_sm,
            "kPingPong": tiling.schedule == "pingpong",
            "kSwap": tiling.swap,
        }
    else:
        types |= {"Tile": _shape(*tiling.tile), "Warps": _shape(*tiling.warps)}
        values["kStages"] = tiling.stages
        if not is_built_per_major(tiling):
            values["kTensorCores"] = tiling.schedule == "gather"
    if is_built_per_major(tiling):
        major_a, major_b = ("Major::kK" if k_major else "Major::kMN" for k_major in majors)
        values |= {"kMajorA": major_a, "kMajorB": major_b, "kAligned": tiling.schedule != "gather"}
    lines = [f"  using {alias} = {value};" for alias, value in types.items()]
    for constant, value in values.items():
        literal = str(value).lower() if isinstance(value, bool) else value
        lines.append(f"  static constexpr auto {constant} = {literal};")
    return "\n".join([f"struct {name} {{", *lines, "};"])


def kernel_structs(name: str, family: Family, kernel: str, dtype: str) -> dict[str, str]:
    """The config struct of each of a family's Hopper or portable kernels, by kernel name."""
    structs = {}
    for tiling in family.tilings:
        if tiling.kernel == kernel and dtype in tiling.dtypes:
            for majors in tiling.majors if is_built_per_major(tiling) else ALL_MAJORS[:1]:
                full_name = kernel_name(name, tiling, dtype, majors)
                structs[full_name] = _config_struct(full_name, family, tiling, dtype, majors)
    return structs


def source_file(kernel: str, structs: dict[str, str], functor: str = "") -> str:
    """A source file that compiles and registers these kernels. `functor` defines a user's."""
    entries = [f'    gemm::{kernel}_kernel<{name}>("{name}"),' for name in structs]
    lines = [
        "// Generated from torchlass/_menu.py.",
        '#include "torchlass/epilogue/functors.h"',
        '#include "torchlass/gemm/registry.h"',
        f'#include "torchlass/gemm/{kernel}.h"',
        "namespace torchlass::menu {",
        functor,
        *structs.values(),
        "static const gemm::Kernel kernels[] = {",
        *entries,
        "};",
        "static const gemm::Registration registration(kernels);",
        "}",
    ]
    return "\n".join(lines) + "\n"
