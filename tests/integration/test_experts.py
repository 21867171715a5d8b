"""transformers' mixtures of experts, converted."""

import copy
import pickle

import pytest
import torch

import torchlass
from support.converting import Gemms, check_against_stock, output_and_gradients
from support.language_models import labelled, logits_on, mixture_of_experts

# The operator that runs a layer, and how many times.
MODELS = {
    "mixtral": {"experts": 1},
    "qwen2_moe": {"experts": 1},
    "qwen3_moe": {"experts": 1},
    "olmoe": {"experts": 1},
    "deepseek_v3": {"experts": 1},
    "gpt_oss": {"grouped_mm": 2},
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
        (torch.nn.GELU("tanh"), {"grouped_mm": 2}),
    ]:
        for model in (ours, stock):
            model.model.layers[0].mlp.experts.act_fn = activation
        check_against_stock(ours, stock, run)
        assert operators_of(run, ours) == expected


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_checkpointed_compiled_and_under_autocast(name, device):
    (ours, _), plain = pair(name, device, dtype=torch.float32), logits_on(device)
    run = torch.autocast(device, torch.bfloat16)(plain)
    expected = output_and_gradients(ours, run)
    assert operators_of(run, ours) == MODELS[name]
    torch.compiler.reset()
    ours.model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(output_and_gradients(ours, run), expected, rtol=0.02, atol=0.02)
    del ours.model.layers[0].mlp._compiled_call_impl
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
