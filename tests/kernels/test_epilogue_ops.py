"""A family that uses all that an epilogue can declare, added as docs/architecture.md says."""

import itertools
from dataclasses import replace

import pytest
import torch

from support.checking import assert_exact, assert_repeatable, base_config, embed, integers
from torchlass._build.custom import compile_family
from torchlass._runtime.native import define_families
from torchlass._spec.config import TORCH
from torchlass._spec.families import FAMILIES
from torchlass._spec.family import OUTPUT, Family, Paths, Reduction
from torchlass._spec.tilings import HopperTiling, PortableTiling

FUNCTOR = """
struct Probe : Elementwise<Probe> {
  static TORCHLASS_HOST_DEVICE auto apply(const Scalars&, const Place<4>& place, Fragment<4> sum,
                                          Fragment<4> scale, Fragment<4, int> target,
                                          Fragment<4, int> mask, Fragment<4> source) {
    Array<Fragment<4>, 6> out;
    for (int i = 0; i < 4; ++i) {
      const float value = sum[i] * scale[i] + (mask[i] & 3) + source[i];
      out[0][i] = out[2][i] = out[4][i] = out[5][i] = value;
      out[1][i] = place.at[i].row * 1000 + place.at[i].col;
      out[3][i] = place.at[i].col == target[i] ? value : 0;
    }
    return out;
  }
};
"""
PROBE = Family(
    "Probe",
    (
        HopperTiling("pingpong", 128, 128),
        HopperTiling("cooperative", 128, 96, swap=True),
        PortableTiling("multistage", (128, 128, 32), (2, 2, 1), 4, ((True, True),)),
        PortableTiling("multistage", (32, 32, 128), (1, 1, 4), 4, ((True, True),)),
    ),
    row_vectors=("float32",),
    column_vectors=("int64_t",),
    sources=("int32_t", OUTPUT),
    outputs=(OUTPUT, "float32"),
    reductions=(Reduction(True, "Max"), Reduction(True), Reduction(False), Reduction(False, "Max")),
    paths=Paths.ALL_SOURCES,
)


@pytest.fixture(
    params=[
        "reference",
        "finisher",
        *(pytest.param(t, marks=pytest.mark.gpu) for t in ("hopper", "portable")),
    ]
)
def target(request, built, monkeypatch, tmp_path):
    if request.param == "hopper":
        request.getfixturevalue("hopper")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setitem(FAMILIES, "probe", PROBE)
    define_families(["probe"])
    compile_family("probe", request.param, "bfloat16", FUNCTOR)
    return request.param


def test_typed_loads_optional_stores_and_reductions(target):
    device = "cuda" if target in ("hopper", "portable") else "cpu"
    configs = [base_config(t) for t in PROBE.tilings if t.kernel == target]
    configs += [replace(c, split_k=2, reduction="cluster") for c in configs if c.swap]
    for config, (m, n), skipped in itertools.product(
        configs or [TORCH * (target == "finisher")],
        [(300, 264), (77, 203)],
        [0, 0b000011, 0b101101],
    ):
        x, weight, source = (
            embed(integers(*shape, device=device)) for shape in [(m, 136), (n, 136), (m, n)]
        )
        scale = torch.randint(-300, 300, (n,), device=device).float()
        labels, mask = (
            torch.randint(n, (m,), device=device),
            torch.randint(2**31, (m, n), device=device).int(),
        )

        def run(
            config=config, skipped=skipped, inputs=([x, weight], [scale], [labels], [mask, source])
        ):
            options = "", [], 6, False, False, str(config), skipped
            return torch.ops.torchlass.gemm_fused("probe", *inputs, *options)

        value = x.double() @ weight.double().T * scale + (mask & 3) + source
        places = torch.arange(m, device=device)[:, None] * 1000 + torch.arange(n, device=device)
        picked = value.gather(1, labels[:, None])[:, 0]
        expected = [value, places, value.amax(1), picked, value.sum(0), value.amax(0)]
        wanted = [exact for i, exact in enumerate(expected) if not skipped >> i & 1]
        for actual, exact in zip(run(), wanted, strict=True):
            assert_exact(actual, exact)
    if device == "cuda":
        assert_repeatable(
            lambda: torch.cat([result.float().flatten() for result in run(skipped=0)])
        )
