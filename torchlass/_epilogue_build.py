"""Compiles a user's Epilogue from the same templates as the built-in kernels, and caches it."""

import ctypes
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from ._build_cache import MissingToolkit, cached_library, compile_library, digest
from ._codegen import kernel_structs, source_file
from ._menu import CUSTOM_PREFIX, FAMILIES, custom_family
from ._toolkit import NVCC_FLAGS, target_flags


class Definition(NamedTuple):
    code: str
    derivative: str | None
    scalars: tuple[str, ...]
    row_vectors: tuple[str, ...]
    column_vectors: tuple[str, ...]
    tensors: tuple[str, ...]

    def names(self) -> list[str]:
        return [*self.scalars, *self.row_vectors, *self.column_vectors, *self.tensors]


_definitions: dict[str, Definition] = {}


def register(definition: Definition) -> str:
    """Makes it a family of kernels, which are built when first needed. Returns its name."""
    family = CUSTOM_PREFIX + digest(repr(tuple(definition)).encode())
    _definitions[family] = definition
    buffers = max(1 + len(definition.tensors), 1 + (definition.derivative is not None))
    FAMILIES.setdefault(family, custom_family(f"functor_{family}", buffers))
    return family


def _functor_source(family: str) -> str:
    d = _definitions[family]
    parameters = ", ".join(f"[[maybe_unused]] const float {name}" for name in ["x", *d.names()])
    # The bias and the residual take the first row vector and source.
    arguments = [
        "x",
        *(f"params.user[{i}]" for i in range(len(d.scalars))),
        *(f"in.row_vector[{1 + i}]" for i in range(len(d.row_vectors))),
        *(f"in.column_vector[{i}]" for i in range(len(d.column_vectors))),
        *(f"in.source[{1 + i}]" for i in range(len(d.tensors))),
    ]
    bodies = {"code": d.code} | ({} if d.derivative is None else {"derivative": d.derivative})
    functions = "".join(
        f"  static TORCHLASS_DEVICE float {part}_of({parameters}) {{\n"
        f'#line 1 "{part}"\n{body}\n  }}\n'
        for part, body in bodies.items()
    )
    value, *derivative = (f"{part}_of({', '.join(arguments)})" for part in bodies)
    counts = (
        f"1, {1 + len(d.row_vectors)}, {len(d.column_vectors)}, {1 + len(d.tensors)}, {len(bodies)}"
    )
    return f"""struct functor_{family} : epilogue::Arity<{counts}> {{
{functions}#line 1 "generated"
  template <class Body>
  static TORCHLASS_DEVICE void specialise(const Params& params, Body body) {{
    body([&](const Inputs& in) -> Outputs {{
      const float x = in.accumulator[0] + in.row_vector[0];
      return {{{", ".join([f"{value} + in.source[0]", *derivative])}}};
    }});
  }}
}};"""


def _explain(definition: Definition, log: str) -> str:
    """The compiler's complaints about the user's own lines, or else its whole log."""
    found = re.findall(r"^(code|derivative)\((\d+)\): error[^:]*: (.*)$", log, re.MULTILINE)
    complaints = []
    for part, number, message in dict.fromkeys(found):
        lines = getattr(definition, part).splitlines() or [""]
        # A missing semicolon or return is reported just past the last line.
        line = min(int(number), len(lines))
        complaints.append(f"{part}, line {line}: {message}\n    {lines[line - 1].strip()}")
    return "\n".join(complaints) or log


@functools.cache
def load(family: str, kernel: str, dtype: str) -> Path:
    """Makes the family's Hopper or portable kernels available, building them if no process has."""
    structs = list(kernel_structs(family, FAMILIES[family], kernel, dtype).items())
    functor, jobs = _functor_source(family), min(len(os.sched_getaffinity(0)), len(structs))
    # 940 is a missing return, which would otherwise be only a warning.
    flags = [*NVCC_FLAGS, *target_flags(kernel), "--diag-error=940"]

    def build(folder: Path) -> Path:
        sources = [folder / f"kernels_{i}.cu" for i in range(jobs)]
        for i, source in enumerate(sources):
            text = source_file(kernel, dict(structs[i::jobs]), functor)
            source.write_text(text, encoding="utf-8")
        try:
            return compile_library(folder.name, sources, folder, extra_cuda_cflags=flags)
        except MissingToolkit as error:
            problem = f"an Epilogue is compiled on first use, and {error}"
        except RuntimeError as error:
            problem = (
                f"the Epilogue does not compile:\n{_explain(_definitions[family], str(error))}"
            )
        raise RuntimeError(f"torchlass: {problem}")

    library = cached_library((structs, functor, flags), build)
    ctypes.CDLL(str(library))
    return library
