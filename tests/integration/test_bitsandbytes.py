"""The 4-bit layers of bitsandbytes in a converted model, against the library's own code."""

import contextlib
import copy
import gc
import pickle
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlass
from support.cards import kernels_in, on_other_gpus
from support.checking import assert_rounded_once
from support.converting import (
    HIDDEN,
    WIDTH,
    Gated,
    Gemms,
    assert_as_accurate,
    forward_gemms,
    output_and_gradients,
    tokens,
)
from support.generating import (
    REPLAYED,
    assert_as_stock,
    generate,
    outcome,
    prompts,
    replay_on_the_host,
)
from support.language_models import language_model, logits_on
from support.padding import padded
from torchlass._convert.padding import blocks, tapes
from torchlass._hub.bitsandbytes import _weight_of
from torchlass._weights.codebook import CodebookWeight
from torchlass._weights.few_rows import FEW_BITS

bnb = pytest.importorskip("bitsandbytes")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LAYERS_IN_BLOCK = 7


def as_on_a_gpu(model):
    """In evaluation on some CPUs, the library would repack its weights and round their scales."""
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


def layer_on(device, inputs=WIDTH, outputs=HIDDEN, block=64, kind=bnb.nn.Linear4bit, **options):
    layer = kind(inputs, outputs, **{"compute_dtype": BF16} | options)
    layer.weight.blocksize = block
    return as_on_a_gpu(layer.to(BF16).to(device))


def mlp_on(device, **options):
    mlp = Gated()
    mlp.gate, mlp.up = (layer_on(device, **options) for _ in range(2))
    mlp.down = layer_on(device, HIDDEN, WIDTH, **options)
    return mlp


def load(folder, device, **options):
    import transformers

    factory = transformers.AutoModelForCausalLM
    return as_on_a_gpu(factory.from_pretrained(folder, dtype=BF16, device_map=device, **options))


@pytest.fixture
def loaded(device, tmp_path):
    """Loads a tiny model in NF4, as the usual recipe does."""
    import transformers

    def model(name="llama", depth=1, storage=torch.uint8, **sizes):
        language_model(name, num_hidden_layers=depth, **sizes).save_pretrained(tmp_path / name)
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=BF16,
            bnb_4bit_quant_storage=storage,
        )
        found = load(tmp_path / name, device, quantization_config=config)
        for module in found.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return found.train()

    return model


