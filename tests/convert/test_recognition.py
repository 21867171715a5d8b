"""Which forwards are fused, and that a fused one notices when it no longer holds."""

import copy
import functools
import math
import re
import time
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import torchlass
from support.converting import (
    HIDDEN,
    WIDTH,
    Gated,
    Gemms,
    Mlp,
    check_against_stock,
    forward_gemms,
    on,
    tokens,
)

pytestmark = pytest.mark.usefixtures("reference_kernels")

seen = []
use_activation = True


def module_computing(forward):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    module.a, module.b = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN, bias=False)
    module.packed, module.one = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(WIDTH, 1)
    module.down, module.norm = nn.Linear(HIDDEN, WIDTH), nn.LayerNorm(WIDTH)
    module.same, module.leaky = nn.Identity(), nn.LeakyReLU(inplace=True)
    module.table, module.p = [], 0.0
    return module


def pair(stock):
    stock = stock.bfloat16()
    return torchlass.convert(copy.deepcopy(stock)), stock


def python_gelu(x):
    return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def python_gelu_tanh(x):
    return 0.5 * x * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x**2)))


def rectify(x):
    return F.relu(x)


def gate_first(m, x):
    gate, up = m.packed(x).chunk(2, dim=-1)
    return m.down(F.silu(gate) * up)


def gate_last(m, x):
    up, gate = torch.chunk(m.packed(x), 2, -1)
    return m.down(up * F.gelu(gate))


def handwritten_silu(m, x):
    hidden = m.a(x)
    return m.down(m.b(x) * hidden * hidden.sigmoid())


def in_place(m, x):
    hidden = m.a(x)
    F.relu(hidden, inplace=True)
    return m.down(hidden)


FUSED = {
    "erf": (lambda m, x: m.down(python_gelu(m.a(x))), "down(gelu(a))"),
    "tanh": (lambda m, x: m.down(python_gelu_tanh(m.a(x))), "down(gelu_tanh(a))"),
    "relu2": (lambda m, x: m.down(m.a(x).relu() ** 2), "down(relu2(a))"),
    "gate is b": (lambda m, x: m.down(m.a(x) * F.silu(m.b(x))), "down(silu(b) * a)"),
    "handwritten silu": (handwritten_silu, "down(silu(a) * b)"),
    "gate first": (gate_first, "down(silu(packed) * packed)"),
    "gate last": (gate_last, "down(gelu(packed) * packed)"),
    "in place": (in_place, "down(relu(a))"),
    "no down": (lambda m, x: F.gelu(m.a(x)), "gelu(a)"),
    "gated, no down": (lambda m, x: F.gelu(m.a(x)) * m.b(x), "gelu(a) * b"),
    "norms around": (lambda m, x: m.norm(m.down(F.gelu(m.a(m.norm(x))))), "down(gelu(a))"),
    "idle dropout": (
        lambda m, x: m.down(F.dropout(F.gelu(m.a(x)), p=m.p, training=m.training)),
        "down(gelu(a))",
    ),
}


@pytest.mark.parametrize("case", FUSED)
def test_an_mlp_is_fused_however_it_is_written(case, log):
    forward, formula = FUSED[case]
    ours, stock = pair(module_computing(forward))
    assert any(
        re.fullmatch(f"fused as (LayerNorm, )?{re.escape(formula)}: the model", m)
        for m in log.messages
    )
    gemms = check_against_stock(ours, stock, on(tokens()))
    assert gemms["activation"] + gemms["gated"] == 1 and not gemms["torch"]


def is_new(x):
    return not seen


def leaks_to_a_global(m, x):
    hidden = F.gelu(m.a(x))
    seen.append(hidden)
    return m.down(hidden)


def leaks_to_itself(m, x):
    m.hidden = F.gelu(m.a(x))
    return m.down(m.hidden)


def leaks_to_a_list(m, x):
    m.table.append(x)
    return m.down(F.gelu(m.a(x)))


def drops_a_result(m, x):
    m.norm(x)
    return m.down(F.gelu(m.a(x)))


