"""Layers and MLPs whose three GEMMs run in FP8, from weights and inputs of any kernel dtype.

The left operand of each GEMM is in strips, and the right one in squares. Backward keeps the input,
transposed, and an MLP's pre-activations in FP8. It rounds the weights again, since a saved copy
would outlive FSDP's gathering.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._runtime.flags import config_prefix
from ..block.nodes import (
    Gradients,
    applier,
    autocast_dtype,
    define_operator,
    gradient_dtypes,
    is_recorded,
    needs_composition,
    with_alias,
)
from .blocks import (
    SQUARES,
    STRIPS,
    Blocks,
    Copies,
    copies_of,
    has_fp8_kernels,
    hidden_to_fp8,
    products,
    starts_of,
    sum_dtype,
    to_fp8,
)

# Each layer's weight and then its bias.
Parameters = Sequence[Any]


def suits_fp8(input: Tensor, first: Parameters, last: Parameters = ()) -> bool:
    """For tensors that have kernels. What is empty, odd or wrong is left to the 16-bit code."""
    if input.dim() == 0 or input.numel() == 0:
        return False
    is_cast, width = autocast_dtype(input) is not None, input.size(-1)
    for parameters in (first, last):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            if weight.dim() != 2 or weight.size(1) != width or weight.size(0) == 0:
                return False
            if bias is not None and bias.shape != weight.shape[:1]:
                return False
            if not (is_cast or all(t is None or t.dtype is input.dtype for t in (weight, bias))):
                return False
        width = first[0].size(0)
    return has_fp8_kernels(input)


def _forward(
    input: Blocks, parameters: Parameters, dtype: torch.dtype, residual: Any, config: str
) -> list[Tensor]:
    weights = parameters[::2]
    rounded = to_fp8(weights, SQUARES, stacks=True).plain.parts([w.size(0) for w in weights])
    return products(input, rounded, dtype, parameters[1::2], residual, config)


class _Backward:
    """Of layers that share an input. `dtypes` say which of the parameters' gradients are wanted."""

    def __init__(self, parameters: Parameters, dtypes: Sequence[Any], wants_input: bool) -> None:
        self.weights, self.dtypes = parameters[::2], dtypes
        self.widths = [weight.size(0) for weight in self.weights]
        # Which of their outputs' gradient's copies it needs, and whether the columns' sums.
        self.needs = wants_input, any(dtypes[::2]), any(dtypes[1::2])

    def round(self, grads: Sequence[Tensor]) -> Copies:
        plain, transposed, sums = self.needs
        return to_fp8(grads, STRIPS * plain, STRIPS * transposed, sums=sums)

    def of_input(self, grad: Copies, dtype: torch.dtype, addend: Any, config: str) -> Tensor:
        joined = to_fp8(self.weights, 0, SQUARES, stacks=True).transposed
        weight = joined.rows(0, self.weights[0].size(1))
        return products(grad.plain, [weight], dtype, (), addend, config)[0]

    def of_parameters(self, grad: Copies, input: Blocks) -> Gradients:
        """`input` is transposed."""
        found: Gradients = [None] * len(self.dtypes)
        spans, dtypes = (
            list(zip(starts_of(self.widths), self.widths, strict=True)),
            self.dtypes[::2],
        )
        is_one_gemm = len(set(dtypes)) == 1
        for i, (first, count) in enumerate([(0, sum(spans[-1]))] if is_one_gemm else spans):
            if dtypes[i]:
                right = input.rows(0, self.weights[0].size(1))
                left = grad.transposed.rows(first, count)
                found[2 * i] = products(left, [right], dtypes[i], config="")[0]
        if is_one_gemm and len(spans) > 1 and (joined := found[0]) is not None:
            found[::2] = [joined[first : first + count] for first, count in spans]
        if self.needs[2]:
            sums = grad.sums.sum(0)
            for i, (first, count) in enumerate(spans):
                found[2 * i + 1] = sums[first : first + count] if self.dtypes[2 * i + 1] else None
        return found


def _refuse_composition(grads: Sequence[Tensor | None]) -> None:
    if needs_composition(grads):
        raise RuntimeError(
            "torchlass: with fp8=True, backward cannot be differentiated or batched, since the "
            "input is kept only in FP8"
        )


