"""Ordinary Python around an MLP does in a converted module what it does in the stock one."""

import collections
import functools
import gc
import importlib.util
import math
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlass
from support.converting import HIDDEN, WIDTH, forward_gemms, tokens

pytestmark = pytest.mark.usefixtures("reference_kernels")

gain = 3.0


class Counter:
    count = 0

    def tick(self):
        self.count += 1

    def add(self, amount):
        self.count += amount


class Router(nn.Module):
    def __init__(self, counter):
        super().__init__()
        self.counter, self.penalty = counter, None

    def forward(self, x):
        self.counter.tick()
        self.penalty = x.abs().mean()
        return x


class RmsNorm(nn.Module):
    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)
        self.down, self.qkv = nn.Linear(HIDDEN, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.drop, self.norm, self.counter = nn.Dropout(0.5).eval(), RmsNorm(), Counter()
        self.deep = nn.Sequential(nn.Sequential(Router(self.counter)))
        self.tap, self.tapped = nn.Sequential(nn.Sequential(nn.Tanh())), None
        self.tap.register_forward_hook(self.keep_output)
        self.scales, self.queue, self.flag = (2.0, 3.0), collections.deque(), False
        self.stream, self.meters, self.processor = iter(range(3)), [Counter()], Processor()

    def keep_output(self, module, inputs, output):
        self.tapped = output

    def mlp(self, x):
        return self.down(F.gelu(self.a(x)))

    @functools.cached_property
    def ones(self):
        return torch.ones(WIDTH, dtype=self.a.weight.dtype)

    @property
    def flipped(self):
        self.flag = not self.flag
        return self.flag


def module_computing(forward):
    """It is converted in float32, since a model is often moved afterwards."""
    kind, models = type("Custom", (Base,), {"forward": forward}), []
    for prepare in (torchlass.convert, lambda model: model):
        torch.manual_seed(0)
        models.append(prepare(kind()).half())
    return models


def outcome_of(model, seed):
    torch.manual_seed(seed)
    x = tokens(dtype=torch.float16).requires_grad_()
    try:
        y = model(x * 1)
    except (ValueError, TypeError) as error:
        return type(error)
    return [y, *torch.autograd.grad(y.sum(), x), model.counter.count, model.meters[0].count]


def assert_alike(ours, stock):
    for seed in range(3):
        actual, expected = outcome_of(ours, seed), outcome_of(stock, seed)
        if isinstance(actual, type) or isinstance(expected, type):
            assert actual is expected
        else:
            torch.testing.assert_close(actual, expected, rtol=0.01, atol=0.02)


def flip(m):
    m.flag = not m.flag


def wake(m):
    for child in m.children():
        child.train()


def scaled(x, scale=0.5):
    return x if scale is None else x * scale


def viewed(x):
    return x.swapaxes(0, 0)


def counting_in_a_closure():
    count = 0

    def tick():
        nonlocal count
        count += 1

    def counts_in_a_closure(m, x):
        before = count
        tick()
        return m.mlp(x) * (1 if count > before else -1)

    return counts_in_a_closure


def reads_what_a_deep_child_wrote(m, x):
    y, router = m.mlp(m.deep(x)), m.deep[0][0]
    return y if router.penalty is None else y + router.penalty


def shares_a_counter_with_a_child(m, x):
    y = m.mlp(m.deep(x))
    return y if m.counter.count % 2 else -y


def reads_what_a_hook_wrote(m, x):
    y = m.mlp(m.tap(x))
    return y if m.tapped is None else y + m.tapped


def sets_a_flag_inside_with(m, x):
    with torch.no_grad():
        flip(m)
    return m.mlp(x) * (1 if m.flag else -1)


def sets_a_flag_in_a_property(m, x):
    y = m.mlp(x) * (1 + m.flipped)
    return y if m.flag else -y


def sets_a_flag_by_name(m, x):
    for name in ["flag"]:
        setattr(m, name, not getattr(m, name))
    return m.mlp(x) * (1 if m.flag else -1)


def turns_dropout_on(m, x):
    wake(m)
    return m.drop(m.mlp(x))


def hooks_a_layer_for_one_call(m, x):
    handle = m.a.register_forward_hook(doubling)
    y = m.mlp(x)
    handle.remove()
    return y


def doubling(module, inputs, output):
    return 2 * output


def gives_a_layer_a_bias(m, x):
    m.a.bias = nn.Parameter(torch.ones(HIDDEN).half())
    y = m.mlp(x)
    m.a.bias = None
    return y


def gives_a_layer_a_bias_inside_with(m, x):
    with torch.no_grad():
        m.b.bias = None if m.b.bias is not None else nn.Parameter(torch.ones(HIDDEN).half())
    return m.down(F.gelu(m.b(x)))


def switches_autocast_on(m, x):
    torch.set_autocast_enabled("cpu", True)
    y = m.mlp(x)
    torch.set_autocast_enabled("cpu", False)
    return y


def changes_what_a_generator_sees(m, x):
    for _, part in enumerate(x * factor for factor in (1, 2)):
        x = x + part
    return m.mlp(x)


def assigns_in_a_generator(m, x):
    found = any((last := size) > 4 for size in x.shape)
    return m.mlp(x) * (last if found else 1)


def fills_a_deque(m, x):
    with torch.no_grad():
        m.queue.append(x)
    return m.mlp(x) * (1 if len(m.queue) > 1 else -1)


def loops_over_a_tuple_call(m, x):
    for scale in tuple(m.scales):
        x = m.mlp(x) * scale
    return x


def deletes_inside_with(m, x):
    with torch.no_grad():
        magnitudes = x.abs()
        peak = magnitudes.max()
        del magnitudes
    return m.mlp(x) / peak


def captures_in_match(m, x):
    size = 1
    match tuple(x.shape):
        case (size, *_):
            pass
    return m.mlp(x) * size


def shadows_a_global_in_a_comprehension(m, x):
    parts = [x * gain for gain in (1, 2)]
    return m.mlp(parts[1]) * gain


def has_a_lambda_for_a_default(m, x, finish=lambda gain: gain):
    return finish(m.mlp(x)) * gain


def names_a_parameter_like_a_plan(m, x, _v0=2.0, _m0=3.0):
    return m.mlp(x) * _v0 * _m0


def checks_the_rank_by_unpacking(m, x):
    _rows, _columns = x.shape
    return m.mlp(x)


def ignores_what_a_method_returns(m, x):
    x.dim() > 1 and m.meters[0].add(1)
    _ = m.meters[0].add(10)
    return m.mlp(x)


def changes_the_sizes_of_a_split(m, x):
    sizes = [WIDTH, WIDTH, WIDTH]
    sizes[0], sizes[2] = 8, 24
    q, k, v = m.qkv(x).split(sizes, dim=-1)
    return q.sum(-1) + 2 * k.sum(-1) - v.sum(-1)


def normalises_by_an_older_value(m, x):
    squares = (x + 1).pow(2).mean(-1, keepdim=True)
    x.mul_(3)
    return (x + 1) * torch.rsqrt(squares + 1e-6)


def changes_the_stream_by_another_name(m, x):
    stream = x.view(-1, WIDTH)
    y = m.mlp(m.norm(stream))
    x.mul_(2)
    return stream + y


def changes_a_norms_input_by_its_old_name(m, x):
    residual = x = x * 2
    x += 1
    residual += m.mlp(m.norm(x))
    return residual


def changes_what_a_helper_viewed(m, x):
    x += m.mlp(m.norm(viewed(x)))
    return x


def by_size(m, x):
    if x.sum() > 0:
        if x.size(0) > 100:
            return x
        x = x * 2
    elif x.sum() < -5:
        return -m.mlp(x), None
    return m.mlp(x), x


def returns_early_in_a_helper(m, x):
    y, doubled = by_size(m, x)
    return y if doubled is None else y + doubled


def first_large(m, x):
    for scale in m.scales:
        if x.sum() * scale > 8:
            return m.mlp(x) * scale
    return m.mlp(x)


def checks_between_layers(m, x):
    gate = m.a(x)
    if gate.sum() > 0:
        raise ValueError
    return m.down(F.silu(gate) * m.b(x))


def imports_inside(m, x):
    from math import pi as gain

    from torch.nn.functional import gelu

    return m.down(gelu(m.a(x))) * gain


def test_an_import_inside_a_forward_is_followed(monkeypatch):
    ours, stock = module_computing(imports_inside)
    assert forward_gemms(ours, tokens(dtype=torch.float16))["activation"] == 1
    monkeypatch.setattr(F, "gelu", torch.tanh)
    assert_alike(ours, stock)


def checks_before_a_view(m, x):
    gate = m.a(x)
    if gate.size(1) != 5:
        raise ValueError
    other = x.view(-1, 5, WIDTH)
    return m.down(F.silu(gate) * m.b(x)) + other


def with_a_scale(m, x, scale=1.0):
    return m.mlp(x) * scale


def passing(**keywords):
    return lambda m, x: with_a_scale(m, x, **keywords)


class Processor:
    def __init__(self):
        self.calls = 0

    def __call__(self, m, x):
        self.calls += 1
        return m.mlp(x) * (1 if self.calls % 2 else -1)


CASES = {
    "a return in a loop": lambda m, x: -first_large(m, x),
    "a keyword": passing(scale=-2.0),
    "no keyword": passing(),
    "an unknown keyword": passing(size=2),
    "a keyword twice": passing(x=2),
    "a processor": lambda m, x: m.processor(m, x) + 3 * m.processor(m, x * 2),
    "cached property": lambda m, x: m.mlp(x) * m.ones,
    "iterator": lambda m, x: m.mlp(x) * len(tuple(m.stream)),
    "a literal beside is": lambda m, x: scaled(m.mlp(x)),
    "math of a tensor": lambda m, x: m.down((h := m.a(x)) * 0.5 * (1 + math.erf(h / 2**0.5))),
    **{
        function.__name__: function
        for function in (
            counting_in_a_closure(),
            returns_early_in_a_helper,
            checks_between_layers,
            checks_before_a_view,
            reads_what_a_deep_child_wrote,
            shares_a_counter_with_a_child,
            reads_what_a_hook_wrote,
            sets_a_flag_inside_with,
            sets_a_flag_in_a_property,
            sets_a_flag_by_name,
            turns_dropout_on,
            hooks_a_layer_for_one_call,
            gives_a_layer_a_bias,
            gives_a_layer_a_bias_inside_with,
            switches_autocast_on,
            changes_what_a_generator_sees,
            assigns_in_a_generator,
            fills_a_deque,
            loops_over_a_tuple_call,
            deletes_inside_with,
            captures_in_match,
            shadows_a_global_in_a_comprehension,
            has_a_lambda_for_a_default,
            names_a_parameter_like_a_plan,
            checks_the_rank_by_unpacking,
            ignores_what_a_method_returns,
            changes_the_sizes_of_a_split,
            normalises_by_an_older_value,
            changes_the_stream_by_another_name,
            changes_a_norms_input_by_its_old_name,
            changes_what_a_helper_viewed,
        )
    },
}


@pytest.mark.parametrize("case", CASES)
def test_ordinary_code_runs_as_it_would_have(case, recwarn):
    assert_alike(*module_computing(CASES[case]))
    assert not [each for each in recwarn if each.category is SyntaxWarning]


def drops_between_layers(m, x):
    gate = m.a(x)
    noise = F.dropout(x, 0.5)
    return m.down(F.silu(gate) * m.b(x)) * noise


def writes_to_a_slice(m, x):
    whole = m.a(x)
    q, k, v = whole[..., :8], whole[..., 8:16], whole[..., 16:]
    return q.mul_(2) + k + v[..., :8]


def switch_adapters(m, on):
    for layer in (m.a, m.b):
        if hasattr(layer, "enable_adapters"):
            layer.enable_adapters(on)


def compares_with_the_base_model(m, x):
    with torch.no_grad():
        switch_adapters(m, False)
    base = m.mlp(x)
    with torch.no_grad():
        switch_adapters(m, True)
    return m.mlp(x) - base


@pytest.mark.parametrize(
    ("forward", "targets"),
    [
        (compares_with_the_base_model, ["a", "b"]),
        (drops_between_layers, ["a", "b"]),
        (lambda m, x: m.down(m.a(x) * F.silu(m.b(x))), ["a", "b"]),
        (lambda m, x: m.down(m.a(x)) + F.dropout(x, 0.5), ["down"]),
        (lambda m, x: x[:1] + m.down(m.a(x)), ["down"]),
        (writes_to_a_slice, ["a"]),
    ],
)
def test_adapters_run_and_draw_as_they_would_have(forward, targets):
    peft = pytest.importorskip("peft")
    models = module_computing(forward)
    for model in models:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=targets, lora_dropout=0.5, init_lora_weights=False)
        peft.inject_adapter_in_model(config, model).half()
    assert_alike(*models)


