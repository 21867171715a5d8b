"""linear_cross_entropy, beside float64 and eager torch."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchlass
from support.cards import A100, planning_for
from support.checking import assert_repeatable, base_config, embed, preferring
from torchlass import linear_cross_entropy
from torchlass._ops.loss import head, operators, stored
from torchlass._ops.loss.gradients import scaled_rows
from torchlass._ops.loss.objective import Settings
from torchlass._plan import tuning
from torchlass._runtime.native import binding
from torchlass._spec.families import FAMILIES

BF16, FP16, FP32 = DTYPES = torch.bfloat16, torch.float16, torch.float32
REAL_HEAD = head.Head(*(torch.empty(n, 256, dtype=BF16, device="meta") for n in (1, 120_001)), None)

pytestmark = pytest.mark.usefixtures("float32_on_the_reference_too")


@pytest.fixture(params=["whole", "chunks", "small chunks"])
def scratch(request, monkeypatch):
    """With the least, the input's gradient cannot be held, so every reduction recomputes."""
    room = {"whole": head.SCRATCH_BYTES, "chunks": 90_000, "small chunks": 30_000}[request.param]
    monkeypatch.setattr(head, "SCRATCH_BYTES", room)


def eager(x, w, target, linear_bias=None, weight=None, logit_scale=1, softcap=None, **options):
    logits = F.linear(x, w, linear_bias).to(torch.promote_types(x.dtype, FP32)) * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    weight = None if weight is None else weight.to(logits.dtype)
    loss = F.cross_entropy(logits.view(-1, w.size(0)), target.flatten(), weight, **options)
    return loss.view(target.shape) if loss.dim() else loss


def layer(device, dtype=BF16, tokens=(3, 43), classes=203, features=40, spread=2.0):
    """Some targets are ignored, and some are the model's own first choice."""
    x = torch.randn(*tokens, features) * spread
    w, bias = torch.randn(classes, features) / math.sqrt(features), torch.randn(classes)
    target, draw = torch.randint(classes, tokens), torch.rand(tokens)
    target = torch.where(draw < 0.3, (x @ w.T).argmax(-1), target.masked_fill(draw > 0.9, -100))
    return *(t.to(device, dtype).requires_grad_() for t in (x, w, bias)), target.to(device)


def results(function, x, w, bias, target, loss_scale=1.0, **options):
    loss = function(x, w, target, linear_bias=bias, **options)
    grad = torch.linspace(-1, 2, loss.numel()).view(loss.shape) if loss.dim() else torch.tensor(0.7)
    leaves = [t for t in (x, w, bias) if t is not None and t.requires_grad]
    gradients = torch.autograd.grad(loss, leaves, (grad * loss_scale).to(loss)) if leaves else ()
    return [loss.detach(), *gradients]


def dense_copies(tensors, dtype):
    return [
        None if t is None else t.detach().to(dtype).contiguous().requires_grad_(t.requires_grad)
        for t in tensors
    ]


def check(x, w, bias, target, function=linear_cross_entropy, **options):
    """No further from float64 than 1.5 times eager, or than a few roundings in float32."""
    truth, stock = (
        results(eager, *dense_copies((x, w, bias), dtype), target, **options)
        for dtype in (torch.float64, x.dtype)
    )
    ours = results(function, x, w, bias, target, **options)
    for index, (found, peer, exact) in enumerate(zip(ours, stock, truth, strict=True)):
        assert (found.dtype, found.shape) == (peer.dtype, peer.shape)
        allowed = 1.5 * (peer - exact).norm() + 2**-19 * exact.norm()
        # A few numbers may all round luckily for eager.
        if min(exact.numel(), 20 * target.numel()) < 500:
            allowed += torch.finfo(x.dtype).eps / (1 if index else 8) * exact.norm()
        assert (found - exact).norm() <= allowed, index
    return ours, truth


def options_for(name, device, classes=203):
    weight = torch.rand(classes).to(device) + 0.1
    return {
        "plain": {},
        "weights": dict(weight=weight, logit_scale=-0.6),
        "smoothing": dict(label_smoothing=0.2),
        "cap": dict(softcap=3.0, logit_scale=1.5),
        "all": dict(weight=weight, label_smoothing=0.1, softcap=5.0, logit_scale=0.8),
    }[name]


