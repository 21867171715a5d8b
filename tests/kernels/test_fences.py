"""A missing fence corrupts a result too seldom to count on, so the PTX is checked for it."""

import re
import subprocess

import pytest

from torchlass._build import codegen
from torchlass._build.toolkit import find_toolkit, get_include

EVENTS = {
    "access": r"stmatrix|ldmatrix",
    "fence": r"fence\.proxy\.async",
    "store": r"cp\.async\.bulk\.tensor\.3d\.global\.shared",
}


@pytest.mark.parametrize("tile", ["128x256x64_cooperative", "128x128x64_pingpong"])
def test_a_fence_comes_between_staging_and_each_tma_store(tile, tmp_path):
    toolkit = find_toolkit()
    if toolkit is None:
        pytest.skip("needs a CUDA toolkit")
    source, ptx = tmp_path / "kernel.cu", tmp_path / "kernel.ptx"
    chosen = [k for k in codegen.kernels("linear", "hopper", "bfloat16") if k.name.endswith(tile)]
    source.write_text(codegen.source_file("hopper", chosen))
    flags = ["-std=c++20", "-arch=compute_90a", "-ptx", "-I", get_include()]
    subprocess.run([toolkit / "bin" / "nvcc", *flags, source, "-o", ptx], check=True)

    pattern = "|".join(f"(?P<{name}>{text})" for name, text in EVENTS.items())
    events = " ".join(match.lastgroup for match in re.finditer(pattern, ptx.read_text()))
    assert "access fence store" in events
    assert "access store" not in events
    # The work queue's mailbox is read, and then handed back to another block.
    text = " ".join(ptx.read_text().split())
    release = (
        r"fence\.release\.sync_restrict::shared::cta\.cluster;mbarrier\.arrive\.relaxed\.cluster"
    )
    assert re.search(r"ld\.shared\.[ub]32 [^$]*" + release, text)
