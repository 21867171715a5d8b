"""A norm is fused however it is written, and what only looks like one is not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import torchlass
from support.converting import WIDTH, Gemms, check_against_stock, on
from support.passes import Operators


def by_rsqrt(m, x):
    return (x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).type_as(x) * m.weight


def by_power(m, x):
    return x * torch.pow(x.pow(2).mean(-1, keepdim=True) + 1e-6, -0.5)


def by_division(m, x):
    return x / ((x * x).mean(dim=-1, keepdim=True) + 1e-6).sqrt() * (1 + m.weight)


def by_a_reciprocal(m, x):
    return 1 / torch.sqrt(1e-6 + torch.mean(x**2, -1, True)) * x


def by_the_variance(m, x):
    mean, variance = x.mean(dim=-1, keepdim=True), x.var(dim=-1, keepdim=True, unbiased=False)
    return m.weight * ((x - mean) / (variance + 1e-5) ** 0.5) + m.bias


def with_a_check(m, x):
    if x.size(-1) != WIDTH:
        raise ValueError(f"its width is {x.size(-1)}")
    return by_power(m, x)


def of_a_narrowed_stream(m, x):
    stream = (x.float() * 3).type_as(x)
    return F.layer_norm(stream.float(), (WIDTH,), m.weight.float()).type_as(stream) * stream


def whose_dtype_is_used_again(m, x):
    dtype = x.dtype
    return torch.tanh(by_power(m, x.float()).to(dtype) * m.weight).to(dtype)


SPELLINGS = {
    **{f.__name__: f for f in (by_rsqrt, by_power, by_division, by_a_reciprocal, by_the_variance)},
    **{f.__name__: f for f in (with_a_check, of_a_narrowed_stream, whose_dtype_is_used_again)},
    "rms_norm alone": lambda m, x: F.rms_norm(x, (x.size(-1),)),
    "rms_norm of a shape": lambda m, x: F.rms_norm(x, x.shape[-1:], m.weight),
    "rms_norm of a list": lambda m, x: F.rms_norm(x, [WIDTH], eps=1e-3),
    "layer_norm alone": lambda m, x: F.layer_norm(x, [x.shape[-1]]),
    "layer_norm with a weight": lambda m, x: F.layer_norm(x, (WIDTH,), m.weight),
    "layer_norm with a bias": lambda m, x: F.layer_norm(x, (WIDTH,), bias=m.bias),
    "its input last": lambda m, x: F.layer_norm(normalized_shape=(WIDTH,), input=x),
}
NEAR_MISSES = {
    "another power": lambda m, x: x * torch.pow(x.pow(2).mean(-1, keepdim=True) + 1e-6, -0.25),
    "a sum": lambda m, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "another axis": lambda m, x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
    "epsilon outside": lambda m, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-3),
    "not centred": lambda m, x: x * torch.rsqrt(x.var(-1, False, True) + 1e-6),
    "unbiased": lambda m, x: (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, True, True) + 1e-6),
    "divided the other way": lambda m, x: torch.div(
        other=x, input=torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    ),
    "two dimensions": lambda m, x: F.rms_norm(x, x.shape[-2:]),
}


class Computing(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.scale, self.formula = nn.Parameter(torch.randn(WIDTH)), formula

    def forward(self, x):
        return self.formula(self, x * self.scale).flip(0)


def passes_of(stock, run):
    ours = torchlass.convert(copy.deepcopy(stock))
    with Gemms() as ran:
        check_against_stock(ours, stock, run)
    return ran.passes["normalize"]


@pytest.mark.parametrize("name", SPELLINGS | NEAR_MISSES)
def test_spellings_of_a_norm(name, device):
    stock = Computing((SPELLINGS | NEAR_MISSES)[name]).to(device, torch.bfloat16)
    # Values this small show which epsilon is used.
    x = torch.randn(5, WIDTH, device=device) * torch.logspace(-3.5, 0, 5, device=device)[:, None]
    assert passes_of(stock, on(x)) == (name in SPELLINGS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_rms_norm_under_autocast(dtype, device):
    stock, x = Computing(SPELLINGS["rms_norm alone"]).to(device), torch.randn(5, WIDTH)
    ours, x = torchlass.convert(copy.deepcopy(stock.to(dtype))), x.to(device, dtype)
    with torch.autocast(device, torch.bfloat16), Gemms() as ran:
        torch.testing.assert_close(ours(x), stock(x), rtol=0.01, atol=0.01)
    assert ran.passes["normalize"] == 1


def test_a_norm_with_no_weights_is_widened_by_a_gpus_autocast(built):
    norm = torchlass.convert(nn.LayerNorm(WIDTH, elementwise_affine=False))
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode(), torch.no_grad():
            dtype = norm(torch.empty(3, WIDTH, device="cuda", dtype=torch.bfloat16)).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert dtype is torch.float32


def test_a_gated_norm_that_is_added_to_its_input(device):
    stock = Computing(lambda m, x: x + m.bias.sigmoid() * F.layer_norm(x, (WIDTH,)))
    x = torch.randn(1, WIDTH, device=device)
    assert passes_of(stock.to(device, torch.bfloat16), on(x)) == 1


def test_a_norm_is_compiled_with_a_symbolic_width(device):
    norm, graphs = torchlass.convert(nn.LayerNorm(WIDTH).to(device, torch.bfloat16)), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    x = torch.randn(5, WIDTH, device=device).bfloat16()
    compiled = torch.compile(lambda x: norm(x.neg()), fullgraph=True, dynamic=True, backend=backend)
    assert torch.equal(compiled(x), norm(-x)) and "torchlass.norm" in graphs[0]


def gate_of(m, x):
    return x * m.bias


GATES = {
    "silu": lambda m, x: by_rsqrt(m, x) * F.silu(gate_of(m, x)),
    "in float32": lambda m, x: (F.silu(gate_of(m, x).float()) * by_rsqrt(m, x)).to(x.dtype),
    "left in float32": lambda m, x: by_power(m, x) * F.gelu(gate_of(m, x).float()),
    "written out": lambda m, x: by_the_variance(m, x) * (x * torch.sigmoid(x)),
}
NOT_GATES = {
    "no activation": lambda m, x: by_rsqrt(m, x) * gate_of(m, x),
    "another function": lambda m, x: by_rsqrt(m, x) * torch.tanh(gate_of(m, x)),
    "of two tensors": lambda m, x: by_rsqrt(m, x) * (x * torch.sigmoid(gate_of(m, x))),
    "before the norm": lambda m, x: by_rsqrt(m, x * F.silu(gate_of(m, x))),
    "one that broadcasts": lambda m, x: by_rsqrt(m, x) * F.silu(m.bias),
    "of the norm itself": lambda m, x: (y := by_rsqrt(m, x)) * F.silu(y),
    "used again": lambda m, x: by_rsqrt(m, x) * (y := F.silu(gate_of(m, x))) + y,
}


@pytest.mark.parametrize("name", GATES | NOT_GATES)
def test_a_norm_with_a_gate(name, device):
    stock = Computing((GATES | NOT_GATES)[name]).to(device, torch.bfloat16)
    with Operators() as ran:
        passes_of(stock, on(torch.randn(5, WIDTH, device=device)))
    assert ran.counts["normalize_gated_backward"] == (name in GATES)


def modulated(normed, scale, shift):
    return normed * (1 + scale[:, None]) + shift[:, None]


class Modulating(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.conditioning, self.formula = nn.Linear(WIDTH, 2 * WIDTH), formula

    def forward(self, x, condition):
        scale, shift = self.conditioning(condition).chunk(2, dim=1)
        return x + self.formula(self.norm(x), scale, shift).flip(0)


class Elementwise(Gemms):
    """Also counts torch's products of whole activations."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.passes["mul"] += func.name() == "aten::mul.Tensor" and result.size(1) > 1
        return result


