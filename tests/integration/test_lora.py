"""PEFT's adapters inside fused blocks."""

import copy

import pytest
import torch

import torchlass
from support.converting import Gemms, assert_as_accurate, check_against_stock, output_and_gradients
from support.language_models import language_model, logits_on


def with_lora(model, name="default", **options):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    if name == "default":
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(name, config)
    for key, parameter in model.named_parameters():
        if "lora_B" in key and name in key:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def pair(name="llama", device="cpu", order="before", dtype=torch.bfloat16, **options):
    stock = language_model(name, device, dtype, attention_bias=True)
    ours = copy.deepcopy(stock)
    ours = (
        torchlass.convert(with_lora(ours, **options))
        if order == "before"
        else with_lora(torchlass.convert(ours), **options)
    )
    return ours, with_lora(stock, **options)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2", "bert"])
def test_adapters_on_every_layer_are_segments_of_its_gemm(name, order, device):
    options = {"exclude_modules": r"cls\..*"} if name == "bert" else {}
    ours, stock = pair(name, device, order, **options)
    for model in (ours, stock):
        model.get_input_embeddings().weight.requires_grad_()
    gemms = check_against_stock(ours, stock, logits_on(device))
    mlp = "adapted_gated" if name in ("llama", "phi3") else "adapted_activation"
    assert gemms["adapted_linears"] == gemms[mlp] == gemms[f"{mlp}_gradient"] == 1
    assert not gemms["torch"]
    assert all(row.outcome.startswith(("converted", "fused")) for row in torchlass.explain(ours))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["up_proj", "o_proj"], "bias": "all"},
        {"target_modules": ["down_proj"], "use_rslora": True},
        {"rank_pattern": {"k_proj": 3, "gate_proj": 72}, "alpha_pattern": {"v_proj": 1}},
    ],
    ids=["q and v", "with biases", "down", "mixed ranks"],
)
def test_adapters_on_some_layers(options, device):
    ours, stock = pair(device=device, order="after", **options)
    assert not check_against_stock(ours, stock, logits_on(device))["torch"]


def test_under_autocast(device):
    (ours, stock), plain = pair(device=device, dtype=torch.float32), logits_on(device)
    run = torch.autocast(device, torch.bfloat16)(plain)
    with Gemms() as gemms:
        found = output_and_gradients(ours, run)
    assert_as_accurate(found, output_and_gradients(stock, run), output_and_gradients(stock, plain))
    assert gemms.counts["adapted_float_linear"] == 2


class FixedDropout(torch.nn.Module):
    """Its mask does not depend on the dtype, so that all models get the same one."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def forward(self, x):
        kept = torch.rand(x.shape, generator=torch.Generator().manual_seed(self.seed)) < 0.5
        return 2 * x * kept.to(x.device)


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_each_adapter_has_its_own_dropout(name, device):
    (ours, stock), run = pair(name, device, lora_dropout=0.5), logits_on(device)
    assert not torch.equal(run(ours), run(ours))
    assert torch.equal(run(ours.eval()), run(ours))
    for model in (ours.train(), stock):
        model.get_input_embeddings().weight.requires_grad_()
        for seed, module in enumerate([m for m in model.modules() if hasattr(m, "lora_dropout")]):
            module.lora_dropout["default"] = FixedDropout(seed)
    assert not check_against_stock(ours, stock, run)["torch"]


def test_dropout_under_checkpointing(device):
    (ours, _), run = pair(device=device, lora_dropout=0.5), logits_on(device)
    found = []
    for _ in range(2):
        torch.manual_seed(2)
        found.append(output_and_gradients(ours, run))
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(*found)


def test_a_deep_copy_keeps_the_wrapper(reference_kernels):
    (ours, _), run = pair(order="after"), logits_on("cpu")
    twin = copy.deepcopy(ours)
    assert type(twin) is type(ours) and torch.equal(run(twin), run(ours))


def test_every_state_of_an_adapter(reference_kernels):
    (ours, stock), run = pair(order="after"), logits_on("cpu")

    def compare(is_fused):
        with Gemms() as gemms, torch.no_grad():
            found = run(ours)
        assert (found - run(stock)).float().norm() <= 0.03 * found.float().norm()
        assert (gemms.counts["linears"] + gemms.counts["adapted_linears"] == 1) == is_fused

    with ours.disable_adapter(), stock.disable_adapter():
        compare(True)
    steps = [
        (lambda model: model.merge_adapter(), True),
        (lambda model: model.unmerge_adapter(), True),
        (lambda model: with_lora(model, "second", r=4), True),
        (lambda model: model.base_model.set_adapter(["default", "second"]), False),
        (lambda model: model.set_adapter("second"), True),
        (lambda model: with_lora(model, "dora", use_dora=True).set_adapter("dora"), False),
    ]
    for step, is_fused in steps:
        step(ours), step(stock)
        compare(is_fused)
    assert "as self_attn.q_proj has a variant of LoRA" in str(torchlass.explain(ours))


def test_a_block_with_adapters_compiles_to_one_graph(device):
    (ours, _), run = pair(device=device), logits_on(device)
    expected = output_and_gradients(ours, run)
    torch.compiler.reset()
    ours.get_base_model().model.layers[0].compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(output_and_gradients(ours, run), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tuning_times_every_gemm_of_a_block(dtype, hopper, monkeypatch):
    monkeypatch.setattr(torchlass._plan.tuning, "_winners", {})
    (ours, _), plain = pair(device="cuda", dtype=dtype), logits_on("cuda")
    run = torch.autocast("cuda", torch.bfloat16)(plain)
    expected = output_and_gradients(ours, run)
    with torchlass.tune():
        found = output_and_gradients(ours, run)
        x = torch.ones(2048, 64, device="cuda", dtype=torch.bfloat16)
        torchlass.linear(x, x, residual=x.new_ones(2048, 2048, dtype=torch.float32))
    tuned = {(p.family, p.segments > 1) for _, p in torchlass._plan.tuning._winners}
    assert tuned >= {
        ("linears", True),
        ("gated", True),
        ("products", True),
        ("float_linear", False),
    }
    for name, tensor in expected.items():
        assert (found[name] - tensor).float().norm() <= 0.03 * tensor.float().norm(), name
