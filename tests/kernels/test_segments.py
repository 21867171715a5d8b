"""Operands in segments: along K with their own depths, and along N or M with their own outputs."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.checking import assert_exact, base_config, embed, integers
from torchlass._plan.candidates import find_tiling
from torchlass._spec.families import FAMILIES
from torchlass._spec.retired import MERGED_FAMILIES


def kernels_of(family):
    on_gpu = [
        pytest.param(
            base_config(t),
            getattr(torch, t.dtypes[0]),
            marks=pytest.mark.gpu,
            id=f"{t.dtypes[0]} {base_config(t)}",
        )
        for t in FAMILIES[family].tilings
        if t.dtypes[0] != "tfloat32"
    ]
    return pytest.mark.parametrize(("config", "dtype"), [(None, torch.float16), *on_gpu])


def variants_of(config, request):
    """The device, and each config as text."""
    if config is None:
        return "cpu", [""]
    if config.kernel == "portable":
        return "cuda", [str(config)]
    request.getfixturevalue("hopper")
    variants = [config, replace(config, cluster=(2, 1)), replace(config, cluster=(1, 2))]
    if config.schedule != "pingpong" and config.tile[0] * config.tile[1] <= 128 * 128:
        variants.append(replace(config, split_k=2, reduction="cluster"))
    return "cuda", list(map(str, variants))


def run(family, operands, biases, config, sources=(), activation="", outputs=1):
    return torch.ops.torchlass.gemm_fused(
        family, operands, biases, [], sources, activation, [], outputs, False, False, config
    )


def exact_results(family, products, biases, sources):
    """With ReLU, where the family has an activation."""
    sums = [p + (0 if b is None else b) for p, b in itertools.zip_longest(products, biases)]
    sources = [source.double() for source in sources]
    if family == "gated":
        return [sums[0].relu() * sums[1], *sums]
    if family == "gated_gradient":
        (grad,), (gate, up) = sums, sources
        return [grad * up * (gate > 0), grad * gate.relu(), gate.relu() * up]
    if family == "activation_gradient":
        return [sums[0] * (sources[0] > 0), sources[0].relu()]
    if family == "activation":
        return [sums[0].relu() + sources[0], sums[0]]
    return [total + sum(sources) for total in sums]


# test_adapted_experts.py has those that take groups.
SEGMENTED = [name for name, spec in FAMILIES.items() if spec.segments_k > 1 and not spec.ragged]


@pytest.mark.parametrize(
    ("family", "config"),
    [(name, None) for name in SEGMENTED]
    + [
        pytest.param(
            name, base_config(tiling), marks=pytest.mark.gpu, id=f"{name} {base_config(tiling)}"
        )
        for name in SEGMENTED
        for tiling in FAMILIES[name].tilings
        if "bfloat16" in tiling.dtypes
    ],
)
def test_segments_along_k_beside_every_other_kind_of_operand(family, config, built, request):
    spec, (device, variants) = FAMILIES[family], variants_of(config, request)
    cases = itertools.product(variants, spec.majors, [torch.float16, torch.bfloat16], [264, 203])
    for text, majors, dtype, n in cases:
        if config and config.kernel == "portable":
            tiling = find_tiling(config, family)
            if (
                majors not in tiling.majors
                or str(dtype).removeprefix("torch.") not in tiling.dtypes
            ):
                continue
        m = 37 if device == "cpu" else 2500

        def new(*shape, k_major=True, dtype=dtype):
            values = integers(*shape, dtype=dtype, device=device)
            return values if len(shape) == 1 else embed(values, transposed=not k_major)

        widths = [n, 72, 520][: spec.segments_n] * spec.stacked
        depths = [584, 12, 200, 48][: spec.segments_k]
        a = [new(m, k, k_major=majors[0]) for k in depths]
        b = [[new(width, k, k_major=majors[1]) for width in widths] for k in depths]
        operands = [a[0], *b[0], *(t for i in range(1, len(a)) for t in (*b[i], a[i]))]
        biases = [new(width) for width in widths if spec.row_vectors and n % 2]
        kinds = [torch.float32 if kind == "float32" else dtype for kind in spec.sources]
        sources = [new(m, n, dtype=kind) for kind in kinds if spec.segments_n == 1]

        products = [
            torch.cat(a, 1).double() @ torch.cat(parts, 1).double().T
            for parts in zip(*b, strict=True)
        ]
        outputs = run(family, operands, biases, text, sources, "relu", len(spec.outputs))
        for output, exact in zip(
            outputs, exact_results(family, products, biases, sources), strict=True
        ):
            assert_exact(output, exact)


@kernels_of("products")
def test_segments_along_k(config, dtype, built, request):
    device, variants = variants_of(config, request)
    for text, depths in itertools.product(variants, [(520, 16), (8, 651), (600, 0), (0, 600)]):
        a = [embed(integers(150, k, dtype=dtype, device=device)) for k in depths]
        b = [embed(integers(k, 264, dtype=dtype, device=device)) for k in depths]
        (y,) = run("products", [a[0], b[0].T, b[1].T, a[1]], [], text)
        assert_exact(y, torch.cat(a, 1).double() @ torch.cat(b).double())


@kernels_of("linears")
def test_segments_along_n(config, dtype, built, request):
    device, variants = variants_of(config, request)
    rows = 37 if device == "cpu" else 5000
    for text, widths in itertools.product(variants, [(1024, 136, 264), (203, 0, 520), (72,)]):
        x = integers(2, rows, 136, dtype=dtype, device=device)
        weights = [embed(integers(n, 136, dtype=dtype, device=device)) for n in widths]
        biases = [None if n == 136 else integers(n, dtype=dtype, device=device) for n in widths]
        outputs = run("linears", [x, *weights], biases, text)
        for y, weight, bias in zip(outputs, weights, biases, strict=True):
            assert_exact(y, x.double() @ weight.double().T + (0 if bias is None else bias))


@kernels_of("weight_gradients")
def test_segments_along_m(config, dtype, built, request):
    device, variants = variants_of(config, request)
    if config and config.kernel == "hopper" and config.schedule != "pingpong":
        variants += [str(replace(config, split_k=parts, reduction="cluster")) for parts in (2, 4)]
    heights = [(1024, 136, 264), (203, 0, 520), (72, 8)]
    widths = [40, 13] if device == "cpu" else [3208, 203]
    for text, rows, cols, as_float in itertools.product(variants, heights, widths, [False, True]):
        x, *grads = (embed(integers(264, n, dtype=dtype, device=device)) for n in (cols, *rows))
        operands = [grads[0].T, x.T, *(grad.T for grad in grads[1:])]
        outputs = torch.ops.torchlass.gemm_fused(
            "weight_gradients", operands, [], [], [], "", [], 1, as_float, False, text
        )
        for output, grad in zip(outputs, grads, strict=True):
            assert output.dtype == (torch.float32 if as_float else dtype)
            assert_exact(output, grad.double().T @ x.double())


@pytest.mark.parametrize(("old", "new"), MERGED_FAMILIES.items())
def test_an_exported_program_may_name_a_merged_family(old, new, device):
    spec, a, b = FAMILIES[new], integers(8, 16, device=device), integers(24, 16, device=device)
    weights = [b] * spec.stacked * spec.segments_n
    dtype = torch.float32 if "float32" in spec.sources else a.dtype
    sources = [integers(8, 24, dtype=dtype, device=device) for _ in spec.sources]
    arguments = [a, *weights, *weights, a], [], "", sources * (spec.segments_n == 1), "relu"
    with FlopCounterMode(display=False) as counter:
        outputs = run(old, *arguments)
    assert counter.get_total_flops() == 2 * 8 * 24 * 32 * len(weights)
    assert all(map(torch.equal, outputs, run(new, *arguments)))


def test_what_does_not_fit_a_family_is_named(built):
    a = integers(8, 8, device="cpu")
    with pytest.raises(RuntimeError, match="no family of kernels is named 'triple'"):
        run("triple", [a, a], [], "")
    with pytest.raises(RuntimeError, match="linears cannot take 5 operands"):
        run("linears", [a] * 5, [], "")
    with pytest.raises(RuntimeError, match="weight_gradients cannot take 5 operands"):
        run("weight_gradients", [a] * 5, [], "")
    with pytest.raises(
        RuntimeError, match=r"each product must have shape \[8, 8\], but one has \[8, 4\]"
    ):
        run("products", [a, a, a[:4], a], [], "")
    with pytest.raises(RuntimeError, match=r"must have the dtype BFloat16.*Float"):
        run("linears", [a, a], [a[0].float()], "")
