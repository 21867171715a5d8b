"""A rotation is fused however it is written, and what only looks like one is not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlass
from support.converting import Gemms, check_against_stock

BATCH, POSITIONS, HEADS, HEAD = 2, 5, 3, 32


def turned(x):
    return torch.cat((-x[..., x.size(-1) // 2 :], x[..., : x.size(-1) // 2]), dim=-1)


def by_halves(x, cos, sin):
    return x * cos + turned(x) * sin


def in_float32(x, cos, sin):
    return (sin.float() * turned(x.float()) + cos.float() * x.float()).type_as(x)


def by_chunks(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def clockwise_with_a_check(x, cos, sin):
    if x.ndim != 4:
        raise ValueError(f"it has {x.ndim} dimensions")
    half = x.shape[3] // 2
    a, b = x[:, :, :, :half], x[:, :, :, half:]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3).to(x.dtype)


def by_a_known_size(x, cos, sin):
    parts = torch.split(x, HEAD // 2, dim=-1)
    return x * cos - torch.cat([parts[1], -parts[0]], -1) * sin


def by_an_unpacked_size(x, cos, sin):
    _, _, _, width = x.shape
    return x * cos + torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * sin


def by_unbinding(x, cos, sin):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * cos + torch.stack([-b, a], dim=-1).flatten(3) * sin


def by_unbinding_halves(x, cos, sin):
    a, b = x.reshape(*x.shape[:-1], 2, -1).unbind(-2)
    return x * cos + torch.cat([-b, a], dim=-1) * sin


def by_strides(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def by_pairs(x, cos, sin):
    pairs = x.unflatten(-1, (-1, 2))
    a, b = pairs[..., 0], pairs[..., 1]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


def from_pairs_to_halves(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def as_complex_numbers(x, cos, sin):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * cos).flatten(3).type_as(x)


def filled_in(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(x)
    out[..., ::2] = a * cos.float() - b * sin.float()
    out[..., 1::2] = a * sin.float() + b * cos.float()
    return out


def by_an_inner_function(x, cos, sin):
    def turn(heads, cosines, sines):
        return filled_in(heads, cosines[..., 0::2], sines[..., 1::2]).type_as(heads)

    return turn(x, *torch.stack([cos, sin]).unbind())


def filled_in_turn_about(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    out = torch.empty_like(x)
    out[..., 1::2] = a * cos - b * sin
    out[..., 0::2] = a * sin + b * cos
    return out


def filled_in_behind_a_view(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    out = torch.empty_like(x)
    first = out[..., :1]
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out + first


def filled_in_from_itself(x, cos, sin):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., ::2] * cos - x[..., 1::2] * sin
    out[..., 1::2] = out[..., ::2].clone() * sin + x[..., 1::2] * cos
    return out


def by_a_closure(x, cos, sin):
    def turn(heads):
        return heads * cos + heads * sin

    cos = cos * 2
    return turn(x)


def with_a_default_after_the_star(x, cos, sin):
    def turn(heads, cosines, sines, factor=1):
        return heads * cosines * factor + turned(heads) * sines

    return turn(x, *torch.stack([cos, sin, sin]).unbind())


def in_part(x, cos, sin):
    return torch.cat([by_halves(x[..., :16], cos, sin), x[..., 16:]], dim=-1)


def in_part_by_pairs(x, cos, sin):
    width = 2 * cos.shape[-1]
    return torch.cat([by_chunks(x[..., :width], cos, sin), x[..., width:]], dim=-1)


def without_the_sign(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos + b * sin, b * cos + a * sin], dim=-1)


def with_its_halves_swapped(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return torch.cat([b * cos + a * sin, a * cos - b * sin], dim=-1)


def with_three_angles(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin.abs()], dim=-1)


def with_a_factor(x, cos, sin):
    return torch.add(x * cos, turned(x) * sin, alpha=2)


def cut_off_centre(x, cos, sin):
    return x * cos + torch.cat((-x[..., 8:], x[..., :8]), dim=-1) * sin


def cut_at_half_of_another_size(x, cos, sin):
    half = x.shape[2] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def along_the_batch(x, cos, sin):
    a, b = x.chunk(2, dim=0)
    return x * cos + torch.cat([-b, a], dim=0) * sin


def in_two_pairings(x, cos, sin):
    return x * cos + torch.cat([-x[..., 1::2], x[..., ::2]], dim=-1) * sin


def from_halves_to_pairs(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


def turning_another_tensor(x, cos, sin):
    return x * cos + turned(x.flip(0)) * sin


# Each with the number of its angles.
SPELLINGS = {
    **dict.fromkeys([by_halves, in_float32, by_a_known_size, by_an_unpacked_size], HEAD),
    **dict.fromkeys([by_unbinding, by_unbinding_halves], HEAD),
    **dict.fromkeys([by_chunks, clockwise_with_a_check, by_strides, by_pairs], HEAD // 2),
    **dict.fromkeys([from_pairs_to_halves, as_complex_numbers, in_part], HEAD // 2),
    in_part_by_pairs: HEAD // 4,
    filled_in: HEAD // 2,
    by_an_inner_function: HEAD,
}
NEAR_MISSES = {
    **dict.fromkeys([with_a_factor, cut_off_centre, cut_at_half_of_another_size], HEAD),
    **dict.fromkeys([along_the_batch, in_two_pairings, turning_another_tensor], HEAD),
    **dict.fromkeys([without_the_sign, with_its_halves_swapped, with_three_angles], HEAD // 2),
    **dict.fromkeys([from_halves_to_pairs, filled_in_turn_about], HEAD // 2),
    **dict.fromkeys([filled_in_behind_a_view, filled_in_from_itself], HEAD // 2),
    **dict.fromkeys([by_a_closure, with_a_default_after_the_star], HEAD),
}


class Heads(nn.Module):
    def __init__(self, rotate, is_by_token, has_norms=False):
        super().__init__()
        self.query, self.key = nn.Linear(16, HEADS * HEAD), nn.Linear(16, HEAD)
        self.rotate, self.is_by_token = rotate, is_by_token
        kind = nn.RMSNorm if has_norms else nn.Identity
        self.query_norm, self.key_norm = kind(HEAD), kind(HEAD)
        for weight in (*self.query_norm.parameters(), *self.key_norm.parameters()):
            nn.init.normal_(weight)

    def heads(self, layer, norm, x):
        heads = norm(layer(x).unflatten(-1, (-1, HEAD)))
        return heads if self.is_by_token else heads.transpose(1, 2)

    def forward(self, x, cos, sin):
        query, key = (
            self.heads(self.query, self.query_norm, x),
            self.heads(self.key, self.key_norm, x),
        )
        return self.rotate(query, cos, sin) * self.rotate(key, cos, sin)


class Queries(Heads):
    def forward(self, x, cos, sin):
        return self.rotate(self.heads(self.query, self.query_norm, x), cos, sin)


class NormedAfterwards(Heads):
    def forward(self, x, cos, sin):
        query = self.rotate(self.heads(self.query, self.query_norm, x), cos, sin)
        return F.rms_norm(query, (query.size(-1),))


def runner(module, shape, device, tokens=(BATCH, POSITIONS)):
    """The angles are no cosines and sines, and so show any assumption that they are."""
    x = torch.randn(*tokens, 16, device=device)
    cos, sin = torch.randn(2, *shape, device=device).bfloat16()

    def run(model):
        dtype = model.query.weight.dtype
        if module.rotate is as_complex_numbers:
            return model(x.to(dtype), torch.complex(cos.float(), sin.float()), None)
        return model(x.to(dtype), cos.to(dtype), sin.to(dtype))

    return run


def passes_of(module, shape, device, **options):
    stock, run = module.to(device, torch.bfloat16), runner(module, shape, device, **options)
    ours = torchlass.convert(copy.deepcopy(stock))
    with Gemms() as ran:
        check_against_stock(ours, stock, run)
    assert run(ours).shape == run(stock).shape
    return ran.passes


def shape_of(angles, is_by_token):
    return (POSITIONS, 1, angles) if is_by_token else (BATCH, 1, POSITIONS, angles)


@pytest.mark.parametrize("is_by_token", [False, True])
@pytest.mark.parametrize("rotate", SPELLINGS)
def test_spellings(rotate, is_by_token, device):
    shape = shape_of(SPELLINGS[rotate], is_by_token)
    assert passes_of(Heads(rotate, is_by_token), shape, device) == {"rotate": 1}


@pytest.mark.parametrize("rotate", NEAR_MISSES)
def test_near_misses(rotate, device):
    assert not passes_of(Heads(rotate, False), shape_of(NEAR_MISSES[rotate], False), device)


@pytest.mark.parametrize("kind", [Heads, Queries])
@pytest.mark.parametrize("is_by_token", [False, True])
@pytest.mark.parametrize("rotate", [by_chunks, by_unbinding, from_pairs_to_halves])
def test_the_heads_norms(kind, rotate, is_by_token, device):
    shape = shape_of(SPELLINGS[rotate], is_by_token)
    passes = passes_of(kind(rotate, is_by_token, has_norms=True), shape, device)
    # A norm's weight is in the order of the columns that it was given.
    assert passes["rotate"] == 1 and bool(passes["normalize"]) == (rotate is from_pairs_to_halves)


def test_a_norm_after_the_rotation(device):
    passes = passes_of(NormedAfterwards(by_chunks, True), shape_of(HEAD // 2, True), device)
    assert passes == {"rotate": 1, "normalize": 1}


@pytest.mark.parametrize(
    ("tokens", "is_by_token", "shape", "is_fused"),
    [
        ((BATCH, POSITIONS), False, (POSITIONS, HEAD), True),
        ((BATCH, HEADS), True, (HEADS, 1, HEAD), True),
        ((BATCH, 1), True, (1, 1, HEAD), True),
        ((BATCH, 1), False, (1, HEAD), True),
        ((POSITIONS,), True, (POSITIONS, 1, HEAD), True),
        # Angles for each head, for all positions, and for all columns.
        ((BATCH, POSITIONS), False, (HEADS, POSITIONS, HEAD), False),
        ((BATCH, POSITIONS), False, (HEAD,), False),
        ((BATCH, POSITIONS), False, (POSITIONS, 1), False),
        ((1, POSITIONS), False, (BATCH, 1, POSITIONS, HEAD), False),
    ],
)
def test_angles_are_broadcast_as_torch_would(tokens, is_by_token, shape, is_fused, device):
    passes = passes_of(Heads(by_halves, is_by_token), shape, device, tokens=tokens)
    assert passes["rotate"] == is_fused


class Returning(Heads):
    def forward(self, x, cos, sin):
        query = self.heads(self.query, self.query_norm, x)
        key = self.heads(self.key, self.key_norm, -x).expand_as(query).contiguous()
        return self.rotate(query, cos, sin), self.rotate(key, cos, sin)


@pytest.mark.parametrize("is_by_token", [False, True])
@pytest.mark.parametrize("rotate", SPELLINGS)
def test_code_that_could_tell_gets_torchs_strides(rotate, is_by_token, device):
    stock = Returning(rotate, is_by_token).to(device, torch.bfloat16)
    run = runner(stock, shape_of(SPELLINGS[rotate], is_by_token), device)
    expected = [x.stride() for x in run(stock)]
    with Gemms() as ran:
        assert [x.stride() for x in run(torchlass.convert(stock))] == expected
    assert ran.passes["rotate"]


def test_heads_that_are_not_used_get_no_gradient(device):
    model = torchlass.convert(Returning(by_halves, False, True).to(device, torch.bfloat16))
    runner(model, shape_of(HEAD, False), device)(model)[0].sum().backward()
    untrained = {name for name, weight in model.named_parameters() if weight.grad is None}
    assert untrained == {"key.weight", "key.bias", "key_norm.weight"}


def test_code_that_could_tell_gets_torchs_dtype_and_no_needless_gradient(device):
    stock = Returning(by_halves, True).to(device)
    stock.key.requires_grad_(False)
    ours, run = torchlass.convert(copy.deepcopy(stock)), runner(stock, shape_of(HEAD, True), device)
    with torch.autocast(device, torch.bfloat16), Gemms() as ran:
        found, expected = ([(x.dtype, x.requires_grad) for x in run(m)] for m in (ours, stock))
    assert found == expected and ran.passes["rotate"]


def test_angles_that_are_cast_may_change_before_backward(device):
    model = torchlass.convert(Heads(in_float32, True).to(device, torch.bfloat16))
    x, cos, sin = (
        torch.randn(*shape, device=device, dtype=torch.bfloat16)
        for shape in [(BATCH, POSITIONS, 16), *[shape_of(HEAD, True)] * 2]
    )
    (expected,) = torch.autograd.grad(model(x, cos, sin).sum(), model.key.weight)
    total = model(x, cos, sin).sum()
    cos.zero_()
    assert torch.equal(torch.autograd.grad(total, model.key.weight)[0], expected)


def test_a_check_still_raises(reference_kernels):
    model = Heads(clockwise_with_a_check, True).bfloat16()
    run = runner(model, (POSITIONS, 1, HEAD // 2), "cpu", tokens=(POSITIONS,))
    with pytest.raises(ValueError, match="it has 3 dimensions"):
        run(torchlass.convert(model))


@pytest.mark.parametrize("kind", [Heads, Queries])
@pytest.mark.parametrize("rotate", [clockwise_with_a_check, as_complex_numbers, filled_in])
def test_compile_has_no_graph_break(kind, rotate, reference_kernels):
    torch.compiler.reset()
    model = torchlass.convert(kind(rotate, True).bfloat16())
    run = runner(model, shape_of(HEAD // 2, True), "cpu")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(run(compiled), run(model))


class WithAStackedTable(Heads):
    """The table is shaped after the pairs."""

    def turn(self, heads, table):
        pairs = heads.float().reshape(*heads.shape[:-1], -1, 2)
        table = table.view(1, pairs.size(1), 1, pairs.size(3), 2)
        even = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
        odd = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
        return torch.stack([even, odd], -1).flatten(3).type_as(heads)

    def forward(self, x, cos, sin):
        query, key = (
            self.heads(self.query, self.query_norm, x),
            self.heads(self.key, self.key_norm, x),
        )
        table = torch.stack([cos, sin], -1)
        return self.turn(query, table) * self.turn(key, table)


class WithAComplexTable(Heads):
    def shaped(self, table, pairs):
        rank = pairs.ndim
        if not 1 < rank <= 4 or table.shape != (pairs.shape[1], pairs.shape[-1]):
            raise ValueError("another length")
        return table.view(*[n if i == 1 or i == rank - 1 else 1 for i, n in enumerate(pairs.shape)])

    def forward(self, x, cos, sin):
        table = torch.complex(cos.float(), sin.float())
        query, key = (
            self.heads(self.query, self.query_norm, x),
            self.heads(self.key, self.key_norm, x),
        )
        first = torch.view_as_complex(query.float().reshape(*query.shape[:-1], -1, 2))
        second = torch.view_as_complex(key.float().reshape(*key.shape[:-1], -1, 2))
        table = self.shaped(table, first)
        first, second = torch.view_as_real(first * table), torch.view_as_real(second * table)
        return first.flatten(3).type_as(query) * second.flatten(3).type_as(key)


class WithATableFromTheValues(WithAComplexTable):
    def shaped(self, table, pairs):
        return table[:, None] * pairs[0, :, :1]


@pytest.mark.parametrize(
    ("kind", "passes"),
    [(WithAStackedTable, 2), (WithAComplexTable, 1), (WithATableFromTheValues, 0)],
)
def test_angles_that_are_shaped_after_the_pairs(kind, passes, device):
    assert passes_of(kind(None, True), (POSITIONS, HEAD // 2), device)["rotate"] == passes


def test_a_check_of_the_pairs_shape_still_raises(reference_kernels):
    model = torchlass.convert(WithAComplexTable(None, True).bfloat16())
    with pytest.raises(ValueError, match="another length"):
        runner(model, (POSITIONS + 1, HEAD // 2), "cpu")(model)


class ChangingOnePick(Heads):
    def forward(self, x, cos, sin):
        order = torch.arange(POSITIONS, device=x.device)
        query = self.heads(self.query, self.query_norm, x)
        first, second = cos[order], cos[order]
        rotated = self.rotate(query, first, sin)
        first.zero_()
        return rotated * second


@torch.no_grad()
def test_two_picks_of_the_same_angles_stay_apart_if_one_changes(device):
    stock = ChangingOnePick(by_halves, True).to(device, torch.bfloat16)
    ours, run = torchlass.convert(copy.deepcopy(stock)), runner(stock, shape_of(HEAD, True), device)
    with Gemms() as ran:
        found = run(ours)
    torch.testing.assert_close(found, run(stock), atol=0.1, rtol=0.05)
    assert ran.passes == {"rotate": 1}


class Sharing(Heads):
    def forward(self, x, cos, sin):
        query, key = self.query(x).unflatten(-1, (-1, HEAD)), self.key(x).unflatten(-1, (-1, HEAD))
        return self.rotate(query, cos, sin), self.rotate(key, cos, sin)


def test_a_frozen_key_beside_a_trained_query_asks_for_no_gradient(device):
    stock = Sharing(by_halves, True).to(device, torch.bfloat16)
    stock.key.requires_grad_(False)
    ours, run = torchlass.convert(copy.deepcopy(stock)), runner(stock, shape_of(HEAD, True), device)
    with Gemms() as ran:
        assert [x.requires_grad for x in run(ours)] == [True, False]
    assert ran.counts == {"linears": 1}
    check_against_stock(ours, stock, lambda model: torch.mul(*run(model)))
