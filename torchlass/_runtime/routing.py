"""Decides whether a call runs on torchlass's kernels or goes to torch."""

import functools
import math
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, strided
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._build.toolkit import can_run
from .._spec.problem import Problem
from . import flags, record
from .internals import (
    FakeTensor,
    FunctionalTensor,
    are_transforms_active,
    count_transforms,
    innermost_saving_hooks,
    is_tracing,
)
from .native import architectures, unavailable_reason
from .recomputation import transforms_as_in_forward

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor})
KERNEL_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})
_TUNED_CAPABILITY = (9, 0)
_TRANSFORMED = "torch.func or forward-mode AD is active"
_has_kernels: dict[int, bool] = {}
_warns_of_untuned_gpus = False


@functools.cache
def _warn_untuned(capability: tuple[int, int]) -> None:
    major, minor = capability
    warnings.warn(
        f"torchlass is tuned for compute capability 9.0 (H100), but this GPU has {major}.{minor}. "
        "The converted model may be no faster, or slower; torchlass.revert(model) restores it.",
        stacklevel=2,
    )


def _device_is_supported(index: int) -> bool:
    supported = _has_kernels.get(index)
    if supported is None:
        # Without a GPU the tensor is fake, and its trace is meant for one that has kernels.
        if not torch.cuda.is_available():
            return True
        capability = torch.cuda.get_device_capability(index)
        supported = _has_kernels[index] = can_run(architectures, capability)
        if _warns_of_untuned_gpus and capability != _TUNED_CAPABILITY:
            _warn_untuned(capability)
    return supported


def warn_of_untuned_gpus(in_use: Iterable[int]) -> None:
    """Warns now for the GPUs in use. Others warn at their first call, so as not to start CUDA."""
    global _warns_of_untuned_gpus
    _warns_of_untuned_gpus = True
    _has_kernels.clear()
    for index in in_use:
        _device_is_supported(index)


# This is torch.compiler.assume_constant_result, whose import of dynamo would take a second.
_device_is_supported._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _missing_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """Tests replace this, to send CPU tensors to the host reference."""
    if device.type != "cuda":
        return f"the input is on the {device.type} device"
    if dtype not in KERNEL_DTYPES:
        return f"{dtype} has no kernel"
    if not _device_is_supported(device.index or 0):
        return "the GPU is older than compute capability 8.0, or the build left it out"
    return None


def exports_to_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()


exports_to_onnx._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_plain(tensor: object) -> bool:
    return type(tensor) in PLAIN_TYPES


def fallback_reason(input: Tensor, *others: Tensor | None) -> str | None:
    """Why torch must run this call, if it must. The binding checks that the tensors agree."""
    if unavailable_reason:
        return unavailable_reason
    for tensor in (input, *others):
        if tensor is None:
            continue
        # A collective's result waits, and becomes a plain tensor, inside any operator.
        if type(tensor) not in PLAIN_TYPES and type(tensor).__name__ != "AsyncCollectiveTensor":
            return f"{type(tensor).__name__} is not a plain tensor"
        if tensor.layout is not strided or tensor.is_nested:
            return "sparse and nested tensors have no kernel"
    is_usual = input.is_cuda and input.dtype in KERNEL_DTYPES
    if not (is_usual and _device_is_supported(input.get_device())) and (
        reason := _missing_kernel(input.device, input.dtype)
    ):
        return reason
    is_compiling = is_dynamo_compiling()
    if (is_compiling or type(input) is not Tensor or is_tracing()) and exports_to_onnx():
        return "ONNX has no operator of torchlass"
    if not is_compiling and innermost_saving_hooks(True) is not None:
        levels = transforms_as_in_forward((count_transforms(), forward_ad._current_level))
        return None if levels == (0, -1) else _TRANSFORMED
    return _TRANSFORMED if are_transforms_active() or forward_ad._current_level >= 0 else None


def kernel_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """`fallback_reason` for any plain tensors of this kind, as things are now."""
    if unavailable_reason:
        return unavailable_reason
    is_usual = device.type == "cuda" and dtype in KERNEL_DTYPES
    if not (is_usual and _device_is_supported(device.index or 0)) and (
        reason := _missing_kernel(device, dtype)
    ):
        return reason
    return _TRANSFORMED if are_transforms_active() or forward_ad._current_level >= 0 else None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"torchlass is running on torch's own ops: {reason}", stacklevel=4)


def _refuse_if_strict(reason: str) -> None:
    if flags.current.strict:
        raise RuntimeError(f"torchlass: strict=True forbids going to torch's op, but {reason}")


def announce_torch_gemm(fields: tuple[Any, ...], reason: str) -> None:
    """The binding calls this before each GEMM whose plan is torch's."""
    _refuse_if_strict(reason)
    if record.active:
        p = Problem(*fields)
        record.note(record.Call(batch=p.batch, m=p.m, n=p.n, k=p.k, dtype=p.dtype, fallback=reason))


def announce_fallback(
    reason: str, input: Tensor, other: Tensor, *, is_weight: bool = False
) -> None:
    """Raises, warns or records, as the user asked. `other` is `[n, k]` if it is a weight."""
    _refuse_if_strict(reason)
    if torch.compiler.is_compiling():
        return
    if unavailable_reason:
        _warn_once(unavailable_reason)
    if record.active and isinstance(input, Tensor) and input.dim() > 0:
        k = input.size(-1)
        n = other.size(0 if is_weight else -1) if other.dim() > 1 else 1
        batch = math.prod(other.shape[:-2])
        m = input.size(-2) if other.dim() > 2 and input.dim() > 1 else input.numel() // max(k, 1)
        dtype = str(input.dtype).removeprefix("torch.")
        record.note(record.Call(batch=batch, m=m, n=n, k=k, dtype=dtype, fallback=reason))