@pytest.fixture
def decoded(monkeypatch):
    """It has a weak reference to the memory of each weight that Python decodes."""
    found, decode = [], CodebookWeight.decoded

    def noting(*arguments):
        weight = decode(*arguments)
        found.append(weakref.ref(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(CodebookWeight, "decoded", noting)
    return found


def adapted(model, prepares=False, **options):
    import peft

    if prepares:
        model = peft.prepare_model_for_kbit_training(model)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def widened(model):
    """A copy with the same codes and scales, which computes in float32."""
    wide = copy.deepcopy(model)
    for parameter in wide.parameters():
        if isinstance(parameter, bnb.nn.Params4bit):
            parameter.quant_state.dtype = FP32
        else:
            parameter.data = parameter.data.float()
    for module in wide.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.compute_dtype = FP32
    return wide


def check(ours, stock, run, context=contextlib.nullcontext):
    def in_context(model):
        with context():
            return run(model)

    truth = output_and_gradients(widened(stock), run)
    found, expected = (output_and_gradients(model, in_context) for model in (ours, stock))
    # The library changes the dtype of the bias itself, where ours multiplies by a copy.
    expected |= {name: expected[name].to(x.dtype) for name, x in found.items() if "bias" in name}
    assert_as_accurate(found, expected, truth)


def with_input_gradient(x):
    """The output, and then the gradient of its sum of squares."""

    def run(model):
        is_wide = any(p.dtype is FP32 for p in model.parameters())
        input = (x.float() if is_wide else x.clone()).requires_grad_()
        output = model(input)
        (grad,) = torch.autograd.grad(output.square().sum(), input, retain_graph=True)
        assert output.dtype is grad.dtype is input.dtype
        return torch.cat([output.flatten(), grad.flatten()])

    return run


def converted(model, **options):
    return torchlass.convert(copy.deepcopy(model), **options)


def explained(model):
    return "\n".join(row.outcome for row in torchlass.explain(model))


@pytest.mark.parametrize("storage", [torch.uint8, BF16, FP32])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("table", ["nf4", "fp4"])
@pytest.mark.parametrize(("inputs", "block"), [(192, 64), (72, 64), (192, 128)])
def test_the_bits_are_the_librarys(inputs, block, table, is_nested, storage, device):
    options = {"quant_type": table, "compress_statistics": is_nested, "quant_storage": storage}
    layer = torchlass.convert(layer_on(device, inputs, 200, block, bias=False, **options))
    expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    weight, widths = _weight_of(layer), [64, 3, 33, 100]
    assert weight.values.data_ptr() == layer.weight.data_ptr()
    for part, rows in zip(weight.split(widths), expected.split(widths), strict=True):
        assert torch.equal(part.decoded(BF16), rows)
    with Gemms() as gemms:
        assert torch.equal(layer(torch.eye(inputs, dtype=BF16, device=device)), expected.t())
    assert gemms.counts == {"plain": 1}


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("table", "is_nested"), [("nf4", True), ("fp4", True), ("nf4", False)])
@pytest.mark.parametrize(("inputs", "block"), [(96, 64), (2080, 128)])
def test_a_few_rows_meet_the_same_bits(inputs, block, table, is_nested, dtype, device):
    """Rows of the identity pick single values. On a GPU, a block has several units."""
    options = {"quant_type": table, "compress_statistics": is_nested, "compute_dtype": dtype}
    outputs = 42 if device == "cpu" else 9002
    layer = torchlass.convert(layer_on(device, inputs, outputs, block, bias=False, **options))
    layer.weight.quant_state.dtype = dtype
    expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert torch.equal(_weight_of(layer).decoded(dtype), expected)
    for columns in torch.randperm(inputs)[:57].split(8):
        with Gemms() as gemms:
            found = layer(torch.eye(inputs, dtype=dtype, device=device)[columns])
        assert torch.equal(found, expected.t()[columns])
        assert gemms.counts == {"codebook_few_rows": 1}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"rows": HIDDEN + 8}, "too few codes"),
        ({"block": 32}, "the scales must have"),
        ({"block": 48}, "no kernel"),
        ({"scale_table": None}, "table must have 256"),
    ],
)
def test_the_decoder_checks_what_it_will_read(fault, words, device):
    with pytest.raises(RuntimeError, match=words):
        _weight_of(layer_on(device))._replace(**fault).decoded(BF16)


