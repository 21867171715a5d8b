"""transformers' mixtures of experts, converted."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import torchlass
from support.accumulating import Additions
from support.converting import Gemms, check_against_stock, output_and_gradients
from support.language_models import labelled, logits_on, mixture_of_experts

# The operator that runs a layer, and how many times.
MODELS = {
    "mixtral": {"experts": 1},
    "qwen2_moe": {"experts": 1},
    "qwen3_moe": {"experts": 1},
    "olmoe": {"experts": 1},
    "deepseek_v3": {"experts": 1},
    "gpt_oss": {"experts": 1},
    "nemotron_h": {"grouped_mm": 2},
}


def pair(name, device="cpu", **settings):
    stock = mixture_of_experts(name, device, **settings)
    return torchlass.convert(copy.deepcopy(stock)), stock


def operators_of(run, model):
    with Gemms() as gemms:
        run(model)
    return gemms.grouped


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(name, device):
    (ours, stock), run = pair(name, device), logits_on(device)
    check_against_stock(ours, stock, run)
    assert operators_of(run, ours) == MODELS[name]
    assert any(
        "experts" in row.outcome and row.outcome.startswith("fused")
        for row in torchlass.explain(ours)
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_routers_gemm_is_ours_and_follows_a_patch_of_f_linear(name, device, monkeypatch):
    ours, stock = pair(name, device)
    (row,) = [row for row in torchlass.explain(ours) if row.outcome == "fused as a router's GEMM"]
    router, expected = (model.get_submodule(row.modules[0]) for model in (ours, stock))
    x = torch.randint(-2, 3, (9, ours.config.hidden_size), device=device).bfloat16()
    with Gemms() as gemms:
        logits = router(x)[0]
    assert gemms.counts == {"plain": 1}
    torch.testing.assert_close(logits, expected(x)[0])

    real = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *tensors: -real(*tensors))
    assert torch.equal(router(x)[0], expected(x)[0])


def test_convert_selects_it_and_revert_restores_the_old_one(reference_kernels, tmp_path):
    stock, run = mixture_of_experts("qwen3_moe", num_hidden_layers=2), logits_on("cpu")
    stock.set_experts_implementation("batched_mm")
    ours = torchlass.convert(torchlass.convert(copy.deepcopy(stock)))
    assert ours.config._experts_implementation == "batched_mm"
    ours.save_pretrained(tmp_path)
    assert all(b"torchlass" not in file.read_bytes() for file in tmp_path.iterdir())

    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours), ours):
        assert operators_of(run, twin) == {"experts": 2}
        assert torchlass.revert(twin).config._experts_implementation == "batched_mm"
        assert torch.equal(run(twin), run(stock))
    assert torchlass.convert(stock, fuse=False).config._experts_implementation == "batched_mm"


def test_a_model_that_is_built_from_the_config_is_stock(reference_kernels):
    ours, run = torchlass.convert(mixture_of_experts("qwen3_moe")), logits_on("cpu")
    other = pytest.importorskip("transformers").AutoModelForCausalLM.from_config(ours.config)
    assert not operators_of(run, other.bfloat16())
    assert operators_of(run, torchlass.convert(other)) == {"experts": 1}
    assert not operators_of(run, torchlass.revert(other))
    assert operators_of(run, ours) == {"experts": 1}


def test_another_can_be_chosen_afterwards(reference_kernels):
    model, run = mixture_of_experts("qwen3_moe"), logits_on("cpu")
    model.set_experts_implementation("grouped_mm")
    # On a GPU, generate does this around its steps.
    torchlass.convert(model).set_experts_implementation("batched_mm")
    assert operators_of(run, model) == {"experts": 1}
    model.set_experts_implementation("eager")
    assert not operators_of(run, model) and "is 'eager'" in str(torchlass.explain(model))
    assert operators_of(run, torchlass.convert(model)) == {"experts": 1}


@pytest.mark.parametrize("lacks", ["is_concatenated", "table"])
def test_a_release_without_what_we_read_keeps_its_code(reference_kernels, monkeypatch, lacks):
    model, run = mixture_of_experts("qwen3_moe", moe_intermediate_size=32), logits_on("cpu")
    if lacks == "table":
        monkeypatch.setattr("torchlass._hub.transformers.experts._TABLES", ())
    else:
        delattr(model.model.layers[0].mlp.experts, lacks)
    torchlass.quantize(torchlass.convert(model), "int8", group_size=32)
    assert not operators_of(run, model)
    assert str(torchlass.explain(model)).count("as this release of transformers") == 2


def test_it_can_be_chosen_by_name(reference_kernels):
    model, run = mixture_of_experts("mixtral"), logits_on("cpu")
    model.set_experts_implementation("torchlass")
    assert operators_of(run, model) == {"experts": 1}


def test_without_kernels_the_old_implementation_runs():
    (ours, stock), run = pair("qwen3_moe"), logits_on("cpu")
    assert torch.equal(run(ours), run(stock))


def test_a_changed_activation_is_honoured(reference_kernels):
    (ours, stock), run = pair("qwen3_moe"), logits_on("cpu")
    for activation, expected in [
        (torch.nn.Tanh(), {"grouped_mm": 2}),
        (torch.nn.GELU(), {"experts": 1}),
        (torch.nn.GELU("tanh"), {"experts": 1}),
    ]:
        for model in (ours, stock):
            model.model.layers[0].mlp.experts.act_fn = activation
        check_against_stock(ours, stock, run)
        assert operators_of(run, ours) == expected


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_checkpointed_compiled_and_under_autocast(name, device):
    (ours, _), plain = pair(name, device, dtype=torch.float32), logits_on(device)
    run = torch.autocast(device, torch.bfloat16)(plain)
    expected = output_and_gradients(ours, run)
    assert operators_of(run, ours) == MODELS[name]
    torch.compiler.reset()
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(output_and_gradients(ours, run), expected, rtol=0.02, atol=0.02)
    del ours.model.layers[0]._compiled_call_impl
    ours.gradient_checkpointing_enable()
    torch.testing.assert_close(output_and_gradients(ours, run), expected)


def test_generation(device):
    ours, stock = (model.eval() for model in pair("qwen3_moe", device))
    options = dict(use_cache=True, return_dict_in_generate=True, output_logits=True)
    with Gemms() as gemms:
        output = ours.generate(
            labelled(device)["input_ids"], min_new_tokens=3, max_new_tokens=3, **options
        )
    assert gemms.grouped == {"experts": 3}
    exact = stock.float()(output.sequences).logits[:, 11:-1]
    assert (torch.stack(output.logits, 1) - exact).norm() <= 0.03 * exact.norm()


def by_halves(self, both):
    gate, up = both.chunk(2, dim=-1)
    return F.silu(torch.clamp(gate, None, self.limit)) * up.clip(-self.limit, max=self.limit)


def unclamped(self, both):
    return F.gelu(both[..., 0::2]) * (1 + both[..., 1::2])


def clamped_from_below(self, both):
    return F.silu(both[..., ::2].clamp(self.limit)) * both[..., 1::2].clamp(-self.limit, self.limit)


def with_two_limits(self, both):
    return F.silu(both[..., ::2].clamp(max=self.limit)) * both[..., 1::2].clamp(-0.25, 0.25)


def with_one_side_of_up(self, both):
    return F.silu(both[..., ::2].clamp(max=self.limit)) * both[..., 1::2].clamp(max=self.limit)


def clamped_afterwards(self, both):
    gate, up = both.chunk(2, dim=-1)
    return F.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def with_an_unclamped_sigmoid(self, both):
    gate, up = both.chunk(2, dim=-1)
    return gate.clamp(max=self.limit) * gate.sigmoid() * up.clamp(-self.limit, self.limit)


def with_up_first(self, both):
    return F.silu(both[..., 1::2]) * both[..., ::2]


def with_another_offset(self, both):
    return F.silu(both[..., ::2]) * (both[..., 1::2] + 2)


def with_one_column_twice(self, both):
    return F.silu(both[..., ::2]) * both[..., ::2]


GATES = {by_halves: True, unclamped: True}
GATES |= dict.fromkeys([clamped_from_below, with_two_limits, with_one_side_of_up], False)
GATES |= dict.fromkeys([clamped_afterwards, with_an_unclamped_sigmoid], False)
GATES |= dict.fromkeys([with_up_first, with_another_offset, with_one_column_twice], False)


def experts_in(model):
    return model.model.layers[0].mlp.experts


@pytest.mark.parametrize("gate", GATES)
def test_a_gate_is_admitted_by_what_it_computes(gate, reference_kernels, monkeypatch):
    stock, run = mixture_of_experts("gpt_oss"), logits_on("cpu")
    experts_in(stock).limit = 0.125
    monkeypatch.setattr(type(experts_in(stock)), "_apply_gate", gate)
    stock.set_experts_implementation("batched_mm")
    ours = torchlass.convert(copy.deepcopy(stock))
    check_against_stock(ours, stock, run)
    assert operators_of(run, ours) == ({"experts": 1} if GATES[gate] else {"grouped_mm": 2})


def test_a_changed_limit_or_slope_is_honoured(device):
    (ours, stock), run = pair("gpt_oss", device), logits_on(device)
    for name, value, expected in [("limit", 0.0625, "experts"), ("alpha", 9.0, "grouped_mm")]:
        for model in (ours, stock):
            setattr(experts_in(model), name, value)
        check_against_stock(ours, stock, run)
        assert operators_of(run, ours).keys() == {expected}


class Sums(Gemms):
    """Counts torch's additions of whole hidden states."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.count += func is torch.ops.aten.add.Tensor and result.numel() == self.size
        return result


