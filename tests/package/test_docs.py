"""Runs the Python examples of each page in order, as a reader would."""

import logging
import re
import runpy
from pathlib import Path

import pytest
import torch

import torchlass
from support.converting import Gemms

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
    # test_trainers.py and test_generation.py have these pages, which need a tokenizer.
    and page.name not in ("finetuning.md", "generation.md")
}


@pytest.fixture(autouse=True)
def no_download_and_no_trace(monkeypatch, tmp_path):
    import transformers

    def small_gpt2(name, dtype):
        config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2)
        return transformers.GPT2LMHeadModel(config).to(getattr(torch, dtype))

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", small_gpt2)
    monkeypatch.chdir(tmp_path)
    yield
    logging.getLogger("torchlass").setLevel(logging.NOTSET)
    torchlass._plan.tuning._winners.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("page", EXAMPLES)
def test_on_the_gpu(page):
    with torchlass.record() as calls:
        exec("\n".join(EXAMPLES[page]), {})
    assert calls and all(call.config for call in calls)


def test_the_small_gpt_learns(device):
    example = runpy.run_path(str(ROOT / "examples" / "small_gpt.py"))
    with Gemms() as gemms:
        losses = example["train"](12 if device == "cpu" else 200, device)
    assert losses[-1] < (4.5 if device == "cpu" else 2.5) < losses[0]
    assert gemms.counts["linears"] and gemms.passes["rotate"] and not gemms.counts["torch"]


def test_make_run_trains_both_models_alike(device):
    example = runpy.run_path(str(ROOT / "examples" / "train.py"))
    stock, converted = example["train_both"](30, device)
    assert converted.losses == pytest.approx(stock.losses, rel=0.03)
    assert converted.losses[-1] < 0.9 * converted.losses[0]


@pytest.mark.filterwarnings("ignore:torchlass is running on torch's own ops")
@pytest.mark.parametrize(
    "page", sorted(EXAMPLES.keys() - {"api.md", "epilogues.md", "loss.md", "numerics.md"})
)
def test_on_the_cpu(page):
    source = "\n".join(EXAMPLES[page]).replace('"cuda"', '"cpu"').replace("8192", "2")
    with torchlass.record() as calls:
        exec(source, {})
    assert calls and all(call.fallback for call in calls)