def swallows_errors(m, x):
    try:
        x = x.flip(0)
    except Exception:
        return m.down(F.gelu(m.a(x)))
    return x


def halves_along_tokens(m, x):
    gate, up = m.a(x).chunk(2, dim=0)
    return m.down(F.silu(gate) * up)


def changes_its_input(m, x):
    y = m.down(F.gelu(m.a(x)))
    F.relu(x, inplace=True)
    return y


def changes_what_a_child_returned(m, x):
    y = m.down(F.gelu(m.a(x)))
    alias = m.same(y)
    F.relu(y, inplace=True)
    return alias


def changes_both_halves(m, x):
    packed = m.packed(x)
    gate, up = packed.chunk(2, dim=-1)
    F.relu(packed, inplace=True)
    return m.down(F.silu(gate) * up)


def changes_the_input_between_layers(m, x):
    gate = m.a(x.detach())
    x.mul_(2)
    return m.down(F.silu(gate) * m.b(x))


def counts_its_calls(m, x):
    m.p += 1
    return m.down(F.gelu(m.a(x))) if m.p > 3 else x


def flip(m):
    m.p = not m.p


def sets_a_flag_in_a_method(m, x):
    flip(m)
    return m.down(F.gelu(m.a(x))) if m.p else x


def keeps_other_statements(m, x):
    first, *rest = [x * factor for factor in (1, 2, 3)]
    with torch.no_grad():
        scale = x.abs().max()
    while scale > 1:
        scale = scale / 2
    for index, part in enumerate(rest):
        if index:
            break
        first = first + part
    assert first.dim() > 1, f"{first.shape} is flat"
    return m.down(F.gelu(m.a(first))) * scale


def by_a_childs_type(m, x):
    return (
        m.down(F.gelu(m.a(x))) if isinstance(m.norm, nn.Identity) else m.down(m.a(x).relu() * 2) + x
    )


# No step may take the last layer with the first.
NEAR_MISSES = {
    "scaled hidden": lambda m, x: m.down(F.gelu(m.a(x)) * 1.5),
    "nearly 1": lambda m, x: m.down(F.gelu(m.a(x)) * 1.001),
    "nearly quick_gelu": lambda m, x: m.down((h := m.a(x)) * torch.sigmoid(1.7 * h)),
    "clamped": lambda m, x: m.down(F.silu(m.a(x).clamp(max=0.1)) * m.b(x)),
    "sum for product": lambda m, x: m.down(F.silu(m.a(x)) + m.b(x)),
    "two inputs": lambda m, x: m.down(F.silu(m.a(x)) * m.b(m.norm(x))),
    "broadcast gate": lambda m, x: m.down(F.silu(m.one(x)) * m.b(x)),
    **{
        function.__name__: function
        for function in (
            leaks_to_a_global,
            leaks_to_itself,
            swallows_errors,
            halves_along_tokens,
            changes_both_halves,
            changes_the_input_between_layers,
        )
    },
}
AMONG_OTHER_CODE = {
    "scaled input": lambda m, x: m.down(F.gelu(m.a(2 * x))),
    "scaled output": lambda m, x: m.down(F.gelu(m.a(x))) * 2,
    "a child changes a copy": lambda m, x: m.down(F.gelu(m.a(m.leaky(x * 1.0)))) + x,
    "by shape": lambda m, x: m.down(F.gelu(m.a(x))) if x.dim() == 3 else x,
    "by value": lambda m, x: m.down(F.gelu(m.a(x))) if x.sum() < 0 else x,
    "by dtype": lambda m, x: m.down(F.gelu(m.a(x))) if x.dtype != torch.float16 else x,
    "by dtype, with is": lambda m, x: x if x.dtype is torch.float16 else F.gelu(m.a(x)),
    "by a dtype's name": lambda m, x: x if "float16" in f"{x.dtype}" else F.gelu(m.a(x)),
    "by a tie": lambda m, x: x if m.a is m.b else F.gelu(m.a(x)),
    "by chance": lambda m, x: x if torch.rand(1) < 0.5 else F.gelu(m.a(x)),
    "by grad mode": lambda m, x: m.down(F.gelu(m.a(x))) if torch.is_grad_enabled() else x,
    "by a global": lambda m, x: m.down(F.gelu(m.a(x))) if not seen else x,
    "by an impure function": lambda m, x: m.down(F.gelu(m.a(x))) if is_new(x) else x,
    **{
        function.__name__: function
        for function in (
            leaks_to_a_list,
            drops_a_result,
            changes_its_input,
            changes_what_a_child_returned,
            counts_its_calls,
            sets_a_flag_in_a_method,
            keeps_other_statements,
        )
    },
}


