import contextlib
from types import SimpleNamespace

import pytest
import torch

import torchlass
from torchlass import _native

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    if not HAS_GPU:
        pytest.skip("needs a GPU of compute capability 8.0 or later")
    if _native.unavailable_reason:
        pytest.fail(f"there is a GPU but no kernels: {_native.unavailable_reason}")


@pytest.fixture(autouse=True)
def seeded_and_strict(request):
    """A GPU test fails if any call goes to torch, so a fallback cannot pass for a kernel."""
    torch.manual_seed(0)
    on_gpu = request.node.get_closest_marker("gpu")
    with torchlass.flags(strict=True) if on_gpu else contextlib.nullcontext():
        yield


@pytest.fixture
def built():
    if _native.unavailable_reason:
        pytest.skip(_native.unavailable_reason)


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, built):
    """The operators and their device: the public API on the GPU, or the CPU reference kernel."""
    if request.param == "cuda":
        return SimpleNamespace(ops=torchlass, device="cuda")
    return SimpleNamespace(ops=torch.ops.torchlass, device="cpu")
