"""What `python -m torchlass info` prints."""

import collections
import importlib.metadata
import platform

import torch

from .._build.toolkit import can_run, find_toolkit
from .._plan.device import describe_device
from .._plan.to_torch import has_quicker_gemm
from .._runtime.native import architectures, binding, unavailable_reason


def _version() -> str:
    installed = importlib.metadata.distributions(name="torchlass")
    return next((distribution.version for distribution in installed), "not installed")


def _kernels() -> str:
    if unavailable_reason:
        return f"unavailable: {unavailable_reason}"
    counts = collections.Counter(name.split("_")[0] for name in binding.kernel_names())
    built = f"{counts['hopper']} Hopper and {counts['portable']} portable"
    missing = "" if counts["hopper"] else "; the build left out 9.0 (TORCH_CUDA_ARCH_LIST)"
    return f"{built}, for {', '.join(architectures)}{missing}"


def _gpu(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    capability = properties.major, properties.minor
    if unavailable_reason:
        runs = "runs torch's ops"
    elif not can_run(architectures, capability):
        cause = "it is older than 8.0" if capability < (8, 0) else "this build has no code for it"
        runs = f"runs torch's ops, since {cause}"
    else:
        device = describe_device(index)
        runs = f"runs the {'Hopper' if device.is_hopper else 'portable'} kernels"
        runs += ", and torch's GEMM where arithmetic is the limit" * has_quicker_gemm(device)
    return (
        f"{properties.name}, compute capability {properties.major}.{properties.minor}, "
        f"{properties.multi_processor_count} SMs: {runs}"
    )


def describe_installation() -> str:
    gpus = {f"GPU {index}": _gpu(index) for index in range(torch.cuda.device_count())}
    facts = {
        "torchlass": _version(),
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda or 'absent'}",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "toolkit": find_toolkit() or "no nvcc was found, so an Epilogue cannot be compiled",
        "kernels": _kernels(),
        **(gpus or {"GPU": "torch finds none, so every call runs torch's ops"}),
    }
    return "\n".join(f"{name:10} {value}" for name, value in facts.items())