def test_a_method_of_another_module_is_followed():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Base(), Base()
            self.chosen = self.first.mlp

        def forward(self, x):
            return -self.first.mlp(x) + self.chosen(x)

    model, x = torchlass.convert(Model().bfloat16()), tokens()
    assert model(x).abs().max() < 0.02
    model.chosen = model.second.mlp
    assert model(x).abs().max() > 0.1


def test_a_branch_may_use_a_variable_that_has_no_value():
    def forward(m, x):
        if not m.training:
            late = x
        if x.dim() == 1:
            x = late
        return m.mlp(x)

    ours, _ = module_computing(forward)
    assert "before it has a value" not in str(torchlass.explain(ours.train()))
    x = tokens(dtype=torch.float16)
    assert not forward_gemms(ours, x)["torch"]
    with pytest.raises(UnboundLocalError, match="late"):
        ours(x[0, 0])


def test_a_setting_may_make_a_branch_that_is_not_taken_raise():
    def forward(m, x):
        if x.dim() == 1:  # noqa: SIM102
            if 1 / m.scales[1] < 1:
                return x
        return m.mlp(x)

    models = module_computing(forward)
    assert_alike(*models)
    for model in models:
        model.scales = (0.0, 0.0)
    assert_alike(*models)


@pytest.mark.parametrize("reloaded", ["forward", "helper"])
def test_code_that_is_reloaded_in_place_is_followed(reloaded):
    """IPython's autoreload gives the old function the new code."""

    def helper(x):
        return x * 2

    def forward(m, x):
        return helper(m.mlp(x))

    def new_forward(m, x):
        return helper(m.mlp(x)) + x

    models = module_computing(forward)
    assert_alike(*models)
    old, new = (forward, new_forward) if reloaded == "forward" else (helper, scaled_down)
    old.__code__ = new.__code__
    assert_alike(*models)


def scaled_down(x):
    return x / 2


def test_a_plan_does_not_keep_a_model_alive_through_a_closure():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.finish = lambda x: x * self.scales[0]

        def forward(self, x):
            return self.finish(self.mlp(x))

    model = torchlass.convert(Model().bfloat16())
    assert forward_gemms(model, tokens()) == {"activation": 1, "plain": 1}
    weight = weakref.ref(model.a.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_form_feed_does_not_shift_the_source(tmp_path):
    path = tmp_path / "paged.py"
    path.write_text("\f\ndef other(m, x): return -m.mlp(x)\ndef forward(m, x): return m.mlp(x)\n")
    spec = importlib.util.spec_from_file_location("paged", path)
    spec.loader.exec_module(paged := importlib.util.module_from_spec(spec))
    assert_alike(*module_computing(paged.forward))


def test_a_long_loop_is_not_unrolled():
    def forward(m, x):
        for _ in range(1000):
            x = x + m.mlp(m.norm(x))
        return x

    start = time.process_time()
    module_computing(lambda m, x: forward(m, x))
    assert time.process_time() - start < 2