@pytest.mark.parametrize("case", NEAR_MISSES | AMONG_OTHER_CODE)
def test_other_code_runs_as_it_would_have(case):
    seen.clear()
    stock = module_computing((NEAR_MISSES | AMONG_OTHER_CODE)[case]).half()
    ours = torchlass.convert(copy.deepcopy(stock))
    assert set(vars(ours)) == set(vars(stock)) and not seen and not ours.table
    if case in NEAR_MISSES:
        assert "fused as down(" not in str(torchlass.explain(ours))

    for call, x in enumerate(tokens(8, 4, 6, dtype=torch.float16)):
        effects = []
        for model in (ours, stock):
            torch.manual_seed(call)
            seen[:] = [x] * (call % 2)
            with torch.set_grad_enabled(call % 3 > 0 and case != "changes_both_halves"):
                output = model(given := x.clone() if call % 4 else x[0].clone())
            effects.append([output, given, [*seen], model.table, getattr(model, "hidden", x)])
        torch.testing.assert_close(*effects, rtol=0, atol=0.01)


def test_a_childs_type_may_choose_the_branch():
    ours, stock = pair(module_computing(by_a_childs_type))
    assert not check_against_stock(ours, stock, on(tokens()))["activation_gradient"]
    ours.norm = stock.norm = nn.Identity()
    assert check_against_stock(ours, stock, on(tokens()))["activation_gradient"] == 1


def test_sequential_is_fused_and_can_still_be_sliced_and_extended():
    layers = nn.Linear(WIDTH, HIDDEN), nn.ReLU(inplace=True), nn.Linear(HIDDEN, WIDTH), nn.Tanh()
    ours, stock = pair(nn.Sequential(*layers))
    x = tokens()
    assert check_against_stock(ours, stock, on(x))["activation_gradient"] == 1
    check_against_stock(ours[:1], stock[:1], on(x))
    check_against_stock(ours.append(nn.Sigmoid()), stock.append(nn.Sigmoid()), on(x))


def test_a_first_child_still_changes_the_input_in_place():
    ours, _ = pair(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, HIDDEN), nn.GELU()))
    x = tokens()
    expected = x.relu()
    assert forward_gemms(ours, x) == {"activation": 1}
    assert torch.equal(x, expected)


def test_a_norm_between_the_projections_leaves_only_the_activation_fused():
    ours, stock = pair(Mlp(norm=nn.LayerNorm(HIDDEN)))
    gemms = check_against_stock(ours, stock, on(tokens()))
    assert (gemms["activation"], gemms["activation_gradient"]) == (1, 0)


def test_dropout_is_fused_away_only_while_it_is_idle():
    ours, stock = pair(Mlp(dropout=0.5))
    x = tokens()

    def seeded(model):
        torch.manual_seed(2)
        return on(x)(model)

    for training in (True, False, True):
        gemms = check_against_stock(ours.train(training), stock.train(training), seeded)
        assert (gemms["activation"], gemms["activation_gradient"]) == (1, int(not training))


