"""A program from torch.export runs in any grad mode, whichever it was exported in."""

import io
import itertools

import pytest
import torch
from torch import nn

import torchlass
from support.language_models import VOCABULARY, language_model

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad}


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids).logits


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def converted(kind, device, request):
    wide = dict(hidden_size=128, intermediate_size=128, head_dim=64, num_key_value_heads=2)
    if kind in ("llama", "qwen3", "bert", "olmo2"):
        return torchlass.convert(language_model(kind, device))
    if kind == "lora":
        return torchlass.convert(with_lora(language_model("llama", device)))
    if kind.endswith("fp8"):
        request.getfixturevalue("fp8_at_any_size")
        model = language_model("llama" if kind == "fp8" else "olmo2", device, **wide)
        return torchlass.convert(model, fp8=True)
    model = torchlass.quantize(language_model("llama", device, **wide), kind.split()[0])
    return torchlass.convert(with_lora(model) if kind.endswith("lora") else model)


@pytest.fixture
def fp8_at_any_size(monkeypatch, device, request):
    if device == "cuda":
        request.getfixturevalue("hopper")
    monkeypatch.setattr("torchlass._convert.fp8.LEAST_GAIN", 0)
    monkeypatch.setattr("torchlass._nn.fp8_selection.FEWEST_TOKENS", 1)


def assert_near(found, expected):
    assert (found - expected).float().norm() <= 0.02 * expected.float().norm()


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "kind",
    ["llama", "bert", "olmo2", "qwen3", "lora", "fp8", "olmo2 in fp8", "int4 with lora"],
)
def test_a_program_runs_in_either_mode_and_decomposes(kind, mode, device, request):
    model = Logits(converted(kind, device, request)).eval()
    ids = torch.randint(3, VOCABULARY, (2, 12), device=device)
    with MODES[mode]():
        expected = model(ids).detach()
        program = torch.export.export(model, (ids,))
    assert "torchlass" in program.graph_module.code
    for each, run_in in itertools.product((program, program.run_decompositions()), MODES.values()):
        with run_in():
            assert_near(each.module()(ids), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_trains_and_freezes(mode, strict, device, request):
    model = Logits(converted("llama", device, request))
    ids = torch.randint(3, VOCABULARY, (2, 12), device=device)
    with MODES[mode]():
        module = reloaded(torch.export.export(model, (ids,), strict=strict)).module()
    for each in (model, module):
        each(ids).float().square().sum().backward()
    for name, parameter in model.named_parameters():
        assert_near(module.get_parameter(name).grad, parameter.grad)
    with torch.inference_mode():
        assert_near(module(ids), model(ids))
    assert_near(module.requires_grad_(False)(ids), model(ids))


@pytest.mark.parametrize("kind", ["llama", "int8"])
def test_a_program_of_one_token_runs_with_grad(kind, device, request):
    model = Logits(converted(kind, device, request)).eval()
    ids = torch.full((1, 1), 5, device=device)
    with torch.no_grad():
        expected, program = model(ids), torch.export.export(model, (ids,))
    for each in (program, program.run_decompositions()):
        assert_near(each.module()(ids), expected)
