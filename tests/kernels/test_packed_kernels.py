"""The kernels that decode a weight in registers, and the pass that writes one out."""

import itertools
from dataclasses import replace

import pytest
import torch

import torchlass
from support.branches import Ending, few_rows, multiply, packed_product, rotating
from support.cards import A100, RTX_4090, planning_for
from support.checking import DTYPES, assert_exact, assert_repeatable, base_config, embed, integers
from support.packing import SCHEMES, random_weight
from torchlass._cli.check import packed_cases, run_case
from torchlass._ops.block.norm import Norm
from torchlass._ops.block.rope import Rotation
from torchlass._plan.candidates import all_configs, kernel_key, refusal
from torchlass._plan.device import describe_device
from torchlass._spec import dtypes
from torchlass._spec.packed_families import PACKED_FAMILIES
from torchlass._spec.problem import Problem
from torchlass._weights.format import Layer
from torchlass._weights.packed_format import packed_gemm

KERNELS = [
    pytest.param(name, tiling, dtype, id=f"{name}-{dtype}-{tiling.tile}-{tiling.schedule}")
    for name, family in PACKED_FAMILIES.items()
    for tiling in family.tilings
    for dtype in tiling.dtypes
]
PORTABLE = [kernel for kernel in KERNELS if kernel.values[1].kernel == "portable"]


