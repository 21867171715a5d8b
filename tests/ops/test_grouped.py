"""grouped_mm, on small integers whose results are exact."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch

import torchlass
from support.checking import (
    as_float64,
    assert_exact,
    base_config,
    embed,
    gradients,
    integers,
    preferring,
)
from torchlass._spec.families import FAMILIES

SIZES = [0, 1, 129, 0, 0, 7, 300, 128, 63, 0]


def ends_of(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def formula(a, b, sizes, bias=None):
    """What lies past the last group gives zeros."""
    bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    bias = a.new_zeros(len(sizes), 1) if bias is None else bias.expand(len(sizes), -1)
    if a.dim() == b.dim():
        return torch.stack([a[:, s:e] @ b[s:e] for s, e in bounds]) + bias[:, None]
    if a.dim() == 3:
        return formula(b.T, a.mT, sizes).T
    parts = [a[s:e] @ b[group] + bias[group] for group, (s, e) in enumerate(bounds)]
    return torch.cat([*parts, a.new_zeros(a.size(0) - sum(sizes), b.size(2))])


def dirty_memory(device):
    """The allocator's next blocks then hold NaN, as fresh pages would not."""
    for size in (2**22, 2**17, 2**14, 2**10):
        torch.full((size,), torch.nan, device=device)


def operands(form, sizes, n, k, device, dtype=torch.bfloat16, transposed=(False, False), spare=5):
    total, groups = sum(sizes) + spare, len(sizes)
    shapes = {
        "rows": ((total, k), (groups, k, n)),
        "depth": ((k, total), (total, n)),
        "columns": ((groups, n, k), (k, total)),
    }
    return [
        embed(integers(*shape, dtype=dtype, device=device), transposed=flag).requires_grad_()
        for shape, flag in zip(shapes[form], transposed, strict=True)
    ]


def check(a, b, sizes, bias=None, offs=None, **options):
    leaves = [a, b] + [bias] * (bias is not None)
    dirty_memory(a.device)
    offs = ends_of(sizes, a.device) if offs is None else offs
    result = torchlass.grouped_mm(a, b, offs=offs, bias=bias, **options)
    wide = as_float64(*leaves)
    exact = formula(*wide[:2], sizes, *wide[2:])
    assert result.is_contiguous() and result.dtype == options.get("out_dtype", a.dtype)
    assert_exact(result, exact)
    grad = integers(*result.shape, device=a.device)
    dirty_memory(a.device)
    for pair in zip(gradients(result, leaves, grad), gradients(exact, wide, grad), strict=True):
        assert_exact(*pair)


@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("form", ["rows", "depth", "columns"])
def test_every_form_layout_and_alignment(form, transposed, device):
    for (n, k), dtype in [
        ((136, 72), torch.bfloat16),
        ((35, 13), torch.float16),
        ((1, 1), torch.bfloat16),
    ]:
        with torchlass.record() as calls:
            check(*operands(form, SIZES, n, k, device, dtype, transposed), SIZES)
        assert len(calls) == 3 * (device == "cuda")


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_a_bias_and_a_float32_output(form, out_dtype, device):
    for n in (264, 35):
        bias = integers(len(SIZES), n, device=device, grad=True)
        check(*operands(form, SIZES, n, 72, device), SIZES, bias, out_dtype=out_dtype)


def test_plain_batches_and_a_shared_bias(device):
    a, b, bias = (integers(*shape, device=device) for shape in [(3, 9, 16), (3, 16, 5), (5,)])
    assert_exact(torchlass.grouped_mm(a, b, bias=bias), a.double() @ b.double() + bias)


GROUPED_MENU = dict.fromkeys(
    base_config(t) for family in FAMILIES.values() if family.ragged for t in family.tilings
)


@pytest.mark.gpu
@pytest.mark.parametrize("config", GROUPED_MENU, ids=str)
def test_every_kernel_on_many_waves(config, hopper):
    sizes = [*SIZES, 2500, *[0] * 19, *torch.randint(200, (40,)).tolist(), *[0] * 9]
    for cluster, out_dtype in itertools.product(
        [(1, 1), (2, 1), (1, 2), (4, 1)], [torch.bfloat16, torch.float32]
    ):
        with preferring(replace(config, cluster=cluster).__eq__):
            bias = integers(len(sizes), 520, grad=True) if cluster[0] == 1 else None
            check(
                *operands("rows", sizes, 520, 264, "cuda", transposed=(False, True)),
                sizes,
                bias,
                out_dtype=out_dtype,
            )
            check(
                *operands("depth", sizes, 264, 136, "cuda", transposed=(True, False)),
                sizes,
                out_dtype=out_dtype,
            )


