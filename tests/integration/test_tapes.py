"""Blocks that run from a tape give the same bits as blocks that run in Python."""

import contextlib
import copy
import itertools

import pytest
import torch

import torchlass
from support.converting import assert_as_accurate, output_and_gradients
from support.language_models import language_model
from support.padding import padded
from torchlass._convert.padding import blocks, listing, tapes
from torchlass._runtime.native import binding

LAYERS = 6
SETTINGS = {
    "gemma3_text": {
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2),
    }
}


def stock_model(name="qwen3", device="cpu", dtype=torch.bfloat16, **settings):
    settings |= {"attention": "sdpa", "num_hidden_layers": LAYERS, "use_cache": False}
    return language_model(name, device, dtype, **SETTINGS.get(name, {}), **settings)


def skipping(model, checkpoints=False, lora=None):
    import peft

    model = torchlass.convert(copy.deepcopy(model), skip_padding=True)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora is not None:
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **lora)
        model = peft.get_peft_model(model, config)
    return model


@pytest.fixture
def replays(monkeypatch):
    """It has an item for each replay."""
    found, replay = [], tapes.Tapes.replay

    def counted(self, inputs):
        results = replay(self, inputs)
        found.extend([1] if results else [])
        return results

    monkeypatch.setattr(tapes.Tapes, "replay", counted)
    return found


@pytest.fixture(autouse=True)
def repeatable_attention(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def accumulated(model, device="cpu", context=contextlib.nullcontext):
    """The second batch adds to gradients that exist."""
    losses = []
    for side in ("right", "left"):
        with context():
            losses.append(model(**padded(side, device)).loss)
        losses[-1].backward()
    return losses


def check_against_python(model, run, replays):
    """Returns how many times a tape ran."""
    found = []
    for fewest in (blocks._FEWEST_ALIKE, LAYERS + 1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(blocks, "_FEWEST_ALIKE", fewest)
            torch.manual_seed(3)
            model.zero_grad()
            results = run(model)
        found.append((results, {name: p.grad for name, p in model.named_parameters()}))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    return len(replays)


def check_against_stock(ours, stock, run):
    """With no dispatch mode, which would keep every block in Python."""
    models = ours, stock, copy.deepcopy(stock).float()
    assert_as_accurate(*(output_and_gradients(model, run) for model in models))


def expected_replays(checkpoints, kinds=1):
    """In each of two batches, a kind's first block records forward and its last backward."""
    return 2 * (2 * LAYERS - kinds * (2 if checkpoints else 3))


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("lora", [None, {}, {"lora_dropout": 0.2}])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "phi3", "gemma3_text", "gpt2", "bert"])
def test_training(name, lora, checkpoints, device, replays):
    model = skipping(stock_model(name, device), checkpoints, lora)
    model.enable_input_require_grads()
    count = check_against_python(model, lambda model: accumulated(model, device), replays)
    assert count == expected_replays(checkpoints, 1 + (name in SETTINGS))


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("name", ["qwen3", "gpt2", "bert"])
def test_autocast(name, lora, checkpoints, device, replays):
    model = skipping(stock_model(name, device, torch.float32), checkpoints, lora)
    model.enable_input_require_grads()

    def run(model):
        return accumulated(model, device, lambda: torch.autocast(device, torch.bfloat16))

    assert check_against_python(model, run, replays) == expected_replays(checkpoints)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_adapters_on_quantised_weights(kind, checkpoints, device, replays):
    stock = stock_model(device=device, hidden_size=128, intermediate_size=128, head_dim=32)
    model = skipping(torchlass.quantize(stock, kind), checkpoints, {})
    assert check_against_python(model, lambda model: accumulated(model, device), replays)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_against_the_stock_model(checkpoints, device, replays):
    stock, batch = stock_model(device=device), padded(device=device)
    check_against_stock(skipping(stock, checkpoints), stock, lambda model: model(**batch).loss)
    assert replays


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode, device, replays):
    model, batch = skipping(stock_model(device=device)).eval(), padded(device=device)
    assert check_against_python(model, mode()(lambda x: x(**batch).logits), replays) == LAYERS - 1


def test_dropout_in_the_blocks(device, replays):
    model = skipping(stock_model("bert", device), checkpoints=True)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.3
    count = check_against_python(model, lambda model: accumulated(model, device), replays)
    assert count == expected_replays(True)


def rescale_attention(block):
    block.self_attn.scaling *= 3


def rescale_an_adapter(block):
    block.mlp.up_proj.scaling["default"] = 5.0


def drop_more(block):
    block.self_attn.v_proj.lora_dropout["default"].p = 0.6


def change_epsilon(block):
    block.input_layernorm.variance_epsilon = 0.5


def freeze_an_adapter(block):
    block.self_attn.q_proj.lora_B.requires_grad_(False)


def train_a_weight(block):
    block.mlp.down_proj.base_layer.requires_grad_()


def transpose_a_weight(block):
    weight = block.mlp.gate_proj.base_layer.weight
    weight.data = weight.t().contiguous().t()


def tie_adapters(block):
    attention = block.self_attn
    attention.k_proj.lora_A["default"].weight = attention.v_proj.lora_A["default"].weight


def hook_a_gradient(block):
    block.mlp.up_proj.lora_A["default"].weight.register_hook(lambda grad: 2 * grad)