@pytest.mark.parametrize("options", ["plain", "weights", "smoothing", "cap", "all"])
def test_values_and_gradients(device, scratch, options):
    for dtype in DTYPES:
        tensors = layer(device, dtype)
        for reduction in ("mean", "sum", "none"):
            check(*tensors, reduction=reduction, **options_for(options, device))
        check(*(t.detach() for t in tensors), reduction="none", **options_for(options, device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sizes_around_every_edge(device, dtype):
    sizes = [((), 7, 8), ((40,), 9, 1), ((127,), 191, 65), ((129,), 193, 64), ((256,), 384, 72)]
    for tokens, classes, features in [*sizes, ((9,), 8192, 16), ((9,), 8203, 16)]:
        x, w, _, target = layer(device, dtype, tokens, classes, features)
        target = target.clamp(min=0)
        target.view(-1)[:2] = torch.tensor([classes - 1, 0])[: target.numel()]
        check(x, w, None, target, reduction="none")
        check(x.detach(), w.detach(), None, target, label_smoothing=0.1)


def test_one_class_has_no_loss(device):
    x, w, bias, target = layer(device, classes=1)
    assert not any(found.any() for found in results(linear_cross_entropy, x, w, bias, target))


@pytest.mark.parametrize("placement", [{"transposed": True}, {"offset": 1}, {"pad": 3}], ids=str)
def test_operands_lie_anywhere_among_nans(device, placement):
    x, w, bias, target = layer(device, tokens=(70,))
    x, w = (embed(t.detach(), **placement).requires_grad_() for t in (x, w))
    bias, target = (t.detach().repeat_interleave(2)[::2] for t in (bias, target))
    check(x, w, bias, target, weight=torch.rand(406).to(device)[::2])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_loss_of_hundreds_of_nats(device, dtype, scratch):
    x, w, bias, target = layer(device, dtype, spread=1)
    with torch.no_grad():
        x[1] *= 200
        bias -= 300
    for reduction in ("mean", "none"):
        (losses, *_), _ = check(x, w, bias, target, reduction=reduction)
    assert losses.max() > 500


def of_stored(x, w, target, linear_bias, reduction, label_smoothing=0.0, logit_scale=1, softcap=0):
    settings = Settings(target, None, -100, label_smoothing, logit_scale, softcap)
    return stored.cross_entropy(torchlass.linear(x, w, linear_bias), settings, reduction)


@pytest.mark.parametrize("function", [linear_cross_entropy, of_stored])
@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.1}, {"softcap": 30.0}, {"softcap": 1e30}],
    ids=["plain", "smoothing", "cap", "huge cap"],
)
@pytest.mark.parametrize(
    ("dtype", "spread", "scale"),
    [(BF16, 5e9, 1.0), (BF16, 1e15, 0.3), (FP16, 1000, 3.3e6), (FP32, 5e9, 0.7)],
    ids=str,
)
def test_the_logits_of_a_run_that_has_diverged(device, dtype, spread, scale, options, function):
    """Some tokens have their largest logit at the target, and so no loss."""
    tensors = layer(device, dtype, (64,), spread=spread)
    options = dict(options, reduction="none", logit_scale=scale, loss_scale=1 / spread / scale)
    if dtype == FP16:
        options["loss_scale"] = 1 / scale
    frozen = [t.detach() for t in tensors]
    for inputs in (tensors, frozen):
        ours = results(function, *inputs, **options)
        truth, stock = (
            results(eager, *dense_copies(inputs[:3], wide), inputs[3], **options)
            for wide in (torch.float64, dtype)
        )
        for found, *peers in zip(ours, truth, stock, strict=True):
            # Rounding the logits can change which is the largest.
            assert (
                min(
                    (found - peer.double()).norm() / (peer.double().norm() + 1e-20)
                    for peer in peers
                )
                <= 0.02
            )


