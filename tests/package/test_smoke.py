"""A quick pass over the product. `make oldest` runs it on the oldest supported releases."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchlass
from support.converting import check_against_stock

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
# What torchlass extends. A release may lack the last.
LIBRARIES = """
import importlib.util, peft, torch._inductor.graph, torch.utils.flop_counter
import torch._functorch.partitioners, transformers.integrations.finegrained_fp8
if importlib.util.find_spec("transformers.integrations.moe"):
    import transformers.integrations.moe
"""


@pytest.mark.parametrize("is_first", [True, False])
def test_import_in_either_order(is_first):
    imports = ["import torchlass", LIBRARIES][:: 1 if is_first else -1]
    script = "\n".join([*imports, "print(torchlass.explain(torchlass.Linear(8, 8)))"])
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "converted" in result.stdout and "support for torch." not in result.stdout


def tiny(name, device):
    import transformers

    sizes = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=1, vocab_size=64)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=1, head_dim=64, use_cache=False)
    config = transformers.AutoConfig.for_model(name, **sizes, bos_token_id=1, eos_token_id=2)
    return transformers.AutoModelForCausalLM.from_config(config).to(device, torch.bfloat16).eval()


def loss_and_logits(model):
    ids = torch.arange(3, 27, device=model.device).view(2, 12)
    output = model(input_ids=ids, labels=ids)
    return output.loss + output.logits


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
def test_a_converted_model_is_fused_and_as_stock(name, device):
    stock = tiny(name, device)
    ours = torchlass.convert(copy.deepcopy(stock))
    gemms = check_against_stock(ours, stock, loss_and_logits)
    assert gemms["linears"] == (name != "gpt2") and gemms["stored loss"] == 1 and not gemms["torch"]
    assert ") + residual" in str(torchlass.explain(ours))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_lora_is_fused_and_as_stock(checkpoints, device):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(tiny("llama", device), config).train()
    if checkpoints:
        stock.gradient_checkpointing_enable({"use_reentrant": False})
    ours = torchlass.convert(copy.deepcopy(stock))
    gemms = check_against_stock(ours, stock, loss_and_logits)
    assert gemms["adapted_linears"] and gemms["adapted_gated"] and not gemms["torch"]
    assert "support for torch." not in str(torchlass.explain(ours))


def test_a_converted_model_generates(device):
    stock, ids = tiny("llama", device), torch.arange(3, 8, device=device)[None]
    options = dict(max_new_tokens=2, min_new_tokens=2, use_cache=True, do_sample=False)
    output = torchlass.convert(copy.deepcopy(stock)).generate(
        ids, **options, output_logits=True, return_dict_in_generate=True
    )
    expected = stock(output.sequences[:, :-1]).logits[:, -2:].float()
    assert (torch.stack(output.logits, 1) - expected).norm() <= 0.03 * expected.norm()


def test_a_converted_block_compiles(device):
    stock = tiny("llama", device)
    ours = torchlass.convert(copy.deepcopy(stock))
    torch.compiler.reset()
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    found, expected = loss_and_logits(ours), loss_and_logits(stock)
    assert (found - expected).norm() <= 0.02 * expected.norm()
