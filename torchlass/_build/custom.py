"""Compiles a user's Epilogue from the same templates as the built-in kernels, and caches it."""

import ctypes
import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .._spec.families import CUSTOM_GRADIENT_TILINGS, CUSTOM_PREFIX, FAMILIES
from .._spec.family import OPERAND, OUTPUT, Paths, Reduction
from . import codegen, finishers
from .cache import MissingToolkit, cached_library, compile_library, digest
from .toolkit import NVCC_FLAGS, target_flags

# The binding adds this to an Epilogue's family, for the backward of its named inputs.
GRADIENT_SUFFIX = "_gradient"


class Definition(NamedTuple):
    code: str
    # With respect to x, or pairs of a name and the derivative with respect to it.
    derivative: str | tuple[tuple[str, str], ...] | None
    scalars: tuple[str, ...]
    row_vectors: tuple[str, ...]
    column_vectors: tuple[str, ...]
    tensors: tuple[str, ...]

    def names(self) -> list[str]:
        return [*self.scalars, *self.row_vectors, *self.column_vectors, *self.tensors]

    def derivatives(self) -> dict[str, str]:
        if isinstance(self.derivative, str):
            return {"x": self.derivative}
        return dict(self.derivative or ())

    def bodies(self) -> dict[str, str]:
        """By the names under which a compile error quotes them."""
        return {"code": self.code} | {
            _part(name): body for name, body in self.derivatives().items()
        }


def _part(name: str) -> str:
    return "derivative" if name == "x" else f"derivative_{name}"


# By family: its functor's source, and what that came from.
_functors: dict[str, tuple[str, Definition]] = {}


def _functor_source(family: str, d: Definition, results: list[str]) -> str:
    """In `results`, `ALL` stands for the user's arguments, and `first` is the first source."""
    parameters = ", ".join(f"[[maybe_unused]] const float {name}" for name in ["x", *d.names()])
    functions = "".join(
        f"  static TORCHLASS_DEVICE float {part}_of({parameters}) {{\n"
        f'#line 1 "{part}"\n{body}\n  }}\n'
        for part, body in d.bodies().items()
    )
    vectors = [f"vector{i}" for i in range(len(d.row_vectors + d.column_vectors))]
    tensors = [f"tensor{i}" for i in range(len(d.tensors))]
    inputs = ", ".join(f"float {name}" for name in ["sum", "bias", *vectors, "first", *tensors])
    scalars = [f"scalars.user[{i}]" for i in range(len(d.scalars))]
    arguments = ", ".join(["sum + bias", *scalars, *vectors, *tensors])
    return f"""struct functor_{family} : Elementwise<functor_{family}> {{
{functions}#line 1 "generated"
  static TORCHLASS_DEVICE Values<{len(results)}> element(const Scalars& scalars, {inputs}) {{
    return {{{", ".join(result.replace("(ALL)", f"({arguments})") for result in results)}}};
  }}
}};"""


def register(d: Definition) -> list[str]:
    """Adds its families of kernels, which are built when first needed. Forward's comes first."""
    name = CUSTOM_PREFIX + digest(repr(tuple(d)).encode())
    derivatives = d.derivatives()
    # The bias and the residual take the first row vector and source.
    results = ["code_of(ALL) + first", *["derivative_of(ALL)"] * ("x" in derivatives)]
    forward = replace(
        FAMILIES["activation"],
        functor=f"functor_{name}",
        row_vectors=(OPERAND,) * (1 + len(d.row_vectors)),
        column_vectors=(OPERAND,) * len(d.column_vectors),
        sources=(OUTPUT,) * (1 + len(d.tensors)),
        outputs=(OUTPUT,) * len(results),
        segments_k=1,
        paths=Paths.SOURCES if d.tensors else Paths.VECTORS,
    )
    found = {name: (forward, results)}
    if derivatives.keys() - {"x"}:
        # It computes x again, and has the output's gradient in the residual's place.
        gradient = replace(
            forward,
            functor=f"functor_{name}{GRADIENT_SUFFIX}",
            tilings=CUSTOM_GRADIENT_TILINGS,
            outputs=forward.sources,
            reductions=(Reduction(of_rows=False),) * len(d.row_vectors)
            + (Reduction(of_rows=True),) * len(d.column_vectors),
            paths=Paths.ALL_SOURCES,
        )
        products = [
            f"first * {_part(input)}_of(ALL)" if input in derivatives else "0"
            for input in ("x", *d.tensors, *d.row_vectors, *d.column_vectors)
        ]
        found[name + GRADIENT_SUFFIX] = gradient, products
    for label, (family, values) in found.items():
        FAMILIES.setdefault(label, family)
        _functors[label] = _functor_source(label, d, values), d
    return list(found)


def _explain(definition: Definition, log: str) -> str:
    """The compiler's complaints about the user's own lines, or else its whole log."""
    found = re.findall(r"^(code|derivative\w*)\((\d+)\): error[^:]*: (.*)$", log, re.MULTILINE)
    complaints = []
    for part, number, message in dict.fromkeys(found):
        lines = definition.bodies()[part].splitlines() or [""]
        # A missing semicolon or return is reported just past the last line.
        line = min(int(number), len(lines))
        complaints.append(f"{part}, line {line}: {message}\n    {lines[line - 1].strip()}")
    return "\n".join(complaints) or log


def compile_family(family: str, target: str, dtype: str, functor: str) -> Path:
    """Makes its kernels for one target available, building them if no process has."""
    generator = finishers if target == finishers.TARGET else codegen
    kernels = generator.kernels(family, target, dtype)
    jobs = min(len(os.sched_getaffinity(0)), len(kernels))
    # 940 is a missing return, which would otherwise be only a warning.
    flags = [*NVCC_FLAGS, *target_flags(target), "--diag-error=940"]

    def build(folder: Path) -> Path:
        sources = [folder / f"kernels_{i}.cu" for i in range(jobs)]
        for i, source in enumerate(sources):
            source.write_text(
                generator.source_file(target, kernels[i::jobs], functor), encoding="utf-8"
            )
        return compile_library(folder.name, sources, folder, extra_cuda_cflags=flags)

    library = cached_library(([kernel.code for kernel in kernels], functor, flags), build)
    ctypes.CDLL(str(library))
    return library


@functools.cache
def load(family: str, target: str, dtype: str) -> Path:
    functor, definition = _functors[family]
    try:
        return compile_family(family, target, dtype, functor)
    except MissingToolkit as error:
        problem = f"an Epilogue is compiled on first use, and {error}"
    except RuntimeError as error:
        problem = f"the Epilogue does not compile:\n{_explain(definition, str(error))}"
    raise RuntimeError(f"torchlass: {problem}")
