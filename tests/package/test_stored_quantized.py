"""Quantised models that the release 60b6da4 stored. Never regenerate these files."""

from pathlib import Path

import pytest
import torch

import torchlass
from support.fp8 import error

DATA = Path(__file__).parents[1] / "data"


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("file", "dtype"),
    [("quantized", dtype) for dtype in ("int4", "int8", "fp8")]
    + [("quantized_experts", dtype) for dtype in ("int4", "fp8")],
)
@pytest.mark.parametrize("converts", [False, True])
def test_a_pickle_and_its_state_open_whole(file, dtype, converts):
    if "experts" in file:
        pytest.importorskip("transformers")
    stored = torch.load(DATA / f"{file}_v2.pt", weights_only=False)
    x, (model, state, output, decoded) = stored["input"], stored[dtype].values()
    model = torchlass.convert(model) if converts else model
    assert_same(model.state_dict(), state)
    assert error(model(x), output.double()) < 0.01

    assert_same(torchlass.revert(model).state_dict(), decoded)
    assert all(parameter.requires_grad for parameter in model.parameters())
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    torchlass.quantize(model, dtype, group_size=32).load_state_dict(state)
    assert error(model(x), output.double()) < 0.01


def test_a_checkpoint_opens_whole(tmp_path):
    pytest.importorskip("compressed_tensors")
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    folder = DATA / "quantized_checkpoint_v1"
    expected = load_file(folder / "expected.safetensors")
    for source in (folder, tmp_path):
        model = torchlass.convert(AutoModelForCausalLM.from_pretrained(source))
        assert all(
            f"in {name}" in str(torchlass.explain(model)) for name in ("int4", "int8", "fp8")
        )
        assert error(model(expected["ids"]).logits, expected["logits"].double()) < 0.02
        model.save_pretrained(tmp_path)
