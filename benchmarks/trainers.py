"""A job through transformers' Trainer and TRL's trainers, with LoRA and their defaults.

python -m benchmarks.trainers [--job NAME] [TRAINER ...]
"""

import argparse
import tempfile
import time
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import torchlass

from .jobs import JOBS, Job, draw_batch
from .model_builders import build
from .model_sides import synchronise
from .model_zoo import DEVICE
from .options import parse_with_names

TRAINERS = "Trainer", "SFT", "DPO", "GRPO"
# Of the first epoch, which is not timed, and of the second.
ROWS = 64
# GRPO has one prompt, and so one step of 8 completions.
COMPLETION = 128


class EpochClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        synchronise()
        self.times.append(time.perf_counter())


def number_tokenizer(vocabulary: int) -> Any:
    """Each token's text is its number."""
    words = {str(token): token for token in range(vocabulary)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = {"pad_token": "<pad>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def draw_rows(kind: str, job: Job, vocabulary: int) -> list[dict[str, Any]]:
    batch, rows = draw_batch(job._replace(rows=ROWS), vocabulary), []
    for ids, mask, labels in zip(*(tensor.cpu() for tensor in batch.values()), strict=True):
        ids, labels = ids[mask.bool()], labels[mask.bool()]
        prompt, answer, other = (
            "".join(f" {token}" for token in part.tolist())
            for part in (ids[labels < 0], ids[labels >= 0], ids[labels >= 0][::2])
        )
        columns = {
            "Trainer": {"input_ids": ids.tolist(), "labels": labels.tolist()},
            "SFT": {"prompt": prompt, "completion": answer},
            "DPO": {"prompt": prompt, "chosen": answer, "rejected": other},
            "GRPO": {"prompt": prompt},
        }
        rows.append(columns[kind])
    return rows[:1] if kind == "GRPO" else rows


def share_of_odd_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def train(kind: str, job: Job, converts: bool, folder: str) -> tuple[float, float]:
    """Returns the second epoch's milliseconds, and the mean loss."""
    model = build(job.model._replace(lora=None))[0]
    # The tokenizer adds its pad and its end.
    words = model.config.vocab_size - 2
    tokenizer, clock = number_tokenizer(words), EpochClock()
    if converts:
        # TRL's trainers have losses of their own.
        torchlass.convert(model, skip_padding=True, keep_logits=kind != "Trainer")
    rows, lora = draw_rows(kind, job, words), peft.LoraConfig(r=16, target_modules="all-linear")
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    settings: dict[str, Any] = {
        "num_train_epochs": 2,
        "save_strategy": "no",
        "use_cpu": DEVICE == "cpu",
    }
    if kind == "Trainer":
        arguments = transformers.TrainingArguments(folder, **settings)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        model = peft.get_peft_model(model, lora)
        trainer = transformers.Trainer(model, arguments, collator, **given)
    else:
        if kind == "GRPO":
            settings["max_completion_length"] = COMPLETION
            given["reward_funcs"] = share_of_odd_tokens
            model.generation_config.use_cache = True
        arguments = getattr(trl, f"{kind}Config")(folder, **settings)
        trainer = getattr(trl, f"{kind}Trainer")(model, args=arguments, peft_config=lora, **given)
    trainer.add_callback(clock)
    loss = trainer.train().training_loss
    return 1000 * (clock.times[1] - clock.times[0]), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, default="qwen3", help="its model and rows' lengths")
    options = parse_with_names(parser, "trainer", TRAINERS)
    job = JOBS[options.job].tiny() if options.tiny else JOBS[options.job]
    lines = [f"{'':8}{'stock ms':>10}{'ours':>8}{'ratio':>7}{'stock loss':>12}{'ours':>9}"]
    for kind in options.names:
        with tempfile.TemporaryDirectory() as folder:
            (stock, loss), (ours, our_loss) = (train(kind, job, x, folder) for x in (False, True))
        lines.append(
            f"{kind:8}{stock:10.0f}{ours:8.0f}{stock / ours:7.2f}{loss:12.4f}{our_loss:9.4f}"
        )
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}: an epoch of {ROWS} rows", *lines, sep="\n")


if __name__ == "__main__":
    main()
