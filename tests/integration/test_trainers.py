"""skip_padding in the trainers that people use, against the stock model's run."""

import copy

import pytest
import torch

import torchlass
from support.generating import REPLAYED, outcome
from support.language_models import VOCABULARY, language_model, pretrained, run_example, tokenizer
from support.padding import BlockTokens


def text(most):
    return "".join(
        f" {word}" for word in torch.randint(3, VOCABULARY, [torch.randint(2, most, ())]).tolist()
    )


def settings(folder, device, **more):
    fixed = {"logging_steps": 1, "disable_tqdm": True, "save_strategy": "no", "max_steps": 4}
    return fixed | {"output_dir": str(folder), "use_cpu": device == "cpu"} | more


def curve(trainer, key="loss"):
    return torch.tensor([row[key] for row in trainer.state.log_history if key in row])


def assert_skips_padding(model):
    assert "fused as blocks that skip padding" in str(torchlass.explain(model))


@pytest.mark.parametrize(
    ("kind", "columns"),
    [("SFT", ["prompt", "completion"]), ("DPO", ["prompt", "chosen", "rejected"])],
)
def test_trl_with_lora(kind, columns, device, tmp_path):
    trl = pytest.importorskip("trl")
    import datasets
    import peft

    rows = datasets.Dataset.from_list([{name: text(12) for name in columns} for _ in range(16)])
    stock, trainers = language_model("qwen3", device, attention="sdpa", num_hidden_layers=2), []
    for model in (torchlass.convert(copy.deepcopy(stock), skip_padding=True), stock):
        options = settings(tmp_path, device, learning_rate=0.01, per_device_train_batch_size=4)
        torch.manual_seed(1)
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(**options),
            train_dataset=rows,
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear"),
        )
        trainer.train()
        trainers.append(trainer)
    assert_skips_padding(trainers[0].model)
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(*(curve(x, key) for x in trainers), rtol=0.05, atol=0)


@pytest.mark.parametrize("has_lora", [True, False])
def test_grpo_generates_on_a_captured_step(has_lora, device, tmp_path):
    trl = pytest.importorskip("trl")
    import datasets
    import peft

    def reward(completion_ids, **_):
        return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]

    rows = datasets.Dataset.from_list([{"prompt": text(12)} for _ in range(16)])
    stock, trainers = language_model("qwen3", device, attention="sdpa", use_cache=True), []
    # So hot that rounding cannot change a choice.
    sampling = {"num_generations": 4, "max_completion_length": 8, "temperature": 1e3}
    for model in (torchlass.convert(copy.deepcopy(stock)), stock):
        torch.manual_seed(1)
        trainer = trl.GRPOTrainer(
            model,
            reward,
            trl.GRPOConfig(**settings(tmp_path, device, learning_rate=0.01, **sampling)),
            rows,
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear") if has_lora else None,
        )
        trainer.train()
        trainers.append(trainer)
    assert outcome(trainers[0].model) == REPLAYED
    torch.testing.assert_close(*(curve(x, "reward") for x in trainers), rtol=0.05, atol=0)
    torch.testing.assert_close(*(curve(x, "grad_norm") for x in trainers), rtol=0.1, atol=0)


def test_the_manuals_example(device, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    model = language_model("llama", device, attention="sdpa")
    monkeypatch.chdir(tmp_path)
    names = run_example("finetuning.md", model, monkeypatch)
    assert names["trainer"].state.global_step == 12
    assert_skips_padding(model)


def test_the_trainer_follows_the_stock_curve_through_evaluation_and_resuming(device, tmp_path):
    import transformers

    # The host reference would take many minutes for all 30 blocks.
    layers = {"num_hidden_layers": 3} if device == "cpu" else {}
    stock, ids = pretrained("HuggingFaceTB/SmolLM2-135M", **layers)
    rows = [ids[0, start : start + length] for start, length in [(0, 9), (9, 3), (5, 4), (12, 8)]]

    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
        return {"input_ids": labels.clamp(0), "attention_mask": labels >= 0, "labels": labels}

    def trained(model, folder, resumed=None):
        saving = {
            "save_strategy": "steps",
            "save_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 2,
        }
        options = settings(folder, device, bf16=True, per_device_train_batch_size=2, **saving)
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(**options), collate, rows, rows[:2]
        )
        trainer.train(resumed)
        return trainer

    def skipping():
        return torchlass.convert(copy.deepcopy(stock), skip_padding=True)

    with BlockTokens() as seen:
        ours = trained(skipping(), tmp_path / "ours")
    resumed = trained(skipping(), tmp_path / "resumed", str(tmp_path / "ours" / "checkpoint-2"))
    theirs = trained(stock, tmp_path / "stock")
    assert seen.counts and max(seen.counts) <= 17
    for key in ("loss", "eval_loss"):
        torch.testing.assert_close(curve(ours, key), curve(theirs, key), rtol=0.03, atol=0)
        torch.testing.assert_close(curve(resumed, key), curve(ours, key), rtol=0.01, atol=0)
