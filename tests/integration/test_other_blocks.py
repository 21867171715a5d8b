"""MLPs and attention that are not modules of the usual form."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlass
from support.converting import (
    HIDDEN,
    WIDTH,
    Gemms,
    check_against_stock,
    forward_gemms,
    on,
    tokens,
)


def pair(stock, device):
    stock.to(device, torch.bfloat16)
    return torchlass.convert(copy.deepcopy(stock)), stock


def outcomes(model):
    return " ".join(row.outcome for row in torchlass.explain(model))


def test_a_long_sequential(device):
    layers = [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.GELU()]
    layers += [nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), nn.Dropout(0.0), nn.Linear(HIDDEN, HIDDEN)]
    layers += [nn.Tanh(), nn.Linear(HIDDEN, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, 8), nn.Tanh()]
    ours, stock = pair(nn.Sequential(*layers), device)
    x = tokens(device=device)
    check_against_stock(ours, stock, on(x))
    assert forward_gemms(ours, x) == {"activation": 3, "plain": 2}
    assert "fused as gelu(1) fused as 6(silu(3)) fused as 10(gelu(8))" in outcomes(ours)

    for model in (ours, stock):
        model[3].register_forward_hook(lambda module, args, output: 2 * output)
    assert check_against_stock(ours, stock, on(x))["activation"] == 2
    for model in (ours, stock):
        model[9] = nn.Sigmoid()
    check_against_stock(ours, stock, on(x))


class Inline(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.act, self.p = F.gelu, p

    def forward(self, x, scale):
        h = x * scale
        h = self.up(h)
        h = self.act(h)
        h = F.dropout(h, p=self.p, training=self.training)
        h = self.down(h)
        return h.tanh() + x


class Leaking(Inline):
    def forward(self, x, scale):
        h = self.up(x)
        h = torch.add(h, h.roll(1, 0))
        h = self.act(h)
        h = self.down(h)
        return h + torch.stack([F.gelu(self.up(x)) for x in (x, x * scale)]).mean()


def scaled(x):
    return lambda model: model(x.to(model.up.weight.dtype), 2)


def test_an_inline_mlp_follows_its_settings(device):
    (ours, stock), run = pair(Inline(), device), scaled(tokens(device=device))
    assert check_against_stock(ours, stock, run)["activation_gradient"] == 1
    assert type(ours) is type(pair(Inline(), device)[0])
    assert "fused as down(gelu(up))" in outcomes(ours)
    ours.act = stock.act = torch.sigmoid
    assert check_against_stock(ours, stock, run).keys() == {"plain"}
    assert "left to torch: `h = self.act(h)`" in outcomes(ours)
    check_against_stock(*pair(Leaking(), device), run)


def test_active_dropout_leaves_the_activation_fused(device):
    (ours, stock), run = pair(Inline(1.0), device), scaled(tokens(device=device))
    gemms = check_against_stock(ours, stock, run)
    assert gemms["activation"] == 1 and not gemms["activation_gradient"]
    assert "fused as gelu(up)" in outcomes(ours) and "not fused" not in outcomes(ours)
    assert check_against_stock(ours.eval(), stock.eval(), run)["activation_gradient"] == 1


def test_whisper(device):
    import transformers

    sizes = dict(d_model=32, num_mel_bins=8, max_source_positions=6, vocab_size=40)
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 72}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
    model = transformers.WhisperModel(transformers.WhisperConfig(**sizes, **tokens))
    sound, ids = torch.randn(2, 8, 12, device=device), torch.randint(40, (2, 5), device=device)

    def run(model):
        return model(sound.to(model.dtype), decoder_input_ids=ids).last_hidden_state

    ours, stock = pair(model, device)
    assert check_against_stock(ours, stock, run)["activation_gradient"] == 2
    rows = {row.outcome: row.modules for row in torchlass.explain(ours)}
    assert "encoder.layers.0" in rows["fused as out_proj + residual"]


def test_a_child_whose_decorator_renames_a_keyword(device):
    from transformers.utils.deprecation import deprecate_kwarg

    class Child(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Linear(WIDTH, WIDTH)

        @deprecate_kwarg("old", "99.0", new_name="new")
        def forward(self, x, new=1.0, **kwargs):
            return self.out(x.sin() + new)

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = Child()

        def forward(self, x, *unused, shift=0.0, **kwargs):
            return x + self.child(x - shift, **kwargs)

    (ours, stock), x = pair(Parent(), device), tokens(device=device)
    assert "fused as out + residual" in outcomes(ours)

    def run(model, **keywords):
        return model(x.to(model.child.out.weight), None, shift=1.0, **keywords)

    check_against_stock(ours, stock, partial(run, new=3.0))
    with pytest.warns(FutureWarning, match="`old` is deprecated"):
        check_against_stock(ours, stock, partial(run, old=3.0))


@pytest.mark.parametrize(
    ("activation", "family"),
    [("geglu", "gated"), ("swiglu", "gated"), ("gelu-approximate", "activation")],
)
def test_the_feed_forward_of_diffusers(activation, family, device):
    attention = pytest.importorskip("diffusers.models.attention")
    ours, stock = pair(attention.FeedForward(WIDTH, activation_fn=activation), device)
    x = tokens(device=device)
    assert check_against_stock(ours, stock, on(x))[f"{family}_gradient"] == 1
    assert forward_gemms(ours, x) == {family: 1, "plain": 1}
    ours.net[1].p = stock.net[1].p = 1.0
    assert not check_against_stock(ours, stock, on(x))[f"{family}_gradient"]


@pytest.mark.parametrize("kind", ["self", "cross", "distinct", "other widths"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention(kind, batch_first, device):
    width = 24 if kind == "other widths" else WIDTH
    stock = nn.MultiheadAttention(WIDTH, 2, batch_first=batch_first, kdim=width, vdim=width)
    nn.init.normal_(stock.in_proj_bias)
    query, key, value = (torch.randn(6, 6, w, device=device) for w in (WIDTH, width, width))
    padding = torch.arange(6, device=device).expand(6, 6) > 3

    def run(model):
        q, k, v = (t.to(model.out_proj.weight.dtype) for t in (query, key, value))
        inputs = {"self": (q, q, q), "cross": (q, k, k)}.get(kind, (q, k, v))
        output, weights = model(*inputs, key_padding_mask=padding)
        return torch.cat([output.flatten(), weights.flatten()])

    gemms = check_against_stock(*pair(stock, device), run)
    assert not gemms["torch"] and gemms["linears"] == (kind in ("self", "cross"))


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_transformer(norm_first, device):
    stock = nn.Transformer(
        WIDTH, 2, 1, 1, HIDDEN, 0.0, "gelu", batch_first=True, norm_first=norm_first
    )
    ours, stock = pair(stock, device)
    source, target = tokens(device=device), tokens(4, 5, device=device)

    def run(model):
        dtype = model.encoder.norm.weight.dtype
        return model(source.to(dtype), target.to(dtype))

    gemms = check_against_stock(pickle.loads(pickle.dumps(ours)), stock, run)
    assert not gemms["torch"] and gemms["activation_gradient"] == 2
    with torch.no_grad():
        expected = run(stock.eval())
        with Gemms() as gemms:
            torch.testing.assert_close(run(ours.eval()), expected, rtol=0, atol=0.06)
        assert gemms.counts == {"linears": 3, "activation": 2, "plain": 6}
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(run(compiled), expected, rtol=0, atol=0.06)


@pytest.mark.filterwarnings("ignore:.*nested")
def test_an_encoder_still_zeroes_padding_in_evaluation(device):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN, batch_first=True)
    ours, stock = pair(nn.TransformerEncoder(layer, 1).eval(), device)
    x, padding = tokens(device=device), torch.arange(6, device=device).expand(4, 6) > 3
    with torch.no_grad():
        found, expected = (model(x, src_key_padding_mask=padding) for model in (ours, stock))
    assert torch.equal(found, expected) and not found[:, 4:].any()


def test_a_filter_keeps_attention_on_torch(device):
    layer = nn.MultiheadAttention(WIDTH, 2).to(device, torch.bfloat16)
    torchlass.convert(layer, module_filter_fn=lambda module, name: False)
    assert type(layer) is nn.MultiheadAttention