@pytest.mark.parametrize("logit", [5e9, 7e9, 3e20, 3e38])
def test_the_loss_is_a_lone_huge_logit(device, logit):
    x, w = torch.zeros(2, 8).index_fill_(1, torch.tensor(0), logit), torch.zeros(24, 8)
    w[3, 0] = 1
    x, w = (t.to(device, BF16).requires_grad_() for t in (x, w))
    losses = linear_cross_entropy(x, w, torch.tensor([5, 3], device=device), reduction="none")
    assert losses.tolist() == [x[0, 0].item(), 0]
    assert torch.autograd.grad(losses.sum(), x)[0][:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("function", [linear_cross_entropy, of_stored])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_an_offset_that_all_logits_share_changes_nothing(device, smoothing, function):
    x, w, bias, target = (t.detach() for t in layer(device, tokens=(9,), spread=0))
    options = dict(linear_bias=bias.fill_(5e9), label_smoothing=smoothing, reduction="mean")
    assert function(x, w, target, **options).item() == pytest.approx(math.log(203))


def test_a_huge_cap_leaves_ordinary_logits_alone(device):
    check(*layer(device), softcap=1e9)


@pytest.mark.parametrize("spread", [0.01, 30, 1000])
def test_bfloat16_is_as_exact_as_its_last_roundings(device, spread):
    """Its logits are never rounded, so their size does not matter. Eager's error grows with it."""
    tensors = layer(device, tokens=(128,), spread=spread)
    ours, truth = check(*tensors, reduction="none")
    for found, exact, bound in zip(ours, truth, [1e-5, 3e-3, 3e-3, 3e-3], strict=True):
        assert (found - exact).norm() <= bound * exact.norm()


@pytest.mark.parametrize("spread", [0.02, 1])
def test_where_eager_rounds_next_to_nothing(device, spread):
    """An untrained model's gradient at a target is -1 / tokens, here a power of two."""
    x, w, _, _ = layer(device, tokens=(128,), classes=9000, features=64, spread=spread)
    target = torch.randint(9000, (128,)).to(device)
    check(x, w, None, target, loss_scale=1 / 0.7)


def test_a_tiny_loss_and_its_gradient_keep_their_precision(device):
    x, w, bias, target = layer(device, tokens=(64,), spread=1)
    target = torch.full_like(target, 5)
    with torch.no_grad():
        bias[5] = 25
    ours, truth = check(x, w, bias, target, reduction="none")
    assert truth[0].max() < 1e-6
    torch.testing.assert_close(ours[0].double(), truth[0], rtol=1e-4, atol=0)
    assert (ours[1] - truth[1]).norm() <= 4e-3 * truth[1].norm()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_loses_no_small_gradient_and_takes_a_loss_scale(device, reduction):
    tensors = layer(device, FP16, (64,), 4000, spread=0.5)
    check(*tensors, reduction=reduction, loss_scale=1024)
    # Most of eager's gradients of the logits are under float16's smallest number here.
    small = dict(reduction=reduction, loss_scale=2**-14)
    x, w, bias, target = tensors
    x, w = (x.detach() * 1024).requires_grad_(), (w.detach() / 1024).requires_grad_()
    (_, _, found, _), (_, _, exact, _) = check(x, w, bias, target, **small)
    unseen = ~torch.isin(torch.arange(4000, device=device), target)
    assert (found - exact)[unseen].norm() <= 0.05 * exact[unseen].norm()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_classes_that_a_bias_rules_out(device, dtype):
    x, w, bias, target = layer(device, dtype)
    with torch.no_grad():
        bias[:100] = -math.inf
    check(x, w, bias, target.clamp(min=100))
    target = target.clamp(min=0)
    for smoothing, inputs in [(0.0, (x, w)), (0.1, (x, w)), (0.1, (x.detach(), w.detach()))]:
        options = dict(linear_bias=bias.detach(), reduction="none", label_smoothing=smoothing)
        ours, stock = (f(*inputs, target, **options) for f in (linear_cross_entropy, eager))
        assert ours.isinf().any() and torch.equal(ours.isinf(), stock.isinf())


def test_a_nan_reaches_its_own_token_unless_that_is_ignored(device):
    x, w, _, target = layer(device, tokens=(9,))
    target = target.clamp(min=0).index_fill(0, torch.tensor(5, device=device), -100)
    x = x.detach().index_fill(0, torch.tensor([2, 5], device=device), math.nan)
    losses = linear_cross_entropy(x, w, target, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[2]] and losses[5] == 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_tokens_that_count(device, dtype, scratch):
    x, w, bias, target = layer(device, dtype)
    for tensors in [(x, w, bias, torch.full_like(target, 7)), (x[:0], w, bias, target[:0])]:
        loss, *gradients = results(linear_cross_entropy, *tensors, ignore_index=7)
        assert loss.isnan() and not any(gradient.any() for gradient in gradients)
        assert results(linear_cross_entropy, *tensors, ignore_index=7, reduction="sum")[0] == 0


@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2), (0, 1)], ids=str)
def test_a_frozen_tensor_costs_no_gemm(device, frozen, scratch):
    tensors = [t.detach() if i in frozen else t for i, t in enumerate(layer(device))]
    check(*tensors)
    with FlopCounterMode(display=False) as counter:
        results(linear_cross_entropy, *tensors)
    gemms = 1 + (0 not in frozen) + (1 not in frozen)
    gemms += not head.Head(tensors[0].flatten(0, 1), *tensors[1:3]).can_hold_float_gradient()
    assert round(counter.get_total_flops() / (2 * 129 * 203 * 40)) == gemms


