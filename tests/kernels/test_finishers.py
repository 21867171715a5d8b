"""Each family with torch's products and its finisher. The host runs the same code as a GPU."""

import contextlib
import itertools

import pytest
import torch

import torchlass
from support.cards import B200, planning_for
from support.checking import GuardedOutput, assert_exact, assert_rounded_once, embed, integers
from support.converting import DEVICES
from torchlass._build.finishers import has_finisher
from torchlass._runtime.native import binding
from torchlass._spec.config import TORCH
from torchlass._spec.families import BUILT_IN, FAMILIES
from torchlass._spec.family import resolve

ops = torch.ops.torchlass
DENSE = [
    (name, dtype)
    for name, dtype in itertools.product(BUILT_IN, ["bfloat16", "float16", "float32"])
    if has_finisher(FAMILIES[name], dtype) and not FAMILIES[name].ragged
]


@pytest.fixture(params=DEVICES)
def device(request, built):
    card = planning_for(B200) if request.param == "cuda" else contextlib.nullcontext()
    with card, torchlass.flags(strict=False):
        yield request.param


def operands_of(family, m, n, k, dtype, has_all):
    """In the order of `gemm_fused`, with the shape of each segment's output."""

    def matrices(rows, depth, is_b):
        stored = [integers(count, depth, dtype=dtype, device="cpu") / 4 for count in rows]
        return [x if family.majors[0][is_b] else x.T.contiguous().T for x in stored]

    heights = [m, 40, 24][: family.segments_m if has_all else 1]
    widths = [n, 40, 24][: family.segments_n if has_all else 1]
    along_k = family.segments_k if dtype != torch.float32 else family.general_segments_k
    a, *further = matrices(heights, k, False)
    operands = [a, *matrices(widths * family.stacked, k, True), *further]
    for _ in range(along_k - 1 if has_all else 0):
        operands += [*matrices(widths * family.stacked, 8, True), *matrices([m], 8, False)]
    return operands, list(itertools.product(heights, widths))


@pytest.mark.parametrize(("name", "dtype"), DENSE)
def test_every_dense_family_gives_the_references_results(name, dtype, device):
    family = FAMILIES[name]
    floats = {False, family.has_float_output}
    for (m, n), is_float, has_all, has_loads in itertools.product(
        [(72, 264), (37, 131)], floats, [False, True], [False, True]
    ):
        operands, shapes = operands_of(family, m, n, 24, getattr(torch, dtype), has_all)

        def loads(kinds, shape_of, shapes=shapes, is_float=is_float, has_loads=has_loads):
            names = [resolve(kind, dtype, is_float).removesuffix("_t") for kind in kinds]
            return [
                integers(*shape_of(*shape), dtype=getattr(torch, name), device="cpu")
                for shape in shapes * has_loads
                for name in names
            ]

        tensors = (
            operands,
            loads(family.row_vectors, lambda _, n: (n,)),
            loads(family.column_vectors, lambda m, _: (m,)),
            # Alone, a bias is added by torch.
            loads(family.sources * (has_all or not family.is_linear), lambda m, n: (m, n)),
        )
        results = len(family.outputs) + len(family.reductions)
        options = "silu", [0.5, 30 * has_all], results, is_float, False
        moved = [[tensor.to(device) for tensor in each] for each in tensors]
        found = ops.gemm_fused(name, *moved, *options, TORCH)
        expected = ops.gemm_fused(name, *tensors, *options, "")
        for ours, reference in zip(found, expected, strict=True):
            # A GPU's exponentials may tip a rounding.
            tolerance = max(torch.finfo(ours.dtype).eps, 2e-5) * (not family.is_linear)
            atol = 1e-3 if ours.dim() == 1 else tolerance / 4
            torch.testing.assert_close(ours.cpu(), reference, rtol=tolerance, atol=atol)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("offset", [0, 3])
def test_any_layout_with_alpha_beta_a_bias_and_a_source(offset, batch, out_dtype, device):
    m, n, k = 21, 136, 40
    for transposes, has_bias, source_shape in itertools.product(
        itertools.product([False, True], repeat=2), [False, True], [None, (*batch, m, n), (m, 1)]
    ):
        a, b = (
            embed(integers(*batch, rows, k, device=device), transposed=transposed, offset=offset)
            for rows, transposed in zip((m, n), transposes, strict=True)
        )
        bias = integers(2 * n, device=device)[::2] if has_bias else None
        source = source_shape and integers(*source_shape, dtype=out_dtype, device=device)
        exact = 2 * a.double() @ b.double().mT + (bias if has_bias else 0)
        out = GuardedOutput((exact - (source if source_shape else 0)).to(out_dtype), offset=offset)
        ops.gemm_into(out.tensor, a, b, bias, source, 2, -1, TORCH)
        assert out.is_exact(), (transposes, has_bias, source_shape)


@pytest.mark.parametrize("n", [64, 67])
def test_an_output_may_be_its_own_source(n, device):
    a, b, total = (integers(*shape, device=device) for shape in [(40, 24), (n, 24), (40, n)])
    exact = a.double() @ b.double().T + total
    ops.gemm_into(total, a, b, None, total, 1, 1, TORCH)
    assert_exact(total, exact)


@pytest.mark.parametrize("of_right", [False, True])
@pytest.mark.parametrize("as_float", [False, True])
def test_an_operand_is_summed_too(as_float, of_right, device):
    left, right = integers(300, 24, device=device), integers(300, 43, device=device)
    product, sums = ops.gemm_with_sums(left, right, of_right, 1, as_float, as_float, TORCH)
    assert_exact(product, left.double().T @ right.double())
    assert_exact(sums, (right if of_right else left).double().sum(0))


