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

from torchlass import _codegen, _toolkit
from torchlass._menu import FAMILIES

RUN_TESTS = (
    "import sys, pytest, torchlass._toolkit as toolkit\n"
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
        "gemm/scheduler.h",
        "ceil_div(args.depth(), tile_depth)",
        "larger(args.depth() / tile_depth, 1)",
        "hopper",
        "128x256x64",
        ["tests/test_kernels.py", "-k", "sizes_around and 128x256x64"],
    ),
    "a missing proxy fence": Fault(
        "epilogue/staging_ring.h",
        "arch::fence_async_proxy();",
        "",
        "hopper",
        "128x192x64",
        ["tests/test_kernels.py", "tests/test_fences.py", "-k", "(repeats and 128x192) or fence"],
    ),
    "a 32-bit offset": Fault(
        "core/tensor_ref.h",
        "data + (batch",
        "data + int(batch",
        "portable",
        "64x64x32",
        ["tests/test_hard_inputs.py", "-k", "past_32_bits and bfloat16"],
    ),
}


def is_caught(name, fault):
    with tempfile.TemporaryDirectory() as folder:
        include = shutil.copytree(_toolkit.get_include(), Path(folder, "include"))
        header = include / "torchlass" / fault.header
        assert fault.right in header.read_text(), f"{name} no longer fits {fault.header}"
        header.write_text(header.read_text().replace(fault.right, fault.wrong))

        structs = _codegen.kernel_structs("linear", FAMILIES["linear"], fault.kernel, "bfloat16")
        chosen = {kernel: struct for kernel, struct in structs.items() if fault.tile in kernel}
        source, library = Path(folder, "faulty.cu"), Path(folder, "faulty.so")
        source.write_text(_codegen.source_file(fault.kernel, chosen))
        flags = [*_toolkit.NVCC_FLAGS, *_toolkit.target_flags(fault.kernel), "-Xcompiler=-fPIC"]
        nvcc = _toolkit.find_toolkit() / "bin" / "nvcc"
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
