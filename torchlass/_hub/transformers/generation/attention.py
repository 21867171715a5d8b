"""transformers' attention functions, in a captured step and in the prefill before it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...._convert.assumptions import Obstacle
from ...._convert.read.operations import torch_op
from ...._ops.decoding import Appended, Unrotated, Visible, attend, heads_of
from ..eager import CHANGING_ATTENTION, computes_attention


def cached_attention(
    function: Callable[..., Any],
    module: nn.Module,
    query: Tensor | Unrotated,
    key: Appended,
    value: Appended,
    mask: Visible,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if not (isinstance(key, Appended) and isinstance(value, Appended)):
        raise Obstacle("its attention does not take its keys and values straight from the cache")
    if keywords.get("dropout"):
        raise Obstacle("its attention has dropout")
    _, heads, _, width = heads_of(query).shape
    if value.slots.values.size(3) != width:
        raise Obstacle("its values are not as wide as its queries")
    scale, cap = keywords.get("scaling") or width**-0.5, 0.0
    given = [
        x for x in CHANGING_ATTENTION if keywords.get(x) is not None and keywords[x] is not False
    ]
    if set(given) - {"softcap"}:
        raise Obstacle(f"its attention is given {', '.join(sorted(given))}")

    sdpa = sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward
    if function is sdpa:
        if not torch_op(F.scaled_dot_product_attention):
            raise Obstacle("F.scaled_dot_product_attention is patched")
    elif function.__name__ == "eager_attention_forward":
        # Each model has its own.
        cap, shape = keywords.get("softcap") or 0.0, (heads, key.slots.keys.size(1), width)
        if not computes_attention(function, module, shape, scale, cap, keywords):
            raise Obstacle("its eager attention is more than a softmax of scaled, capped scores")
    else:
        raise Obstacle('its attn_implementation is neither "sdpa" nor "eager"')
    return attend(query, key, value, mask, scale, cap), None


class _WithoutCudnn:
    """Turns cuDNN's attention off, whose plan for each new length takes longer than most prompts.

    torch has one switch for all threads, so the last prefill to end puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._prefills, self._was_enabled = threading.Lock(), 0, False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        backends = torch.backends.cuda
        with self._lock:
            self._prefills += 1
            if backends.cudnn_sdp_enabled() and backends.mem_efficient_sdp_enabled():
                self._was_enabled = True
                backends.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            with self._lock:
                self._prefills -= 1
                if self._was_enabled and not self._prefills:
                    self._was_enabled = False
                    backends.enable_cudnn_sdp(True)


without_cudnn_attention = _WithoutCudnn()
