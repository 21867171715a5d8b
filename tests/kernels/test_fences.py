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
    "wait": r"mbarrier\.try_wait",
    "product": r"wgmma\.mma_async",
}


def ptx_of(family, tile, folder):
    toolkit = find_toolkit()
    if toolkit is None:
        pytest.skip("needs a CUDA toolkit")
    source, ptx = folder / "kernel.cu", folder / "kernel.ptx"
    chosen = [k for k in codegen.kernels(family, "hopper", "bfloat16") if k.name.endswith(tile)]
    source.write_text(codegen.source_file("hopper", chosen))
    flags = ["-std=c++20", "-arch=compute_90a", "-ptx", "-I", get_include()]
    subprocess.run([toolkit / "bin" / "nvcc", *flags, source, "-o", ptx], check=True)
    return ptx.read_text()


def events_in(ptx, *names):
    pattern = "|".join(f"(?P<{name}>{EVENTS[name]})" for name in names)
    return " ".join(match.lastgroup for match in re.finditer(pattern, ptx))


def test_a_fence_comes_between_gathered_rows_and_wgmma(tmp_path):
    ptx = ptx_of("gathered_gated", "128x192x64_pingpong", tmp_path)
    events = events_in(ptx, "wait", "fence", "product")
    assert "wait fence product" in events
    assert "wait product" not in events


@pytest.mark.parametrize("tile", ["128x256x64_cooperative", "128x128x64_pingpong"])
def test_a_fence_comes_between_staging_and_each_tma_store(tile, tmp_path):
    ptx = ptx_of("linear", tile, tmp_path)
    events = events_in(ptx, "access", "fence", "store")
    assert "access fence store" in events
    assert "access store" not in events
    # The work queue's mailbox is read, and then handed back to another block.
    text = " ".join(ptx.split())
    release = (
        r"fence\.release\.sync_restrict::shared::cta\.cluster;mbarrier\.arrive\.relaxed\.cluster"
    )
    assert re.search(r"ld\.shared\.[ub]32 [^$]*" + release, text)
