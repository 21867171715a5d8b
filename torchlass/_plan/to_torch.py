"""Which GEMMs go to torch, on cards whose tensor cores have an instruction that no kernel uses."""

import contextlib
from collections.abc import Iterator

import torch

from .._build.finishers import has_finisher
from .._runtime.native import plan_afresh
from .._spec.dtypes import DTYPES, FLOAT32, HALVES, TFLOAT32, element_bytes
from .._spec.families import FAMILIES
from .._spec.problem import Device, Problem
from .cost_terms import FLOAT_GATHER_FLOPS
from .sm_rates import CLOCKS_PER_MICROSECOND, SmRates, sm_rates

# cuBLAS multiplies float32 on an SM's 128 FMA units.
_FMA_FLOPS = 0.48e6
# What each of torch's products, or a pass, costs beyond the kernel's one launch.
_LAUNCH_MICROSECONDS = 5
# The launches that make the groups' ends fit for torch.
_LAUNCHES_FOR_GROUPS = 4
_MOST_TOKENS = 2**20
# The limit of torch's grouped GEMM.
_MOST_GROUPS = 1023

# One item for each `own_kernels` that is open, on any thread.
_open_requests: list[None] = []


def _suits_grouped_mm(problem: Problem, device: Device) -> bool:
    """Off 10.0, torch's grouped GEMM may wait for the host, and run one group at a time."""
    whole_chunks = problem.n, problem.k if FAMILIES[problem.family].ragged == "rows" else problem.m
    is_aligned = problem.a_aligned and problem.b_aligned and not any(x % 8 for x in whole_chunks)
    return device.capability == (10, 0) and is_aligned and problem.batch <= _MOST_GROUPS


def refusal(problem: Problem, device: Device) -> str | None:
    """The rule that keeps torch's GEMM from running `problem`, if there is one."""
    if device.is_hopper:
        return "Hopper runs its own kernels"
    family = FAMILIES[problem.family]
    if not has_finisher(family, problem.dtype):
        return f"torch has no {problem.dtype} GEMM that suits the {problem.family} epilogue"
    if family.ragged and not _suits_grouped_mm(problem, device):
        return "torch's grouped GEMM needs compute capability 10.0, and sizes in multiples of 8"
    if problem.k == 0:
        return "there is nothing to multiply"
    return "only torchlass's kernels were asked for" if _open_requests else None


@contextlib.contextmanager
def own_kernels() -> Iterator[None]:
    """No GEMM goes to torch for the sake of speed, on any thread, until the block ends."""
    _open_requests.append(None)
    plan_afresh()
    try:
        yield
    finally:
        _open_requests.pop()
        plan_afresh()


def has_quicker_gemm(device: Device) -> bool:
    rates = sm_rates(device)
    return rates.plain_flops > rates.flops


def _flops_of_kernel_and_torch(dtype: str, rates: SmRates) -> tuple[float, float]:
    """For each SM and microsecond."""
    peak = rates.plain_flops * CLOCKS_PER_MICROSECOND
    if dtype in HALVES:
        return rates.flops * CLOCKS_PER_MICROSECOND, peak
    return FLOAT_GATHER_FLOPS[dtype], {FLOAT32: _FMA_FLOPS, TFLOAT32: peak / 2}[dtype]


def is_quicker(problem: Problem, device: Device) -> bool:
    """Each way takes as long as its arithmetic or its bytes do, whichever is slower."""
    if not has_quicker_gemm(device) or refusal(problem, device):
        return False
    p, family, rates = problem, FAMILIES[problem.family], sm_rates(device)
    bandwidth = rates.dram_bytes * CLOCKS_PER_MICROSECOND
    size, sums = element_bytes(p.dtype), p.batch * p.m * p.n * family.stacked
    rows_of_a = p.m * (1 if p.a_broadcast else p.batch)
    rows_of_b = p.n * family.stacked * (1 if p.b_broadcast else p.batch)
    operands = size * p.k * (rows_of_a + rows_of_b)
    tensors = (4 if p.float_output else size) * p.batch * p.m * p.n * (p.sources + p.outputs)
    kernel_flops, torch_flops = _flops_of_kernel_and_torch(p.dtype, rates)

    def time(flops: float, moved: float, moved_later: float = 0) -> float:
        overlapped = max(2 * sums * p.k / flops, moved / bandwidth)
        return (overlapped + moved_later / bandwidth) / device.sms

    launches = len(p.widths) * p.segments * family.stacked
    if family.is_linear and p.segments == 1 and p.out_aligned and not family.ragged:
        in_torch = time(torch_flops, operands + tensors)
    else:
        # Each segment writes the sums, and the next one or the finisher reads them.
        stored = (size if family.ragged else 4) * sums
        in_torch = time(torch_flops, operands + stored, stored * (2 * p.segments - 1) + tensors)
        launches += len(p.widths) + _LAUNCHES_FOR_GROUPS * bool(family.ragged)
    return in_torch + launches * _LAUNCH_MICROSECONDS < time(kernel_flops, operands + tensors)


def fewest_tokens(outputs: int, inputs: int, dtype: torch.dtype, device: Device) -> int | None:
    """The first power of two at which a plain layer's forward goes to torch, if it ever does."""
    is_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    dtype_index = DTYPES.index(TFLOAT32 if is_tf32 else str(dtype).removeprefix("torch."))

    def goes(tokens: int) -> bool:
        return is_quicker(Problem(dtype_index, 1, tokens, outputs, inputs, outputs=1), device)

    return next(filter(goes, (2**power for power in range(_MOST_TOKENS.bit_length()))), None)


def reason(problem: Problem, device: Device) -> str:
    """Why a GEMM that went to torch did so."""
    if not is_quicker(problem, device):
        return "tune found torch's GEMM quicker"
    return f"the GEMM is bound by arithmetic, and {slowness(device)}"


def slowness(device: Device) -> str:
    major, minor = device.capability
    return f"torchlass's kernels have a fraction of the speed of compute capability {major}.{minor}"
