"""What surrounds Qwen3.5's recurrence: its projections, and a norm with a gate."""

import copy

import pytest
import torch
from torch import nn

import torchlass
from support.converting import WIDTH, check_against_stock, on, tokens
from support.language_models import language_model, logits_on
from support.passes import Operators


@pytest.fixture
def stock(device):
    sizes = dict(linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2)
    sizes |= dict(linear_num_value_heads=4, layer_types=["linear_attention", "full_attention"])
    return language_model("qwen3_5_text", device, num_hidden_layers=2, **sizes)


def outcomes(model):
    return [row.outcome for row in torchlass.explain(model)]


def test_all_but_the_recurrence_is_fused(stock, device):
    ours = torchlass.convert(copy.deepcopy(stock))
    with Operators() as ran:
        gemms = check_against_stock(ours, stock, logits_on(device))
    assert ran.counts["normalize_gated_backward"] == 1 and gemms["linears"] == 2
    assert "fused as out_proj + residual" in outcomes(ours)


def test_a_hook_that_the_decorator_fires_still_runs(stock, device):
    from accelerate.hooks import ModelHook

    class Counting(ModelHook):
        calls = 0

        def pre_forward(self, module):
            self.calls += 1

    ours, run = torchlass.convert(stock), logits_on(device)
    expected = run(ours)
    hook = ours.model.layers[0].linear_attn.conv1d._hf_hook = Counting()
    with Operators() as ran:
        torch.testing.assert_close(run(ours), expected, atol=0.1, rtol=0.05)
    assert hook.calls == ran.counts["normalize_gated"] == 1


def test_an_activation_that_is_looked_up_at_each_call(device, monkeypatch):
    from transformers.activations import ACT2FN
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

    class Gating(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Linear(WIDTH, WIDTH), Qwen3_5RMSNormGated(WIDTH)

        def forward(self, x):
            return self.norm(x.sin(), self.layer(x))

    stock, x = Gating().to(device, torch.bfloat16), tokens(device=device)
    ours = torchlass.convert(copy.deepcopy(stock))

    def is_fused():
        with Operators() as ran:
            check_against_stock(ours, stock, on(x))
        return bool(ran.counts["normalize_gated"])

    assert is_fused()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), ours(x))
    for name, expected in [
        ("tanh", False),
        ("gelu_new", True),
        ("leaky_relu", False),
        ("silu", True),
    ]:
        ours.norm.activation = stock.norm.activation = name
        assert is_fused() == expected
    monkeypatch.setattr(ACT2FN.get("silu"), "forward", lambda self, input: input.cos())
    assert not is_fused()
