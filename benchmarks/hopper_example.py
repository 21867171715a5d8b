"""examples/hopper_gemm.cu beside cuBLAS and torchlass: python -m benchmarks.hopper_example"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

import torchlass
from torchlass._build.toolkit import find_toolkit
from torchlass._plan.timing import time_calls

from .checking import check_product
from .workloads import Workload

EXAMPLES = Path(__file__).parents[1] / "examples"
SIZE = 4096
# As a library, the example runs in the same race as its peers, and on the same operands.
SOURCE = """
#include "hopper_gemm.cu"
extern "C" void run(bfloat16* a, bfloat16* b, bfloat16* d, int size, cudaStream_t stream) {
  hopper_gemm(a, b, d, size, size, size, stream);
}
"""


def build_example() -> ctypes.CDLL:
    toolkit = find_toolkit()
    if toolkit is None:
        raise SystemExit("the example needs nvcc, and none was found")
    flags = ["-std=c++20", "-O2", "-gencode=arch=compute_90a,code=sm_90a", "-shared"]
    flags += ["-Xcompiler=-fPIC", f"-I{torchlass.get_include()}", f"-I{EXAMPLES}"]
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "example.cu"), Path(folder, "example.so")
        source.write_text(SOURCE)
        subprocess.run([toolkit / "bin" / "nvcc", *flags, source, "-o", output], check=True)
        library = ctypes.CDLL(str(output))
    library.run.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_void_p]
    library.run.restype = None
    return library


def main() -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise SystemExit("the example needs a Hopper GPU")
    library = build_example()

    def example(a: Tensor, b: Tensor) -> Tensor:
        d, stream = a.new_empty(SIZE, SIZE), torch.cuda.current_stream().cuda_stream
        library.run(a.data_ptr(), b.data_ptr(), d.data_ptr(), SIZE, stream)
        return d

    workload = Workload("example", "square", "linear", "bf16", SIZE, SIZE, SIZE)
    sets = [(a, other.T) for a, other in workload.operand_sets()]
    a, b = sets[0]
    check_product(example(a, b), a, b.T)

    sides = {
        "cuBLAS": torch.nn.functional.linear,
        "example": example,
        "torchlass": torchlass.linear,
    }
    calls = [lambda i, gemm=gemm: gemm(*sets[i % len(sets)]) for gemm in sides.values()]
    times = time_calls(calls, len(sets))
    print(f"{SIZE} x {SIZE} x {SIZE} in bfloat16, on {torch.cuda.get_device_name()}")
    for name, time in zip(sides, times, strict=True):
        print(f"{name:10}{time:7.1f} us, {times[0] / time:.2f} of cuBLAS's speed")


if __name__ == "__main__":
    main()
