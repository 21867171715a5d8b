"""Masks as packed sequences, and attention over those."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from support.cards import A100, L4, planning_for
from support.converting import DEVICES
from torchlass._ops.sequences import NotPackableError, attend, has_flash_kernel, sequences_of

LENGTH = 150
INDEX = torch.arange(LENGTH)
DISTANCE = INDEX[:, None] - INDEX
PATTERNS = {
    "causal": DISTANCE >= 0,
    "bidirectional": DISTANCE.abs() < LENGTH,
    "sliding": (DISTANCE >= 0) & (DISTANCE < 20),
    "sliding both ways": DISTANCE.abs() <= 9,
    "packed": (DISTANCE >= 0) & (INDEX[:, None] // 37 == INDEX // 37),
}
LENGTHS = torch.tensor([[LENGTH], [1], [0], [77]])
REAL = {"right": INDEX < LENGTHS, "left": INDEX.flip(0) < LENGTHS}


def mask_of(pattern, real, device="cpu"):
    return (pattern & real[:, None])[:, None].to(device)


def compare(mask, real, width):
    device, heads = mask.device, [4, 2, 2]
    leaves = [torch.randn(4, LENGTH, count, width, device=device).bfloat16() for count in heads]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    grad = torch.randn_like(leaves[0]) * real.to(device)[..., None, None]

    (sequences,) = sequences_of([mask], leaves[0], None)
    packed = [sequences.packing.pack(leaf).transpose(1, 2) for leaf in leaves]
    output = sequences.packing.unpack(attend(packed, sequences, sequences.window, 0.0, 0.2))
    wide = [leaf.double().transpose(1, 2) for leaf in leaves]
    # A padded query attends to itself, so that no row is empty.
    full = mask | torch.eye(LENGTH, dtype=torch.bool, device=device)
    exact = F.scaled_dot_product_attention(*wide, full, scale=0.2, enable_gqa=True).transpose(1, 2)
    found, expected = (
        (y * real.to(device)[..., None, None], *torch.autograd.grad(y, leaves, grad.to(y)))
        for y in (output, exact)
    )
    for ours, truth in zip(found, expected, strict=True):
        assert (ours - truth).abs().max() <= 0.02 * truth.abs().max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("pattern", "side"), [*itertools.product(PATTERNS, REAL)])
def test_attention_is_the_masked_one(pattern, side, device):
    compare(mask_of(PATTERNS[pattern], REAL[side], device), REAL[side], 64)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [12, 40, 256, 264])
def test_holes_and_any_width_of_head(width, device):
    real = torch.rand(4, LENGTH) < 0.7
    compare(mask_of(PATTERNS["causal"], real, device), real, width)


@pytest.mark.parametrize(
    ("width", "dropout", "fits"),
    [(192, 0.1, True), (200, 0.0, False), (224, 0.0, False), (256, 0.0, True), (256, 0.1, False)],
)
def test_wide_heads_have_no_backward_in_100_kb(width, dropout, fits, built):
    for card, expected in [(A100, True), (L4, fits)]:
        with planning_for(card):
            assert has_flash_kernel(width, dropout, -1) == expected


@pytest.mark.parametrize("device", DEVICES)
def test_sequences_of_one_token(device):
    real = (INDEX < 1).expand(4, -1)
    (sequences,) = sequences_of([mask_of(PATTERNS["causal"], real, device)], real.to(device), None)
    query, key, value = (torch.randn(1, n, 4, 64, device=device).bfloat16() for n in (4, 2, 2))
    output = attend((query, key, value), sequences, sequences.window, 0.0, None)
    assert torch.equal(output, value.repeat_interleave(2, 1).transpose(1, 2))


@pytest.mark.parametrize(
    "pattern",
    [
        # A prefix that sees all of itself, a sink, and a stride.
        (DISTANCE >= 0) | (INDEX < 10),
        PATTERNS["sliding"] | (INDEX == 0),
        (DISTANCE >= 0) & (DISTANCE % 2 == 0),
    ],
)
def test_other_masks_are_refused(pattern):
    with pytest.raises(NotPackableError, match="more than sequences"):
        sequences_of([mask_of(pattern, REAL["right"])], REAL["right"], None)


def test_a_window_across_holes_is_refused():
    """It counts the padding, which the kernel's window would not."""
    real = (INDEX % 7 != 0).expand(4, -1)
    with pytest.raises(NotPackableError, match="more than sequences"):
        sequences_of([mask_of(PATTERNS["sliding"], real)], real, None)


def test_masks_have_to_agree():
    masks = [mask_of(PATTERNS["causal"], real) for real in REAL.values()]
    for given in (masks, [masks[0], None], [masks[0] & False]):
        with pytest.raises(NotPackableError, match="disagree"):
            sequences_of(given, REAL["left"], None)