def widen_a_gradient(block):
    block.input_layernorm.requires_grad_().weight.grad_dtype = torch.float32


CHANGES = [
    *(rescale_attention, rescale_an_adapter, drop_more, change_epsilon, freeze_an_adapter),
    *(train_a_weight, transpose_a_weight, tie_adapters, hook_a_gradient, widen_a_gradient),
]


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_block_that_differs_from_the_others(change, checkpoints, reference_kernels, replays):
    model = skipping(stock_model(), checkpoints, {"lora_dropout": 0.1})
    change(model.base_model.model.model.layers[3])
    assert check_against_python(model, accumulated, replays)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_weights_and_gradients_in_flat_buffers(checkpoints, reference_kernels, replays):
    model = skipping(stock_model(), checkpoints)
    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat, model.parameters())

    def run(model):
        grads = torch.zeros_like(flat).split([p.numel() for p in model.parameters()])
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad.view_as(parameter)
        return accumulated(model)

    assert check_against_python(model, run, replays) == expected_replays(checkpoints)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_one_block_many_times(checkpoints, reference_kernels, replays):
    stock, batch = stock_model(), padded()
    stock.model.layers = torch.nn.ModuleList([stock.model.layers[0]] * LAYERS)
    check_against_stock(skipping(stock, checkpoints), stock, lambda model: model(**batch).loss)
    assert replays


@pytest.mark.parametrize("checkpoints", [False, True])
def test_every_way_to_a_gradient(checkpoints, reference_kernels, replays):
    def run(model):
        loss, parameters = model(**padded()).loss, [*model.parameters()]
        grads = torch.autograd.grad(loss, parameters, retain_graph=True)
        assert all(parameter.grad is None for parameter in parameters)
        loss.backward(retain_graph=True)
        loss.backward(inputs=parameters[5:30])
        return grads

    assert check_against_python(skipping(stock_model(), checkpoints), run, replays)


def test_a_second_derivative(reference_kernels, replays):
    stock, batch = stock_model("llama"), padded()

    def penalty(model):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            weight = model.model.layers[2].mlp.up_proj.weight
            (grad,) = torch.autograd.grad(model(**batch).loss, weight, create_graph=True)
        return grad.float().square().sum()

    check_against_stock(skipping(stock), stock, penalty)


def test_a_replay_counts_as_a_write_to_a_gradient(reference_kernels):
    model = skipping(stock_model())
    accumulated(model)
    grad = model.model.layers[2].mlp.up_proj.weight.grad
    before = grad._version
    accumulated(model)
    assert grad._version > before


def test_a_weight_may_not_change_before_backward(reference_kernels):
    model = skipping(stock_model())
    loss = model(**padded()).loss
    model.model.layers[2].mlp.up_proj.weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_has_the_weights_that_forward_had(reference_kernels, replays):
    def run(model):
        others = {name: (2 * p).detach().requires_grad_() for name, p in model.named_parameters()}
        torch.func.functional_call(
            model, others, kwargs=padded(), tie_weights=False
        ).loss.backward()
        return [other.grad for other in others.values()]

    assert check_against_python(skipping(stock_model()), run, replays)


@pytest.mark.parametrize(
    "watcher", [torchlass.record, torch.autograd.graph.save_on_cpu, lambda: torch.device("cpu")]
)
def test_what_watches_python_sees_every_block(watcher, reference_kernels, replays):
    model = skipping(stock_model())
    with watcher():
        accumulated(model)
    assert not replays


def test_a_tape_follows_views_and_writes(built):
    def function(x, y):
        hidden = torch.cat([x[1:].t(), y.t() * 2], 1).exp_()
        return [hidden[:, ::2].sum(0), None, y.add_(1)[0]]

    first, second = ([*torch.randn(2, 5, 3)] for _ in range(2))
    _, tape = binding.record_tape(lambda: function(*first), first, False)
    expected = function(*(tensor.clone() for tensor in second))
    torch.testing.assert_close(tape.replay(second), expected, rtol=0, atol=0)
    assert torch.equal(second[1][0], expected[2])


STRANGER = torch.ones(4, 8)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: x + STRANGER, "a tensor was not given"),
        (lambda x: x * x.sum().item(), "the host reads a value"),
        (lambda x: x.nonzero(), "a shape depends on values"),
        (lambda x: binding.target_products(x, x, x[:, 0].long() * 0), "a launch is in no operator"),
    ],
)
def test_what_a_tape_cannot_repeat_spoils_it(function, why, built):
    x = torch.ones(4, 8)
    (result,), tape = binding.record_tape(lambda: [function(x)], [x], False)
    assert tape.startswith(why) and torch.equal(result, function(x))


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("spoilt", [0, 1, 2])
def test_training_goes_on_after_a_spoilt_recording(
    spoilt, checkpoints, reference_kernels, replays, monkeypatch
):
    real, calls = binding.record_tape, itertools.count()

    def record(*arguments):
        results, tape = real(*arguments)
        return results, "spoilt" if next(calls) == spoilt else tape

    monkeypatch.setattr(binding, "record_tape", record)
    monkeypatch.setattr(listing, "_listers", {})
    count = check_against_python(skipping(stock_model(), checkpoints), accumulated, replays)
    assert count < expected_replays(checkpoints)
