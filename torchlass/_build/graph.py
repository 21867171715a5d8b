"""The install's one ninja graph: both libraries, from generated sources to the links."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from . import codegen, finishers
from .toolkit import (
    BINDING_NAME,
    CXX_FLAGS,
    NVCC_FLAGS,
    check_version,
    get_include,
    joined_source,
    source_root,
    target_flags,
)

# ptxas's report stays in a log beside each object, unless the compiler fails.
_RULES = """
rule compile
  command = $compiler $flags -MD -MF $out.d -c $in -o $out > $out.log 2>&1 || (cat $out.log; false)
  description = compiling $label
  depfile = $out.d
  deps = gcc
rule link
  command = $compiler -shared $in $flags -o $out
  description = linking $label
"""


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _words(words: Iterable[object]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def _write(path: Path, text: str) -> Path:
    """An untouched file is not compiled again."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def build_libraries(
    toolkit: Path, architectures: tuple[str, ...], folder: Path
) -> tuple[Path, Path]:
    """Returns the kernels, which know nothing of torch, and the binding."""
    check_version(toolkit)
    os.environ["CUDA_HOME"] = str(toolkit)  # cpp_extension reads it at import
    from torch.utils import cpp_extension

    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    cxx = shlex.split(cpp_extension.get_cxx_compiler())
    nvcc = shlex.split(os.environ.get("PYTORCH_NVCC", "")) or [str(toolkit / "bin" / "nvcc")]
    edges = [_RULES]

    def edge(rule: str, output: str, inputs: list[Path], tool: list[str], flags: list[str]) -> Path:
        edges.append(
            f"build {_path(Path(output))}: {rule} {' '.join(map(_path, inputs))}\n"
            f"  compiler = {_words(tool)}\n  flags = {_words(flags)}\n  label = {Path(output).stem}"
        )
        return Path(output)

    def compile(source: Path, target: str = "runtime", *more: str) -> Path:
        flags = [f"-I{get_include()}", *more]
        if source.suffix == ".cu":
            flags += [*NVCC_FLAGS, *target_flags(target, architectures), "-Xcompiler=-fPIC"]
            flags += ["-DTORCHLASS_DEBUG"] * (os.environ.get("TORCHLASS_DEBUG") == "1")
            flags += [f"-ccbin={os.environ['CC']}"] if "CC" in os.environ else []
        else:
            flags += [*CXX_FLAGS, "-fPIC", f"-I{toolkit / 'include'}"]
        return edge(
            "compile", f"{source.stem}.o", [source], nvcc if source.suffix == ".cu" else cxx, flags
        )

    described = cpp_extension.CUDAExtension(BINDING_NAME, [])
    includes = [*described.include_dirs, sysconfig.get_path("include")]
    binding = compile(
        _write(folder / "binding.cpp", joined_source("torch/*.cpp")),
        "runtime",
        f"-DTORCH_EXTENSION_NAME={BINDING_NAME}",
        *(f"-isystem{path}" for path in includes),
    )
    built_for = f"-DTORCHLASS_ARCHITECTURES={','.join(architectures)}"
    runtime = source_root() / "runtime"
    objects = [compile(source, "runtime", built_for) for source in sorted(runtime.glob("*.cpp"))]
    objects.append(compile(_write(folder / "runtime.cu", joined_source("runtime/*.cu"))))
    for target in ["hopper"] * ("90" in architectures) + [
        "portable",
        finishers.TARGET,
        "reference",
    ]:
        suffix = ".cpp" if target == "reference" else ".cu"
        generator = finishers if target == finishers.TARGET else codegen
        for stem, text in generator.source_files(target):
            objects.append(compile(_write(folder / f"{stem}{suffix}", text), target))

    search = [f"-L{path}" for path in (*described.library_dirs, toolkit / "lib64", toolkit / "lib")]
    linked = (
        edge("link", "kernels.so", objects, cxx, [*search, "-lcudart"]),
        edge(
            "link",
            "binding.so",
            [binding],
            cxx,
            [*search, *(f"-l{name}" for name in described.libraries)],
        ),
    )
    _write(folder / "build.ninja", "\n".join(edges) + "\n")
    # Huge pages for the compilers, and no spare job to compete for the cache.
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    ninja = shutil.which("ninja") or Path(sysconfig.get_path("scripts"), "ninja")
    subprocess.run([ninja, "-j", jobs], cwd=folder, env=environment, check=True)
    return folder / linked[0], folder / linked[1]
