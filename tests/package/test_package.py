"""The package as a new user meets it: import, command line, headers and another torch."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torchlass
from torchlass._build import toolkit

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, **environment):
    command, variables = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)


def test_import_is_quick_and_leaves_cuda_alone():
    script = (
        "import time, torch; start = time.process_time(); import torchlass\n"
        "print(time.process_time() - start, torch.cuda.is_initialized())"
    )
    python("-c", script, PYTHONDONTWRITEBYTECODE="")  # Writes the bytecode, as an install does.
    seconds, started_cuda = python("-c", script, OMP_NUM_THREADS="1").stdout.split()
    assert float(seconds) < 0.3 and started_cuda == "False"


def test_info_gives_versions_and_kernels(built):
    lines = python("-m", "torchlass", "info").stdout
    assert torch.__version__ in lines
    assert re.search(r"^kernels +\d+ Hopper and [1-9]\d* portable, for ", lines, re.MULTILINE)
    assert re.search(r"^GPU.*(runs the \w+ kernels|finds none)", lines, re.MULTILINE)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (["8", "0", "8"], "'0' is not a positive integer"),
        (["8", "8", "4k"], "'4k' is not a positive integer"),
        (["8", "8", "8"], "bench needs a GPU"),
    ],
)
def test_bench_says_what_is_wrong(sizes, message):
    run = python("-m", "torchlass", "bench", *sizes, CUDA_VISIBLE_DEVICES="")
    assert run.returncode != 0 and message in run.stderr and "Traceback" not in run.stderr


@pytest.mark.gpu
def test_bench_times_all_three_gemms():
    lines = python("-m", "torchlass", "bench", "2048", "1024", "1024").stdout
    rows = re.findall(
        r"^(\w[a-z ]+?) +[\d.]+ +[\d.]+ +[\d.]+  (?:hopper|portable) ", lines, re.MULTILINE
    )
    assert rows == ["forward", "input gradient", "weight gradient"]


@pytest.fixture
def installed_for_another_torch(built, tmp_path):
    package = tmp_path / "site packages" / "torchlass"
    shutil.copytree(ROOT / "torchlass", package, ignore=shutil.ignore_patterns("_C_*"))
    shutil.copytree(toolkit.source_root(), package / "csrc")
    script = (
        "import torch, torchlass; x = torch.ones(1, 8, dtype=torch.half)\n"
        "print(torchlass.linear(x, x).item(), torchlass._runtime.native.unavailable_reason)\n"
        "print(torch.ops.torchlass.linear(x, x).item())"
    )
    cache = str(tmp_path / "cache")
    return lambda **environment: python(
        "-c", script, cwd=package.parent, TORCH_EXTENSIONS_DIR=cache, **environment
    )


def test_the_binding_is_rebuilt_once_for_another_torch(installed_for_another_torch):
    first, second = installed_for_another_torch(), installed_for_another_torch()
    assert first.stdout.split() == second.stdout.split() == ["8.0", "None", "8.0"], first.stderr
    assert "building its binding" in first.stderr and "building" not in second.stderr


def test_without_a_toolkit_the_warning_gives_the_command(installed_for_another_torch, tmp_path):
    run = installed_for_another_torch(CUDA_HOME=str(tmp_path))
    assert run.stdout.startswith("8.0")
    assert "no nvcc was found" in run.stderr and "pip install --no-build-isolation" in run.stderr


@pytest.mark.parametrize(
    ("arch_list", "architectures", "runs_on"),
    [
        ("", ("80", "90", "PTX"), [(8, 0), (8, 9), (9, 0), (12, 0)]),
        ("9.0a", ("90",), [(9, 0)]),
        ("7.5 8.6", ("86",), [(8, 9)]),
        ("8.0;8.6+PTX", ("80", "86", "PTX"), [(8, 0), (8, 9), (9, 0), (12, 0)]),
    ],
)
def test_the_arch_list_decides_which_gpus_run(arch_list, architectures, runs_on, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert toolkit.requested_architectures() == architectures
    gpus = [(7, 5), (8, 0), (8, 9), (9, 0), (12, 0)]
    assert [gpu for gpu in gpus if toolkit.can_run(architectures, gpu)] == runs_on


@pytest.mark.parametrize(
    ("present", "architectures"),
    [
        ([(9, 0), (9, 0)], ("90",)),
        ([(8, 9), (7, 5), (8, 0)], ("80", "89")),
        ([(12, 0), (10, 0)], ("100", "120")),
        ([(12, 0), (13, 0)], ("120", "PTX")),
        ([(7, 5)], ("80", "90", "PTX")),
    ],
)
def test_by_default_the_gpus_that_are_present_are_built_for(present, architectures, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", present.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", present.__getitem__)
    monkeypatch.setattr(toolkit, "_known_architectures", lambda: ["80", "89", "90", "100", "120"])
    assert toolkit.requested_architectures() == architectures


def test_gpus_that_start_kernels_early_get_code_that_waits():
    flags = toolkit.target_flags("portable", ("86", "90", "120", "PTX"))
    assert [flag.removeprefix("-gencode=arch=") for flag in flags] == [
        "compute_80,code=sm_86",
        "compute_90,code=sm_90",
        "compute_90,code=sm_120",
        "compute_80,code=compute_80",
        "compute_90,code=compute_90",
    ]


def build_example(name, folder, *flags):
    """The program, and what the compiler said."""
    root = toolkit.find_toolkit()
    if root is None:
        pytest.skip("needs a CUDA toolkit")
    program, source = folder / name, ROOT / "examples" / f"{name}.cu"
    command = [root / "bin" / "nvcc", "-std=c++20", *flags, "-I", torchlass.get_include(), source]
    build = subprocess.run([*command, "-o", program], capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    return program, build.stdout + build.stderr


@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_standalone_program_builds_against_the_headers(runs, tmp_path):
    program, _ = build_example("standalone", tmp_path, "-arch=sm_80")
    assert program.exists()
    if runs:
        assert subprocess.check_output([program], text=True) == "The GPU and the host agree.\n"


@pytest.fixture(scope="module")
def hopper_example(tmp_path_factory):
    flags = ["-O2", "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v"]
    program, report = build_example("hopper_gemm", tmp_path_factory.mktemp("example"), *flags)

    def run(*sizes):
        # A mistake with a barrier hangs the kernel.
        command = [program, *map(str, sizes)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return SimpleNamespace(run=run, report=report)


def test_the_hopper_example_neither_spills_nor_serialises_wgmma(hopper_example):
    assert re.findall(r"(\d+) bytes (?:stack|spill)", hopper_example.report) == ["0"] * 3
    assert not re.search(r"C75\d\d", hopper_example.report)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((8, 8), "give the sizes M, N and K"),
        ((0, 8, 8), "must be positive"),
        ((8, 12, 8), "multiples of 8"),
        ((8, 8, 12), "multiples of 8"),
    ],
)
def test_the_hopper_example_says_what_is_wrong(sizes, message, hopper_example):
    run = hopper_example.run(*sizes)
    assert run.returncode == 2 and message in run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 8, 8),
        (200, 136, 72),
        # Several tiles for each block, a short last band, and tiles that end in mid-lap.
        (4500, 2600, 328),
        (4500, 2600, 64),
        (4096, 4096, 4096),
    ],
)
def test_the_hopper_example_is_exact(m, n, k, hopper, hopper_example):
    run = hopper_example.run(m, n, k)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.fullmatch(rf"0 of {m * n} outputs are wrong\. A GEMM takes [\d.]+ us\.\n", run.stdout)


@pytest.mark.parametrize(
    ("release", "is_enough"), [("12.4", False), ("12.10", True), ("13.0", True)]
)
def test_an_old_toolkit_is_named_before_the_build(release, is_enough, tmp_path):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    refusal = pytest.raises(RuntimeError, match=rf"or later, but the toolkit in .* is {release}")
    with contextlib.nullcontext() if is_enough else refusal:
        toolkit.check_version(tmp_path)
