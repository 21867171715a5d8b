"""Builds two libraries: the kernels, which know nothing of torch, and the thin torch binding."""

import os
import sys
import types
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_py import build_py

# The menu is imported without running the package's __init__, which would load the libraries.
sys.modules["torchlass"] = package = types.ModuleType("torchlass")
package.__path__ = [str(Path(__file__).parent / "torchlass")]
from torchlass import _codegen, _menu, _toolkit  # noqa: E402

INCLUDE_DIRS = [str(Path("csrc/include").resolve())]
DEBUG_FLAGS = ["-DTORCHLASS_DEBUG"] if os.environ.get("TORCHLASS_DEBUG") == "1" else []
KERNELS_PER_FILE = 12


def sources_in(folder: str, suffix: str) -> list[str]:
    return sorted(map(str, Path(folder).glob(f"*{suffix}")))


def generate_sources(kernel: str) -> list[str]:
    by_name = {}
    for dtype in _menu.DTYPES:
        for name, family in _menu.FAMILIES.items():
            by_name |= _codegen.kernel_structs(name, family, kernel, dtype)
    structs = list(by_name.items())
    paths = []
    for first in range(0, len(structs), KERNELS_PER_FILE):
        path = Path("build", "generated", f"{kernel}_{first}.cu")
        text = _codegen.source_file(kernel, dict(structs[first : first + KERNELS_PER_FILE]))
        # An untouched file is not compiled again.
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        paths.append(str(path))
    return paths


class BuildWithSources(build_py):
    """A user's Epilogue, and a binding for another torch, are compiled from the sources."""

    def run(self) -> None:
        super().run()
        self.copy_tree("csrc", os.path.join(self.build_lib, "torchlass", "csrc"))


def native_build(toolkit: Path) -> dict[str, object]:
    os.environ["CUDA_HOME"] = str(toolkit)  # cpp_extension reads it at import
    from torch.utils import cpp_extension

    # For a shorter build: huge pages for the compilers, and no spare job to compete for the cache.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    os.environ.setdefault("MAX_JOBS", str(len(os.sched_getaffinity(0))))

    architectures = _toolkit.requested_architectures()
    if not architectures:
        sys.exit("torchlass: TORCH_CUDA_ARCH_LIST must name a compute capability of 8.0 or later")
    kernels = Extension(
        "torchlass._kernels",
        sources=sources_in("csrc/runtime", ".cpp"),
        include_dirs=[*INCLUDE_DIRS, str(toolkit / "include")],
        library_dirs=[str(toolkit / "lib64"), str(toolkit / "lib")],
        libraries=["cudart"],
        define_macros=[("TORCHLASS_ARCHITECTURES", ",".join(architectures))],
        extra_compile_args=list(_toolkit.CXX_FLAGS),
    )
    binding = cpp_extension.CUDAExtension(
        f"torchlass.{_toolkit.BINDING_NAME}",
        sources=sources_in("csrc/torch", ".cpp"),
        include_dirs=INCLUDE_DIRS,
        extra_compile_args=list(_toolkit.CXX_FLAGS),
    )

    class Build(cpp_extension.BuildExtension):
        def build_extension(self, extension: Extension) -> None:
            if extension is kernels:
                # An extension has one set of flags, but each kernel has its own architectures.
                objects = self.compile_cuda("runtime", sources_in("csrc/runtime", ".cu"))
                for kernel in ["hopper", "portable"] if "90" in architectures else ["portable"]:
                    objects += self.compile_cuda(kernel, generate_sources(kernel))
                extension.extra_objects = objects
            super().build_extension(extension)

        def compile_cuda(self, target: str, sources: list[str]) -> list[str]:
            flags = [
                *_toolkit.NVCC_FLAGS,
                *_toolkit.target_flags(target, architectures),
                *DEBUG_FLAGS,
            ]
            return self.compiler.compile(
                sources,
                output_dir=os.path.join(self.build_temp, target),
                include_dirs=INCLUDE_DIRS,
                extra_postargs={"cxx": [], "nvcc": flags},
            )

    return {
        "ext_modules": [kernels, binding],
        "cmdclass": {"build_ext": Build, "build_py": BuildWithSources},
    }


if torch.version.cuda and (toolkit := _toolkit.find_toolkit()):
    setup(**native_build(toolkit))
else:
    missing = "no CUDA toolkit (nvcc) was found" if torch.version.cuda else "torch has no CUDA"
    print(f"torchlass: {missing}, so no kernels are built", file=sys.stderr)
    setup(cmdclass={"build_py": BuildWithSources})
