"""Operands in segments: along K with their own depths, and along N with their own outputs."""

import itertools
from dataclasses import replace

import pytest
import torch

from support.checking import assert_exact, base_config, embed, integers
from torchlass._spec.families import FAMILIES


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


def run(family, operands, biases, config):
    return torch.ops.torchlass.gemm_fused(
        family, operands, biases, [], [], "", [], 1, False, False, config
    )


@kernels_of("pair")
def test_segments_along_k(config, dtype, built, request):
    device, variants = variants_of(config, request)
    for text, depths in itertools.product(variants, [(520, 16), (8, 651), (600, 0), (0, 600)]):
        a = [embed(integers(150, k, dtype=dtype, device=device)) for k in depths]
        b = [embed(integers(k, 264, dtype=dtype, device=device)) for k in depths]
        (y,) = run("pair", [a[0], b[0].T, b[1].T, a[1]], [], text)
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


def test_what_does_not_fit_a_family_is_named(built):
    a = integers(8, 8, device="cpu")
    with pytest.raises(RuntimeError, match="no family of kernels is named 'triple'"):
        run("triple", [a, a], [], "")
    with pytest.raises(RuntimeError, match="linears cannot take 5 operands"):
        run("linears", [a] * 5, [], "")
    with pytest.raises(
        RuntimeError, match=r"each product must have shape \[8, 8\], but one has \[8, 4\]"
    ):
        run("pair", [a, a, a[:4], a], [], "")
    with pytest.raises(RuntimeError, match=r"must have the dtype BFloat16.*Float"):
        run("linears", [a, a], [a[0].float()], "")
