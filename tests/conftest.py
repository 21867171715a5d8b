import contextlib
import ctypes
import inspect
import logging
import multiprocessing
import os
from types import SimpleNamespace

import pytest
import torch

import torchlass
from support.cards import BY_NAME, running_as
from support.converting import DEVICES, kernels_on
from torchlass._plan.device import describe_device
from torchlass._runtime import native, routing

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
ISOLATED_SECONDS = 180
# PEFT imports bitsandbytes, which on some CPUs would download this kernel and run it.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=40, help="for each property-based test")
    parser.addoption("--seed", type=int, default=0, help="of the property-based tests")
    parser.addoption("--kernels", help="a library whose kernels replace those of the same names")
    parser.addoption("--card", choices=BY_NAME, help="GPU tests run as they would on this card")


def load_kernels(library):
    if library:
        ctypes.CDLL(library)


def pytest_configure(config):
    load_kernels(config.getoption("kernels"))


def as_card(name):
    return running_as(BY_NAME[name]) if name else contextlib.nullcontext()


def run_as_a_test(function, arguments, on_gpu, card):
    torch.manual_seed(0)
    with torchlass.flags(strict=on_gpu), as_card(on_gpu and card):
        try:
            function(**arguments)
        except pytest.fail.Exception as failure:
            # It is not an Exception, so a pool would not hand it back.
            raise AssertionError(str(failure)) from None


def pytest_pyfunc_call(pyfuncitem):
    """A fault poisons its process's CUDA context, and a hang would stop the whole run."""
    if pyfuncitem.get_closest_marker("isolated") is None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    on_gpu = pyfuncitem.get_closest_marker("gpu") is not None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchlass", "pytest"])
    with context.Pool(1, load_kernels, [pyfuncitem.config.getoption("kernels")]) as pool:
        task = pyfuncitem.obj, arguments, on_gpu, pyfuncitem.config.getoption("card")
        pool.apply_async(run_as_a_test, task).get(ISOLATED_SECONDS)
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    if not HAS_GPU:
        pytest.skip("needs a GPU of compute capability 8.0 or later")
    if native.unavailable_reason:
        pytest.fail(f"there is a GPU but no kernels: {native.unavailable_reason}")


@pytest.fixture(autouse=True)
def seeded_and_strict(request):
    """A GPU test fails if any call goes to torch, so a fallback cannot pass for a kernel."""
    torch.manual_seed(0)
    on_gpu = request.node.get_closest_marker("gpu")
    with (
        torchlass.flags(strict=True) if on_gpu else contextlib.nullcontext(),
        as_card(on_gpu and request.config.getoption("card")),
    ):
        yield
    # Workers share the GPU, and together their caches would fill it.
    if on_gpu and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def built():
    if native.unavailable_reason:
        pytest.skip(native.unavailable_reason)


@pytest.fixture
def hopper():
    if not describe_device(0).is_hopper:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def other_gpu(request, built):
    """See `on_other_gpus`."""
    with running_as(request.param):
        yield request.param


@pytest.fixture(params=["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, built):
    """The operators and their device: the public API on the GPU, or the CPU reference kernel."""
    if request.param == "cuda":
        return SimpleNamespace(ops=torchlass, device="cuda")
    return SimpleNamespace(ops=torch.ops.torchlass, device="cpu")


@pytest.fixture(params=DEVICES)
def device(request, built):
    with kernels_on(request.param):
        yield request.param


@pytest.fixture
def joining_at_any_size(monkeypatch):
    """Of the weights' gradients."""
    monkeypatch.setattr("torchlass._weights.dense_backward.FEWEST_TOGETHER", 1)


@pytest.fixture
def float32_on_the_reference_too(monkeypatch):
    """It has to come before `kernels_on`."""
    real = routing._missing_kernel

    def missing_kernel(device, dtype):
        is_taken = device.type == "cpu" and dtype in routing.KERNEL_DTYPES
        return None if is_taken else real(device, dtype)

    monkeypatch.setattr("support.converting._missing_kernel_but_for_the_device", missing_kernel)


@pytest.fixture
def reference_kernels(built):
    with kernels_on("cpu"):
        yield


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "torchlass")
    return caplog
