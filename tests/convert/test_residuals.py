"""Sums after dropout or a scale are fused however they are written, and near misses are not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlass
from support.converting import (
    WIDTH,
    assert_as_accurate,
    output_and_gradients,
    without_cudnn_attention,
)
from support.passes import Operators

SAMPLES = 3
SUM, NORMED = {"add_residual": 1}, {"normalize_sum": 1}


def of_a_wider_stream(m, x, y, gate):
    return (x.float() + y.float() * gate[:, None].float()).type_as(x)


def as_in_a_dit(m, x, y, gate):
    rows = gate[:, None]
    return x + rows * (F.layer_norm(y, (WIDTH,)) * (1 + rows) + rows).sin()


def used_again(m, x, y, gate):
    dropped = m.dropout(y)
    return (x + dropped) * dropped


def whose_sum_is_used_again(m, x, y, gate):
    total = x + m.dropout(y)
    return m.norm(total) * total


def with_a_draw_between(m, x, y, gate):
    dropped, other = m.dropout(y), m.dropout(gate)
    return (x + dropped) * other[:, None]


# Each takes the module, the stream, a layer's result and a row for each sample.
FORMULAS = {
    "a module's dropout": (lambda m, x, y, gate: x + m.dropout(y), SUM),
    "a function's dropout": (lambda m, x, y, gate: F.dropout(y, 0.25) + x, SUM),
    "by keywords": (lambda m, x, y, gate: x.add(F.dropout(y, p=m.number, training=True)), SUM),
    "torch.dropout": (lambda m, x, y, gate: torch.add(x, torch.dropout(y, 0.5, True)), SUM),
    "a number": (lambda m, x, y, gate: x + y * m.number, SUM),
    "an integer": (lambda m, x, y, gate: 3 * y + x, SUM),
    "a vector": (lambda m, x, y, gate: x + m.vector * y, SUM),
    "a gate": (lambda m, x, y, gate: x + gate.unsqueeze(1) * y, SUM),
    "a gate, second": (lambda m, x, y, gate: y * gate[:, None].tanh() + x, SUM),
    "a modulation and a gate": (as_in_a_dit, SUM),
    "dropout and a vector": (lambda m, x, y, gate: x + m.dropout(y) * m.vector, SUM),
    "of a wider stream": (of_a_wider_stream, SUM),
    "into float32": (lambda m, x, y, gate: x.float() + m.dropout(y), SUM),
    "like a narrow cast": (lambda m, x, y, gate: (x + y * m.vector).type_as(x.half()), SUM),
    "whose sum is used again": (whose_sum_is_used_again, SUM),
    "a draw between": (with_a_draw_between, SUM),
    "a vector and a norm": (lambda m, x, y, gate: m.norm(x + y * m.vector), SUM),
    "dropout and a norm": (lambda m, x, y, gate: m.norm(m.dropout(y) + x), NORMED),
    "a number and a norm": (lambda m, x, y, gate: F.rms_norm(x + 0.5 * y, (WIDTH,)), NORMED),
    # Near misses.
    "a difference": (lambda m, x, y, gate: x - m.dropout(y), {}),
    "an alpha": (lambda m, x, y, gate: torch.add(x, m.dropout(y), alpha=2), {}),
    "used again": (used_again, {}),
    "in place": (lambda m, x, y, gate: x + F.dropout(y * 2, 0.5, True, True), {}),
    "all dropped": (lambda m, x, y, gate: x + F.dropout(y, 1.0), {}),
    "another dropout": (lambda m, x, y, gate: x + F.dropout1d(y, 0.5), {}),
    "a scale for each position": (lambda m, x, y, gate: x + y * gate, {}),
    "a scale for each row": (lambda m, x, y, gate: x + y * gate[:, :1, None], {}),
    "a stream that broadcasts": (lambda m, x, y, gate: gate + m.dropout(y) + gate, {}),
    "a transposed branch": (lambda m, x, y, gate: x + m.dropout(y.transpose(0, 1)), {}),
    "a part of an activation": (lambda m, x, y, gate: (y + 0.044715 * y.pow(3)).tanh(), {}),
    "a sum of products": (lambda m, x, y, gate: x * m.number + y * m.vector, {}),
}


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.layer, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout, self.norm = nn.Dropout(0.3), nn.LayerNorm(WIDTH)
        self.vector, self.number, self.formula = nn.Parameter(torch.randn(WIDTH)), 0.22, formula

    def forward(self, x):
        gate = self.gate(x.mean(1))
        return self.formula(self, x, self.layer(x).sin(), gate)


def compare(ours, stock, run):
    """Checks the converted model against the stock one, with one seed. Returns its fused passes."""

    def seeded(model):
        torch.manual_seed(1)
        return output_and_gradients(model, run)

    with Operators() as ran:
        found = seeded(ours)
    expected = seeded(stock)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert (found[name] - tensor).float().norm() <= 0.03 * tensor.float().norm(), name
    return {name: ran.counts[name] for name in (*SUM, *NORMED) if ran.counts[name]}


def pair(name, device, dtype=torch.bfloat16):
    stock = Block(FORMULAS[name][0]).to(device, dtype)
    x = torch.randn(SAMPLES, SAMPLES, WIDTH, device=device, dtype=dtype)
    return (
        torchlass.convert(copy.deepcopy(stock)),
        stock,
        lambda model: model(x * stock.vector.detach()),
    )


@pytest.mark.parametrize("name", FORMULAS)
def test_spellings(name, device):
    assert compare(*pair(name, device)) == FORMULAS[name][1]


def test_the_plan_follows_the_mode_and_the_numbers(device):
    ours, stock, run = pair("dropout and a norm", device)
    for dropout, passes in [(0.1, NORMED), (0.6, NORMED), (0.0, {}), (0.2, NORMED)]:
        ours.dropout.p = stock.dropout.p = dropout
        assert compare(ours, stock, run) == passes
    assert compare(ours.eval(), stock.eval(), run) == {}
    ours, stock, run = pair("a number", device)
    for number, passes in [(0.5, SUM), (-2, SUM), (torch.tensor(3.0), {})]:
        ours.number = stock.number = number
        assert compare(ours, stock, run) == passes


class Adding(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x, residual=None):
        return self.child(x) + residual


@pytest.mark.parametrize("make", [lambda: nn.Linear(WIDTH, WIDTH), lambda: nn.LayerNorm(WIDTH)])
def test_a_residual_of_none_raises_as_in_the_stock_model(make, device):
    ours = torchlass.convert(Adding(make()).to(device, torch.bfloat16))
    with pytest.raises(TypeError, match="NoneType"):
        ours(torch.ones(SAMPLES, WIDTH, device=device, dtype=torch.bfloat16))


def test_a_hook_on_the_dropout_runs(device):
    ours, stock, run = pair("dropout and a norm", device)
    for model in (ours, stock):
        model.dropout.register_forward_hook(lambda module, inputs, output: output * 3)
    assert compare(ours, stock, run) == {}


@pytest.mark.parametrize("name", ["dropout and a norm", "a vector", "a gate"])
def test_float32_weights_under_autocast(name, device):
    ours, stock, run = pair(name, device, torch.float32)
    assert compare(ours, stock, torch.autocast(device, torch.bfloat16)(run)) == FORMULAS[name][1]


@pytest.mark.parametrize(
    "name", ["dropout and a norm", "a number", "a gate", "a modulation and a gate"]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic, name, device):
    ours, stock, run = pair(name, device)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled, sides = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend=backend), []
    for model, call in [(ours, compiled), (stock, stock)]:
        torch.manual_seed(1)
        sides.append(output_and_gradients(model, lambda _, call=call: run(call)))
    torch.testing.assert_close(*sides, atol=0.1, rtol=0.05)
    assert "residual" in graphs[-1]


@pytest.mark.parametrize("name", ["dropout and a norm", "a gate"])
def test_exported(name, device):
    ours, stock, run = pair(name, device)
    program = torch.export.export(ours, (run(lambda x: x),))
    assert compare(program.module(), stock, run) == FORMULAS[name][1]
    with torch.no_grad():
        outputs = []
        for model in (program.run_decompositions({}).module(), ours):
            torch.manual_seed(1)
            outputs.append(run(model))
    assert torch.equal(*outputs)


class Overwriting(Block):
    def forward(self, x):
        y, gate = self.layer(x).neg(), self.gate(x.mean(1)).neg()
        total = (x.float() + y.float() * gate[:, None].float()).type_as(x)
        y.mul_(2), gate.mul_(2)
        return total


def test_a_factor_may_change_where_the_stock_model_saves_a_cast(device):
    stock, run = Overwriting(None).to(device, torch.bfloat16), pair("a gate", device)[2]
    assert compare(torchlass.convert(copy.deepcopy(stock)), stock, run) == SUM


class Decaying(Block):
    def forward(self, x):
        y, gate = self.layer(x), self.gate(x.mean(1)).detach()
        total = y + y.detach().sin() * gate[:, None]
        total = total * y
        gate.mul_(0.5)
        return total


def test_a_scale_may_change_if_the_branch_needs_no_gradient(device):
    stock, run = Decaying(None).to(device, torch.bfloat16), pair("a gate", device)[2]
    assert compare(torchlass.convert(copy.deepcopy(stock)), stock, run) == SUM


def flux():
    import diffusers

    sizes = dict(num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2)
    sizes |= dict(joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6))
    shapes = dict(hidden_states=(2, 6, 64), encoder_hidden_states=(2, 4, 8), timestep=(2,))
    shapes |= dict(pooled_projections=(2, 8), img_ids=(6, 3), txt_ids=(4, 3))
    return diffusers.FluxTransformer2DModel(**sizes), shapes


def wan(timesteps=(2,)):
    import diffusers

    sizes = dict(num_layers=1, num_attention_heads=2, attention_head_dim=24, ffn_dim=64)
    sizes |= dict(in_channels=4, out_channels=4, text_dim=16, freq_dim=16, rope_max_seq_len=8)
    shapes = dict(hidden_states=(2, 4, 2, 4, 4), encoder_hidden_states=(2, 5, 16))
    return diffusers.WanTransformer3DModel(**sizes), shapes | dict(timestep=timesteps)


@pytest.mark.parametrize(
    ("make", "gates", "modulations"),
    [(flux, 5, 6), (wan, 2, 2), (lambda: wan((2, 8)), 2, 2)],
    ids=["flux", "wan", "wan with a time for each token"],
)
@without_cudnn_attention()
def test_a_diffusion_transformer_on_two_samples(make, gates, modulations, device):
    stock, shapes = make()
    stock = nn.Module.to(stock, device, torch.bfloat16)
    inputs = {name: torch.randn(shape, device=device).bfloat16() for name, shape in shapes.items()}
    # Flux multiplies a timestep by 1000, and these stay exact in 16 bits.
    inputs["timestep"] = torch.randint(3, shapes["timestep"], device=device) / 8

    def run(model):
        dtype = model.proj_out.weight.dtype
        return model(**{name: x.to(dtype) for name, x in inputs.items()}).sample

    ours, wide = torchlass.convert(copy.deepcopy(stock)), copy.deepcopy(stock).float()
    with Modulations() as ran:
        found = output_and_gradients(ours, run)
    assert_as_accurate(found, *(output_and_gradients(model, run) for model in (stock, wide)))
    assert (ran.counts["add_residual"], ran.counts["modulations"]) == (gates, modulations)


class Modulations(Operators):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() == "torchlass::normalize" and args[1] is not None:
            self.counts["modulations"] += args[1].dim() > 1
        return super().__torch_dispatch__(func, types, args, kwargs)


def test_timms_layer_scale(device):
    import timm

    sizes = dict(img_size=32, depth=2, embed_dim=96, init_values=0.5)
    stock = timm.create_model("vit_base_patch16_224", **sizes).to(device, torch.bfloat16)
    images = torch.randn(3, 3, 32, 32, device=device)

    def run(model):
        return model(images.to(model.head.weight.dtype))

    ours, wide = torchlass.convert(copy.deepcopy(stock)), copy.deepcopy(stock).float()
    with Operators() as ran:
        found = output_and_gradients(ours, run)
    assert_as_accurate(found, *(output_and_gradients(model, run) for model in (stock, wide)))
    assert ran.counts["add_residual"] == ran.counts["add_residual_backward"] == 4