def sums_in(model, run):
    with torch.no_grad(), Sums() as sums:
        sums.size = 36 * model.config.hidden_size
        run(model)
    return sums.count


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss"])
def test_no_sum_is_left_after_the_experts(name, device):
    (ours, stock), run = pair(name, device), logits_on(device)
    assert sums_in(ours, run) == 0 < sums_in(stock, run)
    assert "experts + " in str(torchlass.explain(ours))


@pytest.mark.parametrize("hooked", ["mlp", "mlp.experts"])
def test_a_hook_still_sees_the_output_without_the_residual(hooked, reference_kernels):
    (ours, stock), run = pair("deepseek_v3"), logits_on("cpu")
    run(ours)
    for model in (ours, stock):
        model.model.layers[0].get_submodule(hooked).register_forward_hook(lambda *x: -2 * x[2])
    check_against_stock(ours, stock, run)
    assert sums_in(ours, run) == 1


class Ending(torch.nn.Module):
    def __init__(self, model, end):
        super().__init__()
        self.experts, self.end = experts_in(model), end

    def forward(self, x, other, indices, weights):
        return self.end(self.experts(x, indices, weights), other)


@pytest.mark.parametrize(
    ("end", "shape", "is_fused"),
    [
        (lambda y, other: other + y, (36, -1), True),
        (lambda y, other: y.view(3, 12, -1) + other + other, (3, 12, -1), True),
        (lambda y, other: y.view(36, 1, -1) + other, (1, 36, -1), False),
        (lambda y, other: y + other[0], (36, -1), False),
        (lambda y, other: y + other.float(), (36, -1), False),
        (lambda y, other: y + 1, (36, -1), False),
        (lambda y, other: torch.add(other, y, alpha=2), (36, -1), False),
        (lambda y, other: (y + other) * y, (36, -1), False),
        (lambda y, other: y.flip(0) + other, (36, -1), False),
    ],
)
def test_only_a_plain_sum_joins_the_experts(end, shape, is_fused, reference_kernels):
    model = mixture_of_experts("mixtral")
    x, other = torch.randn(2, 36, model.config.hidden_size).bfloat16()
    routing, terms = (torch.randint(4, (36, 2)), torch.rand(36, 2).bfloat16()), []

    class Terms(Gemms):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            terms.extend(args[-1:] * (func is torch.ops.torchlass.expert_layer.default))
            return func(*args, **(kwargs or {}))

    expected = Ending(model, end)(x, other.view(shape), *routing)
    with Terms():
        found = torchlass.convert(Ending(model, end))(x, other.view(shape), *routing)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.04)
    assert [term is not None for term in terms] == [is_fused]