@pytest.mark.parametrize(("trains_weight", "is_whole"), [(True, True), (False, False)])
def test_one_chunk_takes_the_room_of_the_weights_sum(device, monkeypatch, trains_weight, is_whole):
    x, w, bias, target = layer(device)
    w = w if trains_weight else w.detach()
    monkeypatch.setattr(head, "SCRATCH_BYTES", 120_000)
    assert head.Head(x.flatten(0, 1), w, bias).tokens_that_fit() < target.numel()
    check(x, w, bias, target)
    loss = linear_cross_entropy(x, w, target, reduction="sum")
    node = loss.grad_fn.next_functions[0][0]
    assert ("exponentials" in node.name()) == is_whole


@pytest.fixture
def skipping(monkeypatch):
    """Any size skips its ignored tokens, and what no kernel has written is NaN."""
    monkeypatch.setattr(head, "_FEWEST_TOKENS", 1)
    monkeypatch.setattr(head, "_FEWEST_CLASSES", 1)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def mostly_ignored(device, share=0.7, **sizes):
    *tensors, target = layer(device, **{"tokens": (3, 143)} | sizes)
    return *tensors, target.masked_fill(torch.rand(target.shape).to(device) < share, -100)


@pytest.mark.parametrize("spread", [2, 100])
@pytest.mark.parametrize("options", ["plain", "weights", "cap"])
def test_ignored_tokens_are_skipped(device, scratch, options, spread, skipping):
    tensors = mostly_ignored(device, spread=spread)
    for reduction in ("mean", "none"):
        check(*tensors, reduction=reduction, **options_for(options, device))
    check(*(t.detach() for t in tensors), reduction="none", **options_for(options, device))


def test_skipping_every_token(device, scratch, skipping):
    loss, *gradients = results(linear_cross_entropy, *mostly_ignored(device, 2), reduction="sum")
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


def test_no_gemm_reaches_a_skipped_token(device, skipping, monkeypatch):
    x, w, _, target = mostly_ignored(device)
    counts, real = [], binding.leading_gemm
    monkeypatch.setattr(binding, "leading_gemm", lambda *a: counts.append(a[3]) or real(*a))
    loss = linear_cross_entropy(x, w, target, reduction="none")
    exponentials = loss.grad_fn.next_functions[0][0].next_functions[0][0].saved_tensors[0]
    w.grad = torch.zeros_like(w)
    loss.sum().backward()
    assert counts == [(target >= 0).sum()] * 2 and w.grad.isfinite().all()
    assert exponentials[384:, 1:].isnan().all()


