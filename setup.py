"""Builds two libraries: the kernels, which know nothing of torch, and the thin torch binding."""

import os
import sys
import types
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# The build is imported without running the package's __init__, which would load the libraries.
sys.modules["torchlass"] = package = types.ModuleType("torchlass")
package.__path__ = [str(Path(__file__).parent / "torchlass")]
from torchlass._build.graph import build_libraries  # noqa: E402
from torchlass._build.toolkit import BINDING_NAME, find_toolkit, requested_architectures  # noqa: E402


class BuildWithSources(build_py):
    """A user's Epilogue, and a binding for another torch, are compiled from the sources."""

    def run(self) -> None:
        super().run()
        self.copy_tree("csrc", os.path.join(self.build_lib, "torchlass", "csrc"))


class BuildLibraries(build_ext):
    def build_extensions(self) -> None:
        architectures = requested_architectures()
        if not architectures:
            sys.exit(
                "torchlass: TORCH_CUDA_ARCH_LIST must name a compute capability of 8.0 or later"
            )
        libraries = build_libraries(toolkit, architectures, Path(self.build_temp))
        for extension, library in zip(self.extensions, libraries, strict=True):
            destination = self.get_ext_fullpath(extension.name)
            self.mkpath(os.path.dirname(destination))
            self.copy_file(str(library), destination)


if torch.version.cuda and (toolkit := find_toolkit()):
    setup(
        ext_modules=[Extension(f"torchlass.{name}", []) for name in ("_kernels", BINDING_NAME)],
        cmdclass={"build_ext": BuildLibraries, "build_py": BuildWithSources},
    )
else:
    missing = "no CUDA toolkit (nvcc) was found" if torch.version.cuda else "torch has no CUDA"
    print(f"torchlass: {missing}, so no kernels are built", file=sys.stderr)
    setup(cmdclass={"build_py": BuildWithSources})
