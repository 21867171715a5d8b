"""Calls that go to torch, and how users find out."""

import copy
import io
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torchlass
from support.checking import assert_exact, integers

pytestmark = pytest.mark.filterwarnings("ignore:torchlass is running on torch's own ops")


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.complex64, torch.int64], ids=str
)
def test_cpu_tensors_give_torchs_result(dtype):
    x, weight, bias = (
        integers(*shape, dtype=dtype, device="cpu") for shape in [(4, 8), (3, 8), (3,)]
    )
    assert torch.equal(torchlass.linear(x, weight, bias), F.linear(x, weight, bias))
    assert torch.equal(torchlass.matmul(x, weight.T), x @ weight.T)
    assert torch.equal(
        torchlass.addmm(bias, x, weight.T, beta=2, alpha=3), 2 * bias + 3 * x @ weight.T
    )
    out = x.new_empty(4, 3)
    assert torchlass.matmul(x, weight.T, out=out) is out
    assert torch.equal(out, x @ weight.T)
    assert torchlass.configs(x, weight.T) == []


def test_out_dtype_on_the_cpu():
    x, weight = 16 * integers(4, 64, device="cpu") + 1, 16 * integers(3, 64, device="cpu") + 1
    y = torchlass.linear(x, weight, out_dtype=torch.float32)
    assert y.dtype == torch.float32
    assert_exact(y, x.double() @ weight.double().T)
    with pytest.raises(RuntimeError, match=r"out_dtype must be float32 or.*float16"):
        torchlass.linear(x, weight, out_dtype=torch.float16)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_out_dtype_never_narrows_the_operands(dtype):
    x = torch.ones(2, 2, dtype=dtype)
    with pytest.raises(RuntimeError, match=f"cannot hold a product in {dtype}"):
        torchlass.matmul(x, x, out_dtype=torch.float32)


def test_record_gives_the_shape_and_the_reason(built):
    with torchlass.record() as outer:
        torchlass.linear(torch.ones(2, 5, 8), torch.ones(3, 8))
        with torchlass.record() as inner:
            torchlass.matmul(torch.ones(2, 5, 8), torch.ones(2, 8, 7))
    torchlass.linear(torch.ones(8), torch.ones(3, 8))
    assert [(c.batch, c.m, c.n, c.k, c.config) for c in outer] == [
        (1, 10, 3, 8, None),
        (2, 5, 7, 8, None),
    ]
    assert str(inner).splitlines() == [
        "batch  m  n  k    dtype  ran on",
        "    2  5  7  8  float32  torch: the input is on the cpu device",
    ]


def test_strict_raises_and_is_restored(built):
    with pytest.raises(RuntimeError, match=r"strict=True.*cpu"), torchlass.flags(strict=True):
        torchlass.linear(torch.ones(8), torch.ones(3, 8))
    assert torchlass.linear(torch.ones(8), torch.ones(3, 8)).tolist() == [8, 8, 8]


def test_linear_module_is_a_drop_in():
    ours = torchlass.Linear(8, 3)
    torch.manual_seed(0)
    theirs = torch.nn.Linear(8, 3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    stored = io.BytesIO()
    torch.save(ours, stored)
    assert b"torchlass._" not in stored.getvalue()
    stored.seek(0)
    x = torch.randn(4, 8)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    for module in (
        ours,
        copy.deepcopy(ours),
        torch.load(stored, weights_only=False),
        torch.fx.symbolic_trace(ours),
        compiled,
    ):
        assert torch.equal(module(x), theirs(x))


def test_a_package_without_kernels_runs_on_torch_and_says_why_once(tmp_path):
    package = Path(torchlass.__file__).parent
    shutil.copytree(package, tmp_path / "torchlass", ignore=shutil.ignore_patterns("*.so"))
    script = (
        "import torch, torchlass\n"
        "print(torchlass.linear(torch.ones(8), torch.ones(1, 8)).item())\n"
        "print(torchlass.matmul(torch.ones(4), torch.ones(4)).item())\n"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert run.stdout.split() == ["8.0", "4.0"]
    assert run.stderr.count("running on torch's own ops") == 1
    assert ("without kernels" if torch.version.cuda else "without CUDA") in run.stderr


@pytest.mark.gpu
def test_gpu_calls_without_a_kernel_go_to_torch():
    class Tagged(torch.Tensor):
        pass

    x, weight = integers(4, 8), integers(3, 8)
    expected = F.linear(x, weight)
    with torchlass.flags(strict=False), torchlass.record() as calls:
        assert_exact(torchlass.linear(x.double(), weight.double()), expected)
        assert type(torchlass.linear(x.as_subclass(Tagged), weight)) is Tagged
        _, tangent = torch.func.jvp(lambda t: torchlass.linear(t, weight), (x,), (x,))
        assert_exact(tangent, expected)
        assert_exact(torch.vmap(torchlass.linear, (0, None))(x, weight), expected)
    assert [call.fallback.split()[0] for call in calls] == [
        "torch.float64",
        "Tagged",
        "torch.func",
        "torch.func",
    ]