def test_an_offset_that_was_loaded_in_the_models_dtype(device):
    layer = torchlass.convert(layer_on(device))
    state = layer.weight.quant_state
    state.offset = state.offset.to(BF16)
    assert forward_gemms(layer, tokens(device=device)) == {"plain": 1}
    expected = bnb.functional.dequantize_4bit(layer.weight.data, state)
    assert torch.equal(_weight_of(layer).decoded(BF16), expected)


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("compute_dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("make", [layer_on, mlp_on])
def test_dtypes(make, dtype, compute_dtype, autocasts, float32_on_the_reference_too, device):
    stock = make(device, compute_dtype=compute_dtype).to(dtype)
    ours, x = converted(stock), tokens(device=device, dtype=dtype)

    def context():
        return torch.autocast(device, BF16, autocasts)

    with context():
        assert ours(x).dtype is dtype
        counts = forward_gemms(ours, x)
    is_fused = make is mlp_on and (autocasts or dtype is compute_dtype)
    assert counts == ({"gated": 1, "plain": 1} if is_fused else {"plain": 1 + 2 * (make is mlp_on)})

    results = []
    for model in (ours, stock, wide := widened(stock)):
        input = (x.float() if model is wide else x.clone()).requires_grad_()
        with contextlib.nullcontext() if model is wide else context():
            output = model(input)
        output.float().square().sum().backward()
        biases = [p.grad.float() for p in model.parameters() if p.grad is not None]
        results.append({"output": output, "input": input.grad, "biases": torch.cat(biases)})
    assert_as_accurate(*results)


def test_a_float32_compute_dtype_is_kept(float32_on_the_reference_too, device):
    layer = torchlass.convert(layer_on(device, compute_dtype=FP32, bias=False))
    wide, x = widened(torchlass.revert(copy.deepcopy(layer))), tokens(device=device)
    assert (layer(x) == wide(x.float()).bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("kind", [bnb.nn.LinearNF4, bnb.nn.LinearFP4])
def test_the_librarys_own_subclasses(kind, device):
    mlp = torchlass.convert(mlp_on(device, kind=kind))
    assert forward_gemms(mlp, tokens(device=device)) == {"gated": 1, "plain": 1}
    assert type(torchlass.revert(mlp).up) is kind


@pytest.mark.parametrize("name", ["llama", "qwen2", "phi3", "gpt2"])
def test_blocks_with_adapters(name, loaded, device):
    stock = adapted(loaded(name))
    ours, run = converted(stock), logits_on(device)
    assert "not fused" not in explained(ours) and "skipped" not in explained(ours)
    assert "nf4 with blocks of 64 and quantised scales" in explained(ours)
    with Gemms() as gemms:
        run(ours)
    assert gemms.counts["adapted_linears"] == 1 and not gemms.counts["torch"]
    check(ours, stock, run)


@pytest.mark.parametrize("storage", [BF16, FP32])
def test_a_weight_that_is_stored_as_floats(storage, loaded, device):
    stock = loaded(storage=storage)
    ours = converted(stock, skip_padding=True)
    assert "not fused" not in explained(ours)
    check(ours, stock, logits_on(device))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_usual_recipe_fuses_under_autocast(dropout, loaded, device):
    import peft

    ours = adapted(torchlass.convert(loaded("qwen2")), True, lora_dropout=dropout)
    stock = torchlass.revert(copy.deepcopy(ours))
    assert type(ours.get_base_model().model.layers[0].mlp.up_proj) is peft.tuners.lora.Linear4bit
    run = logits_on(device)
    with torch.autocast(device, BF16), Gemms() as gemms:
        assert dropout or "not fused" not in explained(ours)
        run(ours)
    assert gemms.counts["adapted_linears"] and gemms.passes == {"normalize": 3, "rotate": 1}
    assert not gemms.counts["torch"]
    # The masks would differ.
    for module in (*ours.modules(), *stock.modules()):
        if isinstance(module, nn.Dropout):
            module.p = 1e-9
    check(ours, stock, run, lambda: torch.autocast(device, BF16))


def test_the_example_in_the_docs(device, tmp_path, capsys):
    import peft
    import transformers

    language_model("llama").save_pretrained(tmp_path)
    text = (Path(__file__).parents[2] / "docs" / "finetuning.md").read_text("utf-8")
    # The page's first example defines these.
    names = {"torch": torch, "torchlass": torchlass, "name": tmp_path}
    names |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    names |= {"LoraConfig": peft.LoraConfig}
    exec(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)[1], names)
    printed = capsys.readouterr().out
    assert "fused as blocks that skip padding" in printed and "not fused" not in printed


def test_without_autocast_the_usual_recipe_casts_in_each_layer(
    float32_on_the_reference_too, loaded, device
):
    stock, run = adapted(loaded(), True), logits_on(device)
    ours = converted(stock)
    assert "compute in torch.bfloat16 while it is torch.float32" in explained(ours)
    check(ours, stock, run)


@pytest.mark.parametrize("skips", [False, True])
def test_no_decoded_weight_is_kept_for_backward(skips, loaded, decoded, device):
    model = torchlass.convert(adapted(loaded(depth=3)), skip_padding=skips)
    loss = model(**padded(device=device)).loss
    gc.collect()
    assert decoded and not any(each() for each in decoded)
    loss.backward()


@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_a_few_rows_need_no_scratch(name, has_adapters, loaded, decoded, device):
    stock = loaded(name, hidden_size=64, intermediate_size=128, head_dim=32)
    stock = adapted(stock) if has_adapters else stock
    ours, ids = converted(stock), torch.randint(3, 60, (2, 3), device=device)
    with torch.no_grad(), Gemms() as gemms:
        ours(input_ids=ids)
    assert not decoded and gemms.counts["codebook_few_rows"] >= 4 and not gemms.counts["torch"]
    check(ours, stock, lambda model: model(input_ids=ids).logits)


def test_a_recomputation_and_its_backward_decode_once(loaded, decoded, device):
    model = torchlass.convert(adapted(loaded(), True), skip_padding=True)
    with torch.autocast(device, BF16):
        loss = model(**padded(device=device)).loss
    assert len(decoded) == LAYERS_IN_BLOCK and not any(each() for each in decoded)
    loss.backward()
    assert len(decoded) == 2 * LAYERS_IN_BLOCK and not any(each() for each in decoded)


@pytest.mark.parametrize(("name", "prepares"), [("llama", False), ("llama", True), ("phi3", True)])
def test_skipping_padding_from_tapes(name, prepares, loaded, device, monkeypatch):
    depth, replays, replay = 4, [], tapes.Tapes.replay
    stock, batch = adapted(loaded(name, depth), prepares), padded(device=device)
    stock.enable_input_require_grads()
    ours = converted(stock, skip_padding=True)

    def counted(self, inputs):
        replays.append(replay(self, inputs))
        return replays[-1]

    def run(model):
        return model(**batch).logits[batch["attention_mask"].bool()]

    def context():
        return torch.autocast(device, BF16, prepares)

    monkeypatch.setattr(tapes.Tapes, "replay", counted)
    check(ours, stock, run, context)
    assert sum(map(bool, replays)) == 2 * depth - (2 if prepares else 3)

    from_tapes = {name: p.grad for name, p in ours.named_parameters() if p.requires_grad}
    monkeypatch.setattr(blocks, "_FEWEST_ALIKE", depth + 1)
    in_python = output_and_gradients(ours, context()(run))
    del in_python["output"]
    # On a GPU, attention's gradients do not repeat exactly.
    tolerance = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 0.05, "atol": 0.05}
    torch.testing.assert_close(from_tapes, in_python, **tolerance)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_generate(has_adapters, loaded, device, monkeypatch):
    replay_on_the_host(monkeypatch)
    stock = (adapted(loaded()) if has_adapters else loaded()).eval()
    ours, batch = converted(stock), prompts(device)
    output = generate(ours, batch, 5)
    assert outcome(ours) == REPLAYED
    assert_as_stock(output, stock, batch, widened(stock))


