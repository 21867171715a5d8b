"""Drop-in modules."""

import torch
from torch import Tensor

from .._ops.linear import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on torchlass's kernels: same constructor, initialisation and state_dict."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
