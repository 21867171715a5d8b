"""Where the compiler and the sources are, and how to compile them. setup.py uses this too."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

# The last is as torch is built. Some of its classes have other members without it.
CXX_FLAGS = ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-DNDEBUG"]
NVCC_FLAGS = [
    "-std=c++20",
    "-O1",  # for the host code alone, which only fills in a launch's parameters
    "-Xptxas=-v",
    "-Xfatbin=-compress-all",
    "-Xcompiler=-fvisibility=hidden",
]
# A binding works only with the torch that it was built for, so no other will try to load it.
BINDING_NAME = "_C_" + re.sub(r"\W", "_", torch.__version__)

# Compute capabilities with machine code, such as "86". "PTX" serves all others from 8.0 on.
DEFAULT_ARCHITECTURES = ("80", "90", "PTX")
# The first with cudaGetDriverEntryPointByVersion.
OLDEST_TOOLKIT = 12, 5


def find_toolkit() -> Path | None:
    """The CUDA toolkit's root. nvcc is asked, since the one on PATH may be a wrapper script."""
    if home := os.environ.get("CUDA_HOME"):
        return Path(home) if Path(home, "bin", "nvcc").exists() else None
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        return None
    dry_run = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=True
    )
    return Path(re.findall(r"^#\$ TOP=(.*)$", dry_run.stderr, re.MULTILINE)[0]).resolve()


def check_version(toolkit: Path) -> None:
    """Otherwise an old one fails minutes later, deep in a header."""
    output = subprocess.run(
        [toolkit / "bin" / "nvcc", "--version"], capture_output=True, text=True, check=True
    )
    version = tuple(map(int, re.findall(r"release (\d+)\.(\d+)", output.stdout)[0]))
    if version < OLDEST_TOOLKIT:
        needed, found = (".".join(map(str, numbers)) for numbers in (OLDEST_TOOLKIT, version))
        raise RuntimeError(
            f"torchlass needs CUDA {needed} or later, but the toolkit in {toolkit} is {found}. "
            "Set CUDA_HOME to a newer one."
        )


def source_root() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "csrc"
    return installed if installed.is_dir() else package.parent / "csrc"


def get_include() -> str:
    """The folder of torchlass's C++ templates, for use in other extensions."""
    return str(source_root() / "include")


def joined_source(pattern: str) -> str:
    """These sources as one file, since their headers take longer to compile than they do."""
    paths = sorted(path.relative_to(source_root()) for path in source_root().glob(pattern))
    return "".join(f'#include "../{path.as_posix()}"\n' for path in paths)


def _known_architectures() -> list[str]:
    """Those for which the toolkit can write machine code."""
    if (toolkit := find_toolkit()) is None:
        return []
    listed = subprocess.run(
        [toolkit / "bin" / "nvcc", "--list-gpu-code"], capture_output=True, text=True, check=True
    )
    return re.findall(r"sm_(\d+)", listed.stdout)


def _present_architectures() -> tuple[str, ...]:
    """A GPU that is newer than the toolkit gets PTX, which its driver compiles on first use."""
    present = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    names = {f"{major}{minor}" for major, minor in present if major >= 8}
    newer = {name for name in names if int(name) > 90 and name not in _known_architectures()}
    return tuple(sorted({"PTX" if name in newer else name for name in names}))


def requested_architectures() -> tuple[str, ...]:
    """Those of TORCH_CUDA_ARCH_LIST that have the tensor-core instructions that torchlass needs."""
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return _present_architectures() or DEFAULT_ARCHITECTURES
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    targets = re.findall(r"code=(sm|compute)_(\d+)", " ".join(_get_cuda_arch_flags()))
    wanted = (number if kind == "sm" else "PTX" for kind, number in targets)
    return tuple(sorted({name for name in wanted if name == "PTX" or int(name) >= 80}))


def can_run(architectures: tuple[str, ...], capability: tuple[int, int]) -> bool:
    major, minor = capability
    compatible = {"PTX", *(f"{major}{earlier}" for earlier in range(minor + 1))}
    return major >= 8 and not compatible.isdisjoint(architectures)


def target_flags(target: str, architectures: tuple[str, ...] = DEFAULT_ARCHITECTURES) -> list[str]:
    if target == "hopper":
        return ["-gencode=arch=compute_90a,code=sm_90a"]
    # From 9.0 on the other kernels start early, and must hold the instruction that makes them wait.
    flags = []
    for name in architectures:
        if name == "PTX":
            # Machine code for 8.0 serves every GPU before 9.0.
            levels = (90,) if "80" in architectures else (80, 90)
            flags += [f"-gencode=arch=compute_{level},code=compute_{level}" for level in levels]
        else:
            flags.append(f"-gencode=arch=compute_{80 if int(name) < 90 else 90},code=sm_{name}")
    return flags
