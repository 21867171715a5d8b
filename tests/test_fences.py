"""A missing proxy fence corrupts a result too seldom to count on, so the PTX is checked for it."""

import re
import subprocess

import pytest

from torchlass import _codegen, _toolkit
from torchlass._menu import FAMILIES

EVENTS = {
    "access": r"stmatrix|ldmatrix",
    "fence": r"fence\.proxy\.async",
    "store": r"cp\.async\.bulk\.tensor\.3d\.global\.shared",
}


@pytest.mark.parametrize("tile", ["128x256x64_cooperative", "128x128x64_pingpong"])
def test_a_fence_comes_between_staging_and_each_tma_store(tile, tmp_path):
    toolkit = _toolkit.find_toolkit()
    if toolkit is None:
        pytest.skip("needs a CUDA toolkit")
    structs = _codegen.kernel_structs("linear", FAMILIES["linear"], "hopper", "bfloat16")
    source, ptx = tmp_path / "kernel.cu", tmp_path / "kernel.ptx"
    chosen = {name: struct for name, struct in structs.items() if name.endswith(tile)}
    source.write_text(_codegen.source_file("hopper", chosen))
    flags = ["-std=c++20", "-arch=compute_90a", "-ptx", "-I", _toolkit.get_include()]
    subprocess.run([toolkit / "bin" / "nvcc", *flags, source, "-o", ptx], check=True)

    pattern = "|".join(f"(?P<{name}>{text})" for name, text in EVENTS.items())
    events = " ".join(match.lastgroup for match in re.finditer(pattern, ptx.read_text()))
    assert "access fence store" in events
    assert "access store" not in events