@on_other_gpus
def test_generate_on_other_gpus(loaded, device, other_gpu, monkeypatch):
    replay_on_the_host(monkeypatch)
    stock = loaded().eval()
    ours, batch = converted(stock), prompts(device)
    with torchlass.record() as calls:
        output = generate(ours, batch, 5)
    assert outcome(ours) == REPLAYED
    assert device == "cpu" or "normed" in kernels_in(calls, other_gpu)
    assert_as_stock(output, stock, batch, widened(stock))


@on_other_gpus
def test_the_most_rows_that_fit_in_shared_memory(device, other_gpu):
    """With 100 KB they leave room for one stage. A block then has several units of outputs."""
    depth, outputs = 4096, 32 if device == "cpu" else 6000
    layer = torchlass.convert(layer_on(device, depth, outputs, bias=False))
    weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    most = sum(FEW_BITS.holds(torch.empty(rows, depth, device=device)) for rows in range(1, 9))
    assert most == (7 if other_gpu.sm_shared_bytes == 100 * 1024 else 8)
    for rows, kernel in [(most, "codebook_few_rows"), (most + 1, "plain")]:
        x = torch.randn(rows, depth, device=device, dtype=BF16)
        with torch.no_grad(), Gemms() as gemms:
            found = layer(x)
        assert gemms.counts == {kernel: 1}
        assert_rounded_once(found, x.double() @ weight.double().T)


