"""Generates the passes that run a family's functor on sums that torch's GEMM has left."""

from collections.abc import Iterator, Sequence

from .._spec.dtypes import DTYPES, FLOAT32, torch_dtype_name
from .._spec.families import BUILT_IN, FAMILIES
from .._spec.family import Family
from .codegen import Kernel, _ops

TARGET = "finisher"


def has_finisher(family: Family, dtype: str) -> bool:
    """Whether torch can form its sums. For groups it has only bfloat16, in and out."""
    if family.has_scales or (family.ragged and (dtype != "bfloat16" or FLOAT32 in family.outputs)):
        return False
    return any(dtype in tiling.dtypes for tiling in family.tilings)


def kernels(label: str, target: str, dtype: str) -> list[Kernel]:
    """A family's finisher, as an entry of the registry. float32 and TF32 share one."""
    family, element = FAMILIES[label], torch_dtype_name(dtype)
    if not has_finisher(family, dtype):
        return []
    name, ops = f"{target}_{label}_{element}", _ops(family, element)
    arguments = f'"{name}", {str(family.is_linear).lower()}'
    code = f"pass::finisher<{ops['Op']}, {ops['FloatOp']}>({arguments})"
    return [Kernel(name, code, family.header)]


def source_file(target: str, chosen: Sequence[Kernel], functor: str = "") -> str:
    functors = dict.fromkeys(f"epilogue/{kernel.header}" for kernel in chosen)
    lines = [
        "// Generated from torchlass/_spec/families.py.",
        *(f'#include "torchlass/{header}.h"' for header in [*functors, f"pass/{target}"]),
        "namespace torchlass::menu {",
        "using namespace epilogue;",
        functor,
        "static const pass::Finisher finishers[] = {",
        *dict.fromkeys(f"    {kernel.code}," for kernel in chosen),
        "};",
        "static const pass::FinisherRegistration registration(finishers);",
        "}",
    ]
    return "\n".join(lines) + "\n"


def source_files(target: str) -> Iterator[tuple[str, str]]:
    """All in one, so that each Op is compiled once."""
    chosen = [
        each for name in BUILT_IN for dtype in DTYPES for each in kernels(name, target, dtype)
    ]
    yield target, source_file(target, chosen)
