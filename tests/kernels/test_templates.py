"""Builds and runs the C++ tests in host/, which need a toolkit but no GPU."""

import subprocess
from pathlib import Path

import pytest

from torchlass._build.toolkit import find_toolkit

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize("source", sorted(TESTS.glob("host/*.cu")), ids=lambda path: path.stem)
def test_templates_on_the_host(source, tmp_path):
    toolkit = find_toolkit()
    if toolkit is None:
        pytest.skip("needs a CUDA toolkit")
    program = tmp_path / source.stem
    include = TESTS.parent / "csrc" / "include"
    subprocess.run(
        [
            toolkit / "bin" / "nvcc",
            "-std=c++20",
            "-arch=compute_80",
            "-I",
            include,
            source,
            "-o",
            program,
        ],
        check=True,
    )
    run = subprocess.run([program], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout
