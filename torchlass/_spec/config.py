"""The public description of how one GEMM is run."""

import re
from dataclasses import dataclass
from typing import Final, Literal

_TEXT = re.compile(
    r"(\w+) (\d+)x(\d+)x(\d+) (\w+)( swap)?(?: cluster=(\d+)x(\d+))?(?: split_k=(\d+) in (\w+))?"
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A kernel and its run-time choices. Take one from `configs`, or vary one with `replace`.

    Attributes:
        kernel: "hopper" or "portable".
        tile: One block's tile: output rows, output columns, and depth along K.
        schedule: For Hopper, "cooperative", "pingpong" or "streaming". For the portable kernel,
            "multistage", or "gather" and "thin", which read any strides without an aligned copy.
            float32 also has "fma" and "dot", which use no tensor cores. A packed weight has
            "unpacking".
        swap: Whether the kernel computes the transpose, which allows tiles of few rows.
        cluster: Blocks along the output's rows and columns that share their loads.
        split_k: Parts that K is cut into. Their fp32 sums are added in a fixed order.
        reduction: Where those parts meet: in the "cluster" or in a "workspace". With "stream", only
            the last wave's tiles are cut, into at most `split_k` parts.
    """

    kernel: str
    tile: tuple[int, int, int]
    schedule: str
    swap: bool = False
    cluster: tuple[int, int] = (1, 1)
    split_k: int = 1
    reduction: str = "workspace"

    def __str__(self) -> str:
        text = f"{self.kernel} {self.tile[0]}x{self.tile[1]}x{self.tile[2]} {self.schedule}"
        if self.swap:
            text += " swap"
        if self.cluster != (1, 1):
            text += f" cluster={self.cluster[0]}x{self.cluster[1]}"
        if self.split_k != 1:
            text += f" split_k={self.split_k} in {self.reduction}"
        return text


# In a config's place, these ask for torch's GEMM, and for the planner's choice among the kernels.
TORCH: Final = "torch"
ANY_KERNEL: Final = "any kernel"
# How one GEMM is run.
Choice = Config | Literal["torch"]


def parse_choice(text: str) -> Choice:
    return TORCH if text == TORCH else parse_config(text)


def parse_config(text: str) -> Config:
    """The inverse of `str`. Operators, exported programs and tuning files hold configs as text."""
    match = _TEXT.fullmatch(text)
    if match is None:
        raise ValueError(f"torchlass: {text!r} is not a config; sizes must be positive integers")
    kernel, m, n, k, schedule, swap, cluster_m, cluster_n, split_k, reduction = match.groups()
    return Config(
        kernel=kernel,
        tile=(int(m), int(n), int(k)),
        schedule=schedule,
        swap=bool(swap),
        cluster=(int(cluster_m or 1), int(cluster_n or 1)),
        split_k=int(split_k or 1),
        reduction=reduction or "workspace",
    )
