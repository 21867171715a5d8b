"""Inputs that expose mistakes, and the two ways to check a product."""

import contextlib
import unittest.mock

import torch

import torchlass
from torchlass import Config
from torchlass._plan import cost_model, tuning
from torchlass._plan.candidates import find_tiling, workspace_slices
from torchlass._runtime import native
from torchlass._spec.dtypes import torch_precision
from torchlass._spec.families import FAMILIES
from torchlass._spec.problem import Device

DTYPES = [torch.float16, torch.bfloat16]
SENTINEL = 777.0
H100 = Device(
    "H100", True, 132, ((132, 66, 39, 30, 22, 17, 15, 15), (264, 132, 79, 62, 47, 39, 32, 30))
)


def integers(*shape, dtype=torch.bfloat16, device="cuda", grad=False):
    """Small integers, whose products and sums are exact in fp32."""
    return torch.randint(-2, 3, shape, device=device).to(dtype).requires_grad_(grad)


def _ringed(shape, like, fill, offset, pad):
    *batch, rows, cols = shape
    pitch = cols + -cols % 8 + 16 + pad
    ring = torch.full((*batch, rows + 2, pitch), fill, dtype=like.dtype, device=like.device)
    return ring, ring[..., 1:-1, 8 + offset : 8 + offset + cols]


def embed(tensor, *, transposed=False, offset=0, pad=0):
    """The same values in the middle of NaNs. Rows are aligned unless `offset` or `pad` say not."""
    stored = tensor.mT if transposed else tensor
    _, inside = _ringed(stored.shape, stored, float("nan"), offset, pad)
    inside.copy_(stored)
    return inside.mT if transposed else inside


class GuardedOutput:
    """A tensor full of NaN, ringed with sentinels."""

    def __init__(self, like, *, offset=0, pad=0):
        self.ring, self.tensor = _ringed(like.shape, like, SENTINEL, offset, pad)
        self.tensor.fill_(float("nan"))
        self.expected_ring, inside = _ringed(like.shape, like, SENTINEL, offset, pad)
        inside.copy_(like)

    def is_exact(self):
        return torch.equal(self.ring, self.expected_ring)


def assert_exact(actual, exact):
    """`actual` has the bits of the float64 result rounded once."""
    assert actual.shape == exact.shape
    torch.testing.assert_close(actual, exact.to(actual.dtype), rtol=0, atol=0)


def assert_within_rounding(actual, a, b, addend=0):
    """Per element: one rounding of the output, plus a bound on fp32 accumulation."""
    a, b = a.detach().double(), b.detach().double()
    exact = a @ b + addend
    limits = torch.finfo(actual.dtype)
    rounding = limits.eps / 2 * exact.abs().clamp(min=limits.smallest_normal)
    excess = (actual.double() - exact).abs() - rounding - 32 * 2**-23 * (a.abs() @ b.abs())
    assert excess.max() <= 0


def assert_repeatable(call):
    """A thousand calls give the same bits. Each has a freshly poisoned output."""
    first = call()
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            again = call()
            differs |= (again != first).any()
            again.fill_(torch.nan)
    for _ in range(100):
        graph.replay()
    assert not differs


def gradients(output, inputs, grad):
    return torch.autograd.grad(output, inputs, grad.to(output.dtype))


def as_float64(*tensors):
    return [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]


def base_config(tiling):
    return Config(
        kernel=tiling.kernel, tile=tiling.tile, schedule=tiling.schedule, swap=tiling.swap
    )


MENU = [base_config(tiling) for tiling in FAMILIES["linear"].tilings if "bfloat16" in tiling.dtypes]


@contextlib.contextmanager
def precision(dtype):
    """Allows TF32, or not, as the menu's name for a dtype says."""
    torch.set_float32_matmul_precision(torch_precision(dtype))
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def is_lean(config):
    return config.kernel == "hopper" and find_tiling(config, "linear").is_lean


def check_matmul(
    config,
    m,
    n,
    k,
    *,
    dtype=torch.bfloat16,
    majors=(True, True),
    batch=(),
    out_dtype=None,
    **placement,
):
    """A lean tile gets the nearest output that it can take."""
    goes_direct = out_dtype == torch.float32 != dtype
    if is_lean(config) and not goes_direct and workspace_slices(config) == 1:
        n, placement = n + -n % 8, {}
    a = embed(integers(*batch, m, k, dtype=dtype), transposed=not majors[0])
    b = embed(integers(*batch, k, n, dtype=dtype), transposed=majors[1])
    out = GuardedOutput((a.double() @ b.double()).to(out_dtype or dtype), **placement)
    with torchlass.record() as calls:
        torchlass.matmul(a, b, out=out.tensor, out_dtype=out_dtype, config=config)
    assert [call.config for call in calls] == [config]
    assert out.is_exact(), f"{config}: {batch} x {m} x {n} x {k}, K-major {majors}, {placement}"


@contextlib.contextmanager
def choosing(choose):
    """Puts `choose` in the cost model's place."""
    with (
        unittest.mock.patch.object(cost_model, "choose", choose),
        unittest.mock.patch.dict(tuning._winners, clear=True),
    ):
        native.binding.clear_plans()
        try:
            yield
        finally:
            native.binding.clear_plans()


def preferring(is_wanted):
    """Gives every GEMM the best config that is wanted, wherever one can run it."""

    def choose(problem, device, invariant):
        ranked = cost_model.ranked(problem, device, invariant)
        return next(filter(is_wanted, ranked), ranked[0])

    return choosing(choose)


def assert_rounded_once(actual, exact):
    """One rounding of the result, and fp32's errors at the scale of the whole tensor."""
    assert actual.shape == exact.shape
    limits = torch.finfo(actual.dtype)
    scale = exact.abs().max() if exact.numel() else 0
    allowed = limits.eps / 2 * exact.abs().clamp(min=limits.smallest_normal) + 2e-5 * scale
    assert ((actual.double() - exact).abs() <= allowed).all()
