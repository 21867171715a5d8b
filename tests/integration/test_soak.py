"""A long fine-tune at changing lengths, with generation in between, must not grow in memory."""

import ctypes
import gc
import random

import pytest
import torch

import torchlass
from support import generating, padding
from support.language_models import language_model

STEPS_BETWEEN_GENERATING = 5


class MallocCounts(ctypes.Structure):
    """glibc's `mallinfo2`, which unlike the resident size sees a leak of a few kilobytes."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]

    @classmethod
    def bytes_in_use(cls):
        query = ctypes.CDLL(None).mallinfo2
        query.restype = cls
        *_, mapped, _, _, on_the_heap, _, _ = query().counts
        return mapped + on_the_heap


def memory():
    gc.collect()
    return {
        "tensors": sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()),
        "host": MallocCounts.bytes_in_use(),
        "allocated": torch.cuda.memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
    }


def model_for(recipe, device):
    import peft

    # Four blocks are enough for some to run from a tape.
    model = language_model("qwen3", device, attention="sdpa", num_hidden_layers=4)
    if recipe == "lora":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return torchlass.convert(model, skip_padding=True, keep_logits=False)


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("recipe", ["lora", "all weights"])
def test_memory_stays_flat(recipe, device):
    model, draw = model_for(recipe, device), random.Random(0).randint
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    # The host reference is slow.
    longest, warmup, steps = (200, 200, 400) if device == "cuda" else (12, 100, 200)

    def prompts(side):
        return generating.prompts(device, [draw(3, longest) for _ in range(draw(1, 4))], side)

    def train(count):
        for step in range(1, count + 1):
            batch = prompts("right")
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            loss = model.train()(**batch, labels=labels).loss
            loss.backward()
            assert loss.isfinite()
            # Every second step adds to gradients that exist.
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if step % STEPS_BETWEEN_GENERATING == 0:
                generating.generate(model.eval(), prompts("left"), draw(4, 8))

    train(warmup)
    before = memory()
    train(steps)
    growth = {name: amount - before[name] for name, amount in memory().items()}
    print(f"growth: {growth}")
    assert padding.outcome(model) == "fused as blocks that skip padding"
    assert generating.outcome(model) == generating.REPLAYED
    assert growth["tensors"] <= 0 and growth["allocated"] <= 0 and growth["reserved"] <= 16 * 2**20
    # On a GPU each new length adds to the cache of plans, until that is full.
    assert growth["host"] < (16 * 2**20 if device == "cuda" else 2**18)
