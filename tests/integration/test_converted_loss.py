"""The fused loss in converted transformers models."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchlass
from support.converting import Gemms, check_against_stock, output_and_gradients
from support.language_models import VOCABULARY, labelled, language_model, pretrained

FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gemma2": dict(final_logit_softcapping=2.0),
    "cohere": dict(logit_scale=0.3),
    "granite": dict(logits_scaling=4.0),
    "mixtral": dict(num_local_experts=2, output_router_logits=True, router_aux_loss_coef=1.0),
    "opt": dict(ffn_dim=72, word_embed_proj_dim=32, dropout=0.0),
    "bloom": {},
    "bert": {},
    "roberta": {},
    "distilbert": dict(hidden_dim=72),
}
keeping_logits_or_not = pytest.mark.parametrize("keep_logits", [True, False])


def pair(name, device="cpu", keep_logits=True, dtype=torch.bfloat16):
    stock = language_model(name, device, dtype, **FAMILIES[name])
    return torchlass.convert(copy.deepcopy(stock), keep_logits=keep_logits), stock


def losses_run(model, **batch):
    with Gemms() as gemms:
        output = model(**batch)
    return output, [name for name in gemms.counts if name.endswith("loss")]


def route(keep_logits):
    return ["stored loss" if keep_logits else "fused loss"]


@keeping_logits_or_not
@pytest.mark.parametrize("name", FAMILIES)
def test_loss_logits_and_gradients(name, keep_logits, device):
    (ours, stock), batch = pair(name, device, keep_logits), labelled(device)
    check_against_stock(ours, stock, lambda model: model(**batch).loss)

    output, ran = losses_run(ours, **batch)
    assert ran == route(keep_logits) and type(output) is type(stock(**batch))
    unlabelled = ours(input_ids=batch["input_ids"]).logits
    if keep_logits:
        assert torch.equal(output.logits, unlabelled) and output.logits.is_contiguous()
    else:
        assert output.logits is None and "logits" not in output
    evaluated, ran = losses_run(ours.eval(), **batch)
    assert torch.equal(evaluated.logits, unlabelled) and ran == ["stored loss"]


def test_the_loss_depends_on_the_logits_that_a_program_sees(device):
    (ours, stock), batch = pair("gemma2", device), labelled(device)

    def with_a_second_loss(model):
        output = model(**batch)
        (saliency,) = torch.autograd.grad(output.loss, output.logits, create_graph=True)
        return output.loss + output.logits.float().square().mean() + 30 * saliency.float().norm()

    check_against_stock(ours, stock, with_a_second_loss)


@keeping_logits_or_not
def test_the_logits_get_no_float32_copy(keep_logits, device):
    (ours, _), batch, dtypes = pair("llama", device, keep_logits), labelled(device), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
                dtypes.append(result.dtype)
            return result

    with Watch():
        ours(**batch).loss.backward()
    assert set(dtypes) <= {torch.bfloat16} and (dtypes or not keep_logits)


@keeping_logits_or_not
@pytest.mark.parametrize(
    "argument", ["num_items_in_batch", "shift_labels", "ignore_index", "logits_to_keep"]
)
def test_transformers_loss_arguments(argument, keep_logits, device):
    (ours, stock), batch = pair("llama", device, keep_logits), labelled(device)
    batch |= {
        "num_items_in_batch": dict(num_items_in_batch=torch.tensor(7)),
        "shift_labels": dict(shift_labels=batch["labels"].flip(1)),
        "ignore_index": dict(ignore_index=5, labels=batch["labels"].clamp(min=5)),
        "logits_to_keep": dict(logits_to_keep=4, labels=batch["labels"][:, -4:]),
    }[argument]
    gemms = check_against_stock(ours, stock, lambda model: model(**batch).loss)
    assert gemms[route(keep_logits)[0]] == 1


@keeping_logits_or_not
@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_a_tuple_keeps_its_places(name, keep_logits, reference_kernels):
    (ours, stock), batch = pair(name, keep_logits=keep_logits), labelled()
    output, expected = (model(**batch, return_dict=False) for model in (ours, stock))
    assert len(output) == len(expected) and (output[1] is not None) == keep_logits
    torch.testing.assert_close(output[0], expected[0], rtol=0.01, atol=0)


@keeping_logits_or_not
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_autocast(name, keep_logits, device):
    (ours, stock), batch = pair(name, device, keep_logits, torch.float32), labelled(device)

    def run(model):
        with torch.autocast(device, torch.bfloat16):
            return model(**batch).loss

    with Gemms() as gemms:
        actual = output_and_gradients(ours, run)
    assert gemms.counts[route(keep_logits)[0]] == 1
    for key, expected in output_and_gradients(stock, run).items():
        assert actual[key].dtype == torch.float32
        assert (actual[key] - expected).norm() <= 0.05 * expected.norm() + 1e-3, key


def own_loss(logits, labels, *_, **__):
    assert type(logits) is torch.Tensor
    return logits.float().square().mean()


def add_lora_to_the_head(model, monkeypatch):
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"]), model)


CHANGES = {
    "hooked head": lambda model, _: model.lm_head.register_forward_hook(lambda *call: 2 * call[2]),
    "adapter on the head": add_lora_to_the_head,
    "own loss": lambda model, _: setattr(model, "loss_function", own_loss),
    "patched helper": lambda _, patch: patch.setattr(
        "transformers.loss.loss_utils.fixed_cross_entropy", own_loss
    ),
    "patched cross_entropy": lambda _, patch: patch.setattr(F, "cross_entropy", own_loss),
}


@pytest.mark.filterwarnings("ignore:torchlass. keep_logits=False has no effect")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_models_own_code_runs_when_it_may_differ(change, when, reference_kernels, monkeypatch):
    model, batch = language_model("llama"), labelled()
    steps = [
        lambda: change(model, monkeypatch),
        lambda: torchlass.convert(model, keep_logits=False),
    ]
    for step in steps if when == "before" else reversed(steps):
        step()
    output, ran = losses_run(model, **batch)
    expected = torchlass.revert(model)(**batch)
    assert not ran
    torch.testing.assert_close(output.loss, expected.loss, rtol=0.02, atol=0)
    torch.testing.assert_close(output.logits, expected.logits, rtol=0.05, atol=0.1)


def test_a_hook_on_the_way_to_the_head_sees_a_tensor(reference_kernels):
    (ours, _), seen = pair("bert", keep_logits=False), []
    with ours.cls.register_forward_hook(lambda *call: seen.append(type(call[2]))):
        assert not losses_run(ours, **labelled())[1]
    assert seen == [torch.Tensor] and losses_run(ours, **labelled())[1] == ["fused loss"]


def own_models():
    import transformers
    from transformers.modeling_outputs import CausalLMOutput

    class Packing(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            scores = self.lm_head(self.model(input_ids)[0])
            loss = nn.functional.cross_entropy(scores.view(-1, scores.size(-1)), labels.flatten())
            return loss_and(loss, scores)

    class Remembering(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            self.last = self.lm_head(self.model(input_ids)[0])
            return CausalLMOutput(loss=self.loss_function(self.last, labels, VOCABULARY))

    class InPlace(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(self.model(input_ids)[0])
            logits *= 2
            return CausalLMOutput(loss=self.loss_function(logits, labels, VOCABULARY))

    class Regularised(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(self.model(input_ids)[0])
            loss = self.loss_function(logits, labels, VOCABULARY)
            return CausalLMOutput(loss=loss + logits.logsumexp(-1).square().mean())

    class Delegating(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            return super().forward(input_ids, labels=labels)

    return locals()


def loss_and(loss, logits):
    return {"loss": loss, "logits": logits}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Packing", 'by `return {"loss": loss, "logits": logits}`'),
        ("Remembering", "by `self.last = "),
        ("InPlace", "by `logits *= 2`"),
        ("Regularised", "logits.logsumexp(-1)"),
        ("Delegating", "has `return super().forward("),
    ],
)
def test_a_forward_that_cannot_be_vouched_for(name, reason, reference_kernels):
    model = own_models()[name](language_model("llama").config).bfloat16()
    with pytest.warns(UserWarning, match="keep_logits=False has no effect") as caught:
        torchlass.convert(model, keep_logits=False)
    assert reason in str(caught[0].message)
    assert not losses_run(model, **labelled())[1]


@keeping_logits_or_not
def test_a_scale_that_is_learned(keep_logits, reference_kernels):
    stock, batch = language_model("cohere"), labelled()
    stock.logit_scale = nn.Parameter(torch.tensor(0.3, dtype=torch.bfloat16))
    ours = torchlass.convert(copy.deepcopy(stock), keep_logits=keep_logits)
    check_against_stock(ours, stock, lambda model: model(**batch).loss)
    assert ours.logit_scale.grad


def test_keep_logits_says_when_it_can_do_nothing():
    with pytest.raises(ValueError, match="needs fuse=True"):
        torchlass.convert(nn.Linear(2, 2), fuse=False, keep_logits=False)
    with pytest.warns(UserWarning, match="there is no transformers language model"):
        torchlass.convert(nn.Linear(2, 2), keep_logits=False)


@keeping_logits_or_not
@pytest.mark.parametrize("name", ["gpt2", "roberta"])
def test_copies_keep_the_option_and_revert_drops_it(name, keep_logits, reference_kernels, tmp_path):
    (ours, stock), batch = pair(name, keep_logits=keep_logits), labelled()
    stored = pickle.dumps(ours)
    assert b"torchlass._" not in stored
    for twin in (copy.deepcopy(ours), pickle.loads(stored)):
        output, ran = losses_run(twin, **batch)
        assert ran == route(keep_logits) and torch.equal(output.loss, ours(**batch).loss)
        assert type(torchlass.revert(twin)) is type(stock)

    ours.save_pretrained(tmp_path)
    loaded = type(ours).from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(stock).__name__]
    assert not losses_run(loaded, **batch)[1]
    assert losses_run(torchlass.convert(ours), **batch)[1] == ["stored loss"]


def test_a_hook_that_comes_before_recomputation_changes_nothing(reference_kernels):
    (ours, _), batch = pair("llama", keep_logits=False), labelled()
    expected = output_and_gradients(ours, lambda model: model(**batch).loss)

    def checkpointed(model):
        loss = checkpoint(lambda: model(**batch).loss, use_reentrant=False)
        model.lm_head.register_forward_hook(lambda *_: None)
        return loss

    torch.testing.assert_close(output_and_gradients(ours, checkpointed), expected, rtol=0, atol=0)


@keeping_logits_or_not
@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_compile_captures_the_loss_in_one_graph(name, keep_logits, reference_kernels):
    (ours, _), batch = pair(name, keep_logits=keep_logits), labelled()
    expected = output_and_gradients(ours, lambda model: model(**batch).loss)
    torch.compiler.reset()
    ours.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    actual = output_and_gradients(ours, lambda model: model(**batch).loss)
    for key, eager in expected.items():
        assert (actual[key] - eager).norm() <= 0.02 * eager.norm() + 1e-3, key
    assert (ours(**batch).logits is not None) == keep_logits


def loss_curve(model, rows, folder, **settings):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        use_cpu=model.device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return torch.tensor(
        [row["loss"] for row in trainer.state.log_history if "loss" in row]
    ), trainer


@keeping_logits_or_not
def test_the_trainer_with_lora_accumulation_and_evaluation(keep_logits, device, tmp_path):
    import peft

    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < i, -100)}
        for i, ids in enumerate(torch.randint(3, 9, (6, 12)))
    ]
    outcomes = []
    for model in pair("llama", device, keep_logits, torch.float32):
        torch.manual_seed(1)
        model = peft.get_peft_model(
            model, peft.LoraConfig("CAUSAL_LM", target_modules="all-linear")
        )
        settings = dict(max_steps=8, learning_rate=0.01, gradient_accumulation_steps=3, bf16=True)
        with Gemms() as gemms:
            curve, trainer = loss_curve(model, rows, tmp_path, **settings)
        outcomes.append((curve, trainer.predict(rows).predictions, gemms.counts))
    (ours, predictions, counts), (stock, expected, _) = outcomes
    assert counts[route(keep_logits)[0]] == 24 and predictions.shape == expected.shape
    assert stock[-2:].mean() < stock[:2].mean() - 0.1
    torch.testing.assert_close(ours, stock, rtol=0.02, atol=0)


def test_a_long_full_fine_tune_with_checkpointing_follows_the_stock_curve(device, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 30, (24, 12))]
    stock = language_model("qwen3", device, torch.float32, "sdpa", num_hidden_layers=2)
    settings = dict(max_steps=60, learning_rate=0.002, gradient_checkpointing=True, bf16=True)
    ours = torchlass.convert(copy.deepcopy(stock))
    expected, _ = loss_curve(stock, rows, tmp_path, **settings)
    with Gemms() as gemms:
        actual, _ = loss_curve(ours, rows, tmp_path, **settings)
    assert gemms.counts["linears"] == 60 * 2 * 2 and expected[-5:].sum() < 0.8 * expected[:5].sum()
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)


def test_a_fine_tune_of_distilgpt2_follows_the_stock_curve(reference_kernels, tmp_path):
    stock, ids = pretrained(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    rows = [{"input_ids": part, "labels": part} for part in ids[0, :24].view(2, 12)]
    ours = torchlass.convert(copy.deepcopy(stock), keep_logits=False)
    settings = dict(max_steps=6, learning_rate=1e-4)
    expected, _ = loss_curve(stock, rows, tmp_path, **settings)
    with Gemms() as gemms:
        actual, _ = loss_curve(ours, rows, tmp_path, bf16=True, **settings)
    assert gemms.counts["fused loss"] == 6 and expected[-2:].sum() < 0.7 * expected[:2].sum()
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0)
