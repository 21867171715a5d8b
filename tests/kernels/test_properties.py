"""Random shapes, layouts, dtypes, epilogues, flags and configs, checked bit for bit if they can be.

`--cases` and `--seed` give the long mode. Without a GPU the operators run their host reference.
"""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

import torchlass
from support.branches import Ending, few_rows, rotating
from support.checking import assert_exact, choosing, precision
from support.converting import kernels_on
from support.fp8 import E4M3, E5M2, decoded, powers_of_two
from support.packing import SCHEMES, random_weight
from torchlass._ops.block.linears import frozen_linear
from torchlass._ops.block.rope import Rotation
from torchlass._plan.candidates import all_configs, refusal
from torchlass._plan.invariance import is_invariant
from torchlass._runtime.activations import ACTIVATIONS
from torchlass._spec.dtypes import DTYPES, torch_dtype_name
from torchlass._weights.format import Layer
from torchlass._weights.packed_format import PACKED

# Up to these, every integer is exact in bfloat16, and in TF32.
LARGEST_STORED, LARGEST_OPERAND = 256, 2048


def random_configs(rng):
    """Gives each GEMM, backward's too, any config that can run it."""

    def choose(problem, device, invariant):
        while True:
            config = rng.choice(all_configs(problem.family))
            if refusal(config, problem, device) is None and (
                not invariant or is_invariant(config, problem, device)
            ):
                return config

    return choosing(choose)