def test_functional_dropout_is_fused_in_evaluation_only():
    module = module_computing(FUSED["idle dropout"][0])
    module.p = 0.5
    ours, _ = pair(module)
    for training in (True, False):
        with Gemms() as gemms:
            ours.train(training)(tokens()).sum().backward()
        assert (gemms.counts["activation"], gemms.counts["activation_gradient"]) == (
            1,
            not training,
        )


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Adapted(nn.Module):
    """Like an adapter, it shows the weight of the layer inside."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    weight = property(lambda self: self.layer.weight)
    bias = property(lambda self: self.layer.bias)

    def forward(self, x):
        return 2 * self.layer(x)


def replace_forward(layer):
    layer.forward = functools.partial(lambda inner, x: 2 * inner(x), layer.forward)


CHANGES_TO_A_LAYER = {
    "forward hook": lambda m, n: m.get_submodule(n).register_forward_hook(lambda _, x, y: 2 * y),
    "pre-hook": lambda m, n: m.get_submodule(n).register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "backward hook": lambda m, n: m.get_submodule(n).register_full_backward_pre_hook(
        lambda _, grads: (2 * grads[0],)
    ),
    "wrapped": lambda m, n: setattr(m, n, Adapted(m.get_submodule(n))),
    "new forward": lambda m, n: replace_forward(m.get_submodule(n)),
    "parametrised": lambda m, n: parametrize.register_parametrization(
        m.get_submodule(n), "weight", Doubled()
    ),
    "pruned": lambda m, n: prune.l1_unstructured(m.get_submodule(n), "weight", 0.5),
}


def assert_same_results(ours, stock):
    """Compares outputs and gradients in float16, which is precise enough for a plain tolerance."""
    x = tokens(dtype=torch.float16).requires_grad_()
    results = []
    for model in (ours, stock):
        y = model(x)
        grads = torch.autograd.grad(y.sum(), [x, *model.parameters()], materialize_grads=True)
        results.append([y, *grads])
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=4e-3 * expected.abs().max().item()
        )


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["gate", "up", "down"])
@pytest.mark.parametrize("change", CHANGES_TO_A_LAYER)
def test_a_wrapped_hooked_or_parametrised_layer_is_called(change, name, when):
    stock = Gated().half()
    ours = copy.deepcopy(stock)
    if when == "after":
        torchlass.convert(ours)
    for model in (ours, stock):
        CHANGES_TO_A_LAYER[change](model, name)
    if when == "before":
        torchlass.convert(ours)
    assert_same_results(ours, stock)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (Gated, lambda m: setattr(m, "scale", 3.0)),
        (Gated, lambda m: setattr(m, "scale", nn.Parameter(torch.ones(()).half()))),
        (Gated, lambda m: setattr(m, "act", nn.Tanh())),
        (Gated, lambda m: m.act.register_forward_hook(lambda _, x, y: y + 1)),
        (Mlp, lambda m: setattr(m, "norm", nn.Tanh())),
        (Mlp, lambda m: m.drop.register_forward_hook(lambda _, x, y: y + 1)),
        (Mlp, lambda m: setattr(m.drop, "p", 1.0)),
        (Mlp, lambda m: setattr(m.fc1, "bias", None)),
    ],
)
def test_later_changes_are_honoured(make, change):
    stock = make().half()
    ours = torchlass.convert(copy.deepcopy(stock))
    change(ours), change(stock)
    assert_same_results(ours, stock)


@pytest.mark.parametrize("scale", [3.0, torch.tensor(1.0)])
def test_one_modules_multiplier_does_not_unfuse_another(scale):
    class Fresh(Gated):
        """No reading of it is left from another test."""

    scaled, plain = Fresh().half(), Fresh().half()
    scaled.scale = scale
    x = tokens(dtype=torch.float16)
    assert not forward_gemms(torchlass.convert(scaled), x)["gated"]
    assert forward_gemms(torchlass.convert(plain), x)["gated"] == 1


def double_weight(model, name):
    layer = model.get_submodule(name)
    layer.weight = nn.Parameter(2 * layer.weight.detach())


@pytest.mark.parametrize("change", [double_weight, CHANGES_TO_A_LAYER["forward hook"]])
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("erf", "a"),
        ("erf", "down"),
        ("gate is b", "a"),
        ("gate is b", "b"),
        ("gate first", "packed"),
        ("gate last", "packed"),
    ],
)
def test_a_layer_that_an_earlier_child_changes_is_honoured(case, name, change, log):
    mlp, formula = FUSED[case]
    stock = module_computing(lambda m, x: mlp(m, m.norm(x))).half()
    ours = torchlass.convert(copy.deepcopy(stock))
    assert f"fused as LayerNorm, {formula}: the model" in log.messages
    for model in (ours, stock):
        model.norm.register_forward_hook(lambda *_, model=model: change(model, name) and None)
        model.norm = nn.Sequential(model.norm)
    assert_same_results(ours, stock)


def test_a_hook_on_an_earlier_child_is_run():
    ours, stock = pair(module_computing(FUSED["norms around"][0]))
    for model in (ours, stock):
        model.norm.register_forward_hook(lambda _, x, y: 2 * y)
    assert not check_against_stock(ours, stock, on(tokens()))["torch"]
    assert "as norm is hooked" in str(torchlass.explain(ours))


def test_a_patched_class_is_honoured(monkeypatch):
    stock = Mlp().half()
    ours = torchlass.convert(copy.deepcopy(stock))
    monkeypatch.setattr(nn.GELU, "forward", lambda _, x: x.tanh())
    assert_same_results(ours, stock)
    monkeypatch.undo()
    monkeypatch.setattr(Mlp, "forward", lambda m, x: m.fc2(m.fc1(x)) + m.fc2.bias)
    assert_same_results(ours, stock)


@dataclass
class Options:
    """Like a model's config, it has an __eq__."""


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rebound", ["global", "flag", "closure", "module attribute", "options"])
def test_a_rebound_name_is_honoured(rebound, compiled, monkeypatch):
    finish = torch.square

    def forward(m, x):
        if m.options is None or not use_activation:
            return 2 * x
        return m.down(finish(rectify(m.a(x))))

    module = module_computing(forward)
    module.options = Options()
    ours, stock = pair(module)
    x = tokens()
    assert forward_gemms(ours, x) == {"activation": 1, "plain": 1}
    if compiled:
        torch.compiler.reset()
        ours.compile(fullgraph=True, backend="eager")
    before = ours(x)

    if rebound == "global":
        monkeypatch.setitem(globals(), "rectify", torch.tanh)
    elif rebound == "flag":
        monkeypatch.setitem(globals(), "use_activation", False)
    elif rebound == "closure":
        finish = torch.tanh
    elif rebound == "module attribute":
        monkeypatch.setattr(F, "relu", torch.tanh)
    else:
        ours.options = stock.options = None
    assert not torch.allclose(before, stock(x), rtol=0, atol=0.02)
    torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=0.02)


