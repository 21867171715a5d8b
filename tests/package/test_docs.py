"""Runs the Python examples of each page in order, as a reader would."""

import logging
import re
import runpy
from pathlib import Path

import pytest
import torch

import torchlass
from support.converting import Gemms, without_cudnn_attention
from support.generating import REPLAYED

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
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
    assert any((ids == 0).any() for ids in example["padded_batches"](30, device))
    # cuDNN would plan attention for every length.
    with without_cudnn_attention():
        stock, converted = example["train_both"](30, device)
    assert "blocks that skip padding" in converted.explanation
    assert REPLAYED in converted.explanation
    assert converted.losses == pytest.approx(stock.losses, rel=0.03)
    assert converted.losses[-1] < 0.9 * converted.losses[0]
    assert converted.text.startswith(example["PROMPT"]) and converted.text != example["PROMPT"]


def test_make_run_says_when_the_kernels_did_not_run(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["train", "--steps", "2", "--plot", "losses.png"])
    # This puts back the choice of attention, which the example changes.
    with without_cudnn_attention():
        runpy.run_path(str(ROOT / "examples" / "train.py"), run_name="__main__")
    assert capsys.readouterr().out.count("kernels did not run") == 1
    assert Path("losses.png").stat().st_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(file).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


@pytest.mark.filterwarnings("ignore:torchlass is running on torch's own ops")
@pytest.mark.parametrize(
    "page", sorted(EXAMPLES.keys() - {"api.md", "epilogues.md", "loss.md", "numerics.md"})
)
def test_on_the_cpu(page):
    source = "\n".join(EXAMPLES[page]).replace('"cuda"', '"cpu"').replace("8192", "2")
    with torchlass.record() as calls:
        exec(source, {})
    assert calls and all(call.fallback for call in calls)
