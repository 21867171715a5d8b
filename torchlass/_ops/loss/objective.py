"""Cross-entropy's arithmetic on one value per token. Kernels do all that has one per logit."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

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
        return total / (count + is_empty) + total.new_zeros(()).masked_fill(is_empty, torch.nan)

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


def counted_first(input: Tensor, settings: Settings) -> tuple[Tensor, Settings, Tensor]:
    """With the tokens that count at the front, and then where each token has gone."""
    is_counted = settings.target != settings.ignore_index
    counted = is_counted.cumsum(0)
    ignored_before = torch.arange(len(counted), device=counted.device) - counted
    places = torch.where(is_counted, counted - 1, counted[-1] + ignored_before)
    # A scatter, so that backward is a gather and needs no atomic sums.
    input, target = (
        rows.new_empty(rows.shape).index_copy_(0, places, rows) for rows in (input, settings.target)
    )
    return input, settings._replace(target=target), places


def counted_rows(input: Tensor, settings: Settings, most: int) -> tuple[Tensor, Settings]:
    """`most` of the tokens, with all those that count. It does not wait for the device."""
    (input, settings, _), most = counted_first(input, settings), max(most, 1)
    are_ignored = (settings.target[most:] == settings.ignore_index).all()
    torch._assert_async(are_ignored, "torchlass: the loss counts labels that are -100")
    return input[:most], settings._replace(target=settings.target[:most])


def centre_of(at_target: Tensor) -> Tensor:
    """What label smoothing takes from each logit, so that a part they share cannot swamp it."""
    return at_target.clamp(min=torch.finfo(torch.float32).min)


@dataclass(frozen=True)
class Statistics:
    """Of each token's logits."""

    at_target: Tensor
    # The other columns' sum of exp(logit - shift). Together, they would lose bits of it.
    shift: Tensor
    others: Tensor
    # The sum of all, less `centre_of` the target's, each times its class's smoothing weight.
    weighted: Tensor | float = 0.0

    @functools.cached_property
    def odds_against(self) -> Tensor:
        """The log of the other classes' probability over the target's."""
        return self.shift - self.at_target + self.others.log()

    def softmax_terms(self) -> tuple[Tensor, Tensor]:
        """A probability is exp(logit - first) / second."""
        top = torch.maximum(self.shift, self.at_target)
        return top, self.others * (self.shift - top).exp() + (self.at_target - top).exp()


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
        # torch reports a target out of range, in its own way for each device.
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

    def losses(self, statistics: Statistics) -> Tensor:
        losses = self.target_weights * F.softplus(statistics.odds_against)
        if self.smoothing_weights is not None:
            top, divisor = statistics.softmax_terms()
            log_sum = top - centre_of(statistics.at_target) + divisor.log()
            losses += self.smoothing_weights.sum() * log_sum - statistics.weighted
        return torch.where(self.is_counted, losses, 0)

    def _smoothing_total(self) -> Tensor | float:
        return 0.0 if self.smoothing_weights is None else self.smoothing_weights.sum()

    def token_gradients(self, statistics: Statistics, grad: Tensor) -> Tensor:
        """The fields of pass::TokenGradient, given the gradient of each token's loss."""
        grad = torch.where(self.is_counted, grad * self.scale, 0)
        total = self._smoothing_total()
        spread = self.target_weights + total
        at_target = total - spread * torch.sigmoid(statistics.odds_against)
        top, divisor = statistics.softmax_terms()
        return torch.stack((top, grad * spread / divisor, grad * at_target, grad), 1)

    def float16_unit(self, grad: Tensor) -> Tensor:
        """Measured in this, the gradients of logits use all of float16's narrow range."""
        bounds = grad * self.scale * (self.target_weights + self._smoothing_total())
        largest = torch.where(self.is_counted, bounds, 0).abs().amax()
        return (largest / _FLOAT16_TOP).clamp(min=2.0**-100)