class Case:
    """Draws one call's arguments. Tensors hold so few small integers that every sum is exact."""

    def __init__(self, draw, device, aligned):
        self.draw, self.device, self.aligned = draw, device, aligned
        self.intermediates, self.has_expanded = [], False
        self.precision = draw(st.sampled_from(DTYPES))
        self.dtype = getattr(torch, torch_dtype_name(self.precision))
        self.rng = random.Random(draw(st.integers(0, 2**32)))
        self.generator = torch.Generator().manual_seed(self.rng.getrandbits(32))

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def size(self):
        limit = 300 if self.device == "cuda" else 20
        near_a_tile = st.builds(
            lambda tiles, step: 16 * tiles + step,
            st.integers(1, limit // 16),
            st.sampled_from([0, 8, -8] if self.aligned else [0, 1, -1, 8]),
        )
        any_size = st.integers(0, limit).map(lambda n: n + -n % 8 if self.aligned else n)
        return self.draw(st.one_of(near_a_tile, any_size))

    def rows(self):
        return self.choose((), (), (1,), (2,), (3, 1)) + self.choose(*[(self.size(),)] * 7, ())

    def broadcast_of(self, shape):
        kept = shape[self.choose(0, 0, *range(len(shape) + 1)) :]
        return tuple(self.choose(size, size, size, 1) for size in kept)

    def tensor(self, *shape, dtype=None):
        """In the middle of NaNs, with its dimensions in any order, padded, strided or expanded."""
        unit = 8 if self.aligned else 1
        kind = self.choose("dense", "padded", *([] if self.aligned else ["strided", "expanded"]))
        self.has_expanded |= kind == "expanded"
        order = list(reversed(range(len(shape))))
        if self.choose(False, False, True):
            order = self.draw(st.permutations(order))
        strides, span = [0] * len(shape), 2 if kind == "strided" else 1
        for dim in order[1:] if kind == "expanded" else order:
            strides[dim] = span
            span = span * max(shape[dim], 1) + (kind == "padded") * unit * self.rng.randrange(4)
        offset = unit * self.choose(0, 1, 3, 8)
        storage = torch.full((offset + span + 64,), torch.nan, dtype=dtype or self.dtype)

        distinct = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
        values = torch.randint(-2, 3, distinct, generator=self.generator)
        values *= torch.rand(distinct, generator=self.generator) < 0.2
        storage.as_strided(distinct, strides, offset).copy_(values)
        return storage.to(self.device).as_strided(shape, strides, offset)

    def maybe(self, *shape):
        return self.tensor(*shape) if self.choose(True, False) else None

    def rounded(self, x):
        self.intermediates.append((x, LARGEST_OPERAND))
        return x + (x.to(self.dtype).double() - x).detach()

    def pre_activation(self, x):
        """Backward reads it from a stored copy, and rounds its gradient."""

        def rounded_gradient(grad):
            self.intermediates.append((grad, LARGEST_OPERAND))
            return grad.to(self.dtype).double()

        self.intermediates.append((x, LARGEST_STORED))
        if x.requires_grad:
            x.register_hook(rounded_gradient)
        return x

    def unrounded(self, x):
        """It and its gradient are stored, so the case counts only if that loses nothing."""
        self.intermediates.append((x, LARGEST_STORED))
        if x.requires_grad:
            x.register_hook(lambda grad: self.intermediates.append((grad, LARGEST_STORED)))
        return x

    def assert_near(self, actual, exact, slack=1):
        """For a formula that rounds: within a few roundings of the largest value, or of one."""
        limit = {"bfloat16": 2**-6, "float32": 2**-15}.get(self.precision, 2**-9)
        largest = max(exact.abs().max().item(), 1) if exact.numel() else 1
        torch.testing.assert_close(actual.double(), exact, rtol=0, atol=slack * limit * largest)

    def assert_near_after_layers(self, actual, exact):
        """A sum over an expanded tensor repeats one rounding error, as it does in eager torch."""
        self.assert_near(actual, exact, slack=3 if self.has_expanded else 1)

    def check(self, ours, exact, *tensors, compare=assert_exact):
        for tensor in tensors:
            if tensor is not None:
                tensor.requires_grad_(self.choose(True, True, False))
        wide = [
            None if t is None else t.detach().cpu().double().requires_grad_(t.requires_grad)
            for t in tensors
        ]
        with (
            precision(self.precision),
            torchlass.flags(batch_invariant=self.choose(False, False, True)),
            random_configs(self.rng)
            if self.choose(True, True, False)
            else contextlib.nullcontext(),
        ):
            actual, expected = ours(*tensors), exact(*wide)
            if expected.requires_grad:
                grad = self.tensor(*actual.shape, dtype=actual.dtype)
                actual.backward(grad)
                expected.backward(grad.cpu().double())
        # An expanded tensor repeats its values, whose sums can then outgrow what is exact.
        assume(all((x.abs() <= limit).all() for x, limit in self.intermediates))
        compare(actual.detach().cpu(), expected.detach())
        for tensor, truth in zip(tensors, wide, strict=True):
            if tensor is not None and tensor.requires_grad:
                compare(tensor.grad.cpu(), truth.grad)


def linear_case(case, ops):
    rows, n, k = case.rows(), case.size(), case.size()
    activation = case.choose(None, "relu", "relu2")
    out_dtype = case.choose(None, None, torch.float32) if activation is None else None

    def ours(x, weight, bias, residual):
        if case.device == "cpu":
            extras = activation or "", [], [], [], []
            return ops.activated_linear(x, weight, bias, residual, out_dtype, "", *extras)
        options = {"activation": activation, "residual": residual, "out_dtype": out_dtype}
        return ops.linear(x, weight, bias, **options)

    def exact(x, weight, bias, residual):
        y = x @ weight.T + (0 if bias is None else bias)
        y = ACTIVATIONS[activation](case.pre_activation(y)) if activation else y
        return y + (0 if residual is None else residual)

    bias, residual = case.maybe(n), case.maybe(*case.broadcast_of((*rows, n)))
    case.check(ours, exact, case.tensor(*rows, k), case.tensor(n, k), bias, residual)


def matmul_case(case, ops):
    batch, k = case.choose((), (3,), (2, 2), (5,)), case.size()
    vector = case.choose(None, None, None, None, "a", "b")
    a = case.tensor(*([k] if vector == "a" else [*case.broadcast_of(batch), case.size(), k]))
    b = case.tensor(*([k] if vector == "b" else [*case.broadcast_of(batch), k, case.size()]))
    out_dtype = case.choose(None, None, torch.float32)
    case.check(lambda a, b: ops.matmul(a, b, out_dtype=out_dtype), torch.matmul, a, b)


def addmm_case(case, ops):
    m, n, k = case.size(), case.size(), case.size()
    scalars = {"beta": case.choose(1, 0, -2), "alpha": case.choose(1, 0, 0.5)}
    case.check(
        lambda *tensors: ops.addmm(*tensors, **scalars),
        lambda c, a, b: scalars["beta"] * c + scalars["alpha"] * (a @ b),
        case.tensor(*case.broadcast_of((m, n))),
        case.tensor(m, k),
        case.tensor(k, n),
    )


def mlp_case(case, ops, gated=False):
    rows, n, k, out = case.rows(), case.size(), case.size(), case.size()
    activation, recompute = case.choose("relu", "relu" if gated else "relu2"), case.choose(0, 1)

    def ours(x, up, gate, down, up_bias, gate_bias, down_bias, residual):
        if case.device == "cpu":
            tensors = x, up, gate, down, up_bias, gate_bias, down_bias, residual
            return ops.mlp(*tensors, activation, bool(recompute))
        options = {"activation": activation, "residual": residual, "recompute": bool(recompute)}
        if gated:
            return ops.gated_mlp(x, gate, up, down, gate_bias, up_bias, down_bias, **options)
        return ops.mlp(x, up, down, up_bias, down_bias, **options)

    def exact(x, up, gate, down, up_bias, gate_bias, down_bias, residual):
        hidden = case.pre_activation(F.linear(x, up, up_bias))
        if gated:
            hidden = hidden * case.pre_activation(F.linear(x, gate, gate_bias)).relu()
        else:
            hidden = ACTIVATIONS[activation](hidden)
        return F.linear(case.rounded(hidden), down, down_bias) + (
            0 if residual is None else residual
        )

    case.check(
        ours,
        exact,
        case.tensor(*rows, k),
        case.tensor(n, k),
        case.tensor(n, k) if gated else None,
        case.tensor(out, n),
        case.maybe(n),
        case.maybe(n) if gated else None,
        case.maybe(out),
        case.maybe(*case.broadcast_of((*rows, out))),
    )


def gated_mlp_case(case, ops):
    mlp_case(case, ops, gated=True)


def linears_case(case, _):
    rows, k, widths = case.rows(), case.size(), [case.size() for _ in range(case.choose(2, 3))]

    def ours(x, *tensors):
        return torch.cat(torchlass.linears(x, tensors[::2], tensors[1::2]), -1)

    def exact(x, *tensors):
        pairs = zip(tensors[::2], tensors[1::2], strict=True)
        return torch.cat([F.linear(case.unrounded(x.clone()), *pair) for pair in pairs], -1)

    bias = case.choose(case.maybe, lambda _: None)
    layers = [tensor for n in widths for tensor in (case.tensor(n, k), bias(n))]
    case.check(ours, exact, case.tensor(*rows, k), *layers)


def grouped_case(case, _):
    m, n, k, groups = case.size(), case.size(), case.size(), case.choose(1, 3, 20)
    of_rows = case.choose(True, False)
    ends = sorted(case.rng.randint(0, m if of_rows else k) for _ in range(groups))
    offs = torch.tensor(ends, dtype=torch.int32, device=case.device)
    spans = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]

    def exact(a, b, bias):
        if not of_rows:
            return torch.stack([a[:, span] @ b[span] for span in spans])
        parts = [a[s] @ b[i] + (0 if bias is None else bias[i]) for i, s in enumerate(spans)]
        return torch.cat([*parts, a.new_zeros(m - ends[-1], n)])

    case.check(
        lambda a, b, bias: torchlass.grouped_mm(a, b, offs=offs, bias=bias),
        exact,
        case.tensor(m, k),
        case.tensor(*[groups] * of_rows, k, n),
        case.maybe(groups, n) if of_rows else None,
    )


