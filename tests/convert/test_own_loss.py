"""`F.cross_entropy` of a head's logits, in people's own models."""

import collections
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlass
from support.converting import WIDTH, Gemms, check_against_stock
from torchlass._convert.rules.own_loss import FEWEST_CLASSES

CLASSES = FEWEST_CLASSES + 3
FUSED, STORED = "fused loss", "stored loss"


def flattened(m, x, y):
    return F.cross_entropy(m.head(x).flatten(0, 1), y.flatten())


def capped(m, x, y):
    logits = 15 * torch.tanh(m.head(x).float() / 15)
    return F.cross_entropy(logits.view(-1, logits.size(-1)), y.view(-1), reduction="none")


def shifted(m, x, y):
    logits = m.head(x)[:, :-1].to(torch.float32) * 0.5
    rows, length, classes = logits.shape
    return m.criterion(logits.reshape(rows * length, classes), y[:, 1:].long().clone().reshape(-1))


def cropped(m, x, y):
    logits = m.head(x)[..., :1000]
    return nn.CrossEntropyLoss(label_smoothing=0.1)(logits.reshape(-1, 1000), y.view(-1))


def loss_of(logits, y):
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1), ignore_index=7)


def in_a_function(m, x, y):
    return loss_of(m.head(x), y)


def or_else_the_logits(m, x, y):
    logits = 15 * torch.tanh(m.head(x).float() / 15)
    if y is not None:
        return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1))
    return logits


def after_an_early_return(m, x, y):
    logits = m.head(x)
    if y is None:
        return logits
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1))


def with_its_logits(m, x, y):
    logits, loss = m.head(x), None
    if y is not None:
        loss = F.cross_entropy(logits.reshape(-1, CLASSES), y.view(-1))
    return logits, loss


def whose_input_then_changes(m, x, y):
    x = x.detach().clone()
    with torch.no_grad():
        other = x.view(-1)
    logits = m.head(x)
    other.data.zero_()
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1))


def with_class_weights(m, x, y):
    weights = m.head.bias.detach().abs()
    return F.cross_entropy(m.head(x).view(-1, CLASSES), y.view(-1), weights)


def with_a_z_loss(m, x, y):
    logits = m.head(x).view(-1, CLASSES)
    return F.cross_entropy(logits, y.view(-1)) + logits.logsumexp(-1).square().mean()


