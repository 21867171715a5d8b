"""The FP8 GEMMs on small integers, with scales that differ by block, and the quantiser's bits."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import torchlass
from support.checking import assert_exact, assert_repeatable, integers
from support.fp8 import E4M3, E5M2, as_kept, decoded, in_blocks, powers_of_two
from torchlass._plan.candidates import all_configs, kernel_key, refusal
from torchlass._plan.device import describe_device
from torchlass._runtime.activations import torch_activation
from torchlass._spec.dtypes import DTYPES
from torchlass._spec.family import resolve
from torchlass._spec.float8_families import FLOAT8_FAMILIES
from torchlass._spec.problem import Problem

ops = torch.ops.torchlass
KERNELS = [
    pytest.param(name, tiling, dtype, id=f"{name}-{dtype}-{tiling.tile}-{tiling.schedule}")
    for name, family in FLOAT8_FAMILIES.items()
    for tiling in family.tilings
    for dtype in tiling.dtypes
]


def among_nans(values, format):
    rows, cols = values.shape[-2:]
    ring = F.pad(values.float(), (16, 16 + -cols % 16, 1, 1), value=torch.nan).to(format)
    return ring[..., 1 : 1 + rows, 16 : 16 + cols]


def check(name, dtype, m, widths, k, *, config="", device="cuda", formats=(E4M3, E4M3), adds=False):
    family, steps = FLOAT8_FAMILIES[name], -(-k // 128)
    dtype = getattr(torch, resolve(family.outputs[0], dtype))
    by_rows = not family.scale_rows

    def operand(rows, format, scale_rows):
        values = among_nans(integers(rows, k, device=device), format)
        if by_rows:
            scales = powers_of_two(rows, device=device)
            return values, scales, values.double() * scales[:, None]
        scales = powers_of_two(-(-rows // scale_rows), steps, device=device)
        return values, scales, decoded(values, scales, scale_rows)

    a, of_a, left = operand(m, formats[0], 1)
    bs, of_bs, rights = zip(
        *(operand(n, formats[1], family.scale_rows) for n in widths), strict=True
    )
    biases = [integers(n, dtype=dtype, device=device) if adds else None for n in widths]
    source = integers(m, *widths, dtype=dtype, device=device) if adds and family.sources else None
    outputs = ops.scaled_gemm(name, a, of_a, bs, of_bs, biases, source, None, dtype, config)
    for output, right, bias in zip(outputs, rights, biases, strict=True):
        assert output.dtype == dtype
        assert_exact(output, left @ right.T + sum(t for t in (bias, source) if t is not None))


def check_groups(dtype, sizes, n, k, *, config="", device="cuda"):
    m, steps, dtype = sum(sizes), -(-k // 128), getattr(torch, dtype)
    a, b = (integers(*s, k, device=device).to(E4M3) for s in [(m + 3,), (len(sizes), n)])
    of_a = powers_of_two(m + 3, steps, device=device)
    of_b = powers_of_two(len(sizes), -(-n // 128), steps, device=device)
    ends = torch.tensor(sizes, device=device).cumsum(0).int()
    (output,) = ops.scaled_gemm("fp8_grouped", a, of_a, [b], [of_b], [], None, ends, dtype, config)
    parts = zip(decoded(a, of_a, 1)[:m].split(sizes), decoded(b, of_b, 128), strict=True)
    assert_exact(output[:m], torch.cat([rows @ weight.T for rows, weight in parts]))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tiling", "dtype"), KERNELS)
def test_every_config_is_exact(hopper, name, tiling, dtype):
    family, (rows, cols, _) = FLOAT8_FAMILIES[name], tiling.tile
    formats = itertools.cycle(itertools.product([E4M3, E5M2], repeat=2))
    sizes = [(1, 8, 16), (rows + 1, cols - 8, 128), (3 * rows - 1, 3 * cols + 3, 15 * 128 + 40)]
    sizes += [(21 * rows + 2, 17 * cols, 3 * 128)]
    ran = set()
    for config in all_configs(name):
        for (m, n, k), adds in itertools.product(sizes, [False, True]):
            problem = Problem(
                DTYPES.index(dtype),
                1,
                m,
                n,
                k,
                family=name,
                sources=adds * len(family.sources),
                outputs=1,
            )
            is_slow = m > 4 * rows and config.split_k > 2
            if kernel_key(config) != kernel_key(tiling) or is_slow:
                continue
            if refusal(config, problem, describe_device(0)):
                continue
            with torchlass.record() as calls:
                if family.ragged:
                    check_groups(dtype, [m, 0, 3, m // 2, 1], n, k, config=str(config))
                else:
                    widths = [n] if adds else [n, 136, n][: family.segments_n]
                    options = dict(config=str(config), formats=next(formats), adds=adds)
                    check(name, dtype, m, widths, k, **options)
            assert [call.config for call in calls] == [config]
            ran.add(config)
        next(formats)
    assert ran


@pytest.mark.parametrize("name", [name for name in FLOAT8_FAMILIES if name != "fp8_grouped"])
def test_default_configs_and_the_reference(backend, name):
    for m, k, adds in [
        (5, 300, True),
        (6, 300, True),
        (131, 129, False),
        (0, 16, True),
        (3, 0, True),
    ]:
        check(name, "bfloat16", m, [137], k, device=backend.device, adds=adds)


def test_groups(backend):
    check_groups("bfloat16", [3, 0, 130, 1], 136, 272, device=backend.device)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n"), [(3000, 3000), (16, 4096)])
def test_a_thousand_calls_agree(hopper, m, n):
    a, b = (torch.randn(rows, 1024, device="cuda").to(E4M3) for rows in (m, n))
    scales = torch.rand(m, 8, device="cuda"), torch.rand(8, -(-n // 128), device="cuda")
    assert_repeatable(lambda: torchlass.scaled_mm(a, b.T, *scales))


def spread(*shape, device, dtype=torch.bfloat16):
    """Sizes that differ by row and by column, down into e4m3's subnormals."""
    sizes = [2.0 ** torch.randint(-5, 5, s, device=device) for s in [(*shape[:-1], 1), shape[-1:]]]
    return (torch.randn(shape, device=device) * sizes[0] * sizes[1]).to(dtype)


