import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torchlass
from support.cards import A100, planning_for
from support.checking import assert_exact, integers
from support.fp8 import E4M3, E5M2, decoded, error, powers_of_two
from torchlass._weights import blocks

KINDS = ["tensor", "row", "mixed", "squares", "strips"]


def operands(kind, m, n, k, device, make=integers, scale=powers_of_two):
    """The arguments, laid out as torch wants them, and their exact product."""
    a, b = (make(rows, k, device=device).to(E4M3) for rows in (m, n))
    steps, rows = -(-k // 128), 128 if kind == "squares" else 1
    if kind in ("squares", "strips"):
        of_a, of_b = scale(steps, m, device=device).T, scale(steps, -(-n // rows), device=device)
        of_b = of_b.T.contiguous().T if kind == "squares" else of_b
        return (a, b.T, of_a, of_b), decoded(a, of_a, 1) @ decoded(b, of_b.T, rows).T
    of_a = scale(*(1,) if kind == "tensor" else (m, 1), device=device)
    of_b = scale(*(1, n) if kind == "row" else (1,), device=device)
    return (a, b.T, of_a, of_b), a.double() @ b.double().T * of_a * of_b


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [(1, 1, 1), (7, 259, 301), (150, 144, 256), (0, 8, 8), (4, 8, 0)])
def test_exact(device, kind, dtype, size):
    arguments, exact = operands(kind, *size, device)
    for bias_dtype, fast in [(dtype, False), (dtype, True), (torch.float32, False)]:
        bias = integers(size[1], dtype=bias_dtype, device=device)
        output = torchlass.scaled_mm(*arguments, bias=bias, out_dtype=dtype, use_fast_accum=fast)
        assert output.dtype == dtype
        assert_exact(output, exact + bias)


@pytest.mark.parametrize("kind", KINDS)
def test_other_layouts_and_formats(device, kind):
    (a, b, of_a, of_b), exact = operands(kind, 40, 136, 272, device)
    shifted = torch.cat([a.float().new_zeros(1), a.float().flatten()]).to(E4M3)[1:].view(a.shape)
    for left in (a.T.contiguous().T, shifted, a.float().to(E5M2)):
        for right in (b.contiguous(), b.float().to(E5M2)):
            output = torchlass.scaled_mm(left, right, of_a.contiguous(), of_b.contiguous())
            assert_exact(output, exact)


@pytest.mark.parametrize("kind", KINDS)
def test_on_the_cpu_it_is_torchs(kind):
    arguments, exact = operands(kind, 5, 130, 200, "cpu")
    with torchlass.record() as calls:
        assert_exact(torchlass.scaled_mm(*arguments), exact)
    assert [(call.m, call.n, call.k, bool(call.fallback)) for call in calls] == [
        (5, 130, 200, True)
    ]


def test_a_gpu_without_the_kernels_says_so_once(device):
    arguments, exact = operands("squares", 5, 130, 200, device)
    x, weight = integers(3, 16, device=device), integers(8, 16, device=device) * 67
    blocks.warn_of_no_fp8.cache_clear()
    with planning_for(A100), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_exact(torchlass.scaled_mm(*arguments), exact)
        assert torch.equal(torchlass.linear(x, weight, fp8=True), torchlass.linear(x, weight))
    assert ["multiplies in 16 bits" in str(warning.message) for warning in caught] == [True]


def test_errors_name_their_cause(device):
    (a, b, of_a, of_b), _ = operands("row", 4, 300, 256, device)
    for arguments, options, words in [
        ((a, b, of_a, of_b.T), {}, r"\[4, 1\] and \[1, 300\].*\[4, 2\] and \[2, 3\].*\[2, 300\]"),
        ((a, b.T, of_a, of_b), {}, "inner dimensions"),
        ((a.float(), b, of_a, of_b), {}, "float8_e4m3fn or float8_e5m2"),
        ((a, b, of_a.double(), of_b), {}, "scales must be float32"),
        ((a, b, of_a, of_b), {"bias": of_a}, r"shape \[300\]"),
        ((a, b, of_a, of_b), {"out_dtype": E4M3}, "out_dtype"),
        ((a, b, of_a.to("meta"), of_b), {}, "another tensor is on meta"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            torchlass.scaled_mm(*arguments, **options)


@pytest.mark.parametrize("kind", ["row", "squares"])
def test_compiled_with_any_number_of_rows(device, kind):
    torch.compiler.reset()
    compiled = torch.compile(torchlass.scaled_mm, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 9):
        arguments, exact = operands(kind, m, 136, 272, device)
        assert_exact(compiled(*arguments), exact)


def test_flops_are_counted(device):
    arguments, _ = operands("row", 3, 16, 32, device)
    with FlopCounterMode(display=False) as counter:
        torchlass.scaled_mm(*arguments)
    assert counter.get_total_flops() == 2 * 3 * 16 * 32


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["tensor", "row", "squares", "strips"])
@pytest.mark.parametrize("m", [16, 1024])
def test_as_accurate_as_torch(hopper, kind, m):
    arguments, exact = operands(kind, m, 1024, 8192, "cuda", torch.randn, torch.rand)
    for fast in [False, True][: 2 if kind in ("tensor", "row") else 1]:
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
        ours, theirs = (f(*arguments, **options) for f in (torchlass.scaled_mm, torch._scaled_mm))
        assert error(ours, exact) <= 1.5 * error(theirs, exact)
    assert error(torchlass.scaled_mm(*arguments, out_dtype=torch.float32), exact) < 3e-4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["row", "squares"])
def test_batch_invariance(hopper, kind):
    (a, b, of_a, of_b), _ = operands(kind, 700, 1024, 4096, "cuda", torch.randn, torch.rand)
    with torchlass.flags(batch_invariant=True):
        whole, *parts = (
            torchlass.scaled_mm(a[:m], b, of_a[:m], of_b, use_fast_accum=True) for m in (700, 3, 60)
        )
    assert all(torch.equal(part, whole[: len(part)]) for part in parts)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "fast"), [("row", True), ("squares", False), ("strips", False)])
def test_tuning(hopper, kind, fast):
    arguments, exact = operands(kind, 301, 520, 1040, "cuda")
    with torchlass.tune():
        assert_exact(torchlass.scaled_mm(*arguments, use_fast_accum=fast), exact)