def moe_case(case, _):
    tokens, width, hidden = case.size(), 8 * (1 + case.size() // 32), 1 + case.size() // 4
    experts, top_k = case.choose(1, 4, 9), case.choose(1, 3)
    indices = torch.randint(-1, experts + 1, (tokens, top_k), generator=case.generator)
    chosen, is_chosen = indices.clamp(0, experts - 1), (indices >= 0) & (indices < experts)
    picks = F.one_hot(chosen, experts).double()

    def layer(x, weight, bias):
        # Every expert's product takes less time than a copy of each choice's weight.
        y = torch.einsum("tcen,tce->tcn", torch.einsum("tck,enk->tcen", x, weight), picks)
        return case.unrounded(y if bias is None else y + bias[chosen])

    def exact(x, weights, first, last, first_bias, last_bias):
        rows = case.unrounded(x[:, None].expand(-1, top_k, -1))
        gate, up = layer(rows, first, first_bias).chunk(2, -1)
        hidden, weights = case.unrounded(gate.relu() * up), (weights * is_chosen)[..., None]
        case.unrounded(hidden * weights)
        return (layer(hidden, last, last_bias) * weights).sum(1)

    case.check(
        lambda x, *rest: torchlass.moe(x, indices.to(case.device), *rest, activation="relu"),
        exact,
        case.tensor(tokens, width),
        case.tensor(tokens, top_k),
        case.tensor(experts, 2 * hidden, width),
        case.tensor(experts, width, hidden),
        case.maybe(experts, 2 * hidden),
        case.maybe(experts, width),
    )


def fp8_case(case, _):
    """Such small integers are exact in FP8, and the scales are powers of two."""
    rows, n, k = case.rows(), case.size(), case.size()
    case.check(
        lambda x, weight, bias, added: torchlass.linear(x, weight, bias, residual=added, fp8=True),
        lambda x, weight, bias, added: F.linear(x, weight, bias) + (0 if added is None else added),
        case.tensor(*rows, k),
        case.tensor(n, k),
        case.maybe(n),
        case.maybe(*rows, n),
    )


def scaled_case(case, _):
    m, n, k = case.size(), case.size(), case.size()
    columns, steps = case.choose(None, 1, 128), -(-k // 128)
    a, b = (case.tensor(*shape, dtype=case.choose(E4M3, E5M2)) for shape in [(m, k), (k, n)])
    shapes = [(m, steps), (steps, -(-n // columns))] if columns else [(m, 1), (1, n)]
    of_a, of_b = (powers_of_two(*shape, device=case.device) for shape in shapes)
    if columns and steps > 1:
        exact = decoded(a, of_a, 1) @ decoded(b.T, of_b.T, columns).T
    else:
        exact = a.double() @ b.double() * of_a.sum(1, True)
        exact *= of_b.sum(0).repeat_interleave(columns or 1)[:n]
    bias = case.maybe(n)
    options = {"bias": bias, "out_dtype": case.dtype, "use_fast_accum": case.choose(False, True)}
    with random_configs(case.rng):
        actual = torchlass.scaled_mm(a, b, of_a, of_b, **options)
    assert_exact(actual, exact + (0 if bias is None else bias))


def packed_case(case, _):
    scheme, rows, n, k = case.choose(*SCHEMES), case.rows(), 1 + case.size(), 1 + case.size()
    k += -k % (scheme[1] or 1)
    weight, wide = random_weight(scheme, n, k, dtype=case.dtype, device=case.device)
    case.check(
        lambda x, bias: frozen_linear(x, PACKED, Layer(weight, bias)),
        lambda x, bias: F.linear(x, wide.cpu(), bias),
        case.tensor(*rows, k),
        case.maybe(n),
    )


def rope_case(case, _):
    """Any integers will do for the angles."""
    batch, positions, width = case.choose(1, 3), case.size() // 4, 16 * case.choose(1, 3, 8, 16)
    interleaved, rotated = case.choose(False, True), case.choose(width, 16)
    angles = *case.choose((), (batch,)), positions, rotated
    cos, sin = (case.tensor(*angles) for _ in "cs")

    def exact(*heads):
        x = torch.cat(heads, 1)
        a, b = (
            x[..., :rotated]
            .unflatten(-1, (-1, 2) if interleaved else (2, -1))
            .unbind(dim := -1 if interleaved else -2)
        )
        turned = torch.stack((-b, a), dim).flatten(-2)
        c, s = (angle.cpu().unsqueeze(-3) for angle in (cos, sin))
        return torch.cat([x[..., :rotated] * c + turned * s, x[..., rotated:]], -1)

    case.check(
        lambda *heads: torch.cat(torchlass.rope(*heads, cos, sin, interleaved=interleaved), 1),
        exact,
        *(case.tensor(batch, case.choose(1, 2, 5), positions, width) for _ in "qk"),
    )


def drawn_norm(case):
    """Its options, and its tensors. The large epsilon tames a row of zeros."""
    rows, width = case.rows(), 8 * (1 + case.size())
    options = {"kind": case.choose("rms", "layer"), "weight_offset": case.choose(0, 1), "eps": 0.5}

    def exact(x, weight, bias, residual=None):
        x = x - x.mean(-1, True) if options["kind"] == "layer" else x
        y = x * (x.square().mean(-1, True) + options["eps"]).rsqrt()
        y = y if weight is None else y * (weight + options["weight_offset"])
        return y + sum(addend for addend in (bias, residual) if addend is not None)

    return options, exact, (case.tensor(*rows, width), case.maybe(width), case.maybe(width))


def norm_case(case, _):
    options, exact, tensors = drawn_norm(case)
    case.check(
        lambda *given: torchlass.norm(*given[:3], residual=given[3], **options),
        exact,
        *tensors,
        case.maybe(*tensors[0].shape),
        compare=case.assert_near,
    )


def normed_fp8_case(case, _):
    options, exact, tensors = drawn_norm(case)
    settings = options["eps"], options["weight_offset"], options["kind"] == "layer"
    copies = torch.ops.torchlass.normed_to_fp8(*tensors, *settings, torch.float32, 128)
    wide = exact(*(None if t is None else t.double() for t in tensors))
    wide = wide.reshape(-1, wide.size(-1))
    for values, scales, rows, matrix in ((*copies[:2], 1, wide), (*copies[2:4], 128, wide.T)):
        found = decoded(values.flatten(0, -2) if values.dim() > 1 else values[None], scales, rows)
        padding = 0, found.size(1) - matrix.size(1), 0, found.size(0) - matrix.size(0)
        torch.testing.assert_close(found, F.pad(matrix, padding), rtol=2**-4, atol=1e-4)


def decoding_case(case, _):
    """A layer with a residual, or two with a rotation."""
    case.precision, case.dtype = "bfloat16", torch.bfloat16
    rows, k, width = case.choose(1, 2, 8), 8 + case.size() // 8 * 8, 8 * case.choose(1, 3, 32)
    counts = [case.choose(1, 2, 7) for _ in range(case.choose(1, 2))]
    x, layers = case.tensor(rows, 1, k), [Layer(case.tensor(n * width, k)) for n in counts]
    plain = [F.linear(x.double(), layer.weight.double()) for layer in layers]
    if len(layers) == 1:
        residual = case.tensor(*plain[0].shape)
        ending, exact = Ending(residual=residual), [plain[0] + residual]
    else:
        angles = [case.tensor(rows, 1, width) for _ in "cs"]
        rotation = Rotation(*angles, None, None, 0.0, 0.0, case.choose(False, True), torch.float64)
        ending = rotating(rotation)
        exact = rotation.in_torch(*(y.view(rows, -1, 1, width) for y in plain))
    for actual, expected in zip(few_rows(x, None, layers, ending), exact, strict=True):
        case.assert_near(actual.flatten(), expected.flatten())


def loss_case(case, _):
    rows, classes, k = case.rows(), 1 + case.size(), 1 + case.size()
    target = torch.randint(-1, classes, rows, generator=case.generator)
    options = {"reduction": case.choose("none", "sum"), "label_smoothing": case.choose(0, 0, 0.25)}

    def ours(x, weight, bias):
        return torchlass.linear_cross_entropy(
            x, weight, target.to(case.device), linear_bias=bias, ignore_index=-1, **options
        )

    def exact(x, weight, bias):
        logits = F.linear(x, weight, bias).reshape(-1, classes)
        # With smoothing, bfloat16's gradients come from stored logits.
        if options["label_smoothing"] and case.dtype is torch.bfloat16:
            case.intermediates.append((logits, LARGEST_STORED))
        losses = F.cross_entropy(logits, target.flatten(), ignore_index=-1, **options)
        return losses.view(rows) if losses.dim() else losses

    tensors = case.tensor(*rows, k), case.tensor(classes, k), case.maybe(classes)
    case.check(ours, exact, *tensors, compare=case.assert_near)


CASES = [linear_case, matmul_case, addmm_case, mlp_case, gated_mlp_case]
CASES += [linears_case, grouped_case, moe_case, fp8_case, scaled_case, packed_case]
CASES += [rope_case, norm_case, normed_fp8_case, decoding_case]
CASES += [loss_case]


@pytest.mark.usefixtures("joining_at_any_size")
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "any layout"])
@pytest.mark.parametrize("op", CASES)
def test_results_and_gradients_are_right(backend, op, aligned, pytestconfig):
    @seed(pytestconfig.getoption("seed"))
    @settings(
        max_examples=pytestconfig.getoption("cases"),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def holds(data):
        op(Case(data.draw, backend.device, aligned), backend.ops)

    with kernels_on(backend.device):
        holds()
