"""Tools that cannot be combined with `convert`, of which `explain` says what to do."""

import pytest
import torch
from torch import nn

import torchlass
from support.language_models import language_model


def advice(model, word):
    return [row.outcome for row in torchlass.explain(model) if word in row.outcome]


def test_quantize_dynamic_works_once_the_advice_is_followed():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = torchlass.convert(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)))
    assert type(quantization.quantize_dynamic(model)[0]) is torchlass.Linear
    assert "revert it first" in advice(model, "quantize_dynamic")[0]
    assert not advice(torchlass.revert(model), "quantize_dynamic")
    assert quantization.quantize_dynamic(model)[0].weight().dtype is torch.qint8
    assert not advice(torchlass.convert(model).bfloat16(), "quantize_dynamic")


@pytest.mark.parametrize("when", ["before", "after"])
def test_liger_keeps_its_modules_and_is_named(when, reference_kernels, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    from transformers.models.llama import modeling_llama

    # Liger replaces these for the whole process.
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    model = language_model("llama")
    steps = [lambda m: liger.apply_liger_kernel_to_llama(model=m), torchlass.convert]
    for step in steps if when == "before" else reversed(steps):
        assert not advice(model, "Liger")
        step(model)

    assert "use only one" in advice(model, "Liger")[0]
    rows = dict(torchlass.explain(model))
    for name in ("model.norm", "model.layers.0.mlp"):
        assert model.get_submodule(name).forward.__module__.startswith("liger_kernel")
        assert name in rows["not fused, as liger_kernel has replaced its forward"]
