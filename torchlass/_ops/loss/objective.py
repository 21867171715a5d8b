"""Cross-entropy's settings, and what follows from them for each token."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.native import binding

SETTINGS_SCHEMA = (
    "Tensor target, Tensor? class_weights, int ignore_index, float smoothing, float scale, "
    "float cap"
)
# float16 gradients of logits are stored with this as their largest possible value.
_FLOAT16_TOP = 2.0**14


class Settings(NamedTuple):
    """The arguments that every loss operator ends with. A cap of zero is none."""

    target: Tensor
    class_weights: Tensor | None
    ignore_index: int
    smoothing: float
    scale: float = 1.0
    cap: float = 0.0

    def counted_targets(self) -> tuple[Tensor, Tensor]:
        """The targets, with zero for those that are ignored, and which of them count."""
        is_counted = self.target != self.ignore_index
        return self.target * is_counted, is_counted

    def smoothing_weights(self, classes: int) -> Tensor | None:
        if not self.smoothing:
            return None
        weights = self.class_weights
        if weights is None:
            weights = self.target.new_ones(classes, dtype=torch.float32)
        return weights * (self.smoothing / classes)

    def mean(self, total: Tensor) -> Tensor:
        weights = self.target != self.ignore_index
        if self.class_weights is not None:
            inside = self.target.clamp(0, self.class_weights.size(0) - 1)
            weights = self.class_weights[inside] * weights
        count = weights.sum()
        # As in torch, the mean of no tokens is NaN, and yet its gradients are zero.
        is_empty = count == 0
        return torch.where(is_empty, torch.nan, total / (count + is_empty))

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        if reduction == "none":
            return losses
        return self.mean(losses.sum()) if reduction == "mean" else losses.sum()

    def in_torch(self, products: Tensor, reduction: str) -> Tensor:
        """The definition, which can be differentiated any number of times."""
        logits = products.to(torch.promote_types(products.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = self.cap * torch.tanh(logits / self.cap)
        return F.cross_entropy(
            logits,
            self.target,
            None if self.class_weights is None else self.class_weights.to(logits.dtype),
            ignore_index=self.ignore_index,
            reduction=reduction,
            label_smoothing=self.smoothing,
        )


class _Permuted(torch.autograd.Function):
    """`rows[order]`, which `places` undoes. A gather each way is quicker than a scatter."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def counted_first(input: Tensor, settings: Settings) -> tuple[Tensor, Settings, Tensor]:
    """Moves the tokens that count to the front. The last result is each token's new place."""
    is_counted = settings.target != settings.ignore_index
    counted = is_counted.cumsum(0)
    tokens = torch.arange(len(counted), device=counted.device)
    places = torch.where(is_counted, counted - 1, counted[-1] + tokens - counted)
    order = torch.empty_like(tokens).index_copy_(0, places, tokens)
    settings = settings._replace(target=settings.target.index_select(0, order))
    return _Permuted.apply(input, order, places), settings, places


def counted_rows(input: Tensor, settings: Settings, most: int) -> tuple[Tensor, Settings]:
    """Keeps `most` tokens, which must include all that count. It does not wait for the device."""
    (input, settings, _), most = counted_first(input, settings), max(most, 1)
    are_ignored = (settings.target[most:] == settings.ignore_index).all()
    torch._assert_async(are_ignored, "torchlass: the loss counts labels that are -100")
    return input[:most], settings._replace(target=settings.target[:most])


def centre_of(at_target: Tensor) -> Tensor:
    """What label smoothing takes from each logit, so that a part they share cannot swamp it."""
    return at_target.clamp(min=torch.finfo(torch.float32).min)


class Statistics(NamedTuple):
    """Of each token's logits."""

    at_target: Tensor
    # `others` sums exp(logit - shift) over all columns but the target's, which could swamp it.
    shift: Tensor
    others: Tensor
    # The sum of all, less `centre_of` the target's, each times its class's smoothing weight.
    weighted: Tensor | None = None


@dataclass(frozen=True)
class Objective:
    """Settings that are ready for the kernels."""

    # Within range for every token, ignored or not.
    target: Tensor
    is_counted: Tensor
    # The factor of the loss at the target, and None or that of the loss at each class.
    target_weights: Tensor
    smoothing_weights: Tensor | None
    scale: float
    cap: float

    @staticmethod
    def of(settings: Settings, classes: int) -> "Objective":
        target, is_counted = settings.counted_targets()
        # A dummy loss, so that torch itself reports a target that is out of range.
        blank = torch.zeros(2, classes, device=target.device, dtype=torch.float32)
        F.nll_loss(blank, torch.stack(target.aminmax()), ignore_index=settings.ignore_index)
        target.clamp_(0, classes - 1)

        if settings.class_weights is None:
            weights = blank.new_full(target.shape, 1 - settings.smoothing)
        else:
            weights = settings.class_weights[target] * (1 - settings.smoothing)
        return Objective(
            target, is_counted, weights, settings.smoothing_weights(classes), *settings[-2:]
        )

    def part(self, rows: slice) -> "Objective":
        fields = "target", "is_counted", "target_weights"
        return replace(self, **{name: getattr(self, name)[rows] for name in fields})

    def for_passes(self) -> tuple[Tensor, Tensor | None, float, float]:
        return self.target, self.smoothing_weights, self.scale, self.cap

    def logits(self, products: Tensor) -> Tensor:
        if self.cap:
            return self.cap * torch.tanh(products * (self.scale / self.cap))
        return products if self.scale == 1 else products * self.scale

    def _smoothing_total(self) -> Tensor | None:
        return None if self.smoothing_weights is None else self.smoothing_weights.sum()

    def _tokens(self, statistics: Statistics) -> tuple[Any, ...]:
        """The fields of pass::Tokens."""
        own = self.target_weights, self.is_counted, self._smoothing_total(), self.scale, self.cap
        return *statistics, *own

    def losses(self, statistics: Statistics) -> Tensor:
        losses: Tensor = binding.token_losses(self._tokens(statistics))
        return losses

    def token_gradients(self, statistics: Statistics, grad: Tensor) -> Tensor:
        """The fields of pass::TokenGradient, given the gradient of each token's loss."""
        fields: Tensor = binding.token_gradients(self._tokens(statistics), grad)
        return fields

    def factor(self, statistics: Statistics, exponentials: Tensor) -> tuple[Tensor, Tensor]:
        """Turns `exponentials` into `Factored.stored` in place. Returns `lone` and `factors`."""
        counts = exponentials.new_zeros(exponentials.size(1), dtype=torch.int32)
        counts.index_add_(0, self.target, self.is_counted.int())
        lone, factors = binding.token_factors(
            self._tokens(statistics), self.target, counts, exponentials
        )
        return lone, factors

    def float16_unit(self, grad: Tensor) -> Tensor:
        """What to divide the logits' gradients by, so that they use float16's whole range."""
        total = self._smoothing_total()
        spread = self.target_weights if total is None else self.target_weights + total
        bounds = grad * self.scale * spread
        largest = torch.where(self.is_counted, bounds, 0).abs().amax()
        return (largest / _FLOAT16_TOP).clamp(min=2.0**-100)
