"""fp8=True, against the same recipe in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchlass
from support.fp8 import E4M3, as_kept, error, product

# One rounding to bfloat16, and the few FP8 roundings that it tips the other way.
CLOSE = 6e-3


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fp8_gemms = self.other_gemms = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.fp8_gemms += func.name() == "torchlass::scaled_gemm"
        self.other_gemms += func.name().startswith(("torchlass::gemm", "aten::mm", "aten::addmm"))
        return func(*args, **(kwargs or {}))


def leaves(device, *shapes, dtype=torch.bfloat16):
    scaled = [
        torch.randn(s, device=device) * (s[-1] ** -0.5 if i else 1) for i, s in enumerate(shapes)
    ]
    return [tensor.to(dtype).requires_grad_() for tensor in scaled]


def layer_gradients(grad, x, weight):
    return product(grad, weight.T), product(grad.T, x.T), grad.double().sum(0)


@pytest.mark.parametrize("tokens", [1, 37, 256])
@pytest.mark.parametrize(("n", "k"), [(256, 128), (131, 203)])
def test_linear(device, tokens, n, k):
    x, weight, bias, residual = inputs = leaves(device, (tokens, k), (n, k), (n,), (tokens, n))
    grad = torch.randn_like(residual)
    with Launches() as launches:
        y = torchlass.linear(x, weight, bias, residual=residual, fp8=True)
        found = torch.autograd.grad(y, inputs, grad)
    assert (launches.fp8_gemms, launches.other_gemms) == (3, 0)
    exact = product(x, weight) + bias + residual, *layer_gradients(grad, x, weight), grad.double()
    assert max(map(error, (y, *found), exact)) < CLOSE


def mlp_by_the_recipe(x, first, last, grad):
    """The output and every gradient. Backward has the pre-activations in FP8."""

    def hidden_of(pre):
        return F.silu(pre[0]) * (pre[1] if len(pre) > 1 else 1)

    pre = [(product(x, w) + b).detach().bfloat16().double() for w, b in first]
    y = product(hidden_of(pre), last[0]) + last[1] + x
    hidden = hidden_of(pre := [as_kept(tensor).requires_grad_() for tensor in pre])
    of_hidden, *of_last = layer_gradients(grad, hidden, last[0])
    of_pre = torch.autograd.grad(hidden, pre, of_hidden.bfloat16().double())
    of_first = [layer_gradients(g, x, w) for g, (w, _) in zip(of_pre, first, strict=True)]
    of_x, of_weights, of_biases = zip(*of_first, strict=True)
    return y, sum(of_x) + grad, *of_weights, of_last[0], *of_biases, of_last[1]


@pytest.mark.parametrize("function", [torchlass.mlp, torchlass.gated_mlp])
@pytest.mark.parametrize("recompute", [False, True])
def test_mlps(device, function, recompute):
    count = 1 + (function is torchlass.gated_mlp)
    shapes = (77, 136), *[(200, 136)] * count, (136, 200), *[(200,)] * count, (136,)
    x, *parameters = inputs = leaves(device, *shapes)
    *first, last = zip(parameters[: count + 1], parameters[count + 1 :], strict=True)
    grad = torch.randn_like(x)
    with Launches() as launches:
        y = function(*inputs, activation="silu", residual=x, recompute=recompute, fp8=True)
        found = torch.autograd.grad(y, inputs, grad)
    assert (launches.fp8_gemms, launches.other_gemms) == (6 + recompute, 0)
    assert max(map(error, (y, *found), mlp_by_the_recipe(x, first, last, grad))) < 2 * CLOSE


GATED = (2, 20, 64), (96, 64), (96, 64), (64, 96)


@pytest.mark.parametrize(("trained", "gemms"), [([0], 4), ([1], 4), ([3], 3), ([1, 2], 4), ([], 2)])
def test_a_frozen_operand_costs_no_gemm(device, trained, gemms):
    inputs = leaves(device, *GATED)
    y = torchlass.gated_mlp(*inputs, fp8=True)
    expected = torch.autograd.grad(y.sum(), inputs)
    inputs = [tensor.detach().requires_grad_(i in trained) for i, tensor in enumerate(inputs)]
    with Launches() as launches:
        again = torchlass.gated_mlp(*inputs, fp8=True)
        if trained:
            again.sum().backward()
    assert launches.fp8_gemms == gemms and torch.equal(again, y)
    assert all(error(inputs[i].grad, expected[i].double()) < 1e-3 for i in trained)


def test_the_input_is_saved_in_fp8(device):
    x, weight = leaves(device, (256, 128), (128, 128))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torchlass.linear(x, weight, fp8=True).relu_()
    assert [t.dtype for t in saved[:3]] == [weight.dtype, E4M3, torch.float32]
    assert saved[0] is weight and saved[1].numel() == x.numel()


def test_an_mlp_saves_nothing_of_its_own_in_sixteen_bits(device):
    x, *weights = leaves(device, *GATED)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torchlass.gated_mlp(x, *weights, fp8=True)
    own = [t.dtype for t in saved if not any(t is weight for weight in weights)]
    assert own == [E4M3, torch.float32] * 3


def test_autocast_reads_and_writes_float32(device):
    x, weight, bias, residual = inputs = leaves(
        device, (40, 64), (72, 64), (72,), (40, 72), dtype=torch.float32
    )
    with torch.autocast(device, torch.bfloat16):
        assert torchlass.linear(x, weight, bias, fp8=True).dtype == torch.bfloat16
        y = torchlass.linear(x, weight, bias, residual=residual, fp8=True)
    grad = torch.randn_like(y)
    found = y, *torch.autograd.grad(y, inputs[:3], grad)
    exact = product(x, weight) + bias + residual, *layer_gradients(grad, x, weight)
    assert all(tensor.dtype == torch.float32 for tensor in found)
    assert max(map(error, found, exact)) < 3e-4


def test_an_activation_and_a_transposed_weight(device):
    x, weight = leaves(device, (3, 5, 64), (64, 72))
    y = torchlass.linear(x, weight.T, activation="relu", out_dtype=torch.float32, fp8=True)
    assert error(y.flatten(0, 1), product(x.flatten(0, 1), weight.T).relu()) < 3e-4


def test_zeros_stay_zeros_and_what_is_not_finite_spreads(device):
    x, weight = leaves(device, (4, 256), (16, 256), dtype=torch.float16)
    with torch.no_grad():
        x[0], x[1, 5], x[2, 200] = 0, torch.inf, torch.nan
    y = torchlass.linear(x, weight, fp8=True)
    assert not y[0].any() and not y[1:3].isfinite().any() and y[3].isfinite().all()
    # A gradient scaler must see an overflow.
    y = torchlass.linear(x[3:], weight, fp8=True)
    y.backward(torch.full_like(y, torch.inf))
    assert not weight.grad.isfinite().any()


def test_checkpointed_and_compiled_give_the_same_bits(device):
    def step(*tensors):
        y = torchlass.gated_mlp(*tensors, fp8=True)
        return torchlass.linear(y, tensors[1], fp8=True)

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (20, 90):
        inputs, results = leaves(device, (2, tokens, 64), *GATED[1:]), []
        for run in (step, compiled, lambda *t: checkpoint(step, *t, use_reentrant=False)):
            y = run(*inputs)
            results.append((y, *torch.autograd.grad(y, inputs, y.detach())))
        assert all(all(map(torch.equal, result, results[0])) for result in results[1:])


@pytest.mark.gpu
def test_a_cuda_graph_takes_new_scales(hopper):
    inputs = leaves("cuda", *GATED)

    def step():
        y = torchlass.gated_mlp(*inputs, fp8=True)
        return y.detach(), *torch.autograd.grad(y, inputs, y.detach())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    inputs[0].data *= 100
    graph.replay()
    assert all(map(torch.equal, captured, step()))


def test_errors(device):
    x, weight = leaves(device, (4, 100), (8, 120))
    with pytest.raises(RuntimeError, match="inner dimensions"):
        torchlass.linear(x, weight, fp8=True)
    with pytest.raises(RuntimeError, match="dtype"):
        torchlass.linear(x, weight[:, :100].half(), fp8=True)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        y = torchlass.linear(x, weight[:, :100], fp8=True)
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_on_the_cpu_it_is_torchs():
    x, weight = leaves("cpu", (4, 16), (8, 16))
    assert torch.equal(torchlass.linear(x, weight, fp8=True), F.linear(x, weight))
