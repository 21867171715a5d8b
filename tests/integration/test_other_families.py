"""Popular models that are not written as Llama is."""

import copy

import pytest
import torch
from torch import nn

import torchlass
from benchmarks.model_builders import build
from benchmarks.model_zoo import MODELS, shrunk
from support.converting import (
    WIDTH,
    Gemms,
    check_against_stock,
    on,
    packed_layers_in_parts,
    tokens,
    without_cudnn_attention,
)
from support.language_models import language_model, logits_on, mixture_of_experts


class Copies(Gemms):
    """Also counts torch's copies and stacks of heads."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.name() in ("aten::clone", "aten::stack") and result.dim() > 3:
            self.passes[func.name().removeprefix("aten::")] += 1
        return result


class Widths(Gemms):
    """Also lists how many layers each shared GEMM has."""

    layers = ()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.name() == "torchlass::gemm_fused" and args[0] == "linears":
            self.layers = [*self.layers, len(args[1]) - 1]
        return super().__torch_dispatch__(func, types, args, kwargs)


@without_cudnn_attention()
@packed_layers_in_parts()
def checked(stock, run):
    with Copies() as ran:
        ours = torchlass.convert(copy.deepcopy(stock))
        run(ours).sum().backward()
    check_against_stock(ours, stock, run)
    return ran


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_the_rotation_beside_experts(name, device):
    assert checked(mixture_of_experts(name, device), logits_on(device)).passes["rotate"] == 1


def test_gemma_4_with_layers_that_share_keys(device):
    sizes = dict(vocab_size_per_layer_input=67, hidden_size_per_layer_input=16, global_head_dim=32)
    layers = dict(num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2)
    stock = language_model("gemma4_text", device, num_hidden_layers=4, **sizes, **layers)
    ran = checked(stock, logits_on(device))
    assert ran.passes["rotate"] == 4 and ran.counts["linears"] == 2


def test_modernbert_stacks_no_gradients(device):
    ran = checked(language_model("modernbert", device, attention="sdpa"), logits_on(device))
    assert ran.passes["rotate"] == ran.counts["linears"] == 1 and not ran.passes["stack"]


def test_qwens_vision_tower(device):
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as source

    sizes = dict(depth=1, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=16)
    config = source.Qwen2_5_VLVisionConfig(patch_size=2, window_size=8, **sizes)
    stock = source.Qwen2_5_VisionTransformerPretrainedModel(config).to(device, torch.bfloat16)
    patches, grid = torch.randn(16, 24, device=device), torch.tensor([[1, 4, 4]], device=device)
    ran = checked(stock, lambda model: model(patches.to(model.dtype), grid).last_hidden_state)
    assert ran.passes["rotate"] == ran.counts["linears"] == 1


def from_the_zoo(name, device, **changes):
    model, inputs = build(shrunk(MODELS[name], tiny=True)._replace(**changes))

    def run(model):
        dtype = next(model.parameters()).dtype
        given = {
            k: x.to(device, dtype if x.is_floating_point() else None) for k, x in inputs.items()
        }
        output = model(**given)
        return output if isinstance(output, torch.Tensor) else output.get("logits", output[0])

    return model.to(device, torch.bfloat16), run


def test_whisper_copies_heads_only_for_an_attention_that_may_need_it(device):
    stock, run = from_the_zoo("whisper", device)
    with Copies() as ran:
        run(stock)
    assert ran.passes["clone"] >= 9 and not checked(stock, run).passes["clone"]

    ours = torchlass.convert(stock)
    ours.set_attn_implementation("eager")
    assert not any("not copied" in row.outcome for row in torchlass.explain(ours))


@pytest.mark.parametrize("name", ["whisper", "t5", "wav2vec2"])
def test_self_attention_joins_q_with_k_and_v(name, device):
    stock, run = from_the_zoo(name, device)
    with Widths() as ran:
        run(torchlass.convert(copy.deepcopy(stock.eval())))
    # The encoder's and the decoder's, and then cross-attention's K and V.
    assert ran.layers == ([3] if name == "wav2vec2" else [3, 3, 2])
    checked(stock, run)


def test_a_keyword_that_is_passed_on_still_makes_it_cross_attention(device):
    stock = from_the_zoo("whisper", device)[0].model.encoder.layers[0]
    x, other = torch.randn(2, 2, 8, 96, device=device)

    def run(layer):
        dtype = layer.fc1.weight.dtype
        return layer(x.to(dtype), None, key_value_states=other.to(dtype))

    checked(stock, run)
    with Widths() as ran:
        run(torchlass.convert(stock))
    assert ran.layers == [2]


def test_a_gpt_of_ones_own(device):
    ran = checked(*from_the_zoo("own_gpt", device))
    assert ran.passes["rotate"] == ran.counts["linears"] == 1 and ran.passes["normalize"] == 5
    assert ran.counts["fused loss"] and not ran.counts["torch"]


@pytest.mark.parametrize("samples", [1, 2])
def test_flux(samples, device):
    pytest.importorskip("diffusers")
    ran = checked(*from_the_zoo("flux", device, batch=(samples, 8, 4)))
    assert ran.passes["rotate"] == 4 and not ran.counts["torch"]


def test_wan(device):
    pytest.importorskip("diffusers")
    ran = checked(*from_the_zoo("wan", device))
    assert ran.passes["rotate"] == 1 and not ran.counts["torch"]


def test_flux_follows_its_processors_and_compiles(reference_kernels):
    source = pytest.importorskip("diffusers.models.transformers.transformer_flux")

    class Negating(source.FluxAttnProcessor):
        def __call__(self, attn, hidden_states, *args, **kwargs):
            return super().__call__(attn, -hidden_states, *args, **kwargs)

    stock, run = from_the_zoo("flux", "cpu", batch=(1, 8, 4))
    ours = torchlass.convert(copy.deepcopy(stock))
    with torch.no_grad():
        before = run(ours)
        ours.single_transformer_blocks[0].compile(fullgraph=True, backend="eager")
        torch.testing.assert_close(run(ours), before)
    del ours.single_transformer_blocks[0]._compiled_call_impl
    for model in (ours, stock):
        model.set_attn_processor(Negating())
    check_against_stock(ours, stock, run)
    assert not torch.equal(run(ours), before)


def test_a_unet_of_diffusers(device):
    diffusers = pytest.importorskip("diffusers")
    stock = diffusers.UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        block_out_channels=[16],
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=16,
    ).to(device, torch.bfloat16)
    image, text = torch.randn(2, 4, 4, 4, device=device), tokens(2, 3, device=device)
    ran = checked(stock, lambda model: model(image.to(model.dtype), 5, text.to(model.dtype))[0])
    assert ran.counts["gated"] and not ran.counts["torch"]


UNBINDINGS = {
    "timm's": (True, lambda y: y.reshape(4, 6, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)),
    "by token": (True, lambda y: y.view(4, 6, 3, -1, 8).unbind(dim=-3)),
    "by index": (True, lambda y: ((z := y.view(4, 6, 3, 16).permute(2, 1, 0, 3))[0], z[2], z[1])),
    "each head's together": (False, lambda y: y.view(4, 6, 2, 3, 8).unbind(3)),
    "three heads": (False, lambda y: y.view(4, 2, 3, 3, 16).unbind(2)),
    "other tokens": (False, lambda y: y.view(6, 4, 3, 2, 8).unbind(2)),
}


class Packed(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.qkv, self.parts = nn.Linear(WIDTH, 3 * WIDTH), parts

    def forward(self, x):
        q, k, v = self.parts(self.qkv(x))
        return q * k.sigmoid() - 2 * v


@pytest.mark.parametrize("name", UNBINDINGS)
def test_ways_to_take_a_packed_layer_apart(name, device):
    is_fused, parts = UNBINDINGS[name]
    stock, run = Packed(parts).to(device, torch.bfloat16), on(tokens(device=device))
    assert checked(stock, run).counts["linears"] == is_fused
    with torch.no_grad():
        expected = run(stock)
        torch.testing.assert_close(run(torchlass.convert(stock)), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", ["timm's", "by token", "by index"])
def test_with_a_few_rows_a_packed_layer_stays_whole_unless_its_parts_may_be_written(name, device):
    stock = Packed(UNBINDINGS[name][1]).to(device, torch.bfloat16)
    ours = torchlass.convert(copy.deepcopy(stock))
    gemms = check_against_stock(ours, stock, on(tokens(device=device)))
    assert gemms["linears"] == (name == "by index") and not gemms["torch"]
