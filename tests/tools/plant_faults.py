"""Shows that the tests can fail: python -m tests.tools.plant_faults

Each fault is planted in a copy of the templates. The kernels built from that copy take the real
ones' place in the registry, and the named tests must then fail.
"""

import concurrent.futures
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from torchlass._build import codegen, toolkit

RUN_TESTS = (
    "import sys, pytest, torchlass._build.toolkit as toolkit\n"
    "toolkit.get_include = lambda: sys.argv[1]\n"
    "sys.exit(pytest.main(sys.argv[2:]))"
)


class Fault(NamedTuple):
    header: str
    right: str
    wrong: str
    kernel: str
    tile: str
    tests: list[str]


FAULTS = {
    "a dropped K tail": Fault(
        "launch/arguments.h",
        "ceil_div(depth(i), tile_depth)",
        "larger(depth(i) / tile_depth, 1)",
        "hopper",
        "128x256x64",
        ["tests/kernels/test_kernels.py", "-k", "sizes_around and 128x256x64"],
    ),
    "a missing proxy fence": Fault(
        "epilogue/staging_ring.h",
        "arch::fence_async_proxy();",
        "",
        "hopper",
        "128x192x64",
        [
            "tests/kernels/test_kernels.py",
            "tests/kernels/test_fences.py",
            "-k",
            "(repeats and 128x192) or fence",
        ],
    ),
    "a 32-bit offset": Fault(
        "core/tensor_ref.h",
        "data + (unsigned(batch)",
        "data + int(unsigned(batch)",
        "portable",
        "64x64x32",
        ["tests/kernels/test_hard_inputs.py", "-k", "past_32_bits and bfloat16"],
    ),
}


def is_caught(name, fault):
    with tempfile.TemporaryDirectory() as folder:
        include = shutil.copytree(toolkit.get_include(), Path(folder, "include"))
        header = include / "torchlass" / fault.header
        assert fault.right in header.read_text(), f"{name} no longer fits {fault.header}"
        header.write_text(header.read_text().replace(fault.right, fault.wrong))

        chosen = [
            k for k in codegen.kernels("linear", fault.kernel, "bfloat16") if fault.tile in k.name
        ]
        source, library = Path(folder, "faulty.cu"), Path(folder, "faulty.so")
        source.write_text(codegen.source_file(fault.kernel, chosen))
        flags = [*toolkit.NVCC_FLAGS, *toolkit.target_flags(fault.kernel), "-Xcompiler=-fPIC"]
        nvcc = toolkit.find_toolkit() / "bin" / "nvcc"
        build = [nvcc, *flags, "-shared", "-I", include, source, "-o", library]
        subprocess.run(build, check=True, capture_output=True)

        options = ["-q", "--tb=no", "-p", "no:cacheprovider", f"--kernels={library}", *fault.tests]
        command = [sys.executable, "-c", RUN_TESTS, include, *options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    caught = done.returncode == 1 and " failed" in done.stdout
    print(f"{name}: {'caught' if caught else 'NOT CAUGHT'}\n{done.stdout}{done.stderr}", flush=True)
    return caught


def main():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        sys.exit(not all(list(pool.map(is_caught, FAULTS, FAULTS.values()))))


if __name__ == "__main__":
    main()
