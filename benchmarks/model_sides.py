"""One model, and the ways of running it that benchmarks.models compares."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchlass

from .model_builders import blocks_of, build, has_language_head, result_of
from .model_zoo import CACHE_LENGTH, DEVICE, Entry

SIDES = (
    "stock",
    "compiled",
    "liger",
    "torchao",
    "torchlass",
    "no_logits",
    "fp8",
    "int4",
    "torchlass_compiled",
)
# These change the model for good, so each has a process of its own. Each needs this package.
APART = {"liger": "liger_kernel", "torchao": "torchao"}


def applies(side: str, entry: Entry) -> bool:
    if side in ("stock", "torchlass"):
        return True
    if side == "torchao":
        return entry.work == "train" and entry.architecture == "llama" and not entry.lora
    if side in ("fp8", "int4"):
        work = "train" if side == "fp8" else "token"
        return entry.work == work and entry.architecture in ("llama", "qwen3")
    if side == "liger":
        return entry.work == "train" and entry.architecture in ("llama", "qwen3", "gemma3_text")
    returns_logits = has_language_head(entry)
    return entry.work != "token" and (side != "no_logits" or returns_logits)


def is_compiled(side: str) -> bool:
    return side.endswith("compiled") or side == "torchao"


def synchronise() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


@contextlib.contextmanager
def compiled_blocks(model: Any, *, dynamic: bool, with_loss: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for block in blocks_of(model):
            block.compile(dynamic=dynamic)
            undo.callback(delattr, block, "_compiled_call_impl")
        if with_loss and hasattr(model, "loss_function"):
            model.loss_function = torch.compile(model.loss_function, dynamic=dynamic)
            undo.callback(delattr, model, "_loss_function")
        yield


class Contest:
    """The sides take turns on the same weights."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.model, self.inputs = build(entry)
        self.inner = self.model.get_base_model() if entry.lora else self.model

    def apply(self, side: str) -> None:
        if side == "liger":
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(self.inner)
        if side == "torchao":
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            config = Float8LinearConfig.from_recipe_name("rowwise")
            convert_to_float8_training(self.inner.model, config=config)

    @contextlib.contextmanager
    def side(self, side: str) -> Iterator[Callable[[], Any]]:
        """Gives a step. A compiled side has each block compiled, and the stock model's loss."""
        with contextlib.ExitStack() as undo:
            if side == "int4":
                weights = [weight.data for weight in self.model.parameters()]
                undo.callback(self._restore, weights)
                torchlass.quantize(self.model, "int4")
            if side not in ("stock", "compiled", *APART):
                torchlass.convert(self.model, keep_logits=side != "no_logits", fp8=side == "fp8")
                undo.callback(torchlass.revert, self.model)
                undo.enter_context(torchlass.flags(strict=DEVICE == "cuda"))
            if is_compiled(side):
                with_loss = side != "torchlass_compiled"
                undo.enter_context(compiled_blocks(self.inner, dynamic=False, with_loss=with_loss))
            undo.callback(self.model.zero_grad)
            steps = {"train": self._train, "forward": self._forward}
            yield steps.get(self.entry.work) or self._token()

    def turn_to(self, work: str, inputs: dict[str, Any], rows: int) -> Callable[[], Any]:
        """Gives a step of training, or a forward, on the first rows of these inputs."""
        self.entry = self.entry._replace(work=work)
        self.model.train(work == "train")
        self.inputs = {name: tensor[:rows].clone() for name, tensor in inputs.items()}
        return self._train if work == "train" else self._forward

    def _restore(self, weights: list[Tensor]) -> None:
        for parameter, weight in zip(self.model.parameters(), weights, strict=True):
            parameter.data = weight

    def _train(self) -> None:
        self.model.zero_grad()
        result_of(self.entry, self.model, self.inputs).backward()

    @torch.no_grad()
    def _forward(self) -> Tensor:
        return result_of(self.entry, self.model, self.inputs)

    @torch.no_grad()
    def _token(self) -> Callable[[], Any]:
        from transformers import StaticCache

        ids, cache = (
            self.inputs["input_ids"],
            StaticCache(self.model.config, max_cache_len=CACHE_LENGTH),
        )
        self.model(ids, past_key_values=cache)
        token, position = ids[:, -1:].clone(), torch.full_like(ids[:, -1:], ids.size(1))

        @torch.no_grad()
        def step() -> Any:
            return self.model(token, position_ids=position, past_key_values=cache)

        if DEVICE != "cuda":
            return step
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        # The graph's tensors must outlive it.
        return lambda keep=step: graph.replay()  # type: ignore[misc]

    def evidence(self, step: Callable[[], Any]) -> np.ndarray:
        """Values that all sides must agree on: a part of the output, or of every gradient."""
        torch.manual_seed(1)
        output = step()
        values: Tensor
        if self.entry.work == "train":
            grads = [p.grad for p in self.model.parameters() if p.grad is not None]
            values = torch.cat([grad.flatten()[-4096:] for grad in grads])
        elif self.entry.work == "forward":
            values = output.flatten()[:: output.numel() // 2**18 | 1]
        else:
            values = self._forward()[0, -1]
        return values.float().cpu().numpy()

    def lap(self, step: Callable[[], Any], steps: int) -> tuple[float, float]:
        """Milliseconds per step, and the peak GiB of the weights and a step's tensors."""
        steps *= 20 if self.entry.work == "token" else 1
        step()
        self.model.zero_grad()
        synchronise()
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        # A full collection of the libraries' objects takes as long as several steps.
        gc.freeze()
        start = time.perf_counter()
        for _ in range(min(steps, CACHE_LENGTH // 2)):
            step()
        synchronise()
        milliseconds = (time.perf_counter() - start) * 1000 / min(steps, CACHE_LENGTH // 2)
        gc.unfreeze()
        weights = sum(parameter.nbytes for parameter in self.model.parameters())
        return milliseconds, (torch.cuda.max_memory_allocated() - resident + weights) / 2**30