def with_other_rows(m, x, y):
    return F.cross_entropy(m.head(x).view(-1, CLASSES // 13), y.view(-1).repeat(13) % 50)


def of_later_classes(m, x, y):
    return F.cross_entropy(m.head(x)[..., 20:].flatten(0, 1), y.view(-1))


def summed(logits, y, depth):
    return summed(logits, y, depth - 1) if depth else F.cross_entropy(logits, y)


def in_a_recursion(m, x, y):
    return summed(m.head(x).flatten(0, 1), y.view(-1), 2)


CASES = {
    in_a_recursion: None,
    **dict.fromkeys([flattened, capped, shifted, cropped, in_a_function], FUSED),
    **dict.fromkeys([or_else_the_logits, after_an_early_return], FUSED),
    **dict.fromkeys([with_its_logits, whose_input_then_changes], STORED),
    **dict.fromkeys([with_class_weights, with_a_z_loss, with_other_rows, of_later_classes]),
}


def model_of(forward, device="cpu", classes=CLASSES):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.head, model.criterion = nn.Linear(WIDTH, classes), nn.CrossEntropyLoss()
    return model.to(device, torch.bfloat16)


def batch(device="cpu"):
    return 3 * torch.randn(2, 5, WIDTH, device=device), torch.randint(1000, (2, 5), device=device)


def losses_in(gemms):
    return [name for name in (FUSED, STORED) if gemms[name]]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("forward", CASES)
def test_loss_and_gradients(forward, trains, device):
    stock, (x, y) = model_of(forward, device).train(trains), batch(device)

    def run(model):
        output = model(x.to(model.head.weight.dtype), y)
        return output[1] + output[0].square().mean() if isinstance(output, tuple) else output

    gemms = check_against_stock(torchlass.convert(copy.deepcopy(stock)), stock, run)
    assert losses_in(gemms) == ([CASES[forward]] if CASES[forward] else [])


@pytest.mark.parametrize("forward", [or_else_the_logits, after_an_early_return, with_its_logits])
def test_without_labels_it_returns_the_logits(forward, device):
    stock, x = model_of(forward, device), batch(device)[0].bfloat16()
    ours = torchlass.convert(copy.deepcopy(stock))
    with Gemms() as gemms:
        found = ours(x, None)
    torch.testing.assert_close(found, stock(x, None), rtol=0.02, atol=0.02)
    assert gemms.counts == {"plain": 1}


def test_a_hook_on_the_head_sees_real_logits(reference_kernels):
    model, (x, y), seen = torchlass.convert(model_of(or_else_the_logits)), batch(), []
    model.head.register_forward_hook(lambda module, args, output: seen.append(output.shape))
    model(x.bfloat16(), y)
    assert seen == [(2, 5, CLASSES)]


def test_a_weight_that_has_been_padded(reference_kernels):
    stock = model_of(lambda m, x, y: loss_of(m.head(x)[..., :CLASSES].contiguous(), y))
    stock.head.weight, stock.head.bias = nn.Parameter(torch.randn(2 * CLASSES, WIDTH) / 4), None
    ours, (x, y) = torchlass.convert(copy.deepcopy(stock.bfloat16())), batch()
    gemms = check_against_stock(ours, stock, lambda model: model(x.to(model.head.weight.dtype), y))
    assert losses_in(gemms) == [FUSED]


Output = collections.namedtuple("Output", ["loss", "hidden"])


def test_a_named_tuple_keeps_its_type(reference_kernels):
    model = torchlass.convert(model_of(lambda m, x, y: Output(loss_of(m.head(x), y), x)))
    with Gemms() as gemms:
        assert type(model(batch()[0].bfloat16(), batch()[1])) is Output
    assert losses_in(gemms.counts) == [FUSED]


def test_it_can_be_traced(reference_kernels):
    model, (x, y) = torchlass.convert(model_of(with_its_logits)), batch()
    traced = torch.jit.trace(model, (x.bfloat16(), y), check_trace=False)
    inputs = x[:1].bfloat16(), y[:1]
    torch.testing.assert_close(traced(*inputs), model(*inputs), rtol=0.01, atol=0.01)


def test_a_classifier_keeps_torchs_loss(reference_kernels):
    model, (x, y) = torchlass.convert(model_of(flattened, classes=1000)), batch()
    with Gemms() as gemms:
        model(x.bfloat16(), y)
    assert gemms.counts == {"plain": 1}


def test_explain_names_it(reference_kernels):
    rows = [row.outcome for row in torchlass.explain(torchlass.convert(model_of(capped)))]
    assert rows == ["converted", "fused as cross_entropy(head), without its logits"]


class Capped(nn.Module):
    forward = or_else_the_logits

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, CLASSES)


def test_under_autocast_and_after_pickling(device):
    stock, (x, y) = Capped().to(device), batch(device)
    ours = pickle.loads(pickle.dumps(torchlass.convert(copy.deepcopy(stock))))
    with torch.autocast(device, torch.bfloat16), Gemms() as gemms:
        losses = ours(x, y), stock(x, y)
    sum(losses).backward()
    torch.testing.assert_close(*losses, rtol=0.005, atol=0)
    torch.testing.assert_close(ours.head.weight.grad, stock.head.weight.grad, rtol=0.05, atol=0.01)
    assert losses_in(gemms.counts) == [FUSED]


@pytest.mark.parametrize("forward", [shifted, cropped, or_else_the_logits, with_its_logits])
def test_compile_has_no_graph_break(forward, reference_kernels):
    torch.compiler.reset()
    model, (x, y) = torchlass.convert(model_of(forward)), batch()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x.bfloat16(), y), model(x.bfloat16(), y))