def test_skipping_under_the_compiler(device, skipping):
    torch.compiler.reset()
    compiled = torch.compile(
        linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    check(*mostly_ignored(device), function=compiled, reduction="none")


@pytest.mark.parametrize("options", ["plain", "all"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_classifier_with_few_classes(device, dtype, options):
    tensors = layer(device, dtype, classes=3, features=64)
    for reduction in ("mean", "none"):
        check(*tensors, reduction=reduction, **options_for(options, device, 3))


def test_backward_twice_and_under_checkpointing(device, scratch):
    x, w, bias, target = layer(device)

    def loss():
        return linear_cross_entropy(x, w, target, linear_bias=bias)

    kept, recomputed = loss(), checkpoint(loss, use_reentrant=False)
    first, *others = (
        torch.autograd.grad(3 * side, (x, w, bias), retain_graph=True)
        for side in (kept, kept, recomputed)
    )
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_gradient_penalty(device, reduction):
    def penalised(function):
        def run(x, w, target, **options):
            # As with tied embeddings, the input comes from the weight.
            tied = x + w[:1]
            loss = function(tied, w, target, reduction=reduction, **options).sum()
            gradients = torch.autograd.grad(loss, (x, w), create_graph=True)
            return sum(gradient.float().square().sum() for gradient in gradients)

        return run

    tensors = layer(device, FP32)
    ours, stock = (results(penalised(f), *tensors) for f in (linear_cross_entropy, eager))
    for found, expected in zip(ours, stock, strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_autocast(device, dtype):
    x, w, bias, target = layer(device, FP32)
    with torch.autocast(device, dtype):
        loss = linear_cross_entropy(x, w, target, linear_bias=bias)
    ours = [loss, *torch.autograd.grad(0.7 * loss, (x, w, bias))]
    cast = [t.detach().to(dtype).requires_grad_() for t in (x, w, bias)]
    expected = [t.float() for t in results(linear_cross_entropy, *cast, target)]
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{}, dict(reduction="none", softcap=4.0), dict(label_smoothing=0.1)],
    ids=["exponentials", "per token", "gradients in forward"],
)
def test_compile_keeps_the_token_count_symbolic(device, options):
    _, w, bias, _ = layer(device)
    torch.compiler.reset()
    compiled = torch.compile(
        linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for tokens, stance in [(5, "default"), (31, "fail_on_recompile")]:
        x, _, _, target = layer(device, tokens=(3, tokens))
        with torch.compiler.set_stance(stance):
            actual = results(compiled, x, w, bias, target, **options)
        expected = results(linear_cross_entropy, x, w, bias, target, **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_opcheck(built):
    x, w, bias, target = layer("cpu", tokens=(5,), classes=13)
    settings = Settings(target, torch.rand(13), -100, 0.0, 0.5, 3.0)
    frozen, ones, logits = [t.detach() for t in (x, w, bias)], torch.ones(5), F.linear(x, w)
    for operator, arguments in [
        (operators._head_losses, (x, w, bias, *settings)),
        (operators._with_exponentials, (x, w, None, *settings)),
        (operators._with_gradients, ([True, False, True], x, w, bias, *settings)),
        (operators._head_gradients, (ones, [True, True, False], *frozen, *settings)),
        (stored.token_losses, (logits.detach().requires_grad_(), *settings)),
        (stored._logit_gradient, (ones, torch.rand(5, 4), logits.detach(), *settings)),
        (scaled_rows, (frozen[0], ones, FP16)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("classes", [203, 8192, 12301])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_loss_of_stored_logits(device, dtype, classes):
    """With an odd vocabulary, the rows start at every distance from 16 bytes."""
    tensors = layer(device, dtype, (17,), classes, 32)
    for smoothing, reduction in [(0.0, "mean"), (0.1, "none")]:
        check(*tensors, of_stored, label_smoothing=smoothing, reduction=reduction)


@pytest.mark.filterwarnings("ignore:torchlass is running on torch's own ops")
@pytest.mark.parametrize("dtype", [BF16, FP32, torch.float64], ids=str)
def test_cpu_tensors_get_torchs_result(dtype):
    tensors, options = layer("cpu", dtype), options_for("all", "cpu")
    with torchlass.record() as calls:
        ours = results(linear_cross_entropy, *tensors, **options)
    torch.testing.assert_close(ours, results(eager, *tensors, **options), rtol=0, atol=0)
    assert [bool(call.fallback) for call in calls] == [True]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(input=torch.ones(3, 43, 9)), RuntimeError, r"shapes \[3, 43, 9\] and \[203, 40\]"),
        (dict(target=torch.ones(129).long()), RuntimeError, r"indices of shape \[3, 43\]"),
        (dict(target=torch.ones(3, 43)), RuntimeError, "but is torch.float32"),
        (dict(target=torch.full((3, 43), 203)), IndexError, "Target 203 is out of bounds"),
        (dict(target=torch.full((3, 43), -1)), IndexError, "Target -1 is out of bounds"),
        (dict(linear_bias=torch.ones(4)), RuntimeError, r"linear_bias must have shape \[203\]"),
        (dict(linear_bias=torch.ones(203)), RuntimeError, "must have the input's dtype"),
        (dict(weight=torch.ones(203, device="meta")), RuntimeError, "weight is on meta"),
        (dict(weight=torch.ones(203, requires_grad=True)), RuntimeError, "get no gradient"),
        (dict(reduction="max"), ValueError, "got 'max'"),
        (dict(label_smoothing=1.5), ValueError, "from 0 to 1, got 1.5"),
        (dict(softcap=0), ValueError, "softcap must be positive"),
        (dict(logit_scale=torch.ones(())), TypeError, "must be numbers"),
    ],
)
def test_bad_input_is_named(change, error, message, reference_kernels):
    x, w, _, target = layer("cpu")
    with pytest.raises(error, match=message):
        linear_cross_entropy(**dict(input=x, linear_weight=w, target=target) | change)


@pytest.mark.gpu
@pytest.mark.isolated
def test_a_target_out_of_range_asserts_on_the_gpu():
    x, w, _, target = layer("cuda")
    with pytest.raises(RuntimeError, match=r"device-side assert|launch"):
        linear_cross_entropy(x, w, torch.full_like(target, 2**40)).item()


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2), (4, 1), (1, 4)], ids=str)
def test_every_cluster_runs_and_skips(cluster, hopper):
    wanted = [
        replace(base_config(tiling), cluster=cluster)
        for name in ("exponentials", "smoothed_exponentials")
        for tiling in FAMILIES[name].tilings
        if tiling.kernel == "hopper"
    ]
    with preferring(wanted.__contains__), torchlass.record() as calls:
        for spread in (2, 100):
            sizes = {"tokens": (4500,), "classes": 9001, "features": 136, "spread": spread}
            tensors = mostly_ignored("cuda", 0.4, **sizes)
            check(*tensors, reduction="none")
            check(*(t.detach() for t in tensors), reduction="none", label_smoothing=0.1)
    assert {call.config for call in calls} >= set(wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_graph_repeats_its_bits_and_follows_its_inputs(dtype):
    x, w, bias, target = layer("cuda", dtype, (300,), 3001)

    def run():
        loss = linear_cross_entropy(x, w, target, linear_bias=bias)
        found = loss.detach(), *torch.autograd.grad(loss, (x, w, bias))
        return torch.cat([tensor.float().flatten() for tensor in found])

    assert_repeatable(run)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    # The launch that was skipped during capture is now needed.
    with torch.no_grad():
        x *= 100
    graph.replay()
    assert replayed[0] > 100 and torch.equal(replayed, run())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "reduction", "trains", "limit"),
    [
        (9000, "mean", True, 2.5e9),
        (9900, "mean", True, 2.5e9),
        (30000, "mean", True, 2.5e9),
        (30000, "none", True, 2.5e9),
        (9000, "mean", False, 0.1e9),
    ],
)
def test_scratch_memory_at_a_real_vocabulary(tokens, reduction, trains, limit, hopper):
    check_scratch_memory(tokens, reduction, trains, limit)


