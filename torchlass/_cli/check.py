"""What `python -m torchlass check` prints: errors against float64, and a race with torch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.block.linears import linears
from .._ops.block.norm import norm
from .._ops.experts.grouped import grouped_mm
from .._ops.experts.layer import moe
from .._ops.linear import linear
from .._ops.loss.function import linear_cross_entropy
from .._ops.mlp import gated_mlp, mlp
from .._plan.to_torch import own_kernels
from .._runtime.record import record
from .._spec.dtypes import FLOAT32, HALVES
from .._weights.format import Layer
from .._weights.packed import PackedWeight
from .._weights.packed_format import packed_gemm
from .bench import COLUMNS, layer_rows

# Tokens, outputs and inputs: decoding, prefill, and training a small and a large model.
RACED_LAYERS = [(8, 14336, 4096), (300, 4096, 4096), (8192, 3072, 768), (4096, 4096, 4096)]
EXPERTS, TOP_K = 4, 2


class Case(NamedTuple):
    """A function of torchlass's, the same in torch's ops, and the shapes of their tensors."""

    name: str
    ours: Callable[..., Tensor]
    theirs: Callable[..., Tensor]
    shapes: Sequence[tuple[int, ...]]


class Outcome(NamedTuple):
    """The errors are those of the result or gradient that is worst beside torch's."""

    error: float
    torch_error: float
    passed: bool
    ran_on: str


