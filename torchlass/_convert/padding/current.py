"""The innermost call of a model that skips padding, which its stack and its loss both look up."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._ops.sequences import Packing
from ..registry import Conventions

# Given the hidden states, it marks the positions that a model's loss reads.
Loss = Callable[[Tensor], Tensor | None]


@dataclass
class ModelCall:
    model: Any
    conventions: Conventions
    loss: Loss
    outer: "ModelCall | None"
    # Set by a stack whose tokens were packed, for its own model.
    packing: Packing | None = None
    # Set for every model around that stack too: no loss reads more positions than this.
    most_counted: int | None = None

    def outwards(self) -> list["ModelCall"]:
        return [self, *(self.outer.outwards() if self.outer else ())]

    @property
    def defers_logits(self) -> bool:
        return not self.model._options.keep_logits and self.model.training


current_call = contextvars.ContextVar[ModelCall | None]("torchlass", default=None)


def most_counted_by(model: Any) -> int | None:
    call = None if is_dynamo_compiling() else current_call.get()
    return call.most_counted if call and call.model is model else None