@pytest.mark.gpu
def test_scratch_memory_with_the_portable_kernels_narrower_warps():
    most = REAL_HEAD.tokens_that_fit(held_bytes=-4 * REAL_HEAD.weight.numel())
    with planning_for(A100):
        check_scratch_memory(most, "mean", True, 2.5e9)
        check_scratch_memory(9000, "mean", False, 0.15e9)


def test_a_chunk_has_room_for_the_partial_sums_of_warps_with_64_classes():
    classes = len(REAL_HEAD.weight)
    of_token = 2 * (classes + -classes % 64) + 2 * 4 * -(-classes // 64)
    assert 0.99 < REAL_HEAD.tokens_that_fit() * of_token / head.SCRATCH_BYTES <= 1


def check_scratch_memory(tokens, reduction, trains, limit):
    classes, features = REAL_HEAD.weight.shape
    x, w = (
        torch.randn(rows, features, device="cuda", dtype=BF16).mul_(0.3).requires_grad_(trains)
        for rows in (tokens, classes)
    )
    target = torch.randint(classes, (tokens,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss, *gradients = results(linear_cross_entropy, x, w, None, target, reduction=reduction)
    allowed = limit + trains * (x.nbytes + 3 * w.nbytes)
    assert torch.cuda.max_memory_allocated() - before <= allowed

    def in_float32(x, w, target, **_):
        losses = [
            checkpoint(eager, rows, w, part, reduction="none", use_reentrant=False)
            for rows, part in zip(x.split(1000), target.split(1000), strict=True)
        ]
        return torch.cat(losses) if reduction == "none" else torch.cat(losses).mean()

    wide = [t.detach().float().requires_grad_(trains) for t in (x, w)]
    for found, exact in zip(
        [loss, *gradients], results(in_float32, *wide, None, target), strict=True
    ):
        assert (found - exact).norm() <= (4e-3 if found.dtype == BF16 else 1e-5) * exact.norm()
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_the_loss_can_be_tuned(tmp_path):
    tensors = layer("cuda", classes=1001)
    try:
        with torchlass.tune(tmp_path / "winners.json"):
            check(*tensors)
            check(*(t.detach() for t in tensors), label_smoothing=0.1)
        tuning._winners.clear()
        with torchlass.tune(tmp_path / "winners.json"):
            families = {problem.family for _, problem in tuning._winners}
        assert families == {"linear", "exponentials", "smoothed_exponentials"}
    finally:
        tuning._winners.clear()