def new_scales(layer):
    state = layer.weight.quant_state
    state.state2.absmax, state.offset = state.state2.absmax * 3, state.offset * 3


def new_state(layer):
    layer.weight.quant_state = copy.deepcopy(layer.weight.quant_state)
    new_scales(layer)


def new_values(layer):
    layer.weight.data = layer.weight.data.flip(0)


def new_weight(layer):
    values = torch.linspace(-1, 1, layer.out_features * layer.in_features, dtype=BF16)
    weight = bnb.nn.Params4bit(values.view(layer.out_features, -1), compress_statistics=False)
    layer.weight = weight.to(layer.weight.device)


CHANGES = [new_scales, new_state, new_values, new_weight]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_is_followed(change, device):
    stock, x = mlp_on(device), tokens(device=device)
    ours = converted(stock)
    before = ours(x)
    for model in (ours, stock):
        change(model.up)
    assert forward_gemms(ours, x)["gated"] and not torch.equal(ours(x), before)
    check(ours, stock, with_input_gradient(x))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens_is_followed(change, loaded, device, monkeypatch):
    replay_on_the_host(monkeypatch)
    stock, batch, found = loaded().eval(), prompts(device), []
    for model in (ours := converted(stock), stock):

        def forcing(ids, scores, model=model):
            if ids.size(1) == 11:
                change(model.model.layers[0].mlp.down_proj)
            return torch.zeros_like(scores).index_fill(1, ids.new_tensor([ids.size(1)]), 1)

        found.append(torch.stack(generate(model, batch, 5, logits_processor=[forcing]).logits))
    assert "changed between two tokens" in outcome(ours)
    assert (found[0] - found[1]).norm() < 0.03 * found[1].norm()


def test_generate_captures_none_of_the_librarys_forwards(loaded, device):
    model = torchlass.convert(loaded().eval(), module_filter_fn=lambda _, name: "up_" not in name)
    generate(model, prompts(device), 5)
    assert "the forward of Linear4bit is not one of" in outcome(model)


def test_it_compiles_to_one_graph(loaded, device):
    model, run = torchlass.convert(adapted(loaded())), logits_on(device)
    expected = output_and_gradients(model, run)
    torch.compiler.reset()
    model.get_base_model().model.layers[0].compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(output_and_gradients(model, run), expected)