def assert_copy(values, scales, matrix, scale_rows):
    expected, expected_scales = in_blocks(matrix, scale_rows)
    assert torch.equal(scales, expected_scales)
    assert torch.equal(values.float(), expected[: len(values)].float())


def whole_blocks(matrix):
    return F.pad(matrix, (0, -matrix.size(1) % 128, 0, -matrix.size(0) % 128))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("plain", "transposed"), [(1, 1), (1, 128), (128, 1)])
@pytest.mark.parametrize("stacks", [False, True])
def test_the_quantiser_gives_torchs_bits(backend, dtype, plain, transposed, stacks):
    shapes = [(n, 261) if stacks else (261, n) for n in (128, 3, 264)]
    matrices = [spread(*shape, device=backend.device, dtype=dtype) for shape in shapes]
    matrices[0][:, :128][:128] *= 0
    matrices[2] = matrices[2].T.contiguous().T
    joined = torch.cat([whole_blocks(matrix) for matrix in matrices], 0 if stacks else 1)
    *copies, sums = ops.to_fp8(matrices, stacks, plain, transposed, True)
    assert len(copies[0]) == (len(joined) if stacks else 261)
    assert_copy(*copies[:2], joined, plain)
    assert_copy(*copies[2:], joined.T, transposed)
    torch.testing.assert_close(sums.sum(0), joined.float().sum(0), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("activation", ["relu", "relu2", "gelu", "gelu_tanh", "quick_gelu", "silu"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_hidden_layer_and_its_gradients(backend, activation, count):
    grad, *pre = torch.randn(1 + count, 150, 136, device=backend.device).bfloat16()
    values, scales, *kept = ops.hidden_to_fp8(pre, activation, True)

    def hidden_of(tensors):
        return torch_activation(activation)(tensors[0]) * (tensors[1] if count > 1 else 1)

    for tensor, bits, of_squares in zip(pre, kept[::2], kept[1::2], strict=True):
        each = of_squares.repeat_interleave(8, 0).repeat_interleave(8, 1)[:150]
        assert torch.equal(bits.double() * each, whole_blocks(as_kept(tensor))[:150])
    wide = [as_kept(tensor).requires_grad_() for tensor in pre]
    hidden = hidden_of(wide)
    of_pre = torch.cat(
        [whole_blocks(g) for g in torch.autograd.grad(hidden, wide, grad.double())], 1
    )

    def assert_rounded(values, scales, exact, scale_rows):
        found = decoded(values, scales, scale_rows)
        torch.testing.assert_close(found, exact[: len(found)], rtol=2**-4, atol=2e-4)

    assert_rounded(values, scales, whole_blocks(hidden_of([t.double() for t in pre])), 1)
    results = ops.hidden_gradients_to_fp8(grad, kept, activation, True, True, True, True)
    assert_rounded(*results[:2], of_pre, 1)
    assert_rounded(*results[2:4], of_pre.T, 1)
    torch.testing.assert_close(results[4].sum(0).double(), of_pre.sum(0), rtol=0, atol=1e-3)
    assert_rounded(*results[5:], whole_blocks(hidden).T, 128)


@pytest.mark.gpu
def test_a_matrix_of_more_than_two_billion_elements(hopper):
    matrix = torch.ones(1, 2**14, device="cuda", dtype=torch.bfloat16).repeat(2**17 + 128, 1)
    matrix[-128:] = spread(128, 2**14, device="cuda")
    plain, scales, transposed, of_transposed, _ = ops.to_fp8([matrix], False, 1, 128, False)
    assert_copy(plain[-128:], scales[-128:], matrix[-128:], 1)
    assert_copy(transposed[:, -128:], of_transposed[:, -1:], matrix[-128:].T, 128)
