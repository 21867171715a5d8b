"""Code may change in place whatever it could in the stock model, and that costs others no copy."""

import copy
import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchlass
from support.converting import (
    Gated,
    Gemms,
    Mlp,
    assert_as_accurate,
    on,
    output_and_gradients,
    tokens,
)
from support.language_models import VOCABULARY, labelled, language_model, mixture_of_experts

WIDTH = 16
CHECKPOINTING = pytest.mark.parametrize("reentrant", [None, False, True])


def make_norm(name="llama", width=WIDTH):
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    norm = {"llama": LlamaRMSNorm, "gemma": GemmaRMSNorm, "cohere": CohereLayerNorm}[name](width)
    nn.init.normal_(norm.weight, 1, 0.2)
    return norm


def with_lora(model, targets="all-linear"):
    import peft

    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def checkpointed(function, reentrant):
    if reentrant is None:
        return function
    return lambda *args: checkpoint(function, *args, use_reentrant=reentrant)


def check_against_stock(ours, stock, run):
    """The truth is in float64, since in float32 a stock norm does save its input."""
    truth = output_and_gradients(copy.deepcopy(stock).double(), run)
    with Gemms() as gemms:
        found = output_and_gradients(ours, run)
    assert_as_accurate(found, output_and_gradients(stock, run), truth)
    assert gemms.passes
    return gemms.counts


def check(stock, run, device, reentrant=None, shape=(4, 6, WIDTH)):
    """`run` gets the model and a tensor that is no leaf. Its gradient is checked too."""
    stock = nn.ModuleDict({"model": stock})
    stock.input = nn.Parameter(torch.randn(shape))
    ours = copy.deepcopy(stock.to(device, torch.bfloat16))
    torchlass.convert(ours.model)

    def run_whole(whole):
        # The last step saves its input, so that recomputation gets as far as that.
        return checkpointed(lambda x: run(whole.model, x * 1).sin(), reentrant)(whole.input)

    check_against_stock(ours, stock, run_whole)


def add_to(x, update):
    x += update
    return x


class Adding(nn.Module):
    def __init__(self, norm="llama"):
        super().__init__()
        self.norm, self.layer = make_norm(norm), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x += self.layer(self.norm(x))
        return x


class ByMethod(Adding):
    def forward(self, x):
        return x.add_(self.layer(self.norm(x)))


class ThroughAView(Adding):
    def forward(self, x):
        update = self.layer(self.norm(x))
        part = x.view(-1, WIDTH)[:, :8]
        part *= 3
        return x + update


class ByIndex(Adding):
    def forward(self, x):
        y = x + self.layer(self.norm(x))
        x[:, ::2] = 1
        return x + y


class ByHelper(Adding):
    def forward(self, x):
        return add_to(x, self.layer(self.norm(x)))


class ByOwnMethod(Adding):
    def merge(self, x, update):
        return operator.iadd(x, update)

    def forward(self, x):
        return self.merge(x, self.layer(self.norm(x)))


class ByFlag(Adding):
    def forward(self, x):
        h = x * 2
        return self.layer(self.norm(h)) + F.relu(h, inplace=True)


class BySibling(Adding):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        h = x * 2
        return self.layer(self.norm(h)) + self.act(h)


class OfTheNormsResult(Adding):
    def forward(self, x):
        h = self.norm(x)
        h *= 2
        return x + self.layer(h)


class AfterTheBranch(Adding):
    def forward(self, x):
        h = self.layer(x * 2)
        y = x + self.norm(h)
        h -= 1
        return y + h


@CHECKPOINTING
@pytest.mark.parametrize("norm", ["llama", "gemma", "cohere"])
def test_a_block_adds_to_its_input(norm, reentrant, device):
    check(nn.Sequential(Adding(norm), Adding(norm)), nn.Module.__call__, device, reentrant)


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize(
    "block",
    [
        *(ByMethod, ThroughAView, ByIndex, ByHelper, ByOwnMethod, ByFlag, BySibling),
        *(OfTheNormsResult, AfterTheBranch),
    ],
)
def test_other_ways_to_write(block, reentrant, device):
    check(nn.Sequential(make_norm(), block()), nn.Module.__call__, device, reentrant)


class Residual(nn.Module):
    def __init__(self, main):
        super().__init__()
        self.norm, self.main = make_norm(), main

    def forward(self, x):
        return x + self.main(self.norm(x))


def add_result(model, x):
    x += model(x)
    return x


@CHECKPOINTING
@pytest.mark.parametrize(
    "make",
    [
        make_norm,
        lambda: Residual(Gated()),
        lambda: nn.Sequential(Residual(Mlp()), Residual(nn.Linear(WIDTH, WIDTH))),
    ],
    ids=["a norm", "a block", "a stack"],
)
def test_the_caller_writes_to_the_input(make, reentrant, device):
    check(make(), add_result, device, reentrant)


def test_the_caller_steps_a_leaf_before_backward(device):
    def run(model, x):
        output = model(leaf := x.detach().requires_grad_())
        with torch.no_grad():
            leaf += 1
        return output

    check(Residual(Gated()), run, device)


def test_an_input_that_takes_no_gradient(device):
    check(Residual(Gated()), lambda model, x: add_result(model, x.detach()), device)


@pytest.mark.parametrize("targets", [["gate", "up", "down"], ["down"]])
def test_the_input_of_an_mlp_with_float32_adapters(targets, device):
    stock = with_lora(Gated().to(device, torch.bfloat16), targets)
    ours, x = torchlass.convert(copy.deepcopy(stock)), tokens(device=device)
    grads = []
    for model in (ours, stock):
        add_result(model, x.clone()).float().square().sum().backward()
        grads.append([p.grad for p in model.parameters() if p.requires_grad])
    for found, expected in zip(*grads, strict=True):
        assert (found - expected).norm() <= 0.02 * expected.norm()


