"""skip_padding: the stock model's results from the real tokens alone, or else the padded path."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import torchlass
from support.accumulating import Additions
from support.converting import check_against_stock, output_and_gradients, small_model
from support.padding import (
    ALL,
    FAMILIES,
    LENGTH,
    REAL,
    BlockTokens,
    no_effect,
    outcome,
    padded,
    pair,
    real_results,
    skipping,
    tokens_in_blocks,
)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", FAMILIES)
def test_results_and_gradients(name, side, device):
    (ours, stock), batch = pair(name, device), padded(side, device)
    check_against_stock(ours, stock, real_results(batch))
    assert tokens_in_blocks(ours, batch) == REAL
    assert outcome(ours) == "fused as blocks that skip padding"


@pytest.mark.parametrize(("name", "outputs", "trains"), [("gpt2", 96, True), ("phi3", 64, False)])
def test_a_packed_layer_that_stays_whole_gets_only_the_real_tokens(name, outputs, trains, device):
    """With few rows or no gradient, Q, K and V are one GEMM. `tokens_in_blocks` forbids that."""
    (ours, _), batch = pair(name, device), padded(device=device)
    with BlockTokens() as seen, torch.set_grad_enabled(trains):
        ours(**batch)
    assert seen.in_layers[outputs] == [*REAL] * 2 and not seen.counts


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_a_backbone_by_itself_gives_zeros_for_padding(name, device):
    (ours, stock), batch = pair(name, device), padded("left", device)
    del batch["labels"]
    real = batch["attention_mask"].bool()
    check_against_stock(ours, stock, lambda model: model.base_model(**batch)[0][real])
    for states in (ours.base_model(**batch)[0], ours.base_model(**batch, return_dict=False)[0]):
        assert states.shape[:2] == real.shape and not states[~real].any()


def test_an_empty_row_and_holes(device):
    (ours, stock), batch = pair(device=device), padded("right", device, (LENGTH, 0, 8))
    batch["attention_mask"][0, 4:6] = 0
    batch["labels"][0, 4:7] = -100
    check_against_stock(ours, stock, real_results(batch))
    assert tokens_in_blocks(ours, batch) == {18}


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bert"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_rows_without_padding(name, is_packed, device):
    """Stock attention separates rows whose positions restart, if it is given no mask."""
    (ours, stock), batch = pair(name, device), padded("right", device, [LENGTH] * 3)
    del batch["attention_mask"]
    if is_packed:
        batch["position_ids"] = (torch.arange(LENGTH, device=device) % 7).expand(3, -1)
    check_against_stock(ours, stock, lambda model: model(**batch).logits)
    assert outcome(ours) == "fused as blocks that skip padding"


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_padded_position_that_counts_is_computed(side, device):
    (ours, stock), batch = pair(device=device), padded(side, device)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    # On the left, the last pad predicts the first token.
    batch["labels"] = ids if side == "right" else ids.masked_fill(mask == 0, -100)
    with pytest.warns(UserWarning, match="a padded position counts in the loss"):
        check_against_stock(ours, stock, lambda model: model(**batch).loss)
    assert "in its latest call a padded position counts" in outcome(ours)
    assert tokens_in_blocks(ours, padded(side, device)) == REAL


@no_effect
@pytest.mark.parametrize(
    ("name", "task", "side", "expected"),
    [
        ("llama", "SequenceClassification", "right", REAL),
        ("llama", "SequenceClassification", "left", REAL),
        ("bert", "SequenceClassification", "right", REAL),
        ("bert", "SequenceClassification", "left", ALL),
        ("bert", "TokenClassification", "left", REAL),
        ("bert", "QuestionAnswering", "right", ALL),
    ],
)
def test_other_tasks_losses(name, task, side, expected, reference_kernels):
    import transformers

    config, batch = pair(name)[1].config, padded(side)
    stock = getattr(transformers, f"AutoModelFor{task}").from_config(config).bfloat16().eval()
    rows, labels = torch.tensor([0, 1, 1]), batch.pop("labels")
    batch |= {
        "SequenceClassification": {"labels": rows},
        "TokenClassification": {"labels": labels.clamp(max=1)},
        "QuestionAnswering": {"start_positions": rows, "end_positions": rows + 1},
    }[task]
    ours = skipping(stock)
    check_against_stock(ours, stock, lambda model: model(**batch).loss)
    assert tokens_in_blocks(ours, batch) == expected
    if batch.pop("labels", None) is rows:
        check_against_stock(ours, stock, lambda model: model(**batch).logits)


@no_effect
@pytest.mark.parametrize("part", ["", "self_attn", "mlp.down_proj"])
def test_a_hook_sees_the_padded_shape(part, reference_kernels):
    (ours, _), batch, shapes = pair(), padded(), []

    def note(module, inputs, output):
        shapes.append((output[0] if isinstance(output, tuple) else output).shape[:2])

    with ours.model.layers[1].get_submodule(part).register_forward_hook(note):
        ours(**batch)
        assert f"in its block 1, {part or 'it'} is hooked" in outcome(ours)
    assert shapes == [(3, LENGTH)] and tokens_in_blocks(ours, batch) == REAL


@no_effect
def test_every_layers_hidden_states(reference_kernels):
    (ours, stock), batch = pair(), padded()

    def states(model):
        return torch.stack(model(**batch, output_hidden_states=True).hidden_states)

    check_against_stock(ours, stock, states)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "bart"])
def test_decoding_goes_on_from_the_cache(name, device):
    (ours, stock), batch = pair(name, device, use_cache=True), padded("left", device)
    ids, mask = batch["input_ids"], batch["attention_mask"]

    def continued(model):
        output = model(ids, attention_mask=mask)
        cache = "cache" if "cache" in output else "past_key_values"
        longer = torch.cat([mask, torch.ones_like(mask[:, :2])], 1)
        return model(ids[:, -2:], attention_mask=longer, **{cache: output[cache]}).logits

    check_against_stock(ours.eval(), stock.eval(), continued)
    assert tokens_in_blocks(ours, batch) == REAL
    options = {"attention_mask": mask, "min_new_tokens": 3, "max_new_tokens": 3}
    assert ours.generate(ids, **options).shape == (3, LENGTH + 3)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("adapts_first", [False, True])
def test_lora_under_checkpointing(reentrant, adapts_first, device):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        return model

    (ours, stock), batch = pair("qwen3", device), padded(device=device)
    stock = adapted(stock)
    ours = skipping(stock) if adapts_first else adapted(ours)
    check_against_stock(ours, stock, real_results(batch))
    assert tokens_in_blocks(ours, batch) == REAL


def test_dropout_repeats_under_checkpointing(device):
    (ours, _), batch = pair("bert", device), padded(device=device)
    for module in ours.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3

    def seeded(model):
        torch.manual_seed(2)
        return real_results(batch)(model)

    expected = output_and_gradients(ours, seeded)
    assert not torch.equal(real_results(batch)(ours), expected["output"])
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(output_and_gradients(ours, seeded), expected)


def nodes_of(tensor):
    nodes, queue = set(), [tensor.grad_fn]
    while queue:
        if (node := queue.pop()) is not None and node not in nodes:
            nodes.add(node)
            queue += [following for following, _ in node.next_functions]
    return [node.name() for node in nodes]


def checkpointing(name="qwen3", device="cpu", **settings):
    models = pair(name, device, **settings)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return models


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "bert"])
def test_a_checkpointed_block_is_one_node(name, device):
    (ours, stock), batch = checkpointing(name, device, use_cache=True), padded(device=device)
    check_against_stock(ours, stock, real_results(batch))
    names = nodes_of(ours(**batch).loss)
    assert sum("Checkpoint" in name for name in names) == 2
    assert not any("Branch" in name for name in names)


def test_such_a_node_serves_every_way_to_a_gradient(reference_kernels):
    (ours, _), batch = checkpointing(), padded()
    weight = ours.model.layers[0].mlp.up_proj.weight
    loss = ours(**batch).loss
    (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert expected.any() and all(parameter.grad is None for parameter in ours.parameters())
    with weight.register_hook(lambda grad: 2 * grad):
        loss.backward(inputs=[weight])
    assert torch.equal(weight.grad, 2 * expected)

    ours.requires_grad_(False).zero_grad()
    weight.requires_grad_()
    ours.disable_input_require_grads()
    ours(**batch).loss.backward()
    assert torch.equal(weight.grad, expected)


@pytest.mark.parametrize("adapts", [False, True])
def test_such_a_node_accumulates_without_a_pass(adapts, device):
    import peft

    (ours, _), batch = checkpointing(device=device), padded(device=device)
    if adapts:
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        ours = peft.get_peft_model(ours, config)
    matrices = [p for n, p in ours.named_parameters() if "mlp" in n and p.requires_grad]
    ours(**batch).loss.backward()
    once = [matrix.grad.clone() for matrix in matrices]
    with Additions() as additions:
        ours(**batch).loss.backward()
    assert not additions.shapes & {matrix.shape for matrix in matrices}
    for matrix, grad in zip(matrices, once, strict=True):
        assert grad.any() and (matrix.grad - 2 * grad).norm() <= 0.02 * grad.norm()


def test_such_a_node_does_not_make_its_output_again(device):
    (ours, _), batch = checkpointing(device=device), padded(device=device)
    states = ours.model(batch["input_ids"], batch["attention_mask"])[0]
    with BlockTokens() as seen:
        states.sum().backward()
    block = ours.model.layers[0]
    assert id(block.self_attn.o_proj.weight) in seen.weights
    assert id(block.mlp.down_proj.weight) not in seen.weights


@pytest.mark.parametrize("lengths", [(LENGTH, 5, 8), (LENGTH,) * 3, (2, 2, 1)])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bert"])
def test_the_loss_multiplies_only_rows_that_may_count(name, lengths, device):
    (ours, stock), batch = pair(name, device, keep_logits=False), padded("right", device, lengths)
    labelled = int((batch["labels"] != -100).sum())
    with BlockTokens() as seen:
        loss = ours(**batch).loss
    (rows,) = seen.in_loss
    assert rows <= labelled + len(lengths)
    if labelled:
        check_against_stock(ours, stock, lambda model: model(**batch).loss)
    else:
        assert loss.isnan() and stock(**batch).loss.isnan()


def test_such_a_node_finds_an_adapter_that_comes_later(reference_kernels):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    ours, batch = peft.get_peft_model(checkpointing()[0], config), padded()
    ours(**batch).loss.backward()
    ours.add_adapter("later", config)
    ours.set_adapter("later")
    ours.zero_grad()
    ours(**batch).loss.backward()
    assert all(p.grad.any() for name, p in ours.named_parameters() if "later" in name)


@no_effect
@pytest.mark.parametrize("part", ["input_layernorm", "self_attn.q_norm", "mlp.up_proj"])
@pytest.mark.parametrize("block", [0, 1])
def test_a_weight_that_is_computed_gets_its_gradient(part, block, reference_kernels):
    (ours, _), batch = checkpointing(), padded()
    module = ours.model.layers[block].get_submodule(part)
    leaf = module._parameters.pop("weight")
    module.weight = leaf * 1
    ours(**batch).loss.backward()
    assert leaf.grad.any()


def test_such_a_node_refuses_parameters_that_were_replaced(reference_kernels):
    (ours, _), batch = checkpointing(), padded()
    loss, layer = ours(**batch).loss, ours.model.layers[0].mlp.up_proj
    layer.weight = nn.Parameter(layer.weight.detach())
    with pytest.raises(RuntimeError, match="replaced between forward and backward"):
        loss.backward()


def test_checkpointing_with_options_stays_torchs(reference_kernels):
    (ours, stock), batch = pair(), padded()
    ours.gradient_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
    check_against_stock(ours, stock, real_results(batch))
    assert tokens_in_blocks(ours, batch) == REAL
    assert not any("Checkpoint" in name for name in nodes_of(ours(**batch).loss))


@no_effect
@pytest.mark.parametrize("counts_pads", [False, True])
def test_a_checkpoint_around_the_backbone(counts_pads, reference_kernels, monkeypatch):
    (ours, stock), batch = checkpointing(), padded()
    batch["labels"] = batch["input_ids"] if counts_pads else batch["labels"]
    inner = ours.model.forward

    def around(**kwargs):
        return torch.utils.checkpoint.checkpoint(inner, use_reentrant=False, **kwargs)

    monkeypatch.setattr(ours.model, "forward", around)
    check_against_stock(ours, stock, lambda model: model(**batch).loss)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "bert"])
def test_autocast_and_a_loss_without_logits(name, checkpoints, device):
    (ours, stock), batch = pair(name, device, torch.float32, False), padded(device=device)
    if checkpoints:
        ours.gradient_checkpointing_enable()
    truth = output_and_gradients(stock, lambda model: model(**batch).loss)
    with torch.autocast(device, torch.bfloat16):
        found = output_and_gradients(ours, lambda model: model(**batch).loss)
        assert tokens_in_blocks(ours, batch) == REAL and ours(**batch).logits is None
        assert outcome(ours).startswith("fused")
    assert outcome(ours).startswith("not fused")
    for key, exact in truth.items():
        assert (found[key] - exact).norm() <= 0.05 * exact.norm() + 1e-3, key


def test_a_quantised_model(device):
    stock = pair(device=device, hidden_size=128, intermediate_size=128)[1]
    stock, batch = torchlass.quantize(stock, "int8"), padded(device=device)
    ours = skipping(stock)
    torch.testing.assert_close(ours(**batch).loss, stock(**batch).loss, rtol=0.01, atol=0)
    assert outcome(ours) == "fused as blocks that skip padding"


class Holder(nn.Module):
    """It has a plan of its own, around the language model."""

    def __init__(self, model):
        super().__init__()
        self.model, self.up, self.down = model, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.down(self.up(x).relu())


def test_copies_keep_the_option_until_it_is_undone(reference_kernels):
    (_, stock), batch = pair("bert"), padded()
    ours = skipping(Holder(stock), keep_logits=False)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert tokens_in_blocks(twin.model, batch) == REAL and twin.model(**batch).logits is None
    assert tokens_in_blocks(torchlass.convert(twin).model, batch) == ALL
    classes = [
        [type(x) for x in model.modules()] for model in (torchlass.revert(ours).model, stock)
    ]
    assert classes[0] == classes[1]


def test_it_steps_aside_under_the_compiler(reference_kernels):
    (ours, stock), batch = pair(num_hidden_layers=1), padded()
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(ours(**batch).logits, stock(**batch).logits, rtol=0, atol=0.06)


def test_the_device_is_waited_for_once(device, monkeypatch):
    (ours, _), batch, waits = pair("gemma3_text", device), padded(device=device), []
    real = torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda self: waits.append(1) or real(self))
    assert tokens_in_blocks(ours, batch) == REAL and len(waits) == 1


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize("lengths", [(LENGTH, 5, 8), (LENGTH,) * 3])
def test_transformers_waits_only_in_the_first_call(name, lengths, device, monkeypatch):
    (ours, stock), batch = pair(name, device, use_cache=False), padded("right", device, lengths)
    ours(**batch)
    check_against_stock(ours, stock, real_results(batch))
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: pytest.fail("it waited"))
    assert tokens_in_blocks(ours, batch) == {sum(lengths)}


def shifted(self, x):
    return self.down_proj(self.up_proj(x + x.roll(1, 1)))


def centred(self, x):
    return self.down_proj(self.up_proj(x - x.mean(1, keepdim=True)))


def scaled_by_length(self, x):
    return self.down_proj(self.up_proj(x)) / x.shape[1]


def regrouped(self, x):
    batch, length, width = x.shape
    return self.down_proj(self.up_proj(x.view(batch, width, length).transpose(1, 2)))


def with_positions(self, x):
    return self.down_proj(self.up_proj(x)) + self.positions


@no_effect
@pytest.mark.parametrize("forward", [shifted, centred, scaled_by_length, regrouped, with_positions])
def test_a_block_that_mixes_tokens_keeps_its_padding(forward, reference_kernels, monkeypatch):
    (_, stock), batch = pair(), padded("left")
    monkeypatch.setattr(type(stock.model.layers[0].mlp), "forward", forward)
    for block in stock.model.layers:
        block.mlp.register_buffer("positions", torch.randn(LENGTH, 32).bfloat16())
    ours = skipping(stock)
    check_against_stock(ours, stock, real_results(batch))
    assert "may mix tokens" in outcome(ours) and tokens_in_blocks(ours, batch) == ALL


@pytest.mark.parametrize(
    ("name", "settings", "why"),
    [
        ("llama", {"attention": "flex_attention"}, 'is neither "sdpa" nor "eager"'),
        ("gemma2", {"attention": "eager"}, "its attention is given softcap"),
        ("bloom", {"attention": "eager"}, "no loop that only calls the blocks"),
    ],
)
def test_it_warns_where_it_can_do_nothing(name, settings, why, reference_kernels):
    with pytest.warns(UserWarning, match=f"skip_padding=True has no effect, as .*{why}"):
        ours, _ = pair(name, **settings)
    assert why in outcome(ours)


def test_bad_options():
    with pytest.raises(ValueError, match="needs fuse=True"):
        torchlass.convert(small_model(), fuse=False, skip_padding=True)
    with pytest.warns(UserWarning, match="there is no transformers text model"):
        torchlass.convert(small_model(), skip_padding=True)


def test_cross_attention_keeps_its_padding(reference_kernels):
    settings = {"is_decoder": True, "add_cross_attention": True}
    (ours, stock), batch = pair("gpt2", **settings), padded()
    memory = torch.randn(3, 5, 32).bfloat16()

    def run(model):
        return model(**batch, encoder_hidden_states=memory.to(model.dtype)).logits

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_against_stock(ours, stock, run)
    assert any("given encoder_hidden_states" in str(each.message) for each in caught)
