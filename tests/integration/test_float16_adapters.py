"""Adapters that are wider than their float16 model keep gradients too small for float16."""

import copy

import pytest
import torch

import torchlass
from support.language_models import VOCABULARY, language_model

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def with_lora(model, dtype=torch.float32, **options):
    """As after the first few steps, when lora_B has barely left zero."""
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 8, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            values = torch.randn(parameter.shape) * (1e-6 if "lora_B" in name else 0.1)
            parameter.data = values.to(parameter.device, dtype)
    return model


def gradients(model, device, autocast=None):
    ids = torch.randint(3, VOCABULARY, (4, 16), generator=torch.Generator().manual_seed(2))
    with torch.autocast(device, autocast, enabled=autocast is not None):
        model(input_ids=ids.to(device), labels=ids.to(device)).loss.backward()
    return {name: p.grad.float() for name, p in model.named_parameters() if p.requires_grad}


def assert_as_stock(ours, stock, device, autocast=None):
    truth = gradients(copy.deepcopy(stock).float(), device)
    found, expected = (gradients(model, device, autocast) for model in (ours, stock))
    assert found.keys() == truth.keys() and any("lora_A" in name for name in truth)
    for name, exact in truth.items():
        error, stock_error = ((side[name] - exact).norm() for side in (found, expected))
        assert error <= 3 * stock_error + 0.002 * exact.norm(), name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"target_modules": ["q_proj", "v_proj"]}),
        ("llama", {"target_modules": ["gate_proj"]}),
        ("llama", {"target_modules": ["down_proj"]}),
        ("llama", {"dtype": torch.bfloat16}),
        ("phi3", {}),
        ("gpt2", {}),
        ("bert", {"target_modules": ["query", "value", "dense"]}),
    ],
    ids=str,
)
def test_in_blocks_and_mlps(name, options, device):
    stock = with_lora(language_model(name, device, torch.float16), **options)
    assert_as_stock(torchlass.convert(copy.deepcopy(stock)), stock, device)


class Halving(torch.nn.Module):
    """A dropout that is the same for every model."""

    def forward(self, x):
        return 2 * x * (torch.arange(x.size(-1), device=x.device) % 2)


def test_with_dropout(device):
    stock = with_lora(language_model("llama", device, torch.float16), lora_dropout=0.5)
    for module in [m for m in stock.modules() if hasattr(m, "lora_dropout")]:
        module.lora_dropout["default"] = Halving()
    assert_as_stock(torchlass.convert(copy.deepcopy(stock)), stock, device)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("weights", ["int4", "int8", "fp8"])
def test_on_a_quantised_base(weights, autocast, device):
    sizes = dict(hidden_size=128, intermediate_size=128, head_dim=64)
    ours = torchlass.quantize(language_model("llama", device, torch.float16, **sizes), weights)
    stock = with_lora(torchlass.revert(copy.deepcopy(ours)).half())
    ours = torchlass.convert(with_lora(ours))
    found, expected = (gradients(model, device, autocast) for model in (ours, stock))
    # FP8 also rounds the inputs.
    tolerance = 0.5 if weights == "fp8" else 0.2 if autocast else 0.03
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm(), name


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_a_set_of_dtypes_decides_nothing(order, device, monkeypatch):
    dtypes = [torch.float16, torch.bfloat16, torch.float32][::order]
    monkeypatch.setattr("torchlass._convert.rules.layers.KERNEL_DTYPES", dtypes)
    monkeypatch.setattr("torchlass._convert.rules.norm.KERNEL_DTYPES", dtypes)
    monkeypatch.setattr("torchlass._convert.plan._plans", {})
    test_on_a_quantised_base("int8", None, device)


def test_compiled(device):
    stock = with_lora(language_model("llama", device, torch.float16))
    ours = torchlass.convert(copy.deepcopy(stock))
    torch.compiler.reset()
    ours.get_base_model().model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_as_stock(ours, stock, device)