class ReturningItsStream(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Residual(Gated()), Residual(Gated())

    def forward(self, x):
        middle = self.first(x)
        return {"parts": (middle, self.second(middle))}


@CHECKPOINTING
def test_the_caller_writes_to_a_result(reentrant, device):
    check(ReturningItsStream(), lambda m, x: add_to(*m(x)["parts"]), device, reentrant)


SIZES = dict(num_hidden_layers=2, head_dim=64)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2"])
def test_a_backbones_input_and_hidden_states(name, device):
    def run(model, x):
        x += model.model(inputs_embeds=x).last_hidden_state
        states = model.model(inputs_embeds=x, output_hidden_states=True).hidden_states
        return sum(state.mul_(2) for state in states)

    check(language_model(name, **SIZES), run, device, shape=(2, 6, 32))


class Looping(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *args, **kwargs):
        x = x * 1
        x += self.layer(x, *args, **kwargs)
        return x


@pytest.mark.parametrize("adapters", [False, True])
def test_a_layer_that_is_wrapped_after_convert(adapters, device):
    stock, ids = language_model("llama", device, **SIZES), labelled(device)["input_ids"]
    stock = with_lora(stock).get_base_model() if adapters else stock
    ours = torchlass.convert(copy.deepcopy(stock))
    ours(ids)
    for model in (ours, stock):
        model.model.layers[1] = Looping(model.model.layers[1])
    check_against_stock(ours, stock, lambda model: model(ids).logits)


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("name", ["llama", "gemma2", "cohere"])
def test_the_returned_logits(name, reentrant, device):
    stock, batch = language_model(name, device), labelled(device)

    def run(model):
        def losses():
            output = model(**batch)
            output.logits[..., :5] = 0
            output.logits.div_(3)
            return output.loss + output.logits.float().square().mean()

        return checkpointed(losses, reentrant)()

    assert check_against_stock(torchlass.convert(copy.deepcopy(stock)), stock, run)["stored loss"]


def test_the_inputs_of_experts(device):
    def run(model, x):
        weights = x[:, :2].softmax(-1) * 1
        indices = torch.arange(2, device=device).expand(len(x), 2)
        x += model.model.layers[0].mlp.experts(x, indices, weights)
        weights *= 2
        return model.model.norm(x)

    check(mixture_of_experts("qwen3_moe"), run, device, shape=(12, 32))


def test_an_exported_block(device):
    stock = nn.Sequential(make_norm(), Adding()).to(device, torch.bfloat16)
    x = tokens(device=device)
    program = torch.export.export(torchlass.convert(copy.deepcopy(stock)), (x,))
    check_against_stock(program.module(), stock, on(x))


def test_a_compiled_block(device):
    stock = nn.Sequential(make_norm(), Adding()).to(device, torch.bfloat16)
    ours = torchlass.convert(copy.deepcopy(stock))
    torch.compiler.reset()
    ours[1].compile(fullgraph=True, backend="aot_eager")
    run = on(tokens(device=device))
    truth = output_and_gradients(copy.deepcopy(stock).double(), run)
    assert_as_accurate(output_and_gradients(ours, run), output_and_gradients(stock, run), truth)


class Clones(TorchDispatchMode):
    """Of tensors that are dense already, so that `contiguous` does not count."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten.clone.default and not kwargs.get("memory_format"):
            self.shapes += [args[0].shape] * args[0].is_floating_point()
        return func(*args, **kwargs)


@CHECKPOINTING
@pytest.mark.parametrize(
    ("name", "adapters"),
    [
        *((name, True) for name in ("llama", "gpt2", "phi3")),
        *((name, False) for name in ("llama", "qwen3", "gemma3_text", "olmo2", "bert")),
        *((name, False) for name in ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3")),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_usual_models_copy_only_what_a_caller_hands_in(name, adapters, reentrant, device):
    has_experts = name in ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3")
    model = (mixture_of_experts if has_experts else language_model)(
        name, device, num_hidden_layers=1 if has_experts else 2
    )
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = torchlass.convert(with_lora(model) if adapters else model)
    ids = torch.randint(3, VOCABULARY, (3, 12), device=device)
    with Clones() as clones:
        model(input_ids=ids, labels=ids).loss.backward()
    # Each block's input, in each pass, and the last norm's.
    most = model.config.num_hidden_layers * (1 + (reentrant is not None)) + 1
    assert len([shape for shape in clones.shapes if len(shape) > 2]) <= most


@pytest.mark.parametrize(("name", "adapters"), [("qwen3", False), ("llama", True)])
def test_inductor_is_left_with_no_copy(name, adapters, device):
    from functorch.compile import make_boxed_func
    from torch._inductor.compile_fx import compile_fx

    model = language_model(name, device, attention="sdpa", **SIZES)
    torchlass.convert(with_lora(model) if adapters else model)
    layer, graphs = model.model.layers[1], []

    def keep(graph, inputs, **_):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    layer.compile(fullgraph=True, backend=functools.partial(compile_fx, inner_compile=keep))
    with torch.compiler.config.patch(force_disable_caches=True):
        model(**labelled(device)).loss.backward()
    clones = [n for g in graphs for n in g.graph.nodes if n.target is torch.ops.aten.clone.default]
    assert len(graphs) == 2 and not [node for node in clones if not node.kwargs]
