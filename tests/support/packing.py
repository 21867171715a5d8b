"""Random packed weights, and what they stand for, worked out apart from the library.

Also what the tests of quantised models share.
"""

import copy

import pytest
import torch

import torchlass
from torchlass._weights.packed import PackedWeight

DTYPES = ["int4", "int8", "fp8"]
WIDE = dict(hidden_size=128, intermediate_size=256, head_dim=64)
# The name, the values in a group or None, and whether there are zero points.
SCHEMES = [
    ("int4", 128, False),
    ("int4", 128, True),
    ("int4", 32, True),
    ("int4", 64, False),
    ("int4", None, True),
    ("int8", None, False),
    ("int8", 64, True),
    ("fp8", None, False),
    ("fp8", 128, False),
]


def _words(fields, bits):
    count = 32 // bits
    padded = torch.nn.functional.pad(fields, (0, -fields.size(-1) % count)).unflatten(
        -1, (-1, count)
    )
    return (padded << bits * torch.arange(count, device=fields.device)).sum(-1).int()


def random_weight(scheme, *shape, dtype=torch.bfloat16, device="cuda", exact=True):
    """With its values in float64. If `exact`, sums of them are exact in fp32."""
    (name, group, has_zero_points), (*rows, depth) = scheme, shape
    bits, groups = 4 if name == "int4" else 8, (*rows, depth // (group or depth))
    scales = 2.0 ** torch.randint(-6, -3, groups, device=device)
    scales = (scales if exact else scales * torch.randn_like(scales)).to(dtype)
    zeros = torch.randint(2**bits, groups, device=device) if has_zero_points else None
    if name == "fp8":
        codes = torch.randint(127, shape, device=device) + 128 * torch.randint(
            2, shape, device=device
        )
        values = codes.to(torch.uint8).view(torch.float8_e4m3fn)
        values = torch.randint(-9, 10, shape, device=device).to(values.dtype) if exact else values
        plain = values.double().unflatten(-1, (groups[-1], -1))
    else:
        fields = torch.randint(2**bits, shape, device=device)
        values, plain = _words(fields, bits), fields.unflatten(-1, (groups[-1], -1)).double()
        plain = plain - (2 ** (bits - 1) if zeros is None else zeros.unsqueeze(-1))
    zero_points = None if zeros is None else _words(zeros.mT, bits).mT
    decoded = (plain * scales.unsqueeze(-1)).flatten(-2).to(dtype).double()
    return PackedWeight(values, scales, zero_points, bits, depth), decoded


def outcomes(model):
    found = {}
    for row in torchlass.explain(model):
        for name in row.modules:
            found[name] = f"{found.get(name, '')}{row.outcome}. "
    return found


def decoded_twin(model):
    return torchlass.revert(copy.deepcopy(model))


def tiny_t5(device="cpu"):
    import transformers

    sizes = dict(d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1, vocab_size=67)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).to(device, torch.bfloat16).eval()


def with_adapters(model, **settings):
    """They change the output by far more than rounding does."""
    peft = pytest.importorskip("peft")
    defaults = dict(r=8, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
