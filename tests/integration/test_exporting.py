"""A converted model under the tools that turn it into a graph: ONNX, TorchScript and torch.fx."""

import copy
import io
from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import torchlass
from support.converting import (
    SMALL_MODEL_GEMMS,
    WIDTH,
    Gated,
    Gemms,
    Mlp,
    forward_gemms,
    small_model,
    tokens,
)
from support.language_models import labelled, language_model

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="torch has dropped it"
)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def vision_transformer():
    import timm

    return timm.models.VisionTransformer(16, 8, embed_dim=32, depth=1, num_heads=2, num_classes=5)


def example(name, device):
    """A model in float16, which every exporter takes, and its input."""
    if name == "mlps":
        model, x = small_model(), tokens()
    elif name == "vit":
        model, x = vision_transformer(), torch.randn(2, 3, 16, 16)
    elif name == "encoder":
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 40, batch_first=True)
        model, x = nn.TransformerEncoder(layer, 2), tokens()
    else:
        model, x = Logits(language_model(name)), labelled()["input_ids"]
    x = x.half() if x.is_floating_point() else x
    return model.to(device, torch.float16).eval(), x.to(device)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        ("mlps", False),
        ("mlps", True),
        ("vit", False),
        ("vit", True),
        ("gpt2", True),
        ("llama", True),
    ],
)
def test_onnx_gets_the_stock_graph(name, dynamo, device):
    onnx = pytest.importorskip("onnx")
    stock, x = example(name, device)

    def operators(model):
        if dynamo:
            graph = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto.graph
        else:
            torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False)
            graph = onnx.load_from_string(file.getvalue()).graph
        return Counter((node.domain, node.op_type) for node in graph.node)

    ours = torchlass.convert(copy.deepcopy(stock))
    with torchlass.flags(strict=False):
        assert operators(ours) == operators(stock)
    assert not forward_gemms(ours, x)["torch"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@needs_torchscript
@pytest.mark.parametrize("name", ["mlps", "vit", "encoder"])
def test_torchscript_compiles_the_stock_code(name, device):
    stock, x = example(name, device)
    ours = torchlass.convert(copy.deepcopy(stock))
    before = forward_gemms(ours, x)
    torch.jit.save(torch.jit.script(ours), file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded(x), torch.jit.script(stock)(x))
    assert forward_gemms(ours, x) == before and not before["torch"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@needs_torchscript
def test_torchscript_compiles_one_layer():
    layer, x = torchlass.Linear(WIDTH, 5, bias=False), tokens(dtype=torch.float32)
    assert torch.equal(torch.jit.script(layer)(x), layer(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@needs_torchscript
@pytest.mark.parametrize("part", ["mlp", "mlp.act_fn", "mlp.up_proj", "input_layernorm"])
def test_a_part_that_is_already_scripted_is_left_alone(part, reference_kernels):
    model, batch = language_model("llama"), labelled()
    block = model.model.layers[0]
    block.set_submodule(part, scripted := torch.jit.script(block.get_submodule(part)))
    expected = model(**batch).loss
    torchlass.convert(model)
    torch.testing.assert_close(model(**batch).loss, expected, rtol=0.01, atol=0)
    assert block.get_submodule(part) is scripted
    assert "one GEMM of q_proj, k_proj, v_proj" in str(torchlass.explain(model))
    assert torch.equal(torchlass.revert(model)(**batch).loss, expected)


@pytest.mark.parametrize("name", ["mlps", "vit"])
def test_fx_keeps_layers_as_leaves(name, device):
    stock, x = example(name, device)
    traced = [torch.fx.symbolic_trace(m) for m in (stock, torchlass.convert(copy.deepcopy(stock)))]
    theirs, ours = ([(n.op, n.target) for n in module.graph.nodes] for module in traced)
    assert ours == theirs
    assert forward_gemms(traced[1], x).keys() == {"plain"}
    torch.testing.assert_close(traced[1](x), stock(x), rtol=0, atol=0.01)


def test_fx_runs_a_layers_hook_once():
    model, x = torchlass.convert(small_model(dtype=torch.float32)), tokens(dtype=torch.float32)
    model[2].register_forward_hook(lambda module, args, output: 2 * output)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
    assert torch.equal(torch.fx.symbolic_trace(model[0].fc1)(x), model[0].fc1(x))


def test_torchvisions_feature_extraction(device):
    from torchvision.models import VisionTransformer, feature_extraction

    stock = VisionTransformer(16, 8, 1, 2, 32, 64).to(device, torch.float16).eval()
    ours = torchlass.convert(copy.deepcopy(stock))
    names = feature_extraction.get_graph_node_names(stock)
    assert feature_extraction.get_graph_node_names(ours) == names

    x, node = (
        torch.randn(2, 3, 16, 16).to(device, torch.float16),
        "encoder.layers.encoder_layer_0.mlp",
    )
    found, expected = (
        feature_extraction.create_feature_extractor(m, [node]) for m in (ours, stock)
    )
    torch.testing.assert_close(found(x), expected(x), rtol=0, atol=0.02)
    assert not forward_gemms(found, x)["torch"]


def test_fake_cuda_tensors_need_no_gpu(built):
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        model = torchlass.convert(nn.Sequential(Mlp(), Gated(), nn.Linear(WIDTH, 13)))
        with Gemms() as gemms:
            output = model(torch.empty(4, 6, WIDTH))
        queries, _ = torchlass.linears(output, [torch.empty(8, 13, dtype=output.dtype)] * 2)
    assert output.is_cuda and queries.shape == (4, 6, 8) and gemms.counts == SMALL_MODEL_GEMMS