def test_a_nan_stays_in_its_group(device):
    x, grad = (integers(sum(SIZES) + 3, n, device=device) for n in (72, 40))
    x[0] = x[130:137] = x[-3:] = torch.nan
    product = torchlass.grouped_mm(x.T, grad, offs=ends_of(SIZES, device))
    assert product.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [1, 5]
    rows = torchlass.grouped_mm(
        x, integers(len(SIZES), 72, 8, device=device), offs=ends_of(SIZES, device)
    )
    assert rows.isnan().any(1).nonzero().flatten().tolist() == [0, *range(130, 137)]


@pytest.mark.parametrize("form", ["rows", "depth", "columns"])
@pytest.mark.parametrize(
    ("ends", "sizes"),
    [
        ([3, 1, 4], [3, 0, 1]),
        ([300, 100, 200, 400, -7, 2**31 - 1, 5, 590], [300, 0, 0, 100, 0, 200, 0, 0]),
        ([-(2**31), 70, 0, 9], [0, 70, 0, 0]),
        ([150, *[2, 90, 1] * 100, 160], [150, *[0] * 300, 10]),
    ],
    ids=["falling", "overrunning", "ending low", "many"],
)
def test_a_group_starts_at_the_largest_end_before_it(form, ends, sizes, device):
    offs = torch.tensor(ends, dtype=torch.int32, device=device)
    a, b = operands(form, sizes, 40, 24, device, spare=5 * (max(ends) == sum(sizes)))
    bias = None if form == "columns" else integers(len(ends), 40, device=device, grad=True)
    check(a, b, sizes, bias, offs)


@pytest.mark.isolated
@pytest.mark.gpu
def test_bad_offsets_reach_nothing_outside():
    a, b = operands("rows", [100] * 6, 72, 72, "cuda")
    for ends in ([300, 100, 400, -7, 2**31 - 1, 5], [-(2**31)] * 6, [10**6] * 6):
        offs = torch.tensor(ends, dtype=torch.int32, device="cuda")
        result = torchlass.grouped_mm(a, b, offs=offs)
        # Both operands lie in NaN.
        assert all(
            t.isfinite().all() for t in (result, *gradients(result, (a, b), result.detach()))
        )


def test_empty_sizes(device):
    for sizes, n, k in [([0, 0], 8, 8), ([2, 3], 0, 8), ([2, 3], 8, 0)]:
        check(
            *operands("rows", sizes, n, k, device, spare=0),
            sizes,
            integers(2, n, device=device, grad=True),
        )


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_float32_runs_group_by_group(where):
    check(*operands("rows", SIZES, 24, 16, where, torch.float32), SIZES)


def test_autocast_and_second_derivatives(device):
    a, b = operands("rows", [3, 0, 6], 8, 8, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result = torchlass.grouped_mm(a, b, offs=ends_of([3, 0, 6], device))
    assert result.dtype == torch.bfloat16
    wide, found = as_float64(a, b), []
    for output, leaves in [(result, (a, b)), (formula(*wide, [3, 0, 6]), wide)]:
        (slope,) = torch.autograd.grad(output.sum(), leaves[0], create_graph=True)
        found.append(torch.autograd.grad(slope.sum(), leaves[1])[0])
    assert_exact(*found)


def test_it_compiles_and_counts_its_flops(device):
    from torch.utils.flop_counter import FlopCounterMode

    a, b = operands("rows", SIZES, 24, 16, device)
    call = partial(torchlass.grouped_mm, offs=ends_of(SIZES, device))
    with FlopCounterMode(display=False) as counter:
        expected = gradients(call(a, b).sum(), (a, b), torch.ones((), device=device))
    assert counter.get_total_flops() == 3 * 2 * a.numel() * 24
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(a, b).sum(), (a, b)), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offs": None}, "offs is needed"),
        ({"offs": torch.tensor([1, 4])}, "int32 vector"),
        ({"offs": torch.tensor([4], dtype=torch.int32)}, "there are 1 groups"),
        ({"mat_b": torch.ones(2, 7, 3)}, "the same inner one"),
        ({"mat_b": torch.ones(2, 8, 3).half()}, "but mat_b is torch.float16"),
        ({"bias": torch.ones(2)}, r"the bias must have shape \[2, 3\]"),
        ({"out_dtype": torch.float16}, "out_dtype must be"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {
        "mat_a": torch.ones(4, 8),
        "mat_b": torch.ones(2, 8, 3),
        "offs": ends_of([1, 3], "cpu"),
    }
    with pytest.raises(RuntimeError, match=message):
        torchlass.grouped_mm(**arguments | change)
