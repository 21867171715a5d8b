"""linear, matmul and addmm."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._plan import cost_model
from .._plan.device import describe_device
from .._runtime.activations import torch_activation
from .._runtime.flags import config_prefix
from .._runtime.native import binding, operators
from .._runtime.routing import announce_fallback, fallback_reason
from .._spec.config import Config
from .._spec.problem import Problem
from .._weights.blocks import has_fp8_kernels
from .._weights.format import Layer
from .._weights.fp8 import FP8
from .block.branch import branch_for
from .block.nodes import autocast_dtype, fit_each_other
from .epilogue import Epilogue


def _config_text(config: Config | None) -> str:
    if config is None:
        return config_prefix()
    if not isinstance(config, Config):
        raise TypeError(f"torchlass: config must be a torchlass.Config, got {config!r}")
    return config_prefix() + str(config)


def _run_in_torch(
    op: Callable[..., Tensor],
    tensors: tuple[Tensor | None, ...],
    out_dtype: torch.dtype | None,
    **options: Any,
) -> Tensor:
    input = tensors[-2] if op is torch.addmm else tensors[0]
    assert input is not None
    if out_dtype is None or (out_dtype == input.dtype and out_dtype != torch.float32):
        return op(*tensors, **options)
    if out_dtype != torch.float32:
        raise RuntimeError(
            f"torchlass: out_dtype must be float32 or the input's dtype {input.dtype}, got "
            f"{out_dtype}"
        )
    if input.dtype == torch.float64 or input.is_complex():
        raise RuntimeError(f"torchlass: out_dtype=float32 cannot hold a product in {input.dtype}")
    with torch.autocast(input.device.type, enabled=False):
        return op(*[None if tensor is None else tensor.float() for tensor in tensors], **options)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | Epilogue | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: Config | None = None,
    fp8: bool = False,
) -> Tensor:
    """`activation(input @ weight.T + bias) + residual`, in one kernel.

    Args:
        activation: "relu", "relu2", "gelu", "gelu_tanh", "quick_gelu", "silu" or an `Epilogue`.
        residual: Broadcasts to the output. If it is float32, so is the output.
        out_dtype: `torch.float32` returns the fp32 results of 16-bit inputs unrounded.
        config: Forces a kernel. Backward uses it too, wherever it can.
        fp8: Rounds the operands of forward's and backward's GEMMs to FP8, on an H100 or H200.
    """
    if reason := fallback_reason(input, weight, bias, residual):
        if isinstance(activation, Epilogue):
            raise RuntimeError(
                f"torchlass: an Epilogue runs only on torchlass's kernels, but {reason}"
            )
        if type(weight).__name__ == "DTensor":
            # Imported here because torch.distributed.tensor is slow to import.
            from .sharded import can_shard, sharded_linear

            if can_shard(input, weight, bias):
                return sharded_linear(
                    functools.partial(linear, fp8=fp8),
                    input,
                    weight,
                    bias,
                    activation,
                    residual,
                    out_dtype,
                    config,
                )
        announce_fallback(reason, input, weight, is_weight=True)
        result = _run_in_torch(torch.nn.functional.linear, (input, weight, bias), out_dtype)
        if activation is not None:
            result = torch_activation(activation)(result)
        if residual is not None:
            result = result + residual
        return result

    if fp8 and (config is not None or isinstance(activation, Epilogue)):
        raise ValueError("torchlass: fp8=True takes neither a config nor an Epilogue")
    if fp8 and out_dtype in (None, torch.float32, input.dtype):
        layer = Layer(weight, bias)
        # The 16-bit code takes empty or mismatched tensors, and raises any error.
        if fit_each_other(input, [layer]) and has_fp8_kernels(input):
            return _fp8_linear(input, layer, activation, residual, out_dtype)
    text = _config_text(config)
    if activation is None and residual is None:
        plain: Tensor = operators().linear(input, weight, bias, out_dtype, text)
        return plain
    extras = _fused_arguments(activation, input, weight, bias)
    fused: Tensor = operators().activated_linear(
        input, weight, bias, residual, out_dtype, text, *extras
    )
    return fused


def _fp8_linear(
    input: Tensor, layer: Layer, activation: Any, residual: Any, out_dtype: Any
) -> Tensor:
    branch = branch_for(out_dtype or autocast_dtype(input) or input.dtype, format=FP8)
    if activation is None:
        return branch.run(input, residual, None, None, [layer])[0]
    output = torch_activation(activation)(branch.run(input, None, None, None, [layer])[0])
    return output if residual is None else output + residual


def _fused_arguments(
    activation: str | Epilogue | None, *operands: Tensor | None
) -> tuple[Any, ...]:
    if isinstance(activation, Epilogue):
        return activation._arguments(*operands)
    if activation is not None:
        torch_activation(activation)
    return activation or "", [], [], [], []


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    config: Config | None = None,
) -> Tensor:
    """`input @ other`, with the broadcasting and vector rules of `torch.matmul`."""
    if reason := fallback_reason(input, other, out):
        announce_fallback(reason, input, other)
        return _run_in_torch(torch.matmul, (input, other), out_dtype, out=out)
    return _run("matmul", out, input, other, out_dtype, _config_text(config))


def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    config: Config | None = None,
) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2`, like `torch.addmm`. `beta=0` leaves input unread."""
    if reason := fallback_reason(mat1, mat2, input, out):
        announce_fallback(reason, mat1, mat2)
        tensors = (input, mat1, mat2)
        return _run_in_torch(torch.addmm, tensors, out_dtype, beta=beta, alpha=alpha, out=out)
    return _run("addmm", out, input, mat1, mat2, beta, alpha, out_dtype, _config_text(config))


def _run(name: str, out: Tensor | None, *arguments: Any) -> Tensor:
    if out is None:
        result: Tensor = getattr(operators(), name)(*arguments)
        return result
    if not is_compiling():
        getattr(binding, f"{name}_into")(out, *arguments)
        return out
    # As in torch, a call with `out` is not autocast.
    with torch.autocast("cuda", enabled=False):
        return out.copy_(getattr(operators(), name)(*arguments))


def configs(input: Tensor, other: Tensor) -> list[Config]:
    """Every config that can run `matmul(input, other)`, best estimate first.

    For a linear layer, pass `weight.T`. The list is empty if the call would go to torch.
    """
    if fallback_reason(input, other):
        return []
    problem = Problem(*binding.matmul_problem(input, other))
    return cost_model.ranked(problem, describe_device(input.device.index), bool(config_prefix()))