@pytest.mark.parametrize(
    ("formula", "samples", "is_fused"),
    [
        (modulated, 1, True),
        (lambda x, scale, shift: shift + (1 + scale)[:, None, :] * x, 1, True),
        (lambda x, scale, shift: (x.float() * (1 + scale.float()) + shift).type_as(x), 1, True),
        (modulated, 3, True),
        # With as many samples as positions, these go by the position.
        (lambda x, scale, shift: x * (1 + scale) + shift, WIDTH, False),
        (lambda x, scale, shift: x * (1 + scale[:, None]) + shift[0], 3, False),
        (lambda x, scale, shift: (x + shift) * (1 + scale), 1, False),
        (lambda x, scale, shift: x * (1 + scale.reshape(1, WIDTH, 1)) + shift, 1, False),
        (lambda x, scale, shift: x * (1 + scale) + shift + x, 1, False),
    ],
)
def test_a_modulated_norm(formula, samples, is_fused, device):
    stock = Modulating(formula).to(device, torch.bfloat16)
    x, condition = torch.randn(samples, WIDTH, WIDTH, device=device), torch.randn(samples, WIDTH)

    def run(model):
        weight = model.conditioning.weight
        return model(x.to(weight) * weight[0], condition.to(weight))

    assert passes_of(stock, run) == 1
    with Elementwise() as ran:
        torchlass.convert(stock)(x.bfloat16(), condition.to(device, torch.bfloat16))
    assert ran.passes["mul"] == (not is_fused)