class _LinearsNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Any, input: Tensor, residual: Any, *parameters: Any
    ) -> tuple[Tensor, ...]:
        rounded, dtype, forks, config = settings
        ctx.dtypes = gradient_dtypes(parameters)
        outputs = _forward(rounded.plain, parameters, dtype, residual, config)
        ctx.save_for_backward(*rounded.transposed[:2], *parameters)
        ctx.set_materialize_grads(False)
        ctx.settings = input.dtype, forks, config
        return (*outputs, input) if forks else (*outputs,)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        _refuse_composition(grads)
        (values, scales, *parameters), (dtype, forks, config) = ctx.saved_tensors, ctx.settings
        _, wants_input, wants_residual, *_ = ctx.needs_input_grad
        of_input = grads[-1] if forks else None
        found: Gradients = [None] * len(parameters)
        used = [i for i in range(len(parameters)) if grads[i // 2] is not None]
        backward = _Backward(
            [parameters[i] for i in used], [ctx.dtypes[i] for i in used], wants_input
        )
        if used and any(backward.needs):
            grad = backward.round([grads[i // 2] for i in used[::2]])
            if wants_input:
                of_input = backward.of_input(grad, dtype, of_input, config)
            of_used = backward.of_parameters(grad, Blocks(values, scales, SQUARES))
            for i, gradient in zip(used, of_used, strict=True):
                found[i] = gradient
        return None, of_input, grads[0] if wants_residual else None, *found


def _run_mlp(
    input: Blocks, residual: Any, parameters: Parameters, *settings: Any
) -> tuple[Tensor, list[Tensor]]:
    """The output, and the pre-activations' values and scales if they are to be kept."""
    activation, dtype, config, keeps_pre = settings
    pre = _forward(input, parameters[:-2], dtype, None, config)
    hidden, kept = hidden_to_fp8(pre, activation, keeps_pre)
    del pre
    return _forward(hidden, parameters[-2:], sum_dtype(dtype, residual), residual, config)[0], kept


class _MlpNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Any, input: Tensor, residual: Any, *parameters: Any
    ) -> tuple[Tensor, ...]:
        rounded, activation, dtype, forks, config = settings
        ctx.dtypes = gradient_dtypes(parameters)
        output, pre = _run_mlp(rounded.plain, residual, parameters, activation, dtype, config, True)
        ctx.save_for_backward(*rounded.transposed[:2], *parameters, *pre)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.adds_input = (activation, input.dtype, dtype, config), residual is input
        return (output, input) if forks else (output,)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        _refuse_composition(grads)
        values, scales, *saved = ctx.saved_tensors
        activation, dtype, hidden_dtype, config = ctx.settings
        count, (grad, of_input) = len(ctx.dtypes), (*grads, None)[:2]
        _, wants_input, wants_residual, *_ = ctx.needs_input_grad
        of_residual = grad if wants_residual else None
        if grad is None:
            return None, of_input, None, *[None] * count
        inner = _Backward(saved[: count - 2], ctx.dtypes[:-2], wants_input)
        outer = _Backward(saved[count - 2 : count], ctx.dtypes[-2:], any(inner.needs))
        pre, grad = saved[count:], outer.round([grad])
        of_hidden = outer.of_input(grad, hidden_dtype, None, config) if outer.needs[0] else None
        *results, hidden, hidden_scales = torch.ops.torchlass.hidden_gradients_to_fp8.default(
            of_hidden, pre, activation, *inner.needs, outer.needs[1]
        )
        del of_hidden
        of_last = outer.of_parameters(grad, Blocks(hidden, hidden_scales, SQUARES))
        of_pre = copies_of(results, STRIPS, STRIPS)
        if wants_input:
            if ctx.adds_input and of_input is None:
                of_input, of_residual = of_residual, None
            of_input = inner.of_input(of_pre, dtype, of_input, config)
        of_first = inner.of_parameters(of_pre, Blocks(values, scales, SQUARES))
        return None, of_input, of_residual, *of_first, *of_last


def run_linears(
    input: Tensor, rounded: Copies, parameters: Parameters, residual: Any, *settings: Any
) -> Any:
    """Only `rounded` is read. `input` takes the gradient."""
    dtype, forks, config = settings
    if is_recorded(tensors := (input, residual, *parameters)):
        return _apply_linears((rounded, dtype, forks and input.requires_grad, config), *tensors)
    return _forward(rounded.plain, parameters, dtype, residual, config)


def run_mlp(
    input: Tensor, rounded: Copies, parameters: Parameters, residual: Any, *settings: Any
) -> Any:
    """See `run_linears`."""
    activation, dtype, forks, config = settings
    if is_recorded(tensors := (input, residual, *parameters)):
        forks = forks and input.requires_grad
        return _apply_mlp((rounded, activation, dtype, forks, config), *tensors)
    return _run_mlp(rounded.plain, residual, parameters, activation, dtype, config, False)[:1]


def transposed_for(first: Parameters) -> int:
    """Only the weights' gradients need the input's transposed copy."""
    return SQUARES * is_recorded(first[::2])


def _linears(input: Tensor, parameters: Parameters, *others: Any) -> Any:
    rounded = to_fp8([input.detach()], STRIPS, transposed_for(parameters))
    outputs = run_linears(input, rounded, parameters, *others)
    return with_alias(outputs, len(parameters) // 2, input, forks=others[-2])


def _mlp(input: Tensor, parameters: Parameters, *others: Any) -> Any:
    rounded = to_fp8([input.detach()], STRIPS, transposed_for(parameters[:-2]))
    return with_alias(run_mlp(input, rounded, parameters, *others), 1, input, forks=others[-2])


_apply_linears, _apply_mlp = applier(_LinearsNode), applier(_MlpNode)
_TENSORS = "Tensor input, Tensor?[] parameters, Tensor? residual"
_SETTINGS = "ScalarType dtype, bool forks, str config"
_LINEARS = define_operator(f"fp8_linears({_TENSORS}, {_SETTINGS}) -> Tensor[]", _linears)
_MLP = define_operator(f"fp8_mlp({_TENSORS}, str activation, {_SETTINGS}) -> Tensor[]", _mlp)


def fp8_linears(
    input: Tensor,
    parameters: Parameters,
    residual: Tensor | None = None,
    forks: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """The outputs of up to three layers. With `forks`, an alias of the input may follow."""
    dtype = sum_dtype(out_dtype or autocast_dtype(input) or input.dtype, residual)
    run = _LINEARS if is_compiling() else _linears
    return run(input, parameters, residual, dtype, forks, config_prefix())


def fp8_mlp(
    input: Tensor,
    parameters: Parameters,
    activation: str,
    residual: Tensor | None = None,
    forks: bool = False,
) -> Any:
    """The layers are gate, if there is one, up and down."""
    dtype, run = autocast_dtype(input) or input.dtype, _MLP if is_compiling() else _mlp
    return run(input, parameters, residual, activation, dtype, forks, config_prefix())
