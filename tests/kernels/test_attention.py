"""Decoding's attention, against torch in float64."""

import itertools

import pytest
import torch

from support.checking import assert_repeatable
from torchlass._ops.block.rope import Rotation
from torchlass._ops.decoding import Appended, History, Slots, Unrotated, Visible, attend

BRAIN = torch.bfloat16


class Case:
    """The cache is NaN wherever it must not be read."""

    def __init__(self, device, heads, width, length, dtype=BRAIN, batch=3, first=0, window=0):
        def new(count, tokens):
            return torch.randn(batch, tokens, count, width, device=device).to(dtype).transpose(1, 2)

        self.query, self.key, self.value = new(heads[0], 1) * 2, new(heads[1], 1), new(heads[1], 1)
        places = torch.arange(length + 1, device=device)
        starts = torch.tensor([0, length, length // 3], device=device).repeat(batch)[:batch, None]
        mask = (places >= starts) & (torch.rand(batch, length + 1, device=device) > 0.1)
        mask[:, -1] = True
        self.seen = (mask & (places > length - (window or length + 1)))[:, first:]
        self.mask = Visible.of(History.of(mask, 5, heads[0]), window)
        self.slots = Slots(*(new(heads[1], length - first + 5).contiguous() for _ in "kv"), first)
        self.slot = length - first
        for cache in (self.slots.keys, self.slots.values):
            cache[:, :, self.slot :] = torch.nan
            cache[:, :, : self.slot + 1].masked_fill_(~self.seen[:, None, :, None], torch.nan)

    def run(self, cap=0.0, rotation=None):
        query, key = (Unrotated(x, rotation) if rotation else x for x in (self.query, self.key))
        appended = Appended(self.slots, key), Appended(self.slots, self.value)
        return attend(query, *appended, self.mask, query_scale(self.query), cap)

    def check(self, cap=0.0, rotation=None):
        query, key = self.query.double(), self.key.double()
        if rotation:
            query, key = rotation._replace(dtype=torch.float64).in_torch(query, key)
        keys, values = exact = [x.double() for x in (self.slots.keys, self.slots.values)]
        keys[:, :, self.slot], values[:, :, self.slot] = key[:, :, 0], self.value[:, :, 0]
        output, eps = self.run(cap, rotation), torch.finfo(self.query.dtype).eps
        for cache, expected in zip((self.slots.keys, self.slots.values), exact, strict=True):
            torch.testing.assert_close(
                cache.double(), expected, rtol=eps, atol=1e-5, equal_nan=True
            )

        group = query.size(1) // key.size(1)
        keys, values = (
            x[:, :, : self.slot + 1].nan_to_num().repeat_interleave(group, 1) for x in exact
        )
        scores = query @ keys.mT * query_scale(query)
        scores = cap * torch.tanh(scores / cap) if cap else scores
        expected = scores.masked_fill(~self.seen[:, None, None], -torch.inf).softmax(-1) @ values
        # The new key may or may not be rounded before it is used.
        slack = 2e-5 + 4 * eps * bool(rotation)
        torch.testing.assert_close(output.double(), expected.transpose(1, 2), rtol=eps, atol=slack)
        assert not self.mask.history.counters.any()


def query_scale(query):
    return query.size(3) ** -0.5


@pytest.mark.parametrize("dtype", [BRAIN, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [8, 24, 64, 80, 128, 256])
def test_every_group_and_length(width, dtype, device):
    lengths = [0, 1, 70] + [127, 128, 129, 1031, 9000] * (device == "cuda")
    for heads, length in itertools.product([(3, 3), (4, 2), (7, 1), (6, 2)], lengths):
        Case(device, heads, width, length, dtype).check()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BRAIN, torch.float16], ids=str)
@pytest.mark.parametrize("heads", [(14, 2), (32, 8), (16, 8), (9, 3)], ids=str)
def test_a_large_batch(heads, dtype):
    for width, length in [(64, 1100), (128, 600), (256, 70)]:
        Case("cuda", heads, width, length, dtype, batch=70).check()


@pytest.mark.parametrize(("first", "window"), [(0, 1), (0, 16), (0, 900), (650, 51), (600, 16)])
@pytest.mark.parametrize("cap", [0.0, 1.5])
def test_windows_and_caps(first, window, cap, device):
    Case(device, (4, 2), 128, 700, first=first, window=window).check(cap)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize(("width", "rotated"), [(128, 128), (80, 32), (16, 16), (256, 64)])
def test_norms_and_rotation(width, rotated, has_norms, interleaved, device):
    for batches, dtype in [(3, BRAIN), (1, torch.float32)]:
        angles = torch.randn(batches, 1, rotated, device=device)
        weights = [torch.randn(width, device=device) / 4 if has_norms else None for _ in "qk"]
        angles = angles.cos().to(dtype), angles.sin().to(dtype)
        rotation = Rotation(*angles, *weights, 1e-6, 1.0, interleaved, dtype)
        Case(device, (6, 2), width, 600, dtype).check(rotation=rotation)


def test_a_nan_spoils_only_the_heads_that_see_it(device):
    case = Case(device, (4, 2), 64, 1500)
    case.slots.keys[0, 1, case.seen[0].nonzero()[3]], case.query[2, 0] = torch.nan, torch.inf
    spoilt = case.run().isnan()[:, 0]
    assert spoilt.all(-1).nonzero().tolist() == [[0, 2], [0, 3], [2, 0]]
    assert torch.equal(spoilt.all(-1), spoilt.any(-1))


@pytest.mark.parametrize("position", [-7, 10**9])
def test_a_wild_position_stays_inside_the_cache(position, device):
    case = Case(device, (2, 2), 64, 20)
    ring = torch.zeros(3, *case.slots.keys.shape, dtype=BRAIN, device=device)
    case.slots = Slots(ring[1], ring[1].clone(), 0)
    case.mask.history.position.fill_(position)
    assert case.run().isfinite().all() and ring[1].any() and not ring[::2].any()


@pytest.mark.gpu
def test_parts_merge_to_the_same_bits():
    assert_repeatable(Case("cuda", (8, 2), 128, 20000).run)


def test_what_does_not_fit_is_named(device):
    with pytest.raises(RuntimeError, match="whole groups of queries"):
        Case(device, (5, 2), 64, 9).run()
    with pytest.raises(RuntimeError, match="multiple of 8 up to 256, got 512"):
        Case(device, (2, 2), 512, 9).run()
    case = Case(device, (2, 2), 64, 9)
    case.slots = Slots(case.slots.keys[:, :, :12], case.slots.values[:, :, :12], 0)
    with pytest.raises(RuntimeError, match="cached keys must be contiguous"):
        case.run()
