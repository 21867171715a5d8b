"""PEFT's adapters on experts, against the weights that PEFT itself makes of them."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from integration.test_fp8_models import checkpoint

import torchlass
from support.converting import Gemms, check_against_stock, output_and_gradients
from support.fp8 import error
from support.language_models import labelled, logits_on, mixture_of_experts
from support.packing import DTYPES, decoded_twin, outcomes, with_adapters
from torchlass._hub.peft import experts as peft_experts
from torchlass._hub.peft import factors

peft = pytest.importorskip("peft")
Wrapper = getattr(peft.tuners.lora.layer, "ParamWrapper", None)
pytestmark = pytest.mark.skipif(Wrapper is None, reason="this PEFT has no target_parameters")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = dict(target_modules=["q_proj"], target_parameters=BOTH, lora_alpha=12)


def moe(name="qwen3_moe", device="cpu", **settings):
    """The same on every call."""
    torch.manual_seed(0)
    return mixture_of_experts(name, device, **{"moe_intermediate_size": 32} | settings)


def adapted(model, **settings):
    torch.manual_seed(1)
    return with_adapters(model, **TARGETS | settings)


def pair(*arguments, targets=None, **settings):
    stock = adapted(moe(*arguments, **settings), **targets or {})
    return torchlass.convert(copy.deepcopy(stock)), stock


def quantized(model, dtype="int4"):
    def is_experts(_, name):
        return "experts" in name

    return torchlass.quantize(model, dtype, group_size=32, module_filter_fn=is_experts)


def experts_of(model):
    return next(module for module in model.modules() if "has_gate" in vars(module))


def adapters_of(model):
    return {name: p for name, p in model.named_parameters() if "lora_" in name}


def adds_to_weights(run, model):
    """Whether PEFT adds an adapter to a weight of the experts. `explain` must agree."""
    experts, torchs = experts_of(model), torch.nn.utils.parametrize
    said = [why for why in outcomes(model).values() if "low-rank grouped GEMMs" in why]
    with mock.patch.object(
        torchs, "register_parametrization", wraps=torchs.register_parametrization
    ) as register:
        run(model)
    adds = any(call.args[0] is experts for call in register.call_args_list)
    assert said and adds == any(why.startswith("not fused") for why in said)
    return adds


def assert_near(model, truth, run, tolerance=0.04):
    found, exact = (output_and_gradients(side, run) for side in (model, truth))
    assert found.keys() == exact.keys() and sum("experts" in name for name in found) == 4
    for name, value in exact.items():
        assert error(found[name], value.double()) < tolerance, name


@pytest.mark.parametrize(
    ("name", "targets", "operators"),
    [
        ("qwen3_moe", {}, {"experts": 1}),
        ("qwen3_moe", dict(target_parameters=BOTH[:1], r=3), {"experts": 1}),
        ("mixtral", dict(target_parameters=BOTH[1:], use_rslora=True), {"experts": 1}),
        ("mixtral", dict(target_modules="all-linear"), {"experts": 1}),
        (
            "nemotron_h",
            dict(target_modules=[], target_parameters=["experts.up_proj"]),
            {"grouped_mm": 4},
        ),
        ("gpt_oss", {}, {"experts": 1}),
        ("gpt_oss", dict(target_parameters=[*BOTH, "experts.down_proj_bias"]), {"experts": 1}),
    ],
)
def test_logits_and_gradients(name, targets, operators, device):
    """The last weight of qwen3_moe is square, so only its values show the order of its axes."""
    (ours, stock), run = pair(name, device, targets=targets), logits_on(device)
    check_against_stock(ours, stock, run)
    with Gemms() as gemms:
        run(ours)
    assert gemms.grouped == operators
    if len(targets.get("target_parameters", ())) < 3:
        assert not adds_to_weights(run, ours)


def test_they_may_come_after_convert_and_go_with_revert(device):
    ours, run = adapted(torchlass.convert(moe(device=device))), logits_on(device)
    before, stock = pair("qwen3_moe", device)
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours), ours):
        assert torch.equal(run(twin), run(before)) and not adds_to_weights(run, twin)
        assert adds_to_weights(run, torchlass.revert(twin)) and torch.equal(run(twin), run(stock))


def test_disabled_merged_and_several(device):
    (ours, stock), run = pair("qwen3_moe", device), logits_on(device)
    for model in (ours, stock):
        torch.manual_seed(2)
        model.add_adapter("other", peft.LoraConfig(r=4, init_lora_weights=False, **TARGETS))
    for names in (["other"], ["default", "other"]):
        for model in (ours, stock):
            model.base_model.set_adapter(names)
        check_against_stock(ours, stock, run)
        assert not adds_to_weights(run, ours)

    def check_plain():
        with Gemms() as gemms:
            assert error(run(ours), run(stock).double()) < 0.03
        assert gemms.grouped == {"experts": 1} and "low-rank" not in str(torchlass.explain(ours))

    with ours.disable_adapter(), stock.disable_adapter():
        check_plain()
    for model in (ours, stock):
        model.base_model.set_adapter("default")
        model.merge_adapter()
    check_plain()
    with ours.disable_adapter(), stock.disable_adapter():
        check_plain()
    with pytest.raises(ValueError, match="mixed"):
        ours.eval().base_model.model.model.layers[0].mlp.experts(
            torch.empty(1, 32), adapter_names=["other"]
        )


def test_a_hook_sees_the_adapted_weight(device):
    (ours, stock), run, seen = pair("qwen3_moe", device), logits_on(device), []
    for model in (stock, ours):
        handle = experts_of(model).register_forward_pre_hook(lambda m, _: seen.append(m.down_proj))
        run(model)
    assert torch.equal(*seen) and adds_to_weights(run, ours)
    check_against_stock(ours, stock, run)
    handle.remove()
    assert not adds_to_weights(run, ours)


def test_without_kernels_peft_runs_them():
    (ours, stock), run = pair(), logits_on("cpu")
    assert adds_to_weights(run, ours) and torch.equal(run(ours), run(stock))


def test_another_implementation_is_honoured(device):
    (ours, stock), run = pair("qwen3_moe", device), logits_on(device)
    ours.set_experts_implementation("batched_mm")
    assert adds_to_weights(run, ours)
    assert_near(ours, stock.float(), run)


def test_wide_adapters_of_a_float16_model_keep_their_dtype(device):
    ours, run = pair("qwen3_moe", device, dtype=torch.float16)[0], logits_on(device)
    assert adds_to_weights(run, ours)
    assert not adds_to_weights(run, copy.deepcopy(ours).half())
    assert not adds_to_weights(run, quantized(ours))
    assert_near(ours, decoded_twin(ours).float(), run, 0.01)


@pytest.mark.parametrize("prepare", [lambda model: model, quantized], ids=["plain", "int4"])
def test_checkpointed_compiled_and_under_autocast(prepare, device):
    ours = prepare(pair("qwen3_moe", device, dtype=torch.float32)[0])
    run, truth = logits_on(device), decoded_twin(ours)

    def mixed(model):
        with torch.autocast(device, torch.bfloat16, enabled=model is not truth):
            return run(model).float()

    assert_near(ours, truth, mixed)
    with torch.autocast(device, torch.bfloat16):
        assert not adds_to_weights(run, ours)
    for reentrant in (False, True):
        twin = copy.deepcopy(ours)
        twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
        twin.enable_input_require_grads()
        assert_near(twin, truth, mixed)
    torch.compiler.reset()
    ours.base_model.model.model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert_near(ours, truth, mixed)


def test_a_hook_that_comes_before_recomputation_changes_nothing(device):
    ours, run = pair("qwen3_moe", device)[0], logits_on(device)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    expected = output_and_gradients(ours, run)

    def run_and_hook(model):
        logits = run(model)
        experts_of(model).register_forward_hook(lambda *_: None)
        return logits

    torch.testing.assert_close(output_and_gradients(ours, run_and_hook), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_on_quantised_experts(dtype, device, tmp_path):
    model, run = torchlass.convert(quantized(adapted(moe(device=device)), dtype)), logits_on(device)
    after = adapted(quantized(torchlass.convert(moe(device=device)), dtype))
    torch.testing.assert_close(after.state_dict(), model.state_dict(), rtol=0, atol=0)
    truth = decoded_twin(model).float()
    assert_near(model, truth, run)
    with torch.no_grad(), Gemms() as gemms:
        assert error(logits := run(model), run(truth).double()) < 0.03
    assert gemms.counts["packed_grouped"] == 2 and not adds_to_weights(run, model)

    model.save_pretrained(tmp_path)
    base = torchlass.convert(quantized(moe(device=device), dtype))
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    with torch.no_grad():
        assert torch.equal(run(loaded), logits)
        assert "down_proj_packed" in experts_of(after.unload())._parameters
        assert error(run(loaded.merge_and_unload()), logits.double()) < 0.03


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
@pytest.mark.parametrize("targets", ["all-linear", r".*\.(down_proj|w2)"])
def test_quantising_changes_no_target(name, targets):
    plain, packed = (
        adapters_of(with_adapters(prepare(moe(name, intermediate_size=32)), target_modules=targets))
        for prepare in (lambda model: model, quantized)
    )
    torch.testing.assert_close(packed, plain, rtol=0, atol=0)


def test_a_packed_layer_that_is_a_target_parameter_is_unpacked():
    model = torchlass.quantize(moe(), "int8", group_size=32)
    model = adapted(model, target_modules=[], target_parameters=[*BOTH, "q_proj.weight"])
    packed = {name.split(".")[-2] for name, _ in model.named_parameters() if "packed" in name}
    assert packed == {"k_proj", "v_proj", "o_proj", "base_layer"}
    assert_near(model, decoded_twin(model).float(), logits_on("cpu"))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_on_quantised_experts_in_another_implementation(implementation):
    model = moe()
    model.set_experts_implementation("torchlass")
    model = adapted(quantized(model))
    model.set_experts_implementation(implementation)
    assert_near(model, decoded_twin(model).float(), logits_on("cpu"))
    assert "not fused (low-rank" in str(torchlass.explain(model))
    assert "down_proj_packed" in experts_of(model)._parameters


def test_on_an_fp8_checkpoint(device, tmp_path):
    def load():
        return checkpoint(moe(hidden_size=128, moe_intermediate_size=128), tmp_path, device)

    (model, truth), run = map(adapted, load()), logits_on(device)
    truth.load_state_dict(adapters_of(model), strict=False)
    assert_near(model, truth, run, 0.15)
    with torch.no_grad():
        assert error(run(model), run(truth).double()) < 0.1
        for parameter in adapters_of(model).values():
            parameter.add_(parameter.grad.sign(), alpha=1e-3)
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(load()[0], tmp_path / "adapter")
    torch.testing.assert_close(adapters_of(loaded), adapters_of(model), rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(run(loaded), run(model)) and not adds_to_weights(run, model)


def test_a_release_that_computes_something_else_keeps_its_code(reference_kernels):
    class Transposing(Wrapper):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs).mT

    factors.check_release(Wrapper)
    with pytest.raises(ValueError, match="something else"):
        factors.check_release(Transposing)
    with mock.patch.object(peft_experts, "_known", []):
        for model in (
            adapted(quantized(moe())),
            torchlass.quantize(pair()[0], "int8", group_size=32),
        ):
            assert adds_to_weights(logits_on("cpu"), model)
            assert_near(model, decoded_twin(model).float(), logits_on("cpu"))


def test_generation(device):
    ours, stock = (model.eval() for model in pair("qwen3_moe", device))
    ids = labelled(device)["input_ids"]
    options = dict(use_cache=True, return_dict_in_generate=True, output_logits=True)
    output = ours.generate(ids, min_new_tokens=3, max_new_tokens=3, **options)
    exact = stock.float()(output.sequences).logits[:, 11:-1]
    assert error(torch.stack(output.logits, 1), exact.double()) < 0.04
