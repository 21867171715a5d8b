"""`explain` says what runs, and an option that has no effect warns."""

import functools
import gc
import linecache
import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlass
from support.cards import A100, planning_for
from support.converting import Gated, Gemms, small_model, tokens
from support.language_models import labelled, language_model
from torchlass._plan.device import has_fp8_gemms
from torchlass._weights.blocks import warn_of_no_fp8


def fused(model):
    return " ".join(x for x, _ in torchlass.explain(model) if x.startswith("fused"))


def left(model):
    return " ".join(x for x, _ in torchlass.explain(model) if not x.startswith(("conv", "fused")))


def what_runs(model, device):
    with Gemms() as ran:
        model(**labelled(device))
    return ran


def test_it_begins_with_a_summary(reference_kernels):
    model = torchlass.convert(language_model("llama", num_hidden_layers=2))
    summary = str(torchlass.explain(model)).splitlines()[0]
    assert summary.startswith("15 of 15 layers are converted") and "something left: 0" in summary


@pytest.mark.gpu
def test_in_float32_it_claims_only_what_runs():
    model = torchlass.convert(language_model("llama", "cuda", torch.float32))
    ran = what_runs(model, "cuda")
    assert not ran.counts["linears"] and "one GEMM of" not in fused(model)
    assert "needs 16 bits" in left(model)
    assert ran.counts["gated"] == 1 and "silu(gate_proj)" in fused(model)
    with torch.autocast("cuda", torch.bfloat16):
        assert what_runs(model, "cuda").counts["linears"] and "one GEMM of" in fused(model)


def test_off_hopper_it_claims_all_but_fp8(device, monkeypatch):
    monkeypatch.setattr("torchlass._convert.fp8.LEAST_GAIN", 0)
    monkeypatch.setattr("torchlass._nn.fp8_selection.FEWEST_TOKENS", 1)
    model = torchlass.convert(language_model("llama", device), fp8=True)
    # A plan that was made for FP8 must not outlast that.
    assert bool(what_runs(model, device).counts["fp8"]) == has_fp8_gemms(-(device == "cpu"))
    warn_of_no_fp8.cache_clear()
    with planning_for(A100), pytest.warns(UserWarning, match="multiplies in 16 bits"):
        ran = what_runs(model, device)
        assert ran.counts["linears"] and not ran.counts["fp8"] and "one GEMM of" in fused(model)
        said = str(torchlass.explain(model))
    assert "not in FP8, as that needs a GPU" in said and "in FP8 from" not in said


def test_it_quotes_the_rotation_that_is_left_to_torch(reference_kernels, monkeypatch):
    model = language_model("llama")
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "rotate_half", lambda x: -x)
    assert not what_runs(torchlass.convert(model), "cpu").passes["rotate"]
    assert "RoPE" not in fused(model)
    assert "left to torch: `q_embed = " in left(model)


def test_it_quotes_the_line_that_keeps_an_mlp_apart(reference_kernels):
    class Shifted(Gated):
        def forward(self, x):
            return self.down(self.gate(x).sin() * self.up(x))

    model = torchlass.convert(Shifted().bfloat16())
    assert "`return self.down(self.gate(x).sin() * self.up(x))`" in left(model)


def test_it_names_the_library_that_replaced_a_forward(reference_kernels):
    """TRL's trainers bind a forward of their own, which accelerate then wraps."""
    from accelerate.utils import convert_outputs_to_fp32

    model = torchlass.convert(language_model("llama"))
    scope = {"__name__": "trl.trainer.sft_trainer"}
    exec("def forward(self, **inputs): return self.model(inputs['input_ids'])", scope)
    model.forward = model._original_forward = types.MethodType(scope["forward"], model)
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    assert "cross_entropy" not in fused(model) and "trl has replaced its forward" in left(model)


def test_fp8_that_marks_no_layer_warns():
    with pytest.warns(UserWarning, match="fp8=True has no effect"):
        torchlass.convert(small_model(), fp8=True)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_patch_that_is_bypassed_warns(when, reference_kernels, monkeypatch):
    model = small_model()
    if when == "after":
        torchlass.convert(model)(tokens())
    monkeypatch.setattr(F, "linear", functools.partial(F.linear))
    with pytest.warns(UserWarning, match=r"not reached by the patch of F\.linear"):
        torchlass.convert(model) if when == "before" else model(tokens())
    assert "patch of F.linear" in left(model)


def prepared(model):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    try:
        return Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def unwrapped(model, keep_fp32_wrapper=False):
    from accelerate.utils import extract_model_from_parallel

    return extract_model_from_parallel(prepared(model), keep_fp32_wrapper)


def with_a_copied_head(model):
    import peft

    config = peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", [prepared, unwrapped, with_a_copied_head])
def test_the_fused_loss_stays(change, when, reference_kernels):
    steps = [change, functools.partial(torchlass.convert, keep_logits=False)]
    stock, batch = language_model("llama"), labelled()
    expected, model = stock(**batch).loss, stock
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchlass")
        for step in steps if when == "before" else reversed(steps):
            model = step(model)
        with Gemms() as gemms:
            output = model(**batch)
    assert gemms.counts["fused loss"] == 1 and output.logits is None
    assert "without its logits" in fused(model)
    torch.testing.assert_close(output.loss, expected, rtol=0.01, atol=0)
    output.loss.backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_explaining_again_keeps_no_more_source(reference_kernels):
    model = torchlass.convert(language_model("llama", "cpu"))

    def kept():
        torchlass.explain(model)
        gc.collect()
        return sum(name.startswith("<torchlass") for name in linecache.cache)

    first = kept()
    assert 0 < kept() <= first


def test_keep_logits_warns_when_the_head_is_hooked_later(reference_kernels):
    model = torchlass.convert(language_model("llama"), keep_logits=False)
    model(**labelled())
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="has no effect, as lm_head is hooked"):
        assert isinstance(model(**labelled()).logits, torch.Tensor)


def test_keep_logits_warns_when_the_forward_was_replaced():
    model = language_model("llama")
    model.forward = nn.Identity().forward
    with pytest.warns(UserWarning, match="has no effect, as torch has replaced its forward"):
        torchlass.convert(model, keep_logits=False)