def check(name, scheme, m, n, k, *, dtype=torch.bfloat16, device="cuda", adds=False, config=""):
    family, options = PACKED_FAMILIES[name], {"dtype": dtype, "device": device}
    k += -k % (scheme[1] or 1)
    sizes = [m, 0, 3, m // 2] if family.ragged else None
    x = embed(integers(sum(sizes or [m]), k, **options))
    widths = [n] * family.stacked if adds or family.segments_n == 1 else [n, 72, n]
    batch = [len(sizes)] if sizes else []
    weights, decoded = zip(
        *(random_weight(scheme, *batch, w, k, **options) for w in widths), strict=True
    )
    biases = [integers(width, **options) if adds and not sizes else None for width in widths]
    source = integers(m, n, **options) if adds and family.sources else None
    ends = torch.tensor(sizes, device=device).cumsum(0).int() if sizes else None
    values, scales, zero_points, bits, _ = zip(*weights, strict=True)
    arguments = values, scales, zero_points, bits[0], biases, source, ends, "relu", config
    outputs = torch.ops.torchlass.packed_gemm(name, x, *arguments)
    if sizes:
        exact = [
            torch.cat([a.double() @ b.T for a, b in zip(x.split(sizes), decoded[0], strict=True)])
        ]
    else:
        added = [sum(t.double() for t in (bias, source) if t is not None) for bias in biases]
        exact = [
            x.double() @ weight.T + addend for weight, addend in zip(decoded, added, strict=True)
        ]
    if family.stacked > 1:
        exact = [exact[0].relu().float() * exact[1].float()]
    for output, expected in zip(outputs, exact, strict=True):
        assert_exact(output, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tiling", "dtype"), KERNELS)
def test_every_config_is_exact(request, name, tiling, dtype):
    if tiling.kernel == "hopper":
        request.getfixturevalue("hopper")
    (rows, cols, _), schemes, ran = tiling.tile, itertools.cycle(SCHEMES), set()
    sizes = [(1, 8, 32), (rows + 1, cols - 7, 131), (3 * rows - 1, 3 * cols + 8, 15 * 128 + 40)]
    sizes += [(9 * rows + 2, 31 * cols, 3 * 128)]
    for config in all_configs(name):
        for (m, n, k), adds in itertools.product(sizes, [False, True]):
            problem = Problem(
                dtypes.DTYPES.index(dtype), 1, m, n, k, family=name, sources=adds, outputs=1
            )
            if not adds and PACKED_FAMILIES[name].segments_n > 1:
                problem = problem._replace(n=2 * n + 72, second_n=72, third_n=n)
            if kernel_key(config) != kernel_key(tiling) or refusal(
                config, problem, describe_device(0)
            ):
                continue
            options = {"dtype": getattr(torch, dtype), "adds": adds, "config": str(config)}
            with torchlass.record() as calls:
                check(name, next(schemes), m, n, k, **options)
            assert [call.config for call in calls] == [config]
            ran.add(config)
    assert ran


@pytest.mark.gpu
@pytest.mark.parametrize("card", [RTX_4090, A100], ids=lambda card: card.name)
@pytest.mark.parametrize(("name", "tiling", "dtype"), PORTABLE)
def test_every_scheme_at_depths_around_each_length_of_the_ring(name, tiling, dtype, card):
    (rows, cols, depth), whole = tiling.tile, base_config(tiling)
    cases = [(whole, 40), (whole, 2 * depth), (whole, 5 * depth + 3), (whole, 14 * depth)]
    # Parts of unequal length, of which one starts inside a group.
    cases += [(replace(whole, split_k=3), 14 * depth - 8)] * tiling.can_slice
    with planning_for(card):
        for scheme, (config, k) in itertools.product(SCHEMES, cases):
            options = {"dtype": getattr(torch, dtype), "config": str(config)}
            with torchlass.record() as calls:
                check(name, scheme, rows + 5, 2 * cols - 7, k, adds=k > 5 * depth, **options)
            assert [call.config for call in calls] == [config]
        # With many tiles, blocks share an SM and have shorter rings.
        options["config"] = str(whole)
        check(name, SCHEMES[0], 20 * rows, 30 * cols, 8 * depth, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_portable_tiles_decode_and_sum_to_the_same_bits(dtype, scheme):
    weight, exact = random_weight(scheme, 70, 256, dtype=dtype, exact=False)
    x = torch.cat([torch.eye(256), torch.randn(50, 256)]).to("cuda", dtype)
    tilings = [t for t in PACKED_FAMILIES["packed"].tilings if t.kernel == "portable"]
    first, second = (
        packed_gemm("packed", x, [Layer(weight)], str(base_config(tiling)))[0] for tiling in tilings
    )
    assert_exact(first[:256].T, exact)
    assert torch.equal(first, second)


@pytest.mark.parametrize("name", PACKED_FAMILIES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_default_configs_and_the_reference(backend, name, scheme):
    for m, adds in [(1, False), (19, True), (0, True)]:
        check(name, scheme, m, 37, 203, device=backend.device, adds=adds)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_value_decodes_to_the_same_bits(device, dtype, scheme):
    """An identity matrix reads the registers back."""
    weight, exact = random_weight(scheme, 70, 256, dtype=dtype, device=device, exact=False)
    identity = torch.eye(256, dtype=dtype, device=device)
    assert_exact(multiply("packed", identity, [Layer(weight)])[0].T, exact)
    assert_exact(weight.decoded(dtype), exact)
    assert_exact(weight.decoded(torch.float32).to(dtype), exact)
    parts = [part.decoded(dtype) for widths in ([32, 38], [3, 67]) for part in weight.split(widths)]
    assert_exact(torch.cat(parts), exact.repeat(2, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_few_rows_are_exact(device, dtype, scheme):
    options = {"dtype": dtype, "device": device}
    sizes = [(1, 2, 32), (3, 38, 2048 + 96), (8, 18, 384)]
    for m, n, k in sizes + [(5, 9000, 4096 + 160), (2, 4400, 14336), (8, 2200, 8192)] * (
        device == "cuda"
    ):
        k += -k % (scheme[1] or 1)
        x, residual = (embed(integers(m, width, **options)) for width in (k, n))
        bias = integers(n, **options)
        weights, decoded = zip(
            *(random_weight(scheme, w, k, **options) for w in (n, n, 10)), strict=True
        )
        layers = [Layer(weights[0], bias), *map(Layer, weights[1:])]
        exact = [x.double() @ weight.T for weight in decoded]
        exact[0] += bias
        for found, expected in zip(few_rows(x, None, layers, Ending()), exact, strict=True):
            assert_exact(found, expected)
        assert_exact(few_rows(x, None, layers[:1], Ending("", residual))[0], exact[0] + residual)
        (gated,) = few_rows(x, None, layers[:2], Ending("relu"))
        assert_exact(gated, exact[0].relu().float() * exact[1].float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_few_rows_decode_to_the_same_bits(device, dtype, scheme):
    """The scales start inside a word, and only one layer has zero points."""
    (name, group, _), depth = scheme, 3 * (scheme[1] or 32)
    schemes, layers, decoded = [scheme, (name, group, False)], [], []
    for each in schemes:
        weight, exact = random_weight(each, 22, depth, dtype=dtype, device=device, exact=False)
        store = torch.cat([weight.scales.new_full((1,), torch.nan), weight.scales.flatten()])
        layers.append(Layer(weight._replace(scales=store[1:].view_as(weight.scales))))
        decoded.append(exact)
    identity = torch.eye(depth, dtype=dtype, device=device)
    found = [torch.cat(few_rows(x, None, layers, Ending()), 1) for x in identity.split(8)]
    assert_exact(torch.cat(found).T, torch.cat(decoded))


@pytest.mark.parametrize("rows", range(1, 9))
def test_each_of_a_few_rows_has_its_own_norm(device, rows):
    depth = 4096 + 128
    x = (torch.randn(rows, depth) * 3 ** torch.arange(rows)[:, None]).to(device, torch.bfloat16)
    weight, decoded = random_weight(("int4", 128, False), 6, depth, device=device)
    (found,) = few_rows(x, Norm(None, None, 1e-6, 0, False, x.dtype), [Layer(weight)], Ending())
    exact = torch.nn.functional.rms_norm(x.double(), [depth], eps=1e-6) @ decoded.T
    torch.testing.assert_close(found.double(), exact, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_norm_and_a_rotation_fold_as_for_the_decoded_weights(device, scheme, interleaved):
    x, scale, cos, sin = (
        torch.randn(shape, device=device).bfloat16() for shape in [(3, 640), 640, (3, 24), (3, 24)]
    )
    weights = [random_weight(scheme, n, 640, device=device, exact=False)[0] for n in (72, 24, 10)]
    norm = Norm(scale, None, 1e-3, 1.0, False, x.dtype)
    rotation = Rotation(cos, sin, None, None, 0, 0, interleaved, x.dtype)
    found, expected = (
        torch.cat(few_rows(x, norm, list(map(Layer, side)), rotating(rotation)), 1)
        for side in (weights, [weight.decoded(x.dtype) for weight in weights])
    )
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-4 * expected.abs().max())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "k", "group"), [(1440, 10944, 64), (2048, 7392, 32), (50257, 768, 128)]
)
@pytest.mark.parametrize("m", [1, 40, 700])
def test_the_sizes_that_other_kernels_refuse(m, n, k, group):
    check("packed", ("int4", group, True), m, n, k, adds=True)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [2, 3, 64, 1000])
def test_a_thousand_calls_agree(m):
    weight, _ = random_weight(("int4", 64, True), 4096, 2048, exact=False)
    x = torch.randn(m, 2048, device="cuda").bfloat16()
    assert_repeatable(lambda: packed_product(x, weight))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n"), [(16, 1024), (64, 14336), (300, 4096)])
def test_a_thousand_calls_agree_on_the_portable_kernel(m, n):
    weight, _ = random_weight(("int4", 64, True), n, 4096, exact=False)
    x = torch.randn(m, 4096, device="cuda").bfloat16()
    with planning_for(A100):
        assert_repeatable(lambda: multiply("packed", x, [Layer(weight)])[0])


@pytest.mark.gpu
def test_batch_invariance():
    weight, _ = random_weight(("int4", 128, False), 1024, 4096, exact=False)
    x = torch.randn(3100, 4096, device="cuda").bfloat16()
    with torchlass.flags(batch_invariant=True):
        whole, *parts = (packed_product(x[:m], weight) for m in (3100, 700, 1, 60))
    assert all(torch.equal(part, whole[: len(part)]) for part in parts)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [5, 150])
def test_the_checks_packed_cases_pass(device, dtype, tokens):
    for case in packed_cases(tokens, 72, device):
        assert run_case(case, dtype, device).passed, case.name
        wrong = case._replace(ours=lambda x, ours=case.ours: ours(x) * 1.05)
        assert not run_case(wrong, dtype, device).passed, case.name


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_check_reaches_every_portable_kernel(dtype):
    with planning_for(A100):
        outcomes, configs = [], set()
        for case in (case for tokens in (5, 2100) for case in packed_cases(tokens, 4104, "cuda")):
            outcomes.append(run_case(case, dtype, "cuda"))
            with torchlass.record() as calls:
                case.ours(integers(*case.shapes[0], dtype=dtype))
            configs |= {call.config for call in calls}
    assert all(outcome.passed and outcome.ran_on == "portable" for outcome in outcomes)
    assert {config.tile for config in configs} == {kernel.values[1].tile for kernel in PORTABLE}
    assert any(config.split_k > 1 for config in configs)


def test_tensors_that_disagree_are_named(device):
    weight, _ = random_weight(("int4", 32, True), 16, 64, device=device)
    x = integers(2, 64, device=device)
    for change, words in [
        ({"scales": weight.scales[:8]}, r"scales must have shape \[16, 2\]"),
        ({"scales": weight.scales.repeat(1, 2)}, "64 values have 4 scales"),
        ({"zero_points": weight.zero_points[:1]}, "zero points must have shape"),
        ({"bits": 8}, "values must have shape"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            multiply("packed", x, [Layer(weight._replace(**change))])
