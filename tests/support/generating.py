"""Tiny models that generate, and the check of what they generate."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import torchlass
from torchlass._hub.transformers.generation import attention
from torchlass._runtime import graphs

from .converting import assert_as_accurate
from .language_models import VOCABULARY

REPLAYED = "its latest generate replayed a captured step"
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Operators(TorchDispatchMode):
    """Calls a function once, and after that only its operators, as a CUDA graph would."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.result = function, [], None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        picks_by_place = func is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype is not torch.bool for index in args[1]
        )
        if torch.Tag.nondeterministic_seeded in func.tags or (
            _WAITING & set(func.tags) and not picks_by_place
        ):
            raise RuntimeError(f"{func} cannot be captured")
        self.calls.append((func, args, kwargs or {}, results := func(*args, **(kwargs or {}))))
        return results

    def __call__(self):
        if not self.calls:
            with self:
                self.result = self.function()
            return self.result
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, results in self.calls:
                again = tree_leaves(func(*args, **kwargs))
                for old, new in zip(tree_leaves(results), again, strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        return self.result


def replay_on_the_host(monkeypatch):
    """A value that the host has baked in then goes stale on the CPU too."""
    repeated, probe = graphs.Repeated, attention.computes_attention
    monkeypatch.setattr(graphs, "Repeated", lambda function: repeated(_Operators(function)))
    monkeypatch.setattr(attention, "computes_attention", _disable_current_modes()(probe))


def prompts(device, lengths=(9, 4, 7), side="left"):
    places = torch.arange(max(lengths), device=device)
    mask = places < torch.tensor(lengths, device=device)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    ids = torch.randint(3, VOCABULARY, mask.shape, device=device) * mask
    return {"input_ids": ids, "attention_mask": mask}


def generate(model, batch, tokens=10, **options):
    defaults = {"do_sample": False, "eos_token_id": [], "pad_token_id": 0, "use_cache": True}
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(**batch, max_new_tokens=tokens, **defaults | outputs | options)


def cache_of(output):
    name = "cache" if "cache" in output else "past_key_values"
    return name, output[name]


def outcome(model):
    rows = [row.outcome for row in torchlass.explain(model) if "latest generate" in row.outcome]
    return rows[0] if rows else None


class Forcing:
    """A logits processor that makes another model choose the same tokens."""

    def __init__(self, sequences):
        self.sequences = sequences

    def __call__(self, ids, scores):
        chosen = self.sequences[:, ids.size(1)][:, None]
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0)


def observed(output):
    layers = cache_of(output)[1].layers
    return {
        "logits": torch.stack(output.logits),
        "newest keys": torch.cat([x.keys[:, :, -2:].flatten() for x in layers]).float(),
        "newest values": torch.cat([x.values[:, :, -2:].flatten() for x in layers]).float(),
        "lengths": torch.tensor([[x.get_seq_length(), x.keys.size(2)] for x in layers]).float(),
    }


def assert_as_stock(output, stock, batch, wide=None, **options):
    """Its logits and its cache are as near to float32's as the stock model's are."""
    forced = options | {"logits_processor": [Forcing(output.sequences)]}
    expected = generate(stock, batch, len(output.logits), **forced)
    with torch.autocast(stock.device.type, enabled=False):
        truth = generate(wide or copy.deepcopy(stock).float(), batch, len(output.logits), **forced)
    assert torch.equal(expected.sequences, output.sequences)
    assert_as_accurate(*map(observed, (output, expected, truth)))