def with_two_addends():
    """The converted module, its tokens, and their routing."""
    model = mixture_of_experts("mixtral")
    ours = torchlass.convert(Ending(model, lambda y, others: y + others[0] + others[1]))
    x = torch.randn(36, model.config.hidden_size).bfloat16()
    return ours, x, (torch.randint(4, (36, 2)), torch.rand(36, 2).bfloat16())


def test_each_addend_accumulates_its_own_gradient(reference_kernels):
    ours, x, routing = with_two_addends()
    addends = [torch.randn_like(x).requires_grad_() for _ in range(2)]
    for _ in range(2):
        (2 * ours(x, addends, *routing)).sum().backward()
    assert all((addend.grad == 4).all() for addend in addends)


def test_a_sum_of_both_16_bit_dtypes_is_float32(reference_kernels):
    ours, x, routing = with_two_addends()
    with torch.autocast("cpu", torch.float16):
        assert ours(x, [x.half(), x], *routing).dtype is torch.float32


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_accumulation_takes_no_pass_over_the_experts(name, device):
    (ours, _), inputs = pair(name, device), labelled(device)
    ours(**inputs).loss.backward()
    first = experts_in(ours).down_proj.grad.clone()
    with Additions() as additions:
        ours(**inputs).loss.backward()
    assert additions.shapes and all(len(shape) < 3 for shape in additions.shapes)
    assert first.any() and (experts_in(ours).down_proj.grad - 2 * first).norm() <= first.norm() / 64