def test_a_compiled_layer_follows_its_weight(device):
    layer, x = torchlass.convert(layer_on(device)), tokens(device=device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for change in (new_state, new_weight):
        change(layer)
        assert torch.equal(compiled(x), layer(x))


def test_a_second_derivative(device):
    stock, x = mlp_on(device), tokens(device=device)

    def slope(model):
        input = x.to(model.up.compute_dtype).requires_grad_()
        return torch.autograd.grad(model(input).square().sum(), input, create_graph=True)[0]

    check(converted(stock), stock, slope)


def test_saving_and_loading(loaded, device, tmp_path):
    stock, run = loaded(), logits_on(device)
    ours = converted(stock)
    expected = run(ours)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    ours.save_pretrained(tmp_path / "saved")
    again = torchlass.convert(load(tmp_path / "saved", device))
    for twin in (again, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert explained(twin) == explained(ours) and torch.equal(run(twin), expected)
    assert type(torchlass.revert(ours).model.layers[0].mlp.up_proj) is bnb.nn.Linear4bit
    assert torch.equal(run(ours), run(stock))


@pytest.mark.filterwarnings("ignore:Merge lora module to 4-bit")
def test_merging(loaded, device):
    stock, run = adapted(loaded()), logits_on(device)
    run(ours := converted(stock))
    ours, stock = ours.merge_and_unload(), stock.merge_and_unload()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert "not fused" not in explained(ours)
    for model in (ours, stock):
        model.get_input_embeddings().requires_grad_()
    check(ours, stock, run)


def test_a_layer_is_taken_once_it_is_quantised_and_wherever_it_moves(device):
    layer = torchlass.convert(bnb.nn.Linear4bit(WIDTH, HIDDEN, compute_dtype=BF16))
    assert "skipped, as its weight is not quantised yet" in explained(layer)
    x = tokens(device=device)
    expected = layer.to(device)(x)
    assert forward_gemms(layer.cpu().to(device), x) == {"plain": 1}
    assert torch.equal(layer(x), expected)


def test_a_first_call_that_chooses_the_compute_dtype_is_recomputed_alike(device):
    stock, x = mlp_on(device, compute_dtype=None), tokens(device=device)
    ours = converted(stock)
    assert "has yet to choose its compute_dtype" in explained(ours)
    for model in (ours, stock):
        checkpoint(model, x, use_reentrant=False).sum().backward()
    assert torch.equal(ours.up.bias.grad, stock.up.bias.grad)
    assert forward_gemms(ours, x) == {"gated": 1, "plain": 1}


def test_a_weight_that_is_repacked_for_the_cpu_stays_the_librarys(built):
    stock = bnb.nn.Linear4bit(64, 64, compute_dtype=BF16).to("cpu").eval()
    if not getattr(stock, "support_avx512bf16_for_cpu", False):
        pytest.skip("the library repacks only for AVX512-BF16")
    ours, x = converted(stock), torch.randn(3, 64, dtype=BF16)
    assert torch.equal(ours(x), stock(x))
    assert "repacked its weight for the CPU" in explained(ours)
    with torchlass.flags(strict=True), pytest.raises(RuntimeError, match="on the cpu device"):
        ours(x)


def test_an_empty_batch_is_never_decoded_for(device, decoded):
    x = tokens(0, device=device).requires_grad_()
    assert torchlass.convert(layer_on(device))(x).shape == (0, HIDDEN) and not decoded


class Doubling(bnb.nn.Linear4bit):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"shape": (WIDTH, HIDDEN)}, "its quant_state does not match its weight"),
        ({"blocksize": 128}, "its quant_state does not match its weight"),
        ({"offset": torch.empty((), device="meta")}, "its quant_state does not match its weight"),
        ({"blocksize": 48}, "its weight is nf4 in blocks of 48"),
        ({"quant_type": "int4"}, "its weight is int4 in blocks of 64"),
    ],
)
def test_a_state_that_is_not_understood_ends_the_fusion(changes, why, device):
    mlp = torchlass.convert(mlp_on(device, quant_type="nf4"))
    mlp(tokens(device=device))
    (plan,) = mlp._torchlass_plans
    vars(mlp.up.weight.quant_state).update(changes)
    assert not plan.holds(mlp) and f"up keeps its own forward: {why}" in explained(mlp)


def sharded_weight(device):
    """FSDP leaves a plain parameter, and the library then finds the state on the layer."""
    layer = layer_on(device, quant_storage=BF16)
    layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)
    return layer


def eight_bits(device):
    return bnb.nn.Linear8bitLt(WIDTH, HIDDEN, bias=False, has_fp16_weights=False).to(device)


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda device: layer_on(device, kind=Doubling), "Doubling is a subclass"),
        (eight_bits, "Linear8bitLt is a subclass"),
        (sharded_weight, "its weight is not quantised yet, or is sharded"),
    ],
)
def test_an_unknown_variant_keeps_its_own_code(make, why, device):
    mlp, x = mlp_on(device), tokens(device=device)
    mlp.up = make(device)
    expected = copy.deepcopy(mlp.up)(x)
    assert f"skipped, as {why}" in explained(torchlass.convert(mlp))
    assert not forward_gemms(mlp, x)["gated"]
    torch.testing.assert_close(mlp.up(x), expected)
