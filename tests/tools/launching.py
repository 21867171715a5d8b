"""Every kernel that is built, and a way to launch any of them."""

import torch

from torchlass import Config
from torchlass._menu import (
    ALL_MAJORS,
    DTYPES,
    FAMILIES,
    kernel_dtype,
    torch_dtype_name,
    torch_precision,
)
from torchlass._planner import describe_device

FAMILY_MAJORS = {"linear": ALL_MAJORS, "pair": ALL_MAJORS[1:2], "gated_gradient": ALL_MAJORS[1:2]}


def kernels():
    """The family's name, the tiling and the dtype of each one that this GPU can run."""
    return [
        (name, tiling, dtype)
        for dtype in DTYPES
        for name, family in FAMILIES.items()
        for tiling in family.tilings
        if dtype in tiling.dtypes and kernel_dtype(tiling, dtype) == dtype
        if tiling.kernel == "portable" or describe_device(0).is_hopper
    ]


def config_of(tiling):
    return Config(
        kernel=tiling.kernel, tile=tiling.tile, schedule=tiling.schedule, swap=tiling.swap
    )


def launches(problem, config, with_inputs, make=torch.empty):
    """Functions that each run one of the kernel's paths, and return its outputs."""
    family, (m, n, k) = FAMILIES[problem.family], problem[2:5]
    dtype = getattr(torch, torch_dtype_name(problem.dtype))
    torch.set_float32_matmul_precision(torch_precision(problem.dtype))

    def new(*shape, transposed=False):
        tensor = make(shape[::-1] if transposed else shape, device="cuda", dtype=dtype)
        return tensor.T if transposed else tensor

    a, b = new(m, k, transposed=not problem.a_k_major), new(n, k, transposed=not problem.b_k_major)
    ops, text = torch.ops.torchlass, str(config)
    biases = [new(n)] * (not family.sources) * family.stacked
    count = family.sources or (with_inputs and family.stacked == 1)
    sources = [new(m, n)] * count if count else []
    if problem.family != "linear":
        operands = [a, b, b, a][: 2 * family.products + family.stacked - 1]
        options = "gelu", [], family.buffers, False, False, text
        return [lambda: ops.gemm_fused(problem.family, operands, biases, [], sources, *options)]
    found = [
        lambda: [ops.gemm(a, b, *biases, *sources, config=text)],
        lambda: [ops.gemm(a, b, float_output=True, config=text)],
    ]
    if problem.majors == (False, False) and dtype != torch.float32:
        found.append(lambda: ops.gemm_with_sums(a.T, b.T, with_inputs, 1, False, False, text))
    return found
