"""Compiles a user's Epilogue from the same templates as the built-in kernels, and caches it."""

import ctypes
import functools
import hashlib
import os
import re
import sysconfig
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import torch
import torch._appdirs
from filelock import FileLock

from ._codegen import (
    NVCC_FLAGS,
    TARGET_FLAGS,
    find_toolkit,
    get_include,
    kernel_structs,
    source_file,
)
from ._menu import CUSTOM_PREFIX, FAMILIES, custom_family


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
# The build changes cpp_extension's globals.
_build_lock = threading.Lock()


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:20]


def register(definition: Definition) -> str:
    """Makes it a family of kernels, which are built when first needed. Returns its name."""
    family = CUSTOM_PREFIX + _digest(repr(tuple(definition)).encode())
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


def _compile(family: str, sources: list[str], flags: list[str], library: Path) -> None:
    toolkit = find_toolkit()
    if toolkit is None:
        raise RuntimeError(
            "torchlass: an Epilogue is compiled on first use, which needs a CUDA toolkit, "
            "but no nvcc was found; "
            "put it on PATH or set CUDA_HOME"
        )
    from torch.utils import cpp_extension  # Slow to import.

    # A private folder, so that a build that was killed leaves no lock or half-written library.
    with _build_lock, tempfile.TemporaryDirectory(dir=library.parent) as folder:
        paths = [Path(folder, f"kernels_{i}.cu") for i in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            path.write_text(source, encoding="utf-8")
        cpp_extension.CUDA_HOME = str(toolkit)
        # pip puts ninja beside the interpreter, which is not on PATH unless a venv is active.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        try:
            built = cpp_extension.load(
                Path(folder).name,
                list(map(str, paths)),
                extra_cuda_cflags=flags,
                extra_include_paths=[get_include()],
                build_directory=folder,
                is_python_module=False,
            )
        except RuntimeError as error:
            raise RuntimeError(
                "torchlass: the Epilogue does not compile:\n"
                f"{_explain(_definitions[family], str(error))}"
            ) from None
        Path(built).replace(library)


@functools.cache
def load(family: str, kernel: str, dtype: str) -> Path:
    """Makes the family's Hopper or portable kernels available, building them if no process has."""
    structs = list(kernel_structs(family, FAMILIES[family], kernel, dtype).items())
    functor, jobs = _functor_source(family), min(len(os.sched_getaffinity(0)), len(structs))
    # 940 is a missing return, which would otherwise be only a warning.
    flags = [*NVCC_FLAGS, *TARGET_FLAGS[kernel], "--diag-error=940"]
    headers = [path.read_bytes() for path in sorted(Path(get_include()).rglob("*.h"))]
    key = _digest(repr((structs, functor, flags, torch.__version__)).encode(), *headers)

    root = os.environ.get("TORCH_EXTENSIONS_DIR") or torch._appdirs.user_cache_dir(
        "torch_extensions"
    )
    library = Path(root, "torchlass", f"{key}.so")
    library.parent.mkdir(parents=True, exist_ok=True)
    if not library.exists():
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                sources = [
                    source_file(kernel, dict(structs[i::jobs]), functor) for i in range(jobs)
                ]
                _compile(family, sources, flags, library)
    ctypes.CDLL(str(library))
    return library