def test_blocks_of_a_large_output_join_up(device):
    """Its sums take 264 MB, so they are cut along N, where the targets' columns must follow."""
    m, n = 300, 220_003
    x, weight = integers(m, 8, device=device) / 4, integers(n, 8, device=device)
    shifts, target = x.new_zeros(m, dtype=torch.float32), torch.randint(n, (m,), device=device)
    powers, sums, largest = ops.gemm_fused(
        "exponentials", [x, weight], [], [shifts, target], [], "", [1], 3, False, False, TORCH
    )
    for row in (0, 151, m - 1):
        logits = (weight.double() @ x[row].double()).index_fill(0, target[row], -torch.inf)
        assert_rounded_once(powers[row], logits.exp())
        assert_rounded_once(sums[row], logits.exp().sum())
        assert largest[row] == logits.max()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 17000, 17001), (70, 1000, 1001)], ids=str)
def test_scratch_is_bounded(shape):
    batch, m, n = shape
    a, b = integers(batch, m, 8), integers(batch, n, 8)
    out = a.new_empty(shape)
    with planning_for(B200), torchlass.flags(strict=False):
        # cuBLAS takes its workspace at the first call.
        ops.gemm_into(out, a, b, config=TORCH)
        torch.cuda.reset_peak_memory_stats()
        ops.gemm_into(out.fill_(torch.nan), a, b, config=TORCH)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 260e6
    assert torch.equal(out, a @ b.mT)


# With an empty group, one that falls, and rows that belong to none.
ENDS = [30, 30, 77, 60, 100]


def grouped(name, operands, shapes, config, device, picks=None, columns=(), sources=()):
    def moved(tensors):
        return [tensor.to(device) for tensor in tensors]

    ends = torch.tensor(ENDS, dtype=torch.int32, device=device)
    outputs = [torch.full(shape, 7.0, dtype=torch.bfloat16, device=device) for shape in shapes]
    # Rows of a source need room before them.
    lead = binding.window_rows()
    sources = [x.new_empty(lead + len(x), *x.shape[1:])[lead:].copy_(x) for x in moved(sources)]
    picks = picks if picks is None else picks.to(device)
    given = picks, outputs, [], moved(columns), sources, "silu", config
    reductions = binding.grouped_gemm(name, moved(operands), ends, *given)
    return [x.cpu() for x in (*outputs, *(sums[: ENDS[-1]] for sums in reductions))]


@pytest.mark.parametrize(
    "name", ["grouped", "grouped_gated", "gathered_gated", "grouped_gated_gradient"]
)
def test_groups_of_rows_give_the_references_results(name, device):
    family, (m, n) = FAMILIES[name], (112, 136)

    def weights(k):
        stored = [integers(len(ENDS), n, k, device="cpu") for _ in range(family.stacked)]
        return [x if family.majors[0][1] else x.mT.contiguous().mT for x in stored]

    operands = [integers(m, 24, device="cpu") / 4, *weights(24)]
    operands += [integers(m, 8, device="cpu"), *weights(8)] * (family.segments_k - 1)
    others = {
        "picks": torch.randint(m, (m,)) if family.gathers else None,
        "columns": [torch.rand(m) for _ in family.column_vectors],
        "sources": [integers(m, n, device="cpu") for _ in family.sources],
    }
    shapes = [(m, n)] * len(family.outputs)
    found = grouped(name, operands, shapes, TORCH, device, **others)
    expected = grouped(name, operands, shapes, "", "cpu", **others)
    for ours, reference in zip(found, expected, strict=True):
        tolerance = 2**-7 * (not family.is_linear)
        torch.testing.assert_close(ours, reference, rtol=tolerance, atol=tolerance / 8)


@pytest.mark.parametrize("adds", [False, True])
def test_groups_of_k(adds, device):
    a, b = integers(112, 40, device="cpu"), integers(112, 136, device="cpu")
    totals = [integers(len(ENDS), 40, 136, device="cpu")] * adds
    bounds = itertools.pairwise([0, *itertools.accumulate(ENDS, max)])
    exact = torch.stack([a[i:j].double().T @ b[i:j].double() for i, j in bounds]) + sum(totals)
    (found,) = grouped("grouped_depth", [a.T, b.T], [exact.shape], TORCH, device, sources=totals)
    assert_exact(found, exact)


@pytest.mark.parametrize("name", ["grouped", "grouped_depth"])
def test_blocks_of_large_groups_join_up(name, device):
    """Each has more than 64 million sums."""
    of_rows = name == "grouped"
    groups, length, shape = (3, 66_000, (66_000, 1000)) if of_rows else (500, 1000, (500, 264, 520))
    ends = torch.arange(1, groups + 1, dtype=torch.int32, device=device) * (length // groups)
    a = integers(length, 8 if of_rows else 264, device=device)
    b = (
        integers(groups, 1000, 8, device=device)
        if of_rows
        else integers(length, 520, device=device)
    )
    out = a.new_empty(shape)
    operands = [a, b] if of_rows else [a.T, b.T]
    binding.grouped_gemm(name, operands, ends, None, [out], [], [], [], "", TORCH)
    if of_rows:
        rows = a.view(groups, -1, 8)[:, ::500]
        assert_exact(out.view(groups, -1, 1000)[:, ::500], rows.double() @ b.double().mT)
    else:
        left, right = (x.view(groups, 2, -1)[::99].double() for x in (a, b))
        assert_exact(out[::99], left.mT @ right)
