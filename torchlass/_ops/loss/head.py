"""The output layer's three GEMMs, on as many tokens at a time as scratch memory allows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.native import binding
from ..._spec.families import FAMILIES
from ..._spec.staging import STRIP_ROWS
from ..._spec.tilings import PortableTiling, Tiling
from .gradients import Factored, Plain
from .objective import Objective, Statistics, centre_of
from .stored import padded_matrix, statistics_of

# This leaves room under 2.5 GB for a GEMM's own workspace.
SCRATCH_BYTES = 2_400_000_000
# An exponential may reach 2**64. Its row's factor then still has room in bfloat16.
_LARGEST_EXPONENT = 44.0
# The epilogue's capped logits are off by up to 2**-21 of the cap, however small they are.
_LARGEST_CAP = 1024.0
# With fewer, the GEMMs have too few tiles to gain from skipping ignored tokens.
_FEWEST_TOKENS, _FEWEST_CLASSES = 2048, 4096


def _classes_of_a_warp(tiling: Tiling) -> int:
    if isinstance(tiling, PortableTiling):
        return tiling.tile[1] // tiling.warps[1]
    return STRIP_ROWS if tiling.swap else tiling.cols


# Each warp leaves a float for each token and reduction. This allows for any kernel, so that chunks
# are the same on every GPU. Smoothing has a further sum, but stores no logits beside it.
_EXPONENTIALS = FAMILIES["exponentials"]
_PART_BYTES = 4 * len(_EXPONENTIALS.reductions)
_CLASSES_OF_A_PART = min(map(_classes_of_a_warp, _EXPONENTIALS.tilings))


class Head(NamedTuple):
    """`[tokens, features]`, `[classes, features]` and `[classes]`."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def has_epilogue(self, cap: float) -> bool:
        """Whether the GEMM can sum its own exponentials."""
        return self.input.dtype != torch.float32 and cap <= _LARGEST_CAP

    def stores_exponentials(self, smooths: bool, cap: float) -> bool:
        """Whether forward can store the exponentials for backward, as a `Factored` gradient.

        float16 lacks their range, and with label smoothing the gradient is no multiple of them.
        """
        return self.input.dtype == torch.bfloat16 and not smooths and self.has_epilogue(cap)

    def has_few_classes(self) -> bool:
        """Whether the logits are so much smaller than the input that an unfused loss is quicker.

        The fused one reads the input more often. In float16 the unfused gradient would underflow.
        """
        classes, features = self.weight.shape
        return 16 * classes <= features and self.input.dtype != torch.float16

    def can_skip_tokens(self) -> bool:
        """Whether skipping ignored tokens pays. A symbolic number of tokens counts as enough."""
        tokens, classes = self.input.size(0), self.weight.size(0)
        is_traced = isinstance(tokens, torch.SymInt)
        return classes >= _FEWEST_CLASSES and (is_traced or tokens >= _FEWEST_TOKENS)

    def leading_tokens(self, is_counted: Tensor) -> Tensor | None:
        """The number of tokens up to the last that counts, at least one. None means all."""
        if not self.can_skip_tokens():
            return None
        places = torch.arange(1, len(is_counted) + 1, dtype=torch.int32, device=is_counted.device)
        return torch.where(is_counted, places, 1).amax()

    def tokens_that_fit(self, held_bytes: int = 0) -> int:
        classes, features = self.weight.shape
        # A float32 GEMM may copy an operand to pieces. The rest is the warps' partial sums, and
        # later the copies of the token and of its gradient.
        logits = (classes + 64) * (10 if self.input.dtype == torch.float32 else 2)
        parts = classes * _PART_BYTES // _CLASSES_OF_A_PART
        return max(1, (SCRATCH_BYTES - held_bytes) // (logits + max(parts, 8 * features) + 256))

    def fits_whole(self, trains_weight: bool) -> bool:
        """Whether all tokens fit in one chunk, which may use the room of the weight's fp32 sum."""
        spare_bytes = 4 * self.weight.numel() if trains_weight else 0
        return self.input.size(0) <= self.tokens_that_fit(held_bytes=-spare_bytes)

    def can_hold_float_gradient(self) -> bool:
        """Whether the scratch has room to keep the input's gradient in float32 until backward."""
        return 4 * self.input.numel() <= SCRATCH_BYTES // 2

    def chunks(self, held_bytes: int = 0) -> list[slice]:
        """Slices of the tokens that each fit the scratch: even, and whole tiles if possible."""
        tokens, most = self.input.size(0), self.tokens_that_fit(held_bytes)
        # Several chunks are half as large, to leave room for the fp32 sum of the weight's gradient.
        most = most if tokens <= most else -(-most // 2)
        size = -(-tokens // -(-tokens // most))
        size = min(size + -size % 256, most)
        return [slice(first, first + size) for first in range(0, tokens, size)]

    def part(self, rows: slice) -> "Head":
        return self._replace(input=self.input[rows])

    def empty_logits(self) -> Tensor:
        return padded_matrix(self.input, self.input.size(0), self.weight.size(0))

    def _products(self) -> Tensor:
        products = self.empty_logits()
        binding.head_gemm(
            "linear", self.input, self.weight, [self.bias], [], [], products, [], None
        )
        return products

    def _exponentiate(
        self, objective: Objective, out: Tensor | None, count: Tensor | None
    ) -> Statistics:
        """Writes exp(logit - shift), where no shift is under its target's logit."""
        at_target = binding.target_products(self.input, self.weight, objective.target)
        if self.bias is not None:
            at_target += self.bias[objective.target]
        at_target = objective.logits(at_target)
        family, vectors, shifts = "exponentials", [self.bias], at_target
        if objective.smoothing_weights is not None:
            family, vectors = "smoothed_exponentials", [self.bias, objective.smoothing_weights]
            shifts = centre_of(at_target)

        def launch(shifts: Tensor, reductions: list[Tensor], count: Tensor | None) -> None:
            columns, scalars = [shifts, objective.target], [objective.scale, objective.cap]
            binding.head_gemm(
                family, self.input, self.weight, vectors, columns, scalars, out, reductions, count
            )

        # The target's logit is nearly always a good enough shift. Where it is not, the first launch
        # finds the largest of the others, and only then does the second one run.
        shifts = torch.where(objective.is_counted, shifts, torch.inf)
        reductions = [torch.empty_like(shifts) for _ in FAMILIES[family].reductions]
        sums, largest, *weighted = reductions
        launch(shifts, reductions, count)
        launch(shifts, [sums], binding.raise_shifts(shifts, largest, _LARGEST_EXPONENT, count))
        return Statistics(at_target, shifts, sums, *weighted)

    def losses(self, objective: Objective) -> Tensor:
        if self.has_epilogue(objective.cap):
            count = self.leading_tokens(objective.is_counted)
            return objective.losses(self._exponentiate(objective, None, count))
        return objective.losses(statistics_of(self._products(), objective))

    def losses_and_exponentials(self, objective: Objective) -> tuple[Tensor, Factored]:
        """The gradient is that of the losses' sum."""
        stored, count = self.empty_logits(), self.leading_tokens(objective.is_counted)
        statistics = self._exponentiate(objective, stored, count)
        lone, factors = objective.factor(statistics, stored)
        gradient = Factored(stored, lone, factors, objective.target, count)
        return objective.losses(statistics), gradient

    def _losses_and_gradient(
        self, objective: Objective, grad: Tensor, unit: Tensor | None
    ) -> tuple[Tensor, Plain | Factored]:
        if self.stores_exponentials(objective.smoothing_weights is not None, objective.cap):
            losses, gradient = self.losses_and_exponentials(objective)
            return losses, gradient._replace(factors=gradient.factors * grad)
        stored = self._products()
        statistics = statistics_of(stored, objective)
        tokens = objective.token_gradients(statistics, grad if unit is None else grad / unit)
        binding.logit_gradient_into(stored, tokens, stored, *objective.for_passes())
        return objective.losses(statistics), Plain(stored, unit)

    def empty_results(self, wanted: Sequence[bool], input_dtype: torch.dtype) -> list[Tensor]:
        """The losses, and each gradient. One that is not wanted has no elements."""
        shapes = self.input.shape, self.weight.shape, self.weight.shape[:1]
        dtypes = input_dtype, torch.float32, torch.float32
        return [self.input.new_empty(self.input.size(0), dtype=torch.float32)] + [
            self.input.new_empty(shape if is_wanted else 0, dtype=dtype)
            for shape, dtype, is_wanted in zip(shapes, dtypes, wanted, strict=True)
        ]

    def sweep(
        self, objective: Objective, grad: Tensor, wanted: Sequence[bool], input_dtype: torch.dtype
    ) -> list[Tensor]:
        """Fills in `empty_results`, given the gradient of each token's loss."""
        losses, of_input, of_weight, of_bias = results = self.empty_results(wanted, input_dtype)
        grad = torch.where(objective.is_counted, grad, 0)
        unit = objective.float16_unit(grad) if self.input.dtype == torch.float16 else None
        of_bias.zero_()

        # A function, so that one chunk's logits are freed before the next one's are made.
        def run(rows: slice) -> None:
            part = self.part(rows)
            losses[rows], gradient = part._losses_and_gradient(
                objective.part(rows), grad[rows], unit
            )
            if wanted[1]:
                gradient.add_for_weight(part.input, of_weight, rows.start == 0)
            if wanted[2]:
                of_bias.add_(gradient.of_bias())
            if wanted[0]:
                of_input[rows] = gradient.of_input(self.weight, input_dtype)

        for rows in self.chunks(of_input.nbytes * (input_dtype != self.input.dtype)):
            run(rows)
        if unit is not None:
            of_weight.mul_(unit)
            of_bias.mul_(unit)
        return results