def _gated(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def _groups_of_rows(m: int, device: str) -> tuple[list[int], Tensor]:
    """For each expert, its size and its end."""
    sizes = [m // 5, 0, m // 2, m - m // 5 - m // 2]
    return sizes, torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def cases(m: int, n: int, k: int, device: str) -> list[Case]:
    """For `m` tokens of `k` features, and layers of `n` outputs."""
    tokens = torch.arange(m, device=device)
    target = torch.where(tokens % 3 == 1, -100, tokens * 7 % n)
    choices = (tokens[:, None] * tokens[:, None] + torch.arange(TOP_K, device=device)) % EXPERTS
    sizes, ends = _groups_of_rows(m, device)

    def loss(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
        logits = F.linear(x, weight).to(torch.promote_types(x.dtype, torch.float32))
        return F.cross_entropy(logits, target, reduction="none", **options)

    def experts(x: Tensor, weights: Tensor, first: Tensor, last: Tensor) -> Tensor:
        each = [_gated(x, first[i, :n], first[i, n:], last[i]) for i in range(EXPERTS)]
        return (torch.stack(each, 1)[tokens[:, None], choices] * weights[..., None]).sum(1)

    x, weight, down = (m, k), (n, k), (k, n)
    return [
        Case("linear", linear, F.linear, [x, weight, (n,)]),
        Case("linear, unaligned", linear, F.linear, [(m, k + 1), (n + 3, k + 1)]),
        Case(
            "linears",
            lambda x, *weights: torch.cat(linears(x, weights), 1),
            lambda x, *weights: F.linear(x, torch.cat(weights)),
            [x, weight, (72, k), (72, k)],
        ),
        Case("mlp", mlp, lambda x, up, down: F.gelu(x @ up.T) @ down.T, [x, weight, down]),
        Case("gated_mlp", gated_mlp, _gated, [x, weight, weight, down]),
        *(
            Case(
                "linear_cross_entropy" + ", smoothed" * (smoothing > 0),
                functools.partial(
                    linear_cross_entropy, target=target, reduction="none", label_smoothing=smoothing
                ),
                functools.partial(loss, label_smoothing=smoothing),
                [x, weight],
            )
            for smoothing in (0.0, 0.1)
        ),
        Case(
            "grouped_mm",
            lambda x, weights: grouped_mm(x, weights.mT, offs=ends),
            lambda x, weights: torch.cat(list(map(F.linear, x.split(sizes), weights))),
            [x, (EXPERTS, n, k)],
        ),
        Case(
            "moe",
            lambda x, *others: moe(x, choices, *others),
            experts,
            [x, (m, TOP_K), (EXPERTS, 2 * n, k), (EXPERTS, k, n)],
        ),
        Case("norm", norm, lambda x, scale: F.rms_norm(x, (k,), scale, 1e-6), [x, (k,)]),
    ]


def packed_cases(m: int, n: int, device: str) -> list[Case]:
    """The tiles that decode a weight, in 16 bits. They have no gradients."""
    generator, (sizes, ends) = torch.Generator(device).manual_seed(0), _groups_of_rows(m, device)

    def integers(bits: int, *shape: int) -> Tensor:
        half = 1 << bits - 1
        return torch.randint(-half, half, shape, device=device, generator=generator)

    def weight(bits: int, groups: int, *shape: int, has_zeros: bool = False) -> PackedWeight:
        # With powers of two as scales, every dtype holds the decoded values exactly.
        scales = 2.0 ** (integers(2, *shape[:-1], groups) - bits - 3)
        zeros = integers(bits, *scales.shape) if has_zeros else None
        return PackedWeight.from_signed(integers(bits, *shape), scales, zeros, bits)

    def case(
        name: str, family: str, formula: Callable[..., Tensor], *weights: PackedWeight
    ) -> Case:
        def ours(x: Tensor) -> Tensor:
            layers, given = list(map(Layer, weights)), ends if family == "packed_grouped" else None
            return torch.cat(packed_gemm(family, x.detach(), layers, "", None, given, "silu"), 1)

        def theirs(x: Tensor) -> Tensor:
            return formula(x.detach(), *(w.decoded(torch.float32).to(x.dtype) for w in weights))

        return Case(name, ours, theirs, [(m, weights[0].depth)])

    in_e4m3 = weight(8, 1, n, 264)._replace(values=integers(8, n, 264).to(torch.float8_e4m3fn))
    return [
        case("int4, few outputs", "packed", F.linear, weight(4, 64, 72, 8192)),
        case(
            "int4, three layers",
            "packed",
            lambda x, *weights: F.linear(x, torch.cat(weights)),
            *(weight(4, 9, width, 288, has_zeros=True) for width in (n, 72, 72)),
        ),
        case("e4m3", "packed", F.linear, in_e4m3),
        case(
            "int8, gated",
            "packed_gated",
            lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
            *(weight(8, 1, n, 264) for _ in range(2)),
        ),
        case(
            "int4, experts",
            "packed_grouped",
            lambda x, weights: torch.cat(list(map(F.linear, x.split(sizes), weights))),
            weight(4, 5, EXPERTS, n, 320),
        ),
    ]


def _with_gradients(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    if not output.requires_grad:
        return [output]
    # Every dtype holds these exactly.
    grad = torch.arange(output.numel(), device=output.device).view(output.shape) % 7 / 4 - 0.5
    return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(output.dtype))]


def judge(case: Case, dtype: torch.dtype, device: str) -> Outcome:
    """It passes with up to 1.5 times torch's error, or up to two roundings."""
    generator = torch.Generator(device).manual_seed(0)
    # Weights are scaled so that their outputs are as large as their inputs.
    tensors = [
        torch.randn(shape, device=device, generator=generator).div(scale).to(dtype)
        for index, shape in enumerate(case.shapes)
        for scale in [shape[-1] ** 0.5 if index > 0 and len(shape) > 1 else 1]
    ]
    with record() as calls:
        ours = _with_gradients(case.ours, tensors)
    theirs = _with_gradients(case.theirs, tensors)
    exact = _with_gradients(case.theirs, [tensor.double() for tensor in tensors])

    def error_of(found: Tensor, truth: Tensor) -> float:
        return float(((found - truth).norm() / truth.norm()).nan_to_num(torch.inf, torch.inf))

    def excess(pair: tuple[float, float]) -> float:
        return pair[0] / max(1.5 * pair[1], torch.finfo(dtype).eps)

    errors = zip(map(error_of, ours, exact), map(error_of, theirs, exact), strict=True)
    worst = max(errors, key=excess)
    kernels = sorted({call.config.kernel if call.config else "torch" for call in calls})
    return Outcome(*worst, excess(worst) <= 1, ", ".join(kernels) or "-")


def run_case(case: Case, dtype: torch.dtype, device: str) -> Outcome:
    """Judges the kernels, even on a card where GEMMs of this size would go to torch."""
    with own_kernels():
        return judge(case, dtype, device)


class Check:
    """Its lines come as they are ready. Afterwards `failures` says how many cases failed."""

    failures = 0

    def __iter__(self) -> Iterator[str]:
        torch.set_float32_matmul_precision("highest")
        yield f"{'':32}{'dtype':10}{'tokens':>7}{'error':>10}{'torch':>10}  result  GEMMs ran on"
        for dtype in (*HALVES, FLOAT32):
            # Few tokens have kernels of their own. No size is a whole number of tiles.
            for tokens in (5, 2100):
                packed = packed_cases(tokens, 4104, "cuda") if dtype in HALVES else []
                for case in cases(tokens, 4104, 264, "cuda") + packed:
                    error, theirs, passed, ran_on = run_case(case, getattr(torch, dtype), "cuda")
                    self.failures += not passed
                    figures = f"{dtype:10}{tokens:7}{error:10.1e}{theirs:10.1e}"
                    yield f"{case.name:32}{figures}  {'ok' if passed else 'WRONG':8}{ran_on}"
        yield f"\n{'bfloat16':22}{COLUMNS}"
        for m, n, k in RACED_LAYERS:
            for row in layer_rows(m, n, k, "bfloat16"):
                yield f"{f'{m} x {n} x {k}':22}{row}"