def test_fusion_resumes_when_a_hook_is_removed():
    ours, _ = pair(Gated())
    called = []
    for register, gemms in [
        (ours.up.register_forward_hook, {"activation": 1, "plain": 2}),
        (nn.modules.module.register_module_forward_hook, {"plain": 3}),
    ]:
        with register(lambda module, *_: called.append(module)):
            assert forward_gemms(ours, tokens()) == gemms
        assert ours.up in called
        called.clear()
        assert forward_gemms(ours, tokens()) == {"gated": 1, "plain": 1}


def test_other_arguments_go_to_the_modules_own_forward():
    ours, _ = pair(module_computing(lambda m, x, scale=1: m.down(F.gelu(m.a(x))) * scale))
    x = tokens()
    assert forward_gemms(lambda x: ours(x=x), x) == {"activation": 1, "plain": 1}
    assert not ours(x, scale=0).any() and not ours(x, 0).any()


def doubles_its_terms(m, x):
    for _ in range(40):
        x = x + x * torch.sigmoid(m.a(x))
    return x


def nests_two_ways(m, x):
    x = m.a(x)
    for _ in range(40):
        x = torch.sigmoid(x) + torch.tanh(x)
    return x


@pytest.mark.isolated
@pytest.mark.parametrize("forward", [doubles_its_terms, nests_two_ways])
def test_a_long_forward_is_judged_quickly(forward):
    module, start = module_computing(forward), time.process_time()
    assert type(torchlass.convert(module).a) is torchlass.Linear
    assert time.process_time() - start < 5
